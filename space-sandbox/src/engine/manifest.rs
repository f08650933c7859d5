//! The description in a checkpoint's volume, and the checks on its files before they are used.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use space_core::{CheckpointId, Error, ErrorKind, IsolationInfo, Name, Result, Volume, blocking};
use space_net::SentSecrets;
use space_store::Draft;

use super::{
    Backends,
    instance::{DISK, Origin, Spec},
};
use crate::{Checkpoint, stored};

pub(super) const MANIFEST: &str = "manifest.json";
/// A file up to this length always has a checksum. A longer one has only where copying it takes as
/// long, which is where there are no reflinks.
const SMALL: u64 = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(super) checkpoint: Checkpoint,
    pub(super) namespace: Name,
    pub(super) spec: Spec,
    pub(super) files: BTreeMap<Name, Content>,
    /// On a cluster, the masks of its line, for another cluster that has the bucket and not the database.
    #[serde(default, skip_serializing_if = "SentSecrets::is_empty")]
    pub(super) sent: SentSecrets,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Content {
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
}

impl Manifest {
    pub(crate) fn id(&self) -> CheckpointId {
        self.checkpoint.id
    }

    pub(crate) async fn read(directory: &Path) -> Result<Self> {
        let path = directory.join(MANIFEST);
        blocking(move || stored::read(&path)).await.map_err(lacking(MANIFEST))
    }

    /// Describes the files of `draft`, and publishes it.
    pub(crate) async fn publish(
        backends: &Backends,
        draft: Draft,
        (checkpoint, namespace, spec, sent): (Checkpoint, Name, Spec, SentSecrets),
        volume: &Volume,
    ) -> Result<Self> {
        let directory = draft.path();
        // A booted template is started from too often to be read through each time.
        let thorough =
            !backends.storage.info().reflinks && volume.shelf() == space_core::Shelf::Checkpoints;
        let describe = move || {
            let mut files = BTreeMap::new();
            for entry in fs::read_dir(&directory)? {
                let entry = entry?;
                let content = Content::of(&entry.path(), |length| thorough || length <= SMALL)?;
                files.insert(entry.file_name().to_string_lossy().parse()?, content);
            }
            let manifest = Self { checkpoint, namespace, spec, files, sent };
            fs::write(directory.join(MANIFEST), stored::encode(&manifest)?)?;
            Ok(manifest)
        };
        draft.publish_if(blocking(describe).await, volume).await
    }

    /// The authority for a sandbox of `namespace`, if it can keep this one's. Tenants who share a
    /// booted template do not share that.
    pub(super) fn authority_for(&self, namespace: &Name) -> Option<space_net::Authority> {
        self.spec.authority.clone().filter(|_| self.namespace == *namespace)
    }

    /// The names of the files that hold its disk, and its `memory` too.
    pub(super) fn names(&self, memory: bool) -> impl Iterator<Item = &Name> {
        self.files.keys().filter(move |name| memory || name.as_str() == DISK)
    }

    pub(crate) async fn verify(&self, directory: &Path, memory: bool) -> Result<()> {
        let files: Vec<_> =
            self.names(memory).map(|name| (name.to_string(), self.files[name].clone())).collect();
        let directory = directory.to_owned();
        let verify = move || {
            files.into_iter().try_for_each(|(name, noted)| {
                let found = Content::of(&directory.join(&name), |length| {
                    length == noted.length && noted.checksum.is_some()
                });
                let fault = match found.map_err(lacking(&name))? {
                    found if found == noted => return Ok(()),
                    found if found.length == noted.length => "has been altered".into(),
                    found => format!(
                        "has the wrong size: {} bytes, and not {}",
                        found.length, noted.length
                    ),
                };
                Err(Error::new(ErrorKind::Corrupt, format!("its file \"{name}\" {fault}")))
            })
        };
        blocking(verify).await.map_err(|error: Error| {
            error.during(self.checkpoint.id).with_remedy("rewind to another checkpoint")
        })
    }

    /// What to start a VM from, once it is checked. With `memory` that includes memory, if it has any.
    pub(super) async fn origin(
        &self,
        backends: &Backends,
        directory: PathBuf,
        memory: bool,
    ) -> Result<Origin> {
        self.verify(&directory, memory).await?;
        self.unchecked_origin(backends, directory, memory)
    }

    /// As [`origin`](Self::origin), for files that have just been checked.
    pub(super) fn unchecked_origin(
        &self,
        backends: &Backends,
        directory: PathBuf,
        memory: bool,
    ) -> Result<Origin> {
        match memory && self.checkpoint.has_memory {
            true => Ok(Origin::Whole(directory, restorer(backends, &self.checkpoint)?)),
            false => Ok(Origin::Disk(directory)),
        }
    }
}

pub(super) fn restorer(backends: &Backends, checkpoint: &Checkpoint) -> Result<IsolationInfo> {
    let (Checkpoint { id, isolation: then, .. }, now) = (checkpoint, backends.isolation.info());
    backends.isolation.restorer(then).ok_or_else(|| {
        let missing = now.missing_flags(then).join(" ");
        let message = match now.cpu == then.cpu && !missing.is_empty() {
            true => {
                format!("the memory of {id} needs processor flags that this host lacks: {missing}")
            }
            false => format!(
                "the memory of {id} was saved by {then} on {:?}, and this is {now} on {:?}",
                then.cpu, now.cpu
            ),
        };
        Error::new(ErrorKind::Incompatible, message).with_remedy(BOOT_COLD)
    })
}

pub(super) const BOOT_COLD: &str =
    "a cold boot keeps its files: create from it with `cold_boot`, or `stop` its suspended sandbox";

/// A volume is published whole, so a file that it lacks is damage.
fn lacking(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::NotFound => {
            Error::new(ErrorKind::Corrupt, format!("its file \"{name}\" is missing"))
        }
        _ => error,
    }
}
