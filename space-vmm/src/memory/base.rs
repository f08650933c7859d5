//! The memory files that VMMs map, and which of them have the same content.
//!
//! Each checkpoint has its own reflink of its base, so it depends on no other. Those have the same
//! id, and a VM maps whichever of them is open already, as that one is in the page cache.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, Mutex, Weak},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use space_core::{Error, ErrorKind, Result, Shelf, Storage, Volume, blocking, lock, random};

use super::{PageNumber, link, pages_in, remove_if_present, write_out};

/// The name of a base in a checkpoint.
pub(super) const MEMORY: &str = "memory";
/// Its id. By this name no import has one, so none can pass its memory off as another's.
const ID: &str = "memory-id.local";
/// Its name in the directory of a VM, where a hard link works.
pub(super) const LINK: &str = "base";

/// Says that two files have the same content. It cannot be guessed.
pub(super) type Id = [u8; 16];

/// A sparse file of a guest's whole memory, which never changes.
#[derive(Debug)]
pub(crate) struct Base {
    /// Open for reading only. It may have no name.
    pub(crate) file: File,
    pub(crate) identity: BaseIdentity,
    /// How many of its pages are not holes.
    pub(super) data: PageNumber,
}

/// Which content a base has, and which file it is. Its device would not tell: Btrfs gives the number of
/// a removed subvolume to the next, even while a file in it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BaseIdentity {
    #[serde(with = "hex")]
    pub(super) id: Id,
    inode: u64,
    /// No VMM may set this time.
    modified: SystemTime,
}

impl Base {
    fn new(file: File, id: Id) -> io::Result<Self> {
        let status = file.metadata()?;
        let identity = BaseIdentity { id, inode: status.ino(), modified: status.modified()? };
        Ok(Self { file, identity, data: pages_in(status.blocks() * 512) })
    }

    /// Gives it a name in a VM's directory, as a file that has lost its last name can only be copied.
    /// Between Btrfs subvolumes there are no hard links, and reflinks need no name.
    pub(super) fn keep_linkable(&self, directory: &Path) {
        let path = directory.join(LINK);
        let _ = remove_if_present(&path).and_then(|()| link(&self.file, &path));
    }

    /// Puts it into the directory of a checkpoint, without copying it where that is possible.
    pub(super) async fn save(&self, checkpoint: &Path, storage: &dyn Storage) -> Result<()> {
        let path = checkpoint.join(MEMORY);
        if link(&self.file, &path).is_err() {
            storage.clone_file(&self.file, &path).await?;
        }
        Ok(fs::write(checkpoint.join(ID), self.identity.id)?)
    }
}

/// The bases that are open.
#[derive(Debug)]
pub(crate) struct Bases {
    open: Mutex<HashMap<Id, Weak<Base>>>,
    /// Goes into the id of a base that has none stored.
    salt: Id,
}

impl Default for Bases {
    fn default() -> Self {
        Self { open: Mutex::default(), salt: random() }
    }
}

impl Bases {
    /// The base that is open with the same content as `base`, which may be that one from now on.
    fn share(&self, base: Base) -> Arc<Base> {
        let mut open = lock(&self.open);
        open.retain(|_, it| it.strong_count() > 0);
        open.get(&base.identity.id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let base = Arc::new(base);
            open.insert(base.identity.id, Arc::downgrade(&base));
            base
        })
    }

    /// An id for the base of an import or of format 1. A template may be booted again under the same path.
    fn derive_id(&self, path: &Path, file: &File) -> io::Result<Id> {
        let status = file.metadata()?;
        let source =
            format!("{path:?} {} {}.{}", status.ino(), status.mtime(), status.mtime_nsec());
        let digest = Sha256::new_with_prefix(self.salt).chain_update(source).finalize();
        Ok(std::array::from_fn(|at| digest[at]))
    }

    /// The base among the `files` of `checkpoint`, for a guest of `size` bytes. This blocks.
    pub(super) fn open(&self, files: &Path, checkpoint: &Path, size: u64) -> Result<Arc<Base>> {
        let file = File::open(files.join(MEMORY))?;
        let id = fs::read(files.join(ID)).ok().and_then(|id| id.try_into().ok());
        let id = id.map_or_else(|| self.derive_id(checkpoint, &file), Ok)?;
        let base = self.share(Base::new(file, id)?);
        if base.file.metadata()?.len() != size {
            return Err(Error::new(ErrorKind::Corrupt, "the memory file has the wrong size"));
        }
        Ok(base)
    }

    /// The base that a VMM of an earlier runtime has as `file`, unless it has put another in its place.
    pub(crate) fn adopt(&self, file: File, noted: BaseIdentity) -> io::Result<Option<Arc<Base>>> {
        let base = Base::new(file, noted.id)?;
        Ok((base.identity == noted).then(|| self.share(base)))
    }

    /// Makes a base of `size` bytes for the VM in `directory`. `write` gets a clone of `old`, or zeros.
    ///
    /// It is made in a volume of its own. On Btrfs an open file keeps all of a removed volume on the
    /// disk, and a base may outlive both its VM and its first checkpoint.
    pub(super) async fn create(
        &self,
        storage: &dyn Storage,
        directory: &Path,
        old: Option<&Base>,
        size: u64,
        write: impl FnOnce(&File) -> io::Result<()> + Send + 'static,
    ) -> Result<Arc<Base>> {
        let volume = Volume::new(Shelf::Scratch, hex::encode(random::<16>()))?;
        let path = storage.path(&volume).join(MEMORY);
        let create = async {
            storage.create(&volume).await?;
            if let Some(old) = old {
                storage.clone_file(&old.file, &path).await?;
            }
            let target = path.clone();
            let fill = move || {
                let file =
                    File::options().write(true).create(true).truncate(false).open(&target)?;
                file.set_len(size).and_then(|()| write(&file)).and_then(|()| write_out(&file))?;
                Ok::<_, io::Error>(file)
            };
            let written = blocking(fill).await?;
            if old.is_some() {
                storage.defragment(&written).await;
            }
            let base = Base::new(File::open(&path)?, random())?;
            base.keep_linkable(directory);
            Ok(self.share(base))
        };
        let created = create.await;
        if let Err(error) = storage.remove(&volume).await {
            tracing::warn!(%error, "cannot remove a temporary volume until the next start");
        }
        created
    }
}
