//! Makes a runtime of its settings and of what its home has kept.

use std::{ops::RangeInclusive, path::PathBuf, sync::Arc, time::Duration};

use space_core::{Error, ErrorKind, Result, Size, StateStore, blocking};
use space_net::{Gateway, Hooks};
use space_store::Sqlite;
#[cfg(feature = "cluster")]
use space_store::fleet::Requirement;
use space_vmm::Backend;

use super::{RuntimeBuilder, create_home};
#[cfg(feature = "cluster")]
use crate::engine::cluster::{Fleet, Node, Nowhere};
use crate::{
    Runtime,
    engine::{
        Budgets, Caller, Chosen, ConfigFile, Engine, HomeLock, HomeSettings, Oversight, PROGRAMS,
        Parts, Providers,
    },
    pool::ByDemand,
};

const DATABASE: &str = "state.sqlite";
const DISK_RATES: RangeInclusive<Size> = Size::mib(1)..=Size::gib(1024);

impl RuntimeBuilder {
    /// Opens the runtime. This downloads nothing. Durable sandboxes that the runtime before left
    /// running are adopted or recovered in the background, and calls on them wait for that.
    pub async fn open(self) -> Result<Runtime> {
        let home = self.home_path()?;
        create_home(&home)?;
        let (home_lock, progress) =
            (HomeLock::take(&home, self.patience).await?, self.progress.clone());
        let path = home.join(DATABASE);
        let state = match self.state.clone() {
            Some(state) => state,
            None => Arc::new(blocking(move || Sqlite::open(&path)).await?),
        };
        let (mut chosen, mut builder) = (Chosen::read(&*state).await?, self);
        #[cfg(feature = "cluster")]
        let fleet = builder.join(&home, &chosen).await?;
        #[cfg(feature = "cluster")]
        let node =
            fleet.as_ref().and_then(|fleet| Some((fleet.id.clone(), fleet.node()?.id.clone())));
        #[cfg(not(feature = "cluster"))]
        let node = None;
        if chosen.settings.node.is_some() && chosen.settings.node != node {
            let message = format!("{} is the home of a node of a cluster", home.display());
            return Err(Error::new(ErrorKind::Conflict, message)
                .with_remedy("open it as that, or use another home"));
        }
        if builder.backend == Backend::Auto
            && (!chosen.records.is_empty() || chosen.settings.node.is_some())
        {
            builder.backend = chosen.settings.backend.parse().unwrap_or_default();
        }
        let budgets = Budgets {
            disk: builder.disk_budget.unwrap_or(chosen.settings.budgets.disk),
            memory: builder.memory_budget.unwrap_or(chosen.settings.budgets.memory),
            pools: builder.pool_budget.unwrap_or(chosen.settings.budgets.pools),
        };
        let (config, network) = match builder.network.take() {
            Some(network) => (None, network),
            None => ConfigFile::open(&home).await.map(|(file, network)| (Some(file), network))?,
        };
        let providers = Arc::new(Providers {
            own: builder.hooks.credentials.take(),
            engine: Default::default(),
        });
        let hooks = Hooks { credentials: Some(providers.clone()), ..builder.hooks.clone() };
        let gateway = Gateway::new(network, hooks, home.join("audit")).await?;
        let oversight = Oversight { gateway, config, approver: builder.approver.take(), providers };
        let shared = builder.state.clone().unwrap_or(state.clone());
        let parts =
            blocking(move || builder.assemble(home, home_lock, shared, oversight, budgets)).await?;
        let (backend, records) =
            (parts.isolation.info().name.clone(), std::mem::take(&mut chosen.records));
        #[cfg(feature = "cluster")]
        let (parts, records) = match fleet {
            Some(fleet) => fleet.enter(parts).await?,
            None => (parts, records),
        };
        let engine = Engine::open(parts, records).await?;
        if node.is_some() || !engine.is_in_cluster() {
            chosen.keep(&*state, HomeSettings { backend, budgets, node }).await?;
        }
        let session = Some(engine.open_session(None).await?);
        Ok(Runtime::embedded(Caller { session, progress, ..Caller::owner(engine) }))
    }

    /// Connects to the cluster, and takes from that what a member does not have of its own.
    #[cfg(feature = "cluster")]
    async fn join(
        &mut self,
        home: &std::path::Path,
        chosen: &Chosen,
    ) -> Result<Option<Arc<Fleet>>> {
        let Some((cluster, name)) = self.cluster.take() else { return Ok(None) };
        let (name, id) = (name.map(|name| name.parse()).transpose()?, chosen.settings.node.clone());
        if id.is_none() && !chosen.is_new() {
            let message =
                format!("{} is the home of a runtime that is in no cluster", home.display());
            return Err(Error::new(ErrorKind::Conflict, message)
                .with_remedy("use a new home, and move sandboxes with `push` and `pull`"));
        }
        let node = name.map(|name| Node::new(id.map(|(_, id)| id), &name));
        if node.is_some() {
            // One that Kubernetes has made is for all to read.
            std::fs::set_permissions(home, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        }
        self.hooks.lease = node.clone().map(|node| node as _);
        let mut required = Requirement::default();
        if node.is_none() {
            // It runs no VM, so what it was told to require is for its nodes.
            required.level = self.least_isolation.take();
            required.walls = std::mem::take(&mut self.least_walls);
        }
        let fleet = Fleet::connect(cluster, node, required).await?;
        if fleet.node().is_none() {
            self.isolation = Some(Arc::new(Nowhere::of(&fleet).await?));
            self.storage = Some(Arc::new(space_store::Directory::open(&home.join("control"))?));
        }
        self.state = Some(Arc::new(fleet.db.clone()));
        self.memory.get_or_insert(Arc::new(fleet.db.clone()));
        Ok(Some(fleet))
    }

    fn assemble(
        self,
        home: PathBuf,
        home_lock: HomeLock,
        state: Arc<dyn StateStore>,
        oversight: Oversight,
        budgets: Budgets,
    ) -> Result<Parts> {
        let isolation =
            self.isolation.clone().map_or_else(|| self.host()?.open(&home.join(PROGRAMS)), Ok)?;
        self.check(isolation.info())?;
        let standing = isolation.walls();
        if let Some(wall) = self.least_walls.iter().find(|wall| !standing.contains(wall)) {
            let message = format!("the wall {wall} is required, and cannot stand on this host");
            return Err(Error::new(ErrorKind::HostSetup, message).with_remedy("see `space doctor`"));
        }
        if let Some(rate) = self.disk_rate.filter(|it| !DISK_RATES.contains(it)) {
            let message = format!("a disk rate is from 1 MiB to 1 TiB, not {rate}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let storage = self.storage.map_or_else(|| space_store::open(&home), Ok)?;
        // On a connection of its own, no search holds up a change of state.
        let default = || Sqlite::open(&home.join(DATABASE)).map(|it| Arc::new(it) as _);
        Ok(Parts {
            memory: self.memory.map_or_else(default, Ok)?,
            home,
            home_lock,
            isolation,
            storage,
            state,
            oversight,
            guest_timeout: self.guest_timeout.unwrap_or(Duration::from_secs(120)),
            disk_rate: self.disk_rate,
            cache_limit: self.cache_limit.unwrap_or(Size::gib(20)),
            budgets,
            pool: self.pool.unwrap_or_else(|| Arc::new(ByDemand)),
            #[cfg(feature = "cluster")]
            fleet: None,
        })
    }
}
