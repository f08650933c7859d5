//! Where the records of sandboxes are stored.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use space_core::{Document, Result, StateStore};
use space_net::Gate;

use super::SandboxEntry;
use crate::{
    record::{KIND, Record},
    stored,
};

/// Stores records. The defaults are for a host that is alone.
#[async_trait]
pub trait RecordStore: fmt::Debug + Send + Sync {
    /// Stores `record` as this `generation` of the entry's. It may add to the record's
    /// [`migration`](Record::migration) first.
    async fn write(&self, entry: &SandboxEntry, record: &mut Record, generation: u64)
    -> Result<()>;

    /// Removes a record that was last written as this `generation`, or never if that is 0.
    async fn remove(&self, record: &Record, generation: u64) -> Result<()>;

    /// Holds the name, the idempotency key and the share of the quota of a sandbox that is about to start.
    async fn reserve(&self, _record: &Record) -> Result<()> {
        Ok(())
    }

    /// Gives a gate the values of the secrets that were stored with its record.
    fn restore_secrets(&self, _record: &Record, _gate: &Gate) -> Result<()> {
        Ok(())
    }

    /// Whether other hosts have sandboxes in it too. It then stores the values of secrets, and its
    /// ephemeral sandboxes belong to sessions that outlive this process.
    fn is_shared(&self) -> bool {
        false
    }
}

/// Records as documents of the home's state store.
#[derive(Debug)]
pub(crate) struct LocalRecords(pub(crate) Arc<dyn StateStore>);

/// An ephemeral sandbox dies with its runtime, but its disk may have work that was not saved.
fn is_needed_after_restart(record: &Record) -> bool {
    record.durable || record.checkout.is_some()
}

#[async_trait]
impl RecordStore for LocalRecords {
    async fn write(&self, _: &SandboxEntry, record: &mut Record, generation: u64) -> Result<()> {
        if !is_needed_after_restart(record) {
            return Ok(());
        }
        self.0.write(Document::new(KIND, record.id, generation, stored::encode(record)?)).await
    }

    async fn remove(&self, record: &Record, generation: u64) -> Result<()> {
        if !is_needed_after_restart(record) {
            return Ok(());
        }
        self.0.remove(Document::new(KIND, record.id, generation, "")).await
    }
}
