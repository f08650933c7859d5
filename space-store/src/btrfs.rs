use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use btrfsutil::subvolume::{SnapshotFlags, Subvolume};
use space_core::{
    Context, Error, ErrorKind, Result, Room, Shelf, Size, Storage, StorageInfo, Volume, blocking,
};

use crate::{Directory, btrfs_space, defragment::defragment, loop_image, reservation::Reservation};

const CLEANER_TIMEOUT: Duration = Duration::from_secs(2);

/// Volumes as Btrfs subvolumes. Published ones are read-only, and every copy is a reflink.
#[derive(Debug)]
pub struct Btrfs {
    directory: Directory,
    root: Arc<File>,
    /// Of a loop image.
    reservation: Option<Arc<Reservation>>,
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
        Ok(Self { directory, root: File::open(root)?.into(), reservation: None, _mount: None })
    }

    /// Makes the sparse file `image` a new filesystem, and [mounts](Self::mount) it. By default it
    /// may grow to nine tenths of the free space around it.
    pub fn create(image: &Path, size: Option<Size>) -> Result<Self> {
        Self::on(loop_image::create(image, size)?, image)
    }

    /// Mounts `image`, or joins the mount that VMs of an earlier runtime keep alive. It needs root. This blocks.
    ///
    /// The mount is in no mount table. It goes, with its loop device, when this storage and the
    /// last of its open files do, even if the process is killed.
    pub fn mount(image: &Path) -> Result<Self> {
        Self::on(loop_image::mount(image)?, image)
    }

    fn on(mount: OwnedFd, image: &Path) -> Result<Self> {
        // Not `/proc/self`: child processes use these paths too.
        let root =
            format!("/proc/{}/fd/{}", fs::read_link("/proc/self")?.display(), mount.as_raw_fd());
        let reservation =
            Reservation::new(File::open(&root)?, File::options().write(true).open(image)?);
        let reservation = Some(reservation.into());
        Ok(Self { reservation, _mount: Some(mount), ..Self::open(Path::new(&root))? })
    }

    /// Waits for Btrfs to free deleted subvolumes, then runs `then` if the storage is a loop image.
    async fn settle(&self, then: fn(&Reservation) -> io::Result<()>) {
        let root = self.root.clone();
        let reservation = self.reservation.clone();
        let settle = move || {
            wait_for_cleaner(&root)?;
            reservation.as_deref().map_or(Ok(()), then)
        };
        if let Err(error) = blocking(settle).await {
            tracing::warn!(%error, "freed space has not gone back to the host");
        }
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
        let from = self.path(draft);
        let to = self.path(volume);
        let publish = move || {
            // A snapshot commits everything in one transaction, but reports no failed write.
            for entry in fs::read_dir(&from)? {
                let file = File::open(entry?.path())?;
                // Set the mode regardless of the umask now, because the snapshot is read-only.
                file.set_permissions(PermissionsExt::from_mode(0o644))?;
                write_out(&file)?;
            }
            cause(cause(Subvolume::get(&*from))?.snapshot(&*to, SnapshotFlags::READ_ONLY, None))
        };
        blocking(publish).await.context(|| format!("cannot publish {volume}"))?;
        if let Err(error) = self.remove(draft).await {
            tracing::warn!(%error, "cannot remove a temporary volume until the next start");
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

    async fn room(&self) -> Option<Room> {
        self.reservation.as_ref().map_or_else(|| btrfs_space::room(&self.root), |it| it.room()).ok()
    }

    async fn reserve(&self) {
        // This is called several times a second, which would keep every idle thread of the pool alive.
        if let Some(reservation) = self.reservation.clone().filter(|it| !it.is_current())
            && let Err(error) = blocking(move || reservation.renew()).await
        {
            tracing::debug!(%error, "no room is reserved beneath the loop image");
        }
    }

    async fn release(&self) {
        self.settle(Reservation::release).await
    }

    async fn close(&self) {
        // Elsewhere Btrfs stays mounted, and frees the blocks in its own time.
        if self.reservation.is_some() {
            self.settle(Reservation::close).await
        }
    }
}

/// A deleted subvolume keeps its blocks for as long as a VM has one of its files open, so this ends
/// once there is no more progress.
fn wait_for_cleaner(root: &File) -> io::Result<()> {
    let mut last = None;
    let mut since = Instant::now();
    loop {
        btrfs_space::commit(root)?;
        // Only root can tell, and only root deletes subvolumes that are not empty.
        let left = btrfs_space::uncleaned(root).unwrap_or(0);
        if left == 0 || since.elapsed() > CLEANER_TIMEOUT {
            return btrfs_space::commit(root);
        } else if last.replace(left) != Some(left) {
            since = Instant::now();
        }
        std::thread::sleep(Duration::from_millis(20));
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
