//! Every file of a sandbox's disk, to compare with another's.

use std::{collections::BTreeMap, path::Path};

use bytes::Bytes;
use space_core::Result;
use space_protocol::message::{Entry, FileCall};

use super::{Change, ChangeKind, Files};
use crate::guest::call::os_string;

/// The metadata of every file of a disk.
#[derive(Debug)]
pub struct Snapshot(BTreeMap<Bytes, Entry>);

/// A directory's times and size follow from its content, which is compared by itself.
fn differ(old: &Entry, new: &Entry) -> bool {
    let is_directory = old.mode & 0o170_000 == 0o040_000;
    if is_directory { (old.mode, old.owner) != (new.mode, new.owner) } else { old != new }
}

impl Snapshot {
    /// Reads it from a guest.
    pub async fn take(files: &Files) -> Result<Self> {
        let entries = files.entries(Path::new("/"), FileCall::Survey).await?;
        Ok(Self(entries.into_iter().map(|entry| (entry.name.clone(), entry)).collect()))
    }

    /// The files that differ in `later`, in order of path.
    pub fn changes_to(mut self, later: Self) -> Vec<Change> {
        let mut changes = BTreeMap::new();
        for (path, new) in later.0 {
            match self.0.remove(&path) {
                None => changes.insert(path, ChangeKind::Created),
                Some(old) if differ(&old, &new) => changes.insert(path, ChangeKind::Modified),
                Some(_) => None,
            };
        }
        changes.extend(self.0.into_keys().map(|path| (path, ChangeKind::Removed)));
        changes
            .into_iter()
            .map(|(path, kind)| Change { path: os_string(&path).into(), kind, cause: None })
            .collect()
    }
}
