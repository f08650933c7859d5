//! What a sandbox has saved before, with which its next checkpoint shares files where there are no reflinks.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use space_core::Name;

use super::{Checkpoints, Manifest};
use crate::{
    record::{Record, Saved},
    vm::{DISK, Previous},
    volumes::template_volume,
};

/// The directories of a sandbox's latest checkpoint and of its head, in that order. They may be removed
/// at any time, which only makes the next checkpoint larger.
#[derive(Debug, Default)]
pub(crate) struct Relatives(Vec<PathBuf>);

impl Checkpoints {
    /// Those that are on this host. With reflinks none is needed.
    pub(crate) fn relatives(&self, record: &Record) -> Relatives {
        if self.volumes.storage.info().reflinks {
            return Relatives::default();
        }
        let latest = record.latest.as_ref().map(|it| Saved::Checkpoint(it.checkpoint));
        let volume = |saved| match saved {
            Saved::Checkpoint(id) => self.catalog.pin(id)?.volume().ok(),
            Saved::Template(key) => template_volume(key).ok(),
        };
        let volumes = latest.into_iter().chain(record.head.map(|it| it.saved)).filter_map(volume);
        Relatives(volumes.map(|it| self.volumes.path(&it)).filter(|it| it.exists()).collect())
    }
}

impl Relatives {
    /// The disk that was saved last.
    pub(crate) fn disk(&self) -> Option<PathBuf> {
        self.0.first().map(|directory| directory.join(DISK))
    }

    /// What a capture can build on. One with `memory` must neither pass damage on, nor hide it in a new file.
    pub(crate) async fn previous(&self, memory: bool) -> Previous {
        let mut is_memory_damaged = false;
        if let Some(head) = self.0.last().filter(|_| memory)
            && let Err(error) =
                async { Manifest::read(head).await?.verify_memory(head).await }.await
        {
            tracing::warn!(%error, "the next checkpoint of its sandbox saves all memory anew");
            is_memory_damaged = true;
        }
        Previous { disk: self.disk(), is_memory_damaged }
    }

    /// The checksum that one of them has of the file `name` in `directory`, if both are one file.
    /// This blocks.
    pub(super) fn checksum(&self, directory: &Path, name: &Name) -> Option<String> {
        let inode = |directory: &Path| Some(directory.join(name.as_str()).metadata().ok()?.ino());
        let own = inode(directory)?;
        let mut sharers = self.0.iter().filter(|it| inode(it) == Some(own));
        sharers.find_map(|it| Manifest::read_blocking(it).ok()?.checksum_of(name))
    }
}
