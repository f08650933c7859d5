//! Files that travel as compressed chunks, each named by the SHA-256 of its content.
//!
//! Memory and disks change in place, so chunks are cut at fixed offsets. An index says where each
//! belongs. The stored formats call an index with its chunks a parcel. The index is written last, so a
//! parcel that can be found is whole.

mod archive;
#[cfg(feature = "bucket")]
mod bucket;

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Mutex},
};

pub use archive::{ArchiveReader, ArchiveWriter};
use async_trait::async_trait;
#[cfg(feature = "bucket")]
pub use bucket::Bucket;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};
use space_core::{Digest, Error, ErrorKind, Name, Progress, Result, blocking, lock};

use crate::sparse;

/// In format 1, the memory of the built-in backends is all in one file.
const FORMAT: u32 = 2;
const MAX_CHUNK: u64 = 1 << 20;
/// Enough for 400 GiB of data that changes.
pub(crate) const MAX_INDEX: u64 = 256 << 20;
const CONCURRENCY: usize = 16;

/// Where parcels are kept, as objects under keys.
#[async_trait]
pub trait TransferStore: Send + Sync {
    /// The object under `key`, if there is one. One over `limit` bytes is an error.
    async fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>>;

    /// Whether there is an object under `key`.
    async fn has(&self, key: &str) -> Result<bool>;

    /// Stores an object in one step.
    async fn put(&self, key: &str, content: Vec<u8>) -> Result<()>;
}

/// Which chunks make up a file. The rest of it is zeros.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The length of the file.
    pub length: u64,
    chunk: u64,
    chunks: BTreeMap<u64, Digest>,
}

impl Layout {
    /// Reads a file. One that is `volatile` gets small chunks. This blocks.
    pub fn of(file: &File, volatile: bool) -> Result<Self> {
        Self::cut(file, if volatile { 128 << 10 } else { MAX_CHUNK })
    }

    fn cut(file: &File, chunk: u64) -> Result<Self> {
        let mut chunks = BTreeMap::new();
        for offset in sparse::blocks(file, chunk)? {
            chunks.extend(sparse::read(file, offset, chunk)?.map(|data| (offset, digest(&data))));
        }
        Ok(Self { length: file.metadata()?.len(), chunk, chunks })
    }

    /// The layout of `file`, given that this is the layout of `relative`. What they share through
    /// reflinks is not read. This blocks.
    #[cfg(feature = "postgres")]
    pub(crate) fn of_relative(&self, relative: &File, file: &File) -> Result<Self> {
        let Self { chunk, mut chunks, .. } = self.clone();
        let length = file.metadata()?.len();
        let mut suspects = sparse::unshared_blocks(relative, file, chunk)?;
        // The chunk in which the shorter one ends has another length in the longer.
        suspects.insert(length.min(self.length) / chunk * chunk);
        for offset in suspects {
            match sparse::read(file, offset, chunk)? {
                Some(data) => chunks.insert(offset, digest(&data)),
                None => chunks.remove(&offset),
            };
        }
        Ok(Self { length, chunk, chunks })
    }

    /// Clears each chunk of `file`, which has this layout, that is not the same in `wanted`. Returns
    /// the layout of the chunks that are left to write. This blocks.
    #[cfg(feature = "postgres")]
    pub(crate) fn prepare_for(&self, wanted: &Self, file: &File) -> Result<Self> {
        use rustix::fs::{FallocateFlags, fallocate};

        let is_common = |offset: &u64| {
            self.chunk == wanted.chunk && self.chunks.get(offset) == wanted.chunks.get(offset)
        };
        for offset in self.chunks.keys().filter(|offset| !is_common(offset)) {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(file, hole, *offset, self.chunk).map_err(std::io::Error::from)?;
        }
        file.set_len(wanted.length)?;
        let mut missing = wanted.clone();
        missing.chunks.retain(|offset, _| !is_common(offset));
        Ok(missing)
    }

    /// Whether `file` has this content. This blocks.
    pub fn describes(&self, file: &File) -> Result<bool> {
        Ok(Self::cut(file, self.chunk)? == *self)
    }

    /// Identifies the file's content.
    pub fn digest(&self) -> Digest {
        digest(&serde_json::to_vec(self).expect("numbers and text always encode"))
    }

    /// At most how many bytes of it are not zeros.
    pub fn data(&self) -> u64 {
        self.chunk * self.chunks.len() as u64
    }

    /// The offset, length and digest of each chunk.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = (u64, u64, Digest)> {
        self.chunks
            .iter()
            .map(|(offset, name)| (*offset, self.chunk.min(self.length - offset), *name))
    }

    pub(crate) fn is_sound(&self) -> bool {
        (4096..=MAX_CHUNK).contains(&self.chunk)
            && self.chunks.keys().all(|offset| *offset < self.length && offset % self.chunk == 0)
    }

    /// Makes the new file `path` from its chunks, each checked against its name.
    pub async fn receive(
        &self,
        store: &dyn TransferStore,
        path: &Path,
        progress: &Progress,
    ) -> Result<()> {
        let file = Arc::new(File::create_new(path)?);
        file.set_len(self.length)?;
        let task = format!("receiving {}", path.file_name().unwrap_or_default().display());
        let mut written = stream::iter(Vec::from_iter(self.chunks()))
            .map(|(offset, length, name)| {
                let file = file.clone();
                async move {
                    let packed = store.get(&chunk_key(name), 2 * MAX_CHUNK).await?;
                    let packed =
                        packed.ok_or_else(|| damaged(format!("the chunk {name} is missing")))?;
                    blocking(move || {
                        let data =
                            zstd::bulk::decompress(&packed, usize::try_from(length).unwrap_or(0))
                                .ok();
                        let data = data.filter(|data| digest(data) == name);
                        let data = data.ok_or_else(|| {
                            damaged(format!("the chunk {name} is damaged")).with_remedy(
                                "export again, or delete it from the bucket and push again",
                            )
                        })?;
                        Ok::<_, Error>(file.write_all_at(&data, offset)?)
                    })
                    .await
                }
            })
            .buffer_unordered(CONCURRENCY);
        let mut done = 0;
        while written.try_next().await?.is_some() {
            done += self.chunk;
            progress.report(&task, done, Some(self.data()));
        }
        Ok(())
    }
}

