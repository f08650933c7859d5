//! The checkpoints in this host's storage.
//!
//! A volume's key says whose checkpoint it is, and when and why that was taken. So the storage alone
//! is the source of truth, and opening a home reads no manifest.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use async_trait::async_trait;
use space_api::types::{Ancestor, AncestorFields, Checkpoint, Reason};
use space_core::{
    CheckpointId, Document, Error, ErrorKind, Name, Result, SandboxId, Shelf, StateStore, Storage,
    Volume, lock,
};

use super::{CheckpointIndex, CheckpointStore, Manifest};
use crate::{
    record::{Head, Record, Saved},
    stored,
};

/// The kind of document that says that a checkpoint was removed while it was still pinned.
const REMOVED: &str = "removed-checkpoint";

/// What the key of a checkpoint's volume says.
#[derive(Clone, Debug)]
pub struct CheckpointKey {
    /// Its id.
    pub id: CheckpointId,
    /// The sandbox that it was taken of.
    pub sandbox: SandboxId,
    /// When it was taken.
    pub created: SystemTime,
    /// Why it was taken.
    pub reason: Reason,
    /// Whether it has memory.
    pub memory: bool,
}

impl CheckpointKey {
    /// The key of a checkpoint.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        Self {
            id: checkpoint.id(),
            sandbox: checkpoint.sandbox(),
            created: checkpoint.created(),
            reason: checkpoint.reason(),
            memory: checkpoint.has_memory(),
        }
    }

    /// The volume that has this key.
    pub fn volume(&self) -> Result<Volume> {
        let nanos = self.created.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let content = if self.memory { "whole" } else { "disk" };
        let key = format!("{}-{}-{nanos}-{}-{content}", self.id, self.sandbox, self.reason);
        Volume::new(Shelf::Checkpoints, key)
    }

    /// Reads the key of a volume.
    pub fn parse(key: &str) -> Option<Self> {
        let ["cp", id, "sb", sandbox, nanos, reason, content] =
            key.split('-').collect::<Vec<_>>()[..]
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

    /// The checkpoint, as something that a sandbox comes from.
    pub fn ancestor(&self) -> Ancestor {
        AncestorFields { checkpoint: self.id, sandbox: self.sandbox, created: self.created }.build()
    }

    /// Makes this checkpoint the head of a sandbox.
    pub(crate) fn make_head_of(&self, record: &mut Record) {
        record.head = Some(Head { saved: Saved::Checkpoint(self.id), memory: self.memory });
        record.latest = Some(self.ancestor());
    }
}

/// A checkpoint that stays on disk while this lives, even if it is removed.
pub type Pin = Arc<CheckpointKey>;

/// The error for an id that no checkpoint has.
pub fn no_such_checkpoint(id: CheckpointId) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no checkpoint {id}"))
}

#[derive(Debug, Default)]
struct Index {
    /// The catalog's own `Arc` of each key. A checkpoint is pinned while any other clone exists.
    pins: HashMap<CheckpointId, Pin>,
    /// The checkpoints that are not removed, ordered by sandbox and time.
    listed: BTreeMap<(SandboxId, SystemTime, CheckpointId), CheckpointKey>,
    /// Removed checkpoints that await deletion, each with whether a tombstone is in the state store.
    removed: HashMap<CheckpointId, bool>,
    manifests: HashMap<CheckpointId, Arc<Manifest>>,
}

impl Index {
    fn add(&mut self, key: CheckpointKey) -> Pin {
        let pin = Arc::new(key.clone());
        self.pins.insert(key.id, pin.clone());
        self.listed.insert((key.sandbox, key.created, key.id), key);
        pin
    }

    fn unlist(&mut self, id: CheckpointId, is_stored: bool) {
        let Some(key) = self.pins.get(&id) else { return };
        self.listed.remove(&(key.sandbox, key.created, id));
        *self.removed.entry(id).or_default() |= is_stored;
    }

