//! Evicts the images, build steps and booted templates that nothing refers to.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use space_core::{Progress, Result, Shelf, Size, Storage, Volume, blocking, lock};
use space_store::{CacheUser, Images};

#[derive(Debug)]
pub(crate) struct Cache {
    storage: Arc<dyn Storage>,
    images: Images,
    /// Published volumes are read-only, so the time of last use is that of an empty file in here.
    stamps: PathBuf,
    usage: Mutex<Usage>,
    /// Held while one volume is removed.
    removing: tokio::sync::Mutex<()>,
    /// Held during a trim. The value is the number of volumes that the last trim left.
    trimming: tokio::sync::Mutex<usize>,
}

/// Which volumes the operations that are under way are using. No record names those yet.
#[derive(Debug, Default)]
struct Usage {
    users: HashMap<Volume, usize>,
    /// During a trim, every volume used since it began. These are kept, as a record may now need them.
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
    /// Protects a volume from eviction. Call this before checking that the volume exists.
    async fn keep(&self, volume: Volume) {
        let _removed = self.cache.removing.lock().await;
        let mut usage = lock(&self.cache.usage);
        *usage.users.entry(volume.clone()).or_default() += 1;
        usage.spared.iter_mut().for_each(|spared| _ = spared.insert(volume.clone()));
        lock(&self.volumes).push(volume);
    }
}

impl CacheLease {
    /// Keeps a volume, and makes it the last to be evicted afterwards.
    pub(crate) async fn mark_used(&self, volume: &Volume) {
        self.keep(volume.clone()).await;
        let stamp = self.cache.stamps.join(volume.key());
        let _ = fs::create_dir_all(&self.cache.stamps).and_then(|()| fs::File::create(stamp));
    }

    /// The images, for an import by this operation.
    pub(crate) fn images(self: &Arc<Self>, progress: Progress) -> Images {
        self.cache.images.used_by(self.clone(), progress)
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

/// A cached volume. The least recently used sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    last_used: Option<SystemTime>,
    /// As if it shared no blocks.
    size: u64,
    volume: Volume,
}

fn total_size(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|it| it.size).sum()
}

impl Cache {
    pub(super) fn new(storage: Arc<dyn Storage>, images: Images, stamps: PathBuf) -> Self {
        Self {
            storage,
            images,
            stamps,
            usage: Mutex::default(),
            removing: Default::default(),
            trimming: Default::default(),
        }
    }

    /// A lease for one operation that makes or opens cached volumes.
    pub(crate) fn lease(self: &Arc<Self>) -> Arc<CacheLease> {
        Arc::new(CacheLease { cache: self.clone(), volumes: Mutex::default() })
    }

    async fn volumes(&self) -> Result<Vec<Volume>> {
        let images = self.storage.list(Shelf::Images).await?;
        Ok([images, self.storage.list(Shelf::Templates).await?].concat())
    }

    /// Whether it has changed since the last trim.
    pub(crate) async fn has_changed(&self) -> Result<bool> {
        let count = *self.trimming.lock().await;
        Ok(self.volumes().await?.len() != count)
    }

    /// Evicts what is neither `needed` nor in use, until `limit` of that is left. Returns how many
    /// volumes went. `needed` is awaited only if the whole cache is over the limit.
    pub(crate) async fn trim(
        self: &Arc<Self>,
        limit: Size,
        needed: impl Future<Output = Result<HashSet<Volume>>>,
    ) -> Result<usize> {
        let mut left = self.trimming.lock().await;
        {
            let mut usage = lock(&self.usage);
            usage.spared = Some(usage.users.keys().cloned().collect());
        }
        let evicted = self.evict(limit.as_bytes(), needed, &mut left).await;
        lock(&self.usage).spared = None;
        evicted
    }

    async fn evict(
        self: &Arc<Self>,
        limit: u64,
        needed: impl Future<Output = Result<HashSet<Volume>>>,
        left: &mut usize,
    ) -> Result<usize> {
        let all = self.volumes().await?;
        let count = all.len();
        let cache = self.clone();
        let mut candidates: Vec<_> =
            blocking(move || all.into_iter().map(|volume| cache.measure(volume)).collect()).await;
        if total_size(&candidates) > limit {
            let needed = needed.await?;
            candidates.retain(|it| !needed.contains(&it.volume));
            candidates.sort();
        }
        let mut held = total_size(&candidates);
        let mut removed = 0;
        for Candidate { size, volume, .. } in candidates {
            if held <= limit {
                break;
            }
            let _removing = self.removing.lock().await;
            if lock(&self.usage).spared.iter().all(|spared| !spared.contains(&volume)) {
                self.storage.remove(&volume).await?;
                let _ = fs::remove_file(self.stamps.join(volume.key()));
                held -= size;
                removed += 1;
            }
        }
        if removed > 0 {
            let images = self.images.clone();
            blocking(move || images.forget_evicted()).await;
        }
        // What was spared is looked at again after the next operation.
        *left = if held <= limit { count - removed } else { usize::MAX };
        Ok(removed)
    }

    fn measure(&self, volume: Volume) -> Candidate {
        let path = self.storage.path(&volume);
        let stamp = self.stamps.join(volume.key()).metadata().or_else(|_| path.metadata());
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let size = entries.filter_map(|it| it.metadata().ok()).map(|it| it.blocks() * 512).sum();
        Candidate { last_used: stamp.and_then(|it| it.modified()).ok(), size, volume }
    }
}
