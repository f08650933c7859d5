use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use space_core::{Error, ErrorKind, Result};
use space_protocol::message::{Entry, FileCall, Reply};

use super::{Files, about};
use crate::guest::call::{Target, os_string, unexpected_reply};

/// The most memory that one listing takes: enough for about two million files.
const MAX_LISTING: usize = 256 << 20;

/// What kind of thing a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A device, a FIFO or a socket.
    Other,
}

/// What is known of a file in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// Its name in its directory. It never has a slash.
    pub name: OsString,
    /// What it is.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written.
    pub modified: SystemTime,
    /// Where it leads, if it is a symbolic link.
    pub target: Option<PathBuf>,
    /// Its extended attributes below `user.`, without that prefix, [if asked for](Files::with_attributes).
    pub attributes: BTreeMap<String, Vec<u8>>,
}

fn metadata(entry: Entry) -> Result<Metadata> {
    // Callers will join these names to paths of their own.
    if entry.name.contains(&b'/') || entry.name == ".." {
        return Err(unexpected_reply());
    }
    let seconds = Duration::from_secs(entry.modified.0.unsigned_abs());
    let nanos = entry.modified.1;
    let whole = if entry.modified.0 < 0 {
        UNIX_EPOCH.checked_sub(seconds)
    } else {
        UNIX_EPOCH.checked_add(seconds)
    };
    Ok(Metadata {
        name: os_string(&entry.name),
        kind: match entry.mode & 0o170_000 {
            0o100_000 => FileKind::File,
            0o040_000 => FileKind::Directory,
            0o120_000 => FileKind::Symlink,
            _ => FileKind::Other,
        },
        size: entry.size,
        mode: entry.mode & 0o7777,
        uid: entry.owner.0,
        gid: entry.owner.1,
        modified: whole
            .and_then(|time| time.checked_add(Duration::from_nanos(nanos.into())))
            .unwrap_or(UNIX_EPOCH),
        target: entry.target.map(|target| os_string(&target).into()),
        attributes: entry
            .attributes
            .into_iter()
            .map(|(name, value)| (name, value.into()))
            .collect(),
    })
}

impl Files {
    /// What is known of a file, or of the one that it links to.
    pub async fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.stat(path.as_ref(), true).await
    }

    /// What is known of a file or of a symbolic link itself.
    pub async fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.stat(path.as_ref(), false).await
    }

    /// Whether there is a file or a directory at `path`.
    pub async fn exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        // Connect first, so that `NotFound` for a removed sandbox is not mistaken for a missing file.
        let files = Self { target: Target::Vm(self.target.guest().await?), ..self.clone() };
        match files.metadata(path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    async fn stat(&self, path: &Path, follow: bool) -> Result<Metadata> {
        match self.call("look at", path, FileCall::Stat { follow }).await? {
            (_, Reply::Entries(mut entries)) => {
                metadata(entries.pop().ok_or_else(unexpected_reply)?)
            }
            _ => Err(unexpected_reply()),
        }
    }

    /// What is in a directory of up to about two million files, in order of name.
    pub async fn list(&self, path: impl AsRef<Path>) -> Result<Vec<Metadata>> {
        let entries = self.entries(path.as_ref(), FileCall::List).await?;
        let mut files = entries.into_iter().map(metadata).collect::<Result<Vec<_>>>()?;
        files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    pub(super) async fn entries(&self, path: &Path, call: FileCall) -> Result<Vec<Entry>> {
        let (mut call, mut reply) = self.call("list", path, call).await?;
        let mut files = Vec::new();
        let mut bytes = 0;
        while let Reply::Entries(entries) = reply {
            for entry in entries {
                bytes += size_of::<Entry>()
                    + entry.name.len()
                    + entry.target.as_ref().map_or(0, |it| it.len());
                for (name, value) in &entry.attributes {
                    bytes += size_of::<(String, bytes::Bytes)>() + name.len() + value.len();
                }
                files.push(entry);
            }
            if bytes > MAX_LISTING {
                return Err(about(
                    Error::new(ErrorKind::InvalidInput, "it has too many files"),
                    "list",
                    path,
                ));
            }
            reply = call.reply().await.map_err(|error| about(error, "list", path))?;
        }
        Ok(files)
    }
}
