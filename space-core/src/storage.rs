use std::{
    fmt,
    fs::File,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use schemars::JsonSchema;

use crate::{Error, ErrorKind, Result, Size};

/// Where disks and memory files live: flat directories of files, called volumes.
///
/// A volume starts as a writable draft on [`Shelf::Scratch`]. It is then either removed, or
/// published: from then on it is whole, durable and never changes.
///
/// A VMM may run as a user of its own, and is handed its files open. So keep other users out of the
/// directories, and let all read the files of a volume whose modes cannot be changed later.
#[async_trait]
pub trait Storage: fmt::Debug + Send + Sync {
    /// What this storage is and can do.
    fn info(&self) -> &StorageInfo;

    /// The directory that holds a volume's files, for as long as this storage is open.
    fn path(&self, volume: &Volume) -> PathBuf;

    /// Makes an empty, writable volume.
    async fn create(&self, volume: &Volume) -> Result<()>;

    /// Makes the new file `to` an independent copy of `from`, as cheaply as it can, keeping holes.
    ///
    /// `from` may belong to a volume that has been removed. Its file position may change.
    async fn clone_file(&self, from: &File, to: &Path) -> Result<()>;

    /// Keeps a file of a writable volume quick to clone, however scattered the writes to it were.
    ///
    /// It is called at every checkpoint, outside the pause, and a VM may be writing to the file.
    /// Content and modification time must not change.
    async fn defragment(&self, file: &File) {
        let _ = file;
    }

    /// Syncs `draft` and renames it to `volume` in one step that survives a power cut.
    ///
    /// If `volume` exists, this fails with [`ErrorKind::AlreadyExists`] and leaves both.
    async fn publish(&self, draft: &Volume, volume: &Volume) -> Result<()>;

    /// Removes a volume, if it exists, in one step. Its open files stay readable.
    async fn remove(&self, volume: &Volume) -> Result<()>;

    /// The volumes on a shelf, in any order.
    async fn list(&self, shelf: Shelf) -> Result<Vec<Volume>>;

    /// The disk that all volumes take, counting once what they share.
    async fn used(&self) -> Result<Size> {
        Err(Error::new(ErrorKind::Unsupported, "this storage cannot measure itself"))
    }

    /// How much more it can take. This is asked many times a second, so it must be quick. With
    /// `None`, only the filesystem of the home is watched.
    async fn room(&self) -> Option<Room> {
        None
    }

    /// Sets room aside for the writes of the next moments, if it cannot survive a full disk beneath
    /// it. This is called as often as [`room`](Self::room), and may overlap any other call.
    async fn reserve(&self) {}

    /// Returns once the room of all that was removed is free, as far as it can be.
    async fn release(&self) {}

    /// The same, as its runtime ends and leaves no VM. What was reserved goes back too.
    async fn close(&self) {}
}

/// The free space of a [`Storage`], or of the memory that VMs draw on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Room {
    /// What can still be written.
    pub free: Size,
    /// What it could hold if it were empty.
    pub capacity: Size,
    /// About how much [`Storage::release`] would give back.
    pub unreleased: Size,
}

impl Room {
    /// With nothing to release.
    pub fn new(free: Size, capacity: Size) -> Self {
        Self { free, capacity, unreleased: Size::bytes(0) }
    }

    /// The free space below which guests that write are paused: 1 GiB, or less of a small disk.
    pub fn floor(&self) -> Size {
        Size::bytes(self.capacity.as_bytes() / 16).min(Size::gib(1))
    }
}

/// The identity and capabilities of a [`Storage`].
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct StorageInfo {
    /// The kind of storage, such as `btrfs`.
    pub name: String,
    /// Whether a cloned file shares its blocks with the original.
    pub reflinks: bool,
}

impl StorageInfo {
    /// A storage with no optional capability. Set the other fields as they apply.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), reflinks: false }
    }
}

/// The groups that volumes are kept in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Shelf {
    /// Read-only root filesystems.
    Images,
    /// What templates have cached. It can be made again.
    Templates,
    /// Saved VMs.
    Checkpoints,
    /// Drafts and the files of running VMs. At start-up, what no sandbox claims is garbage.
    Scratch,
}

impl Shelf {
    /// Every shelf.
    pub const ALL: &[Self] = &[Self::Images, Self::Templates, Self::Checkpoints, Self::Scratch];

    /// A name for the shelf's directory.
    pub fn name(self) -> &'static str {
        match self {
            Self::Images => "images",
            Self::Templates => "templates",
            Self::Checkpoints => "checkpoints",
            Self::Scratch => "scratch",
        }
    }
}

/// The address of a volume in a [`Storage`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Volume {
    shelf: Shelf,
    key: String,
}

impl Volume {
    /// The volume `key` on `shelf`. A key has 1 to 128 ASCII letters, digits and `-`.
    pub fn new(shelf: Shelf, key: impl Into<String>) -> Result<Self> {
        let key = key.into();
        let legal = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if !legal || !(1..=128).contains(&key.len()) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{key:?} is not a volume key"),
            ));
        }
        Ok(Self { shelf, key })
    }

    /// The shelf that it is on.
    pub fn shelf(&self) -> Shelf {
        self.shelf
    }

    /// Its key on that shelf, safe as a file name.
    pub fn key(&self) -> &str {
        &self.key
    }
}

impl fmt::Display for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.shelf.name(), self.key)
    }
}
