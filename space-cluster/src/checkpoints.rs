//! The checkpoints of every node, as the database lists them.

use std::sync::Arc;

use async_trait::async_trait;
use space_api::types::{Checkpoint, CheckpointFields, Uploaded};
use space_core::{CheckpointId, Name, Result, SandboxId};
use space_engine::{
    checkpoints::{CheckpointIndex, CheckpointKey, Manifest, Pin, no_such_checkpoint},
    stored,
};
use space_store::fleet::CheckpointRow;

use crate::shared::Shared;

pub(crate) fn manifest(row: &CheckpointRow) -> Result<Manifest> {
    let mut manifest: Manifest =
        stored::decode(row.manifest.as_bytes(), format_args!("the manifest of {}", row.id))?;
    let uploaded = Uploaded(row.is_uploaded);
    manifest.checkpoint =
        CheckpointFields { uploaded, ..CheckpointFields::of(manifest.checkpoint) }.build();
    Ok(manifest)
}

pub(crate) fn key(row: &CheckpointRow) -> Option<CheckpointKey> {
    CheckpointKey::parse(&row.volume)
}

/// The checkpoint index in the database. It has no local files, so its pins have no effect.
#[derive(Debug)]
pub(crate) struct AllCheckpoints(pub(crate) Arc<Shared>);

#[async_trait]
impl CheckpointIndex for AllCheckpoints {
    async fn get(&self, namespace: &Name, id: CheckpointId) -> Result<(Pin, Arc<Manifest>)> {
        let row = self.0.db.checkpoints(&[id]).await?.pop();
        let row = row.filter(|row| !row.is_removed && row.namespace == namespace.as_str());
        let manifest = manifest(&row.ok_or_else(|| no_such_checkpoint(id))?)?;
        Ok((CheckpointKey::of(&manifest.checkpoint).into(), manifest.into()))
    }

    async fn list(&self, namespace: &Name, sandbox: Option<SandboxId>) -> Result<Vec<Checkpoint>> {
        let rows = match sandbox {
            Some(sandbox) => self.0.db.checkpoints_of(sandbox).await?,
            None => self.0.db.checkpoints_in(namespace).await?,
        };
        let mut all =
            Vec::from_iter(rows.iter().filter_map(|row| Some(manifest(row).ok()?.checkpoint)));
        all.sort_by_key(Checkpoint::created);
        Ok(all)
    }

    async fn history(&self, sandbox: SandboxId) -> Result<Vec<CheckpointKey>> {
        let mut all = Vec::from_iter(self.0.db.reachable_of(sandbox).await?.iter().filter_map(key));
        all.sort_by_key(|key| key.created);
        Ok(all)
    }

    async fn remove(&self, id: CheckpointId) -> Result<()> {
        self.0.db.remove_checkpoints(&[id]).await
    }
}
