use std::{ffi::OsStr, fmt, sync::Arc};

use space_core::{ErrorKind, Name, Result, SandboxId};

use crate::{
    Command, Files, Pending, Runtime, SandboxInfo, State, Usage,
    api::{
        Operation, op,
        requests::{self, OnSandbox},
    },
    call::{Guest, Target},
    limits::choice_setters,
    runtime::Lines,
    settings::size_setters,
};

/// One Linux VM.
///
/// An ephemeral one is removed with its last handle, counting those of its processes and open files.
/// A durable one stays. Any call that needs the guest wakes a paused, suspended or stopped sandbox.
#[derive(Clone)]
pub struct Sandbox(Arc<Handle>);

struct Handle {
    id: SandboxId,
    name: Option<String>,
    /// The id, as requests name it.
    key: Name,
    runtime: Runtime,
    /// Where to give back the runtime's count of this handle. A durable sandbox has none.
    counted: Option<tokio::runtime::Handle>,
    lines: Arc<Lines>,
}

impl Sandbox {
    /// Takes on the handle that the runtime counted when it gave out `info`.
    pub(crate) fn new(runtime: &Runtime, info: SandboxInfo) -> Result<Self> {
        let SandboxInfo { id, name, durable, .. } = info;
        let counted = (!durable).then(tokio::runtime::Handle::current);
        Ok(Self(Arc::new(Handle {
            id,
            name,
            key: id.to_string().parse()?,
            runtime: runtime.clone(),
            counted,
            lines: Arc::default(),
        })))
    }

    /// Its id, which a rewind keeps and a fork does not.
    pub fn id(&self) -> SandboxId {
        self.0.id
    }

    /// Its name, if it was given one.
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    /// All that is known of it. This does not wake it, or keep it from being idle.
    pub async fn inspect(&self) -> Result<SandboxInfo> {
        self.call::<op::GetSandbox>().await
    }

    /// What it is doing now.
    pub async fn state(&self) -> Result<State> {
        match self.inspect().await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(State::Removed),
            info => Ok(info?.state),
        }
    }

    /// What it costs the host now. This does not wake it.
    pub async fn usage(&self) -> Result<Usage> {
        self.call::<op::GetUsage>().await
    }

    /// A command that runs `program` directly, found on the guest's `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(Target::Sandbox(self.clone()), program.as_ref())
    }

    /// A command that gives `line` to the template's shell, by default `/bin/sh -c`.
    pub fn shell(&self, line: impl AsRef<OsStr>) -> Command {
        Target::Sandbox(self.clone()).shell(line)
    }

    /// Its files.
    pub fn fs(&self) -> Files {
        Target::Sandbox(self.clone()).fs()
    }

    /// Stops its processors. Streams wait, and the clock is put right when it resumes.
    pub async fn pause(&self) -> Result<()> {
        self.call::<op::PauseSandbox>().await
    }

    /// Saves its memory and processes to disk, and ends its VM.
    ///
    /// Calls and streams that are open end with [`ErrorKind::Interrupted`]. The processes go on when
    /// it wakes, and [`attach`](Self::attach) finds them again.
    pub async fn suspend(&self) -> Result<()> {
        self.call::<op::SuspendSandbox>().await
    }

    /// Saves its disk alone, and ends its VM and its processes. When it wakes, it boots.
    pub async fn stop(&self) -> Result<()> {
        self.call::<op::StopSandbox>().await
    }

    /// Makes it run, from whatever state it is in. One whose VM has died goes on from its disk.
    pub async fn resume(&self) -> Result<()> {
        self.call::<op::ResumeSandbox>().await
    }

    /// Changes its labels, timeline, idle policy or lifetime, or the size of a stopped one.
    pub fn update(&self) -> Update {
        Update {
            sandbox: self.clone(),
            request: requests::Update {
                sandbox: self.key(),
                choices: Default::default(),
                sizes: Default::default(),
            },
        }
    }

    /// What has happened to it that no caller has been told of, as sentences for a person or a model:
    /// a restart after a crash, a stored image that stood in for a registry, or what an import could
    /// not carry. Each is given once.
    pub async fn take_notices(&self) -> Result<Vec<String>> {
        self.call::<op::TakeNotices>().await
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub(crate) fn key(&self) -> Name {
        self.0.key.clone()
    }

    pub(crate) async fn call<O: Operation<Request = OnSandbox>>(&self) -> Result<O::Reply> {
        self.0.runtime.call::<O>(OnSandbox { sandbox: self.key() }).await
    }

    /// The way to the guest, which is woken if need be. It is boxed because waking runs commands.
    pub(crate) fn guest(&self) -> futures::future::BoxFuture<'_, Result<Guest>> {
        Box::pin(async {
            let (channel, settings) = self.0.runtime.reach(self.key(), &self.0.lines).await?;
            Ok(Guest {
                channel,
                settings,
                sandbox: Some(self.clone()),
                _lines: Some(self.0.lines.clone()),
            })
        })
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(&self.id()).finish()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (runtime, sandbox) = (self.runtime.clone(), self.key.clone());
        if let Some(tokio) = &self.counted {
            // If this fails, the sandbox goes with the session.
            tokio.spawn(
                async move { runtime.call::<op::ReleaseHandle>(OnSandbox { sandbox }).await },
            );
        }
    }
}

/// The request of [`Sandbox::update`]. Await it. What it does not set stays as it is.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Update {
    sandbox: Sandbox,
    request: requests::Update,
}

impl Update {
    choice_setters!();
    size_setters!();

    /// Removes a label.
    pub fn remove_label(mut self, key: impl Into<String>) -> Self {
        self.request.choices.labels.insert(key.into(), None);
        self
    }
}

impl IntoFuture for Update {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(
            async move { self.sandbox.runtime().call::<op::UpdateSandbox>(self.request).await },
        )
    }
}