    fn is_pinned(&self, id: CheckpointId) -> bool {
        self.pins.get(&id).is_some_and(|key| Arc::strong_count(key) > 1)
    }

    /// Takes out those that are removed and not pinned, each with whether its removal is stored.
    fn take_garbage(&mut self) -> Vec<(Pin, bool)> {
        let free: Vec<_> = self.removed.keys().copied().filter(|id| !self.is_pinned(*id)).collect();
        let take = |id| {
            self.manifests.remove(&id);
            self.pins.remove(&id).zip(self.removed.remove(&id))
        };
        free.into_iter().filter_map(take).collect()
    }
}

/// The checkpoints that this host has, and which of them are pinned.
#[derive(Debug)]
pub struct Catalog {
    index: Mutex<Index>,
    /// Held during garbage collection, so that a caller returns only once the volumes are deleted.
    collecting: tokio::sync::Mutex<()>,
    storage: Arc<dyn Storage>,
    state: Arc<dyn StateStore>,
}

impl Catalog {
    /// Reads the names of the volumes, and which of them are removed.
    pub async fn open(storage: Arc<dyn Storage>, state: Arc<dyn StateStore>) -> Result<Self> {
        let removed: HashSet<CheckpointId> =
            state.list(REMOVED).await?.iter().map(|it| it.id.parse()).collect::<Result<_>>()?;
        let mut index = Index::default();
        for volume in storage.list(Shelf::Checkpoints).await? {
            match CheckpointKey::parse(volume.key()) {
                Some(key) => drop(index.add(key)),
                None => {
                    tracing::warn!(%volume, "this release cannot read this name, and leaves the volume alone")
                }
            }
        }
        for id in removed {
            index.unlist(id, true);
            if !index.pins.contains_key(&id) {
                state.remove(Document::new(REMOVED, id, 1, "")).await?;
            }
        }
        Ok(Self { index: index.into(), collecting: Default::default(), storage, state })
    }

    /// Adds a checkpoint, unless it is there. Its files may still be on another host.
    pub fn insert(&self, key: CheckpointKey, manifest: Arc<Manifest>) -> Pin {
        let mut index = lock(&self.index);
        index.manifests.insert(key.id, manifest);
        index.pins.get(&key.id).cloned().unwrap_or_else(|| index.add(key))
    }

    /// Pins a checkpoint that is on disk, even if it is removed.
    pub fn pin(&self, id: CheckpointId) -> Option<Pin> {
        lock(&self.index).pins.get(&id).cloned()
    }

    /// Pins a checkpoint that is not removed.
    pub(crate) fn find(&self, id: CheckpointId) -> Option<Pin> {
        let index = lock(&self.index);
        index.pins.get(&id).filter(|_| !index.removed.contains_key(&id)).cloned()
    }

    /// The checkpoints of one sandbox, the oldest first.
    fn of(&self, sandbox: SandboxId) -> Vec<CheckpointKey> {
        let index = lock(&self.index);
        let onward = index.listed.range((sandbox, UNIX_EPOCH, CheckpointId::from_bytes([0; 16]))..);
        onward.map(|(_, key)| key).take_while(|key| key.sandbox == sandbox).cloned().collect()
    }

    /// Every checkpoint that is not removed, the oldest first.
    pub(crate) fn listed(&self) -> Vec<CheckpointKey> {
        let mut all: Vec<_> = lock(&self.index).listed.values().cloned().collect();
        all.sort_by_key(|key| key.created);
        all
    }

    /// Pins every checkpoint, including those that are removed.
    pub fn pin_all(&self) -> Vec<Pin> {
        lock(&self.index).pins.values().cloned().collect()
    }

    /// Those of `ids` that nothing pins.
    pub fn unpinned(&self, mut ids: Vec<CheckpointId>) -> Vec<CheckpointId> {
        let index = lock(&self.index);
        ids.retain(|id| !index.is_pinned(*id));
        ids
    }

