use std::{
    collections::{BTreeMap, HashMap},
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use space_core::{
    Context, Digest, Error, ErrorKind, Isolation, IsolationInfo, IsolationLevel, Progress, Result,
    SandboxId, Shelf, Size, Step, Storage, StorageInfo, blocking, lock,
};
use space_store::Images;
use space_vmm::{Backend, Host};
use tokio_util::task::TaskTracker;

use crate::{Checkpoints, Finding, Sandboxes, Templates, doctor, sandbox};

/// A home directory, and the sandboxes that run from it.
///
/// One runtime at a time can have a home open. It lets go when its last handle does, those of its
/// sandboxes included. Its VMs never outlive the process, even if that is killed.
#[derive(Clone, Debug)]
pub struct Runtime(pub(crate) Arc<Shared>);

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) home: PathBuf,
    pub(crate) isolation: Arc<dyn Isolation>,
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) images: Images,
    pub(crate) progress: Progress,
    pub(crate) guest_timeout: Duration,
    pub(crate) sandboxes: Mutex<BTreeMap<SandboxId, Weak<sandbox::Shared>>>,
    /// Held for reading by whatever makes or opens cached volumes, so that none is evicted meanwhile.
    pub(crate) cache: tokio::sync::RwLock<()>,
    pub(crate) cache_limit: Size,
    /// The volumes that the cache had when it was last trimmed.
    pub(crate) cache_count: Mutex<usize>,
    /// The host work that `close` waits for.
    pub(crate) tasks: TaskTracker,
    making: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
    _lock: HomeLock,
}

impl Runtime {
    /// Opens `home` with the default settings.
    pub async fn open(home: impl Into<PathBuf>) -> Result<Self> {
        Self::builder().home(home).open().await
    }

    /// Settings for a runtime, and the calls that prepare a host for one.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// The templates in this home.
    pub fn templates(&self) -> Templates {
        Templates(self.clone())
    }

    /// The sandboxes of this runtime.
    pub fn sandboxes(&self) -> Sandboxes {
        Sandboxes(self.clone())
    }

    /// The checkpoints in this home.
    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints(self.clone())
    }

    /// The backend in use, and how strongly it isolates.
    pub fn isolation(&self) -> &IsolationInfo {
        self.0.isolation.info()
    }

    /// The storage in use.
    pub fn storage(&self) -> &StorageInfo {
        self.0.storage.info()
    }

    /// Removes every sandbox, and waits until no process or file of one is left. Templates and
    /// checkpoints stay. No sandbox can be created afterwards.
    pub async fn close(self) -> Result<()> {
        self.0.tasks.close();
        let sandboxes = self.sandboxes().running();
        futures::future::try_join_all(sandboxes.iter().map(|sandbox| sandbox.remove())).await?;
        self.0.tasks.wait().await;
        Ok(())
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match self.0.tasks.is_closed() {
            true => Err(Error::new(ErrorKind::Interrupted, "the runtime is closed")),
            false => Ok(()),
        }
    }

    /// Runs host work to its end, even if the returned future is dropped.
    pub(crate) fn finish<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = T> + use<T, F> {
        space_core::uninterrupted(self.0.tasks.track_future(work))
    }

    /// Waits until nobody else is making what `key` stands for.
    pub(crate) async fn turn_to_make(&self, key: Digest) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut making = lock(&self.0.making);
            making.retain(|_, turn| turn.strong_count() > 0);
            let turn = making.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            making.insert(key, Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}

/// The settings of a [`Runtime`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RuntimeBuilder {
    home: Option<PathBuf>,
    tools: Option<PathBuf>,
    backend: Backend,
    kernel: Option<PathBuf>,
    isolation: Option<Arc<dyn Isolation>>,
    storage: Option<Arc<dyn Storage>>,
    least_isolation: Option<IsolationLevel>,
    guest_timeout: Option<Duration>,
    cache_limit: Option<Size>,
    progress: Progress,
}

impl RuntimeBuilder {
    /// Where everything is kept. By default `SPACE_HOME`, or `space` in the user's data directory.
    pub fn home(mut self, home: impl Into<PathBuf>) -> Self {
        self.home = Some(home.into());
        self
    }

    /// Where the guest kernel and Firecracker are kept, so that homes can share them. By default
    /// `SPACE_TOOLS`, or `tools` in the home.
    pub fn tools(mut self, tools: impl Into<PathBuf>) -> Self {
        self.tools = Some(tools.into());
        self
    }

