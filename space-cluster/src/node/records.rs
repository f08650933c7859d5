//! Writes the records of a node's sandboxes to the database, with the values of their secrets.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use space_core::{Error, ErrorKind, IsolationInfo, Result, SandboxId, Secret, Size, lock};
use space_engine::{
    access::{Quotas, check_limit},
    checkpoints::Pin,
    creation::ForkOverflow,
    record::{Record, Saved},
    sandboxes::{RecordStore, SandboxEntry},
};
use space_net::Gate;
use space_store::fleet::{SandboxRow, Writing};

use super::NodeCheckpoints;
use crate::{rows::row, shared::Shared};

#[derive(Debug)]
pub(super) struct NodeRecords {
    shared: Arc<Shared>,
    quotas: Arc<Quotas>,
    checkpoints: Arc<NodeCheckpoints>,
    /// The last head of each sandbox that is known to be in the bucket.
    pub(super) uploaded_heads: Mutex<HashMap<SandboxId, Saved>>,
    /// The sandboxes whose last write has failed, and may yet have changed their row.
    pub(super) unconfirmed_writes: Mutex<HashSet<SandboxId>>,
    /// Removed sandboxes whose rows could not be deleted yet.
    stale: Mutex<HashSet<SandboxId>>,
}

impl NodeRecords {
    pub(super) fn new(
        shared: Arc<Shared>,
        quotas: Arc<Quotas>,
        checkpoints: Arc<NodeCheckpoints>,
    ) -> Self {
        Self {
            shared,
            quotas,
            checkpoints,
            uploaded_heads: Mutex::default(),
            unconfirmed_writes: Mutex::default(),
            stale: Mutex::default(),
        }
    }

    pub(super) fn is_head_uploaded(&self, record: &Record) -> bool {
        lock(&self.uploaded_heads).get(&record.id).copied() == record.head.map(|head| head.saved)
    }

    /// Drops what it knows of a sandbox that has left this node.
    pub(super) fn forget(&self, id: SandboxId) {
        lock(&self.uploaded_heads).remove(&id);
        lock(&self.unconfirmed_writes).remove(&id);
    }

    /// If this fails, it is tried again by [`remove_stale_rows`](Self::remove_stale_rows).
    async fn remove_row(&self, id: SandboxId) {
        match self.shared.db.remove_sandbox(id).await {
            Ok(()) => lock(&self.stale).remove(&id),
            Err(_) => lock(&self.stale).insert(id),
        };
    }

    pub(super) async fn remove_stale_rows(&self) {
        let stale = lock(&self.stale).clone();
        for id in stale {
            self.remove_row(id).await;
        }
    }

    /// The database checks the quota, as only it knows the sandboxes of every node.
    async fn put_row(&self, row: &SandboxRow, writing: Writing) -> Result<()> {
        let namespace = &row.namespace;
        let quota = self.quotas.of(namespace);
        let [count, cpus] = [quota.sandboxes, quota.cpus].map(|most| most.map(u64::from));
        let [disk, memory] = [quota.disk, quota.memory].map(|most| most.map(Size::as_bytes));
        let Some(over) =
            self.shared.db.put_sandbox(row, writing, [count, disk, cpus, memory]).await?
        else {
            return Ok(());
        };
        check_limit(namespace, "sandboxes", over[0], count)?;
        check_limit(namespace, "disk", Size::bytes(over[1]), quota.disk)?;
        check_limit(namespace, "CPUs", over[2], cpus)?;
        check_limit(namespace, "memory", Size::bytes(over[3]), quota.memory)?;
        Err(Error::new(ErrorKind::QuotaExceeded, format!("{namespace} would go over its quota")))
    }
}

#[async_trait]
impl RecordStore for NodeRecords {
    async fn write(
        &self,
        entry: &SandboxEntry,
        record: &mut Record,
        generation: u64,
    ) -> Result<()> {
        let Record { head: before, spec, .. } = entry.record();
        if let Some(before) = before.filter(|it| Some(it.saved) != record.head.map(|it| it.saved)) {
            record.migration.fallback.get_or_insert((before, spec).into());
        }
        record.seal_secrets(&self.shared.key, entry.gate.bound());
        let written = self.put_row(&row(record, generation)?, Writing::Change).await;
        if written.is_ok() {
            lock(&self.unconfirmed_writes).remove(&entry.id);
        } else {
            lock(&self.unconfirmed_writes).insert(entry.id);
            // Use up this generation, so that the next write supersedes this one even if it commits late.
            let mut state = entry.state();
            if state.generation > 0 {
                state.generation = generation;
            }
        }
        if !self.is_head_uploaded(record) {
            self.checkpoints.upload_due.notify_one();
        }
        written
    }

    async fn remove(&self, record: &Record, _generation: u64) -> Result<()> {
        self.remove_row(record.id).await;
        self.forget(record.id);
        Ok(())
    }

    async fn reserve(&self, record: &Record) -> Result<()> {
        self.put_row(&row(record, 0)?, Writing::Own).await
    }

    fn restore_secrets(&self, record: &Record, gate: &Gate) -> Result<()> {
        record.restore_secrets(&self.shared.key, gate)
    }

    fn is_shared(&self) -> bool {
        true
    }
}

#[async_trait]
impl ForkOverflow for NodeRecords {
    async fn share(&self, checkpoint: &Pin) -> Result<()> {
        self.checkpoints.upload(checkpoint, None).await
    }

    async fn send(
        &self,
        mut record: Record,
        secrets: Vec<(String, Secret)>,
        restorer: Option<IsolationInfo>,
    ) -> Result<()> {
        record.seal_secrets(&self.shared.key, secrets);
        let mut row = row(&record, 1)?;
        row.needs = restorer.map(Some).or(row.needs);
        self.put_row(&row, Writing::Unplaced).await
    }
}
