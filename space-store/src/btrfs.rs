use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use btrfsutil::subvolume::{SnapshotFlags, Subvolume};
use space_core::{
    Context, Error, ErrorKind, Result, Shelf, Size, Storage, StorageInfo, Volume, blocking,
};

use crate::{Directory, defragment::defragment, loop_image};

/// Volumes as Btrfs subvolumes. Published ones are read-only, and every copy is a reflink.
#[derive(Debug)]
pub struct Btrfs {
    directory: Directory,
    _mount: Option<OwnedFd>,
}

impl Btrfs {
    /// Keeps volumes under `root`, which lies on Btrfs. It needs no privilege. This blocks.
    pub fn open(root: &Path) -> Result<Self> {
        let directory = Directory::named("btrfs", root)?;
        if !holds(root) {
            let message = format!("{} is not on Btrfs", root.display());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { directory, _mount: None })
    }

    /// Makes the sparse file `image` a new filesystem, and [mounts](Self::mount) it. By default it
    /// may grow to nine tenths of the free space around it.
    pub fn create(image: &Path, size: Option<Size>) -> Result<Self> {
        Self::on(loop_image::create(image, size)?)
    }

    /// Mounts `image`, or joins the mount that VMs of an earlier runtime keep alive. It needs root. This blocks.
    ///
    /// The mount is in no mount table. It goes, with its loop device, when this storage and the
    /// last of its open files do, even if the process is killed.
    pub fn mount(image: &Path) -> Result<Self> {
        Self::on(loop_image::mount(image)?)
    }

    fn on(mount: OwnedFd) -> Result<Self> {
        // Not `/proc/self`: child processes use these paths too.
        let root =
            format!("/proc/{}/fd/{}", fs::read_link("/proc/self")?.display(), mount.as_raw_fd());
        Ok(Self { _mount: Some(mount), ..Self::open(Path::new(&root))? })
    }
}

pub(crate) fn holds(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|stat| stat.f_type == libc::BTRFS_SUPER_MAGIC)
}

/// libbtrfsutil says which step failed, and leaves the cause in `errno`.
fn cause<T>(result: btrfsutil::Result<T>) -> io::Result<T> {
    result.map_err(|_| io::Error::last_os_error())
}

#[async_trait]
impl Storage for Btrfs {
    fn info(&self) -> &StorageInfo {
        self.directory.info()
    }

    fn path(&self, volume: &Volume) -> PathBuf {
        self.directory.path(volume)
    }

    async fn create(&self, volume: &Volume) -> Result<()> {
        let path = self.path(volume);
        let create = move || cause(Subvolume::create(&*path, None)).map(drop);
        blocking(create).await.context(|| format!("cannot create {volume}"))
    }

    async fn clone_file(&self, from: &File, to: &Path) -> Result<()> {
        self.directory.clone_file(from, to).await
    }

    async fn defragment(&self, file: &File) {
        let file = file.try_clone();
        if let Err(error) = blocking(move || defragment(&file?)).await {
            tracing::warn!(%error, "a file stays fragmented");
        }
    }

    async fn publish(&self, draft: &Volume, volume: &Volume) -> Result<()> {
        let (from, to) = (self.path(draft), self.path(volume));
        let publish = move || {
            // A snapshot commits everything in one transaction, but reports no failed write.
            for entry in fs::read_dir(&from)? {
                let file = File::open(entry?.path())?;
                // Whatever the umask. In a snapshot it would be too late.
                file.set_permissions(PermissionsExt::from_mode(0o644))?;
                write_out(&file)?;
            }
            cause(cause(Subvolume::get(&*from))?.snapshot(&*to, SnapshotFlags::READ_ONLY, None))
        };
        blocking(publish).await.context(|| format!("cannot publish {volume}"))?;
        if let Err(error) = self.remove(draft).await {
            tracing::warn!(%error, "a draft stays until the next start");
        }
        Ok(())
    }

    async fn remove(&self, volume: &Volume) -> Result<()> {
        let path = self.path(volume);
        // An ordinary user may not delete a subvolume, but may unlock, empty and `rmdir` one.
        let delete = move || {
            Subvolume::get(&*path).is_ok_and(|subvolume| {
                subvolume.clone().delete(None).inspect_err(|_| _ = subvolume.set_ro(false)).is_ok()
            })
        };
        if blocking(delete).await { Ok(()) } else { self.directory.remove(volume).await }
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Volume>> {
        self.directory.list(shelf).await
    }

    async fn used(&self) -> Result<Size> {
        self.directory.used().await
    }
}

/// Writes a file's dirty pages and reports any failure, without the commit of an `fsync`.
fn write_out(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointer, and the descriptor is open.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
