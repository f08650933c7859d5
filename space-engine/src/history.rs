//! Checkpoints that are asked for, and rewinds.

use std::sync::Arc;

use space_api::{
    Caller,
    requests::{Rewind, TakeCheckpoint},
    types::{Checkpoint, Reason, Rewound, RewoundFields, event},
};
use space_core::{Error, ErrorKind, Result};
use tracing::Instrument;

use crate::{
    capacity::Capacity,
    checkpoints::{CheckpointDirectory, Checkpoints, Chosen, Pin},
    disk::Reclaimer,
    lifecycle::Lifecycle,
    record::{Desired, Record},
    sandboxes::{OperationLock, Sandboxes, plan::Observed},
    saving::{SaveRequest, Saver},
    starting_point::StartingPoint,
};

const MAX_LABEL: usize = 1024;

#[derive(Debug)]
pub(crate) struct History {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) saver: Arc<Saver>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) directory: Arc<CheckpointDirectory>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) reclaimer: Arc<Reclaimer>,
}

impl History {
    pub(crate) async fn checkpoint(
        &self,
        caller: &Caller,
        request: TakeCheckpoint,
    ) -> Result<Checkpoint> {
        let TakeCheckpoint { sandbox, label, disk_only } = request;
        if label.as_ref().is_some_and(|label| label.len() > MAX_LABEL) {
            let message = format!("the label is over the limit of {MAX_LABEL} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let entry = self.sandboxes.find(caller, &sandbox)?;
        let take = async {
            let lock = self.sandboxes.begin_for(caller, &entry).await?;
            lock.run(async {
                self.lifecycle.settle(&lock).await?;
                let _admitted = self
                    .capacity
                    .admit_checkpoint(&entry.namespace, &*self.directory.index)
                    .await?;
                self.reclaimer.make_room().await?;
                let request = SaveRequest { reason: Reason::Asked, label, memory: !disk_only };
                Ok(self.saver.checkpoint(&lock, request).await?.1)
            })
            .await
        };
        take.await.map_err(|error: Error| error.during("cannot take a checkpoint"))
    }

    pub(crate) async fn rewind(&self, caller: &Caller, request: Rewind) -> Result<Rewound> {
        let entry = self.sandboxes.find(caller, &request.sandbox)?;
        let rewind = async {
            let lock = self.sandboxes.begin_for(caller, &entry).await?;
            let span = tracing::info_span!("rewind", sandbox = %entry.id);
            lock.run(self.rewind_locked(caller, &lock, &request).instrument(span)).await
        };
        rewind.await.map_err(|error| error.during("cannot rewind"))
    }

    async fn rewind_locked(
        &self,
        caller: &Caller,
        lock: &OperationLock,
        request: &Rewind,
    ) -> Result<Rewound> {
        let entry = &lock.entry;
        let Chosen { pin, checkpoint: to, skipped } =
            self.directory.choose(caller, entry.id, request.to).await?;
        let start =
            StartingPoint::of_checkpoint(&self.checkpoints, pin.clone(), Default::default(), true)
                .await?;
        let _admission = self.capacity.admit(entry, start.spec.resources)?;
        let lineage = entry.state().record.lineage();
        self.checkpoints.masks.inherit(lineage, start.spec.lineage_of(pin.sandbox)).await?;
        let go_back = |record: &mut Record| {
            pin.make_head_of(record);
            record.spec.go_back_to(start.spec.clone());
            record.desired = Desired::Running;
        };
        let replace = async {
            let undo = if request.discard { None } else { self.save_for_undo(lock).await? };
            entry.state().checkout.was_rolled_back = true;
            self.lifecycle.start(lock, start.origin.clone(), None, go_back).await.map(|()| undo)
        };
        let undo = replace.await;
        if undo.is_err() && entry.state().observed() == Observed::Paused {
            // This resumes a VM that was paused only for the undo checkpoint.
            let _ = self.lifecycle.settle(lock).await;
        }
        let undo = undo?;

        let undo = undo.map(|(_, checkpoint)| checkpoint);
        let processes_lost = !start.origin.has_memory();
        self.sandboxes.emit(
            entry,
            event::rewound(to.id(), undo.as_ref().map(Checkpoint::id), processes_lost),
        );
        self.saver.thin(entry).await;
        self.lifecycle.settle(lock).await?;
        Ok(RewoundFields { to, processes_lost, skipped, undo }.build())
    }

    /// Takes the undo checkpoint before a rewind. A corrupt state or a dead VM gives `None`, not an error.
    async fn save_for_undo(&self, lock: &OperationLock) -> Result<Option<(Pin, Checkpoint)>> {
        // If the VM dies as it is saved, the second try keeps its disk.
        let saved = match self.try_save_for_undo(lock).await {
            Err(error) if error.kind() == ErrorKind::VmFailed => self.try_save_for_undo(lock).await,
            saved => saved,
        };
        let is_alive = lock.entry.instance().is_some_and(|it| it.end_reason().is_none());
        let is_lost = |kind| !is_alive && matches!(kind, ErrorKind::Corrupt | ErrorKind::VmFailed);
        match saved {
            Ok(saved) => Ok(Some(saved)),
            Err(error) if is_lost(error.kind()) => Ok(None),
            Err(error) => Err(error
                .during("cannot checkpoint the current state")
                .with_remedy("rewind with `discard` to do without it")),
        }
    }

    /// One attempt at the undo checkpoint. If the VM has died, only its disk is saved.
    async fn try_save_for_undo(&self, lock: &OperationLock) -> Result<(Pin, Checkpoint)> {
        let observed = lock.entry.state().observed();
        let settled = match observed {
            Observed::Lost => self.lifecycle.salvage(lock).await,
            Observed::Unadopted => self.lifecycle.settle(lock).await,
            _ => Ok(()),
        };
        if lock.entry.state().record.vm.is_some() {
            settled?;
        }
        // It stays paused until it is replaced, so that it acknowledges nothing that the checkpoint lacks.
        if let Some(instance) = lock.entry.instance() {
            instance.set_paused(true).await?;
        }
        self.saver.checkpoint(lock, SaveRequest::new(Reason::Undo)).await
    }
}
