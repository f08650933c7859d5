//! Moves processes off files that have been removed, as gVisor cannot save a process that uses one.
//!
//! The file server gives each such file a new name in the private directory. With all processes stopped, each
//! of their descriptors, mappings, programs and working directories is then replaced from inside, by `ptrace`.

mod descriptors;
mod mappings;
mod tracee;

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use rustix::{
    fs::{CWD, FileType, Mode},
    mount::{MountFlags, UnmountFlags},
};

use self::{
    descriptors::Descriptions,
    tracee::{Stopped, Tracee},
};
use crate::prepared::numbered;

const SUFFIX: &str = " (deleted)";
/// How long the others stay stopped, should the host never kill this process.
const HOLD: Duration = Duration::from_secs(2);
/// A process that waits for its `vfork` cannot be stopped.
const ATTEMPTS: u32 = 20;

/// What takes the place of each removed file.
struct Replacements {
    /// The device of the root.
    device: u64,
    /// By inode number.
    files: HashMap<u64, PathBuf>,
    /// For each removed directory: an empty one that leads nowhere, and takes no file.
    directory: File,
}

impl Replacements {
    fn new(private: &Path, xattr: &str) -> io::Result<Self> {
        // A new name has a cache of its own, which must find what was written to the old one's.
        rustix::fs::syncfs(File::open(private)?)?;
        let mut names = vec![0; 1 << 16];
        let length = rustix::fs::getxattr(private, xattr, &mut names[..])?;
        // A change has gVisor forget which names it has seen there.
        let marker = private.join("marker");
        rustix::fs::mknodat(CWD, &marker, FileType::Fifo, Mode::empty(), 0)?;
        fs::remove_file(marker)?;
        let mut files = HashMap::new();
        for name in String::from_utf8_lossy(&names[..length]).split_whitespace() {
            files.insert(private.join(name).metadata()?.ino(), private.join(name));
        }
        let directory = dead_end()?;
        Ok(Self { device: private.metadata()?.dev(), files, directory })
    }

    fn file(&self, inode: u64) -> io::Result<&Path> {
        let path = self.files.get(&inode).map(PathBuf::as_path);
        path.ok_or_else(|| io::Error::other("it is no regular file"))
    }

    /// The status of what a link in `/proc` leads to, if that has been removed from the root.
    fn removed(&self, link: &Path) -> Option<fs::Metadata> {
        let path = link.read_link().ok()?;
        let status = link.metadata().ok()?;
        (status.dev() == self.device && is_removed(&path, status.ino())).then_some(status)
    }
}

/// `path` is what `/proc` shows for a file. One that has not been removed may be named like that too.
fn is_removed(path: &Path, inode: u64) -> bool {
    path.to_string_lossy().ends_with(SUFFIX)
        && !path.symlink_metadata().is_ok_and(|named| named.ino() == inode)
}

/// The root of a read-only filesystem that is mounted nowhere.
fn dead_end() -> io::Result<File> {
    let place = tempfile::tempdir_in("/dev")?;
    rustix::mount::mount("none", place.path(), "tmpfs", MountFlags::RDONLY, None)?;
    let directory = File::open(&place);
    rustix::mount::unmount(place.path(), UnmountFlags::DETACH)?;
    directory
}

/// The whole life of the process that does this.
pub(crate) fn run(private: &Path, xattr: &str) {
    let mut outcome = Err(io::ErrorKind::WouldBlock.into());
    for _ in 0..ATTEMPTS {
        outcome =
            Stopped::all().and_then(|stopped| move_all(&stopped, private, xattr).map(|()| stopped));
        if !outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            break;
        }
        thread::sleep(Duration::from_millis(10));
    }
    match outcome {
        Ok(_stopped) => {
            // SAFETY: nothing writes to standard error from here on.
            unsafe { libc::close(libc::STDERR_FILENO) };
            thread::sleep(HOLD);
        }
        Err(error) => _ = write!(io::stderr(), "{error}"),
    }
}

fn move_all(stopped: &Stopped, private: &Path, xattr: &str) -> io::Result<()> {
    let replacements = Replacements::new(private, xattr)?;
    let mut tracees = BTreeMap::new();
    for (id, path) in numbered("/proc") {
        let links = numbered(path.join("fd")).into_iter().map(|(_, link)| link);
        let mut links = links.chain(["exe", "cwd"].map(|name| path.join(name)));
        if links.any(|link| replacements.removed(&link).is_some())
            || !mappings::removed(&path, replacements.device).is_empty()
        {
            tracees.insert(id, Tracee::new(stopped, id).map_err(about(id))?);
        }
    }
    let descriptions = Descriptions::find(&mut tracees, &replacements)?;
    for (id, tracee) in &mut tracees {
        let mut replace = || {
            descriptions.replace(tracee)?;
            mappings::replace(tracee, &replacements)?;
            if replacements.removed(&tracee.path.join("cwd")).is_some() {
                tracee.with_file(&replacements.directory, |it, fd| {
                    it.call(libc::SYS_fchdir, &[fd])
                })?;
            }
            match replacements.removed(&tracee.path.join("exe")) {
                Some(program) => {
                    tracee.set_program(&File::open(replacements.file(program.ino())?)?)
                }
                None => Ok(()),
            }
        };
        replace().map_err(about(*id))?;
    }
    Ok(())
}

fn about(process: i32) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let name = fs::read_to_string(format!("/proc/{process}/comm")).unwrap_or_default();
        io::Error::new(error.kind(), format!("{} (process {process}): {error}", name.trim()))
    }
}
