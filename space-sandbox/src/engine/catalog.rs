//! Which checkpoints there are.
//!
//! A volume's key says whose it is, and when and why it was taken. So the storage alone is the
//! truth, and opening a home reads no manifest.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use space_core::{
    CheckpointId, Document, Error, ErrorKind, Name, Result, SandboxId, Shelf, Volume, lock,
};

use super::{Engine, manifest::Manifest};
use crate::{Ancestor, Checkpoint, Reason, stored};

/// The kind of document that says that a checkpoint was removed while it was still needed.
pub(super) const REMOVED: &str = "removed-checkpoint";

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) id: CheckpointId,
    pub(super) sandbox: SandboxId,
    pub(super) created: SystemTime,
    pub(super) reason: Reason,
    pub(super) memory: bool,
}

impl Entry {
    pub(super) fn of(checkpoint: &Checkpoint) -> Self {
        let Checkpoint { id, sandbox, created, reason, has_memory: memory, .. } = *checkpoint;
        Self { id, sandbox, created, reason, memory }
    }

    pub(super) fn volume(&self) -> Result<Volume> {
        let nanos = self.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let content = if self.memory { "whole" } else { "disk" };
        Volume::new(
            Shelf::Checkpoints,
            format!("{}-{}-{nanos}-{}-{content}", self.id, self.sandbox, self.reason),
        )
    }

    pub(super) fn parse(volume: &Volume) -> Option<Self> {
        let ["cp", id, "sb", sandbox, nanos, reason, content] =
            volume.key().split('-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            id: format!("cp-{id}").parse().ok()?,
            sandbox: format!("sb-{sandbox}").parse().ok()?,
            created: UNIX_EPOCH + Duration::from_nanos(nanos.parse().ok()?),
            reason: serde_json::from_value(reason.into()).ok()?,
            memory: content == "whole",
        })
    }

    pub(super) fn ancestor(&self) -> Ancestor {
        Ancestor { checkpoint: self.id, sandbox: self.sandbox, created: self.created }
    }
}

/// A checkpoint that stays on disk while this lives, even if it is removed.
pub(super) type Pin = Arc<Entry>;

#[derive(Debug, Default)]
pub(super) struct Catalog {
    index: Mutex<Index>,
    /// Held while volumes are removed, so that whoever returns from that knows them to be gone.
    pub(super) collecting: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct Index {
    /// The only lasting reference to each entry. Any other is a pin.
    pins: HashMap<CheckpointId, Pin>,
    /// Those that are not removed.
    listed: BTreeMap<(SandboxId, SystemTime, CheckpointId), Entry>,
    /// Those that are, and whether the state store says so.
    removed: HashMap<CheckpointId, bool>,
    manifests: HashMap<CheckpointId, Arc<Manifest>>,
}

impl Index {
    fn add(&mut self, entry: Entry) -> Pin {
        let pin = Arc::new(entry.clone());
        self.pins.insert(entry.id, pin.clone());
        self.listed.insert((entry.sandbox, entry.created, entry.id), entry);
        pin
    }

    fn unlist(&mut self, id: CheckpointId, noted: bool) {
        let Some(entry) = self.pins.get(&id) else { return };
        self.listed.remove(&(entry.sandbox, entry.created, id));
        *self.removed.entry(id).or_default() |= noted;
    }

    fn is_pinned(&self, id: CheckpointId) -> bool {
        self.pins.get(&id).is_some_and(|entry| Arc::strong_count(entry) > 1)
    }
}

impl Catalog {
    pub(super) fn new(volumes: &[Volume], removed: &HashSet<CheckpointId>) -> Self {
        let catalog = Self::default();
        for volume in volumes {
            match Entry::parse(volume) {
                Some(entry) => drop(lock(&catalog.index).add(entry)),
                None => {
                    tracing::warn!(%volume, "this is no checkpoint that this release knows, and is left alone")
                }
            }
        }
        removed.iter().for_each(|id| lock(&catalog.index).unlist(*id, true));
        catalog
    }

    /// Adds one whose manifest is known, unless it is there. In a cluster its files may be elsewhere.
    pub(super) fn enter(&self, entry: Entry, manifest: Arc<Manifest>) -> Pin {
        let mut index = lock(&self.index);
        index.manifests.insert(entry.id, manifest);
        index.pins.get(&entry.id).cloned().unwrap_or_else(|| index.add(entry))
    }

    /// Pins a checkpoint that is on disk, even if it is removed.
    pub(super) fn hold(&self, id: CheckpointId) -> Option<Pin> {
        lock(&self.index).pins.get(&id).cloned()
    }

    pub(super) fn find(&self, id: CheckpointId) -> Result<Pin> {
        let index = lock(&self.index);
        index
            .pins
            .get(&id)
            .filter(|_| !index.removed.contains_key(&id))
            .cloned()
            .ok_or_else(|| missing(id))
    }

    /// The checkpoints of one sandbox, the oldest first.
    pub(super) fn of(&self, sandbox: SandboxId) -> Vec<Entry> {
        let index = lock(&self.index);
        let onward = index.listed.range((sandbox, UNIX_EPOCH, CheckpointId::from_bytes([0; 16]))..);
        onward
            .map(|(_, entry)| entry)
            .take_while(|entry| entry.sandbox == sandbox)
            .cloned()
            .collect()
    }

    /// Every checkpoint that is not removed, the oldest first.
    pub(super) fn listed(&self) -> Vec<Entry> {
        let mut all: Vec<_> = lock(&self.index).listed.values().cloned().collect();
        all.sort_by_key(|entry| entry.created);
        all
    }

