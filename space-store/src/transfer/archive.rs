//! A transfer store in one tar file.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use space_core::{Error, ErrorKind, Result, blocking, lock};
use tempfile::TempPath;

use super::{TransferStore, damaged, too_large};

/// An archive that is being written. Nothing is at its path until it is finished.
pub struct ArchiveWriter {
    builder: Arc<Mutex<tar::Builder<File>>>,
    draft: TempPath,
    path: PathBuf,
}

impl ArchiveWriter {
    /// Begins an archive that only its owner can read. It may replace another archive or an empty
    /// file, and nothing else. This blocks.
    pub fn create(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        if let Ok(old) = path.metadata() {
            if !old.is_file() {
                return Err(Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
            } else if old.len() > 0 && ArchiveReader::open(&path).is_err() {
                let message = "a file is there, and it is not an exported sandbox";
                return Err(Error::new(ErrorKind::AlreadyExists, message)
                    .with_remedy("choose another path, or delete that file"));
            }
        }
        let (file, draft) =
            tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?.into_parts();
        Ok(Self { builder: Arc::new(Mutex::new(tar::Builder::new(file))), draft, path })
    }

    /// Syncs it, and puts it in place of whatever is at its path. This blocks.
    pub fn finish(self) -> Result<()> {
        let mut builder = lock(&self.builder);
        builder.finish().and_then(|()| builder.get_ref().sync_all())?;
        self.draft.persist(&self.path).map_err(io::Error::from)?;
        Ok(File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()?)
    }
}

impl std::fmt::Debug for ArchiveWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ArchiveWriter").field(&self.path).finish()
    }
}

#[async_trait]
impl TransferStore for ArchiveWriter {
    async fn get(&self, _: &str, _: u64) -> Result<Option<Vec<u8>>> {
        Err(Error::new(ErrorKind::Unsupported, "an archive cannot be read while it is written"))
    }

    /// A parcel asks once for each chunk, and an archive holds one parcel.
    async fn has(&self, _: &str) -> Result<bool> {
        Ok(false)
    }

    async fn put(&self, key: &str, content: Vec<u8>) -> Result<()> {
        let builder = self.builder.clone();
        let key = key.to_owned();
        let mut header = tar::Header::new_ustar();
        header.set_mode(0o600);
        header.set_size(content.len() as u64);
        Ok(blocking(move || lock(&builder).append_data(&mut header, key, &content[..])).await?)
    }
}

/// An archive that is being read.
#[derive(Debug)]
pub struct ArchiveReader {
    file: Arc<File>,
    /// The offset and length of each object.
    objects: HashMap<Vec<u8>, (u64, u64)>,
}

impl ArchiveReader {
    /// Finds the objects in an archive. This blocks.
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            return Err(Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
        }
        let file = File::open(path)?;
        let mut objects = HashMap::new();
        let unsound = || damaged("it is cut short, damaged, or not an exported sandbox".into());
        for entry in tar::Archive::new(&file).entries_with_seek()?.raw(true) {
            let entry = entry.map_err(|_| unsound())?;
            let offset = entry.raw_file_position();
            let length = entry.size();
            if offset.saturating_add(length) > metadata.len() {
                return Err(unsound());
            }
            objects.insert(entry.path_bytes().into_owned(), (offset, length));
        }
        match objects.keys().any(|key| key.starts_with(b"sandboxes/")) {
            true => Ok(Self { file: Arc::new(file), objects }),
            false => Err(unsound()),
        }
    }
}

#[async_trait]
impl TransferStore for ArchiveReader {
    async fn get(&self, key: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let Some(&(offset, length)) = self.objects.get(key.as_bytes()) else { return Ok(None) };
        let length = usize::try_from(length).ok().filter(|_| length <= limit);
        let file = self.file.clone();
        let mut content = vec![0; length.ok_or_else(|| too_large(key, limit))?];
        Ok(blocking(move || file.read_exact_at(&mut content, offset).map(|()| Some(content)))
            .await?)
    }

    async fn has(&self, key: &str) -> Result<bool> {
        Ok(self.objects.contains_key(key.as_bytes()))
    }

    async fn put(&self, _: &str, _: Vec<u8>) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "an archive cannot be added to"))
    }
}
