//! A small filesystem that a test may fill.

use std::{ffi::CString, io, path::Path, process::Command};

use rustix::{
    mount::{self, MountFlags, MountPropagationFlags, UnmountFlags},
    thread::UnshareFlags,
};
use tempfile::TempDir;

/// A mounted filesystem, until this is dropped.
#[derive(Debug)]
pub struct SmallDisk(TempDir);

impl SmallDisk {
    /// Has the mounts of this process go with it, however it ends. Call it before any thread
    /// starts. It needs root.
    pub fn prepare_process() -> io::Result<()> {
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        Ok(mount::mount_change("/", private)?)
    }

    /// A tmpfs of so many GiB.
    pub fn tmpfs(gib: u32) -> io::Result<Self> {
        let directory = tempfile::tempdir()?;
        let options = CString::new(format!("size={gib}G"))?;
        mount::mount("tmpfs", directory.path(), "tmpfs", MountFlags::empty(), &*options)?;
        Ok(Self(directory))
    }

    /// An ext4 filesystem of so many GiB, on a loop device that goes with the mount.
    pub fn ext4(gib: u32) -> io::Result<Self> {
        let directory = tempfile::tempdir()?;
        let image = tempfile::NamedTempFile::new()?;
        image.as_file().set_len(u64::from(gib) << 30)?;
        let mut format = Command::new("mke2fs");
        format.args(["-t", "ext4", "-q", "-m", "0"]).arg(image.path());
        let mut mount = Command::new("mount");
        mount.args(["-t", "ext4", "-o", "loop"]).args([image.path(), directory.path()]);
        for mut step in [format, mount] {
            let status = step.status()?;
            if !status.success() {
                return Err(io::Error::other(format!("cannot make an ext4 filesystem: {status}")));
            }
        }
        Ok(Self(directory))
    }

    /// Where it is mounted.
    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = mount::unmount(self.path(), UnmountFlags::DETACH);
    }
}
