//! Brings a member the documents that others have stored.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use space_core::{Error, ErrorKind, Result};
use space_engine::documents::{ChangeFeed, Documents};
use space_store::Postgres;

/// How long a call waits for the query of another.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Feed {
    db: Postgres,
    position: tokio::sync::Mutex<Position>,
    has_arrivals: AtomicBool,
}

#[derive(Debug, Default)]
struct Position {
    /// The version of the last document that was applied.
    version: i64,
    /// When the last query that succeeded began.
    asked: Option<Instant>,
}

impl Feed {
    pub(crate) fn new(db: Postgres) -> Self {
        Self { db, position: Default::default(), has_arrivals: false.into() }
    }

    /// Whether this node had been given sandboxes, as of the last query.
    pub(crate) fn has_arrivals(&self) -> bool {
        self.has_arrivals.load(Relaxed)
    }
}

#[async_trait]
impl ChangeFeed for Feed {
    fn is_shared(&self) -> bool {
        true
    }

    /// Calls that overlap share one query.
    async fn catch_up(&self, documents: &Documents) -> Result<()> {
        let silent = |_| {
            Error::new(ErrorKind::Unavailable, "the database cannot be reached: it does not answer")
        };
        let called = Instant::now();
        let mut position =
            tokio::time::timeout(TIMEOUT, self.position.lock()).await.map_err(silent)?;
        if position.asked >= Some(called) {
            return Ok(());
        }
        let asked = Instant::now();
        let (latest, has_arrivals) = self.db.news().await?;
        if latest > position.version {
            for (version, document) in self.db.changes(position.version).await? {
                documents.apply_remote(&document);
                position.version = version;
            }
        }
        *position = Position { version: position.version.max(latest), asked: Some(asked) };
        self.has_arrivals.store(has_arrivals, Relaxed);
        Ok(())
    }
}
