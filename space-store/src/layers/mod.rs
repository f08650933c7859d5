//! Saves a disk as its difference from the last one, where there are no reflinks.
//!
//! A saved disk is a sparse file, such as `disk`, under the layers `disk.1`, `disk.2` and so on. None of
//! them ever changes, so checkpoints share them through hard links, and yet none depends on another.
//! No VMM says what it has written, so the difference is found by reading both disks.

mod layer;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use space_core::{Result, Size, Storage, blocking};

use self::layer::{Layer, LayerWriter};
use crate::sparse;

/// How much is compared at once.
const CHUNK: usize = 128 << 10;
/// A disk with this many files has some of them merged at its next save.
const MAX_FILES: usize = 16;
/// A saved disk may take twice as much room as the disk itself, and this much more.
const SLACK: u64 = 16 << 20;

/// A saved disk, whose files are open.
#[derive(Debug)]
pub struct LayeredDisk {
    path: PathBuf,
    length: u64,
    base: File,
    /// The lowest first.
    layers: Vec<Layer>,
}

/// The path of a disk's file, where its base has the number 0.
fn numbered(path: &Path, number: usize) -> PathBuf {
    if number == 0 { path.into() } else { path.with_extension(number.to_string()) }
}

fn room_taken(file: &File) -> io::Result<u64> {
    Ok(file.metadata()?.blocks() * 512)
}

/// How many files of a saved disk, which have these `sizes`, the next save builds on. The disk now
/// takes `live` bytes.
fn files_to_keep(sizes: &[u64], live: u64) -> usize {
    if sizes.iter().sum::<u64>() > 2 * live + SLACK {
        0
    } else if sizes.len() < MAX_FILES {
        sizes.len()
    } else {
        // A file stays while it is larger than all after it, so a large one is rarely written again.
        let is_larger = |at: &usize| sizes[*at] > sizes[at + 1..].iter().sum();
        (0..MAX_FILES * 3 / 4).rfind(is_larger).map_or(0, |at| at + 1)
    }
}

impl LayeredDisk {
    /// Opens the disk whose base is at `path`. This blocks.
    pub fn open(path: &Path) -> Result<Self> {
        let base = File::open(path)?;
        let length = base.metadata()?.len();
        let mut layers = Vec::new();
        loop {
            match File::open(numbered(path, layers.len() + 1)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                file => layers.push(Layer::open(file?, length)?),
            }
        }
        Ok(Self { path: path.into(), length, base, layers })
    }

    /// Saves `live` as the new disk `to`, which shares what it can with the one at `previous`. That
    /// need not be an ancestor, nor even exist. Writes to `live` meanwhile may be missed.
    pub async fn save(
        live: &File,
        previous: Option<PathBuf>,
        to: &Path,
        storage: &dyn Storage,
    ) -> Result<()> {
        let file = live.try_clone()?;
        let path = to.to_owned();
        let build_on_previous = move || {
            let previous = previous.and_then(|path| Self::open(&path).ok());
            if previous.map_or(Ok(0), |it| it.link_for(&file, &path))? == 0 {
                return Ok(false);
            }
            Self::open(&path)?.catch_up(&file).map(|()| true)
        };
        match blocking(build_on_previous).await? {
            true => Ok(()),
            false => storage.clone_file(live, to).await,
        }
    }

    /// Links those of its files as the disk `to` that are of use for saving `live`, and counts them.
    fn link_for(&self, live: &File, to: &Path) -> io::Result<usize> {
        if live.metadata()?.len() != self.length {
            return Ok(0);
        }
        let sizes = self.files().map(room_taken).collect::<io::Result<Vec<_>>>()?;
        let link = |n: &usize| fs::hard_link(numbered(&self.path, *n), numbered(to, *n)).is_ok();
        Ok((0..files_to_keep(&sizes, room_taken(live)?)).take_while(link).count())
    }

    /// Adds a layer of what is different in `live`, if anything is. This blocks.
    pub fn catch_up(self, live: &File) -> Result<()> {
        let mut chunks = self.chunks()?;
        chunks.extend(sparse::blocks(live, CHUNK as u64)?);
        let mut writer = LayerWriter::new(numbered(&self.path, self.layers.len() + 1));
        let [mut old, mut new] = [vec![0; CHUNK], vec![0; CHUNK]];
        for offset in chunks {
            let old = self.read(offset, &mut old)?;
            let new = &mut new[..old.len()];
            live.read_exact_at(new, offset)?;
            writer.add_difference(offset, old, new)?;
        }
        Ok(writer.finish()?)
    }

    /// Writes its content as the one new file `to`.
    pub async fn flatten(self, to: &Path, storage: &dyn Storage) -> Result<()> {
        storage.clone_file(&self.base, to).await?;
        if !self.has_layers() {
            return Ok(());
        }
        let file = File::options().write(true).open(to)?;
        Ok(blocking(move || self.layers.iter().try_for_each(|it| it.apply_to(&file))).await?)
    }

    /// Whether its base alone is not the whole disk.
    pub fn has_layers(&self) -> bool {
        !self.layers.is_empty()
    }

    /// How large the disk is for a guest.
    pub fn size(&self) -> Size {
        Size::bytes(self.length)
    }

    /// The room that its files take, shared or not.
    pub fn used(&self) -> io::Result<Size> {
        self.files().map(room_taken).sum::<io::Result<u64>>().map(Size::bytes)
    }

    /// Whether both have the same content. This blocks.
    pub fn is_same_as(&self, other: &Self) -> io::Result<bool> {
        if self.length != other.length {
            return Ok(false);
        }
        let mut suspects = sparse::unshared_blocks(&self.base, &other.base, CHUNK as u64)?;
        suspects.extend(self.layers.iter().chain(&other.layers).flat_map(Layer::chunks));
        let [mut one, mut another] = [vec![0; CHUNK], vec![0; CHUNK]];
        for offset in suspects {
            if self.read(offset, &mut one)? != other.read(offset, &mut another)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn files(&self) -> impl Iterator<Item = &File> {
        [&self.base].into_iter().chain(self.layers.iter().map(|layer| &layer.file))
    }

    /// The offsets of the chunks that may have anything but zeros.
    fn chunks(&self) -> io::Result<BTreeSet<u64>> {
        let in_layers = self.layers.iter().flat_map(Layer::chunks);
        Ok(sparse::blocks(&self.base, CHUNK as u64)?.into_iter().chain(in_layers).collect())
    }

    /// Reads as much into `buffer` as the disk has from `offset` on.
    fn read<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let left = usize::try_from(self.length.saturating_sub(offset)).unwrap_or(usize::MAX);
        let length = buffer.len().min(left);
        let buffer = &mut buffer[..length];
        self.base.read_exact_at(buffer, offset)?;
        self.layers.iter().try_for_each(|layer| layer.read_over(offset, buffer))?;
        Ok(buffer)
    }
}
