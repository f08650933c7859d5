//! The pages in which a guest's memory differs from its base, packed in the order of their saving.
//!
//! A save appends what has changed. So with reflinks, a checkpoint shares all the rest with the one
//! before it, and the file does not fragment however scattered the guest's writes are. Without reflinks
//! each save begins another file, called a segment, and checkpoints share the earlier ones through hard links.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use space_core::{Error, ErrorKind, Result, Storage, blocking};

use super::{
    PAGE, PageNumber, Pages, link, offset_of, pages_in, read_places, remove_if_present, write_out,
};

/// The first segment. The next are `pages.1`, `pages.2` and so on.
const PAGES: &str = "pages";
/// The number of each page in the segments, in four bytes with the lowest first.
const INDEX: &str = "pages.index";
/// A log may have as many outdated pages as current ones, and 8 MiB more.
const SLACK: usize = 2048;
/// A log with this many segments is packed anew.
const MAX_SEGMENTS: usize = 32;

#[derive(Clone, Debug)]
struct Segment {
    file: Arc<File>,
    /// The place of its first page in the whole log.
    start: PageNumber,
}

fn segment_path(directory: &Path, number: usize) -> PathBuf {
    directory.join(if number == 0 { PAGES.into() } else { format!("{PAGES}.{number}") })
}

