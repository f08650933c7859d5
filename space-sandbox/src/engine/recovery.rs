//! Brings a sandbox back after its VM has died, and tells its next caller.

use std::{
    fs::File,
    io,
    time::{Duration, SystemTime},
};

use space_core::{Result, blocking};

use super::{
    Caller, Desired, Engine, catalog::Pin, cell::Cell, instance::DISK, plan::Observed,
    record::Record,
};
use crate::{Checkpoint, EventKind, Reason, RecoverFrom, Recovery, api::requests::OnSandbox};

/// A sandbox whose VM dies this often within this time is not started again until it is used.
const CRASH_LOOP: (usize, Duration) = (3, Duration::from_secs(60));

impl Engine {
    /// Makes a checkpoint of the disk that a dead VM has left, if it has left one.
    pub(super) async fn save_dead_disk(
        &self,
        record: &Record,
        reason: Reason,
        label: Option<String>,
    ) -> Result<Option<Pin>> {
        let Some(vm) = &record.vm else { return Ok(None) };
        let directory = self.storage.path(&vm.volume()?);
        // A power cut soon after a start can take the whole disk file with it.
        let size = record.spec.resources.disk().as_bytes();
        match directory.join(DISK).metadata() {
            Ok(disk) if disk.len() == size => {}
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => return Ok(None),
        }
        let checkpoint = Checkpoint {
            parent: record.latest,
            label,
            ..Checkpoint::new(record.id, &record.spec, &vm.backend, reason, false)
        };
        let draft = self.copy(&directory, vec![DISK]).await?;
        self.publish(draft, &checkpoint, &record.namespace, &record.spec).await.map(Some)
    }

    /// Whether the head has this same disk, so that going back to its memory loses no file.
    async fn head_has_disk(&self, record: &Record, disk: &Pin) -> Result<bool> {
        let head = File::open(self.open_head(record).await?.0.join(DISK))?;
        let disk = File::open(self.files_of(disk).await?.join(DISK))?;
        Ok(blocking(move || space_store::same_content(&head, &disk)).await?)
    }

    /// Keeps the disk of a dead VM, and chooses a head to go on from.
    pub(super) async fn salvage(&self, cell: &Cell) -> Result<()> {
        let (record, instance, now) = (cell.record(), cell.instance(), SystemTime::now());
        let Some(vm) = record.vm.clone() else { return Ok(()) };
        if let Some(instance) = &instance {
            instance.machine.kill().await;
        }
        let disk = self.save_dead_disk(&record, Reason::Crash, None).await;
        let disk = disk.map_err(|error| error.during("cannot keep the disk of its dead VM"))?;
        let has_disk_failed = instance.as_ref().is_some_and(|it| it.has_disk_failed());
        let has_memory = record.head.is_some_and(|head| head.memory);
        let is_head_current = match &disk {
            Some(disk) if has_memory => self.head_has_disk(&record, disk).await.unwrap_or(false),
            _ => false,
        };
        let wants_memory = has_memory && record.habits.recover_from == RecoverFrom::Memory;
        let new_head = disk.clone().filter(|_| !is_head_current && !wants_memory);
        let from =
            new_head.clone().or(record.head_checkpoint().and_then(|id| self.catalog.hold(id)));
        let saved = from.as_ref().map_or(record.created, |from| from.created);
        let has_processes = has_memory && new_head.is_none();
        let recovery = Recovery {
            time: now,
            cause: instance
                .and_then(|it| it.fate())
                .map_or("its VM was gone when the runtime opened".into(), |fate| {
                    fate.message().into()
                }),
            checkpoint: from.as_ref().map(|from| from.id),
            lost: now.duration_since(saved).unwrap_or_default(),
            disk: disk.as_ref().map(|disk| disk.id),
            files_lost: new_head.is_none() && !is_head_current,
            processes_lost: !has_processes,
            memory: record.last_with_memory().filter(|_| !has_processes),
        };
        let crashes = {
            let crashes = &mut cell.live().crashes;
            crashes.retain(|time| now.duration_since(*time).is_ok_and(|age| age < CRASH_LOOP.1));
            crashes.push(now);
            crashes.len()
        };
        let recover = |record: &mut Record| {
            match &new_head {
                Some(disk) => record.stand_on(disk),
                None => record.latest = from.as_ref().map(|from| from.ancestor()),
            }
            record.vm = None;
            record.note_recovery(recovery.clone());
            record.has_disk_failed = has_disk_failed;
            if crashes >= CRASH_LOOP.0 || has_disk_failed {
                record.desired = record.desired.max(Desired::Suspended);
            }
        };
        let old = self.commit(cell, recover, |live| std::mem::take(&mut live.presence)).await?;
        cell.live().work.has_gone_back = true;
        self.emit(cell, EventKind::Recovered { recovery });
        self.dismiss(old, Some(vm), cell.interrupted("recovered")).await?;
        self.thin(cell).await;
        Ok(())
    }
}

impl Caller {
    pub(crate) async fn take_notices(self, request: OnSandbox) -> Result<Vec<String>> {
        let cell = self.find(&request.sandbox)?;
        let is_recovering = {
            let live = cell.live();
            live.record.durable && matches!(live.observed(), Observed::Lost | Observed::Unclaimed)
        };
        if is_recovering {
            // A call that needs the guest says why it cannot start.
            let _ = self.in_turn(&cell, self.settle(&cell)).await;
        }
        let mut notices = Vec::new();
        if !cell.live().record.notices.is_empty() {
            let take = |record: &mut Record| notices = std::mem::take(&mut record.notices);
            self.commit(&cell, take, |_| ()).await?;
        }
        Ok(notices)
    }
}
