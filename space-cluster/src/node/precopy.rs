//! Copies a sandbox to the node that it will move to, while it still runs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use space_core::{CheckpointId, Result, SandboxId};
use space_engine::{
    checkpoints::{CheckpointStore, no_such_checkpoint},
    sandboxes::OperationLock,
    volumes::RemoteVolumes,
};
use space_store::Images;

use super::Node;

/// A guest may change its state as fast as that is copied.
const MAX_ROUNDS: usize = 3;
/// After a round this short, another would leave little less to copy.
const QUICK_ROUND: Duration = Duration::from_secs(3);
/// How long a move waits for its destination to download one checkpoint.
const PREFETCH_TIMEOUT: Duration = Duration::from_secs(120);
const PREFETCH_POLL: Duration = Duration::from_millis(50);

impl Node {
    /// Uploads the sandbox's state, and returns the node that was asked to download it. The move does
    /// not depend on that node, so only a failure to save or upload is an error.
    pub(super) async fn precopy(&self, lock: &OperationLock) -> Result<Option<String>> {
        let entry = &lock.entry;
        let mut destination = None;
        for _ in 0..MAX_ROUNDS {
            let began = Instant::now();
            self.engine.lifecycle.checkpoint_to_leave(lock).await?;
            self.upload_head(entry).await?;
            if destination.is_none() {
                destination = self.shared.db.destination(entry.id).await.unwrap_or_default();
            }
            let head = entry.record().head_checkpoint();
            let Some((node, head)) = destination.as_deref().zip(head) else { break };
            let has_ended = self.await_prefetch(node, entry.id, head).await.unwrap_or_else(|error| {
                tracing::warn!(%error, sandbox = %entry.id, "it moves without being copied ahead");
                false
            });
            if !has_ended || began.elapsed() < QUICK_ROUND {
                break;
            }
        }
        Ok(destination)
    }

    /// Says whether the download has ended in time.
    async fn await_prefetch(
        &self,
        node: &str,
        sandbox: SandboxId,
        checkpoint: CheckpointId,
    ) -> Result<bool> {
        let db = &self.shared.db;
        let began = Instant::now();
        db.ask_to_prefetch(node, sandbox, checkpoint).await?;
        while db.is_prefetching(checkpoint).await? {
            if began.elapsed() >= PREFETCH_TIMEOUT {
                return db.end_prefetch(checkpoint).await.map(|()| false);
            }
            tokio::time::sleep(PREFETCH_POLL).await;
        }
        Ok(true)
    }

    /// Starts the downloads that other nodes have asked for.
    pub(super) async fn begin_prefetches(self: &Arc<Self>) -> Result<()> {
        for checkpoint in self.shared.db.begin_prefetches().await? {
            let node = self.clone();
            tokio::spawn(async move {
                let fetched = node.engine.tasks.while_open(node.prefetch(checkpoint)).await;
                if let Err(error) = fetched.and(node.shared.db.end_prefetch(checkpoint).await) {
                    tracing::warn!(%error, %checkpoint, "a download ahead of a move has failed");
                }
            });
        }
        Ok(())
    }

    async fn prefetch(&self, id: CheckpointId) -> Result<()> {
        let pin = self.checkpoints.pin_head(id).await?.ok_or_else(|| no_such_checkpoint(id))?;
        let manifest = self.checkpoints.catalog.manifest(&pin).await?;
        self.volumes.fetch(&manifest.namespace, &Images::volume(manifest.spec.image)?).await?;
        self.checkpoints.fetch(&pin).await
    }
}
