//! Shuts the engine down, and releases the home for the next runtime.

use std::sync::Arc;

use futures::{StreamExt, stream};
use space_api::errors::closed;
use space_core::Result;

use super::Engine;
use crate::{
    record::Desired,
    sandboxes::{SandboxEntry, VmHandle},
    tasks::processors,
};

impl Engine {
    /// Removes the ephemeral sandboxes, `suspend`s the durable ones or leaves them running, and lets
    /// go of the home. A second call does nothing.
    ///
    /// `first` runs while the engine still takes calls, and `last` while it still has the home.
    pub async fn close(
        &self,
        suspend: bool,
        first: impl Future<Output = ()>,
        last: impl Future<Output = ()>,
    ) -> Result<()> {
        let _closing = self.closing.lock().await;
        if self.tasks.closed.is_cancelled() {
            return Ok(());
        }
        first.await;
        let entries = self.sandboxes.begin_closing();
        let leaving: Vec<_> = entries.iter().map(|entry| self.leave(entry, suspend)).collect();
        let outcomes: Vec<_> =
            stream::iter(leaving).buffer_unordered(2 * processors()).collect().await;
        self.upkeep.memory_watch.stop().await;
        self.tasks.wait().await;
        self.pools.empty().await;
        self.disk_watch.stop().await;
        self.vms.warm.release_all();

        let has_vm = |entry: &Arc<SandboxEntry>| {
            let state = entry.state();
            !state.gone && state.record.vm.is_some()
        };
        if !entries.iter().any(has_vm) {
            self.vms.volumes.storage.close().await;
        }
        for entry in entries {
            if let VmHandle::Instance(instance) = std::mem::take(&mut entry.state().vm) {
                instance.disconnect(closed());
            }
        }
        last.await;
        self.sandboxes.release_home();
        self.tasks.closed.cancel();
        outcomes.into_iter().collect()
    }

    async fn leave(&self, entry: &Arc<SandboxEntry>, suspend: bool) -> Result<()> {
        if !entry.state().record.durable {
            return self.lifecycle.remove(entry).await;
        }
        let lock = entry.lock().await;
        let desired = entry.state().record.desired;
        if !suspend || desired == Desired::Removed {
            return Ok(());
        }
        let suspended = self.lifecycle.drive(&lock, desired.max(Desired::Suspended)).await;
        suspended.map_err(|error| error.during(format!("cannot suspend {}", entry.id)))
    }
}
