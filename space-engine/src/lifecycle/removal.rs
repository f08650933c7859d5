//! Removes sandboxes, and never the only copy of the work in a checkout.

use std::sync::Arc;

use space_api::{
    Caller,
    errors::no_such_sandbox,
    guest::Target,
    requests::Remove,
    types::{Reason, Removed, RemovedFields, event},
};
use space_core::{Error, ErrorKind, Name, Result};

use super::{Lifecycle, RunningSandbox};
use crate::{
    record::{Desired, Record},
    sandboxes::{OperationLock, SandboxEntry, VmHandle, plan::Observed},
};

fn has_unsaved_work(entry: &SandboxEntry) -> bool {
    let state = entry.state();
    state.generation > 0 && state.record.has_checkout() && !state.record.work_is_saved
}

impl Lifecycle {
    /// Removes a sandbox. If its work cannot be saved, its disk is kept as a checkpoint.
    pub async fn remove(self: &Arc<Self>, entry: &Arc<SandboxEntry>) -> Result<()> {
        if let Err(error) = self.sandboxes.commit(entry, |it| it.desired = Desired::Removed).await
            && entry.state().record.desired != Desired::Removed
        {
            if error.kind() != ErrorKind::StorageFull {
                return Err(error);
            }
            // Removing its files makes the room that the state store needs.
            entry.state().record.desired = Desired::Removed;
        }
        // The VM goes first, because the operation that has the lock may be waiting for it. None waits
        // for a paused one, which must be resumed under that lock to save its work.
        if !has_unsaved_work(entry) || entry.state().observed() != Observed::Paused {
            self.kill_vm(entry).await;
        }
        self.settle(&entry.lock().await).await
    }

    /// Saves the checkout's unsaved changes and kills the VM, without deleting the VM's files.
    async fn kill_vm(&self, entry: &SandboxEntry) {
        if has_unsaved_work(entry) && self.checkouts.try_save_finally(entry).await {
            entry.state().record.work_is_saved = true;
        }
        let handle = entry.state().vm.clone();
        match handle {
            VmHandle::Instance(instance) => {
                if has_unsaved_work(entry) && !instance.is_paused() {
                    let _ = instance.try_sync().await;
                }
                instance.disconnect(entry.interrupted("removed"));
                instance.machine.kill().await
            }
            VmHandle::Unadopted(machine) => machine.kill().await,
            VmHandle::None => {}
        }
    }

