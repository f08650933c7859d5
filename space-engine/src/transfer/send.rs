//! Exports and pushes.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use space_api::{
    Caller,
    requests::{Export, Push},
    types::{Checkpoint, Reason, Sent, SentFields, bucket_parts},
};
use space_core::{Name, Result, Save, Size, blocking};
use space_store::{
    Images, LayeredDisk,
    transfer::{ArchiveWriter, Layout, TransferIndex, TransferStore},
};

use super::{Description, EXPORTED, IMAGE, Transfers, is_local, open};
use crate::{
    checkpoints::{Manifest, Pin},
    record::Spec,
    sandboxes::SandboxEntry,
    saving::SaveRequest,
    vm::{DISK, is_part_of_disk},
};

impl Transfers {
    pub(crate) async fn export(self: &Arc<Self>, caller: &Caller, request: Export) -> Result<Sent> {
        let export = async {
            let path = request.path.clone();
            let archive = blocking(move || ArchiveWriter::create(&path)).await?;
            let sent = self.send(caller, &request.sandbox, &archive, EXPORTED.parse()?).await?;
            blocking(|| archive.finish()).await.map(|()| sent)
        };
        export
            .await
            .map_err(|error| error.during(format!("cannot export to {}", request.path.display())))
    }

    pub(crate) async fn push(self: &Arc<Self>, caller: &Caller, request: Push) -> Result<Sent> {
        let push = async {
            let name =
                self.sandboxes.find(caller, &request.sandbox)?.record().display_name().parse()?;
            self.send(caller, &request.sandbox, &*open(request.bucket.clone()).await?, name).await
        };
        let (location, _) = bucket_parts(&request.bucket);
        push.await.map_err(|error| error.during(format!("cannot push to {location}")))
    }

    async fn checkpoint(self: Arc<Self>, entry: Arc<SandboxEntry>) -> Result<(Pin, Checkpoint)> {
        let lock = self.sandboxes.begin(&entry).await?;
        lock.run(async {
            self.lifecycle.settle(&lock).await?;
            self.saver.checkpoint(&lock, SaveRequest::new(Reason::Move)).await
        })
        .await
    }

    /// The files of a checkpoint, and that of its image. Some may be written into `draft`.
    async fn paths(
        &self,
        pin: &Pin,
        manifest: &Manifest,
        draft: &Path,
    ) -> Result<Vec<(Name, PathBuf)>> {
        let directory = self.checkpoints.files_of(pin).await?;
        let volumes = &self.checkpoints.volumes;
        volumes.remote.fetch(&manifest.namespace, &Images::volume(manifest.spec.image)?).await?;
        let image = volumes
            .images
            .path(manifest.spec.image)
            .ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let to = Save::new(draft, &*volumes.storage);
        let is_compacted =
            pin.memory && self.checkpoints.vms.isolation.compact(&directory, to).await?;
        // Lower layers have blocks that the guest has written over.
        let path = directory.join(DISK);
        let disk = blocking(move || LayeredDisk::open(&path)).await?;
        let is_flattened = disk.has_layers();
        if is_flattened {
            disk.flatten(&draft.join(DISK), &*volumes.storage).await?;
        }
        let stored = manifest
            .file_names(!is_compacted)
            .filter(|name| !(is_flattened && is_part_of_disk(name)))
            .map(|name| (name.clone(), directory.join(name.as_str())));
        let mut paths = Vec::from_iter(stored.chain([(IMAGE.parse()?, image)]));
        for entry in std::fs::read_dir(draft)? {
            let entry = entry?;
            paths.push((entry.file_name().to_string_lossy().parse()?, entry.path()));
        }
        paths.retain(|(name, _)| !is_local(name));
        Ok(paths)
    }

    async fn send(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &Name,
        store: &dyn TransferStore,
        name: Name,
    ) -> Result<Sent> {
        let entry = self.sandboxes.find(caller, sandbox)?;
        let record = entry.record();
        let (pin, checkpoint) = self.tasks.finish(self.clone().checkpoint(entry)).await?;
        let manifest = self.checkpoints.catalog.manifest(&pin).await?;

        let mut files = BTreeMap::new();
        let mut layouts = BTreeMap::new();
        let draft = self.checkpoints.volumes.draft().await?;
        for (name, path) in self.paths(&pin, &manifest, &draft.path()).await? {
            caller.progress.report(&format!("reading {name}"), 0, None);
            let file = Arc::new(File::open(path)?);
            let is_volatile = name.as_str() != IMAGE;
            files.insert(name.clone(), file.clone());
            layouts.insert(name, blocking(move || Layout::of(&file, is_volatile)).await?);
        }

        draft.discard().await;

        let sent = self.checkpoints.masks.sent_by(record.lineage()).await?;
        let lineage = (record.namespace.clone(), record.lineage());
        let about = Description {
            workspace: record.checkout.map(|it| it.workspace).or(record.detached_checkout),
            name: record.name,
            options: record.options,
            checkpoint,
            spec: Spec { authority: None, lineage: None, ..manifest.spec.clone() },
            protected: self.keys.seal(manifest.spec.authority.clone(), sent, lineage)?,
        };
        let bytes = TransferIndex { about, files: layouts }
            .send(&files, store, &name, &caller.progress)
            .await?;
        Ok(SentFields { name: name.to_string(), checkpoint: pin.id, size: Size::bytes(bytes) }
            .build())
    }
}
