//! Makes a runtime of its settings and of what its home has kept.

use std::{
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use space_api::{Caller, Service};
use space_core::{Error, ErrorKind, Isolation, Result, Size, StateStore, Storage, blocking};
use space_engine::{
    Engine, Settings,
    home::{Budgets, HomeLock, HomeSettings, PROGRAMS, StoredHome},
    network::NetworkConfig,
    pools::ByDemand,
};
use space_store::Sqlite;

use super::{Backend, RuntimeBuilder, create_home};
use crate::{Runtime, runtime::Embedded};

const DATABASE: &str = "state.sqlite";
const DISK_RATES: RangeInclusive<Size> = Size::mib(1)..=Size::gib(1024);

/// A home that this process has locked.
pub(super) struct Home {
    pub(super) path: PathBuf,
    pub(super) lock: HomeLock,
    pub(super) state: Arc<dyn StateStore>,
    pub(super) stored: StoredHome,
}

/// A runtime that is open, and the settings of its gateway if it has one.
pub(super) type Opened = (Arc<dyn Service>, Option<Arc<NetworkConfig>>);

pub(super) fn node_home_error(home: &Path) -> Error {
    let message = format!("{} is the home of a node of a cluster", home.display());
    Error::new(ErrorKind::Conflict, message).with_remedy("open it as that, or use another home")
}

/// The settings to persist in the home for the next runtime.
pub(super) fn settings_to_persist(settings: &Settings) -> HomeSettings {
    HomeSettings {
        backend: settings.isolation.info().name.clone(),
        budgets: settings.budgets,
        membership: None,
    }
}

/// A budget that is never enforced would fill the host's disk.
async fn check_can_measure(storage: &dyn Storage) -> Result<()> {
    match storage.used().await {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let message = format!(
                "the storage {} cannot measure itself, so it cannot have a disk budget",
                storage.info().name
            );
            Err(Error::new(ErrorKind::Unsupported, message)
                .with_remedy("implement `Storage::used`, or open with `disk_budget(None)`"))
        }
        used => used.map(drop),
    }
}

impl RuntimeBuilder {
    /// Opens the runtime. This downloads nothing. Durable sandboxes that the runtime before left
    /// running are adopted or recovered in the background, and calls on them wait for that.
    ///
    /// ```no_run
    /// # async fn example() -> space_sandbox::Result<()> {
    /// use space_sandbox::{IsolationLevel, Runtime};
    ///
    /// let builder = Runtime::builder().home("/var/lib/space").require(IsolationLevel::Hardware);
    /// let runtime = builder.setup().await?.open().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Busy` if another runtime has the home. `HostSetup` if the host lacks a kernel, a VMM or
    /// something that is [required](Self::require), with a remedy. `Incompatible` if a later release
    /// has written the home.
    pub async fn open(self) -> Result<Runtime> {
        let progress = self.progress.clone();
        let home = self.lock_home().await?;
        let (service, network) = cfg_select! {
            feature = "cluster" => self.open_member(home).await?,
            _ => self.open_single_host(home).await?,
        };
        let session = Some(service.open_session(None).await?);
        let caller = Caller { session, progress, ..Caller::admin() };
        Ok(Runtime::embedded(Embedded { service, caller, network }))
    }

    /// What the last runtime has stored in the home, if that can be read. This creates nothing.
    pub(super) async fn stored_settings(&self) -> Option<HomeSettings> {
        let state = match self.state.clone() {
            Some(state) => state,
            None => {
                let database =
                    Some(self.home_path().ok()?.join(DATABASE)).filter(|it| it.exists())?;
                Arc::new(blocking(move || Sqlite::open(&database)).await.ok()?)
            }
        };
        HomeSettings::read(&*state).await.ok()
    }

    async fn lock_home(&self) -> Result<Home> {
        let path = self.home_path()?;
        create_home(&path)?;
        let lock = HomeLock::take(&path, self.lock_timeout).await?;
        let database = path.join(DATABASE);
        let state = match self.state.clone() {
            Some(state) => state,
            None => Arc::new(blocking(move || Sqlite::open(&database)).await?),
        };
        Ok(Home { stored: StoredHome::read(&*state).await?, path, lock, state })
    }

    pub(super) async fn open_single_host(self, home: Home) -> Result<Opened> {
        let Home { path, lock, state, mut stored } = home;
        if stored.settings.membership.is_some() {
            return Err(node_home_error(&path));
        }
        let settings = self.engine_settings(path, lock, &stored).await?;
        let kept = settings_to_persist(&settings);
        let network = settings.network.clone();
        let engine =
            Engine::open(settings, state.clone(), std::mem::take(&mut stored.records)).await?;
        stored.update(&*state, kept).await?;
        Ok((engine, Some(network)))
    }

    /// What was not chosen is taken from the runtime before, or else has its default.
    pub(super) async fn engine_settings(
        mut self,
        home: PathBuf,
        lock: HomeLock,
        stored: &StoredHome,
    ) -> Result<Settings> {
        let HomeSettings { backend, budgets, membership } = &stored.settings;
        if self.backend == Backend::Auto && (!stored.records.is_empty() || membership.is_some()) {
            self.backend = backend.parse().unwrap_or_default();
        }
        let budgets = Budgets {
            disk: self.disk_budget.unwrap_or(budgets.disk),
            memory: self.memory_budget.unwrap_or(budgets.memory),
            pools: self.pool_budget.unwrap_or(budgets.pools),
        };
        if let Some(storage) = self.storage.as_deref().filter(|_| budgets.disk.is_some()) {
            check_can_measure(storage).await?;
        }
        if let Some(rate) = self.disk_rate.filter(|it| !DISK_RATES.contains(it)) {
            let message = format!("a disk rate is from 1 MiB to 1 TiB, not {rate}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let network = NetworkConfig::open(&home, self.network.take(), self.hooks.clone()).await?;
        let isolation = match self.isolation.clone() {
            Some(own) => own,
            None => self.built_in(backend)?.open(&home.join(PROGRAMS)).await?,
        };
        blocking(move || self.open_backends(home, lock, isolation, network, budgets)).await
    }

    fn open_backends(
        self,
        home: PathBuf,
        home_lock: HomeLock,
        isolation: Arc<dyn Isolation>,
        network: NetworkConfig,
        budgets: Budgets,
    ) -> Result<Settings> {
        self.check_backend(&*isolation)?;
        // Notes get their own SQLite connection, so that a search does not block state writes.
        let default_notes = || Sqlite::open(&home.join(DATABASE)).map(|it| Arc::new(it) as _);
        Ok(Settings {
            storage: self.storage.map_or_else(|| space_store::open(&home), Ok)?,
            notes: self.notes.map_or_else(default_notes, Ok)?,
            planner: self.pool.unwrap_or_else(|| Arc::new(ByDemand::default())),
            home,
            home_lock,
            isolation,
            network: network.into(),
            approver: self.approver,
            guest_timeout: self.guest_timeout.unwrap_or(Duration::from_secs(120)),
            disk_rate: self.disk_rate,
            cache_limit: self.cache_limit.unwrap_or(Size::gib(20)),
            budgets,
        })
    }
}