    pub(super) fn on_disk(&self) -> Vec<Pin> {
        lock(&self.index).pins.values().cloned().collect()
    }

    #[cfg(feature = "cluster")]
    pub(super) fn unpinned(&self, mut ids: Vec<CheckpointId>) -> Vec<CheckpointId> {
        let index = lock(&self.index);
        ids.retain(|id| !index.is_pinned(*id));
        ids
    }

    /// Removes the first `most` of these that nothing pins, and says how many that were.
    pub(super) fn drop_spare(
        &self,
        ids: impl IntoIterator<Item = CheckpointId>,
        most: usize,
    ) -> usize {
        let mut index = lock(&self.index);
        let spare: Vec<_> = ids.into_iter().filter(|id| !index.is_pinned(*id)).take(most).collect();
        spare.iter().for_each(|id| index.unlist(*id, false));
        spare.len()
    }

    /// Removes what was taken by itself of a sandbox that is gone. Each start does so again.
    pub(super) fn drop_automatic(&self, sandbox: SandboxId) {
        let automatic = self.of(sandbox).into_iter().filter(|entry| entry.reason != Reason::Asked);
        automatic.for_each(|entry| lock(&self.index).unlist(entry.id, false));
    }
}

pub(super) fn missing(id: CheckpointId) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no checkpoint {id}"))
}

impl Engine {
    /// A manifest as it was when it was first read.
    pub(super) async fn manifest(&self, pin: &Pin) -> Result<Arc<Manifest>> {
        if let Some(manifest) = lock(&self.catalog.index).manifests.get(&pin.id) {
            return Ok(manifest.clone());
        }
        let manifest = Manifest::read(&self.storage.path(&pin.volume()?)).await;
        let manifest = Arc::new(manifest.map_err(|error| error.during(pin.id))?);
        lock(&self.catalog.index).manifests.insert(pin.id, manifest.clone());
        Ok(manifest)
    }

    /// A checkpoint of another namespace looks like one that does not exist.
    pub(super) async fn checkpoint_in(
        &self,
        namespace: &Name,
        id: CheckpointId,
    ) -> Result<(Pin, Arc<Manifest>)> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return self.stored_checkpoint(fleet, namespace, id).await;
        }
        let pin = self.catalog.find(id)?;
        let manifest = self.manifest(&pin).await?;
        if manifest.namespace == *namespace { Ok((pin, manifest)) } else { Err(missing(id)) }
    }

    /// The directory of its files.
    pub(super) async fn files_of(&self, pin: &Pin) -> Result<PathBuf> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            self.download_checkpoint(fleet, pin).await?;
        }
        Ok(self.storage.path(&pin.volume()?))
    }

    /// The checkpoints of one sandbox, the oldest first.
    pub(super) async fn history(&self, sandbox: SandboxId) -> Result<Vec<Entry>> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return fleet.history(sandbox).await;
        }
        Ok(self.catalog.of(sandbox))
    }

    /// Those of a namespace, or of one sandbox in it, that can be read, the oldest first.
    pub(super) async fn checkpoints_in(
        &self,
        namespace: &Name,
        sandbox: Option<SandboxId>,
    ) -> Result<Vec<Checkpoint>> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return fleet.checkpoints(namespace, sandbox).await;
        }
        let mut checkpoints = Vec::new();
        for entry in sandbox.map_or_else(|| self.catalog.listed(), |id| self.catalog.of(id)) {
            match self.checkpoint_in(namespace, entry.id).await {
                Ok((_, manifest)) => checkpoints.push(manifest.checkpoint.clone()),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => tracing::warn!(%error, "a checkpoint cannot be read"),
            }
        }
        Ok(checkpoints)
    }

    /// Removes a checkpoint for good. Its files stay for as long as they are pinned.
    pub(super) async fn remove_checkpoint(&self, id: CheckpointId) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return fleet.db.remove_checkpoints(&[id]).await;
        }
        let is_pinned = {
            let mut index = lock(&self.catalog.index);
            let is_pinned = index.is_pinned(id);
            index.unlist(id, is_pinned);
            is_pinned
        };
        // This stores nothing if it can, so that it works on a disk that is full.
        if is_pinned {
            let _turn = self.catalog.collecting.lock().await;
            let body = stored::encode(&serde_json::Map::new())?;
            match self.state.write(Document::new(REMOVED, id, 1, body)).await {
                Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
                _ => {}
            }
        }
        self.collect().await
    }

    /// Frees the removed checkpoints that nothing pins any more.
    pub(super) async fn collect(&self) -> Result<()> {
        let _turn = self.catalog.collecting.lock().await;
        let free: Vec<_> = {
            let mut index = lock(&self.catalog.index);
            let free: Vec<_> =
                index.removed.keys().copied().filter(|id| !index.is_pinned(*id)).collect();
            let mut take = |id| {
                index.manifests.remove(&id);
                index.pins.remove(&id).zip(index.removed.remove(&id))
            };
            free.into_iter().filter_map(&mut take).collect()
        };
        let mut outcome = Ok(());
        for (entry, noted) in free {
            let removed = match self.storage.remove(&entry.volume()?).await {
                Ok(()) if noted => self.state.remove(Document::new(REMOVED, entry.id, 1, "")).await,
                removed => removed,
            };
            outcome = outcome.and(removed);
        }
        outcome
    }
}
