use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use rustix::{
    fs::{CWD, RenameFlags, SeekFrom},
    io::Errno,
};
use space_core::{Context, Result, Room, Shelf, Size, Storage, StorageInfo, Volume, blocking};

use crate::{draft::scratch_volume, extents};

/// Volumes as plain directories. It needs no privilege, and uses reflinks where they work.
#[derive(Debug)]
pub struct Directory {
    root: PathBuf,
    info: StorageInfo,
}

impl Directory {
    /// Keeps volumes under `root`, which is created if need be. This blocks.
    pub fn open(root: &Path) -> Result<Self> {
        Self::named("directory", root)
    }

    pub(crate) fn named(name: &str, root: &Path) -> Result<Self> {
        let open = || {
            for shelf in Shelf::ALL {
                // A guest's memory and disk are for the owner alone.
                DirBuilder::new().recursive(true).mode(0o700).create(root.join(shelf.name()))?;
            }
            File::open(root)?.sync_all()?;
            // Creating a file would fail on a full disk, which must open so that it can be emptied.
            let sample = || tempfile::tempfile_in(root);
            let mut info = StorageInfo::new(name);
            info.reflinks =
                sample().and_then(|from| Ok(rustix::fs::ioctl_ficlone(sample()?, from)?)).is_ok();
            io::Result::Ok(Self { root: std::path::absolute(root)?, info })
        };
        open().context(|| format!("cannot open the storage in {}", root.display()))
    }
}

#[async_trait]
impl Storage for Directory {
    fn info(&self) -> &StorageInfo {
        &self.info
    }

    fn path(&self, volume: &Volume) -> PathBuf {
        self.root.join(volume.shelf().name()).join(volume.key())
    }

    async fn create(&self, volume: &Volume) -> Result<()> {
        let path = self.path(volume);
        blocking(|| fs::create_dir(path)).await.context(|| format!("cannot create {volume}"))
    }

    async fn clone_file(&self, from: &File, to: &Path) -> Result<()> {
        let from = from.try_clone()?;
        let path = to.to_owned();
        let name = to.file_name().unwrap_or_default().display();
        blocking(move || clone(&from, &File::create_new(path)?))
            .await
            .context(|| format!("cannot copy the file \"{name}\""))
    }

    async fn publish(&self, draft: &Volume, volume: &Volume) -> Result<()> {
        let from = self.path(draft);
        let to = self.path(volume);
        let publish = move || {
            for entry in fs::read_dir(&from)? {
                File::open(entry?.path())?.sync_all()?;
            }
            File::open(&from)?.sync_all()?;
            rustix::fs::renameat_with(CWD, &from, CWD, &to, RenameFlags::NOREPLACE)?;
            File::open(to.join(".."))?.sync_all()
        };
        blocking(publish).await.context(|| format!("cannot publish {volume}"))
    }

    async fn remove(&self, volume: &Volume) -> Result<()> {
        let path = self.path(volume);
        let is_scratch = volume.shelf() == Shelf::Scratch;
        let garbage = if is_scratch { path.clone() } else { self.path(&scratch_volume()?) };
        let remove = move || fs::rename(path, &garbage).and_then(|()| fs::remove_dir_all(garbage));
        match blocking(remove).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.context(|| format!("cannot remove {volume}")),
        }
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Volume>> {
        let path = self.root.join(shelf.name());
        let names = blocking(|| -> io::Result<Vec<_>> {
            fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect()
        });
        let names = names.await.context(|| format!("cannot list {}", shelf.name()))?;
        Ok(names.iter().filter_map(|name| Volume::new(shelf, name.to_str()?).ok()).collect())
    }

    async fn used(&self) -> Result<Size> {
        let root = self.root.clone();
        let reflinks = self.info.reflinks;
        Ok(Size::bytes(blocking(move || measure(&root, reflinks)).await))
    }

    async fn room(&self) -> Option<Room> {
        File::open(&self.root).and_then(|root| crate::room_of(&root)).ok()
    }
}

/// Volumes may come and go meanwhile, so what cannot be read is left out.
fn measure(root: &Path, reflinks: bool) -> u64 {
    let children = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
    let volumes = Shelf::ALL.iter().flat_map(|shelf| children(root.join(shelf.name())));
    let files = volumes.flat_map(|volume| children(volume.path()));
    let files = files.filter(|file| file.file_type().is_ok_and(|kind| kind.is_file()));
    if !reflinks {
        // A file may have several names.
        let sizes =
            files.filter_map(|file| file.metadata().ok()).map(|it| (it.ino(), it.blocks() * 512));
        return BTreeSet::from_iter(sizes).into_iter().map(|(_, size)| size).sum();
    }
    let mut placed = BTreeSet::new();
    let mut total = 0;
    let extents = files.filter_map(|file| extents::list(&File::open(file.path()).ok()?).ok());
    for extent in extents.flatten() {
        match extent.place {
            0 => total += extent.length,
            start => _ = placed.insert((start, start + extent.length)),
        }
    }
    let mut covered = 0;
    for (start, end) in placed {
        total += end.saturating_sub(start.max(covered));
        covered = end.max(covered);
    }
    total
}

fn clone(from: &File, to: &File) -> io::Result<()> {
    if rustix::fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    to.set_len(from.metadata()?.len())?;
    let mut end = 0;
    loop {
        let mut at = match rustix::fs::seek(from, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = rustix::fs::seek(from, SeekFrom::Hole(at))?;
        rustix::fs::seek(to, SeekFrom::Start(at))?;
        while at < end {
            let count = usize::try_from(end - at).unwrap_or(usize::MAX);
            if rustix::fs::sendfile(to, from, Some(&mut at), count)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}
