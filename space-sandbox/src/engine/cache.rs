//! Evicts the images, build steps and booted templates that nothing refers to.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use space_core::{Digest, Result, Shelf, Size, Volume, blocking, lock};
use space_store::{CacheUser, Images};

use super::{Caller, Engine, PROGRAMS, record::Saved};
use crate::template;

/// Which volumes the operations that are under way are using. No record names those yet.
#[derive(Debug, Default)]
pub(super) struct Cache {
    usage: Mutex<Usage>,
    /// Held while one volume is removed.
    removing: tokio::sync::Mutex<()>,
    /// Held throughout a trim. It has the number of volumes that the last one left.
    trimming: tokio::sync::Mutex<usize>,
}

#[derive(Debug, Default)]
struct Usage {
    users: HashMap<Volume, usize>,
    /// During a trim, all that have had a user since it began. A record may have come to name one.
    spared: Option<HashSet<Volume>>,
}

/// The volumes that one operation uses. They are not evicted while this lives.
#[derive(Debug)]
pub(crate) struct CacheLease {
    cache: Arc<Cache>,
    volumes: Mutex<Vec<Volume>>,
}

#[async_trait::async_trait]
impl CacheUser for CacheLease {
    async fn keep(&self, volume: Volume) {
        let _removed = self.cache.removing.lock().await;
        let mut usage = lock(&self.cache.usage);
        *usage.users.entry(volume.clone()).or_default() += 1;
        usage.spared.iter_mut().for_each(|spared| _ = spared.insert(volume.clone()));
        lock(&self.volumes).push(volume);
    }
}

impl Drop for CacheLease {
    fn drop(&mut self) {
        let users = &mut lock(&self.cache.usage).users;
        for volume in lock(&self.volumes).drain(..) {
            match users.get_mut(&volume) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = users.remove(&volume),
            }
        }
    }
}

impl Caller {
    /// The same caller, for one operation that makes or opens cached volumes.
    pub(crate) fn with_cache_lease(&self) -> Self {
        let lease = CacheLease { cache: self.cache.clone(), volumes: Mutex::default() };
        Self { cache_lease: Some(lease.into()), ..self.clone() }
    }

    /// Keeps a volume from being evicted while the operation lasts. Look whether it is there afterwards.
    pub(crate) async fn use_cached(&self, volume: &Volume) {
        debug_assert!(self.cache_lease.is_some(), "{volume} is used without a lease");
        if let Some(lease) = &self.cache_lease {
            lease.keep(volume.clone()).await;
        }
    }

    /// The images, for an import by this operation.
    pub(crate) fn leased_images(&self) -> Images {
        let used_by = |lease: Arc<CacheLease>| self.images.used_by(lease, self.progress.clone());
        self.cache_lease.clone().map_or_else(|| self.images.clone(), used_by)
    }
}

/// Published volumes are read-only, so the time of last use is that of an empty file elsewhere.
fn stamp(engine: &Arc<Engine>, volume: &Volume) -> PathBuf {
    engine.home.join("cache/used").join(volume.key())
}

/// As [`Caller::use_cached`], and makes it the last to be evicted.
pub(crate) async fn mark_used(caller: &Caller, volume: &Volume) {
    caller.use_cached(volume).await;
    let path = stamp(caller, volume);
    let _ = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::File::create(path));
}

async fn volumes(engine: &Arc<Engine>) -> Result<Vec<Volume>> {
    let storage = &engine.storage;
    Ok([storage.list(Shelf::Images).await?, storage.list(Shelf::Templates).await?].concat())
}

pub(crate) async fn trim_if_grown(engine: &Arc<Engine>) {
    let trim = async {
        let count = *engine.cache.trimming.lock().await;
        match volumes(engine).await?.len() == count {
            true => Ok(0),
            false => trim(engine, engine.cache_limit).await,
        }
    };
    if let Err(error) = trim.await {
        tracing::warn!(%error, "the cache was not trimmed");
    }
}

