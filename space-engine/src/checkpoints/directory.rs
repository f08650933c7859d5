//! Shows each caller the checkpoints that it may see. An agent sees those of the sandboxes that it holds.

use std::{collections::HashSet, sync::Arc, time::Duration};

use space_api::{Caller, requests::When, types::Checkpoint};
use space_core::{CheckpointId, Error, ErrorKind, Name, Result, SandboxId};

use super::{CheckpointIndex, Manifest, Pin, no_such_checkpoint};
use crate::access::SandboxDirectory;

/// When choosing by time, a checkpoint with memory beats a disk-only one up to this much newer.
const MEMORY_CHECKPOINT_PREFERENCE: Duration = Duration::from_secs(300);

/// The checkpoint that an id or a time stands for.
pub(crate) struct Chosen {
    pub(crate) pin: Pin,
    pub(crate) checkpoint: Checkpoint,
    /// A later one, which was passed over because it has no memory.
    pub(crate) skipped: Option<CheckpointId>,
}

#[derive(Debug)]
pub(crate) struct CheckpointDirectory {
    pub(crate) index: Arc<dyn CheckpointIndex>,
    pub(crate) sandboxes: Arc<SandboxDirectory>,
}

impl CheckpointDirectory {
    pub(crate) async fn find(
        &self,
        caller: &Caller,
        id: CheckpointId,
    ) -> Result<(Pin, Arc<Manifest>)> {
        let (pin, manifest) = self.index.get(&caller.namespace, id).await?;
        let is_visible = self.sandboxes.may_see(caller, pin.sandbox).await?;
        if is_visible { Ok((pin, manifest)) } else { Err(no_such_checkpoint(id)) }
    }

    pub(crate) async fn get(&self, caller: &Caller, id: CheckpointId) -> Result<Checkpoint> {
        Ok(self.find(caller, id).await?.1.checkpoint.clone())
    }

    /// Resolves an id or a time. A time means the last checkpoint by then, preferring one with memory.
    pub(crate) async fn choose(
        &self,
        caller: &Caller,
        sandbox: SandboxId,
        when: When,
    ) -> Result<Chosen> {
        let (id, skipped) = match when {
            When::Checkpoint(id) => (id, None),
            When::Time(time) => {
                let mut earlier = self.index.history(sandbox).await?;
                earlier.retain(|key| key.created <= time);
                let bonus =
                    |memory| if memory { MEMORY_CHECKPOINT_PREFERENCE } else { Duration::ZERO };
                let best = earlier.iter().max_by_key(|key| key.created + bonus(key.memory));
                let best = best.ok_or_else(|| {
                    Error::new(ErrorKind::NotFound, "the sandbox has no checkpoint that old")
                })?;
                (best.id, earlier.last().map(|last| last.id).filter(|last| *last != best.id))
            }
        };
        let (pin, manifest) = self.find(caller, id).await?;
        Ok(Chosen { pin, checkpoint: manifest.checkpoint.clone(), skipped })
    }

    pub(crate) async fn list(&self, caller: &Caller) -> Result<Vec<Checkpoint>> {
        let mut all = self.index.list(&caller.namespace, None).await?;
        let mut visible = HashSet::new();
        for sandbox in all.iter().map(Checkpoint::sandbox).collect::<HashSet<_>>() {
            visible.extend(self.sandboxes.may_see(caller, sandbox).await?.then_some(sandbox));
        }
        all.retain(|checkpoint| visible.contains(&checkpoint.sandbox()));
        Ok(all)
    }

    pub(crate) async fn timeline(
        &self,
        caller: &Caller,
        sandbox: &Name,
    ) -> Result<Vec<Checkpoint>> {
        let sandbox = self.sandboxes.find(caller, sandbox).await?.id;
        self.index.list(&caller.namespace, Some(sandbox)).await
    }

    /// One that is too damaged to tell its namespace can be removed by any operator who knows its id.
    pub(crate) async fn remove(&self, caller: &Caller, id: CheckpointId) -> Result<()> {
        match self.find(caller, id).await.map(drop) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) if caller.agent.is_some() || error.kind() == ErrorKind::Unavailable => {
                Err(error)
            }
            _ => self.index.remove(id).await,
        }
    }
}
