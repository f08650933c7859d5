//! A VM's memory as the last saved file and the pages that have changed since.
//!
//! During the pause the changed pages go to a sparse file in RAM. Afterwards they are written onto
//! a clone of the last file. They are forgotten only once that has worked, so a failed save costs
//! nothing but itself.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path, sync::Arc};

use rustix::fs::MemfdFlags;
use space_core::{Context, Result, Storage, blocking};
use vmm_sys_util::seek_hole::SeekHole;

pub(crate) const PAGE: usize = 4096;
/// How much is read or written at once.
pub(crate) const BATCH: usize = 256 * PAGE;

pub(crate) fn file_in_ram(name: &str) -> io::Result<File> {
    Ok(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?.into())
}

#[derive(Debug)]
pub(crate) struct Memory {
    size: u64,
    /// `None` stands for zeros.
    baseline: Option<Arc<File>>,
    pub(crate) changes: Arc<File>,
    /// Whether a hole in `changes` can be as small as a page. Huge pages would blur the changes.
    exact: bool,
    /// Whether dirty-page tracking is unreliable, so that the next capture must write every page.
    lost: bool,
}

impl Memory {
    pub(crate) fn new(size: u64, baseline: Option<File>, mut changes: File) -> io::Result<Self> {
        changes.set_len(0).and_then(|()| changes.set_len(size))?;
        changes.write_all_at(&[1], 0)?;
        let exact = changes.seek_hole(0)? == Some(PAGE as u64);
        let baseline = baseline.map(Arc::new);
        let changes = Arc::new(changes);
        let memory = Self { size, baseline, changes, exact, lost: false };
        memory.clear_changes().map(|()| memory)
    }

    /// For a VMM whose record of changed pages began at a file that is no longer known.
    pub(crate) fn lost(self) -> Self {
        Self { lost: true, ..self }
    }

    fn clear_changes(&self) -> io::Result<()> {
        self.changes.set_len(0).and_then(|()| self.changes.set_len(self.size))
    }

    /// Returns whether this capture must write every page. An unfinished capture may have reset the
    /// VMM's dirty-page log, so it forces the next one to be full.
    pub(crate) fn begin_capture(&mut self) -> bool {
        let whole = std::mem::replace(&mut self.lost, true) || !self.exact;
        if whole {
            self.baseline = None;
        }
        whole
    }

    pub(crate) fn end_capture(&mut self) {
        self.lost = false;
    }

    /// Writes the memory, as last captured, to the new file `path`.
    pub(crate) async fn save(&mut self, storage: &dyn Storage, path: &Path) -> Result<()> {
        let failed = || "cannot save the VM's memory";
        if let Some(baseline) = self.baseline.clone() {
            // Reports a write to the baseline that failed after the last save had returned.
            let checked = blocking(move || baseline.sync_data().map(|()| baseline)).await;
            let baseline = checked.inspect_err(|_| self.lost = true).context(failed)?;
            storage.clone_file(&baseline, path).await?;
            storage.defragment(&File::open(path).context(failed)?).await;
        }
        let changes = self.changes.try_clone()?;
        let path = path.to_owned();
        let size = self.size;
        let onto_zeros = self.baseline.is_none();
        let merge = move || {
            let file = File::options().read(true).write(true).create_new(onto_zeros).open(path)?;
            file.set_len(size)?;
            merge(changes, &file, size, onto_zeros).map(|()| file)
        };
        self.baseline = Some(Arc::new(blocking(merge).await.context(failed)?));
        Ok(self.clear_changes()?)
    }
}

fn merge(mut changes: File, onto: &File, size: u64, onto_zeros: bool) -> io::Result<()> {
    let mut buffer = vec![0; BATCH];
    let mut end = 0;
    while let Some(start) = changes.seek_data(end)?.filter(|start| *start < size) {
        end = changes.seek_hole(start)?.unwrap_or(size).min(size);
        for at in (start..end).step_by(BATCH) {
            let batch = &mut buffer[..usize::try_from(end - at).map_or(BATCH, |n| n.min(BATCH))];
            changes.read_exact_at(batch, at)?;
            write_pages(onto, at, batch, |_, page| !onto_zeros || page != [0; PAGE])?;
        }
    }
    Ok(())
}

/// Writes those pages of `data`, which belongs at `offset`, that are `wanted`. Neighbours go together.
pub(crate) fn write_pages(
    file: &File,
    offset: u64,
    data: &[u8],
    mut wanted: impl FnMut(u64, &[u8]) -> bool,
) -> io::Result<()> {
    let mut run = 0;
    for (at, page) in (0..).step_by(PAGE).zip(data.chunks(PAGE)) {
        if !wanted(offset + at as u64, page) {
            file.write_all_at(&data[run..at], offset + run as u64)?;
            run = at + page.len();
        }
    }
    file.write_all_at(&data[run..], offset + run as u64)
}
