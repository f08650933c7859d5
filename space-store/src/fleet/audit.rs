//! The audit logs of all nodes.

use std::time::{Duration, SystemTime};

use space_core::{Name, Result, random};

use crate::{
    Postgres,
    postgres::{change, sql},
    sqlite::notes::nanoseconds,
};

/// How many entries of one log stay, and for how long.
const KEPT: (i64, Duration) = (250_000, Duration::from_secs(30 * 86_400));

/// One entry.
#[derive(Clone, Debug)]
pub struct AuditLine {
    /// The namespace and the name of its log.
    pub log: (String, String),
    time: i64,
    /// A random value that deduplicates retried inserts.
    nonce: i64,
    line: String,
}

impl AuditLine {
    /// An entry of a log.
    pub fn new(namespace: &Name, log: &str, time: SystemTime, line: String) -> Self {
        let time = nanoseconds(time);
        let nonce = i64::from_ne_bytes(random());
        Self { log: (namespace.to_string(), log.into()), time, nonce, line }
    }
}

impl Postgres {
    /// Appends entries. This needs no lease, because a node's actions before it was lost must be logged.
    pub async fn append_audit(&self, lines: &[AuditLine]) -> Result<()> {
        let append = "INSERT INTO space.audit SELECT * FROM unnest($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING";
        let (namespaces, logs): (Vec<_>, Vec<_>) =
            lines.iter().map(|it| (&*it.log.0, &*it.log.1)).unzip();
        let (times, nonces): (Vec<_>, Vec<_>) = lines.iter().map(|it| (it.time, it.nonce)).unzip();
        let texts = Vec::from_iter(lines.iter().map(|it| &*it.line));
        change!(self, append, namespaces, logs, times, nonces, texts).await.map(drop)
    }

    /// The `last` entries of a log, the oldest first.
    pub async fn audit(&self, namespace: &Name, log: &str, last: usize) -> Result<Vec<String>> {
        let read = "SELECT line FROM space.audit WHERE (namespace, log) = ($1, $2)
            ORDER BY nanoseconds DESC LIMIT $3";
        let lines = sql!(self, read, namespace.as_str(), log, i64::try_from(last).ok()).await?;
        Ok(lines.into_iter().rev().map(|(line,)| line).collect())
    }

    /// Keeps one log to its length.
    pub async fn trim_audit(&self, (namespace, log): &(String, String)) -> Result<()> {
        let trim = "DELETE FROM space.audit WHERE (namespace, log) = ($1, $2) AND nanoseconds <= (
            SELECT nanoseconds FROM space.audit WHERE (namespace, log) = ($1, $2)
            ORDER BY nanoseconds DESC OFFSET $3 LIMIT 1)";
        change!(self, trim, namespace, log, KEPT.0).await.map(drop)
    }

    /// Removes old entries.
    pub async fn sweep_audit(&self) -> Result<()> {
        let sweep = "DELETE FROM space.audit WHERE nanoseconds < $1";
        change!(self, sweep, nanoseconds(SystemTime::now() - KEPT.1)).await.map(drop)
    }
}
