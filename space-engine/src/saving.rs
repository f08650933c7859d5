//! Makes checkpoints of a sandbox, from its VM or from its files, and thins the automatic ones.

use std::sync::Arc;

use space_api::{
    errors::no_such_sandbox,
    types::{Checkpoint, Reason, Timeline, event},
};
use space_core::{CheckpointId, Result, now, since};
use tracing::Instrument;

use crate::{
    checkpoints::{CheckpointKey, Checkpoints, Pin, Unpublished, new_checkpoint, retention},
    record::{Record, is_off},
    sandboxes::{OperationLock, SandboxEntry, Sandboxes},
    vm::Vms,
};

/// How many undo checkpoints, and how many crash checkpoints, are kept.
const SAFETY_COPIES: usize = 16;

/// What kind of checkpoint to take.
pub(crate) struct SaveRequest {
    pub(crate) reason: Reason,
    pub(crate) label: Option<String>,
    pub(crate) memory: bool,
}

impl SaveRequest {
    /// With memory, and with no label.
    pub(crate) fn new(reason: Reason) -> Self {
        Self { reason, label: None, memory: true }
    }
}

#[derive(Debug)]
pub(crate) struct Saver {
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) vms: Arc<Vms>,
}

impl Saver {
    /// Saves the current state, whether that is in a VM or in the head. The record does not change.
    pub(crate) async fn save(
        &self,
        lock: &OperationLock,
        request: SaveRequest,
    ) -> Result<(Pin, Checkpoint)> {
        let SaveRequest { reason, label, memory } = request;
        let entry = &lock.entry;
        let record = entry.record();
        let began = now();
        let saved = match entry.instance() {
            Some(instance) => {
                instance.check_alive()?;
                let relatives = self.checkpoints.relatives(&record);
                let spec = &record.spec;
                self.checkpoints
                    .capture(&instance, entry.id, spec, reason, memory, relatives)
                    .await?
            }
            None => self.checkpoints.copy_head(&record, reason, memory).await?,
        };
        if entry.state().moved {
            saved.draft.discard().await;
            return Err(no_such_sandbox(entry.id));
        }
        let (pin, checkpoint) = self.publish(&record, saved, label).await?;
        {
            let activity = &mut entry.state().activity;
            activity.disk_saved = began;
            if memory {
                activity.memory_saved = began;
            }
        }
        self.sandboxes.emit(entry, event::checkpointed(checkpoint.clone()));
        Ok((pin, checkpoint))
    }

    async fn publish(
        &self,
        record: &Record,
        mut saved: Unpublished,
        label: Option<String>,
    ) -> Result<(Pin, Checkpoint)> {
        saved.checkpoint.label = label;
        saved.checkpoint.parent = record.latest;
        self.checkpoints.publish(saved, &record.namespace, &record.spec).await
    }

    /// Saves the current state as the sandbox's latest checkpoint. If that has memory, it becomes the head.
    pub(crate) async fn checkpoint(
        &self,
        lock: &OperationLock,
        request: SaveRequest,
    ) -> Result<(Pin, Checkpoint)> {
        let entry = &lock.entry;
        let span = tracing::info_span!("checkpoint", sandbox = %entry.id, reason = %request.reason);
        let take = async {
            let (pin, checkpoint) = self.save(lock, request).await?;
            let note = |record: &mut Record| match pin.memory {
                true => pin.make_head_of(record),
                false => record.latest = Some(pin.ancestor()),
            };
            if let Err(error) = self.sandboxes.commit(entry, note).await {
                drop(pin);
                let catalog = &self.checkpoints.catalog;
                catalog.unlist_unpinned([checkpoint.id()], 1);
                return catalog.collect_garbage().await.and(Err(error));
            }
            self.thin(entry).await;
            Ok((pin, checkpoint))
        };
        take.instrument(span).await
    }

    /// Makes a checkpoint of the disk in a sandbox's head, whatever has become of its VM.
    pub(crate) async fn save_head_disk(
        &self,
        record: &Record,
        reason: Reason,
        label: Option<String>,
    ) -> Result<Pin> {
        let saved = self.checkpoints.copy_head(record, reason, false).await?;
        Ok(self.publish(record, saved, label).await?.0)
    }

    /// Makes a checkpoint of the disk that a dead VM has left, if it has left one.
    pub(crate) async fn save_dead_disk(
        &self,
        record: &Record,
        reason: Reason,
        label: Option<String>,
    ) -> Result<Option<Pin>> {
        let Some(vm) = &record.vm else { return Ok(None) };
        let checkpoint = new_checkpoint(record.id, &record.spec, &vm.backend, reason, false);
        let draft = self.vms.volumes.draft().await?;
        let previous = self.checkpoints.relatives(record).disk();
        let salvaged =
            self.vms.salvage_disk(vm, record.spec.resources, &draft.path(), previous).await;
        if !matches!(salvaged, Ok(true)) {
            draft.discard().await;
            return salvaged.map(|_| None);
        }
        Ok(Some(self.publish(record, Unpublished::new(draft, checkpoint), label).await?.0))
    }

    /// Removes the automatic checkpoints of a sandbox that its timeline no longer needs.
    pub(crate) async fn thin(&self, entry: &SandboxEntry) {
        let Checkpoints { store, catalog, .. } = &*self.checkpoints;
        let thin = async {
            let unneeded = self.unneeded(entry, store.history(entry.id).await?);
            store.retract(&unneeded).await?;
            catalog.unlist_unpinned(unneeded, usize::MAX);
            catalog.collect_garbage().await
        };
        if let Err(error) = thin.await {
            self.sandboxes.emit_failure(entry, error);
        }
    }

    fn unneeded(&self, entry: &SandboxEntry, history: Vec<CheckpointKey>) -> Vec<CheckpointId> {
        let mut state = entry.state();
        state.activity.thinned = now();
        let timeline = state.record.timeline();
        // Keep the last checkpoint with memory from before a crash: the recovery report refers to it.
        let recovery = state.record.recovery.as_ref().filter(|it| since(it.time) <= timeline.reach);
        let promised = recovery.and_then(|it| it.memory);
        drop(state);

        let is_unwanted = is_off(timeline);
        let automatic =
            history.into_iter().filter(|it| it.reason != Reason::Asked && Some(it.id) != promised);
        let (safety, series): (Vec<_>, Vec<_>) =
            automatic.partition(|key| matches!(key.reason, Reason::Undo | Reason::Crash));
        let points: Vec<_> = series.iter().map(|key| (key.created, key.memory)).collect();
        let stays = retention::thin(&points, now(), timeline.reach);
        let thinned = series.iter().zip(stays).filter(|(_, stays)| !stays || is_unwanted);
        thinned.map(|(key, _)| key.id).chain(surplus(&safety, timeline)).collect()
    }
}

/// The checkpoints from before rewinds and crashes that are too many or too old.
fn surplus(safety: &[CheckpointKey], timeline: Timeline) -> Vec<CheckpointId> {
    let mut surplus = Vec::new();
    for reason in [Reason::Undo, Reason::Crash] {
        let newest_first = safety.iter().rev().filter(|key| key.reason == reason);
        for (newer, key) in newest_first.enumerate() {
            let is_surplus = newer >= SAFETY_COPIES || since(key.created) > timeline.reach;
            surplus.extend(is_surplus.then_some(key.id));
        }
    }
    surplus
}
