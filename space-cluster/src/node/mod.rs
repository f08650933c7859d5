//! A node: the engine of one host, with its state in the cluster's database and bucket.

mod arrivals;
mod checkpoints;
mod departures;
mod heartbeat;
mod precopy;
mod records;
mod relatives;
mod repositories;
mod service;
mod state;
mod uploads;
mod volumes;

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use space_core::{Isolation, Name, NoteStore, Result, Size};
use space_engine::{
    Engine, Extensions, Settings, capacity::host_memory, checkpoints::Catalog,
    documents::Documents, metadata::Foundation,
};
use space_net::Lease;

use self::{
    checkpoints::NodeCheckpoints,
    records::NodeRecords,
    repositories::Repositories,
    state::{NodeAudit, NodeState},
    volumes::BucketVolumes,
};
use crate::{feed::Feed, identity, rows::AllRecords, settings::Cluster, shared::Shared};

const DATABASE_CONNECTIONS: u32 = 3;

/// A node that has reached its cluster, and has no engine yet.
#[derive(Debug)]
pub struct Joining {
    shared: Arc<Shared>,
    state: Arc<NodeState>,
}

/// The member of a cluster that runs VMs, as a [`Service`](space_api::Service).
#[derive(Debug)]
pub struct Node {
    engine: Arc<Engine>,
    shared: Arc<Shared>,
    state: Arc<NodeState>,
    feed: Arc<Feed>,
    documents: Arc<Documents>,
    records: Arc<NodeRecords>,
    checkpoints: Arc<NodeCheckpoints>,
    volumes: Arc<BucketVolumes>,
    isolation: Arc<dyn Isolation>,
    memory_budget: Size,
    /// Held while sandboxes come in or go out.
    moving: tokio::sync::Mutex<()>,
    /// The sessions of control planes that it knows.
    sessions: Mutex<HashSet<u64>>,
}

impl Joining {
    /// `id` is the one that this home's node has had before, if it has had one.
    pub async fn connect(cluster: Cluster, name: &Name, id: Option<String>) -> Result<Self> {
        let state = Arc::new(NodeState::new(id, name));
        let as_node = |db: space_store::Postgres| db.as_node(&state.id).apart(DATABASE_CONNECTIONS);
        let shared = Arc::new(Shared::connect(cluster, Some(&state.id), as_node).await?);
        Ok(Self { shared, state })
    }

    /// The id of the cluster and that of the node, for the home to keep.
    pub fn membership(&self) -> (String, String) {
        (self.shared.id.clone(), self.state.id.clone())
    }

    /// What the node's gateway must check before anything goes out.
    pub fn lease(&self) -> Arc<dyn Lease> {
        self.state.clone()
    }

    /// The cluster's notes.
    pub fn notes(&self) -> Arc<dyn NoteStore> {
        Arc::new(self.shared.db.clone())
    }

    /// Registers the node, and opens its engine with the sandboxes that it has had.
    pub async fn open(self, mut settings: Settings) -> Result<Arc<Node>> {
        let Self { shared, state } = self;
        let isolation = settings.isolation.clone();
        let memory_budget = *settings.budgets.memory.get_or_insert_with(host_memory);
        let asked = state::uptime();
        state.register(&shared, &*isolation, memory_budget).await?;
        state.extend_lease(asked, shared.lease);
        let stored_records = shared.db.records(true).await?;

        let db = Arc::new(shared.db.clone());
        let feed = Arc::new(Feed::new(shared.lease_db.clone()));
        let foundation = Foundation::new(db.clone(), feed.clone());
        let catalog = Arc::new(Catalog::open(settings.storage.clone(), db).await?);
        let volumes =
            Arc::new(BucketVolumes::new(shared.clone(), state.clone(), settings.storage.clone()));
        let checkpoints = Arc::new(NodeCheckpoints::new(
            volumes.clone(),
            catalog.clone(),
            foundation.tasks.clone(),
        ));
        let records = Arc::new(NodeRecords::new(
            shared.clone(),
            foundation.quotas.clone(),
            checkpoints.clone(),
        ));
        let extensions = Extensions {
            records: records.clone(),
            all_records: Some(Arc::new(AllRecords {
                shared: shared.clone(),
                access: foundation.access.clone(),
            })),
            checkpoints: checkpoints.clone(),
            volumes: volumes.clone(),
            repositories: Arc::new(Repositories::new(
                &settings.home,
                shared.clone(),
                state.clone(),
            )),
            audit: Arc::new(NodeAudit { shared: shared.clone(), state: state.clone() }),
            share: state.clone(),
            overflow: Some(records.clone()),
            host_name: Some(state.name.clone()),
            only_key: Some(identity::password(&shared)),
            move_key: Some(shared.key.clone()),
        };
        let node = Arc::new(Node {
            engine: Engine::open_extended(
                settings,
                &foundation,
                catalog,
                extensions,
                stored_records,
            )
            .await?,
            shared,
            state,
            feed,
            documents: foundation.documents,
            records,
            checkpoints,
            volumes,
            isolation,
            memory_budget,
            moving: Default::default(),
            sessions: Mutex::default(),
        });
        node.start_heartbeat();
        Ok(node)
    }
}
