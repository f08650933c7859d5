//! Gives sandboxes back to the cluster, for other nodes to take over.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{StreamExt, stream};
use space_api::Caller;
use space_core::{Error, ErrorKind, Name, Result, since};
use space_engine::{
    record::Desired,
    sandboxes::{EntryState, OperationLock, SandboxEntry},
    tasks::processors,
};

use super::Node;

/// A sandbox that has had no VM for this long leaves its node, and then costs nothing but its row.
const INACTIVE_AFTER: Duration = Duration::from_secs(3600);

/// A resume checkpoint that is missing on this node does not block the move.
fn ignore_not_found(error: Error) -> Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

/// Whether it is not worth moving.
fn is_disposable(state: &EntryState) -> bool {
    let is_dead = !state.record.durable && state.generation > 0 && state.has_lost_vm();
    is_dead || state.record.frozen || state.record.desired == Desired::Removed
}

fn is_inactive(state: &EntryState) -> bool {
    state.record.durable
        && state.is_visible()
        && state.record.vm.is_none()
        && state.is_settled()
        && since(state.last_active()) > INACTIVE_AFTER
}

impl Node {
    pub(super) async fn relocate(self: &Arc<Self>, caller: &Caller, sandbox: &Name) -> Result<()> {
        let entry = self.engine.sandboxes.find(caller, sandbox)?;
        if self.shared.db.peers().await?.iter().all(|other| *other == self.state.id) {
            return Err(Error::new(ErrorKind::HostFull, "no other node takes sandboxes"));
        }
        self.release(entry).await
    }

    /// Saves and uploads a sandbox, and lets go of it. If that fails, it goes on here.
    async fn release(self: &Arc<Self>, entry: Arc<SandboxEntry>) -> Result<()> {
        let node = self.clone();
        let release = async move {
            let lock = entry.lock().await;
            let released = async {
                let destination = node.save_and_upload(&lock).await?;
                node.release_ownership(&entry, destination.as_deref()).await
            };
            let released = released.await;
            if released.is_err() && entry.check_present().is_ok() {
                let _ = node.engine.lifecycle.settle(&lock).await;
            }
            released.map_err(|error| error.during(format!("cannot move {}", entry.id)))
        };
        self.engine.tasks.finish(release).await
    }

    /// Returns the node that has been sent most of it.
    async fn save_and_upload(&self, lock: &OperationLock) -> Result<Option<String>> {
        let entry = &lock.entry;
        let lifecycle = &self.engine.lifecycle;
        let mut destination = None;
        if lifecycle.prepare_to_leave(lock).await? {
            // If the bucket is down, the VM is never stopped.
            self.upload_head(entry).await.or_else(ignore_not_found)?;
            destination = self.precopy(lock).await?;
            lifecycle.suspend_to_leave(lock, "moved to another node").await?;
        }
        self.upload_head(entry).await.or_else(ignore_not_found)?;
        let handles = Vec::from_iter(entry.state().handles.clone());
        self.engine.sandboxes.commit(entry, |record| record.migration.holds = handles).await?;
        Ok(destination)
    }

    async fn release_ownership(
        &self,
        entry: &SandboxEntry,
        destination: Option<&str>,
    ) -> Result<()> {
        // Ownership is unknown until the database confirms the release, so block writes until then.
        let _writing = entry.write_lock.lock().await;
        self.engine.lifecycle.mark_moved(entry);
        let generation = entry.state().generation;
        let _moving = loop {
            let moving = self.moving.lock().await;
            match self.shared.db.release(entry.id, generation, destination).await {
                Err(_) if self.engine.tasks.check_open().is_ok() => drop(moving),
                released => break released.map(|()| moving)?,
            }
            tokio::time::sleep(self.shared.heartbeat()).await;
        };
        self.engine.sandboxes.forget(entry);
        self.records.forget(entry.id);
        Ok(())
    }

    /// Takes no more sandboxes, gives away those that it has, and uploads every checkpoint.
    pub(super) async fn drain(self: &Arc<Self>) -> Result<()> {
        self.shared.db.set_draining(&self.state.id, true).await?;
        self.state.is_draining.store(true, Relaxed);
        self.refresh().await?;
        self.release_all().await
    }

    async fn release_for_drain(self: &Arc<Self>, entry: Arc<SandboxEntry>) -> Result<()> {
        if self.shared.db.peers().await?.contains(&self.state.id) {
            return Err(Error::new(ErrorKind::Interrupted, "the node takes sandboxes again"));
        }
        let is_disposable = is_disposable(&entry.state());
        let released = match is_disposable {
            true => self.engine.lifecycle.remove(&entry).await,
            false => self.release(entry.clone()).await,
        };
        released.or_else(|error| if entry.state().gone { Ok(()) } else { Err(error) })
    }

    pub(super) async fn release_all(self: &Arc<Self>) -> Result<()> {
        let moves = Vec::from_iter(
            self.engine.sandboxes.all().into_iter().map(|it| self.release_for_drain(it)),
        );
        let outcomes: Vec<_> = stream::iter(moves).buffer_unordered(processors()).collect().await;
        let uploaded = self.upload_others(usize::MAX).await.map(drop);
        outcomes.into_iter().collect::<Result<()>>().and(uploaded)
    }

    pub(super) async fn release_inactive(self: &Arc<Self>) -> Result<()> {
        for entry in self.engine.sandboxes.all() {
            if is_inactive(&entry.state()) {
                self.release(entry).await?;
            }
        }
        Ok(())
    }

    /// Ends its copies of all sandboxes, which other nodes have taken over.
    pub(super) async fn abandon_all(&self) {
        let reason = Error::new(
            ErrorKind::Interrupted,
            "its node's lease expired, and the sandbox was reassigned",
        );
        for entry in self.engine.sandboxes.all() {
            self.engine.lifecycle.abandon(&entry, reason.clone()).await;
            self.records.forget(entry.id);
        }
    }
}
