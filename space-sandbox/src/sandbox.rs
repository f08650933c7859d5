use std::{
    ffi::OsStr,
    fmt,
    sync::{Arc, Mutex},
};

use futures::{StreamExt, stream};
use space_core::{Error, ErrorKind, Resources, Result, SandboxId, lock, random};
use space_store::Draft;

use crate::{
    Checkpoint, Command, Files, Pending, Runtime,
    call::Guest,
    instance::{Instance, Origin, Purpose, Spec},
    settings::Settings,
};

const MAX_FORKS: usize = 1024;
const MAX_LABEL: usize = 1024;

/// One Linux VM.
///
/// It is removed with its last handle, counting those of its processes and open files. Any call
/// that needs the guest resumes a paused sandbox.
#[derive(Clone)]
pub struct Sandbox(pub(crate) Arc<Shared>);

/// What a sandbox is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// Its processors run.
    Running,
    /// It keeps its memory and uses no processor time.
    Paused,
    /// Its VM has died. Calls say why, and a rewind brings it back.
    Failed,
    /// It is gone for good.
    Removed,
}

#[derive(Debug)]
pub(crate) struct Shared {
    id: SandboxId,
    runtime: Runtime,
    /// Held throughout each lifecycle operation.
    turn: tokio::sync::Mutex<()>,
    present: Mutex<Present>,
}

#[derive(Debug)]
struct Present {
    spec: Spec,
    /// `None` once the sandbox is removed.
    instance: Option<Arc<Instance>>,
}

impl Present {
    fn of(instance: Arc<Instance>) -> Self {
        Self { spec: instance.spec.clone(), instance: Some(instance) }
    }
}

impl Sandbox {
    pub(crate) async fn start(runtime: &Runtime, spec: Spec, origin: Origin) -> Result<Self> {
        let id = SandboxId::from_bytes(random());
        let present =
            Present::of(Arc::new(Instance::start(runtime, id, spec, origin).await?)).into();
        let sandbox = Self(Arc::new(Shared {
            id,
            runtime: runtime.clone(),
            turn: Default::default(),
            present,
        }));
        lock(&runtime.0.sandboxes).insert(id, Arc::downgrade(&sandbox.0));
        if let Err(closed) = runtime.check_open() {
            return sandbox.remove().await.and(Err(closed));
        }
        Ok(sandbox)
    }

    /// Its id, which a rewind keeps and a fork does not.
    pub fn id(&self) -> SandboxId {
        self.0.id
    }

    /// Its processors, memory and disk.
    pub fn resources(&self) -> Resources {
        lock(&self.0.present).spec.resources
    }

    /// What it is doing now.
    pub async fn state(&self) -> Result<State> {
        let present = lock(&self.0.present);
        Ok(match &present.instance {
            None => State::Removed,
            Some(instance) if instance.is_gone() => State::Failed,
            Some(instance) if instance.is_paused() => State::Paused,
            Some(_) => State::Running,
        })
    }

    /// The host process that runs its VM now, for monitoring.
    pub fn vmm_pid(&self) -> Option<u32> {
        self.instance().ok().filter(|instance| !instance.is_gone())?.machine.pid()
    }

