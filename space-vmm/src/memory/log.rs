//! The pages in which a guest's memory differs from its base, packed in the order of their saving.
//!
//! A save appends what has changed. So with reflinks, a checkpoint shares all the rest with the one
//! before it, and the file does not fragment however scattered the guest's writes are.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use space_core::{Error, ErrorKind, Result, Storage, blocking};

use super::{PageNumber, Pages, offset_of, pages_in, read_places, remove_if_present, write_out};

const PAGES: &str = "pages";
/// The number of each page in [`PAGES`], in four bytes with the lowest first.
const INDEX: &str = "pages.index";
/// A log may have as many outdated pages as current ones, and 8 MiB more.
const SLACK: usize = 2048;

#[derive(Clone, Debug, Default)]
pub(super) struct Log {
    file: Option<Arc<File>>,
    /// Whether the file is the VM's own, and not that of the checkpoint which it started from.
    is_own: bool,
    /// Which page is at each place of the file.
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
        let file = File::open(pages)?;
        let length = file.metadata()?.len();
        let count = pages_in(length);
        if length > size
            || length != offset_of(count)
            || index.metadata()?.len() != 4 * u64::from(count)
        {
            return Err(damaged());
        }
        let index = fs::read(index)?;
        let index = Vec::from_iter(index.as_chunks().0.iter().copied().map(u32::from_le_bytes));
        if index.iter().any(|page| *page >= pages_in(size)) {
            return Err(damaged());
        }
        let places = index.iter().copied().zip(0..).collect();
        Ok(Self { file: Some(file.into()), is_own: false, index, places })
    }

    /// An empty log in a VM's directory. One that was there stays readable. This blocks.
    pub(super) fn create(directory: &Path) -> io::Result<Self> {
        let path = directory.join(PAGES);
        remove_if_present(&path)?;
        let file = File::options().read(true).write(true).create_new(true).open(path)?;
        Ok(Self { file: Some(file.into()), is_own: true, ..Self::default() })
    }

    /// The same log, in a file of a VM's directory that can be appended to.
    pub(super) async fn to_own(&self, directory: &Path, storage: &dyn Storage) -> Result<Self> {
        let path = directory.join(PAGES);
        match &self.file {
            Some(_) if self.is_own => Ok(self.clone()),
            Some(file) => {
                remove_if_present(&path)?;
                storage.clone_file(file, &path).await?;
                let file = File::options().read(true).write(true).open(path)?;
                Ok(Self { file: Some(file.into()), is_own: true, ..self.clone() })
            }
            None => Ok(Self::create(directory)?),
        }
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
    }

    /// Adds `pages` to a log of the VM's own. If that fails, any clone of this value is still right.
    /// This blocks.
    pub(super) fn append(mut self, pages: &[PageNumber], source: &impl Pages) -> io::Result<Self> {
        let file = self.file.clone().filter(|_| self.is_own).expect("the log is the VM's own");
        let mut end = pages_in((self.index.len() * super::PAGE) as u64);
        source.for_each_batch(pages, |batch, content| {
            file.write_all_at(content, offset_of(end))?;
            for page in batch {
                self.index.push(*page);
                self.places.insert(*page, end);
                end += 1;
            }
            Ok(())
        })?;
        // An append that failed may have left more.
        file.set_len(offset_of(end))?;
        write_out(&file).map(|()| self)
    }

    /// Writes it into the directory of a checkpoint. An empty one has no files.
    pub(super) async fn save(&self, checkpoint: &Path, storage: &dyn Storage) -> Result<()> {
        let Some(file) = self.file.as_ref().filter(|_| self.len() > 0) else { return Ok(()) };
        storage.clone_file(file, &checkpoint.join(PAGES)).await?;
        let index = Vec::from_iter(self.index.iter().flat_map(|page| page.to_le_bytes()));
        let path = checkpoint.join(INDEX);
        Ok(blocking(move || fs::write(path, index)).await?)
    }
}

impl Pages for Log {
    fn read(&self, pages: &[PageNumber], buffer: &mut [u8]) -> io::Result<()> {
        let places = Vec::from_iter(pages.iter().map(|page| self.places[page]));
        self.file.as_ref().map_or(Ok(()), |file| read_places(file, &places, buffer))
    }
}
