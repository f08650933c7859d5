//! Checkpoints: which there are, their files, and how those are written and opened.

mod catalog;
mod directory;
mod manifest;
mod relatives;
pub(crate) mod retention;
mod store;

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub use catalog::{Catalog, CheckpointKey, Pin, no_such_checkpoint};
pub(crate) use directory::{CheckpointDirectory, Chosen};
pub use manifest::{MANIFEST, Manifest};
pub(crate) use relatives::Relatives;
use space_api::types::{Checkpoint, CheckpointFields, Reason};
use space_core::{
    CheckpointId, Error, ErrorKind, IsolationInfo, Name, Result, SandboxId, Volume, now, random,
};
use space_net::Subject;
use space_store::Draft;
pub use store::{CheckpointIndex, CheckpointStore};

use crate::{
    masks::MaskRegistry,
    record::{Record, Saved, Spec},
    vm::{Instance, Origin, Purpose, Vms},
    volumes::{Volumes, template_volume},
};

pub(crate) const COLD_BOOT_REMEDY: &str =
    "a cold boot keeps its files: create from it with `cold_boot`, or `stop` its suspended sandbox";

/// A checkpoint that is taken now, with no parent and no label.
pub(crate) fn new_checkpoint(
    sandbox: SandboxId,
    spec: &Spec,
    isolation: &IsolationInfo,
    reason: Reason,
    has_memory: bool,
) -> CheckpointFields {
    CheckpointFields {
        id: CheckpointId::from_bytes(random()),
        sandbox,
        parent: None,
        label: None,
        reason,
        created: now(),
        pause: Duration::ZERO,
        has_memory,
        resources: spec.resources,
        isolation: isolation.clone().into(),
        uploaded: Default::default(),
    }
}

/// A checkpoint whose files are written, and that is not published yet.
pub(crate) struct Unpublished {
    pub(crate) draft: Draft,
    pub(crate) checkpoint: CheckpointFields,
    relatives: Relatives,
}

impl Unpublished {
    pub(crate) fn new(draft: Draft, checkpoint: CheckpointFields) -> Self {
        Self { draft, checkpoint, relatives: Relatives::default() }
    }
}

#[derive(Debug)]
pub(crate) struct Checkpoints {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) store: Arc<dyn CheckpointStore>,
    pub(crate) volumes: Arc<Volumes>,
    pub(crate) vms: Arc<Vms>,
    pub(crate) masks: Arc<MaskRegistry>,
}

impl Checkpoints {
    /// Saves a VM. It has `memory` only if the backend can save that.
    pub(crate) async fn capture(
        &self,
        instance: &Instance,
        sandbox: SandboxId,
        spec: &Spec,
        reason: Reason,
        memory: bool,
        relatives: Relatives,
    ) -> Result<Unpublished> {
        let draft = self.volumes.draft().await?;
        let memory = memory && instance.backend.memory_checkpoints;
        let purpose = if memory { Purpose::Checkpoint } else { Purpose::Disk };
        match instance.capture(&draft.path(), purpose, relatives.previous(memory).await).await {
            Ok(pause) => {
                let checkpoint = new_checkpoint(sandbox, spec, &instance.backend, reason, memory);
                let checkpoint = CheckpointFields { pause, ..checkpoint };
                Ok(Unpublished { draft, checkpoint, relatives })
            }
            Err(error) => {
                draft.discard().await;
                Err(error)
            }
        }
    }

    /// Copies the head of a sandbox that has no VM.
    pub(crate) async fn copy_head(
        &self,
        record: &Record,
        reason: Reason,
        memory: bool,
    ) -> Result<Unpublished> {
        let (directory, manifest) = self.open_head(record).await?;
        let memory = memory && record.head_has_memory();
        manifest.verify(&directory, memory).await?;
        let draft = self.volumes.draft().await?;
        for name in manifest.file_names(memory) {
            if let Err(error) = self.share_file(&directory, &draft.path(), name).await {
                draft.discard().await;
                return Err(error);
            }
        }
        let isolation = manifest.checkpoint.isolation();
        let checkpoint = new_checkpoint(record.id, &record.spec, isolation, reason, memory);
        Ok(Unpublished { draft, checkpoint, relatives: self.relatives(record) })
    }