/// Evicts what nothing needs or uses, until `limit` of that is left. Returns how many volumes went.
pub(crate) async fn trim(engine: &Arc<Engine>, limit: Size) -> Result<usize> {
    let mut left = engine.cache.trimming.lock().await;
    {
        let mut usage = lock(&engine.cache.usage);
        usage.spared = Some(usage.users.keys().cloned().collect());
    }
    let evicted = evict(engine, limit, &mut left).await;
    lock(&engine.cache.usage).spared = None;
    evicted
}

async fn evict(engine: &Arc<Engine>, limit: Size, left: &mut usize) -> Result<usize> {
    let (all, owner) = (volumes(engine).await?, engine.clone());
    let count = all.len();
    let mut sized =
        blocking(move || all.into_iter().map(|volume| measure(&owner, volume)).collect::<Vec<_>>())
            .await;
    let total = |sized: &[(_, u64, _)]| sized.iter().map(|(_, size, _)| size).sum::<u64>();
    if total(&sized) > limit.as_bytes() {
        let (needed, programs) = needed(engine).await?;
        drop_programs(engine, &programs);
        sized.retain(|(_, _, volume)| !needed.contains(volume));
        sized.sort();
    }
    let (mut held, mut removed) = (total(&sized), 0);
    for (_, size, volume) in sized {
        if held <= limit.as_bytes() {
            break;
        }
        let _removing = engine.cache.removing.lock().await;
        if lock(&engine.cache.usage).spared.iter().all(|spared| !spared.contains(&volume)) {
            engine.storage.remove(&volume).await?;
            let _ = fs::remove_file(stamp(engine, &volume));
            (held, removed) = (held - size, removed + 1);
        }
    }
    if removed > 0 {
        let images = engine.images.clone();
        blocking(move || images.forget_evicted()).await;
    }
    // What was spared is looked at again after the next operation.
    *left = if held <= limit.as_bytes() { count - removed } else { usize::MAX };
    Ok(removed)
}

/// When it was last used, and its size as if it shared nothing.
fn measure(engine: &Arc<Engine>, volume: Volume) -> (Option<SystemTime>, u64, Volume) {
    let path = engine.storage.path(&volume);
    let used = stamp(engine, &volume)
        .metadata()
        .or_else(|_| path.metadata())
        .and_then(|file| file.modified());
    let files =
        fs::read_dir(path).into_iter().flatten().filter_map(|entry| entry.ok()?.metadata().ok());
    (used.ok(), files.map(|file| file.blocks() * 512).sum(), volume)
}

/// Removes the VMM programs that are not `needed`.
fn drop_programs(engine: &Engine, needed: &HashSet<Digest>) {
    for kept in fs::read_dir(engine.home.join(PROGRAMS)).into_iter().flatten().flatten() {
        if needed.iter().all(|digest| kept.file_name() != *digest.hex()) {
            let _ = fs::remove_dir_all(kept.path());
        }
    }
}

/// The volumes and the VMM programs that something refers to. This fails if a record cannot be
/// read, as that may refer to anything.
async fn needed(engine: &Arc<Engine>) -> Result<(HashSet<Volume>, HashSet<Digest>)> {
    let (mut volumes, mut programs) =
        (HashSet::new(), HashSet::from_iter(engine.isolation.info().program));
    // Sandboxes come first: one that is gone by now has published its checkpoints.
    for record in engine.cells().iter().map(|cell| cell.record()) {
        volumes.insert(Images::volume(record.spec.image)?);
        programs.extend(record.vm.and_then(|vm| vm.backend.program));
        if let Some(Saved::Template(key)) =
            record.head.filter(|_| record.durable).map(|head| head.saved)
        {
            volumes.insert(template::volume(key)?);
        }
    }
    volumes.extend(engine.pools.volumes()?);
    for template in template::Record::all(engine)? {
        volumes.extend(template.volumes(engine)?);
    }
    for pin in engine.catalog.on_disk() {
        let manifest = engine.manifest(&pin).await?;
        volumes.insert(Images::volume(manifest.spec.image)?);
        programs.extend(manifest.checkpoint.isolation.program);
    }
    Ok((volumes, programs))
}
