//! From the initramfs to a Linux machine whose root is the image under the writable disk.

use std::{
    ffi::CStr,
    fs,
    io::{self, Seek},
    os::{fd::AsRawFd, unix::fs::symlink},
    path::Path,
};

use rustix::{
    fs::CWD,
    mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags},
    process::{Resource, Rlimit},
};
use space_guest::modules::{BOOT, DIRECTORY};
use space_protocol::message::Failure;

use crate::{Result, identity::IdentityFiles, modules};

pub(crate) const SAFE: MountFlags =
    MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Returns the writable disk's own root, which the overlay hides, and the identity files.
pub(crate) fn boot() -> Result<(fs::File, IdentityFiles)> {
    mount("devtmpfs", "devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755")?;
    mount("sysfs", "sysfs", "/sys", SAFE, c"")?;
    let packed = Path::new("/").join(DIRECTORY);
    modules::load(&packed, BOOT)?;

    mount(&find_disk(true)?, "erofs", "/base", MountFlags::RDONLY, c"")?;
    let device = find_disk(false)?;
    // The disk file is sparse, so its inode tables read as zeros without being written.
    mount(&device, "ext4", "/disk", MountFlags::NOATIME, c"noinit_itable")?;
    let disk = fs::File::open("/disk")?;
    grow(&disk, &device).map_err(|error| Failure::from(error).about("cannot grow the disk"))?;
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    let layers = c"lowerdir=/base,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on,xino=on";
    mount("overlay", "overlay", "/root", MountFlags::NOATIME, layers)?;
    uncover_container_stores()?;
    let identity = IdentityFiles::mount(Path::new("/"), Path::new("/root"))?;

    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let packed = mount::open_tree(CWD, packed, flags)?;

    std::env::set_current_dir("/root")?;
    mount::mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    mount_kernel_filesystems()?;
    fs::create_dir(modules::MOUNTED)?;
    mount::move_mount(packed, "", CWD, modules::MOUNTED, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    modules::offer()?;
    loopback_up()?;
    // Commands inherit these. A larger soft limit slows programs that close every descriptor.
    let files = Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) };
    rustix::process::setrlimit(Resource::Nofile, files)?;
    Ok((disk, identity))
}

pub(crate) fn mount(
    source: &str,
    kind: &str,
    at: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    fs::create_dir_all(at)
        .and_then(|()| Ok(mount::mount(source, at, kind, flags, options)?))
        .map_err(|error| Failure::from(error).about(format!("cannot mount {kind} on {at}")))
}

/// Extends the filesystem to the end of its device, which the host may have made larger.
fn grow(root: &fs::File, device: &str) -> io::Result<()> {
    const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
    const BLOCK_COUNT: u64 = 1028;
    let mut device = fs::File::open(device)?;
    let mut count = [0; 4];
    let blocks = device.seek(io::SeekFrom::End(0))? / 4096;
    std::os::unix::fs::FileExt::read_exact_at(&device, &mut count, BLOCK_COUNT)?;
    if blocks <= u32::from_le_bytes(count).into() {
        return Ok(());
    }
    // Unless it may leave that to a later thread, the kernel clears each new inode table now.
    mount::mount_remount("/disk", MountFlags::NOATIME, c"init_itable")?;
    // SAFETY: the call reads one `u64`.
    if unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &blocks) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(mount::mount_remount("/disk", MountFlags::NOATIME, c"noinit_itable")?)
}

/// A container runtime builds overlays, which cannot stand on ours. Where one is installed and has
/// stored nothing in the root yet, its store is a directory of the disk itself.
fn uncover_container_stores() -> io::Result<()> {
    let stores =
        [("podman", "containers/storage"), ("dockerd", "docker"), ("containerd", "containerd")];
    for (program, store) in stores {
        let from = format!("/disk/stores/{program}");
        let to = format!("/root/var/lib/{store}");
        let at = |directory| Path::new("/root/usr").join(directory).join(program);
        let installed =
            ["bin", "sbin", "local/bin"].iter().any(|directory| at(directory).is_file());
        if installed && fs::read_dir(&to).map_or(true, |mut entries| entries.next().is_none()) {
            fs::create_dir_all(&from).and_then(|()| fs::create_dir_all(&to))?;
            mount::mount_bind(from, to)?;
        }
    }
    Ok(())
}

/// VMMs differ in the order of their devices, but only the image is read-only.
fn find_disk(read_only: bool) -> Result<String> {
    let flag = if read_only { "1\n" } else { "0\n" };
    ["vda", "vdb"]
        .iter()
        .find(|name| fs::read_to_string(format!("/sys/block/{name}/ro")).is_ok_and(|ro| ro == flag))
        .map(|name| format!("/dev/{name}"))
        .ok_or_else(|| Failure::new(libc::ENODEV, "the kernel does not see both virtio disks"))
}

fn mount_kernel_filesystems() -> Result<()> {
    let plain = MountFlags::NOSUID | MountFlags::NODEV;
    mount("proc", "proc", "/proc", SAFE, c"")?;
    mount("sysfs", "sysfs", "/sys", SAFE, c"")?;
    // Without `favordynmods`, each command would wait for an RCU grace period to join its cgroup.
    mount("cgroup2", "cgroup2", "/sys/fs/cgroup", SAFE, c"favordynmods")?;
    mount("devtmpfs", "devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755")?;
    mount("devpts", "devpts", "/dev/pts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount("shm", "tmpfs", "/dev/shm", plain, c"mode=1777")?;
    mount("mqueue", "mqueue", "/dev/mqueue", SAFE, c"")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn loopback_up() -> Result<()> {
    let flags = libc::IFF_UP | libc::IFF_LOOPBACK;
    fs::write("/sys/class/net/lo/flags", flags.to_string())
        .map_err(|error| Failure::from(error).about("cannot bring up the loopback interface"))
}