impl Segment {
    /// Makes the new file `to` with its content. Only with reflinks may either be written afterwards.
    async fn share(&self, to: &Path, storage: &dyn Storage) -> Result<()> {
        if !storage.info().reflinks && link(&self.file, to).is_ok() {
            return Ok(());
        }
        storage.clone_file(&self.file, to).await
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Log {
    /// Only the last may be empty.
    segments: Vec<Segment>,
    /// Whether those are the VM's own, and not those of the checkpoint which it started from.
    is_own: bool,
    /// Which page is at each place of the segments.
    index: Vec<PageNumber>,
    /// The last place of each page.
    places: BTreeMap<PageNumber, PageNumber>,
}

impl Log {
    pub(super) fn is_in(checkpoint: &Path) -> io::Result<bool> {
        checkpoint.join(PAGES).try_exists()
    }

    /// Opens the log of a checkpoint, which may be an import, for a guest of `size` bytes. This blocks.
    pub(super) fn open(checkpoint: &Path, size: u64) -> Result<Self> {
        let damaged = || Error::new(ErrorKind::Corrupt, "the log of changed pages is damaged");
        let [index, pages] = [INDEX, PAGES].map(|name| checkpoint.join(name));
        match (index.try_exists()?, pages.try_exists()?) {
            (false, false) => return Ok(Self::default()),
            (true, true) => {}
            _ => return Err(damaged()),
        }
        let mut segments = Vec::new();
        let mut length = 0;
        let paths = (0..MAX_SEGMENTS).map(|number| segment_path(checkpoint, number));
        for path in paths.take_while(|path| path.exists()) {
            let file = Arc::new(File::open(path)?);
            let start = pages_in(length);
            length += file.metadata()?.len();
            if length > size || length != offset_of(pages_in(length)) {
                return Err(damaged());
            }
            segments.push(Segment { file, start });
        }
        if index.metadata()?.len() != 4 * u64::from(pages_in(length)) {
            return Err(damaged());
        }
        let index = fs::read(index)?;
        let index = Vec::from_iter(index.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        if index.iter().any(|page| *page >= pages_in(size)) {
            return Err(damaged());
        }
        let places = index.iter().copied().zip(0..).collect();
        Ok(Self { segments, is_own: false, index, places })
    }

    /// An empty log in a VM's directory. One that was there stays readable. This blocks.
    pub(super) fn create(directory: &Path) -> io::Result<Self> {
        for number in 0..MAX_SEGMENTS {
            remove_if_present(&segment_path(directory, number))?;
        }
        Self { is_own: true, ..Self::default() }.with_new_segment(directory)
    }

    fn with_new_segment(mut self, directory: &Path) -> io::Result<Self> {
        let start = self.end();
        self.segments.retain(|segment| segment.start < start);
        let path = segment_path(directory, self.segments.len());
        remove_if_present(&path)?;
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        self.segments.push(Segment { file: file.into(), start });
        Ok(self)
    }

    /// The same log, in files of a VM's directory, of which the last can be appended to.
    pub(super) async fn to_own(&self, directory: &Path, storage: &dyn Storage) -> Result<Self> {
        let has_reflinks = storage.info().reflinks;
        let mut own = Self { is_own: true, ..self.clone() };
        for (number, segment) in own.segments.iter_mut().enumerate().filter(|_| !self.is_own) {
            let path = segment_path(directory, number);
            remove_if_present(&path)?;
            segment.share(&path, storage).await?;
            segment.file = File::options().read(true).write(has_reflinks).open(path)?.into();
        }
        match has_reflinks && !own.segments.is_empty() {
            true => Ok(own),
            false => Ok(own.with_new_segment(directory)?),
        }
    }

    /// The place after its last page.
    fn end(&self) -> PageNumber {
        pages_in((self.index.len() * PAGE) as u64)
    }

    /// How many different pages it has.
    pub(super) fn len(&self) -> usize {
        self.places.len()
    }

    pub(super) fn has(&self, page: PageNumber) -> bool {
        self.places.contains_key(&page)
    }

    /// Its pages, in order.
    pub(super) fn pages(&self) -> impl Iterator<Item = PageNumber> {
        self.places.keys().copied()
    }

    /// Its pages, in the order in which they are quickest to read.
    pub(super) fn pages_as_stored(&self) -> Vec<PageNumber> {
        let current =
            self.index.iter().zip(0..).filter(|(page, place)| self.places[page] == *place);
        current.map(|(page, _)| *page).collect()
    }

    /// Whether `added` more pages would make it too long for one with `current` different ones.
    pub(super) fn would_overflow(&self, added: usize, current: usize, size: u64) -> bool {
        self.index.len() + added > (2 * current + SLACK).min(pages_in(size) as usize)
            || self.segments.len() >= MAX_SEGMENTS
    }

    /// Adds `pages` to a log of the VM's own. If that fails, any clone of this value is still right.
    /// This blocks.
    pub(super) fn append(mut self, pages: &[PageNumber], source: &impl Pages) -> io::Result<Self> {
        let last = self.segments.last().filter(|_| self.is_own).cloned();
        let Segment { file, start } = last.expect("the log is the VM's own");
        let mut end = self.end();
        source.for_each_batch(pages, |batch, content| {
            file.write_all_at(content, offset_of(end - start))?;
            for page in batch {
                self.index.push(*page);
                self.places.insert(*page, end);
                end += 1;
            }
            Ok(())
        })?;
        // An append that failed may have left more.
        file.set_len(offset_of(end - start))?;
        write_out(&file).map(|()| self)
    }

    /// Writes it into the directory of a checkpoint. An empty one has no files.
    pub(super) async fn save(&self, checkpoint: &Path, storage: &dyn Storage) -> Result<()> {
        if self.len() == 0 {
            return Ok(());
        }
        for (number, segment) in self.segments.iter().filter(|it| it.start < self.end()).enumerate()
        {
            segment.share(&segment_path(checkpoint, number), storage).await?;
        }
        let index = Vec::from_iter(self.index.iter().flat_map(|page| page.to_le_bytes()));
        let path = checkpoint.join(INDEX);
        Ok(blocking(move || fs::write(path, index)).await?)
    }
}

impl Pages for Log {
    fn read(&self, pages: &[PageNumber], mut buffer: &mut [u8]) -> io::Result<()> {
        let segment_of = |place: &_| self.segments.partition_point(|it| it.start <= *place) - 1;
        let places = Vec::from_iter(pages.iter().map(|page| self.places[page]));
        for places in places.chunk_by(|a, b| segment_of(a) == segment_of(b)) {
            let Segment { file, start } = &self.segments[segment_of(&places[0])];
            let (content, rest) = buffer.split_at_mut(places.len() * PAGE);
            read_places(file, &Vec::from_iter(places.iter().map(|it| it - start)), content)?;
            buffer = rest;
        }
        Ok(())
    }
}
