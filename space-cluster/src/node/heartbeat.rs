//! A node's periodic tasks: it renews its lease, syncs with the cluster, and uploads.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use space_api::Service;
use space_core::{Result, Shelf, lock};
use space_store::fleet::Heartbeat;

use super::{Node, state::uptime};
use crate::{background::Loops, names};

const UPLOAD_INTERVAL: Duration = Duration::from_secs(2);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);

impl Node {
    /// Lease renewal runs in its own task, so slow work cannot make the lease expire.
    pub(super) fn start_heartbeat(self: &Arc<Self>) {
        let loops = Loops { owner: self, closed: &self.engine.tasks.closed };
        let heartbeat = self.shared.heartbeat();
        loops.every(heartbeat, "renewing the lease", async |node| node.renew().await);
        loops.every(heartbeat, "keeping up with the cluster", async |node| {
            node.sync_with_cluster().await
        });
        loops.every(heartbeat, "looking for moves to this node", async |node| {
            node.begin_prefetches().await
        });
        loops.every(CLEANUP_INTERVAL, "tidying the node", async |node| {
            node.engine.tasks.while_open(node.tidy()).await
        });
        let upload_due = self.checkpoints.upload_due.clone();
        let until_due = move || {
            let notified = upload_due.clone().notified_owned();
            Box::pin(async { _ = tokio::time::timeout(UPLOAD_INTERVAL, notified).await }) as _
        };
        loops.after(until_due, "uploading", async |node| {
            let tasks = &node.engine.tasks;
            let Err(error) = tasks.while_open(node.upload_some()).await else { return Ok(()) };
            tokio::time::sleep(UPLOAD_INTERVAL).await;
            if tasks.check_open().is_ok() { Err(error) } else { Ok(()) }
        });
    }

    /// The pools and the volumes that it can start from at once.
    async fn inventory(&self) -> Vec<String> {
        let pools = self.engine.pools.stocked();
        let mut all = Vec::from_iter(
            pools.iter().map(|(namespace, template)| names::pool(namespace, template)),
        );
        for shelf in [Shelf::Images, Shelf::Templates] {
            all.extend(
                self.volumes
                    .storage
                    .list(shelf)
                    .await
                    .unwrap_or_default()
                    .iter()
                    .map(names::volume),
            );
        }
        all.sort();
        all
    }

    async fn renew(&self) -> Result<()> {
        let state = &self.state;
        let inventory = self.inventory().await;
        let has_changed = lock(&state.reported).as_ref() != Some(&inventory);
        let url = lock(&state.url).clone();
        let asked = uptime();
        let heartbeat = Heartbeat {
            lease: self.shared.lease,
            url: url.as_deref(),
            has: has_changed.then_some(&inventory),
        };
        let Some(is_draining) = self.shared.lease_db.renew(heartbeat).await? else {
            return self.rejoin().await;
        };
        *lock(&state.reported) = Some(inventory);
        state.is_draining.store(is_draining, Relaxed);
        // Apply any missed revocations before extending the lease, which allows outbound traffic again.
        self.documents.refresh().await?;
        state.extend_lease(asked, self.shared.lease);
        state.is_listed.store(url.is_some(), Relaxed);
        Ok(())
    }

    /// Registers again after being declared dead. The next renewal reads revocations and starts a lease.
    async fn rejoin(&self) -> Result<()> {
        self.state.lose_lease();
        tracing::warn!(
            "this node was declared dead; stopping its sandboxes and rejoining the cluster"
        );
        let _moving = self.moving.lock().await;
        self.abandon_all().await;
        self.state.register(&self.shared, &*self.isolation, self.memory_budget).await
    }

    async fn sync_with_cluster(self: &Arc<Self>) -> Result<()> {
        self.refresh().await?;
        let peers = self.shared.db.peers().await?;
        if std::mem::replace(&mut *lock(&self.state.peers), peers.clone()) != peers {
            self.engine.pools.replan();
        }
        let sessions = Vec::from_iter(lock(&self.sessions).clone());
        self.records.remove_stale_rows().await;
        let unconfirmed_writes = lock(&self.records.unconfirmed_writes).clone();
        for entry in unconfirmed_writes.into_iter().filter_map(|id| self.engine.sandboxes.get(id)) {
            let _ = self.engine.sandboxes.commit(&entry, |_| ()).await;
        }
        self.state.ship_audit(&self.shared).await?;
        if !sessions.is_empty() {
            for session in self.shared.db.ended_sessions(&sessions).await? {
                self.engine.end_session(session).await?;
                lock(&self.sessions).remove(&session);
            }
        }
        Ok(())
    }

    /// Frees the sandboxes and cached data that this node no longer uses.
    async fn tidy(self: &Arc<Self>) -> Result<()> {
        // An upload or a write can end after its sandbox has left.
        let present = std::collections::HashSet::<_>::from_iter(
            self.engine.sandboxes.all().iter().map(|it| it.id),
        );
        lock(&self.records.uploaded_heads).retain(|id, _| present.contains(id));
        self.volumes.relatives.forget_old();
        let released = self.release_inactive().await;
        released
            .and(self.checkpoints.evict().await)
            .and(self.engine.workspaces.evict_copies().await)
    }
}
