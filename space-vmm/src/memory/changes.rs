//! The pages that captures have taken and that no save has stored yet.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use vmm_sys_util::seek_hole::SeekHole;

use super::{PAGE, PageNumber, Pages, offset_of, pages_in, read_places};

/// A sparse file in RAM, with each changed page at its own offset.
#[derive(Clone, Debug)]
pub(crate) struct Changes {
    pub(crate) file: Arc<File>,
    size: u64,
    /// Whether a hole can be as small as a page. With huge pages, only a whole capture is right.
    pub(crate) is_exact: bool,
}

impl Changes {
    /// Empties `file`, for a guest with `size` bytes of memory.
    pub(crate) fn new(mut file: File, size: u64) -> io::Result<Self> {
        file.set_len(0).and_then(|()| file.set_len(size))?;
        file.write_all_at(&[1], 0)?;
        let is_exact = file.seek_hole(0)? == Some(PAGE as u64);
        let changes = Self { file: file.into(), size, is_exact };
        changes.clear().map(|()| changes)
    }

    pub(super) fn clear(&self) -> io::Result<()> {
        self.file.set_len(0).and_then(|()| self.file.set_len(self.size))
    }

    /// The pages that it has, in order.
    pub(super) fn list(&self) -> io::Result<Vec<PageNumber>> {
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
        self.file.write_all_at(content, offset_of(first))
    }
}

impl Pages for Changes {
    fn read(&self, pages: &[PageNumber], buffer: &mut [u8]) -> io::Result<()> {
        read_places(&self.file, pages, buffer)
    }
}
