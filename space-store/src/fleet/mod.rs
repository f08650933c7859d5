//! What a cluster keeps in PostgreSQL and in its bucket.
//!
//! A sandbox's row names its node, and only that node writes its record, while it has a lease.
//! Control planes give sandboxes to nodes, and take them from a node whose lease has run out.
//! Records are opaque here. Beside each are the few columns that placement and quotas need.

mod audit;
mod bucket;
mod checkpoints;
mod local;
mod mark;
mod nodes;
mod placement;
mod prefetches;
mod refs;
mod sandboxes;
mod sessions;

pub use audit::AuditLine;
pub use bucket::{ClusterBucket, Download, Upload};
pub use checkpoints::CheckpointRow;
pub use local::{LocalFiles, Relative};
pub use nodes::{Heartbeat, NodeRow};
pub use placement::{PlacementRequest, PlacementRound};
pub use refs::Changes;
pub use sandboxes::{Location, SandboxCount, SandboxFilter, SandboxRow, Writing};
use space_core::{Document, Error, ErrorKind, Result, random};

pub use crate::{Key, postgres::Requirement};
use crate::{
    Postgres,
    postgres::{change, sql},
};

fn token() -> String {
    hex::encode(random::<16>())
}

impl Postgres {
    /// Initializes the cluster with `key`, or verifies `key` if it exists. Returns the cluster's id.
    pub async fn found(&self, key: &Key) -> Result<String> {
        let found = "INSERT INTO space.cluster (id, key_check) VALUES ($1, $2)
            ON CONFLICT (is_one) DO UPDATE SET is_one = true RETURNING id, key_check";
        let check = hex::encode(key.derive("check"));
        let rows: Vec<(String, String)> = sql!(self, found, token(), &check).await?;
        let id = rows.into_iter().find_map(|(id, stored)| (stored == check).then_some(id));
        id.ok_or_else(|| {
            Error::new(
                ErrorKind::PermissionDenied,
                "that is not the key of this database's cluster",
            )
        })
    }

    /// The same database, for a node. Its writes fail once its lease has run out.
    #[must_use]
    pub fn as_node(&self, id: &str) -> Self {
        Self { writer: Some(id.into()), ..self.clone() }
    }

    /// The same database, for a control plane that places sandboxes only on nodes that have this.
    #[must_use]
    pub fn requiring(&self, required: Requirement) -> Self {
        Self { required, ..self.clone() }
    }

    /// Deletes the masks of each lineage that has no sandbox or checkpoint left.
    pub async fn sweep_masks(&self) -> Result<()> {
        let sweep = r#"DELETE FROM space.documents d WHERE kind = 'masks'
            AND NOT EXISTS (SELECT FROM space.sandboxes s WHERE s.id = d.id)
            AND NOT EXISTS (SELECT FROM space.sandboxes s WHERE mentions @> ARRAY['line ' || d.id COLLATE "default"])
            AND NOT EXISTS (SELECT FROM space.checkpoints c WHERE c.sandbox = d.id)
            AND NOT EXISTS (SELECT FROM space.checkpoints
                WHERE substring(manifest FROM '"lineage":"([^"]*)"') = d.id)"#;
        change!(self, sweep).await.map(drop)
    }

    /// The version of the documents, and whether this node has been given a sandbox.
    pub async fn news(&self) -> Result<(i64, bool)> {
        let news =
            "SELECT version, EXISTS (SELECT FROM space.sandboxes WHERE node = $1 AND NOT arrived)
            FROM space.cluster";
        Ok(sql!(self, news, &self.writer).await?.pop().unwrap_or_default())
    }

    /// The documents that have changed after a version, in order, each with its version. One that
    /// was removed has an empty body. From the start, masks are left out: they are read when needed.
    pub async fn changes(&self, after: i64) -> Result<Vec<(i64, Document)>> {
        let changes =
            "SELECT version, kind, id, generation, coalesce(body, '') FROM space.documents
            WHERE version > $1 AND (body IS NOT NULL AND kind <> 'masks' OR $1 > 0) ORDER BY version";
        let rows: Vec<(i64, String, String, i64, String)> = sql!(self, changes, after).await?;
        let change = |(version, kind, id, generation, body): (_, String, String, i64, String)| {
            (version, Document::new(kind, id, generation.cast_unsigned(), body))
        };
        Ok(rows.into_iter().map(change).collect())
    }
}
