//! Takes a home over from the runtime before, and leaves it to the next.

use std::{
    collections::HashSet,
    fs::{File, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use space_core::{
    Adopt, Approver, Context, Document, Error, ErrorKind, Isolation, NoteStore, Pool, Progress,
    Result, Shelf, Size, StateStore, Storage, lock,
};
use space_net::Gateway;
use space_store::Images;

use super::{
    Backends, Budgets, Caller, ConfigFile, Desired, Engine, Providers,
    admission::Limits,
    budget::Budget,
    catalog::{Catalog, REMOVED},
    cell::{Cell, Presence},
    closed, disk,
    keys::Keyring,
    pools::{self, Pools},
    record::Record,
    upkeep,
};
use crate::{
    api::requests::{About, Leave, Nothing},
    stored,
};

/// How many events a listener may be behind.
const EVENTS: usize = 4096;

pub(crate) struct Oversight {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) config: Option<ConfigFile>,
    pub(crate) approver: Option<Arc<dyn Approver>>,
    pub(crate) providers: Arc<Providers>,
}

pub(crate) struct Parts {
    pub(crate) home: PathBuf,
    pub(crate) home_lock: HomeLock,
    pub(crate) isolation: Arc<dyn Isolation>,
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) state: Arc<dyn StateStore>,
    pub(crate) memory: Arc<dyn NoteStore>,
    pub(crate) oversight: Oversight,
    pub(crate) guest_timeout: Duration,
    pub(crate) disk_rate: Option<Size>,
    pub(crate) cache_limit: Size,
    pub(crate) budgets: Budgets,
    pub(crate) pool: Arc<dyn Pool>,
    #[cfg(feature = "cluster")]
    pub(crate) fleet: Option<Arc<super::cluster::Fleet>>,
}

impl Engine {
    /// Returns once it knows what there is. Sandboxes are adopted and recovered in the background.
    pub(crate) async fn open(parts: Parts, records: Vec<Document>) -> Result<Arc<Self>> {
        let Parts {
            home,
            home_lock,
            isolation,
            storage,
            state,
            memory,
            oversight: Oversight { gateway, config, approver, providers },
            guest_timeout,
            disk_rate,
            cache_limit,
            budgets,
            pool,
            #[cfg(feature = "cluster")]
            fleet,
        } = parts;
        let removed: HashSet<_> =
            state.list(REMOVED).await?.iter().map(|it| it.id.parse()).collect::<Result<_>>()?;
        let images = Images::new(storage.clone(), home.join("cache/digests"), Progress::default());
        let catalog = Catalog::new(&storage.list(Shelf::Checkpoints).await?, &removed);
        let (limits, pools, keyring) = (Limits::default(), Pools::new(pool), Keyring::default());
        #[cfg(feature = "cluster")]
        let keyring = match fleet.as_ref().filter(|fleet| fleet.node().is_some()) {
            Some(fleet) => Keyring::only(&fleet.password())?,
            None => keyring,
        };
        let engine = Arc::new_cyclic(|engine| Self {
            keyring,
            board: Arc::default(),
            catalog,
            limits,
            budget: Budget::new(budgets),
            pools,
            memory,
            roster: Mutex::default(),
            workspaces: Default::default(),
            lines: Default::default(),
            templates: Mutex::default(),
            backends: Arc::new(Backends {
                engine: engine.clone(),
                isolation,
                storage,
                images,
                gateway,
                guest_timeout,
                disk_rate,
                tasks: Default::default(),
                closing: Default::default(),
                processors: Mutex::default(),
                making: Mutex::default(),
                #[cfg(feature = "cluster")]
                fleet,
            }),
            home,
            events: tokio::sync::broadcast::Sender::new(EVENTS),
            left: Default::default(),
            cache: Default::default(),
            cache_limit,
            disk: disk::Keeper::new(budgets.disk),
            state,
            registry: Mutex::default(),
            config: config.into(),
            approver,
            waiting: Default::default(),
            home_lock: Mutex::new(Some(home_lock)),
        });
        providers.engine.get_or_init(|| Arc::downgrade(&engine));
        for id in removed.into_iter().filter(|id| engine.catalog.hold(*id).is_none()) {
            engine.state.remove(Document::new(REMOVED, id, 1, "")).await?;
        }
        if engine.is_in_cluster() { engine.refresh().await } else { engine.read_shared().await }?;
        engine.watch_disk().await;
        engine.finish_applies().await;
        engine.load(records).await?;
        for cell in engine.cells() {
            let (is_over, is_settled) = {
                let live = cell.live();
                let is_orphan = !live.record.durable && !engine.is_in_cluster();
                (live.is_over() || is_orphan, live.is_settled())
            };
            // One whose time ran out, or whose handles went with the last runtime, is not seen again.
            if is_over {
                engine
                    .remove(&cell)
                    .await
                    .unwrap_or_else(|error| engine.emit(&cell, crate::EventKind::Failed { error }));
            } else if !is_settled {
                engine.clone().settle_later(cell);
            }
        }
        tokio::spawn(upkeep::run(Arc::downgrade(&engine), engine.closing.clone()));
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &engine.fleet {
            engine.serve_in(fleet);
            if fleet.node().is_none() {
                return Ok(engine);
            }
        }
        pools::keeper::start(&engine);
        Ok(engine)
    }