    /// A command that runs `program` directly, found on the guest's `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Command::new(self.clone(), program.as_ref())
    }

    /// A command that gives `line` to the template's shell, by default `/bin/sh -c`.
    pub fn shell(&self, line: impl AsRef<OsStr>) -> Command {
        let mut command = self.command_of(&self.settings().shell());
        command.arg(line);
        command
    }

    pub(crate) fn command_of(&self, argv: &[String]) -> Command {
        let mut command = self.command(argv.first().map_or("", String::as_str));
        command.args(argv.iter().skip(1));
        command
    }

    /// Its files.
    pub fn fs(&self) -> Files {
        Files::new(self.clone())
    }

    /// Stops its processors. Streams wait, and the clock is put right when it resumes.
    pub async fn pause(&self) -> Result<()> {
        self.set_paused(true).await
    }

    /// Starts its processors again.
    pub async fn resume(&self) -> Result<()> {
        self.set_paused(false).await
    }

    async fn set_paused(&self, paused: bool) -> Result<()> {
        self.in_turn(move |_, instance| async move { instance.set_paused(paused).await }).await
    }

    /// Saves its disk, memory and processes. It goes on as it was, and so do its open streams.
    pub fn checkpoint(&self) -> TakeCheckpoint {
        TakeCheckpoint { sandbox: self.clone(), label: None }
    }

    /// Makes a new sandbox that goes on from this instant, with the same files and processes.
    ///
    /// The kernel's random generator is reseeded in the fork. One inside a running program, such
    /// as Python's `random`, is not.
    pub fn fork(&self) -> Fork {
        Fork(self.clone())
    }

    /// Makes it what it was at `checkpoint`, and runs it. If that fails, it stays as it is.
    ///
    /// It keeps its present user, directory and environment.
    ///
    /// Calls and streams from before end with [`ErrorKind::Interrupted`]. Find the processes of the
    /// checkpoint again with [`attach`](Self::attach).
    pub async fn rewind(&self, checkpoint: &Checkpoint) -> Result<()> {
        let checkpoint = checkpoint.clone();
        let rewind = self.in_turn(move |sandbox, old| async move {
            let Shared { id, runtime, present, .. } = &*sandbox.0;
            let _cache = runtime.0.cache.read().await;
            let spec = Spec { settings: sandbox.settings(), ..checkpoint.0.spec.clone() };
            let origin = checkpoint.origin(runtime, false)?;
            let new = Arc::new(Instance::start(runtime, *id, spec, origin).await?);
            {
                let mut present = lock(present);
                present.instance.as_ref().ok_or_else(|| sandbox.removed(ErrorKind::Interrupted))?;
                *present = Present::of(new);
            }
            old.stop(Error::new(ErrorKind::Interrupted, format!("{id} was rewound"))).await;
            Ok(())
        });
        rewind.await.map_err(|error| error.during("cannot rewind"))
    }

    /// Ends it, whatever state it is in, and removes its files. Its checkpoints and forks stay.
    pub async fn remove(&self) -> Result<()> {
        let sandbox = self.clone();
        let remove = async move {
            lock(&sandbox.0.runtime.0.sandboxes).remove(&sandbox.id());
            // The VM goes first, because the operation whose turn it is may be waiting for it.
            let instance = lock(&sandbox.0.present).instance.take();
            if let Some(instance) = instance {
                instance.stop(sandbox.removed(ErrorKind::Interrupted)).await;
            }
            drop(sandbox.0.turn.lock().await);
            Ok(())
        };
        self.0.runtime.finish(remove).await
    }

    pub(crate) fn set_settings(&self, settings: Settings) {
        lock(&self.0.present).spec.settings = settings;
    }

    /// Makes the working directory if it is missing, for the sandbox's user, as Docker does.
    pub(crate) async fn make_workdir(&self) -> Result<()> {
        match self.settings() {
            Settings { workdir: Some(path), user, .. } => {
                self.fs().user("0").create_dir_for(path.as_ref(), user).await
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn settings(&self) -> Settings {
        lock(&self.0.present).spec.settings.clone()
    }

    /// The way to the guest, which is resumed if need be.
    pub(crate) async fn guest(&self) -> Result<Guest> {
        if self.instance()?.is_paused() {
            self.resume().await?;
        }
        Ok(Guest { channel: self.instance()?.guest.channel.clone(), sandbox: Some(self.clone()) })
    }

    pub(crate) fn instance(&self) -> Result<Arc<Instance>> {
        lock(&self.0.present).instance.clone().ok_or_else(|| self.removed(ErrorKind::NotFound))
    }

    fn removed(&self, kind: ErrorKind) -> Error {
        Error::new(kind, format!("{} was removed", self.id()))
    }

    /// Runs a lifecycle operation, after those before it and to its end.
    pub(crate) async fn in_turn<T, F>(
        &self,
        operation: impl FnOnce(Self, Arc<Instance>) -> F + Send + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send,
    {
        let sandbox = self.clone();
        let work = async move {
            let _turn = sandbox.0.turn.lock().await;
            let outcome = operation(sandbox.clone(), sandbox.instance()?).await;
            outcome.map_err(|error| match sandbox.instance() {
                Ok(_) => error,
                Err(_) => sandbox.removed(ErrorKind::Interrupted),
            })
        };
        self.0.runtime.finish(work).await
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(&self.id()).finish()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&self.runtime.0.sandboxes).remove(&self.id);
    }
}

/// The request of [`Sandbox::checkpoint`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct TakeCheckpoint {
    sandbox: Sandbox,
    label: Option<String>,
}

impl TakeCheckpoint {
    /// Any text of up to 1024 bytes, to know it by.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }
}

impl IntoFuture for TakeCheckpoint {
    type Output = Result<Checkpoint>;
    type IntoFuture = Pending<Checkpoint>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { sandbox, label } = self;
        Box::pin(async move {
            if label.as_ref().is_some_and(|label| label.len() > MAX_LABEL) {
                let message = format!("the label is over the limit of {MAX_LABEL} bytes");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            let taken = sandbox.in_turn(|sandbox, instance| async move {
                Checkpoint::take(&sandbox.0.runtime, &instance, sandbox.id(), label, None).await
            });
            taken.await.map_err(|error| error.during("cannot take a checkpoint"))
        })
    }
}

/// The request of [`Sandbox::fork`]. Await it for one fork.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Fork(Sandbox);

impl Fork {
    /// Makes up to 1024 forks of the same instant, which share its memory until they write to it.
    /// Each has a result of its own.
    pub async fn many(self, count: usize) -> Result<Vec<Result<Sandbox>>> {
        if count > MAX_FORKS {
            let message = format!("{count} forks are over the limit of {MAX_FORKS} at once");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let runtime = self.0.0.runtime.clone();
        let forks = runtime.clone().finish(async move {
            let draft = Draft::create(&runtime.0.storage).await?;
            let forks = self.through(&runtime, draft.path(), count).await;
            draft.discard().await;
            forks
        });
        forks.await.map_err(|error| error.during("cannot fork"))
    }

    async fn through(
        self,
        runtime: &Runtime,
        path: std::path::PathBuf,
        count: usize,
    ) -> Result<Vec<Result<Sandbox>>> {
        let with_memory = runtime.isolation().memory_checkpoints;
        let origin =
            if with_memory { Origin::Whole(path.clone()) } else { Origin::Disk(path.clone()) };
        let captured = self.0.in_turn(|_, instance| async move {
            instance.capture(&path, Purpose::Fork).await.map(|_| instance.spec.clone())
        });
        let spec = captured.await?;
        let _cache = runtime.0.cache.read().await;
        let at_once = 2 * std::thread::available_parallelism().map_or(1, usize::from);
        let starts =
            stream::iter(0..count).map(|_| Sandbox::start(runtime, spec.clone(), origin.clone()));
        Ok(starts.buffer_unordered(at_once).collect().await)
    }
}

impl IntoFuture for Fork {
    type Output = Result<Sandbox>;
    type IntoFuture = Pending<Sandbox>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.many(1).await?.swap_remove(0) })
    }
}
