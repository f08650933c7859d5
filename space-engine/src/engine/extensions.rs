//! The extension points for multi-host operation, and their single-host defaults.

use std::{path::Path, sync::Arc};

use space_core::StateStore;
use space_store::Key;

use crate::{
    access::RecordIndex,
    capacity::HostShare,
    checkpoints::{Catalog, CheckpointStore},
    creation::ForkOverflow,
    move_keys::MoveKeys,
    network::{AuditLog, LocalAudit, NetworkConfig},
    sandboxes::{LocalRecords, RecordStore},
    volumes::RemoteVolumes,
    workspaces::RepositoryStore,
};

/// All that differs on a host which shares its state with others.
#[derive(Debug)]
pub struct Extensions {
    /// Stores the records of this host's sandboxes.
    pub records: Arc<dyn RecordStore>,
    /// Looks up the records of sandboxes on any host.
    pub all_records: Option<Arc<dyn RecordIndex>>,
    /// Says which checkpoints there are, and gets their files.
    pub checkpoints: Arc<dyn CheckpointStore>,
    /// Gets images and templates.
    pub volumes: Arc<dyn RemoteVolumes>,
    /// Keeps the repositories of workspaces.
    pub repositories: Arc<dyn RepositoryStore>,
    /// Reads the audit logs.
    pub audit: Arc<dyn AuditLog>,
    /// Gives this host's share of each pool, and whether it accepts new VMs.
    pub share: Arc<dyn HostShare>,
    /// Takes the forks that it has no room for.
    pub overflow: Option<Arc<dyn ForkOverflow>>,
    /// What sandboxes report as the name of their host.
    pub host_name: Option<String>,
    /// The one API key that it accepts, in place of those that are stored.
    pub only_key: Option<space_core::Secret>,
    /// The fallback key for encrypting transfers, used if the home has no `move.key`.
    pub move_key: Option<Key>,
}

/// Takes the default of every method.
#[derive(Debug)]
struct SingleHost;

impl RemoteVolumes for SingleHost {}
impl RepositoryStore for SingleHost {}
impl HostShare for SingleHost {}

impl Extensions {
    pub(super) fn single_host(
        home: &Path,
        state: Arc<dyn StateStore>,
        catalog: Arc<Catalog>,
        network: &NetworkConfig,
    ) -> Self {
        Self {
            records: Arc::new(LocalRecords { state, keys: MoveKeys::new(home, None) }),
            all_records: None,
            checkpoints: catalog,
            volumes: Arc::new(SingleHost),
            repositories: Arc::new(SingleHost),
            audit: Arc::new(LocalAudit(network.gateway.clone())),
            share: Arc::new(SingleHost),
            overflow: None,
            host_name: None,
            only_key: None,
            move_key: None,
        }
    }
}
