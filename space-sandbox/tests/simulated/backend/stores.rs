//! The built-in storage and state store, with faults in front of them.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use space_sandbox::{
    Error, ErrorKind, Result, Size, StorageInfo,
    backend::{Directory, Document, Room, Shelf, Sqlite, StateStore, Storage, Volume},
};

use super::{Call, Faults};

/// It counts 1 MiB for each checkpoint and nothing else, so that tests can say what fits a budget.
#[derive(Debug)]
pub(crate) struct FaultyStorage {
    directory: Directory,
    info: StorageInfo,
    faults: Arc<Faults>,
    pub(crate) free: Mutex<Size>,
    pub(crate) can_measure: AtomicBool,
}

impl FaultyStorage {
    pub(crate) const CAPACITY: Size = Size::gib(100);

    pub(crate) fn open(root: &Path, faults: Arc<Faults>) -> Result<Self> {
        let mut info = StorageInfo::new("faulty");
        // Without them, the timeline would go by how long its checkpoints take.
        info.reflinks = true;
        let directory = Directory::open(root)?;
        Ok(Self { directory, info, faults, free: Self::CAPACITY.into(), can_measure: true.into() })
    }
}

#[async_trait]
impl Storage for FaultyStorage {
    fn info(&self) -> &StorageInfo {
        &self.info
    }

    fn path(&self, volume: &Volume) -> PathBuf {
        self.directory.path(volume)
    }

    async fn create(&self, volume: &Volume) -> Result<()> {
        self.faults.check(Call::CreateVolume).await?;
        self.directory.create(volume).await
    }

    async fn clone_file(&self, from: &File, to: &Path) -> Result<()> {
        self.directory.clone_file(from, to).await
    }

    async fn publish(&self, draft: &Volume, volume: &Volume) -> Result<()> {
        self.faults.check(Call::PublishVolume).await?;
        self.directory.publish(draft, volume).await
    }

    async fn remove(&self, volume: &Volume) -> Result<()> {
        self.faults.check(Call::RemoveVolume).await?;
        self.directory.remove(volume).await
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Volume>> {
        self.directory.list(shelf).await
    }

    async fn used(&self) -> Result<Size> {
        if !self.can_measure.load(Relaxed) {
            return Err(Error::new(ErrorKind::Unsupported, "this storage cannot measure itself"));
        }
        Ok(Size::mib(self.list(Shelf::Checkpoints).await?.len() as u64))
    }

    async fn room(&self) -> Option<Room> {
        Some(Room::new(*self.free.lock().unwrap(), Self::CAPACITY))
    }
}

#[derive(Debug)]
pub(crate) struct FaultyState {
    sqlite: Sqlite,
    faults: Arc<Faults>,
}

impl FaultyState {
    pub(crate) fn open(path: &Path, faults: Arc<Faults>) -> Result<Self> {
        Ok(Self { sqlite: Sqlite::open(path)?, faults })
    }
}

#[async_trait]
impl StateStore for FaultyState {
    async fn write(&self, document: Document) -> Result<()> {
        self.faults.check(Call::WriteState).await?;
        StateStore::write(&self.sqlite, document).await
    }

    async fn remove(&self, document: Document) -> Result<()> {
        self.faults.check(Call::RemoveState).await?;
        StateStore::remove(&self.sqlite, document).await
    }

    async fn list(&self, kind: &str) -> Result<Vec<Document>> {
        StateStore::list(&self.sqlite, kind).await
    }
}
