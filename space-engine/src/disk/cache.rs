//! Finds the cached volumes and the VMM programs that something still refers to, and evicts the rest.

use std::{collections::HashSet, fs, path::PathBuf, sync::Arc};

use space_core::{Digest, Result, Size, Volume};
use space_store::Images;

use crate::{
    checkpoints::Catalog,
    pools::Pools,
    record::Saved,
    sandboxes::Sandboxes,
    templates::Templates,
    volumes::{Cache, template_volume},
};

#[derive(Debug)]
pub(crate) struct CacheKeeper {
    /// The maximum total size of unreferenced cache entries.
    pub(crate) limit: Size,
    /// The directory with the VMM programs, each in one that is named by its digest.
    pub(crate) programs: PathBuf,
    pub(crate) cache: Arc<Cache>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) pools: Arc<Pools>,
}

#[derive(Default)]
struct Needed {
    volumes: HashSet<Volume>,
    programs: HashSet<Digest>,
}

impl CacheKeeper {
    /// Brings the cache back to its limit, after an operation that may have added to it.
    pub(crate) async fn trim_if_changed(&self) {
        let trim = async {
            if self.cache.has_changed().await? { self.trim(self.limit).await } else { Ok(0) }
        };
        if let Err(error) = trim.await {
            tracing::warn!(%error, "the cache was not trimmed");
        }
    }

    /// Evicts every unreferenced volume, and returns how many it evicted.
    pub(crate) async fn prune(&self) -> Result<usize> {
        self.trim(Size::bytes(0)).await
    }

    async fn trim(&self, limit: Size) -> Result<usize> {
        let needed_volumes = async {
            let Needed { volumes, programs } = self.needed().await?;
            self.remove_programs_but(&programs);
            Ok(volumes)
        };
        self.cache.trim(limit, needed_volumes).await
    }

    fn remove_programs_but(&self, needed: &HashSet<Digest>) {
        for kept in fs::read_dir(&self.programs).into_iter().flatten().flatten() {
            if needed.iter().all(|digest| kept.file_name() != *digest.hex()) {
                let _ = fs::remove_dir_all(kept.path());
            }
        }
    }

    /// This fails if a record cannot be read, as that may refer to anything.
    async fn needed(&self) -> Result<Needed> {
        let backend = self.templates.backend();
        let mut needed = Needed::default();
        needed.programs.extend(backend.program);
        // Scan sandboxes before checkpoints: one removed meanwhile has already published its checkpoints.
        for record in self.sandboxes.all().iter().map(|entry| entry.record()) {
            needed.volumes.insert(Images::volume(record.spec.image)?);
            needed.programs.extend(record.vm.and_then(|vm| vm.backend.program));
            if let Some(Saved::Template(key)) =
                record.head.filter(|_| record.durable).map(|it| it.saved)
            {
                needed.volumes.insert(template_volume(key)?);
            }
        }
        needed.volumes.extend(self.pools.volumes()?);
        for template in self.templates.library.all()? {
            needed.volumes.extend(template.volumes(backend)?);
        }
        for pin in self.catalog.pin_all() {
            let manifest = self.catalog.manifest(&pin).await?;
            needed.volumes.insert(Images::volume(manifest.spec.image)?);
            needed.programs.extend(manifest.checkpoint.isolation().program);
        }
        Ok(needed)
    }
}