    /// Every record is read before anything is taken for garbage.
    async fn load(self: &Arc<Self>, records: Vec<Document>) -> Result<()> {
        let mut garbage: HashSet<_> =
            self.storage.list(Shelf::Scratch).await?.into_iter().collect();
        let adopt =
            async |volume| self.isolation.adopt(Adopt::new(self.storage.path(&volume))).await;
        for (record, generation) in decode(records).await? {
            let mut presence = Presence::None;
            if let Some(volume) = record.vm.as_ref().map(|vm| vm.volume()).transpose()? {
                garbage.remove(&volume);
                let machine = adopt(volume).await.map_err(|error| error.during(record.id))?;
                presence = machine.map_or(presence, |machine| Presence::Unclaimed(machine.into()));
            }
            self.enrol(record, generation, presence).await?;
        }
        for volume in garbage {
            match adopt(volume.clone()).await {
                Ok(machine) => self.clear_away(machine.as_deref(), &volume).await,
                Err(error) => {
                    tracing::warn!(%error, %volume, "a VM that no sandbox has is left running")
                }
            }
        }
        // In a cluster they may be another node's.
        let listed = self.catalog.listed().into_iter().filter(|_| !self.is_in_cluster());
        let owners: HashSet<_> = listed.map(|entry| entry.sandbox).collect();
        for owner in
            owners.into_iter().filter(|owner| !lock(&self.registry).cells.contains_key(owner))
        {
            self.catalog.drop_automatic(owner);
        }
        if let Err(error) = self.collect().await {
            tracing::warn!(%error, "a removed checkpoint stays until the next start");
        }
        Ok(())
    }

    /// Makes a stored sandbox one of this runtime's.
    pub(super) async fn enrol(
        self: &Arc<Self>,
        record: Record,
        generation: u64,
        presence: Presence,
    ) -> Result<Arc<Cell>> {
        let (gate, head) = (self.gate_of(&record)?, record.head_checkpoint());
        let pin = head.and_then(|id| self.catalog.hold(id));
        #[cfg(feature = "cluster")]
        let pin = match &self.fleet {
            Some(fleet) => {
                fleet.unseal(&record, &gate)?;
                self.enter_checkpoint(fleet, head).await?
            }
            None => pin,
        };
        let masks = self.masks_of(record.line());
        let cell = Arc::new(Cell::new(record, gate, masks, generation, presence, pin));
        lock(&self.registry).insert(cell.clone());
        Ok(cell)
    }

