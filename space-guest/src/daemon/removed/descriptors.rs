//! Replaces descriptors of removed files. Those that have shared an offset go on sharing it.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType, Mode, OFlags},
    process::{Flock, FlockType},
};

use super::{Replacements, Tracee, about};
use crate::prepared::numbered;

/// Nothing tells whether two descriptors share an offset. So each open file is set to this plus its number.
const MARK: u64 = 1 << 60;

/// The new open files, and the descriptors that are to have each.
#[derive(Default)]
pub(super) struct Descriptions {
    files: Vec<File>,
    /// A process in `/proc`, a descriptor of that, and an index into `files`.
    uses: Vec<(PathBuf, u64, usize)>,
    /// For each removed FIFO a new one in memory, and an end that keeps what is in that.
    fifos: HashMap<u64, (tempfile::TempDir, File)>,
    /// The inodes of the removed files that have been met, and the first process that has each open.
    first_users: HashMap<u64, PathBuf>,
}

fn seek(tracee: &mut Tracee, descriptor: u64, offset: u64, from: i32) -> io::Result<u64> {
    tracee.call(libc::SYS_lseek, &[descriptor, offset, from.cast_unsigned().into()])
}

fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let once = OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC | OFlags::NOFOLLOW;
    Ok(rustix::fs::open(path, flags - once, Mode::empty())?.into())
}

fn is_locked(link: &Path) -> io::Result<bool> {
    let file = File::open(link)?;
    let whole = Flock::from(FlockType::WriteLock);
    Ok(file.try_lock().is_err() || rustix::process::fcntl_getlk(&file, &whole)?.is_some())
}

impl Descriptions {
    pub(super) fn find(
        tracees: &mut BTreeMap<i32, Tracee>,
        replacements: &Replacements,
    ) -> io::Result<Self> {
        let mut all = Self::default();
        let mut marked = Vec::new();
        let found = tracees.iter_mut().try_for_each(|(id, tracee)| {
            let mut moved = Vec::new();
            let found = all.add(tracee, replacements, &mut moved);
            marked.extend(moved.into_iter().map(|mark| (*id, mark)));
            found.map_err(about(*id))
        });
        for (id, (descriptor, offset)) in marked {
            tracees
                .get_mut(&id)
                .map(|it| seek(it, descriptor, offset, libc::SEEK_SET))
                .transpose()?;
        }
        found.map(|()| all)
    }

    /// `marked` gets each descriptor whose offset it has changed, with the real one.
    fn add(
        &mut self,
        tracee: &mut Tracee,
        replacements: &Replacements,
        marked: &mut Vec<(u64, u64)>,
    ) -> io::Result<()> {
        for (number, link) in numbered(tracee.path.join("fd")) {
            let Some(status) = replacements.removed(&link) else { continue };
            let first = self.first_users.entry(status.ino()).or_insert_with(|| tracee.path.clone());
            // A lock would stay behind on the old name. Only another process can tell.
            if *first != tracee.path && status.is_file() && is_locked(&link)? {
                return Err(io::Error::other("it shares one that is locked with another process"));
            }
            let descriptor = number.cast_unsigned().into();
            let flags = tracee.call(libc::SYS_fcntl, &[descriptor, libc::F_GETFL as u64])?;
            let flags = OFlags::from_bits_retain(flags.try_into().map_err(io::Error::other)?);
            let file = if status.is_dir() {
                replacements.directory.try_clone()?
            } else if status.file_type().is_fifo() {
                open(&self.fifo(tracee, &link, status.ino())?, flags)?
            } else if flags.contains(OFlags::PATH) {
                open(replacements.file(status.ino())?, flags)?
            } else {
                let offset = seek(tracee, descriptor, 0, libc::SEEK_CUR)?;
                if let Some(known) = offset.checked_sub(MARK).and_then(|it| it.try_into().ok()) {
                    self.uses.push((tracee.path.clone(), descriptor, known));
                    continue;
                }
                let mut file = open(replacements.file(status.ino())?, flags)?;
                file.seek(SeekFrom::Start(offset))?;
                seek(tracee, descriptor, MARK + self.files.len() as u64, libc::SEEK_SET)?;
                marked.push((descriptor, offset));
                file
            };
            self.uses.push((tracee.path.clone(), descriptor, self.files.len()));
            self.files.push(file);
        }
        Ok(())
    }

    /// The path of the FIFO that takes the place of the one at `link`, and has what was in that.
    fn fifo(&mut self, tracee: &Tracee, link: &Path, inode: u64) -> io::Result<PathBuf> {
        let is_epoll =
            |link: &Path| link.read_link().is_ok_and(|it| it == *"anon_inode:[eventpoll]");
        if numbered(tracee.path.join("fd")).iter().any(|(_, link)| is_epoll(link)) {
            return Err(io::Error::other("it may poll a FIFO that was removed"));
        }
        if let Some((directory, _)) = self.fifos.get(&inode) {
            return Ok(directory.path().join("fifo"));
        }
        let directory = tempfile::tempdir_in("/dev")?;
        let path = directory.path().join("fifo");
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
        let mut options = fs::OpenOptions::new();
        options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
        let mut old = options.open(link)?;
        let mut new = options.open(&path)?;
        rustix::pipe::fcntl_setpipe_size(&new, rustix::pipe::fcntl_getpipe_size(&old)?)?;
        let mut content = Vec::new();
        let _ = old.read_to_end(&mut content);
        // The old one gets it back, in case the rest fails.
        old.write_all(&content).and_then(|()| new.write_all(&content))?;
        self.fifos.insert(inode, (directory, new));
        Ok(path)
    }

    pub(super) fn replace(&self, tracee: &mut Tracee) -> io::Result<()> {
        let path = tracee.path.clone();
        for &(_, old, index) in self.uses.iter().filter(|(process, ..)| *process == path) {
            let flags = tracee.call(libc::SYS_fcntl, &[old, libc::F_GETFD as u64])?;
            let flags = if flags == 0 { 0 } else { libc::O_CLOEXEC as u64 };
            tracee.with_file(&self.files[index], |it, new| {
                it.call(libc::SYS_dup3, &[new, old, flags])
            })?;
        }
        Ok(())
    }
}
