//! The rows of checkpoints. One that is removed stays while a sandbox mentions it.

use space_core::{CheckpointId, Name, Result, SandboxId};

use crate::{
    Postgres,
    postgres::{change, sql},
};

/// What is known of a checkpoint without its files.
#[derive(Clone, Debug)]
pub struct CheckpointRow {
    /// Its id.
    pub id: String,
    /// Its tenant.
    pub namespace: String,
    /// The sandbox that it was taken of.
    pub sandbox: String,
    /// The node that took it.
    pub node: String,
    /// The key of its volume.
    pub volume: String,
    /// The name of its image's parcel.
    pub image: String,
    /// Whether it stays when its sandbox goes.
    pub is_asked: bool,
    /// Whether the bucket has it.
    pub is_uploaded: bool,
    /// Whether it has been removed.
    pub is_removed: bool,
    /// Its manifest.
    pub manifest: String,
}

macro_rules! select {
    ($db:expr, $condition:literal $(, $value:expr)*) => {{
        let select = concat!(
            "SELECT id, namespace, sandbox, node, volume, image, is_asked, is_uploaded, removed IS NOT NULL,
                manifest FROM space.checkpoints WHERE ",
            $condition
        );
        let row = |(id, namespace, sandbox, node, volume, image, is_asked, is_uploaded, is_removed, manifest)| {
            CheckpointRow { id, namespace, sandbox, node, volume, image, is_asked, is_uploaded, is_removed, manifest }
        };
        sql!($db, select $(, $value)*).await?.into_iter().map(row).collect::<Vec<_>>()
    }};
}

fn texts(ids: &[CheckpointId]) -> Vec<String> {
    ids.iter().map(ToString::to_string).collect()
}

impl Postgres {
    /// Adds a checkpoint. If it is there and removed, its time until it is collected begins again.
    pub async fn put_checkpoint(&self, row: &CheckpointRow) -> Result<()> {
        let put = "INSERT INTO space.checkpoints AS old
            SELECT $2, $3, $4, $5, $6, $7, $8, false, CASE WHEN $9 THEN now() END, $10 WHERE space.has_lease($1)
            ON CONFLICT (id) DO UPDATE SET removed = now() WHERE old.removed IS NOT NULL";
        let CheckpointRow { id, namespace, sandbox, node, volume, image, manifest, .. } = row;
        let writer = &self.writer;
        let is_asked = row.is_asked;
        let is_removed = row.is_removed;
        change!(
            self, put, writer, id, namespace, sandbox, node, volume, image, is_asked, is_removed,
            manifest
        )
        .await
        .map(drop)
    }

    /// Notes that the bucket has a checkpoint and its image.
    pub async fn set_uploaded(&self, id: CheckpointId) -> Result<()> {
        let set =
            "UPDATE space.checkpoints SET is_uploaded = true WHERE id = $1 AND NOT is_uploaded";
        change!(self, set, id.to_string()).await.map(drop)
    }

    /// Removes checkpoints.
    pub async fn remove_checkpoints(&self, ids: &[CheckpointId]) -> Result<()> {
        let remove = "UPDATE space.checkpoints SET removed = now()
            WHERE (SELECT space.has_lease($1)) AND id = ANY ($2) AND removed IS NULL";
        change!(self, remove, &self.writer, texts(ids)).await.map(drop)
    }

    /// These checkpoints, removed or not.
    pub async fn checkpoints(&self, ids: &[CheckpointId]) -> Result<Vec<CheckpointRow>> {
        Ok(select!(self, "id = ANY ($1)", texts(ids)))
    }

    /// The checkpoints of a namespace.
    pub async fn checkpoints_in(&self, namespace: &Name) -> Result<Vec<CheckpointRow>> {
        Ok(select!(self, "namespace = $1 AND removed IS NULL", namespace.as_str()))
    }

    /// The checkpoints of a sandbox.
    pub async fn checkpoints_of(&self, sandbox: SandboxId) -> Result<Vec<CheckpointRow>> {
        Ok(select!(self, "sandbox = $1 AND removed IS NULL", sandbox.to_string()))
    }

    /// A sandbox's available checkpoints: those that are uploaded, or whose node is still registered.
    pub async fn reachable_of(&self, sandbox: SandboxId) -> Result<Vec<CheckpointRow>> {
        Ok(select!(
            self,
            "sandbox = $1 AND removed IS NULL AND (is_uploaded OR node IN (SELECT id FROM space.nodes))",
            sandbox.to_string()
        ))
    }

    /// The checkpoints that this node has yet to upload.
    pub async fn local_checkpoints(&self) -> Result<Vec<CheckpointRow>> {
        Ok(select!(self, "node = $1 AND NOT is_uploaded AND removed IS NULL", &self.writer))
    }
}
