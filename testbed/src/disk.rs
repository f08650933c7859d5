//! A small filesystem that a test may fill.

use std::{ffi::CString, io, path::Path};

use rustix::{
    mount::{self, MountFlags, MountPropagationFlags, UnmountFlags},
    thread::UnshareFlags,
};
use tempfile::TempDir;

/// A tmpfs, until this is dropped.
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

    /// It holds so many GiB.
    pub fn mount(gib: u32) -> io::Result<Self> {
        let directory = tempfile::tempdir()?;
        let options = CString::new(format!("size={gib}G"))?;
        mount::mount("tmpfs", directory.path(), "tmpfs", MountFlags::empty(), &*options)?;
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
