//! The handle to one sandbox.

use std::{ffi::OsStr, fmt, sync::Arc};

use space_api::{
    Operation, Pending,
    guest::{self, Connections, Guest, SandboxHandle, Target},
    op,
    requests::{self, OnSandbox},
};
use space_core::{ErrorKind, Name, Result, SandboxId};

use crate::{
    Child, Command, Files, ProcessId, ProcessInfo, Runtime, SandboxInfo, State, Usage,
    setters::{choice_setters, size_setters},
};

/// One Linux VM.
///
/// An ephemeral one is removed with its last handle, counting those of its processes and open files.
/// A durable one stays. Any call that needs the guest wakes a paused, suspended or stopped sandbox.
#[derive(Clone)]
pub struct Sandbox(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    id: SandboxId,
    name: Option<String>,
    /// The id, as requests name it.
    key: Name,
    runtime: Runtime,
    /// The Tokio runtime on which `Drop` releases this handle. `None` for a durable sandbox.
    counted: Option<tokio::runtime::Handle>,
    connections: Arc<Connections>,
}

impl Sandbox {
    /// Wraps `info` in a handle, which takes over the reference that the runtime has counted for it.
    pub(crate) fn new(runtime: &Runtime, info: SandboxInfo) -> Result<Self> {
        let SandboxInfo { id, name, durable, .. } = info;
        let counted = (!durable).then(tokio::runtime::Handle::current);
        Ok(Self(Arc::new(Handle {
            id,
            name,
            key: id.to_string().parse()?,
            runtime: runtime.clone(),
            counted,
            connections: Arc::default(),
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
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let info = sandbox.inspect().await?;
    /// println!("{:?}, with the labels {:?}", info.state, info.labels);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` once it is removed.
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
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let output = sandbox.command("python3").args(["-c", "print(6 * 7)"]).output().await?;
    /// assert_eq!(output.stdout, b"42\n");
    /// # Ok(()) }
    /// ```
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.target().command(program)
    }

    /// A command that gives `line` to the template's shell, by default `/bin/sh -c`.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let status = sandbox.shell("make && make test").current_dir("/src").status().await?;
    /// assert!(status.success());
    /// # Ok(()) }
    /// ```
    pub fn shell(&self, line: impl AsRef<OsStr>) -> Command {
        self.target().shell(line)
    }

    /// The processes that can be attached to, the oldest first. A template's start command is one.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        guest::processes(&self.guest().await?).await
    }

    /// Finds a process again, as after a fork or a rewind, or gives it a second reader.
    ///
    /// Its outputs start at their first byte: [`seek`](crate::ChildOutput::seek) to go on from elsewhere.
    /// The 256 processes that ended last can be found too, with their exit status.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let job = sandbox.shell("make").detached(true).spawn().await?;
    /// let fork = sandbox.fork().await?;
    /// let output = fork.attach(job.id()).await?.wait_with_output().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if the guest knows no such process.
    pub async fn attach(&self, id: ProcessId) -> Result<Child> {
        guest::attach(self.guest().await?, id).await
    }

    /// Its files.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// sandbox.fs().write("/etc/motd", "hello").await?;
    /// assert_eq!(sandbox.fs().read_to_string("/etc/motd").await?, "hello");
    /// # Ok(()) }
    /// ```
    pub fn fs(&self) -> Files {
        self.target().fs()
    }

    /// Stops its processors. Streams wait, and the clock is put right when it resumes.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// sandbox.pause().await?;
    /// sandbox.shell("date").output().await?; // This resumes it.
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` once it is removed.
    pub async fn pause(&self) -> Result<()> {
        self.call::<op::PauseSandbox>().await
    }

    /// Saves its memory and processes to disk, and ends its VM.
    ///
    /// Calls and streams that are open end with [`ErrorKind::Interrupted`]. The processes go on when
    /// it wakes, and [`attach`](Self::attach) finds them again.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let job = sandbox.shell("make").detached(true).spawn().await?;
    /// sandbox.suspend().await?;
    /// sandbox.attach(job.id()).await?.wait().await?; // This wakes it.
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `StorageFull` if there is no room for its memory.
    pub async fn suspend(&self) -> Result<()> {
        self.call::<op::SuspendSandbox>().await
    }

    /// Saves its disk alone, and ends its VM and its processes. When it wakes, it boots.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// sandbox.stop().await?;
    /// sandbox.update().cpus(4).await?;
    /// sandbox.resume().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `StorageFull` if its disk cannot be saved.
    pub async fn stop(&self) -> Result<()> {
        self.call::<op::StopSandbox>().await
    }

    /// Makes it run, from whatever state it is in. One whose VM has died goes on from its disk.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// sandbox.resume().await?;
    /// for notice in sandbox.take_notices().await? {
    ///     eprintln!("{notice}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `HostFull` or `QuotaExceeded` if there is no room for its VM, and `VmFailed` if that does not
    /// start. `Incompatible` if this host cannot restore its memory.
    pub async fn resume(&self) -> Result<()> {
        self.call::<op::ResumeSandbox>().await
    }

    /// Changes its labels, timeline, idle policy or lifetime, or the size of a stopped one.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// use std::time::Duration;
    ///
    /// sandbox.update().label("task", "triage").lifetime(Duration::from_secs(3600)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Conflict` for a new size unless it is stopped, and `InvalidInput` for a smaller disk.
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

    fn target(&self) -> Target {
        Target::Sandbox(self.0.clone())
    }

    /// Connects to its guest, which is woken if need be.
    pub(crate) fn guest(&self) -> Pending<Guest> {
        self.0.clone().guest()
    }
}

impl SandboxHandle for Handle {
    fn guest(self: Arc<Self>) -> Pending<Guest> {
        Box::pin(async move {
            let guest = self.runtime.guest(&self.key, &self.connections).await?;
            Ok(Guest { sandbox: Some(self), ..guest })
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
        let runtime = self.runtime.clone();
        let sandbox = self.key.clone();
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
