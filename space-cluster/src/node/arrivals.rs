//! Takes over the sandboxes that a control plane has given to this node.

use std::sync::Arc;

use futures::future::OptionFuture;
use space_api::types::{RecoverFrom, Recovery, RecoveryFields};
use space_core::{CheckpointId, Document, ErrorKind, Result, lock, now, uninterrupted};
use space_engine::{
    checkpoints::{CheckpointStore, Manifest},
    record::{Desired, Head, Record, Saved, Spec},
    stored,
    volumes::template_volume,
};

use super::Node;
use crate::{checkpoints::manifest, names};

impl Node {
    /// Applies what other members have stored, and takes over the sandboxes that it has been given.
    pub(super) async fn refresh(self: &Arc<Self>) -> Result<()> {
        self.documents.refresh().await?;
        if self.feed.has_arrivals() {
            let node = self.clone();
            uninterrupted(async move { node.take_over_all().await }).await?;
        }
        Ok(())
    }

    async fn take_over_all(&self) -> Result<()> {
        let db = &self.shared.db;
        let _moving = self.moving.lock().await;
        for document in db.records(false).await? {
            match self.take_over(&document).await {
                Ok(()) => db.arrived(&[document.id]).await?,
                Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, sandbox = document.id, "a sandbox is given back");
                    db.release(document.id.parse()?, document.generation, None).await?;
                }
            }
        }
        Ok(())
    }

    async fn take_over(&self, document: &Document) -> Result<()> {
        let sandboxes = &self.engine.sandboxes;
        let lifecycle = &self.engine.lifecycle;
        let Some(mut record) = stored::content::<Record>(document)? else { return Ok(()) };
        if sandboxes.get(record.id).is_some_and(|entry| !entry.state().moved) {
            return Ok(());
        }
        self.records.forget(record.id);
        let recovery =
            self.recover(&mut record).await?.filter(|_| record.desired != Desired::Removed);
        let handles = std::mem::take(&mut record.migration.holds);
        for (session, _) in &handles {
            // If the session has ended meanwhile, the next heartbeat detects that and ends it here.
            self.shared.db.join_session(*session).await?;
            sandboxes.open_session(*session);
        }
        let entry = lifecycle.take_over(record, document.generation).await?;
        entry.state().handles.extend(handles.clone());
        lock(&self.sessions).extend(handles.into_iter().map(|(session, _)| session));
        if let Some(recovery) = recovery {
            lifecycle.report_recovery(&entry, recovery);
            // If this fails, it is written again in the background.
            let _ = sandboxes.commit(&entry, |_| ()).await;
        }
        lifecycle.settle_later(entry);
        Ok(())
    }

    /// Whether a saved VM is on this node or in the bucket.
    async fn is_available(&self, record: &Record, saved: Saved) -> Result<bool> {
        let volume = match saved {
            Saved::Template(key) => Some(template_volume(key)?),
            Saved::Checkpoint(id) => {
                self.checkpoints.catalog.pin(id).map(|pin| pin.volume()).transpose()?
            }
        };
        Ok(volume.is_some_and(|volume| self.volumes.is_here(&volume))
            || self
                .shared
                .cluster_bucket
                .find(&record.namespace, &names::saved(saved)?)
                .await?
                .is_some())
    }

    /// A record's fallback, if that is available and its head is not.
    async fn needed_fallback(&self, record: &Record) -> Result<Option<(Head, Spec)>> {
        let Some((head, fallback)) = record.head.zip(record.migration.fallback.clone()) else {
            return Ok(None);
        };
        let is_needed = !self.is_available(record, head.saved).await?
            && self.is_available(record, fallback.0.saved).await?;
        Ok(is_needed.then_some(*fallback))
    }

    /// The last checkpoint in a sandbox's history that is uploaded, unless that is its head.
    async fn latest_uploaded(&self, record: &Record) -> Result<Option<(Head, Spec)>> {
        let rows = self.shared.db.checkpoints_of(record.id).await?;
        let mut next = record.latest.map(|it| it.checkpoint);
        while let Some(row) = next.and_then(|id| rows.iter().find(|row| row.id == id.to_string())) {
            let Manifest { checkpoint, spec, .. } = manifest(row)?;
            if row.is_uploaded {
                let head = Head {
                    saved: Saved::Checkpoint(checkpoint.id()),
                    memory: checkpoint.has_memory(),
                };
                return Ok(
                    (Some(checkpoint.id()) != record.head_checkpoint()).then_some((head, spec))
                );
            }
            next = checkpoint.parent().map(|it| it.checkpoint);
        }
        Ok(None)
    }

    /// Rolls a record back to the latest available state, if a newer one was lost with its node.
    async fn recover(&self, record: &mut Record) -> Result<Option<Recovery>> {
        let had_vm = record.vm.take().is_some();
        let mut replacement = self.needed_fallback(record).await?;
        if !had_vm && replacement.is_none() {
            return Ok(None);
        }
        let available = replacement.as_ref().map(|(head, _)| *head).or(record.head);
        let with_memory = match available {
            Some(Head { saved: Saved::Checkpoint(id), memory: true }) => Some(id),
            _ => record.last_with_memory().filter(|_| replacement.is_none()),
        };
        // The newest state that is uploaded wins, unless the sandbox is to keep its processes.
        let wants_memory = record.options.recover_from == RecoverFrom::Memory
            && available.is_some_and(|it| it.memory);
        if !wants_memory {
            replacement = self.latest_uploaded(record).await?.or(replacement);
        }
        if let Some((head, spec)) = replacement {
            record.spec.go_back_to(spec);
            record.head = Some(head);
            record.migration.fallback = None;
        }
        self.note_recovery(record, with_memory).await.map(Some)
    }

    async fn note_recovery(
        &self,
        record: &mut Record,
        with_memory: Option<CheckpointId>,
    ) -> Result<Recovery> {
        let head =
            OptionFuture::from(record.head_checkpoint().map(|id| self.checkpoints.pin_head(id)));
        let head = head.await.transpose()?.flatten();
        let time = now();
        let saved = head.as_ref().map_or(record.created, |head| head.created);
        let processes_lost = !record.head_has_memory();
        let recovery = RecoveryFields {
            time,
            cause: "its node was lost".into(),
            checkpoint: head.as_ref().map(|head| head.id),
            lost: time.duration_since(saved).unwrap_or_default(),
            disk: None,
            files_lost: true,
            processes_lost,
            memory: with_memory.filter(|_| processes_lost),
        }
        .build();
        record.latest = head.map(|head| head.ancestor());
        record.work_is_saved = false;
        record.note_recovery(recovery.clone());
        Ok(recovery)
    }
}
