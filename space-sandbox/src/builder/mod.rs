//! The settings of a runtime that runs in this process.

mod built_in;
mod doctor;
#[cfg(feature = "cluster")]
mod member;
mod open;

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use space_core::{
    Approver, Capability, Context, Credentials, Error, ErrorKind, Inspector, Isolation,
    IsolationInfo, IsolationLevel, NoteStore, Pool, Progress, Result, Role, Rule, Size, StateStore,
    Step, Storage, Wall,
};
use space_gvisor::Gvisor;
use space_net::{Hooks, Network};

pub use self::built_in::Backend;
use self::built_in::BuiltIn;
pub use self::doctor::{Finding, Severity};
use crate::Runtime;

impl Runtime {
    /// Opens `home` with the default settings.
    pub async fn open(home: impl Into<PathBuf>) -> Result<Self> {
        Self::builder().home(home).open().await
    }

    /// Settings for a runtime, and the calls that prepare a host for one.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// Replaces the operator's settings at once, and stops following `config.toml`. If they have a
    /// mistake, the old ones stay. Only an embedded runtime that runs VMs can do this.
    pub async fn configure(&self, network: Network) -> Result<()> {
        let unsupported = |message: &str, remedy: &str| {
            Error::new(ErrorKind::Unsupported, message).with_remedy(remedy)
        };
        let embedded = self.as_embedded().ok_or_else(|| {
            unsupported(
                "only an embedded runtime can be configured",
                "edit config.toml in its home",
            )
        })?;
        embedded.caller.require(Role::Admin)?;
        let config = embedded
            .network
            .ok_or_else(|| unsupported("a control plane has no gateway", "configure its nodes"))?;
        config.configure(network).await
    }
}

/// What a runtime is in its cluster.
#[cfg(feature = "cluster")]
#[derive(Clone, Debug)]
enum Member {
    Control(crate::Cluster),
    Node(crate::Cluster, String),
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
    state: Option<Arc<dyn StateStore>>,
    notes: Option<Arc<dyn NoteStore>>,
    lock_timeout: Duration,
    pool: Option<Arc<dyn Pool>>,
    disk_budget: Option<Option<Size>>,
    memory_budget: Option<Option<Size>>,
    pool_budget: Option<Option<Size>>,
    required_isolation: Option<IsolationLevel>,
    required_walls: Vec<Wall>,
    required_capabilities: Vec<Capability>,
    disk_rate: Option<Size>,
    guest_timeout: Option<Duration>,
    cache_limit: Option<Size>,
    progress: Progress,
    network: Option<Network>,
    hooks: Hooks,
    approver: Option<Arc<dyn Approver>>,
    #[cfg(feature = "cluster")]
    member: Option<Member>,
}

impl RuntimeBuilder {
    /// Where everything is kept. By default `SPACE_HOME`, or `space` in the user's data directory.
    pub fn home(mut self, home: impl Into<PathBuf>) -> Self {
        self.home = Some(home.into());
        self
    }

    /// Where the guest kernel, Firecracker and gVisor are kept, so that homes can share them. By default
    /// `SPACE_TOOLS`, or `tools` in the home.
    pub fn tools(mut self, tools: impl Into<PathBuf>) -> Self {
        self.tools = Some(tools.into());
        self
    }

    /// Which of the built-in backends to use. By default a home keeps its own, unless it has no sandbox
    /// and KVM works.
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

    /// A backend of your own. [`backend::kit`](crate::backend::kit) has the parts for one.
    pub fn isolation(mut self, isolation: Arc<dyn Isolation>) -> Self {
        self.isolation = Some(isolation);
        self
    }

    /// A storage of your own, for this runtime alone. To have a [disk budget](Self::disk_budget), it
    /// must implement [`Storage::used`].
    pub fn storage(mut self, storage: Arc<dyn Storage>) -> Self {
        self.storage = Some(storage);
        self
    }

    /// A store of your own for desired state, for this home alone. By default it is SQLite in the home.
    pub fn state(mut self, state: Arc<dyn StateStore>) -> Self {
        self.state = Some(state);
        self
    }

    /// A place of your own for [`Notes`](crate::Notes). By default it is SQLite in the home.
    pub fn notes(mut self, notes: Arc<dyn NoteStore>) -> Self {
        self.notes = Some(notes);
        self
    }

    /// Your own way to size the warm pools. By default it is [`ByDemand`](crate::backend::ByDemand).
    pub fn pool(mut self, pool: Arc<dyn Pool>) -> Self {
        self.pool = Some(pool);
        self
    }

