//! The storage of this host: its images, which of its cached volumes are in use, and its free space.

mod cache;
mod free_space;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
pub(crate) use cache::{Cache, CacheLease};
pub(crate) use free_space::{Level, no_room};
use space_core::{Digest, Name, Progress, Result, Shelf, Storage, Volume};
use space_store::{Draft, Images};

/// The volume of a build step or of a booted template.
pub fn template_volume(key: Digest) -> Result<Volume> {
    Volume::new(Shelf::Templates, key.hex())
}

/// Where images and templates are kept for other hosts. The defaults are for a host that is alone.
#[async_trait]
pub trait RemoteVolumes: fmt::Debug + Send + Sync {
    /// Downloads a volume, if that is not here and can be had.
    async fn fetch(&self, _namespace: &Name, _volume: &Volume) -> Result<()> {
        Ok(())
    }

    /// Makes sure that other hosts can get the volumes of a template. Each is based on those before it.
    async fn share_template(&self, _namespace: &Name, _volumes: &[Volume]) -> Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct Volumes {
    pub(crate) storage: Arc<dyn Storage>,
    pub(crate) images: Images,
    pub(crate) remote: Arc<dyn RemoteVolumes>,
    pub(crate) cache: Arc<Cache>,
    home: PathBuf,
}

impl Volumes {
    pub(crate) fn new(
        home: &Path,
        storage: Arc<dyn Storage>,
        remote: Arc<dyn RemoteVolumes>,
    ) -> Self {
        let images = Images::new(storage.clone(), home.join("cache/digests"), Progress::default());
        let cache = Cache::new(storage.clone(), images.clone(), home.join("cache/used"));
        Self { storage, images, remote, cache: cache.into(), home: home.into() }
    }

    pub(crate) fn path(&self, volume: &Volume) -> PathBuf {
        self.storage.path(volume)
    }

    pub(crate) async fn draft(&self) -> Result<Draft> {
        Draft::create(&self.storage).await
    }
}
