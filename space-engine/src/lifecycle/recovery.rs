//! Brings a sandbox back after its VM has died, and tells its next caller.

use std::{sync::Arc, time::Duration};

use space_api::{
    Caller,
    types::{Reason, RecoverFrom, RecoveryFields, event},
};
use space_core::{Name, Result, blocking, now, since};
use space_store::LayeredDisk;

use super::Lifecycle;
use crate::{
    checkpoints::Pin,
    record::{Desired, Record},
    sandboxes::{
        OperationLock, SandboxEntry,
        plan::{Observed, Step},
    },
    vm::DISK,
};

/// A sandbox whose VM dies this often within the window is not started again until it is used.
const CRASH_LIMIT: usize = 3;
const CRASH_WINDOW: Duration = Duration::from_secs(60);

/// Counts a crash, and says whether there have been too many.
fn is_in_crash_loop(entry: &SandboxEntry) -> bool {
    let crashes = &mut entry.state().crashes;
    crashes.retain(|time| since(*time) < CRASH_WINDOW);
    crashes.push(now());
    crashes.len() >= CRASH_LIMIT
}

impl Lifecycle {
    /// Whether the head has this same disk, so that going back to its memory loses no file.
    async fn head_has_disk(&self, record: &Record, disk: &Pin) -> Result<bool> {
        let head = self.checkpoints.open_head(record).await?.0.join(DISK);
        let disk = self.checkpoints.files_of(disk).await?.join(DISK);
        blocking(move || Ok(LayeredDisk::open(&head)?.is_same_as(&LayeredDisk::open(&disk)?)?))
            .await
    }

    /// Recovers from a VM crash: checkpoints the dead VM's disk, and chooses the head to restart from.
    pub(crate) async fn salvage(&self, lock: &OperationLock) -> Result<()> {
        let entry = &lock.entry;
        let mut record = entry.record();
        let instance = entry.instance();
        let time = now();
        record.spec.last_crash = Some(time);
        let Some(vm) = record.vm.clone() else { return Ok(()) };
        if let Some(instance) = &instance {
            instance.machine.kill().await;
        }
        let disk = self.saver.save_dead_disk(&record, Reason::Crash, None).await;
        let disk = disk.map_err(|error| error.during("cannot keep the disk of its dead VM"))?;

        let has_memory = record.head_has_memory();
        let is_head_current = match &disk {
            Some(disk) if has_memory => self.head_has_disk(&record, disk).await.unwrap_or(false),
            _ => false,
        };
        let wants_memory = has_memory && record.options.recover_from == RecoverFrom::Memory;
        let new_head = disk.clone().filter(|_| !is_head_current && !wants_memory);
        let old_head = record.head_checkpoint().and_then(|id| self.checkpoints.catalog.pin(id));
        let from = new_head.clone().or(old_head);
        let saved = from.as_ref().map_or(record.created, |from| from.created);
        let has_processes = has_memory && new_head.is_none();
        let cause = instance.as_ref().and_then(|it| it.end_reason()).map(|it| it.message().into());
        let recovery = RecoveryFields {
            time,
            cause: cause.unwrap_or_else(|| "its VM was gone when the runtime opened".into()),
            checkpoint: from.as_ref().map(|from| from.id),
            lost: time.duration_since(saved).unwrap_or_default(),
            disk: disk.as_ref().map(|disk| disk.id),
            files_lost: new_head.is_none() && !is_head_current,
            processes_lost: !has_processes,
            memory: record.last_with_memory().filter(|_| !has_processes),
        }
        .build();

        let has_disk_failed = instance.is_some_and(|it| it.has_disk_failed());
        let stays_down = is_in_crash_loop(entry) || has_disk_failed;
        let recover = |record: &mut Record| {
            match &new_head {
                Some(disk) => disk.make_head_of(record),
                None => record.latest = from.as_ref().map(|from| from.ancestor()),
            }
            record.vm = None;
            record.note_recovery(recovery.clone());
            record.has_disk_failed = has_disk_failed;
            if stays_down {
                record.desired = record.desired.max(Desired::Suspended);
            }
        };
        let old =
            self.sandboxes.commit_then(entry, recover, |it| std::mem::take(&mut it.vm)).await?;
        entry.state().checkout.was_rolled_back = true;
        self.sandboxes.emit(entry, event::recovered(recovery));
        self.destroy_vm(old, Some(vm), entry.interrupted("recovered")).await?;
        self.saver.thin(entry).await;
        Ok(())
    }

    /// Returns and clears the notices. Waits for any recovery first, so that its notice is included.
    pub(crate) async fn take_notices(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &Name,
    ) -> Result<Vec<String>> {
        let entry = self.sandboxes.find(caller, sandbox)?;
        let is_recovering = {
            let state = entry.state();
            let is_lost = matches!(state.observed(), Observed::Lost | Observed::Unadopted);
            // The boot that follows a crash may add a notice.
            let is_booting =
                !state.record.notices.is_empty() && state.next_step() == Some(Step::Start);
            state.record.durable && (is_lost || is_booting)
        };
        if is_recovering && let Ok(lock) = self.sandboxes.begin_for(caller, &entry).await {
            // Ignore a failure here: the next call that needs the guest reports it.
            let _ = self.settle(&lock).await;
        }
        let mut notices = Vec::new();
        if !entry.state().record.notices.is_empty() {
            let take = |record: &mut Record| notices = std::mem::take(&mut record.notices);
            self.sandboxes.commit_for(caller, &entry, take).await?;
        }
        Ok(notices)
    }
}
