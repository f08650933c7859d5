//! How a node asks another to download a checkpoint ahead of a move. Nodes cannot call each other.

use space_core::{CheckpointId, Result, SandboxId};

use crate::{
    Postgres,
    postgres::{change, sql},
};

impl Postgres {
    /// Asks `node` to download a checkpoint of `sandbox`, in place of any that was asked for before.
    pub async fn ask_to_prefetch(
        &self,
        node: &str,
        sandbox: SandboxId,
        checkpoint: CheckpointId,
    ) -> Result<()> {
        let ask = "INSERT INTO space.prefetches VALUES ($1, $2, $3, false) ON CONFLICT (sandbox)
            DO UPDATE SET (node, checkpoint, has_begun) = ($2, $3, false)";
        change!(self, ask, sandbox.to_string(), node, checkpoint.to_string()).await.map(drop)
    }

    /// The checkpoints that this node has been asked to download since its last call.
    pub async fn begin_prefetches(&self) -> Result<Vec<CheckpointId>> {
        let begin = "UPDATE space.prefetches SET has_begun = true
            WHERE node = $1 AND NOT has_begun RETURNING checkpoint";
        let rows: Vec<(String,)> = sql!(self, begin, &self.writer).await?;
        rows.into_iter().map(|(id,)| id.parse()).collect()
    }

    /// Whether a node is still to download this checkpoint.
    pub async fn is_prefetching(&self, checkpoint: CheckpointId) -> Result<bool> {
        let find = "SELECT true FROM space.prefetches WHERE checkpoint = $1";
        let rows: Vec<(bool,)> = sql!(self, find, checkpoint.to_string()).await?;
        Ok(!rows.is_empty())
    }

    /// Notes that a download has ended, or that nobody waits for it any more.
    pub async fn end_prefetch(&self, checkpoint: CheckpointId) -> Result<()> {
        let end = "DELETE FROM space.prefetches WHERE checkpoint = $1";
        change!(self, end, checkpoint.to_string()).await.map(drop)
    }
}
