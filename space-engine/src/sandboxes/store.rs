//! Where the records of sandboxes are stored.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use space_core::{Document, Result, StateStore};
use space_net::Gate;

use super::SandboxEntry;
use crate::{
    move_keys::MoveKeys,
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
    fn restore_secrets(&self, record: &Record, gate: &Gate) -> Result<()>;

    /// Whether other hosts have sandboxes in it too. It then stores the values of all secrets, and its
    /// ephemeral sandboxes belong to sessions that outlive this process.
    fn is_shared(&self) -> bool {
        false
    }
}

/// Records as documents of the home's state store.
#[derive(Debug)]
pub(crate) struct LocalRecords {
    pub(crate) state: Arc<dyn StateStore>,
    pub(crate) keys: MoveKeys,
}

/// An ephemeral sandbox dies with its runtime, but its disk may have work that was not saved.
fn is_needed_after_restart(record: &Record) -> bool {
    record.durable || record.checkout.is_some()
}

#[async_trait]
impl RecordStore for LocalRecords {
    async fn write(
        &self,
        entry: &SandboxEntry,
        record: &mut Record,
        generation: u64,
    ) -> Result<()> {
        if !is_needed_after_restart(record) {
            return Ok(());
        }
        let mut values = entry.gate.bound();
        values.retain(|(name, _)| record.rights.stored.contains(name));
        match values.is_empty() {
            true => record.migration.secrets = None,
            false => record.seal_secrets(&self.keys.first()?, values),
        }
        self.state.write(Document::new(KIND, record.id, generation, stored::encode(record)?)).await
    }

    async fn remove(&self, record: &Record, generation: u64) -> Result<()> {
        if !is_needed_after_restart(record) {
            return Ok(());
        }
        self.state.remove(Document::new(KIND, record.id, generation, "")).await
    }

    /// Without the key, the sandbox still opens, and its requests that need those secrets are refused.
    fn restore_secrets(&self, record: &Record, gate: &Gate) -> Result<()> {
        let opens = |key: &_| record.restore_secrets(key, gate).is_ok();
        if record.migration.secrets.is_some()
            && !self.keys.all().is_ok_and(|it| it.iter().any(opens))
        {
            tracing::warn!(%record.id, "no line of `move.key` decrypts its stored secrets");
        }
        Ok(())
    }
}
