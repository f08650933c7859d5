//! Pieces of files, and reading them with a digest and progress.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use serde::de::DeserializeOwned;
use sha2::{Digest as _, Sha256};
use space_core::{Context, Digest, Error, ErrorKind, Progress, Result};

pub(super) const MAX_DOCUMENT: u64 = 8 << 20;

/// A range of a file. Each clone reads it from where the original was.
#[derive(Clone, Debug)]
pub(super) struct Blob {
    pub(super) file: Arc<File>,
    pub(super) at: u64,
    pub(super) left: u64,
}

impl Blob {
    pub(super) fn open(path: &Path) -> Result<Self> {
        File::open(path).and_then(Self::whole).context(|| format!("cannot open {}", path.display()))
    }

    pub(super) fn whole(file: File) -> io::Result<Self> {
        Ok(Self { left: file.metadata()?.len(), at: 0, file: file.into() })
    }

    pub(super) fn verified(self, expected: Digest) -> Result<Self> {
        Hashed::new(self.clone()).finish().and_then(|actual| check(actual, expected)).map(|()| self)
    }

    pub(super) fn document(self) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        self.take(MAX_DOCUMENT + 1).read_to_end(&mut text)?;
        Ok(text)
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = usize::try_from(self.left).unwrap_or(usize::MAX).min(buffer.len());
        let count = self.file.read_at(&mut buffer[..most], self.at)?;
        self.at += count as u64;
        self.left -= count as u64;
        Ok(count)
    }
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, text: &[u8]) -> Result<T> {
    let damaged =
        Error::new(ErrorKind::Corrupt, format!("its {what} is damaged, or over 8 MiB long"));
    serde_json::from_slice(text).map_err(|error| damaged.caused_by(error))
}

pub(super) fn check(actual: Digest, expected: Digest) -> Result<()> {
    match actual == expected {
        true => Ok(()),
        false => Err(Error::new(
            ErrorKind::Corrupt,
            format!("its digest is {actual}, and should be {expected}"),
        )),
    }
}

pub(super) fn digest_of(data: impl AsRef<[u8]>) -> Digest {
    Digest::from_bytes(Sha256::digest(data).into())
}

pub(super) struct Hashed<R>(R, Sha256);

impl<R: Read> Hashed<R> {
    pub(super) fn new(input: R) -> Self {
        Self(input, Sha256::new())
    }

    /// Reads the rest, and returns the digest of it all.
    pub(super) fn finish(mut self) -> Result<Digest> {
        io::copy(&mut io::BufReader::with_capacity(256 << 10, &mut self), &mut io::sink())?;
        Ok(Digest::from_bytes(self.1.finalize().into()))
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(&buffer[..*count]))
    }
}

/// Reports progress as it is read.
pub(super) struct Metered<R> {
    pub(super) input: R,
    pub(super) task: String,
    pub(super) done: u64,
    pub(super) total: Option<u64>,
    pub(super) progress: Progress,
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.done += count as u64;
        self.progress.report(&self.task, self.done, self.total);
        Ok(count)
    }
}
