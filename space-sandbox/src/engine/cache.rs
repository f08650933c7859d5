//! Evicts the images, build steps and booted templates that nothing refers to.

use std::{
    collections::HashSet, fs, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc, time::SystemTime,
};

use space_core::{Digest, Result, Shelf, Size, Volume, blocking, lock};
use space_store::Images;

use super::{Engine, PROGRAMS, record::Saved};
use crate::template;

/// Published volumes are read-only, so the time of last use is that of an empty file elsewhere.
fn stamp(engine: &Arc<Engine>, volume: &Volume) -> PathBuf {
    engine.home.join("cache/used").join(volume.key())
}

pub(crate) fn mark_used(engine: &Arc<Engine>, volume: &Volume) {
    let path = stamp(engine, volume);
    let _ = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::File::create(path));
}

async fn volumes(engine: &Arc<Engine>) -> Result<Vec<Volume>> {
    let storage = &engine.storage;
    Ok([storage.list(Shelf::Images).await?, storage.list(Shelf::Templates).await?].concat())
}

/// If the cache is in use, this is left to whoever finishes last.
pub(crate) async fn trim_if_grown(engine: &Arc<Engine>) {
    let trim = async {
        let grown = volumes(engine).await?.len() != *lock(&engine.cache_count);
        match engine.cache.try_write().ok().filter(|_| grown) {
            Some(_cache) => trim(engine, engine.cache_limit).await.map(drop),
            None => Ok(()),
        }
    };
    if let Err(error) = trim.await {
        tracing::warn!(%error, "the cache was not trimmed");
    }
}

/// Empties the cache unless it is in use, and returns how many volumes went.
pub(super) async fn try_empty(engine: &Arc<Engine>) -> usize {
    let Ok(_cache) = engine.cache.try_write() else { return 0 };
    trim(engine, Size::bytes(0)).await.unwrap_or(0)
}

/// Returns how many volumes went. The caller has the cache to itself.
pub(crate) async fn trim(engine: &Arc<Engine>, limit: Size) -> Result<usize> {
    let (all, owner) = (volumes(engine).await?, engine.clone());
    let mut count = all.len();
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
        engine.storage.remove(&volume).await?;
        let _ = fs::remove_file(stamp(engine, &volume));
        (held, count, removed) = (held - size, count - 1, removed + 1);
    }
    *lock(&engine.cache_count) = count;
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
