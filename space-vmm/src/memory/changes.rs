//! The pages that captures have taken and that no save has stored yet.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
};

use space_core::lock;
use vmm_sys_util::seek_hole::SeekHole;

use super::{PAGE, PageNumber, Pages, offset_of, pages_in, read_places, runs};

/// Who writes the pages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Writer {
    /// Only the holes of the file tell which pages it has not written.
    Vmm,
    Runtime,
}

/// A sparse file, with each changed page at its own offset.
#[derive(Clone, Debug)]
pub(crate) struct Changes {
    pub(crate) file: Arc<File>,
    size: u64,
    /// The pages that the runtime has written. `None` if a VMM writes them.
    written: Option<Arc<Mutex<Vec<PageNumber>>>>,
    /// Whether it can tell each page that it has from one that it lacks. If not, only a whole capture is right.
    pub(crate) is_exact: bool,
}

/// Whether a page that was never written is sure to be a hole of `file`. It is not with huge pages, nor
/// on a filesystem that allocates ahead, as XFS and ext4 may.
fn has_exact_holes(file: &mut File) -> io::Result<bool> {
    let kind = rustix::fs::fstatfs(&file)?.f_type;
    file.write_all_at(&[1], 0)?;
    let is_known = kind == libc::TMPFS_MAGIC || kind == libc::BTRFS_SUPER_MAGIC;
    Ok(is_known && file.seek_hole(0)? == Some(PAGE as u64))
}

impl Changes {
    /// Empties `file`, for a guest with `size` bytes of memory.
    pub(crate) fn new(mut file: File, size: u64, writer: Writer) -> io::Result<Self> {
        file.set_len(0).and_then(|()| file.set_len(size))?;
        let written = (writer == Writer::Runtime).then(Arc::default);
        let is_exact = written.is_some() || has_exact_holes(&mut file)?;
        let changes = Self { file: file.into(), size, written, is_exact };
        changes.clear().map(|()| changes)
    }

    /// An empty one in `file`, for the same guest and writer.
    pub(super) fn like(&self, file: File) -> io::Result<Self> {
        Self::new(
            file,
            self.size,
            if self.written.is_some() { Writer::Runtime } else { Writer::Vmm },
        )
    }

    /// Adds its pages to `other`, and empties itself. This blocks.
    pub(super) fn move_to(&self, other: &Self) -> io::Result<()> {
        for run in runs(&self.list()?) {
            self.for_each_batch(run, |pages, content| other.write(pages[0], content))?;
        }
        self.clear()
    }

    pub(super) fn clear(&self) -> io::Result<()> {
        self.written.iter().for_each(|written| *lock(written) = Vec::new());
        self.file.set_len(0).and_then(|()| self.file.set_len(self.size))
    }

    /// The pages that it has, in order.
    pub(super) fn list(&self) -> io::Result<Vec<PageNumber>> {
        if let Some(written) = &self.written {
            let mut pages = lock(written);
            pages.sort();
            pages.dedup();
            return Ok(pages.clone());
        }
        let mut file = self.file.try_clone()?;
        let mut pages = Vec::new();
        let mut end = 0;
        while let Some(start) = file.seek_data(end)?.filter(|start| *start < self.size) {
            end = file.seek_hole(start)?.unwrap_or(self.size).min(self.size);
            pages.extend(pages_in(start)..pages_in(end));
        }
        Ok(pages)
    }

    /// Stores neighbouring pages, of which `first` is the lowest.
    pub(super) fn write(&self, first: PageNumber, content: &[u8]) -> io::Result<()> {
        self.file.write_all_at(content, offset_of(first))?;
        let pages = first..first + pages_in(content.len() as u64);
        self.written.iter().for_each(|written| lock(written).extend(pages.clone()));
        Ok(())
    }
}

impl Pages for Changes {
    fn read(&self, pages: &[PageNumber], buffer: &mut [u8]) -> io::Result<()> {
        read_places(&self.file, pages, buffer)
    }
}