    /// Marks up to `most` unpinned checkpoints of `ids` as removed, and returns how many it marked.
    pub fn unlist_unpinned(
        &self,
        ids: impl IntoIterator<Item = CheckpointId>,
        most: usize,
    ) -> usize {
        let mut index = lock(&self.index);
        let spare: Vec<_> = ids.into_iter().filter(|id| !index.is_pinned(*id)).take(most).collect();
        spare.iter().for_each(|id| index.unlist(*id, false));
        spare.len()
    }

    /// Marks a removed sandbox's automatic checkpoints as removed. Not persisted: startup redoes it.
    pub(crate) fn unlist_automatic(&self, sandbox: SandboxId) {
        let automatic = self.of(sandbox).into_iter().filter(|key| key.reason != Reason::Asked);
        automatic.for_each(|key| lock(&self.index).unlist(key.id, false));
    }

    /// Reads a checkpoint's manifest, and caches it.
    pub async fn manifest(&self, pin: &Pin) -> Result<Arc<Manifest>> {
        if let Some(manifest) = lock(&self.index).manifests.get(&pin.id) {
            return Ok(manifest.clone());
        }
        let manifest = Manifest::read(&self.storage.path(&pin.volume()?)).await;
        let manifest = Arc::new(manifest.map_err(|error| error.during(pin.id))?);
        lock(&self.index).manifests.insert(pin.id, manifest.clone());
        Ok(manifest)
    }

    /// Frees the unlisted checkpoints that nothing pins any more.
    pub async fn collect_garbage(&self) -> Result<()> {
        let _collecting = self.collecting.lock().await;
        let garbage = lock(&self.index).take_garbage();
        let mut outcome = Ok(());
        for (key, is_stored) in garbage {
            let removed = match self.storage.remove(&key.volume()?).await {
                Ok(()) if is_stored => {
                    self.state.remove(Document::new(REMOVED, key.id, 1, "")).await
                }
                removed => removed,
            };
            outcome = outcome.and(removed);
        }
        outcome
    }

    /// Waits until a collection that is under way has ended.
    pub async fn wait_for_collection(&self) {
        drop(self.collecting.lock().await);
    }
}

#[async_trait]
impl CheckpointIndex for Catalog {
    async fn get(&self, namespace: &Name, id: CheckpointId) -> Result<(Pin, Arc<Manifest>)> {
        let pin = self.find(id).ok_or_else(|| no_such_checkpoint(id))?;
        let manifest = self.manifest(&pin).await?;
        if manifest.namespace == *namespace {
            Ok((pin, manifest))
        } else {
            Err(no_such_checkpoint(id))
        }
    }

    async fn list(&self, namespace: &Name, sandbox: Option<SandboxId>) -> Result<Vec<Checkpoint>> {
        let mut checkpoints = Vec::new();
        for key in sandbox.map_or_else(|| self.listed(), |id| self.of(id)) {
            match self.get(namespace, key.id).await {
                Ok((_, manifest)) => checkpoints.push(manifest.checkpoint.clone()),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => tracing::warn!(%error, "a checkpoint cannot be read"),
            }
        }
        Ok(checkpoints)
    }

    async fn history(&self, sandbox: SandboxId) -> Result<Vec<CheckpointKey>> {
        Ok(self.of(sandbox))
    }

    /// This stores nothing unless the checkpoint is pinned, so that it works on a disk that is full.
    async fn remove(&self, id: CheckpointId) -> Result<()> {
        let is_pinned = {
            let mut index = lock(&self.index);
            let is_pinned = index.is_pinned(id);
            index.unlist(id, is_pinned);
            is_pinned
        };
        if is_pinned {
            let _collecting = self.collecting.lock().await;
            let body = stored::encode(&serde_json::Map::new())?;
            match self.state.write(Document::new(REMOVED, id, 1, body)).await {
                Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
                _ => {}
            }
        }
        self.collect_garbage().await
    }
}

#[async_trait]
impl CheckpointStore for Catalog {
    async fn pin_head(&self, id: CheckpointId) -> Result<Option<Pin>> {
        Ok(self.pin(id))
    }
}
