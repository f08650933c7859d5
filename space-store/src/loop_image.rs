//! A Btrfs filesystem in a file, mounted where nobody has to unmount it.

use std::{
    fs::{File, TryLockError},
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    time::{Duration, Instant},
};

use loopdev::{LoopControl, LoopDevice};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use space_core::{Context, Error, ErrorKind, Result, Size};

use crate::mkfs;

/// How long the last user of an image gets to finish unmounting it.
const UNMOUNT_WAIT: Duration = Duration::from_secs(30);

pub(crate) fn create(image: &Path, size: Option<Size>) -> Result<OwnedFd> {
    let failed = || format!("cannot create the Btrfs image {}", image.display());
    let context = open_filesystem().context(failed)?;
    let image = std::path::absolute(image).context(failed)?;
    let parent = image.parent().unwrap_or(&image);
    let free = rustix::fs::statvfs(parent).context(failed)?;
    // Past the host's free space, writes would fail in a way that Btrfs cannot recover from.
    let size = size.map_or(free.f_bavail * free.f_frsize / 10 * 9, Size::as_bytes) & !0xf_ffff;
    let (file, draft) = tempfile::NamedTempFile::new_in(parent).context(failed)?.into_parts();
    file.set_len(size).context(failed)?;
    mkfs::btrfs(&draft)?;
    let mount = attach(context, &file).context(failed)?;
    draft.persist_noclobber(&image).context(failed)?;
    File::open(parent).and_then(|parent| parent.sync_all()).context(failed)?;
    Ok(mount)
}

pub(crate) fn mount(image: &Path) -> Result<OwnedFd> {
    let mount = || attach(open_filesystem()?, &File::options().read(true).write(true).open(image)?);
    mount().context(|| format!("cannot mount {}", image.display())).map_err(|error| {
        match error.kind() {
            ErrorKind::PermissionDenied => error.with_remedy("run as root, or use another home"),
            _ => error,
        }
    })
}

pub(crate) fn can_mount() -> io::Result<()> {
    open_filesystem().and_then(|_| LoopControl::open()).map(drop)
}

fn open_filesystem() -> io::Result<OwnedFd> {
    Ok(mount::fsopen("btrfs", FsOpenFlags::FSOPEN_CLOEXEC)?)
}

fn attach(context: OwnedFd, image: &File) -> io::Result<OwnedFd> {
    lock(image)?;
    let device = loop_device(image)?;
    // Otherwise every page is cached twice. Not every filesystem allows it.
    let _ = device.set_direct_io(true);
    mount::fsconfig_set_string(&context, "source", device.path().ok_or(io::ErrorKind::NotFound)?)?;
    // Gives freed space back to the host's filesystem.
    mount::fsconfig_set_string(&context, "discard", "async")?;
    mount::fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOATIME
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// Two mounts of one image would destroy it. The loop device keeps this open file, and so the
/// lock, until the filesystem is unmounted.
fn lock(image: &File) -> io::Result<()> {
    let deadline = Instant::now() + UNMOUNT_WAIT;
    loop {
        match image.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(TryLockError::WouldBlock) => {
                return Err(Error::new(ErrorKind::Busy, "another process has it mounted").into());
            }
            locked => return Ok(locked?),
        }
    }
}

fn loop_device(image: &File) -> io::Result<LoopDevice> {
    let control = LoopControl::open()?;
    let mut attempts = 0;
    loop {
        let device = control.next_free()?;
        match device.with().autoclear(true).attach_fd(image.as_raw_fd()) {
            // Another process took the free device first.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && attempts < 100 => {
                attempts += 1;
            }
            attached => return attached.map(|()| device),
        }
    }
}
