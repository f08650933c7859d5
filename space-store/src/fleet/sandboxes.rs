//! The rows of sandboxes.

use std::time::{SystemTime, UNIX_EPOCH};

use space_core::{
    Document, Error, ErrorKind, IsolationInfo, Name, Resources, Result, SandboxId, Size,
};

use super::nodes::signed;
use crate::{
    Postgres,
    postgres::{change, sql},
};

/// A sandbox's record, and what follows from it.
#[derive(Clone, Debug)]
pub struct SandboxRow {
    /// Its id.
    pub id: SandboxId,
    /// It must be above every generation that was tried before.
    pub generation: u64,
    /// The serialized record. `None` only reserves the name and the quota.
    pub body: Option<String>,
    /// Its tenant.
    pub namespace: Name,
    /// Its name.
    pub name: Option<Name>,
    /// The digest of its idempotency key.
    pub key: Option<String>,
    /// Whether it outlives its node.
    pub durable: bool,
    /// What it is doing, in a word.
    pub state: String,
    /// Whether it is to have a VM.
    pub has_vm: bool,
    /// Its size.
    pub resources: Resources,
    /// When it must next be placed on a node, even without a request.
    pub due: Option<SystemTime>,
    /// The backend of its memory snapshot: `None` if it has none, `Some(None)` to keep the stored value.
    pub needs: Option<Option<IsolationInfo>>,
    /// Its lookup keys, and the names of the parcels that it references.
    pub mentions: Vec<String>,
}

/// What a write does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writing {
    /// Adds a sandbox of this node.
    Own,
    /// Adds one that any node may be given.
    Unplaced,
    /// Changes one of this node.
    Change,
}