    /// Removes the ephemeral sandboxes, suspends the durable ones if told to, and lets go of the home.
    async fn leave(self: Arc<Self>, suspend: bool) -> Result<()> {
        let _turn = self.turn_to_make(stored::digest(&"leave")?).await;
        if lock(&self.home_lock).is_none() {
            return Ok(());
        }
        #[cfg(feature = "cluster")]
        if self.node().is_some()
            && suspend
            && let Err(error) = self.drain().await
        {
            tracing::warn!(%error, "the sandboxes that could not move are suspended here");
        }
        let cells = {
            let registry = lock(&self.registry);
            self.closing.cancel();
            registry.cells.values().cloned().collect::<Vec<_>>()
        };
        let leave = async |cell: Arc<Cell>| {
            if !cell.live().record.durable {
                return self.remove(&cell).await;
            }
            let _turn = cell.turn.lock().await;
            let desired = cell.live().record.desired;
            match suspend && desired != Desired::Removed {
                true => self
                    .drive(&cell, desired.max(Desired::Suspended))
                    .await
                    .map_err(|error| error.during(format!("cannot suspend {}", cell.id))),
                false => Ok(()),
            }
        };
        let at_once = 2 * std::thread::available_parallelism().map_or(1, usize::from);
        let leaving: Vec<_> = cells.iter().cloned().map(leave).collect();
        let outcomes: Vec<_> = stream::iter(leaving).buffer_unordered(at_once).collect().await;
        self.tasks.close();
        self.tasks.wait().await;
        self.pools.empty().await;
        self.stop_watching_disk().await;
        if cells.iter().all(|cell| cell.live().gone || cell.live().record.vm.is_none()) {
            self.storage.close().await;
        }
        for cell in cells {
            if let Presence::Instance(instance) = std::mem::take(&mut cell.live().presence) {
                instance.hang_up(closed());
            }
        }
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            self.retire(fleet, suspend).await;
        }
        lock(&self.home_lock).take();
        self.left.cancel();
        outcomes.into_iter().collect()
    }
}

impl Caller {
    pub(crate) fn description(&self) -> About {
        About {
            isolation: self.isolation.info().clone(),
            storage: self.storage.info().clone(),
            release: env!("CARGO_PKG_VERSION").into(),
            namespace: self.namespace.clone(),
            agent: self.agent.clone(),
            role: self.role(),
            is_cluster: self.is_in_cluster(),
        }
    }

    pub(crate) async fn about(self, _: Nothing) -> Result<About> {
        #[cfg(feature = "cluster")]
        if let Some((fleet, _)) = self.control() {
            return self.describe_cluster(fleet).await;
        }
        Ok(self.description())
    }

    pub(crate) async fn shut_down(self, request: Leave) -> Result<()> {
        self.engine.leave(!request.detach).await
    }
}

#[derive(Debug)]
pub(crate) struct HomeLock(File);

impl HomeLock {
    pub(crate) async fn take(home: &Path, patience: Duration) -> Result<Self> {
        let (failed, began) =
            (|| format!("cannot lock the home {}", home.display()), Instant::now());
        // Whoever can read it can hold it.
        let file = File::options().append(true).create(true).mode(0o600).open(home.join("lock"));
        let file = file.context(failed)?;
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if began.elapsed() < patience => {}
                Err(TryLockError::WouldBlock) => {
                    let message = format!("another runtime has the home {} open", home.display());
                    return Err(Error::new(ErrorKind::Busy, message)
                        .with_remedy("wait for it, connect to it, or use another home"));
                }
                locked => return locked.map(|()| Self(file)).context(failed),
            }
            // A blocking lock could not be given up.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for HomeLock {
    fn drop(&mut self) {
        // Closing is not enough while another thread is between `fork` and `exec`.
        let _ = self.0.unlock();
    }
}

/// Each record with its generation. This is most of the work of opening a large home, so every
/// processor takes a share.
async fn decode(mut documents: Vec<Document>) -> Result<Vec<(Record, u64)>> {
    let decode = |Document { id, generation, body, .. }| {
        Ok((stored::decode(body.as_bytes(), format_args!("the record of {id}"))?, generation))
    };
    let shares =
        (1..=std::thread::available_parallelism().map_or(1, usize::from)).rev().map(|left| {
            let share: Vec<_> = documents.drain(..documents.len() / left).collect();
            space_core::blocking(move || share.into_iter().map(decode).collect::<Vec<_>>())
        });
    futures::future::join_all(shares).await.into_iter().flatten().collect()
}
