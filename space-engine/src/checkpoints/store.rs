//! The traits behind which checkpoints can be shared with other hosts.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use space_api::types::Checkpoint;
use space_core::{CheckpointId, Name, Result, SandboxId};
use space_store::{CacheUser, Draft};

use super::{CheckpointKey, Manifest, Pin, no_such_checkpoint};

/// Says which checkpoints there are. On one host that is the [`Catalog`](super::Catalog).
#[async_trait]
pub trait CheckpointIndex: fmt::Debug + Send + Sync {
    /// Finds and pins a checkpoint. One of another namespace looks like one that does not exist.
    async fn get(&self, namespace: &Name, id: CheckpointId) -> Result<(Pin, Arc<Manifest>)>;

    /// Those of a namespace, or of one sandbox in it, that can be read, the oldest first.
    async fn list(&self, namespace: &Name, sandbox: Option<SandboxId>) -> Result<Vec<Checkpoint>>;

    /// Those that a sandbox can go back to, the oldest first.
    async fn history(&self, sandbox: SandboxId) -> Result<Vec<CheckpointKey>>;

    /// Removes a checkpoint for good. Its files stay for as long as they are pinned.
    async fn remove(&self, id: CheckpointId) -> Result<()>;
}

/// An index that a host with VMs writes to. The defaults are for a host that is alone.
#[async_trait]
pub trait CheckpointStore: CheckpointIndex {
    /// Pins a checkpoint that a record names, even if it is removed.
    async fn pin_head(&self, id: CheckpointId) -> Result<Option<Pin>>;

    /// Makes sure that the files of a checkpoint are on this host.
    async fn fetch(&self, _pin: &Pin) -> Result<()> {
        Ok(())
    }

    /// Tells other hosts of a checkpoint that this one has just published.
    async fn announce(&self, _pin: &Pin) -> Result<()> {
        Ok(())
    }

    /// Tells them that these are no longer wanted, unless something here has them pinned.
    async fn retract(&self, _ids: &[CheckpointId]) -> Result<()> {
        Ok(())
    }

    /// Downloads a checkpoint that the index does not list. Its image goes into the storage, for
    /// `cache` to keep.
    async fn download_unlisted(
        &self,
        _namespace: &Name,
        id: CheckpointId,
        _cache: &dyn CacheUser,
    ) -> Result<Draft> {
        Err(no_such_checkpoint(id))
    }
}
