//! Takes the steps that `sandboxes::plan` decides on.

use std::sync::Arc;

use futures::future::BoxFuture;
use space_api::types::Reason;
use space_core::{Result, now};
use tracing::Instrument;

use super::Lifecycle;
use crate::{
    record::{Desired, Record},
    sandboxes::{OperationLock, SandboxEntry, VmHandle, plan::Step},
    saving::SaveRequest,
    vm::Instance,
};

impl Lifecycle {
    /// Reconciles the sandbox: runs the planned steps until it is in its desired state.
    pub async fn settle(self: &Arc<Self>, lock: &OperationLock) -> Result<()> {
        let entry = &lock.entry;
        loop {
            let step = {
                let mut state = entry.state();
                state.failure = None;
                state.next_step()
            };
            self.sandboxes.announce(entry);
            let Some(step) = step else { return Ok(()) };
            let span = tracing::info_span!("step", sandbox = %entry.id, ?step);
            // Boxing keeps the futures of the many callers small.
            if let Err(error) = Box::pin(self.take_step(lock, step)).instrument(span).await {
                entry.state().failure = Some(error.clone());
                self.sandboxes.announce(entry);
                return Err(error);
            }
        }
    }

    /// Reconciles a sandbox in the background, unless its last step has failed.
    pub fn settle_later(self: &Arc<Self>, entry: Arc<SandboxEntry>) {
        let lifecycle = self.clone();
        let settle: BoxFuture<'static, ()> = Box::pin(async move {
            let lock = entry.lock().await;
            let has_failed = entry.state().failure.is_some();
            if lifecycle.tasks.check_open().is_ok()
                && !has_failed
                && let Err(error) = lifecycle.settle(&lock).await
            {
                lifecycle.sandboxes.emit_failure(&entry, error);
            }
        });
        self.tasks.spawn(settle);
    }

    /// Stores a desired state and reconciles to it. On failure, rolls back to the previous one.
    pub(crate) async fn drive(
        self: &Arc<Self>,
        lock: &OperationLock,
        desired: Desired,
    ) -> Result<()> {
        let Record { desired: before, spec, .. } = lock.entry.record();
        let needs_room = desired.needs_vm() && !before.needs_vm();
        let _admission =
            needs_room.then(|| self.capacity.admit(&lock.entry, spec.resources)).transpose()?;
        let outcome = self.reach(lock, desired).await;
        if outcome.is_err() && before != desired {
            let _ = self.reach(lock, before).await;
        }
        outcome
    }

    async fn reach(self: &Arc<Self>, lock: &OperationLock, desired: Desired) -> Result<()> {
        let entry = &lock.entry;
        if entry.state().record.desired != desired {
            let change = |record: &mut Record| {
                record.suspends.take_if(|time| desired.needs_vm() && *time <= now());
                record.desired = desired;
            };
            self.sandboxes.commit(entry, change).await?;
        }
        self.settle(lock).await?;
        entry.instance().map_or(Ok(()), |instance| instance.check_alive())
    }

    async fn take_step(self: &Arc<Self>, lock: &OperationLock, step: Step) -> Result<()> {
        let entry = &lock.entry;
        let instance = || entry.instance().ok_or_else(|| entry.interrupted("removed"));
        match step {
            Step::Start => self.start_from_head(lock).await,
            Step::Adopt => {
                self.set_work_is_saved(entry, false).await?;
                self.adopt(lock).await
            }
            Step::Pause => {
                let watch = self.checkouts.try_save_before_pause(entry).await;
                instance()?.set_paused(true).await?;
                self.set_work_is_saved(entry, watch.is_some_and(|it| it.has_seen_no_call())).await
            }
            Step::Resume => {
                self.set_work_is_saved(entry, false).await?;
                instance()?.set_paused(false).await
            }
            Step::Save { memory: true } => {
                self.make_room_to_sync(lock, "suspended").await?;
                self.save_and_end_vm(lock, &*instance()?, Reason::Suspend, "suspended").await
            }
            Step::Save { memory: false } => {
                self.make_room_to_sync(lock, "stopped").await?;
                self.save_and_end_vm(lock, &*instance()?, Reason::Stop, "stopped").await
            }
            Step::ForgetMemory => {
                let forget =
                    |it: &mut Record| it.head.iter_mut().for_each(|head| head.memory = false);
                self.sandboxes.commit(entry, forget).await
            }
            Step::Salvage => self.salvage(lock).await,
            Step::Destroy => self.finish_removal(lock).await,
        }
    }

    /// Stores whether the checkout is fully saved, which stays true only while the VM does not run.
    async fn set_work_is_saved(&self, entry: &SandboxEntry, is_saved: bool) -> Result<()> {
        if entry.state().record.work_is_saved == is_saved {
            return Ok(());
        }
        self.sandboxes.commit(entry, |record| record.work_is_saved = is_saved).await
    }

    /// A guest that is paused for lack of memory can neither sync nor save its checkout. So it is
    /// restored from a checkpoint first, which turns all that it has into a cache of that file.
    pub(super) async fn make_room_to_sync(
        self: &Arc<Self>,
        lock: &OperationLock,
        how: &str,
    ) -> Result<()> {
        let Some(instance) = lock.entry.instance().filter(|it| it.is_out_of_memory()) else {
            return Ok(());
        };
        self.vms.volumes.check_not_full().await?;
        instance.pause_unsynced().await?;
        let saved = self.save_and_end_vm(lock, &instance, Reason::Suspend, how).await;
        if saved.is_err() {
            // It must not pass for one that has synced before its pause.
            let _ = instance.set_paused(false).await;
        }
        saved?;
        self.start_from_head(lock).await
    }

    /// Saves the VM as the new head, and ends it. Open calls fail with "<id> was `how`".
    pub(super) async fn save_and_end_vm(
        &self,
        lock: &OperationLock,
        instance: &Instance,
        reason: Reason,
        how: &str,
    ) -> Result<()> {
        let entry = &lock.entry;
        let memory = reason != Reason::Stop;
        if memory {
            self.vms.volumes.check_not_full().await?;
        }
        let watch = self.checkouts.try_save_before_pause(entry).await;
        if let Err(error) = instance.trim().await {
            tracing::debug!(%error, "a disk is saved with its free blocks");
        }
        if !memory && !instance.is_paused() {
            instance.sync().await?;
        }
        // It stays paused, so that it does nothing that the checkpoint lacks.
        instance.set_paused(true).await?;
        let is_saved = watch.is_some_and(|it| it.has_seen_no_call());
        let (pin, _) = self.saver.save(lock, SaveRequest { reason, label: None, memory }).await?;
        let change = |record: &mut Record| {
            pin.make_head_of(record);
            record.vm = None;
            record.work_is_saved |= is_saved;
        };
        self.sandboxes.commit_then(entry, change, |state| state.vm = VmHandle::None).await?;
        if memory {
            self.vms.warm.keep(entry.id, &*instance.machine);
        }
        instance.stop(entry.interrupted(how).with_remedy("`attach` finds a process again")).await;
        self.saver.thin(entry).await;
        Ok(())
    }
}
