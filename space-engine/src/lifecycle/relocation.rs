//! The steps by which a sandbox comes from another host, or leaves for one.

use std::sync::Arc;

use space_api::types::{Reason, Recovery, event};
use space_core::{Error, Result};

use super::Lifecycle;
use crate::{
    record::Record,
    sandboxes::{OperationLock, SandboxEntry, VmHandle, plan::Observed},
    saving::SaveRequest,
};

impl Lifecycle {
    /// Registers a sandbox from another host on this one, with no VM. The caller must reconcile it.
    pub async fn take_over(&self, record: Record, generation: u64) -> Result<Arc<SandboxEntry>> {
        self.enroll(record, generation, VmHandle::None).await
    }

    /// Reports that a sandbox which was taken over has lost its latest state.
    pub fn report_recovery(&self, entry: &SandboxEntry, recovery: Recovery) {
        entry.state().checkout.was_rolled_back = true;
        self.sandboxes.emit(entry, event::recovered(recovery));
    }

    /// Adopts or recovers a sandbox that is about to leave, if need be. Says whether it has a VM then.
    pub async fn prepare_to_leave(self: &Arc<Self>, lock: &OperationLock) -> Result<bool> {
        lock.entry.check_present()?;
        if matches!(lock.entry.state().observed(), Observed::Lost | Observed::Unadopted) {
            self.settle(lock).await?;
        }
        self.make_room_to_sync(lock, "moved to another node").await?;
        Ok(lock.entry.instance().is_some())
    }

    /// Takes a checkpoint while the sandbox goes on, so that most of it can be copied ahead.
    pub async fn checkpoint_to_leave(&self, lock: &OperationLock) -> Result<()> {
        self.saver.checkpoint(lock, SaveRequest::new(Reason::Move)).await.map(drop)
    }

    /// Saves the sandbox and ends its VM. The desired state is kept, for the next host to reconcile.
    pub async fn suspend_to_leave(&self, lock: &OperationLock, how: &str) -> Result<()> {
        let instance = lock.entry.instance().ok_or_else(|| lock.entry.interrupted("removed"))?;
        self.save_and_end_vm(lock, &instance, Reason::Move, how).await
    }

    /// Marks the sandbox as moved to another host. Record writes and outbound traffic then fail.
    pub fn mark_moved(&self, entry: &SandboxEntry) {
        self.vms.warm.release(entry.id);
        let mut state = entry.state();
        state.moved = true;
        state.gone = true;
        state.head_pin = None;
        // A VM that is still starting cannot be stopped from here, so have its gate deny everything.
        self.sandboxes.update_gate(entry, &state);
    }

    /// Ends this host's copy of a sandbox that another host has taken over.
    pub async fn abandon(&self, entry: &SandboxEntry, reason: Error) {
        self.mark_moved(entry);
        let handle = std::mem::take(&mut entry.state().vm);
        self.sandboxes.forget(entry);
        let _ = self.destroy_vm(handle, entry.record().vm, reason).await;
    }
}
