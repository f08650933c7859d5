//! The engine, which owns all components and dispatches operations to them.

mod assemble;
mod close;
mod dispatch;
mod extensions;
mod open;

use std::{path::PathBuf, sync::Arc, time::Duration};

pub use extensions::Extensions;
use space_core::{Approver, Isolation, NoteStore, Pool, Size, Storage};

use crate::{
    creation::Creator,
    disk::{CacheKeeper, DiskWatch},
    guest_services::InternalHost,
    handoff::Handoffs,
    history::History,
    home::{Budgets, HomeLock},
    lifecycle::Lifecycle,
    metadata::Metadata,
    network::{Gates, NetworkConfig},
    pools::Pools,
    sandboxes::Sandboxes,
    sessions::Sessions,
    tasks::Tasks,
    templates::Templates,
    transfer::Transfers,
    upkeep::Upkeep,
    vm::Vms,
    work::Work,
    workspaces::Workspaces,
};

/// What an [`Engine`] is opened with.
#[derive(Debug)]
pub struct Settings {
    /// Its directory.
    pub home: PathBuf,
    /// The lock of that.
    pub home_lock: HomeLock,
    /// What runs its VMs.
    pub isolation: Arc<dyn Isolation>,
    /// What keeps its volumes.
    pub storage: Arc<dyn Storage>,
    /// What keeps its notes.
    pub notes: Arc<dyn NoteStore>,
    /// What sizes its pools.
    pub planner: Arc<dyn Pool>,
    /// Its gateway.
    pub network: Arc<NetworkConfig>,
    /// The embedder's answers to `ask` rules.
    pub approver: Option<Arc<dyn Approver>>,
    /// How long a guest may be silent.
    pub guest_timeout: Duration,
    /// How much a guest may read and write in a second, unless that is the default.
    pub disk_rate: Option<Size>,
    /// How much of the cache may stay although nothing needs it.
    pub cache_limit: Size,
    /// The most that it may use of its host.
    pub budgets: Budgets,
}

/// The runtime of one host, as a [`Service`](space_api::Service).
///
/// It only routes operations to its parts, and keeps those alive. Background tasks hold them weakly,
/// so they go with the engine. The public parts are those that an [extension](Extensions) drives.
#[derive(Debug)]
pub struct Engine {
    /// The work that is under way.
    pub tasks: Arc<Tasks>,
    /// Its sandboxes.
    pub sandboxes: Arc<Sandboxes>,
    /// What starts and ends them.
    pub lifecycle: Arc<Lifecycle>,
    /// Its warm pools.
    pub pools: Arc<Pools>,
    /// Its workspaces.
    pub workspaces: Arc<Workspaces>,
    home: PathBuf,
    metadata: Arc<Metadata>,
    vms: Arc<Vms>,
    gates: Arc<Gates>,
    templates: Arc<Templates>,
    creator: Arc<Creator>,
    transfers: Arc<Transfers>,
    cache: Arc<CacheKeeper>,
    disk_watch: Arc<DiskWatch>,
    upkeep: Arc<Upkeep>,
    history: History,
    handoffs: Handoffs,
    sessions: Sessions,
    work: Work,
    _internal_host: Arc<InternalHost>,
    /// Held while it closes.
    closing: tokio::sync::Mutex<()>,
}
