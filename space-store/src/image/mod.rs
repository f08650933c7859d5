//! Root filesystems: imported once, stored by digest, and shared by every VM that uses them.

mod archive;
mod erofs;
mod tree;

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use sha2::{Digest as _, Sha256};
use space_core::{Context, Digest, ErrorKind, Progress, Result, Shelf, Storage, Volume, blocking};

use crate::Draft;

const FILE: &str = "root.erofs";
/// A file that changed this recently could change again without its timestamps showing it.
const SETTLED: Duration = Duration::from_secs(2);

/// A read-only root filesystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// The digest of what it was made from.
    pub digest: Digest,
    /// The EROFS file.
    pub path: PathBuf,
}

/// The images in a storage.
#[derive(Clone, Debug)]
pub struct Images {
    storage: Arc<dyn Storage>,
    cache: PathBuf,
}

impl Images {
    /// `cache` is a directory for the digests of files already read. It may be deleted at any time.
    pub fn new(storage: Arc<dyn Storage>, cache: PathBuf) -> Self {
        Self { storage, cache }
    }

    /// The image with this digest, if it is stored.
    pub fn get(&self, digest: Digest) -> Option<Image> {
        let path = self.storage.path(&volume(digest).ok()?).join(FILE);
        path.exists().then_some(Image { digest, path })
    }

    /// Imports a root filesystem from a tar archive, plain or compressed.
    pub async fn import_tar(&self, path: &Path, progress: &Progress) -> Result<Image> {
        let imported = self.import(path, progress).await;
        imported.map_err(|error| error.during(format!("cannot import {}", path.display())))
    }

    async fn import(&self, path: &Path, progress: &Progress) -> Result<Image> {
        let source = path.to_owned();
        let file = blocking(|| File::open(source)).await?;
        let metadata = file.metadata()?;
        let note = fingerprint(&metadata).map(|name| self.cache.join(name));
        let known = note.as_ref().and_then(|note| fs::read_to_string(note).ok()?.parse().ok());
        if let Some(image) = known.and_then(|digest| self.get(digest)) {
            return Ok(image);
        }

        let draft = Draft::create(&self.storage).await?;
        let task = format!("importing {}", path.display());
        let total = metadata.is_file().then_some(metadata.len());
        let mut input =
            Metered { file, hash: Sha256::new(), done: 0, total, task, progress: progress.clone() };
        let output = draft.path().join(FILE);
        let written = blocking(move || {
            let mut writer = erofs::Writer::new(File::create_new(output)?)?;
            let mut tree = tree::Tree::new();
            archive::unpack(&mut input, &mut tree, &mut writer)?;
            writer.finish(&tree)?;
            Ok(Digest::from_bytes(input.hash.finalize().into()))
        });
        let digest = match written.await {
            Ok(digest) => digest,
            Err(error) => {
                draft.discard().await;
                return Err(error);
            }
        };
        match draft.publish_if(Ok(()), &volume(digest)?).await {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        if let Some(note) = note {
            fs::create_dir_all(&self.cache)
                .and_then(|()| fs::write(note, digest.to_string()))
                .context(|| "cannot note its digest")?;
        }
        Ok(Image { digest, path: self.storage.path(&volume(digest)?).join(FILE) })
    }
}

/// The key carries the version of the image format.
fn volume(digest: Digest) -> Result<Volume> {
    Volume::new(Shelf::Images, format!("v1-{}", digest.hex()))
}

/// A name that changes whenever the file does.
fn fingerprint(file: &fs::Metadata) -> Option<String> {
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec().try_into().ok()?);
    (file.is_file() && (UNIX_EPOCH + changed).elapsed().ok()? > SETTLED)
        .then(|| format!("{}-{}-{}-{}", file.dev(), file.ino(), file.len(), changed.as_nanos()))
}

/// Hashes a file and reports progress as it is read.
struct Metered {
    file: File,
    hash: Sha256,
    done: u64,
    total: Option<u64>,
    task: String,
    progress: Progress,
}

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.hash.update(&buffer[..count]);
        self.done += count as u64;
        self.progress.report(&self.task, self.done, self.total);
        Ok(count)
    }
}
