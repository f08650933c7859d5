//! A guest's memory, as the host saves it and gives it back.
//!
//! Two files share no page cache, even where they share blocks. So a line of checkpoints keeps one
//! [base](base) for as long as it can, which all of its VMs map, and each checkpoint adds a [log](log)
//! of the pages that differ. A restore writes those into the VMM before the guest runs. Once the log
//! has many neighbouring pages, they are [folded](fold) into a new base.

mod base;
mod changes;
mod compare;
mod fold;
mod image;
mod log;
mod mapping;
pub(crate) mod prefetch;
mod staging;
#[cfg(test)]
mod tests;

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, MemfdFlags};

pub(crate) use self::{
    base::{Base, BaseIdentity, Bases},
    changes::{Changes, Writer},
    compare::Comparer,
    image::{Image, Restored, Siblings},
    mapping::{GuestMemory, may_write_to_children, peak_resident},
    staging::{ON_DISK, Staging},
};

pub(crate) const PAGE: usize = 4096;
/// How many pages are read or written at once.
const BATCH: usize = 64;

/// A page's place in a guest's memory, counted in pages.
pub(crate) type PageNumber = u32;

/// Where something that is counted in pages begins, in bytes.
fn offset_of(page: PageNumber) -> u64 {
    u64::from(page) * PAGE as u64
}

/// How many whole pages `bytes` are. No guest has more than fit.
pub(crate) fn pages_in(bytes: u64) -> PageNumber {
    PageNumber::try_from(bytes / PAGE as u64).unwrap_or(PageNumber::MAX)
}

/// Splits sorted pages into runs of neighbours.
fn runs(pages: &[PageNumber]) -> impl Iterator<Item = &[PageNumber]> {
    pages.chunk_by(|a, b| a + 1 == *b)
}

/// Something that has the content of some pages.
trait Pages {
    /// Fills `buffer` with `pages`, one after the other. It has each of them.
    fn read(&self, pages: &[PageNumber], buffer: &mut [u8]) -> io::Result<()>;

    /// Hands `pages` to `take` with their content, a few at a time.
    fn for_each_batch(
        &self,
        pages: &[PageNumber],
        mut take: impl FnMut(&[PageNumber], &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; BATCH * PAGE];
        pages.chunks(BATCH).try_for_each(|batch| {
            let content = &mut buffer[..batch.len() * PAGE];
            self.read(batch, content)?;
            take(batch, content)
        })
    }
}

/// Reads the pages of `file` at `places`, each run of neighbours in one call.
fn read_places(file: &File, places: &[PageNumber], mut buffer: &mut [u8]) -> io::Result<()> {
    for run in runs(places) {
        let (content, rest) = buffer.split_at_mut(run.len() * PAGE);
        std::os::unix::fs::FileExt::read_exact_at(file, content, offset_of(run[0]))?;
        buffer = rest;
    }
    Ok(())
}

pub(crate) fn file_in_ram(name: &str) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

/// A path to an open file, which may have no name any more.
pub(crate) fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Gives an open file another name. That fails once it has lost its last one.
fn link(file: &File, to: &Path) -> io::Result<()> {
    Ok(rustix::fs::linkat(CWD, path_of(file), CWD, to, AtFlags::SYMLINK_FOLLOW)?)
}

/// Writes a file's dirty pages out, and reports any that could not be. A later reflink or hard link
/// would not. Unlike `fsync`, this does not make the file durable, which is left to the publishing.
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

/// Removes a file of a VM's directory, if there is one.
pub(crate) fn remove_if_present(path: &Path) -> io::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
