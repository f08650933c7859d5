//! Removes sandboxes, and never the only copy of the work in a checkout.

use std::sync::Arc;

use space_core::{Document, Error, ErrorKind, Result};

use super::{
    Caller, Desired, Engine,
    cell::{Cell, Presence},
    record::{KIND, Record},
};
use crate::{EventKind, Reason, Removed, api::requests::Remove};

impl Cell {
    fn has_unsaved_work(&self) -> bool {
        let live = self.live();
        live.generation > 0 && live.record.checkout.is_some() && !live.record.work_is_saved
    }
}

impl Engine {
    /// If its work cannot be saved, its disk is kept.
    pub(super) async fn remove(self: &Arc<Self>, cell: &Arc<Cell>) -> Result<()> {
        if let Err(error) =
            self.commit(cell, |record| record.desired = Desired::Removed, |_| ()).await
            && cell.live().record.desired != Desired::Removed
        {
            if error.kind() != ErrorKind::StorageFull {
                return Err(error);
            }
            // Its files make the room that the state store needs.
            cell.live().record.desired = Desired::Removed;
        }
        // The VM goes first, because the operation whose turn it is may be waiting for it.
        self.end_vm(cell).await;
        let _turn = cell.turn.lock().await;
        self.settle(cell).await
    }

    /// Saves the last of its work, and ends its VM. The files of that stay.
    async fn end_vm(&self, cell: &Cell) {
        if cell.has_unsaved_work() && self.keep_work_safe(cell).await {
            cell.live().record.work_is_saved = true;
        }
        let presence = cell.live().presence.clone();
        match presence {
            Presence::Instance(instance) => {
                if cell.has_unsaved_work() && !instance.is_paused() {
                    let _ = instance.sync(false).await;
                }
                instance.hang_up(cell.interrupted("removed"));
                instance.machine.kill().await
            }
            Presence::Unclaimed(machine) => machine.kill().await,
            Presence::None => {}
        }
    }

    /// The step that removes a sandbox.
    pub(super) async fn dispose_of(&self, cell: &Cell) -> Result<()> {
        self.end_vm(cell).await;
        if cell.has_unsaved_work() {
            let kept = self.keep_disk(cell).await;
            kept.map_err(|error| error.during("cannot keep the disk that has its unsaved work"))?;
        }
        self.destroy(cell).await
    }

    async fn keep_disk(&self, cell: &Cell) -> Result<()> {
        let record = cell.record();
        let name = record.name.as_ref().map_or(record.id.to_string(), ToString::to_string);
        let label = Some(format!("unsaved work of {name}"));
        let disk = match self.save_dead_disk(&record, Reason::Asked, label.clone()).await? {
            Some(disk) => disk,
            None if record.head.is_none() => return Ok(()),
            None => self.save_head(cell, Reason::Asked, label).await?,
        };
        {
            let mut live = cell.live();
            (live.record.work_is_saved, live.work.kept_disk) = (true, Some(disk.id));
        }
        let text = Removed { disk: Some(disk.id), pending: None }.to_string();
        self.emit(cell, EventKind::Notice { text });
        Ok(())
    }

    pub(super) async fn destroy(&self, cell: &Cell) -> Result<()> {
        let (presence, record, generation) = {
            let mut live = cell.live();
            live.pin = None;
            (std::mem::take(&mut live.presence), live.record.clone(), live.generation)
        };
        self.dismiss(presence, record.vm.clone(), cell.interrupted("removed")).await?;
        self.catalog.drop_automatic(cell.id);
        let collected = self.collect().await;
        #[cfg(feature = "cluster")]
        if let Some((fleet, node)) = self.node() {
            node.remove_row(fleet, cell.id).await;
        }
        if record.is_stored() && !self.is_in_cluster() {
            self.state.remove(Document::new(KIND, cell.id, generation, "")).await?;
        }
        space_core::lock(&self.registry).remove(cell);
        self.recount();
        let mut live = cell.live();
        (live.gone, live.record.desired) = (true, Desired::Removed);
        collected
    }
}

impl Caller {
    pub(crate) async fn delete(self, request: Remove) -> Result<Removed> {
        let Remove { sandbox, force, keep_disk } = request;
        let cell = self.look_up(&sandbox).map_or_else(|| self.find(&sandbox), Ok)?;
        if cell.live().is_visible() {
            self.check_holder(&cell.live().record)?;
        }
        let mut may_go = force;
        if force {
            self.keep_work_safe(&cell).await;
        } else if !keep_disk && cell.has_unsaved_work() && cell.live().is_visible() {
            self.while_open(self.present(sandbox.clone())).await.map_err(|error| {
                let message = format!("{sandbox} stays, as its work cannot be saved");
                Error::new(ErrorKind::Conflict, format!("{message}: {}", error.message()))
                    .with_remedy("put that right, or remove it with `--force` and lose that work")
            })?;
            may_go = true;
        }
        let remove = |record: &mut Record| {
            record.desired = Desired::Removed;
            record.work_is_saved |= may_go;
        };
        match self.commit(&cell, remove, |_| ()).await {
            Ok(()) => {}
            // A removal has begun already, or this one makes the room that the state store needs.
            Err(error)
                if self.agent.is_none()
                    && (error.kind() == ErrorKind::StorageFull || !cell.live().is_visible()) =>
            {
                remove(&mut cell.live().record)
            }
            Err(error) => return Err(error),
        }
        self.remove(&cell).await?;
        let pending = match self.pending_work(&cell).await {
            Err(error) if force || error.kind() == ErrorKind::NotFound => None,
            pending => pending.map_err(|error| {
                error.during(format!("{sandbox} is removed, but its saved work cannot be read"))
            })?,
        };
        Ok(Removed { pending, disk: cell.live().work.kept_disk })
    }
}