    /// How long [`open`](Self::open) waits for another runtime to let go of the home, as in a redeploy,
    /// before it fails with [`ErrorKind::Busy`]. By default it does not wait.
    pub fn wait(mut self, timeout: Duration) -> Self {
        self.lock_timeout = timeout;
        self
    }

    /// The most that the home's storage may hold. Past that the cache goes, then the oldest automatic
    /// checkpoints, and then creating, forking and checkpointing fail with [`ErrorKind::StorageFull`].
    ///
    /// The home keeps its budget until another is given, or `None` for the default. By that, the cache
    /// and old automatic checkpoints go once the home takes more than is still free beside it.
    pub fn disk_budget(mut self, budget: impl Into<Option<Size>>) -> Self {
        self.disk_budget = Some(budget.into());
        self
    }

    /// The most that the memory sizes of the running and paused sandboxes may add up to. Past that,
    /// creating, forking and waking fail with [`ErrorKind::HostFull`], though the first two can
    /// [wait](crate::CreateSandbox::wait). Pools get only what the sandboxes leave of it.
    ///
    /// The home keeps its budget until another is given, or `None`.
    pub fn memory_budget(mut self, budget: impl Into<Option<Size>>) -> Self {
        self.memory_budget = Some(budget.into());
        self
    }

    /// The most that the memory sizes of the members of all pools may add up to.
    ///
    /// The home keeps its budget until another is given, or `None` for half of the host's memory.
    pub fn pool_budget(mut self, budget: impl Into<Option<Size>>) -> Self {
        self.pool_budget = Some(budget.into());
        self
    }

    /// Refuses to open with weaker isolation. Ask for [`IsolationLevel::UserKernel`] or more before you run
    /// code that may be hostile.
    ///
    /// A control plane requires this, and the [walls](Self::require_walls), of every node. It places
    /// nothing on one that falls short, and refuses its clients while there is one.
    pub fn require(mut self, level: IsolationLevel) -> Self {
        self.required_isolation = Some(level);
        self
    }

    /// Refuses to open unless each VMM can be put under all these kinds of confinement. Without
    /// this, it gets those that the host allows, and [`doctor`](Self::doctor) says which. Some need root.
    pub fn require_walls(mut self, walls: &[Wall]) -> Self {
        self.required_walls.extend(walls);
        self
    }

    /// Refuses to open with a backend that lacks any of these. A new home with no KVM then passes gVisor over.
    pub fn require_capabilities(mut self, capabilities: &[Capability]) -> Self {
        self.required_capabilities.extend(capabilities);
        self
    }

