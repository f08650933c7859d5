use std::{fmt, path::Path, time::SystemTime};

use async_trait::async_trait;

use crate::{Resources, Result, Size, Storage};

/// The writable disk of one VM.
///
/// By default the runtime keeps that as an ext4 image, and a backend need not implement this. One
/// that keeps a guest's files in another way names a [format](crate::IsolationInfo::disk_format),
/// and returns this from [`Machine::disk`](crate::Machine::disk).
#[async_trait]
pub trait Disk: fmt::Debug + Send + Sync {
    /// Writes the disk as the one new file `to`, which is in `storage`. The VM is paused.
    ///
    /// A later launch gets that file as its [`saved_disk`](crate::Launch::saved_disk). It must be no
    /// longer than the disk's size, and not empty.
    async fn save(&self, to: &Path, storage: &dyn Storage) -> Result<()>;

    /// Does what makes the next [`save`](Self::save) quicker, while the VM still runs.
    async fn before_save(&self, _storage: &dyn Storage) -> Result<()> {
        Ok(())
    }

    /// Tidies up after a [`save`](Self::save). The VM may be running again.
    async fn after_save(&self, _storage: &dyn Storage) {}

    /// Makes sure that what a power cut leaves of a new VM's disk can be
    /// [salvaged](crate::Isolation::salvage_disk).
    async fn make_durable(&self, _storage: &dyn Storage) -> Result<()> {
        Ok(())
    }

    /// When the guest last wrote to it. This is asked many times a second, so it must be quick.
    ///
    /// While it stays the same, the timeline saves no disk, and a full host does not pause the guest.
    fn modified(&self) -> Result<SystemTime>;

    /// How much of the host's disk it takes.
    fn used(&self) -> Result<Size>;
}

/// The request of [`Isolation::salvage_disk`](crate::Isolation::salvage_disk).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Salvage<'a> {
    /// The directory of the dead VM's [`Launch`](crate::Launch), maybe by another path.
    pub dir: &'a Path,
    /// The size that the VM had.
    pub resources: Resources,
    /// The new file to write, as [`Disk::save`] would.
    pub to: &'a Path,
    /// The storage that holds both.
    pub storage: &'a dyn Storage,
}

impl<'a> Salvage<'a> {
    /// A request with these parts.
    pub fn new(
        dir: &'a Path,
        resources: Resources,
        to: &'a Path,
        storage: &'a dyn Storage,
    ) -> Self {
        Self { dir, resources, to, storage }
    }
}
