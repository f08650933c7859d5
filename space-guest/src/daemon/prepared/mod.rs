//! What the daemon does in place of a boot, where gVisor has prepared its root.

pub(crate) mod closes;
pub(crate) mod memory;
pub(crate) mod private;

use std::{
    convert::Infallible,
    fs::{self, File},
    io,
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::mount::MountPropagationFlags;
use space_guest::prepared::RUNNING_DAEMON;

use crate::{Result, boot, identity::IdentityFiles};

/// Returns the private directory, and the identity files.
pub(crate) fn enter(private: &Path) -> Result<(File, IdentityFiles)> {
    if !Path::new(RUNNING_DAEMON).exists() {
        // With this at its start, glibc would abort, as `/proc/self/exe` is no path yet.
        boot::mount("proc", "proc", "/proc", boot::SAFE, c"")?;
        move_into_memory()?;
    }
    // The root's listing lacks it, so it can be found by name only for as long as it is open.
    let directory = File::open(private)?;
    for entry in fs::read_dir(private)? {
        let path = entry?.path();
        let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    }
    // A command with a terminal has mounts of its own, which are to differ only in `/dev`.
    rustix::mount::mount_change("/", MountPropagationFlags::SHARED)?;
    let identity = IdentityFiles::mount(Path::new("/dev"), Path::new("/"))?;
    closes::keep_sending(&directory)?;
    // A workload that fills memory may also keep the daemon's main thread busy.
    std::thread::Builder::new().spawn(memory::watch)?;
    Ok((directory, identity))
}

/// Runs a copy of the daemon, which a checkpoint then has. It could not have a file of the host.
fn move_into_memory() -> io::Result<Infallible> {
    let mut copy = File::options().write(true).create_new(true).mode(0o500).open(RUNNING_DAEMON)?;
    io::copy(&mut File::open("/proc/self/exe")?, &mut copy)?;
    drop(copy);
    Err(Command::new(RUNNING_DAEMON).arg0("space-guestd").args(std::env::args_os().skip(1)).exec())
}

/// Sends it to every process but the daemon.
pub(crate) fn signal_all(signal: i32) {
    // SAFETY: the call takes no pointer. It fails only if there is no other process.
    unsafe { libc::kill(-1, signal) };
}

/// The entries of a directory of `/proc` that are numbers.
pub(crate) fn numbered(directory: impl AsRef<Path>) -> Vec<(i32, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|it| Some((it.file_name().to_str()?.parse().ok()?, it.path()))).collect()
}
