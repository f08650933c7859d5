//! The memory in a checkpoint.
//!
//! gVisor writes all its pages at each save, one after another, so that a page seldom keeps its offset. They are
//! therefore known by their content. A save adds one segment with the pages that are new, and an index of where
//! each page is. It shares its other segments with the save before, as hard links or reflinks.

mod flat;
mod index;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::{self, BufWriter, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use space_core::{Error, ErrorKind, Result, Size, Storage, blocking};

pub(crate) use self::flat::Flats;
use self::index::{Index, Place, segment_name};

const PAGE: usize = 4096;
/// How many pages are moved at a time.
const BATCH: u32 = 64;
/// Once a save uses this many, the next one stores the pages of the smaller half again.
const MAX_SEGMENTS: usize = 12;

/// The place of a page with each hash. A guest that finds a collision harms only its own memory.
type Known = HashMap<u128, Place>;

fn hash(page: &[u8]) -> u128 {
    twox_hash::XxHash3_128::oneshot(page)
}

/// Gives `to` the content of `from`, which never changes.
async fn share(from: &Path, to: &Path, storage: Option<&dyn Storage>) -> Result<()> {
    match (fs::hard_link(from, to), storage) {
        (Err(_), Some(storage)) => storage.clone_file(&File::open(from)?, to).await,
        (linked, _) => Ok(linked?),
    }
}

/// The pages of a sandbox's last save, whose segments are in its own directory.
#[derive(Clone, Debug)]
pub(crate) struct Pages {
    directory: PathBuf,
    /// The most that a save may have.
    most: u64,
    index: Index,
    known: Arc<Known>,
}

impl Pages {
    /// None yet, for a sentry that has at most `memory`.
    pub(crate) fn new(directory: &Path, memory: Size) -> Self {
        let most = memory.as_bytes() / PAGE as u64;
        Self { directory: directory.into(), most, index: Index::default(), known: Arc::default() }
    }

    /// Takes over those of `checkpoint`. Returns them as one file, and what keeps that for others to use.
    pub(crate) async fn load(
        &mut self,
        checkpoint: &Path,
        flats: &Flats,
        storage: Option<&dyn Storage>,
    ) -> Result<(File, impl Send + use<>)> {
        let cell = flats.open(checkpoint, self.most).await?;
        let flat = cell.get().expect("it has been opened");
        for name in flat.index.segments().into_keys().map(segment_name) {
            share(&checkpoint.join(&name), &self.directory.join(&name), storage).await?;
        }
        self.index = flat.index.clone();
        self.known = flat.known.clone();
        Ok((flat.file.try_clone()?, cell))
    }

    /// Has the next save build on nothing.
    pub(crate) fn forget(&mut self) {
        self.known = Arc::default();
    }

    /// The segments that the next save may use: not those that are half outdated, and not too many.
    fn reusable(&self) -> io::Result<BTreeSet<u32>> {
        let mut segments = Vec::new();
        for (segment, used) in self.index.segments() {
            let length = self.directory.join(segment_name(segment)).metadata()?.len();
            segments.extend((2 * used * PAGE as u64 >= length).then_some((used, segment)));
        }
        segments.sort_unstable();
        let dropped = if segments.len() >= MAX_SEGMENTS { MAX_SEGMENTS / 2 } else { 0 };
        Ok(segments[dropped..].iter().map(|(_, segment)| *segment).collect())
    }

    /// The pages after a new save, which is read from `source`. These stay valid until those are
    /// [saved](Self::save). This blocks.
    pub(crate) fn receive(&self, mut source: impl Read) -> Result<Self> {
        let reusable = self.reusable()?;
        let mut numbers = 0..;
        let segment = numbers.find(|it| !self.directory.join(segment_name(*it)).exists());
        let mut next = Place { segment: segment.unwrap_or_default(), page: 0 };
        let file = File::create_new(self.directory.join(segment_name(next.segment)))?;
        let mut file = BufWriter::with_capacity(1 << 20, file);
        let mut index = Index::default();
        let mut known = Known::with_capacity(self.known.len());
        let mut batch = Vec::with_capacity(BATCH as usize * PAGE);
        let mut count = 0;
        while source.by_ref().take(u64::from(BATCH) * PAGE as u64).read_to_end(&mut batch)? > 0 {
            count += u64::from(BATCH);
            if batch.len() % PAGE != 0 || count > self.most + u64::from(BATCH) {
                return Err(Error::new(ErrorKind::VmFailed, "gVisor's pages make no sense"));
            }
            for page in batch.chunks(PAGE) {
                let hash = hash(page);
                let old = self.known.get(&hash).filter(|it| reusable.contains(&it.segment));
                let place = old.copied().unwrap_or(next);
                if old.is_none() {
                    file.write_all(page)?;
                    next.page += 1;
                }
                index.push(place);
                known.insert(hash, place);
            }
            batch.clear();
        }
        file.flush()?;
        Ok(Self { directory: self.directory.clone(), most: self.most, index, known: known.into() })
    }

    /// Removes the segments that it does not use from the sandbox's directory. This blocks.
    pub(crate) fn remove_unused(&self) -> io::Result<()> {
        let used = BTreeSet::from_iter(self.index.segments().into_keys().map(segment_name));
        for entry in fs::read_dir(&self.directory)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name.starts_with("segment.") && !used.contains(&name) {
                fs::remove_file(self.directory.join(name))?;
            }
        }
        Ok(())
    }

    /// Writes them into the directory of a checkpoint.
    pub(crate) async fn save(&self, checkpoint: &Path, storage: &dyn Storage) -> Result<()> {
        for name in self.index.segments().into_keys().map(segment_name) {
            share(&self.directory.join(&name), &checkpoint.join(&name), Some(storage)).await?;
        }
        self.index.write(checkpoint)
    }
}

/// Writes the pages of `checkpoint` into `to` as one segment that has nothing else. Returns false if they are.
pub(crate) async fn compact(checkpoint: &Path, to: &Path) -> Result<bool> {
    let checkpoint = checkpoint.to_owned();
    let to = to.to_owned();
    blocking(move || {
        let old = Index::read(&checkpoint, u32::MAX.into())?;
        if let [only] = &old.runs[..] {
            let length = checkpoint.join(segment_name(only.first.segment)).metadata()?.len();
            if length == old.pages() * PAGE as u64 {
                return Ok(false);
            }
        }
        let mut file = BufWriter::new(File::create_new(to.join(segment_name(0)))?);
        flat::for_each_piece(&checkpoint, &old, |_, piece| Ok(file.write_all(piece)?))?;
        file.flush()?;
        let mut new = Index::default();
        (0..).zip(0..old.pages()).for_each(|(page, _)| new.push(Place { segment: 0, page }));
        new.write(&to).map(|()| true)
    })
    .await
}
