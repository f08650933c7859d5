//! The default writable disk: an ext4 image in a sparse file, which the backend attaches to its VM.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use space_core::{Context, Disk, Error, ErrorKind, Result, Salvage, Size, Storage, blocking};
use space_store::LayeredDisk;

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
        let saved = blocking(move || LayeredDisk::open(&saved)).await;
        let saved = saved.map_err(|error| error.during("cannot open the saved disk"))?;
        let least = saved.size();
        if size < least {
            let message = format!("a disk of {least} cannot shrink to {size}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        saved.flatten(path, storage).await?;
        // The guest grows its filesystem as it boots.
        File::options().write(true).open(path)?.set_len(size.as_bytes())?;
        Self::open(path)
    }

    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self { file: File::open(path)?.into() })
    }

    pub(super) async fn salvage(request: Salvage<'_>, previous: Option<PathBuf>) -> Result<bool> {
        // A power cut soon after a start can take the whole file with it.
        let file = match File::open(request.dir.join(DISK)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            file => file?,
        };
        let is_whole = file.metadata()?.len() == request.resources.disk().as_bytes();
        if is_whole {
            LayeredDisk::save(&file, previous, request.to, request.storage).await?;
        }
        Ok(is_whole)
    }

    /// Saves it as `to` while the VM runs, as its difference from the disk at `previous`. This is for
    /// storage without reflinks, and takes the place of [`Disk::save`].
    pub(super) async fn save_ahead(
        &self,
        previous: Option<PathBuf>,
        to: &Path,
        storage: &dyn Storage,
    ) -> Result<SavedAhead> {
        let file = self.file.clone();
        let mark = blocking(move || mark(&file)).await;
        LayeredDisk::save(&self.file, previous, to, storage).await.map_err(cannot_save)?;
        Ok(SavedAhead { file: self.file.clone(), path: to.into(), mark })
    }
}

/// Sets a file's modification time back a little, so that any later write changes it, however coarse
/// the clock is. Setting it also waits for a write that has begun. Returns that time, if this has worked.
fn mark(file: &File) -> Option<SystemTime> {
    let modified = || file.metadata()?.modified();
    let before = modified().ok()?;
    file.set_modified(before - Duration::from_millis(1)).ok()?;
    modified().ok().filter(|after| *after < before)
}

/// A saved disk that lacks what the guest has written since the save began.
pub(super) struct SavedAhead {
    file: Arc<File>,
    path: PathBuf,
    mark: Option<SystemTime>,
}

impl SavedAhead {
    /// Adds what it lacks. The VM is paused.
    pub(super) async fn finish(self) -> Result<()> {
        if self.mark == Some(self.file.metadata()?.modified()?) {
            return Ok(());
        }
        blocking(move || LayeredDisk::open(&self.path)?.catch_up(&self.file))
            .await
            .map_err(cannot_save)
    }
}

fn cannot_save(error: Error) -> Error {
    error.during("cannot save the disk")
}

#[async_trait]
impl Disk for DiskImage {
    async fn save(&self, to: &Path, storage: &dyn Storage) -> Result<()> {
        storage.clone_file(&self.file, to).await
    }

    /// A reflink writes dirty pages out first, which is better done outside the pause.
    async fn before_save(&self, _: &dyn Storage) -> Result<()> {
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
