//! Imports and pulls. Nothing in a transfer is trusted.

use std::{collections::BTreeMap, fs::File};

use space_api::{
    requests::{Create, Source},
    types::{Reason, bucket_parts},
};
use space_core::{Digest, Error, ErrorKind, Name, Resources, Result, SandboxId, Size, blocking};
use space_store::{
    CacheUser, Images,
    transfer::{ArchiveReader, Layout, TransferIndex, TransferStore},
};

use super::{Description, EXPORTED, IMAGE, Transfers, is_local, open, sealing::Unsealed};
use crate::{
    checkpoints::{MANIFEST, Pin, Unpublished, new_checkpoint},
    record::{Options, Spec},
    templates::Job,
    vm::{DISK, is_part_of_disk},
};

const MAX_FILES: usize = 16;
const MAX_IMAGE: Size = Size::gib(1024);

/// A transfer that has become a checkpoint of a new sandbox.
pub(crate) struct Received {
    pub(crate) pin: Pin,
    pub(crate) name: Option<Name>,
    pub(crate) options: Options,
    /// The workspace that it has a checkout of, if it is given none in its place.
    pub(crate) detached_checkout: Option<Name>,
    /// What it could not carry.
    pub(crate) notices: Vec<String>,
}

/// Whether these are the files of a sandbox of this size.
fn is_valid_layout(files: &BTreeMap<Name, Layout>, resources: Resources) -> bool {
    let most = |name: &Name| match name.as_str() {
        IMAGE => MAX_IMAGE.as_bytes(),
        DISK => resources.disk().as_bytes(),
        MANIFEST => 0,
        _ if is_local(name) || is_part_of_disk(name) => 0,
        _ => resources.memory().as_bytes(),
    };
    files.len() <= MAX_FILES
        && files.keys().any(|name| name.as_str() == DISK)
        && files.iter().all(|(name, file)| (1..=most(name)).contains(&file.length))
}

impl Transfers {
    /// Makes the archive or the pushed sandbox of a request a checkpoint of the new sandbox `id`.
    pub(crate) async fn receive(
        &self,
        job: &Job,
        id: SandboxId,
        request: &Create,
    ) -> Result<Received> {
        let (store, name, what) = match request.source.clone() {
            Source::Archive { archive } => {
                let what = format!("cannot import {}", archive.display());
                let opened = blocking(move || ArchiveReader::open(&archive)).await;
                (opened.map(|archive| Box::new(archive) as _), EXPORTED.parse()?, what)
            }
            Source::Pushed { bucket, name } => {
                let what = format!("cannot pull {name} from {}", bucket_parts(&bucket).0);
                (open(bucket).await, name.parse()?, what)
            }
            Source::Text(_) => unreachable!("text names something in this home"),
        };
        let receive = async { self.receive_from(job, id, request, &*store?, &name).await };
        self.tasks.while_open(receive).await.map_err(|error| error.during(what))
    }

    async fn receive_from(
        &self,
        job: &Job,
        id: SandboxId,
        request: &Create,
        store: &dyn TransferStore,
        name: &Name,
    ) -> Result<Received> {
        let found = TransferIndex::<Description>::find(store, name).await?;
        let TransferIndex { mut about, files } =
            found.ok_or_else(|| Error::new(ErrorKind::NotFound, "no such sandbox is there"))?;
        self.sandboxes
            .check_name(&job.namespace, about.name.as_ref().filter(|_| request.name.is_none()))?;

        let memory = !request.cold_boot && about.checkpoint.has_memory();
        let protected = std::mem::take(&mut about.protected);
        let Unsealed { authority, sent, lineage, mut notices } =
            self.keys.unseal(protected, about.spec.authority.take(), memory)?;
        // Its lineage may have sent more secrets since it left.
        let lineage =
            lineage.filter(|(namespace, _)| *namespace == job.namespace).map(|(_, it)| it);
        about.spec = Spec { authority, lineage, ..about.spec };
        let detached_checkout =
            about.workspace.clone().filter(|_| request.checkout.workspace.is_none());
        notices.extend(detached_checkout.iter().map(|name| {
            format!("it has a checkout of {name}, and was given no workspace, so its work is only on its own disk")
        }));

        let pin = self.unpack(job, id, store, &about, files, memory).await?;
        self.checkpoints.masks.of_lineage(lineage.unwrap_or(id)).inherit(&sent).await?;
        self.checkpoints.masks.of_namespace(&job.namespace).inherit(&sent).await?;
        Ok(Received { pin, name: about.name, options: about.options, detached_checkout, notices })
    }

    fn check_budget(&self, files: &BTreeMap<Name, Layout>) -> Result<()> {
        let size = Size::bytes(files.values().map(Layout::data).sum());
        let Some(budget) = self.disk_budget.filter(|budget| size > *budget) else { return Ok(()) };
        let message =
            format!("it has {} MiB, which is over the disk budget of {budget}", size.as_mib());
        Err(Error::new(ErrorKind::StorageFull, message))
    }

    async fn unpack(
        &self,
        job: &Job,
        id: SandboxId,
        store: &dyn TransferStore,
        about: &Description,
        mut files: BTreeMap<Name, Layout>,
        memory: bool,
    ) -> Result<Pin> {
        self.check_budget(&files)?;
        let is_plausible = is_valid_layout(&files, about.spec.resources);
        let image = files.remove(&IMAGE.parse()?).filter(|_| is_plausible);
        let image = image.ok_or_else(|| {
            Error::new(ErrorKind::Corrupt, "its files are not those of a sandbox")
        })?;
        let backend = about.checkpoint.isolation();
        self.checkpoints.vms.check_disk_format(backend.disk_format.as_deref())?;
        if memory {
            self.checkpoints.restorer(&about.checkpoint)?;
        }

        let image = self.receive_image(job, store, about.spec.image, image).await?;
        let spec = Spec { image, ..about.spec.clone() };
        let draft = self.checkpoints.volumes.draft().await?;
        for (name, layout) in files.iter().filter(|(name, _)| memory || name.as_str() == DISK) {
            if let Err(error) =
                layout.receive(store, &draft.path().join(name.as_str()), &job.progress).await
            {
                draft.discard().await;
                return Err(error);
            }
        }
        let checkpoint = new_checkpoint(id, &spec, backend, Reason::Move, memory);
        Ok(self
            .checkpoints
            .publish(Unpublished::new(draft, checkpoint), &job.namespace, &spec)
            .await?
            .0)
    }

    /// The digest that a transfer `claims` for its image cannot be verified, so the image is stored
    /// under the digest of its content. Otherwise it could replace another tenant's image.
    async fn receive_image(
        &self,
        job: &Job,
        store: &dyn TransferStore,
        claims: Digest,
        layout: Layout,
    ) -> Result<Digest> {
        let volumes = &self.checkpoints.volumes;
        let digest = layout.digest();
        for image in [digest, claims] {
            job.lease.keep(Images::volume(image)?).await;
        }
        let _receiving = self.receiving.lock(digest).await;
        if volumes.images.path(digest).is_some() {
            return Ok(digest);
        }
        if let Some((path, layout)) = volumes.images.path(claims).map(|path| (path, layout.clone()))
            && blocking(move || layout.describes(&File::open(path)?)).await?
        {
            return Ok(claims);
        }
        let draft = volumes.draft().await?;
        let received = layout.receive(store, &draft.path().join(Images::FILE), &job.progress).await;
        draft.publish_if(received, &Images::volume(digest)?).await.map(|()| digest)
    }
}
