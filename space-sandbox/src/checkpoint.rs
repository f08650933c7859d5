//! The checkpoints of a namespace.

use space_api::{
    guest::Snapshot,
    op,
    requests::{Nothing, OnCheckpoint},
};
use space_core::{CheckpointId, Result};

use crate::{Change, Checkpoint, Files, Runtime, Sandbox};

/// The checkpoints of a namespace.
#[derive(Clone, Debug)]
pub struct Checkpoints(pub(crate) Runtime);

impl Runtime {
    /// The checkpoints of the namespace.
    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints(self.clone())
    }
}

impl Checkpoints {
    /// The checkpoint with this id.
    pub async fn get(&self, id: CheckpointId) -> Result<Checkpoint> {
        self.0.call::<op::GetCheckpoint>(OnCheckpoint { checkpoint: id }).await
    }

    /// Every checkpoint that can be read, the oldest first. [`get`](Self::get) says what is wrong
    /// with any other.
    pub async fn list(&self) -> Result<Vec<Checkpoint>> {
        self.0.call::<op::ListCheckpoints>(Nothing {}).await
    }

    /// Removes a checkpoint, if it exists. Nothing that was made from it is affected.
    pub async fn remove(&self, id: CheckpointId) -> Result<()> {
        self.0.call::<op::RemoveCheckpoint>(OnCheckpoint { checkpoint: id }).await
    }

    /// The files of a checkpoint, as root sees them in a throwaway fork whose processes are frozen.
    /// That counts against the quota until the last of its handles goes. Writing changes only it.
    ///
    /// ```no_run
    /// # use space_sandbox::{Result, Runtime, Sandbox};
    /// # async fn example(runtime: Runtime, sandbox: Sandbox) -> Result<()> {
    /// let checkpoint = sandbox.checkpoint().await?;
    /// let files = runtime.checkpoints().browse(checkpoint.id()).await?;
    /// let log = files.read_to_string("/var/log/job.log").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such checkpoint. Otherwise it fails as
    /// [`Sandboxes::create`](crate::Sandboxes::create) does.
    pub async fn browse(&self, id: CheckpointId) -> Result<Files> {
        Ok(self.fork(id).await?.fs().user("0"))
    }

    /// The files that differ between two checkpoints, in order of path. A file differs if it was
    /// written or its metadata was changed, even back to what it was.
    pub async fn changes(&self, from: CheckpointId, to: CheckpointId) -> Result<Vec<Change>> {
        let snapshot = async |id| {
            let fork = self.fork(id).await?;
            let snapshot = Snapshot::take(&fork.fs().user("0")).await;
            fork.remove().await.and(snapshot)
        };
        let earlier = snapshot(from).await?;
        Ok(earlier.changes_to(snapshot(to).await?))
    }

    async fn fork(&self, id: CheckpointId) -> Result<Sandbox> {
        self.0.call_for_handle::<op::BrowseCheckpoint>(OnCheckpoint { checkpoint: id }).await
    }
}
