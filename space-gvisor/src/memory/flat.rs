//! A save's pages as one file, which is how gVisor loads them.

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::SystemTime,
};

use rustix::fs::{MemfdFlags, SealFlags};
use space_core::{Result, blocking, lock};
use tokio::sync::OnceCell;

use super::{
    BATCH, Known, PAGE, hash,
    index::{self, Index, Place, segment_name},
};

/// Calls `take` with each piece of the save in `directory`, in order, and with the place of its first page.
pub(super) fn for_each_piece(
    directory: &Path,
    index: &Index,
    mut take: impl FnMut(Place, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut segments = HashMap::new();
    for segment in index.segments().into_keys() {
        segments.insert(segment, File::open(directory.join(segment_name(segment)))?);
    }
    let mut buffer = vec![0; BATCH as usize * PAGE];
    for run in &index.runs {
        for done in (0..run.pages).step_by(BATCH as usize) {
            let piece = &mut buffer[..BATCH.min(run.pages - done) as usize * PAGE];
            let page = run.first.page + done;
            segments[&run.first.segment].read_exact_at(piece, u64::from(page) * PAGE as u64)?;
            take(Place { page, ..run.first }, piece)?;
        }
    }
    Ok(())
}

#[derive(Debug)]
pub(super) struct Flat {
    pub(super) file: File,
    pub(super) index: Index,
    pub(super) known: Arc<Known>,
}

impl Flat {
    /// This blocks.
    fn read(directory: &Path, most: u64) -> Result<Self> {
        let index = Index::read(directory, most)?;
        let whole = match &index.runs[..] {
            [only] if only.first.page == 0 => {
                Some(directory.join(segment_name(only.first.segment)))
            }
            _ => None,
        };
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let mut file = match &whole {
            Some(segment) => File::open(segment)?,
            None => rustix::fs::memfd_create("pages", flags).map_err(std::io::Error::from)?.into(),
        };
        let mut known = Known::new();
        for_each_piece(directory, &index, |first, piece| {
            let pages = piece.chunks(PAGE).zip(first.page..);
            known.extend(pages.map(|(content, page)| (hash(content), Place { page, ..first })));
            if whole.is_none() { Ok(file.write_all(piece)?) } else { Ok(()) }
        })?;
        if whole.is_none() {
            // Several sentries may get it.
            let seals = SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK;
            rustix::fs::fcntl_add_seals(&file, seals).map_err(std::io::Error::from)?;
        }
        Ok(Self { file, index, known: known.into() })
    }
}

/// A template may be booted again under the same path.
type Key = (PathBuf, u64, SystemTime);

/// Lets the sandboxes that are restored from one checkpoint at once share its flat copy.
#[derive(Debug, Default)]
pub(crate) struct Flats(Mutex<HashMap<Key, Weak<OnceCell<Flat>>>>);

impl Flats {
    /// The cell that it returns is set.
    pub(super) async fn open(&self, directory: &Path, most: u64) -> Result<Arc<OnceCell<Flat>>> {
        let index = directory.join(index::FILE).metadata()?;
        let key = (directory.to_owned(), index.ino(), index.modified()?);
        let cell = {
            let mut all = lock(&self.0);
            all.retain(|_, cell| cell.strong_count() > 0);
            let cell = all.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(key, Arc::downgrade(&cell));
            cell
        };
        let directory = directory.to_owned();
        cell.get_or_try_init(|| blocking(move || Flat::read(&directory, most))).await?;
        Ok(cell)
    }
}