    /// How much a guest may read and write in a second, on each of its two disks: from 1 MiB to 1 TiB.
    /// By default 1 GiB. It applies to the VMs that start from now on.
    pub fn disk_rate(mut self, per_second: Size) -> Self {
        self.disk_rate = Some(per_second);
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

    /// Where secrets come from, routes, and the ceiling on policies. By default these are read from
    /// `config.toml` in the home, and again whenever that changes.
    pub fn network(mut self, network: Network) -> Self {
        self.network = Some(network);
        self
    }

    /// A provider of your own, for the secrets that the [`network`](Self::network) has no source for.
    pub fn credentials(mut self, credentials: Arc<dyn Credentials>) -> Self {
        self.hooks.credentials = Some(credentials);
        self
    }

    /// Answers `ask` rules. Without one, only [`Runtime::approvals`] does.
    pub fn approver(mut self, approver: Arc<dyn Approver>) -> Self {
        self.approver = Some(approver);
        self
    }

    /// Shows `inspector` each permitted request that `scope` matches, as a `deny` rule would, whatever
    /// the policy says. Traffic it cannot inspect is refused: non-HTTP, WebSockets, bodies over 4 MiB.
    pub fn inspector(mut self, scope: impl Into<Rule>, inspector: Arc<dyn Inspector>) -> Self {
        self.hooks.inspectors.push((scope.into(), inspector));
        self
    }

    /// Calls `listener` as downloads, imports and builds go on, from any thread. It must not block.
    pub fn progress(mut self, listener: impl Fn(Step<'_>) + Send + Sync + 'static) -> Self {
        self.progress = Progress::new(listener);
        self
    }

    /// Makes it a control plane of a cluster. It runs no VM and keeps nothing in its home: each call
    /// goes to the database or to a node. The settings of hosts and of the gateway are the nodes'.
    #[cfg(feature = "cluster")]
    pub fn control(mut self, cluster: crate::Cluster) -> Self {
        self.member = Some(Member::Control(cluster));
        self
    }

    /// Makes it a node of a cluster, in a home that is new or was that cluster's. It is given
    /// sandboxes once a `space_server::Server` listens for it. [`Runtime::close`] drains it.
    ///
    /// Its [memory budget](Self::memory_budget) is by default all of the host's memory.
    #[cfg(feature = "cluster")]
    pub fn node(mut self, cluster: crate::Cluster, name: impl Into<String>) -> Self {
        self.member = Some(Member::Node(cluster, name.into()));
        self
    }

    /// Gets what is missing, checked by digest: gVisor on a host with no KVM, and otherwise a guest kernel,
    /// and Firecracker where it can run. With nothing missing it takes a few milliseconds. A control plane and a
    /// [backend of your own](Self::isolation) need neither, and get only their home.
    pub async fn setup(self) -> Result<Self> {
        create_home(&self.home_path()?)?;
        if self.uses_built_in_backend() {
            self.built_in_of_home().await?.setup(self.kernel.as_deref(), &self.progress).await?;
        }
        Ok(self)
    }

    fn uses_built_in_backend(&self) -> bool {
        #[cfg(feature = "cluster")]
        if matches!(self.member, Some(Member::Control(_))) {
            return false;
        }
        self.isolation.is_none()
    }

    /// Connects to the runtime that serves the home, as [`Runtime::connect`] does. Of the other
    /// settings only [`approver`](Self::approver), [`credentials`](Self::credentials),
    /// [`progress`](Self::progress) and [`require`](Self::require) apply.
    #[cfg(feature = "client")]
    pub async fn connect(self) -> Result<Runtime> {
        use space_api::http::{Address, SOCKET};

        use crate::connect::{Connect, Hooks};
        if !self.required_walls.is_empty() {
            let message = "only the runtime that starts the VMs can require walls";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut connect = Connect::to(Address::Socket(self.home_path()?.join(SOCKET)));
        connect.endpoint.progress = self.progress.clone();
        connect.hooks =
            Hooks { approver: self.approver.clone(), credentials: self.hooks.credentials.clone() };
        let runtime = connect.await?;
        self.check_level(runtime.isolation()).map(|()| runtime)
    }

    /// Fails unless a backend has all that is required.
    fn check_backend(&self, isolation: &dyn Isolation) -> Result<()> {
        self.check_level(isolation.info())?;
        let available = isolation.walls();
        let Some(wall) = self.required_walls.iter().find(|wall| !available.contains(wall)) else {
            return Ok(());
        };
        let message = format!("the required confinement {wall} is not available on this host");
        Err(Error::new(ErrorKind::HostSetup, message).with_remedy("see `space doctor`"))
    }

    fn check_level(&self, isolation: &IsolationInfo) -> Result<()> {
        self.required_capabilities.iter().try_for_each(|it| isolation.require(*it))?;
        let Some(level) = self.required_isolation.filter(|level| isolation.level < *level) else {
            return Ok(());
        };
        let message = format!("{level} isolation is required, and this is {isolation}");
        Err(Error::new(ErrorKind::HostSetup, message).with_remedy("see `space doctor`"))
    }

    /// The directory that is the home with these settings.
    pub fn home_path(&self) -> Result<PathBuf> {
        let default = || Some(directories::BaseDirs::new()?.data_dir().join("space"));
        let home = self.home.clone().or_else(|| variable("SPACE_HOME")).or_else(default);
        let home = home.ok_or_else(|| {
            Error::new(ErrorKind::HostSetup, "this user has no home").with_remedy("set SPACE_HOME")
        })?;
        std::path::absolute(home).context(|| "cannot use that home")
    }

    /// `last` is the name of the backend that the home last ran on.
    fn built_in(&self, last: &str) -> Result<BuiltIn> {
        let tools = self.tools.clone().or_else(|| variable("SPACE_TOOLS"));
        let tools = tools.unwrap_or(self.home_path()?.join("tools"));
        let needs_vm = self.required_capabilities.iter().any(|it| Gvisor::LACKS.contains(it))
            || self.required_walls.contains(&Wall::DiskRateLimit);
        Ok(BuiltIn { tools, chosen: self.backend, last: last.parse().ok(), needs_vm })
    }

    /// The same, for a home that another runtime may have open.
    async fn built_in_of_home(&self) -> Result<BuiltIn> {
        let last = self.stored_settings().await.map(|settings| settings.backend);
        self.built_in(&last.unwrap_or_default())
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn create_home(home: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(home);
    created.context(|| format!("cannot create the home {}", home.display()))
}