    /// Which of the built-in backends to use.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = backend;
        self
    }

    /// The kernel for [`setup`](Self::setup) to install: a Debian package, or an image such as
    /// `/boot/vmlinuz-VERSION` whose modules are in `../lib/modules/VERSION` or are built in.
    pub fn kernel(mut self, kernel: impl Into<PathBuf>) -> Self {
        self.kernel = Some(kernel.into());
        self
    }

    /// A backend of your own.
    pub fn isolation(mut self, isolation: Arc<dyn Isolation>) -> Self {
        self.isolation = Some(isolation);
        self
    }

    /// A storage of your own, for this runtime alone.
    pub fn storage(mut self, storage: Arc<dyn Storage>) -> Self {
        self.storage = Some(storage);
        self
    }

    /// Refuses to open with weaker isolation. Ask for [`IsolationLevel::Hardware`] before you run
    /// code that may be hostile.
    pub fn require(mut self, level: IsolationLevel) -> Self {
        self.least_isolation = Some(level);
        self
    }

    /// How long a guest may take to boot, or stay silent, before calls on it fail with
    /// [`ErrorKind::TimedOut`]. A command that prints nothing is not silence. By default 2 minutes.
    pub fn guest_timeout(mut self, timeout: Duration) -> Self {
        self.guest_timeout = Some(timeout);
        self
    }

    /// How much of the layers, build steps and booted templates that nothing refers to is kept for
    /// later use. Past that, the least recently used go. By default 20 GiB.
    pub fn cache_limit(mut self, limit: Size) -> Self {
        self.cache_limit = Some(limit);
        self
    }

    /// Calls `listener` as downloads, imports and builds go on, from any thread. It must not block.
    pub fn progress(mut self, listener: impl Fn(Step<'_>) + Send + Sync + 'static) -> Self {
        self.progress = Progress::new(listener);
        self
    }

    /// Gets what is missing, checked by digest: a guest kernel, and Firecracker where it can run.
    /// With nothing missing it takes a few milliseconds.
    pub async fn setup(self) -> Result<Self> {
        create_home(&self.home_path()?)?;
        self.host()?.setup(self.kernel.as_deref(), &self.progress).await?;
        Ok(self)
    }

    /// Looks at the host, and says what it lacks and what to do about it. It changes nothing.
    pub async fn doctor(&self) -> Result<Vec<Finding>> {
        let (host, home, backend) = (self.host()?, self.home_path()?, self.backend);
        Ok(blocking(move || doctor::examine(&host, &home, backend)).await)
    }

    /// Opens the runtime. This downloads nothing.
    pub async fn open(self) -> Result<Runtime> {
        let shared = blocking(move || self.open_now()).await?;
        for leftover in shared.storage.list(Shelf::Scratch).await? {
            shared.storage.remove(&leftover).await?;
        }
        Ok(Runtime(Arc::new(shared)))
    }

    fn open_now(self) -> Result<Shared> {
        let (home, host) = (self.home_path()?, self.host()?);
        let isolation = self.isolation.map_or_else(|| host.open(), Ok)?;
        if let Some(level) = self.least_isolation.filter(|level| isolation.info().level < *level) {
            let message =
                format!("{level} isolation is required, and this is {}", isolation.info());
            return Err(Error::new(ErrorKind::HostSetup, message).with_remedy("see `space doctor`"));
        }
        let home_lock = HomeLock::take(&home)?;
        let storage = self.storage.map_or_else(|| space_store::open(&home), Ok)?;
        Ok(Shared {
            images: Images::new(storage.clone(), home.join("cache/digests"), self.progress.clone()),
            cache: Default::default(),
            cache_limit: self.cache_limit.unwrap_or(Size::gib(20)),
            cache_count: Mutex::default(),
            home,
            isolation,
            storage,
            progress: self.progress,
            guest_timeout: self.guest_timeout.unwrap_or(Duration::from_secs(120)),
            sandboxes: Mutex::default(),
            tasks: TaskTracker::new(),
            making: Mutex::default(),
            _lock: home_lock,
        })
    }

    fn home_path(&self) -> Result<PathBuf> {
        let default = || Some(directories::BaseDirs::new()?.data_dir().join("space"));
        let home = self.home.clone().or_else(|| variable("SPACE_HOME")).or_else(default);
        let home = home.ok_or_else(|| {
            Error::new(ErrorKind::HostSetup, "this user has no home").with_remedy("set SPACE_HOME")
        })?;
        std::path::absolute(home).context(|| "cannot use that home")
    }

    fn host(&self) -> Result<Host> {
        let tools = self.tools.clone().or_else(|| variable("SPACE_TOOLS"));
        Ok(Host::new(tools.unwrap_or(self.home_path()?.join("tools")), self.backend))
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn create_home(home: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(home);
    created.context(|| format!("cannot create the home {}", home.display()))
}

#[derive(Debug)]
struct HomeLock(File);

impl HomeLock {
    fn take(home: &Path) -> Result<Self> {
        create_home(home)?;
        let failed = || format!("cannot lock the home {}", home.display());
        let file = File::create(home.join("lock")).context(failed)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let message = format!("another runtime has the home {} open", home.display());
                Err(Error::new(ErrorKind::Busy, message).with_remedy("wait, or use another home"))
            }
            locked => locked.map(|()| Self(file)).context(failed),
        }
    }
}

impl Drop for HomeLock {
    fn drop(&mut self) {
        // Closing is not enough while another thread is between `fork` and `exec`.
        let _ = self.0.unlock();
    }
}
