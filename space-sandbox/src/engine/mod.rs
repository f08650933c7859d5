//! The embedded runtime, behind the operations of [`api`](crate::api).
//!
//! Each sandbox has a [`cell`] with its desired state. [`plan`] says which step brings the sandbox
//! nearer to that, and [`reconcile`] takes it.

mod admission;
mod agents;
mod approvals;
mod budget;
pub(crate) mod cache;
mod catalog;
mod cell;
#[cfg(feature = "cluster")]
pub(crate) mod cluster;
mod config;
mod create;
mod disk;
mod history;
mod home;
pub(crate) mod instance;
pub(crate) mod keys;
mod lifecycle;
pub(crate) mod manifest;
mod masks;
pub(crate) mod moving;
mod nodes;
mod notes;
mod open;
mod outbound;
mod plan;
mod pools;
mod processors;
mod questions;
mod reconcile;
pub(crate) mod record;
mod recovery;
mod registry;
mod removal;
mod retention;
pub(crate) mod rights;
mod saving;
mod sealing;
pub(crate) mod service;
mod shared;
mod supervisor;
mod upkeep;
mod workspaces;

use std::{
    collections::HashMap,
    ops::Deref,
    path::PathBuf,
    sync::{Arc, Mutex, Weak},
    time::{Duration, SystemTime},
};

#[cfg(feature = "cluster")]
use budget::host_memory;
pub(crate) use config::ConfigFile;
pub(crate) use home::{Budgets, Chosen, HomeSettings};
pub(crate) use open::{HomeLock, Oversight, Parts};
pub(crate) use plan::Desired;
pub(crate) use questions::Providers;
use space_core::{
    Approver, Digest, Error, ErrorKind, Isolation, Machine, Name, NoteStore, Progress, Result,
    Role, SandboxId, Size, StateStore, Storage, Volume, lock,
};
use space_net::Gateway;
use space_store::Images;
use tokio::sync::broadcast;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{admission::Limits, catalog::Catalog, cell::Cell, registry::Registry};
use crate::{Event, EventKind, api::Listener};

/// The directory in the home where a backend keeps its programs.
pub(crate) const PROGRAMS: &str = "programs";
/// Where in the home a server listens.
pub(crate) const SOCKET: &str = "socket";

/// What a VM needs of its runtime.
#[derive(Debug)]
pub(crate) struct Backends {
    pub(crate) isolation: Arc<dyn Isolation>,
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) images: Images,
    pub(crate) gateway: Arc<Gateway>,
    #[cfg(feature = "cluster")]
    pub(crate) fleet: Option<Arc<cluster::Fleet>>,
    /// What serves a guest its workspace and its notes.
    engine: Weak<Engine>,
    pub(crate) guest_timeout: Duration,
    pub(crate) disk_rate: Option<Size>,
    /// The host work that closing waits for.
    pub(crate) tasks: TaskTracker,
    pub(crate) closing: CancellationToken,
    /// Those of every VM, whether it is a sandbox's, a build's or a pool's.
    processors: Mutex<Vec<Weak<processors::Processors>>>,
    making: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

impl Backends {
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.closing.is_cancelled() { Err(closed()) } else { Ok(()) }
    }

    /// Waits until nobody else is making what `key` stands for.
    pub(crate) async fn turn_to_make(&self, key: Digest) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut making = lock(&self.making);
            making.retain(|_, turn| turn.strong_count() > 0);
            let turn = making.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            making.insert(key, Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }

    /// Runs host work to its end, even if the returned future is dropped.
    pub(crate) fn finish<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = T> + use<T, F> {
        space_core::uninterrupted(
            self.tasks.track_future(tracing::Instrument::in_current_span(work)),
        )
    }

    /// Runs work that ends when it is dropped, or when the runtime closes.
    pub(crate) async fn while_open<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let work = self.tasks.track_future(self.closing.run_until_cancelled(work));
        work.await.unwrap_or_else(|| Err(closed()))
    }

    /// Makes sure that a volume is here, if a cluster has it.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub(crate) async fn fetch(&self, namespace: &Name, volume: &Volume) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            self.download(fleet, namespace, volume).await?;
        }
        Ok(())
    }

    /// Ends a VM and removes its files.
    async fn clear_away(&self, machine: Option<&dyn Machine>, volume: &Volume) {
        if let Some(machine) = machine {
            machine.kill().await;
        }
        if let Err(error) = self.storage.remove(volume).await {
            tracing::warn!(%error, "the files of a VM stay until the next start");
        }
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Interrupted, "the runtime is closed")
}