    /// Makes a sandbox run that is paused or saved, for the last save of its work.
    async fn wake_to_save(&self, lock: &OperationLock) -> Result<()> {
        let entry = &lock.entry;
        let observed = entry.state().observed();
        match (observed, entry.instance()) {
            (Observed::Paused, Some(instance)) => instance.set_paused(false).await,
            (Observed::Saved { .. }, _) => {
                let record = entry.record();
                let _admission = self.capacity.admit(entry, record.spec.resources)?;
                let (origin, _) = self.head_origin(&record).await?;
                // No record names this VM, so after a crash the head is still what there is to save.
                let instance = self.vms.start(&entry.gate, &record.spec, origin, false).await?;
                entry.state().vm = VmHandle::Instance(Arc::new(instance));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn finish_removal(&self, lock: &OperationLock) -> Result<()> {
        if has_unsaved_work(&lock.entry)
            && let Err(error) = Box::pin(self.wake_to_save(lock)).await
        {
            tracing::warn!(%error, "cannot wake a sandbox to save its work, so its disk is kept");
        }
        self.kill_vm(&lock.entry).await;
        if has_unsaved_work(&lock.entry) {
            let kept = self.keep_disk(&lock.entry).await;
            kept.map_err(|error| error.during("cannot keep the disk that has its unsaved work"))?;
        }
        self.checkouts.keep_owned_work(&lock.entry).await;
        self.destroy(lock).await?;
        self.checkouts.remove_owned_workspace(&lock.entry).await;
        Ok(())
    }

    async fn keep_disk(&self, entry: &SandboxEntry) -> Result<()> {
        let record = entry.record();
        let label = Some(format!("unsaved work of {}", record.display_name()));
        let disk = match self.saver.save_dead_disk(&record, Reason::Asked, label.clone()).await? {
            Some(disk) => disk,
            None if record.head.is_none() => return Ok(()),
            None => self.saver.save_head_disk(&record, Reason::Asked, label).await?,
        };
        {
            let mut state = entry.state();
            state.record.work_is_saved = true;
            state.checkout.kept_disk = Some(disk.id);
        }
        let removed = RemovedFields { disk: Some(disk.id), pending: None }.build();
        self.sandboxes.emit(entry, event::notice(removed.to_string()));
        Ok(())
    }

    /// Deletes a sandbox's VM, its automatic checkpoints and its record.
    pub(crate) async fn destroy(&self, lock: &OperationLock) -> Result<()> {
        let entry = &lock.entry;
        let record = entry.record();
        let generation = entry.state().generation;
        let handle = std::mem::take(&mut entry.state().vm);
        entry.state().head_pin = None;
        self.vms.warm.release(entry.id);
        self.destroy_vm(handle, record.vm.clone(), entry.interrupted("removed")).await?;
        self.checkpoints.catalog.unlist_automatic(entry.id);
        let collected = self.checkpoints.catalog.collect_garbage().await;
        self.sandboxes.store.remove(&record, generation).await?;
        self.sandboxes.forget(entry);
        let mut state = entry.state();
        state.gone = true;
        state.record.desired = Desired::Removed;
        collected
    }

    /// Wakes a sandbox and saves its checkout, or says why it must not be removed.
    async fn save_before_removal(self: &Arc<Self>, caller: &Caller, sandbox: &Name) -> Result<()> {
        let save = async {
            let RunningSandbox { entry, instance, guest, .. } = self.wake(caller, sandbox).await?;
            self.checkouts.secure(&entry, &instance, &Target::Vm(guest)).await
        };
        self.tasks.while_open(save).await.map_err(|error| {
            let message =
                format!("{sandbox} stays, as its work cannot be saved: {}", error.message());
            Error::new(ErrorKind::Conflict, message)
                .with_remedy("put that right, or remove it with `--force` and lose that work")
        })
    }

    /// The removal that a caller asks for.
    pub(crate) async fn remove_for(
        self: &Arc<Self>,
        caller: &Caller,
        request: Remove,
    ) -> Result<Removed> {
        let Remove { sandbox, force, keep_disk } = request;
        let entry = self.sandboxes.look_up(&caller.namespace, &sandbox);
        let entry = entry.ok_or_else(|| no_such_sandbox(&sandbox))?;
        if entry.state().is_visible() {
            self.sandboxes.check_holder(caller, &entry)?;
        }
        if force {
            self.checkouts.try_save(&entry).await;
        } else if !keep_disk && has_unsaved_work(&entry) && entry.state().is_visible() {
            // This can still refuse. What is written after it is saved once nothing runs any more.
            self.save_before_removal(caller, &sandbox).await?;
        }

        let mark_removed = |record: &mut Record| {
            record.desired = Desired::Removed;
            record.work_is_saved |= force;
        };
        if let Err(error) = self.sandboxes.commit_for(caller, &entry, mark_removed).await {
            // Go on if a removal has begun already, or if the disk is full: removing it frees space.
            let can_go_on = error.kind() == ErrorKind::StorageFull || !entry.state().is_visible();
            if caller.agent.is_some() || !can_go_on {
                return Err(error);
            }
            mark_removed(&mut entry.state().record);
        }
        self.remove(&entry).await?;

        let pending = match self.checkouts.pending_work(&entry).await {
            Err(error) if force || error.kind() == ErrorKind::NotFound => None,
            pending => pending.map_err(|error| {
                error.during(format!("{sandbox} is removed, but its saved work cannot be read"))
            })?,
        };
        Ok(RemovedFields { pending, disk: entry.state().checkout.kept_disk }.build())
    }
}
