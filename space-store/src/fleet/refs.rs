//! The refs of workspaces, and the parcels that have their objects.

use space_core::Result;

use super::Upload;
use crate::{
    Postgres,
    postgres::{change, sql},
};

/// What has changed in a repository, as of one instant.
#[derive(Debug, Default)]
pub struct Changes {
    /// The number of the last change.
    pub seq: i64,
    /// The ids of the parcels that were added.
    pub parcels: Vec<String>,
    /// The refs that have moved, each with its target.
    pub refs: Vec<(String, String)>,
}

impl Postgres {
    /// What has changed in a repository after change number `seq`.
    pub async fn ref_changes(&self, repository: &str, seq: i64) -> Result<Changes> {
        let read = "SELECT seq,
                ARRAY(SELECT id FROM space.parcels p WHERE repository = $1 AND p.seq > $2 ORDER BY p.seq),
                ARRAY(SELECT name || ' ' || target FROM space.refs r WHERE repository = $1 AND r.seq > $2)
            FROM space.repositories WHERE id = $1";
        let found: Option<(_, _, Vec<String>)> = sql!(self, read, repository, seq).await?.pop();
        let (seq, parcels, refs) = found.unwrap_or((seq, Vec::new(), Vec::new()));
        let refs =
            refs.iter().filter_map(|it| it.split_once(' ')).map(|it| (it.0.into(), it.1.into()));
        Ok(Changes { seq, parcels, refs: refs.collect() })
    }

    /// Updates refs and commits their `upload`, if the first ref is at `expected` (empty: does not exist).
    /// If `expected` is `None`, creates the repository of the workspace `document`.
    /// Returns the sequence number of the change.
    pub async fn move_refs(
        &self,
        (repository, document): (&str, &str),
        upload: &Upload,
        refs: &[(String, String)],
        expected: Option<&str>,
    ) -> Result<Option<i64>> {
        let (names, targets): (Vec<_>, Vec<_>) = refs.iter().cloned().unzip();
        let call = "SELECT space.move_refs($1, $2, $3, $4, $5, $6, $7)";
        let moved = sql!(
            self,
            call,
            &self.writer,
            repository,
            document,
            &upload.id,
            names,
            targets,
            expected
        );
        Ok(moved.await?.pop().and_then(|(seq,)| seq))
    }

    /// Puts one `upload` in place of the parcels of all changes up to number `seq`.
    pub async fn repack(&self, repository: &str, upload: &Upload, seq: i64) -> Result<()> {
        let replace = "WITH whole AS (UPDATE space.parcels SET writer = NULL, repository = $2, seq = $4
                WHERE (SELECT space.has_lease($1)) AND id = $3 RETURNING id)
            DELETE FROM space.parcels WHERE repository = $2 AND seq <= $4 AND EXISTS (SELECT FROM whole)";
        change!(self, replace, &self.writer, repository, &upload.id, seq).await.map(drop)
    }
}
