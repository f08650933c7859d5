//! The description in a checkpoint's volume, and the checks on its files before they are used.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::Path,
};

use serde::{Deserialize, Serialize};
use space_api::types::Checkpoint;
use space_core::{Error, ErrorKind, Name, Result, Shelf, Storage, Volume, blocking};
use space_net::{Authority, SentSecrets};
use space_store::Draft;

use super::Relatives;
use crate::{record::Spec, stored, vm::is_part_of_disk};

/// The name of the manifest's file.
pub const MANIFEST: &str = "manifest.json";
/// In format 1, the memory of the built-in backends is all in one file.
const FORMAT: u64 = 2;
/// Files up to this size always get a checksum. Larger ones get one only in checkpoints on storage
/// without reflinks, where each is read as it is saved anyway.
const CHECKSUM_LIMIT: u64 = 1 << 20;

/// Describes a checkpoint or a booted template.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// What users see of it.
    pub checkpoint: Checkpoint,
    /// Whose it is.
    pub namespace: Name,
    /// The VM that it was saved from.
    pub spec: Spec,
    files: BTreeMap<Name, Content>,
    /// The masks of its lineage, if hosts that lack the state store may read it.
    #[serde(default, skip_serializing_if = "SentSecrets::is_empty")]
    pub(crate) sent: SentSecrets,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Content {
    length: u64,
    checksum: Option<String>,
}

impl Content {
    fn of(path: &Path, with_checksum: impl Fn(u64) -> bool) -> Result<Self> {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let checksum = with_checksum(length).then(|| space_store::checksum(&file)).transpose()?;
        Ok(Self { length, checksum })
    }

    /// Fails unless the file `name` in `directory` has this content.
    fn verify(&self, directory: &Path, name: &str) -> Result<()> {
        let with_checksum = |length| length == self.length && self.checksum.is_some();
        let found = Content::of(&directory.join(name), with_checksum).map_err(missing(name))?;
        let fault = if found == *self {
            return Ok(());
        } else if found.length == self.length {
            "has been altered".into()
        } else {
            format!("has the wrong size: {} bytes, and not {}", found.length, self.length)
        };
        Err(Error::new(ErrorKind::Corrupt, format!("its file \"{name}\" {fault}")))
    }
}

impl Manifest {
    pub(super) fn new(checkpoint: Checkpoint, namespace: Name, spec: Spec) -> Self {
        Self { checkpoint, namespace, spec, files: BTreeMap::new(), sent: SentSecrets::default() }
    }

    /// Reads the manifest in a volume's directory.
    pub async fn read(directory: &Path) -> Result<Self> {
        let directory = directory.to_owned();
        blocking(move || Self::read_blocking(&directory)).await
    }

    pub(super) fn read_blocking(directory: &Path) -> Result<Self> {
        stored::read(&directory.join(MANIFEST), FORMAT).map_err(missing(MANIFEST))
    }

    pub(super) fn checksum_of(&self, name: &Name) -> Option<String> {
        self.files.get(name)?.checksum.clone()
    }

    /// Lists the files of `draft`, writes itself there, and publishes that as `volume`.
    pub(super) async fn publish(
        mut self,
        storage: &dyn Storage,
        draft: Draft,
        volume: &Volume,
        relatives: Relatives,
    ) -> Result<Self> {
        let directory = draft.path();
        // Skip large files of booted templates: verifying them on every create would be too slow.
        let checksums_all = !storage.info().reflinks && volume.shelf() == Shelf::Checkpoints;
        let describe = move || {
            for entry in fs::read_dir(&directory)? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().parse()?;
                // Shared memory has just been verified. A damaged disk is made good by its new layer.
                let may_be_known = checksums_all && !is_part_of_disk(&name);
                let known = may_be_known.then(|| relatives.checksum(&directory, &name)).flatten();
                let is_wanted = |length| checksums_all || length <= CHECKSUM_LIMIT;
                let found =
                    Content::of(&entry.path(), |length| known.is_none() && is_wanted(length))?;
                self.files.insert(name, Content { checksum: known.or(found.checksum), ..found });
            }
            fs::write(directory.join(MANIFEST), stored::encode_as(&self, FORMAT)?)?;
            Ok(self)
        };
        draft.publish_if(blocking(describe).await, volume).await
    }

    /// Its certificate authority, if a sandbox of `namespace` can keep that. Tenants who share a
    /// booted template do not share its authority.
    pub(crate) fn authority_for(&self, namespace: &Name) -> Option<Authority> {
        self.spec.authority.clone().filter(|_| self.namespace == *namespace)
    }

    /// The files that hold its disk, and its `memory` too.
    pub(crate) fn file_names(&self, memory: bool) -> impl Iterator<Item = &Name> {
        self.files.keys().filter(move |name| memory || is_part_of_disk(name))
    }

    /// Checks those files against their lengths and checksums.
    pub(crate) async fn verify(&self, directory: &Path, memory: bool) -> Result<()> {
        self.verify_files(directory, Vec::from_iter(self.file_names(memory))).await
    }

    /// Checks all files but those of its disk.
    pub(super) async fn verify_memory(&self, directory: &Path) -> Result<()> {
        let names = self.files.keys().filter(|name| !is_part_of_disk(name));
        self.verify_files(directory, names.collect()).await
    }

    async fn verify_files(&self, directory: &Path, names: Vec<&Name>) -> Result<()> {
        let with_content = |name: &Name| (name.to_string(), self.files[name].clone());
        let files = Vec::from_iter(names.into_iter().map(with_content));
        let directory = directory.to_owned();
        let verify = move || files.iter().try_for_each(|(name, it)| it.verify(&directory, name));
        blocking(verify).await.map_err(|error| {
            error.during(self.checkpoint.id()).with_remedy("rewind to another checkpoint")
        })
    }
}

/// Maps `NotFound` to `Corrupt`: volumes are published atomically, so no file can be missing.
fn missing(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::NotFound => {
            Error::new(ErrorKind::Corrupt, format!("its file \"{name}\" is missing"))
        }
        _ => error,
    }
}
