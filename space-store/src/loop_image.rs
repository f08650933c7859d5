//! A Btrfs filesystem in a file, mounted where nobody has to unmount it.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    time::{Duration, Instant},
};

use loopdev::{LoopControl, LoopDevice};
use rustix::{
    fs::{CWD, FileType, Mode},
    io::Errno,
    mount::{self, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags},
};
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

/// Says what this process or host lacks to make an image, if anything.
pub(crate) fn check_host() -> Result<()> {
    open_filesystem().and_then(|_| LoopControl::open()).map_err(|error| {
        Error::new(ErrorKind::HostSetup, format!("cannot mount Btrfs: {error}"))
            .with_remedy("put the home on Btrfs, or run as root")
    })?;
    mkfs::version("mkfs.btrfs").map(drop)
}

/// Changes the filesystem whose root this is, and so all of its mounts.
pub(crate) fn set_read_only(root: &File, is_read_only: bool) -> io::Result<()> {
    let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
    let context = mount::fspick(root, "", flags)?;
    mount::fsconfig_set_flag(&context, if is_read_only { "ro" } else { "rw" })?;
    mount::fsconfig_set_flag(&context, "nodiscard")?;
    Ok(mount::fsconfig_reconfigure(&context)?)
}

fn open_filesystem() -> io::Result<OwnedFd> {
    Ok(mount::fsopen("btrfs", FsOpenFlags::FSOPEN_CLOEXEC)?)
}

fn attach(context: OwnedFd, image: &File) -> io::Result<OwnedFd> {
    let device = device_of(image)?;
    // Otherwise every page is cached twice. Not every filesystem allows it.
    let _ = device.set_direct_io(true);
    mount::fsconfig_set_string(&context, "source", device.path().ok_or(io::ErrorKind::NotFound)?)?;
    // A discard would take back what is reserved. Freed space goes to the host by explicit trims.
    mount::fsconfig_set_flag(&context, "nodiscard")?;
    mount::fsconfig_create(&context)?;
    if let Err(error) = limit_read_ahead(&device) {
        tracing::debug!(%error, "restores will read more than they need");
    }
    let attributes = MountAttrFlags::MOUNT_ATTR_NOATIME
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

/// Btrfs reads 4 MiB around each page that a guest touches, which soon adds up to all its memory.
fn limit_read_ahead(device: &LoopDevice) -> io::Result<()> {
    let path = device.path().unwrap_or_default();
    let member = Path::new("devices").join(path.file_name().unwrap_or_default());
    let mut filesystems = fs::read_dir("/sys/fs/btrfs")?.flatten().map(|entry| entry.path());
    let own = filesystems.find(|it| it.join(&member).exists()).ok_or(io::ErrorKind::NotFound)?;
    fs::write(own.join("bdi/read_ahead_kb"), "128")
}

/// Two loop devices on one image would destroy it, while two mounts of one device are one
/// filesystem. A device keeps the open file that it was given, and so its lock.
fn device_of(image: &File) -> io::Result<LoopDevice> {
    let deadline = Instant::now() + UNMOUNT_WAIT;
    loop {
        match image.try_lock() {
            Err(TryLockError::WouldBlock) => {}
            locked => return locked.map_err(Into::into).and_then(|()| loop_device(image)),
        }
        if let Some(device) = existing_device(image)? {
            return Ok(device);
        } else if Instant::now() > deadline {
            return Err(Error::new(ErrorKind::Busy, "another process has it locked").into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A device cannot come loose from its file while it is open.
fn existing_device(image: &File) -> io::Result<Option<LoopDevice>> {
    const LOOP_GET_STATUS64: libc::Ioctl = 0x4c05;
    let name = fs::read_link(format!("/proc/self/fd/{}", image.as_raw_fd()))?;
    let image = image.metadata()?;
    let name = name.file_name().unwrap_or_default().to_string_lossy();
    let devices = fs::read_dir("/sys/block")?.flatten().filter(|device| {
        let backing = fs::read(device.path().join("loop/backing_file"));
        backing.is_ok_and(|path| String::from_utf8_lossy(&path).contains(&*name))
    });
    let mut devices = devices.filter_map(|device| open_device(device.file_name().as_ref()).ok());
    Ok(devices.find(|device| {
        let mut status = [0u64; 29];
        // SAFETY: the call writes one `loop_info64`, which has this size.
        let answered =
            unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64, &mut status) } == 0;
        answered && status[..2] == [image.dev(), image.ino()]
    }))
}

/// A container's `/dev` is a copy from the time of its start, and no new device appears in it.
fn open_device(name: &Path) -> io::Result<LoopDevice> {
    let path = Path::new("/dev").join(name);
    if !path.exists() {
        let numbers = fs::read_to_string(Path::new("/sys/block").join(name).join("dev"))?;
        let mut numbers = numbers.trim().split(':').flat_map(str::parse);
        let (major, minor) =
            numbers.next().zip(numbers.next()).ok_or(io::ErrorKind::InvalidData)?;
        let device = rustix::fs::makedev(major, minor);
        let mode = Mode::RUSR | Mode::WUSR;
        match rustix::fs::mknodat(CWD, &path, FileType::BlockDevice, mode, device) {
            Err(Errno::EXIST) => {}
            made => made?,
        }
    }
    LoopDevice::open(path)
}

fn loop_device(image: &File) -> io::Result<LoopDevice> {
    const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
    let control = LoopControl::open()?;
    let mut attempts = 0;
    loop {
        // SAFETY: the call takes no argument.
        let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) };
        let number = u32::try_from(number).map_err(|_| io::Error::last_os_error())?;
        let device = open_device(format!("loop{number}").as_ref())?;
        match device.with().autoclear(true).attach_fd(image.as_raw_fd()) {
            // Another process took the free device first.
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && attempts < 100 => {
                attempts += 1;
            }
            attached => return attached.map(|()| device),
        }
    }
}
