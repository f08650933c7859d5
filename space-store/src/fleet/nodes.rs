//! Which nodes there are, and their leases. Only the database's clock decides when one runs out.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use space_core::{Error, ErrorKind, IsolationInfo, Result, Size, Wall};

use super::Requirement;
use crate::{
    Postgres,
    postgres::{change, sql},
};

/// A node, as it has last described itself.
#[derive(Clone, Debug)]
pub struct NodeRow {
    /// It stays the same for as long as the node's home does.
    pub id: String,
    /// What people call it.
    pub name: String,
    /// Where control planes reach it, once it listens.
    pub url: Option<String>,
    /// Its backend.
    pub isolation: IsolationInfo,
    /// The walls round each of its VMMs. A node of the first release names none.
    pub walls: Vec<Wall>,
    /// Its memory budget.
    pub memory: Size,
    /// How much of that its sandboxes have.
    pub used: Size,
    /// Whether it is draining, that is, moving its sandboxes to other nodes.
    pub draining: bool,
    /// Whether its lease holds.
    pub is_live: bool,
}

impl Requirement {
    /// Fails with the first thing that a node lacks.
    pub fn check(&self, node: &NodeRow) -> Result<()> {
        let NodeRow { name, isolation, walls, .. } = node;
        let level = self.level.filter(|level| isolation.level < *level);
        let message = match (level, self.walls.iter().find(|wall| !walls.contains(wall))) {
            (Some(level), _) => {
                format!("{level} isolation is required, and the node {name} has {isolation}")
            }
            (_, Some(wall)) => {
                format!("the required confinement {wall} is not available on the node {name}")
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::HostSetup, message).with_remedy("drain that node and end it"))
    }
}

/// What the column `isolation` has.
#[derive(Serialize, Deserialize)]
struct Backend {
    #[serde(flatten)]
    isolation: IsolationInfo,
    #[serde(default)]
    walls: Vec<Wall>,
}

/// What a node says as it renews its lease.
#[derive(Debug)]
pub struct Heartbeat<'a> {
    /// How long from now the lease is to hold.
    pub lease: Duration,
    /// Where it listens.
    pub url: Option<&'a str>,
    /// The images, templates and pools that it has locally, if those have changed.
    pub has: Option<&'a [String]>,
}

pub(super) type Columns = (String, String, Option<String>, String, i64, i64, bool, bool);

/// One of a later release, whose backend cannot be read, is left out.
pub(super) fn node(columns: Columns) -> Option<NodeRow> {
    let (id, name, url, isolation, memory, used, draining, is_live) = columns;
    let [memory, used] = [memory, used].map(|bytes| Size::bytes(bytes.cast_unsigned()));
    let Backend { isolation, walls } = serde_json::from_str(&isolation).ok()?;
    Some(NodeRow { id, name, url, isolation, walls, memory, used, draining, is_live })
}

impl Postgres {
    /// Registers this node, or updates its row after a restart. Deletes the ephemeral and half-created
    /// sandboxes of its previous process.
    pub async fn join(
        &self,
        name: &str,
        isolation: &IsolationInfo,
        walls: &[Wall],
        memory: Size,
        lease: Duration,
    ) -> Result<()> {
        let join = "WITH
            gone AS (DELETE FROM space.sandboxes WHERE node = $1 AND (body IS NULL OR NOT durable AND arrived)),
            unfinished AS (DELETE FROM space.parcels WHERE writer = $1)
            INSERT INTO space.nodes (id, name, isolation, memory, expires)
            VALUES ($1, $2, $3, $4, now() + make_interval(secs => $5)) ON CONFLICT (id) DO UPDATE
            SET (name, isolation, memory, expires, url, draining) = ($2, $3, $4, EXCLUDED.expires, NULL, false)";
        let backend = Backend { isolation: isolation.clone(), walls: walls.into() };
        let isolation = serde_json::json!(backend).to_string();
        let memory = signed(memory);
        change!(self, join, &self.writer, name, isolation, memory, lease.as_secs_f64())
            .await
            .map(drop)
    }

    /// Renews this node's lease, even if that has run out, and says whether it is to drain. `None`
    /// means that it was declared lost, and its sandboxes are no longer its own.
    pub async fn renew(
        &self,
        Heartbeat { lease, url, has }: Heartbeat<'_>,
    ) -> Result<Option<bool>> {
        let renew = "UPDATE space.nodes SET expires = now() + make_interval(secs => $2), url = $3,
                has = coalesce($4, has),
                used = (SELECT coalesce(sum(memory), 0) FROM space.sandboxes WHERE node = $1 AND has_vm)
            WHERE id = $1 RETURNING draining";
        let rows = sql!(self, renew, &self.writer, lease.as_secs_f64(), url, has).await?;
        Ok(rows.into_iter().next().map(|(draining,)| draining))
    }

    /// Takes this node off the list, unless it has a sandbox.
    pub async fn leave(&self) -> Result<()> {
        let leave = "DELETE FROM space.nodes WHERE id = $1
            AND NOT EXISTS (SELECT FROM space.sandboxes WHERE node = $1 AND arrived)";
        change!(self, leave, &self.writer).await.map(drop)
    }

    /// Starts or stops draining a node.
    pub async fn set_draining(&self, node: &str, draining: bool) -> Result<()> {
        let set = "UPDATE space.nodes SET draining = $2 WHERE id = $1";
        change!(self, set, node, draining).await.map(drop)
    }

    /// Every node, by name.
    pub async fn nodes(&self) -> Result<Vec<NodeRow>> {
        let list = "SELECT id, name, url, isolation, memory, used, draining, expires > now()
            FROM space.nodes ORDER BY name, id";
        Ok(sql!(self, list).await?.into_iter().filter_map(node).collect())
    }

    /// The ids of the nodes that take sandboxes.
    pub async fn peers(&self) -> Result<Vec<String>> {
        let list =
            "SELECT id FROM space.nodes WHERE NOT draining AND url IS NOT NULL AND expires > now()";
        Ok(sql!(self, list).await?.into_iter().map(|(id,)| id).collect())
    }

    /// How many sandboxes a node has, and how many checkpoints it has yet to upload.
    pub async fn load_of(&self, node: &str) -> Result<(u64, u64)> {
        let count = "SELECT (SELECT count(*) FROM space.sandboxes WHERE node = $1),
            (SELECT count(*) FROM space.checkpoints WHERE node = $1 AND NOT is_uploaded AND removed IS NULL)";
        let (sandboxes, checkpoints): (i64, i64) = sql!(self, count, node).await?.swap_remove(0);
        Ok((sandboxes.cast_unsigned(), checkpoints.cast_unsigned()))
    }

    /// The time by the database's clock.
    pub async fn now(&self) -> Result<f64> {
        let (now,) = sql!(self, "SELECT extract(epoch FROM now())::float8").await?.swap_remove(0);
        Ok(now)
    }

    /// Deletes the nodes and sessions whose leases had expired by `then`, and returns the nodes' names.
    /// With a fixed cutoff, a delay of this statement cannot expire any further node.
    pub async fn expire(&self, then: f64) -> Result<Vec<String>> {
        let expire = "WITH ended AS (DELETE FROM space.sessions WHERE expires < to_timestamp($1))
            DELETE FROM space.nodes WHERE expires < to_timestamp($1) RETURNING name";
        Ok(sql!(self, expire, then).await?.into_iter().map(|(name,)| name).collect())
    }
}

pub(super) fn signed(size: Size) -> i64 {
    size.as_bytes().try_into().unwrap_or(i64::MAX)
}
