//! A control plane's periodic tasks: it expires leases, places sandboxes and collects garbage.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use space_core::{Error, ErrorKind, IsolationLevel, Result, lock};
use space_store::fleet::{NodeRow, Requirement};

use super::ControlPlane;
use crate::{background::Loops, shared::Shared};

/// How often the masks that nothing needs are removed.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

/// What the last check of the nodes has found.
#[derive(Debug, Default)]
pub(super) struct Health {
    pub(super) required: Requirement,
    /// The error for a live node that does not meet `required`, if there is one.
    shortfall: Mutex<Option<Error>>,
    /// Whether it serves beyond loopback, and has not been told that emulation may be served there.
    pub(super) refuses_emulation: AtomicBool,
    /// A node that is emulated, and needed no consent for that because it listens on loopback.
    emulated: Mutex<Option<String>>,
    /// Since when the database has answered each time.
    reachable_since: Mutex<Option<Instant>>,
}

impl Health {
    pub(super) fn new(required: Requirement) -> Self {
        Self { required, ..Self::default() }
    }

    fn note(&self, nodes: &[NodeRow]) {
        let mut live = nodes.iter().filter(|it| it.is_live);
        *lock(&self.shortfall) = live.find_map(|it| self.required.check(it).err());
        let is_loopback =
            |url: &String| ["https://127.", "https://[::1]"].iter().any(|it| url.starts_with(it));
        let mut emulated =
            nodes.iter().filter(|it| it.isolation.level < IsolationLevel::UserKernel);
        *lock(&self.emulated) =
            emulated.find(|it| it.url.iter().any(is_loopback)).map(|it| it.name.clone());
    }

    /// Fails while a node lacks the isolation that this control plane requires.
    pub(super) fn check_required(&self) -> Result<()> {
        lock(&self.shortfall).clone().map_or(Ok(()), Err)
    }

    /// Fails while emulation would be served beyond loopback with nobody's consent.
    pub(super) fn check_emulation(&self) -> Result<()> {
        let Some(node) =
            lock(&self.emulated).clone().filter(|_| self.refuses_emulation.load(Relaxed))
        else {
            return Ok(());
        };
        let message = format!(
            "this control plane listens on a non-loopback address, and node {node} uses emulation, which is not a security boundary"
        );
        Err(Error::new(ErrorKind::HostSetup, message)
            .with_remedy("end that node, or allow emulation"))
    }
}

impl ControlPlane {
    pub(super) fn start_monitoring(self: &Arc<Self>) {
        let loops = Loops { owner: self, closed: &self.foundation.tasks.closed };
        let heartbeat = self.shared.heartbeat();
        loops.every(heartbeat, "watching the nodes", async |it| it.watch_nodes().await);
        // A key that is revoked elsewhere ends its streams here, even if no request comes.
        loops.every(heartbeat, "reading changes", async |it| {
            it.foundation.documents.refresh().await
        });
        loops.every(heartbeat, "placing sandboxes", async |it| it.place_due().await);
        loops.every(self.shared.lease, "collecting garbage", async |it| it.collect_garbage().await);
        loops.every(SWEEP_INTERVAL, "removing unused masks", async |it| {
            it.shared.db.sweep_masks().await
        });
    }

    async fn watch_nodes(&self) -> Result<()> {
        let Shared { lease_db: db, lease, .. } = &*self.shared;
        let began = Instant::now();
        let reachable_since = lock(&self.health.reachable_since).take();
        let sessions = Vec::from_iter(lock(&self.sessions).clone());
        if !sessions.is_empty() {
            db.renew_sessions(&sessions, *lease).await?;
        }
        let nodes = db.nodes().await?;
        let now = db.now().await?;
        self.health.note(&nodes);

        // Nodes cannot renew while the database is away, so they get a whole lease once it is back.
        let reachable_since =
            reachable_since.filter(|_| began.elapsed() < *lease / 2).unwrap_or_else(Instant::now);
        if reachable_since.elapsed() > *lease {
            for node in db.expire(now).await? {
                tracing::warn!(node, "a node is lost, as its lease has run out");
            }
        }
        *lock(&self.health.reachable_since) = Some(reachable_since);
        self.peers.drop_all_but(&nodes, began);
        Ok(())
    }

    async fn place_due(&self) -> Result<()> {
        while self.shared.db.reconcile().await?.placed > 0 {}
        Ok(())
    }

    async fn collect_garbage(&self) -> Result<()> {
        let grace = 2 * self.shared.lease;
        self.shared
            .db
            .sweep_audit()
            .await
            .and(self.shared.cluster_bucket.collect(grace).await.map(drop))
    }
}