/// The index of a parcel: a description of type `T`, and its files by name.
#[derive(Debug, Serialize, Deserialize)]
pub struct TransferIndex<T> {
    /// What the files are.
    pub about: T,
    /// Where their chunks belong.
    pub files: BTreeMap<Name, Layout>,
}

impl<T: Serialize + DeserializeOwned> TransferIndex<T> {
    /// Reads the index `name`: a line with its format and digest, and then compressed JSON.
    pub async fn find(store: &dyn TransferStore, name: &Name) -> Result<Option<Self>> {
        let Some(stored) = store.get(&index_key(name), MAX_INDEX).await? else { return Ok(None) };
        let mut parts = stored.splitn(2, |byte| *byte == b'\n');
        let line = parts.next().unwrap_or_default();
        let packed = parts.next().unwrap_or_default();
        let line = String::from_utf8_lossy(line);
        let ["space-parcel", format, sum, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return Err(damaged("its index is damaged".into()));
        };
        if !(1..=FORMAT).any(|known| format == known.to_string()) {
            let message = format!(
                "it has format {:.20}, and this release reads up to {FORMAT}",
                format.escape_default().to_string()
            );
            return Err(
                Error::new(ErrorKind::Incompatible, message).with_remedy("use a newer release")
            );
        }
        let decode = || {
            let mut text = Vec::new();
            let unpacked =
                zstd::Decoder::new(packed).ok().filter(|_| digest(packed).to_string() == sum)?;
            std::io::copy(&mut std::io::Read::take(unpacked, MAX_INDEX), &mut text).ok()?;
            serde_json::from_slice::<Self>(&text)
                .ok()
                .filter(|it| it.files.values().all(Layout::is_sound))
        };
        decode().map(Some).ok_or_else(|| damaged("its index is damaged".into()))
    }

    /// Stores the chunks of `files` that the store lacks, and then this index as `name`. Returns how
    /// many bytes were sent.
    pub async fn send(
        &self,
        files: &BTreeMap<Name, Arc<File>>,
        store: &dyn TransferStore,
        name: &Name,
        progress: &Progress,
    ) -> Result<u64> {
        let seen = Mutex::new(HashSet::new());
        let send = async |file: Arc<File>, offset: u64, size: u64, name: Digest| {
            let is_new = lock(&seen).insert(name);
            if !is_new || store.has(&chunk_key(name)).await? {
                return Ok::<_, Error>(0);
            }
            let pack = move || {
                zstd::bulk::compress(&sparse::read(&file, offset, size)?.unwrap_or_default(), 3)
            };
            let packed = blocking(pack).await?;
            let length = packed.len() as u64;
            store.put(&chunk_key(name), packed).await.map(|()| length)
        };
        let mut sent = 0;
        let mut done = 0;
        let total = self.files.values().map(Layout::data).sum();
        for (file, layout) in &self.files {
            let chunks = stream::iter(layout.chunks.clone());
            let mut lengths = chunks
                .map(|(offset, name)| send(files[file].clone(), offset, layout.chunk, name))
                .buffer_unordered(CONCURRENCY);
            while let Some(length) = lengths.try_next().await? {
                (sent, done) = (sent + length, done + layout.chunk);
                progress.report("sending", done, Some(total));
            }
        }
        let packed = zstd::bulk::compress(&encode_index(self, MAX_INDEX)?, 3)?;
        let index =
            [format!("space-parcel {FORMAT} {}\n", digest(&packed)).as_bytes(), &packed].concat();
        sent += index.len() as u64;
        store.put(&index_key(name), index).await.map(|()| sent)
    }
}

/// What could not be read back is not stored.
pub(crate) fn encode_index(index: &impl Serialize, limit: u64) -> Result<Vec<u8>> {
    let text = serde_json::to_vec(index).map_err(std::io::Error::from)?;
    let refusal = format!("it has too much data: its index is over the limit of {limit} bytes");
    (text.len() as u64 <= limit).then_some(text).ok_or(Error::new(ErrorKind::InvalidInput, refusal))
}

fn digest(data: &[u8]) -> Digest {
    Digest::from_bytes(Sha256::digest(data).into())
}

fn chunk_key(digest: Digest) -> String {
    let hex = digest.hex();
    format!("chunks/{}/{hex}", &hex[..2])
}

fn index_key(name: &Name) -> String {
    format!("sandboxes/{name}")
}

pub(crate) fn damaged(message: String) -> Error {
    Error::new(ErrorKind::Corrupt, message)
}

fn too_large(key: &str, limit: u64) -> Error {
    damaged(format!("{key} is over the limit of {limit} bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_that_could_not_be_read_back_is_refused() {
        assert_eq!(encode_index(&[1, 2], 5).unwrap(), b"[1,2]");
        assert!(encode_index(&[1, 2], 4).unwrap_err().to_string().contains("too much data"));
    }
}
