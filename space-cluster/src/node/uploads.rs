//! Uploads heads and checkpoints, so that sandboxes can be recovered if this node is lost.

use std::{
    cmp::Reverse,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use space_api::types::Reason;
use space_core::{Result, lock};
use space_engine::{
    checkpoints::no_such_checkpoint,
    record::{Record, Saved},
    sandboxes::SandboxEntry,
    volumes::template_volume,
};
use space_store::Images;

use super::Node;
use crate::{checkpoints::key, names};

/// How many other checkpoints go up before the heads are looked at again.
const UPLOAD_BATCH: usize = 4;

impl Node {
    /// Uploads a sandbox's head, which then takes the place of its fallback.
    pub(super) async fn upload_head(&self, entry: &SandboxEntry) -> Result<()> {
        let (record, pin) = {
            let state = entry.state();
            (state.record.clone(), state.head_pin.clone())
        };
        let Some(head) = record.head.filter(|_| !self.records.is_head_uploaded(&record)) else {
            return Ok(());
        };
        match head.saved {
            Saved::Checkpoint(id) => {
                let base = record.migration.fallback.as_ref().map(|it| it.0.saved);
                self.checkpoints.upload(&pin.ok_or_else(|| no_such_checkpoint(id))?, base).await?
            }
            Saved::Template(key) => {
                for volume in [Images::volume(record.spec.image)?, template_volume(key)?] {
                    self.volumes
                        .upload(&entry.namespace, &names::volume(&volume), &volume, &[])
                        .await?;
                }
            }
        }

        lock(&self.records.uploaded_heads).insert(entry.id, head.saved);
        if entry.state().record.migration.fallback.is_none() {
            return Ok(());
        }
        let set_fallback = |current: &mut Record| {
            let has_moved_on = current.head.is_some_and(|it| it.saved != head.saved);
            current.migration.fallback = has_moved_on.then(|| (head, record.spec).into());
        };
        let stored = self.engine.sandboxes.commit(entry, set_fallback).await;
        stored.inspect_err(|_| _ = lock(&self.records.uploaded_heads).remove(&entry.id))
    }

    /// Uploads every head, and a few other checkpoints. One that fails does not hold up the rest.
    pub(super) async fn upload_some(self: &Arc<Self>) -> Result<()> {
        let mut outcome = Ok(());
        for entry in self.engine.sandboxes.all() {
            let is_due = {
                let state = entry.state();
                state.record.durable
                    && state.is_visible()
                    && !self.records.is_head_uploaded(&state.record)
            };
            if is_due
                && let Err(error) = self.upload_head(&entry).await
                && entry.check_present().is_ok()
            {
                outcome = Err(error);
            }
        }
        if self.upload_others(UPLOAD_BATCH).await? {
            self.checkpoints.upload_due.notify_one();
        }
        if self.state.is_draining.load(Relaxed) {
            outcome.and(self.release_all().await)
        } else {
            outcome
        }
    }

    /// Uploads up to `most` checkpoints: first those that were asked for, then the newest. Says
    /// whether more are left.
    pub(super) async fn upload_others(&self, most: usize) -> Result<bool> {
        let mut local =
            Vec::from_iter(self.shared.db.local_checkpoints().await?.iter().filter_map(key));
        local.sort_by_key(|it| Reverse((it.reason == Reason::Asked, it.created)));
        let has_more = local.len() > most;
        let mut outcome = Ok(());
        for key in local.into_iter().take(most) {
            let owner = self.engine.sandboxes.get(key.sandbox);
            let base = owner.and_then(|entry| Some(entry.state().record.head?.saved));
            match self.checkpoints.catalog.pin(key.id) {
                Some(pin) if self.volumes.is_here(&pin.volume()?) => {
                    outcome = outcome.and(self.checkpoints.upload(&pin, base).await);
                }
                // The checkpoint was evicted to stay within the disk budget.
                _ => self.shared.db.remove_checkpoints(&[key.id]).await?,
            }
        }
        outcome.map(|()| has_more)
    }
}
