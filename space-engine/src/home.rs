//! The home directory: its lock, and the settings that it keeps from one runtime to the next.

use std::{
    fs::{File, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use space_core::{Context, Document, Error, ErrorKind, Result, Size, StateStore};
use tokio::time::Instant;

use crate::{record, stored};

/// The directory in the home where a backend keeps its programs.
pub const PROGRAMS: &str = "programs";

const KIND: &str = "home";

/// The settings that a home keeps.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HomeSettings {
    /// The name of the backend that it last ran on.
    pub backend: String,
    /// Its budgets.
    #[serde(flatten)]
    pub budgets: Budgets,
    /// If its state is shared with other hosts, the id of their group and its own id in that.
    #[serde(default, rename = "node", skip_serializing_if = "Option::is_none")]
    pub membership: Option<(String, String)>,
}

impl HomeSettings {
    /// Reads them from the home's state store.
    pub async fn read(state: &dyn StateStore) -> Result<Self> {
        Self::decode(state.list(KIND).await?.last())
    }

    fn decode(document: Option<&Document>) -> Result<Self> {
        let decode = |it: &Document| stored::decode(it.body.as_bytes(), "the record of the home");
        Ok(document.map(decode).transpose()?.unwrap_or_default())
    }
}

/// The most that a home may use of its host. `None` is the default of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budgets {
    /// For its storage.
    #[serde(rename = "disk_budget")]
    pub disk: Option<Size>,
    /// For the memory of its sandboxes.
    #[serde(rename = "memory_budget")]
    pub memory: Option<Size>,
    /// For the memory of its pools.
    #[serde(rename = "pool_budget")]
    pub pools: Option<Size>,
}

/// What the last runtime left in a home.
#[derive(Debug)]
pub struct StoredHome {
    /// Its settings.
    pub settings: HomeSettings,
    /// The records of its sandboxes.
    pub records: Vec<Document>,
    generation: u64,
}

impl StoredHome {
    /// Reads it from the home's state store.
    pub async fn read(state: &dyn StateStore) -> Result<Self> {
        let document = state.list(KIND).await?.pop();
        Ok(Self {
            settings: HomeSettings::decode(document.as_ref())?,
            records: state.list(record::KIND).await?,
            generation: document.map_or(0, |document| document.generation),
        })
    }

    /// Whether no runtime has had the home before.
    pub fn is_new(&self) -> bool {
        self.generation == 0
    }

    /// Stores `settings` for the next runtime, if they differ.
    pub async fn update(self, state: &dyn StateStore, settings: HomeSettings) -> Result<()> {
        if settings == self.settings {
            return Ok(());
        }
        let body = stored::encode(&settings)?;
        state.write(Document::new(KIND, "settings", self.generation + 1, body)).await
    }
}

/// Keeps other runtimes out of a home, until it is dropped.
#[derive(Debug)]
pub struct HomeLock(File);

impl HomeLock {
    /// Waits up to `timeout` for another runtime to let go.
    pub async fn take(home: &Path, timeout: Duration) -> Result<Self> {
        let failed = || format!("cannot lock the home {}", home.display());
        let began = Instant::now();
        // Whoever can read the file can hold the lock.
        let file = File::options().append(true).create(true).mode(0o600).open(home.join("lock"));
        let file = file.context(failed)?;
        loop {
            match file.try_lock() {
                Err(TryLockError::WouldBlock) if began.elapsed() < timeout => {}
                Err(TryLockError::WouldBlock) => {
                    let message = format!("another runtime has the home {} open", home.display());
                    return Err(Error::new(ErrorKind::Busy, message)
                        .with_remedy("wait for it, connect to it, or use another home"));
                }
                locked => return locked.map(|()| Self(file)).context(failed),
            }
            // A blocking lock could not be cancelled.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for HomeLock {
    fn drop(&mut self) {
        // Closing is not enough while another thread is between `fork` and `exec`.
        let _ = self.0.unlock();
    }
}
