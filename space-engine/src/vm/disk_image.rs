//! The default writable disk: an ext4 image in a sparse file, which the backend attaches to its VM.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use async_trait::async_trait;
use space_core::{Context, Disk, Error, ErrorKind, Result, Salvage, Size, Storage, blocking};

use super::DISK;

#[derive(Debug)]
pub(super) struct DiskImage {
    /// Opened before the VM ran, so nothing that the VMM does can make this another file.
    pub(super) file: Arc<File>,
}

impl DiskImage {
    /// Makes the new file `path`: an empty filesystem, or a clone of a `saved` one.
    pub(super) async fn create(
        storage: &dyn Storage,
        path: &Path,
        size: Size,
        saved: Option<PathBuf>,
    ) -> Result<Self> {
        let Some(saved) = saved else {
            let target = path.to_owned();
            blocking(move || space_store::make_disk(&target, size)).await?;
            return Self::open(path);
        };
        let saved = File::open(saved).context(|| "cannot open the saved disk")?;
        let least = Size::bytes(saved.metadata()?.len());
        if size < least {
            let message = format!("a disk of {least} cannot shrink to {size}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        storage.clone_file(&saved, path).await?;
        // The guest grows its filesystem as it boots.
        File::options().write(true).open(path)?.set_len(size.as_bytes())?;
        Self::open(path)
    }

    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self { file: File::open(path)?.into() })
    }

    pub(super) async fn salvage(request: Salvage<'_>) -> Result<bool> {
        // A power cut soon after a start can take the whole file with it.
        let file = match File::open(request.dir.join(DISK)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            file => file?,
        };
        let is_whole = file.metadata()?.len() == request.resources.disk().as_bytes();
        if is_whole {
            request.storage.clone_file(&file, request.to).await?;
        }
        Ok(is_whole)
    }
}

#[async_trait]
impl Disk for DiskImage {
    async fn save(&self, to: &Path, storage: &dyn Storage) -> Result<()> {
        storage.clone_file(&self.file, to).await
    }

    /// A reflink writes dirty pages out first, which is better done outside the pause.
    async fn before_save(&self, storage: &dyn Storage) -> Result<()> {
        if !storage.info().reflinks {
            return Ok(());
        }
        let file = self.file.clone();
        blocking(move || file.sync_data()).await.context(|| "cannot flush the disk")
    }

    async fn after_save(&self, storage: &dyn Storage) {
        storage.defragment(&self.file).await;
    }

    /// A reflink is whole or absent after a power cut, but a copy may have holes.
    async fn make_durable(&self, storage: &dyn Storage) -> Result<()> {
        if storage.info().reflinks {
            return Ok(());
        }
        let file = self.file.clone();
        Ok(blocking(move || file.sync_all()).await?)
    }

    fn modified(&self) -> Result<SystemTime> {
        Ok(self.file.metadata()?.modified()?)
    }

    fn used(&self) -> Result<Size> {
        Ok(Size::bytes(self.file.metadata()?.blocks() * 512))
    }
}