/// Its own background tasks hold it weakly, so it goes with the last handle.
#[derive(Debug)]
pub(crate) struct Engine {
    pub(crate) backends: Arc<Backends>,
    pub(crate) home: PathBuf,
    pub(crate) events: broadcast::Sender<Event>,
    /// Cancelled once it has let go of the home.
    pub(crate) left: CancellationToken,
    cache: Arc<cache::Cache>,
    cache_limit: Size,
    disk: disk::Keeper,

    state: Arc<dyn StateStore>,
    memory: Arc<dyn NoteStore>,
    /// Nothing else is locked while this is.
    roster: Mutex<agents::Roster>,
    workspaces: workspaces::Workspaces,
    lines: masks::Lines,
    pub(crate) templates: crate::template::Library,
    catalog: Catalog,
    registry: Mutex<Registry>,
    limits: Limits,
    budget: budget::Budget,
    pools: pools::Pools,
    /// `None` if the operator's settings were given in Rust.
    config: tokio::sync::Mutex<Option<ConfigFile>>,
    approver: Option<Arc<dyn Approver>>,
    waiting: approvals::Waiting,
    board: Arc<questions::Board>,
    keyring: keys::Keyring,
    home_lock: Mutex<Option<HomeLock>>,
}

impl Deref for Engine {
    type Target = Backends;

    fn deref(&self) -> &Backends {
        &self.backends
    }
}

impl Engine {
    fn cell(&self, id: SandboxId) -> Option<Arc<Cell>> {
        lock(&self.registry).cells.get(&id).cloned()
    }

    fn emit(&self, cell: &Cell, kind: EventKind) {
        let (sandbox, namespace) = (cell.id, cell.namespace.to_string());
        match &kind {
            EventKind::Failed { error } => {
                tracing::warn!(%sandbox, %error, "background work failed")
            }
            EventKind::Notice { text } => tracing::warn!(%sandbox, "{text}"),
            event => tracing::info!(%sandbox, ?event),
        }
        let (time, agent) = (SystemTime::now(), cell.live().record.holder().map(String::from));
        let _ = self.events.send(Event { time, namespace, sandbox, agent, kind });
    }
}

/// The engine, as one user of it sees it.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) engine: Arc<Engine>,
    pub(crate) namespace: Name,
    /// `None` is the operator.
    pub(crate) agent: Option<Name>,
    /// That of its key. Whoever has the home or its socket is an admin.
    pub(crate) role: Role,
    pub(crate) proof: keys::Proof,
    /// Whose handles keep ephemeral sandboxes alive. A plain HTTP client has none.
    pub(crate) session: Option<u64>,
    pub(crate) progress: Progress,
    /// Gets what the steps of a build print.
    pub(crate) output: Option<Listener>,
    /// Whether the files that its build copies are ones that this process has made.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    pub(crate) has_own_files: bool,
    /// Keeps the cached volumes that its operation uses.
    pub(crate) cache_lease: Option<Arc<cache::CacheLease>>,
}

impl Caller {
    /// An admin in the default namespace, with no session.
    pub(crate) fn owner(engine: Arc<Engine>) -> Self {
        let (namespace, agent, proof, session, progress, output, has_own_files) =
            Default::default();
        Self {
            engine,
            namespace,
            agent,
            role: Role::Admin,
            proof,
            session,
            progress,
            output,
            has_own_files,
            cache_lease: None,
        }
    }
}

impl std::fmt::Debug for Caller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Caller").field("home", &self.home).finish_non_exhaustive()
    }
}

impl Deref for Caller {
    type Target = Arc<Engine>;

    fn deref(&self) -> &Arc<Engine> {
        &self.engine
    }
}