/// Which sandboxes of a namespace are meant.
#[derive(Clone, Copy, Debug)]
pub enum SandboxFilter<'a> {
    /// The one with this id or name.
    Named(&'a Name),
    /// The one with this digest of an idempotency key.
    Keyed(&'a str),
    /// Those that mention this.
    Mentioning(&'a str),
    /// All.
    All,
}

/// Where a sandbox is.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    /// Its id.
    pub id: SandboxId,
    /// How often it has been given to a node.
    pub moves: i64,
    /// The id and name of its node.
    pub node: Option<(String, String)>,
    /// Where that listens, if it does and its lease holds.
    pub url: Option<String>,
    /// Its record, if that was asked for and it has one.
    pub body: Option<String>,
}

/// The sandboxes of one namespace in one state.
#[derive(Debug)]
pub struct SandboxCount {
    /// The namespace.
    pub namespace: String,
    /// The state.
    pub state: String,
    /// How many.
    pub count: u64,
    /// Their processors.
    pub cpus: u64,
    /// Their memory.
    pub memory: Size,
}

macro_rules! locate {
    ($condition:literal) => {
        concat!(
            "SELECT s.id, moves, node, n.name, CASE WHEN expires > now() THEN url END, CASE WHEN $3 THEN body END
            FROM space.sandboxes s LEFT JOIN space.nodes n ON n.id = node WHERE namespace = $1 AND ",
            $condition
        )
    };
}

impl Postgres {
    /// Stores a sandbox, unless that raises the count, disk, CPUs or memory above `quota`. In that case
    /// it returns the four totals, with 0 for each that is within its limit.
    pub async fn put_sandbox(
        &self,
        row: &SandboxRow,
        writing: Writing,
        quota: [Option<u64>; 4],
    ) -> Result<Option<Vec<u64>>> {
        let put = "SELECT space.put_sandbox($1, ROW($2, CASE WHEN $3 THEN $1 END, $1, $3, 0, $4, $5, $6, $7,
            $8, $9, $10, $11, $12, $13, $14, to_timestamp($15), $16, $17), $18, $19)";
        let seconds =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let text = |info: &IsolationInfo| serde_json::json!(info).to_string();
        let stored = sql!(
            self,
            put,
            &self.writer,
            row.id.to_string(),
            writing != Writing::Unplaced,
            row.generation.cast_signed(),
            &row.body,
            row.namespace.as_str(),
            row.name.as_ref().map(Name::as_str),
            &row.key,
            row.durable,
            &row.state,
            row.has_vm,
            i64::from(row.resources.cpus()),
            signed(row.resources.memory()),
            signed(row.resources.disk()),
            row.due.map(seconds),
            row.needs.as_ref().map(|needs| needs.as_ref().map(text).unwrap_or_default()),
            &row.mentions,
            writing != Writing::Change,
            quota.map(|most| most.map(|most| signed(Size::bytes(most)))),
        );
        let (over,): (Option<Vec<i64>>,) =
            stored.await.map_err(|it| taken(it, row))?.swap_remove(0);
        Ok(over.map(|totals| totals.into_iter().map(i64::cast_unsigned).collect()))
    }

    /// Removes a sandbox of this node, and its automatic checkpoints.
    pub async fn remove_sandbox(&self, id: SandboxId) -> Result<()> {
        let remove = "DELETE FROM space.sandboxes WHERE (SELECT space.has_lease($1)) AND node = $1 AND id = $2";
        change!(self, remove, &self.writer, id.to_string()).await.map(drop)
    }

    /// Unassigns a sandbox from this node, unless its generation is now above `generation`. Placement
    /// then prefers `destination`, which has most of its state.
    pub async fn release(
        &self,
        id: SandboxId,
        generation: u64,
        destination: Option<&str>,
    ) -> Result<()> {
        let release = "UPDATE space.sandboxes SET node = NULL, last_node = coalesce($4, last_node)
            WHERE node = $1 AND id = $2 AND generation <= $3";
        change!(self, release, &self.writer, id.to_string(), generation.cast_signed(), destination)
            .await
            .map(drop)
    }

    /// The records of this node's sandboxes: those it has accepted if `arrived`, else the newly assigned.
    pub async fn records(&self, arrived: bool) -> Result<Vec<Document>> {
        let list = match arrived {
            true => "SELECT id, generation, body FROM space.sandboxes WHERE node = $1 AND arrived",
            false => {
                "SELECT id, generation, body FROM space.sandboxes WHERE node = $1 AND NOT arrived"
            }
        };
        let rows: Vec<(String, i64, String)> = sql!(self, list, &self.writer).await?;
        let record =
            |(id, n, body): (_, i64, _)| Document::new("sandbox", id, n.cast_unsigned(), body);
        Ok(rows.into_iter().map(record).collect())
    }

    /// Marks these sandboxes as accepted by this node.
    pub async fn arrived(&self, ids: &[String]) -> Result<()> {
        let note = "UPDATE space.sandboxes SET arrived = true WHERE node = $1 AND id = ANY ($2)";
        change!(self, note, &self.writer, ids).await.map(drop)
    }

    /// The locations of the matching sandboxes, with their records if `with_records` is set.
    pub async fn locate(
        &self,
        namespace: &Name,
        which: SandboxFilter<'_>,
        with_records: bool,
    ) -> Result<Vec<Location>> {
        let (select, word) = match which {
            SandboxFilter::Named(id) if id.as_str().parse::<SandboxId>().is_ok() => {
                (locate!("s.id = lower($2)"), id.as_str())
            }
            SandboxFilter::Named(name) => (locate!("s.name = $2"), name.as_str()),
            SandboxFilter::Keyed(key) => (locate!("key = $2"), key),
            SandboxFilter::Mentioning(word) => (locate!("mentions @> ARRAY[$2]"), word),
            SandboxFilter::All => (locate!("$2 = ''"), ""),
        };
        type Text = Option<String>;
        let location = |(id, moves, node, name, url, body): (String, _, Text, Text, _, _)| {
            Ok(Location { id: id.parse()?, moves, node: node.zip(name), url, body })
        };
        sql!(self, select, namespace.as_str(), word, with_records)
            .await?
            .into_iter()
            .map(location)
            .collect()
    }

    /// Counts the sandboxes of one namespace, or of all.
    pub async fn count_sandboxes(&self, namespace: Option<&str>) -> Result<Vec<SandboxCount>> {
        let count = "SELECT namespace, state, count(*), sum(cpus)::bigint, sum(memory)::bigint
            FROM space.sandboxes WHERE namespace BETWEEN coalesce($1, '') AND coalesce($1, '~')
                AND state <> 'removed' GROUP BY 1, 2";
        let count_sandboxes = |(namespace, state, count, cpus, memory): (_, _, i64, i64, i64)| {
            let [count, cpus, memory] = [count, cpus, memory].map(i64::cast_unsigned);
            SandboxCount { namespace, state, count, cpus, memory: Size::bytes(memory) }
        };
        Ok(sql!(self, count, namespace).await?.into_iter().map(count_sandboxes).collect())
    }
}

fn taken(error: Error, row: &SandboxRow) -> Error {
    match row.name.as_ref().filter(|_| error.message().contains("sandbox_name")) {
        _ if error.kind() != ErrorKind::AlreadyExists => error,
        Some(name) => Error::new(error.kind(), format!("there is a sandbox named {name} already")),
        None => Error::new(error.kind(), "another request has the same idempotency key"),
    }
}