    /// Gives the draft `to` a file of a published volume. Neither ever changes it.
    async fn share_file(&self, from: &Path, to: &Path, name: &Name) -> Result<()> {
        let storage = &self.volumes.storage;
        let [from, to] = [from, to].map(|directory| directory.join(name.as_str()));
        if !storage.info().reflinks && std::fs::hard_link(&from, &to).is_ok() {
            return Ok(());
        }
        storage.clone_file(&File::open(from)?, &to).await
    }

    /// Makes a checkpoint durable, and lists it.
    pub(crate) async fn publish(
        &self,
        Unpublished { draft, checkpoint, relatives }: Unpublished,
        namespace: &Name,
        spec: &Spec,
    ) -> Result<(Pin, Checkpoint)> {
        let checkpoint = checkpoint.build();
        let key = CheckpointKey::of(&checkpoint);
        let mut manifest = Manifest::new(checkpoint.clone(), namespace.clone(), spec.clone());
        manifest.sent = self.masks.for_manifest(spec.lineage_of(key.sandbox)).await?;
        let storage = &*self.volumes.storage;
        let manifest = manifest.publish(storage, draft, &key.volume()?, relatives).await?;
        let pin = self.catalog.insert(key, manifest.into());
        self.store.announce(&pin).await?;
        Ok((pin, checkpoint))
    }

    /// Saves a VM as a booted template. Other namespaces may start from that too.
    pub(crate) async fn publish_template(
        &self,
        instance: &Instance,
        spec: &Spec,
        volume: &Volume,
    ) -> Result<()> {
        let Subject { namespace, sandbox, .. } = instance.gate.subject().clone();
        let Unpublished { draft, checkpoint, relatives } = self
            .capture(instance, sandbox, spec, Reason::Asked, true, Relatives::default())
            .await?;
        let manifest = Manifest::new(checkpoint.build(), namespace, spec.clone());
        manifest.publish(&*self.volumes.storage, draft, volume, relatives).await.map(drop)
    }

    /// The directory of a checkpoint's files, which are downloaded if need be.
    pub(crate) async fn files_of(&self, pin: &Pin) -> Result<PathBuf> {
        self.store.fetch(pin).await?;
        Ok(self.volumes.path(&pin.volume()?))
    }

    /// The directory and the manifest of a sandbox's head.
    pub(crate) async fn open_head(&self, record: &Record) -> Result<(PathBuf, Manifest)> {
        let missing = || {
            Error::new(ErrorKind::Corrupt, "the checkpoint to resume from is missing")
                .with_remedy("rewind to another")
        };
        let (directory, name) = match record.head.ok_or_else(missing)?.saved {
            Saved::Template(key) => {
                let volume = template_volume(key)?;
                self.volumes.remote.fetch(&record.namespace, &volume).await?;
                (self.volumes.path(&volume), "its template".into())
            }
            Saved::Checkpoint(id) => {
                let pin = self.catalog.pin(id).ok_or_else(missing)?;
                (self.files_of(&pin).await?, id.to_string())
            }
        };
        let manifest = Manifest::read(&directory).await.map_err(|error| error.during(name))?;
        Ok((directory, manifest))
    }

    /// How to start a VM from files that have been [verified](Manifest::verify). With `memory` that
    /// is a restore, if they have any.
    pub(crate) fn origin(
        &self,
        manifest: &Manifest,
        directory: PathBuf,
        memory: bool,
    ) -> Result<Origin> {
        let checkpoint = &manifest.checkpoint;
        self.vms.check_disk_format(checkpoint.isolation().disk_format.as_deref())?;
        match memory && checkpoint.has_memory() {
            true => Ok(Origin::Memory(directory, self.restorer(checkpoint)?.into())),
            false => Ok(Origin::Disk(directory)),
        }
    }

    /// What would restore a checkpoint's memory on this host, or why nothing can.
    pub(crate) fn restorer(&self, checkpoint: &Checkpoint) -> Result<IsolationInfo> {
        let saved = checkpoint.isolation();
        let own = self.vms.isolation.info();
        self.vms.isolation.restorer(saved).ok_or_else(|| {
            let id = checkpoint.id();
            let missing = own.missing_flags(saved).join(" ");
            let message = if own.cpu == saved.cpu && !missing.is_empty() {
                format!("the memory of {id} needs processor flags that this host lacks: {missing}")
            } else {
                format!(
                    "the memory of {id} was saved by {saved} on {:?}, and this is {own} on {:?}",
                    saved.cpu, own.cpu
                )
            };
            Error::new(ErrorKind::Incompatible, message).with_remedy(COLD_BOOT_REMEDY)
        })
    }
}
