//! Evicts the images, build steps and booted templates that nothing refers to.

use std::{collections::HashSet, fs, os::unix::fs::MetadataExt, path::PathBuf, time::SystemTime};

use space_core::{Result, Shelf, Size, Volume, blocking, lock};
use space_store::Images;

use crate::Runtime;

/// Published volumes are read-only, so the time of last use is that of an empty file elsewhere.
fn stamp(runtime: &Runtime, volume: &Volume) -> PathBuf {
    runtime.0.home.join("cache/used").join(volume.key())
}

pub(crate) fn mark_used(runtime: &Runtime, volume: &Volume) {
    let path = stamp(runtime, volume);
    let _ = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::File::create(path));
}

async fn volumes(runtime: &Runtime) -> Result<Vec<Volume>> {
    let storage = &runtime.0.storage;
    Ok([storage.list(Shelf::Images).await?, storage.list(Shelf::Templates).await?].concat())
}

/// If the cache is in use, this is left to whoever finishes last.
pub(crate) async fn trim_if_grown(runtime: &Runtime) {
    let trim = async {
        let grown = volumes(runtime).await?.len() != *lock(&runtime.0.cache_count);
        match runtime.0.cache.try_write().ok().filter(|_| grown) {
            Some(_cache) => trim(runtime, runtime.0.cache_limit).await.map(drop),
            None => Ok(()),
        }
    };
    if let Err(error) = trim.await {
        tracing::warn!(%error, "the cache was not trimmed");
    }
}

/// Returns how many volumes went. The caller has the cache to itself.
pub(crate) async fn trim(runtime: &Runtime, limit: Size) -> Result<usize> {
    let (all, owner) = (volumes(runtime).await?, runtime.clone());
    let mut count = all.len();
    let mut sized =
        blocking(move || all.into_iter().map(|volume| measure(&owner, volume)).collect::<Vec<_>>())
            .await;
    let total = |sized: &[(_, u64, _)]| sized.iter().map(|(_, size, _)| size).sum::<u64>();
    if total(&sized) > limit.as_bytes() {
        let needed = needed(runtime).await?;
        sized.retain(|(_, _, volume)| !needed.contains(volume));
        sized.sort();
    }
    let (mut held, mut removed) = (total(&sized), 0);
    for (_, size, volume) in sized {
        if held <= limit.as_bytes() {
            break;
        }
        runtime.0.storage.remove(&volume).await?;
        let _ = fs::remove_file(stamp(runtime, &volume));
        (held, count, removed) = (held - size, count - 1, removed + 1);
    }
    *lock(&runtime.0.cache_count) = count;
    Ok(removed)
}

/// When it was last used, and its size as if it shared nothing.
fn measure(runtime: &Runtime, volume: Volume) -> (Option<SystemTime>, u64, Volume) {
    let path = runtime.0.storage.path(&volume);
    let used = stamp(runtime, &volume)
        .metadata()
        .or_else(|_| path.metadata())
        .and_then(|file| file.modified());
    let files =
        fs::read_dir(path).into_iter().flatten().filter_map(|entry| entry.ok()?.metadata().ok());
    (used.ok(), files.map(|file| file.blocks() * 512).sum(), volume)
}

/// Fails if a record cannot be read, as that may refer to anything.
async fn needed(runtime: &Runtime) -> Result<HashSet<Volume>> {
    let mut needed = HashSet::new();
    // Sandboxes come first: one that is gone by now has published its checkpoints.
    for instance in
        runtime.sandboxes().running().iter().filter_map(|sandbox| sandbox.instance().ok())
    {
        needed.insert(Images::volume(instance.spec.image)?);
    }
    for template in runtime.templates().list().await? {
        needed.extend(template.volumes(runtime)?);
    }
    for volume in runtime.0.storage.list(Shelf::Checkpoints).await? {
        needed.insert(Images::volume(
            runtime.checkpoints().get(volume.key().parse()?).await?.0.spec.image,
        )?);
    }
    Ok(needed)
}
