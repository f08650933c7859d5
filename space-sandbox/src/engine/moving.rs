//! A sandbox as a parcel: its present, its image, and what was chosen for it.

use std::{collections::BTreeMap, fs::File, sync::Arc};

use serde::{Deserialize, Serialize};
use space_core::{Digest, Error, ErrorKind, Name, Result, SandboxId, Size, blocking, lock};
use space_store::{
    Draft, Images,
    parcel::{ArchiveReader, ArchiveWriter, Depot, Layout, Parcel},
};

use super::{
    Caller,
    catalog::Pin,
    instance::{DISK, Spec},
    manifest::MANIFEST,
    record::Habits,
    sealing::{Protected, Unsealed},
};
use crate::{
    Bucket, Checkpoint, Reason, Sent,
    api::requests::{Create, Export, Push, Source},
};

const IMAGE: &str = "image";
/// What the one sandbox in an archive is called there.
const EXPORTED: &str = "exported";
const MAX_FILES: usize = 16;
const MAX_IMAGE: Size = Size::gib(1024);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct About {
    name: Option<Name>,
    habits: Habits,
    checkpoint: Checkpoint,
    spec: Spec,
    #[serde(default)]
    protected: Protected,
    /// The one that it has a checkout of.
    #[serde(default)]
    workspace: Option<Name>,
}

/// A parcel that has become a checkpoint of a new sandbox.
pub(super) struct Received {
    pub(super) pin: Pin,
    pub(super) name: Option<Name>,
    pub(super) habits: Habits,
    /// What it could not carry.
    pub(super) notices: Vec<String>,
}

#[cfg(feature = "bucket")]
async fn open(bucket: Bucket) -> Result<Box<dyn Depot>> {
    Ok(Box::new(
        blocking(move || space_store::parcel::Bucket::open(&bucket.location, &bucket.options))
            .await?,
    ))
}

#[cfg(not(feature = "bucket"))]
async fn open(_: Bucket) -> Result<Box<dyn Depot>> {
    Err(Error::new(ErrorKind::Unsupported, "this program was built without the feature `bucket`"))
}

impl Caller {
    pub(crate) async fn export(self, request: Export) -> Result<Sent> {
        let export = async {
            let path = request.path.clone();
            let archive = blocking(move || ArchiveWriter::create(&path)).await?;
            let sent = self.send(&request.sandbox, &archive, EXPORTED.parse()?).await?;
            blocking(|| archive.finish()).await.map(|()| sent)
        };
        export
            .await
            .map_err(|error| error.during(format!("cannot export to {}", request.path.display())))
    }

    pub(crate) async fn push(self, request: Push) -> Result<Sent> {
        let push = async {
            let record = self.find(&request.sandbox)?.record();
            let name = record.name.map_or_else(|| record.id.to_string().parse(), Ok)?;
            self.send(&request.sandbox, &*open(request.bucket.clone()).await?, name).await
        };
        push.await
            .map_err(|error| error.during(format!("cannot push to {}", request.bucket.location)))
    }

    async fn send(&self, sandbox: &Name, depot: &dyn Depot, name: Name) -> Result<Sent> {
        let (cell, engine) = (self.find(sandbox)?, self.engine.clone());
        let record = cell.record();
        let save = async move {
            let save = async {
                engine.settle(&cell).await?;
                engine.advance(&cell, Reason::Move, None, true).await
            };
            engine.in_turn(&cell, save).await
        };
        let (pin, checkpoint) = self.finish(save).await?;
        let (manifest, directory) = (self.manifest(&pin).await?, self.files_of(&pin).await?);
        self.fetch(&self.namespace, &Images::volume(manifest.spec.image)?).await?;
        let image = self
            .images
            .path(manifest.spec.image)
            .ok_or(std::io::Error::from(std::io::ErrorKind::NotFound))?;
        let paths = manifest.names(true).map(|name| (name.clone(), directory.join(name.as_str())));
        let (mut files, mut layouts) = (BTreeMap::new(), BTreeMap::new());
        for (name, path) in paths.chain([(IMAGE.parse()?, image)]).collect::<Vec<_>>() {
            self.progress.report(&format!("reading {name}"), 0, None);
            let (file, volatile) = (Arc::new(File::open(path)?), name.as_str() != IMAGE);
            files.insert(name.clone(), file.clone());
            layouts.insert(name, blocking(move || Layout::of(&file, volatile)).await?);
        }
        let sent = self.sent_by(record.line()).await?;
        let line = (record.namespace.clone(), record.line());
        let about = About {
            workspace: record.checkout.map(|it| it.workspace),
            name: record.name,
            habits: record.habits,
            checkpoint,
            spec: Spec { authority: None, lineage: None, ..manifest.spec.clone() },
            protected: self.seal(manifest.spec.authority.clone(), sent, line)?,
        };
        let bytes =
            Parcel { about, files: layouts }.send(&files, depot, &name, &self.progress).await?;
        Ok(Sent { name: name.to_string(), checkpoint: pin.id, size: Size::bytes(bytes) })
    }

    /// Makes a parcel a checkpoint of the new sandbox `id`.
    pub(super) async fn receive(&self, id: SandboxId, request: &Create) -> Result<Received> {
        let (depot, name, what) = match request.source.clone() {
            Source::Archive { archive } => {
                let what = format!("cannot import {}", archive.display());
                let opened = blocking(move || ArchiveReader::open(&archive)).await;
                (opened.map(|archive| Box::new(archive) as _), EXPORTED.parse()?, what)
            }
            Source::Pushed { bucket, name } => {
                let what = format!("cannot pull {name} from {}", bucket.location);
                (open(bucket).await, name.parse()?, what)
            }
            Source::Text(_) => unreachable!("text names something in this home"),
        };
        let receive = async {
            let depot = depot?;
            let parcel = Parcel::<About>::find(&*depot, &name).await?;
            let Parcel { mut about, files } = parcel
                .ok_or_else(|| Error::new(ErrorKind::NotFound, "no such sandbox is there"))?;
            lock(&self.registry).check_name(
                &self.namespace,
                about.name.as_ref().filter(|_| request.name.is_none()),
            )?;
            let (name, habits) = (about.name.clone(), about.habits.clone());
            let memory = !request.cold_boot && about.checkpoint.has_memory;
            let protected = std::mem::take(&mut about.protected);
            let Unsealed { authority, sent, line, mut notices } =
                self.unseal(protected, about.spec.authority.take(), memory)?;
            // Its line may have sent more secrets since it left.
            let lineage = line.filter(|(it, _)| *it == self.namespace).map(|(_, line)| line);
            about.spec = Spec { authority, lineage, ..about.spec };
            let detached =
                about.workspace.as_ref().filter(|_| request.checkout.workspace.is_none());
            notices.extend(detached.map(|name| {
                format!("it has a checkout of {name}, and was given no workspace, so its work is not saved and goes when it is removed")
            }));
            let pin = self.unpack(id, &*depot, about, files, memory).await?;
            self.masks_of(lineage.unwrap_or(id)).inherit(&sent).await?;
            Ok(Received { pin, name, habits, notices })
        };
        self.while_open(receive).await.map_err(|error: Error| error.during(what))
    }

    async fn unpack(
        &self,
        id: SandboxId,
        depot: &dyn Depot,
        about: About,
        mut files: BTreeMap<Name, Layout>,
        memory: bool,
    ) -> Result<Pin> {
        let About { checkpoint: then, mut spec, .. } = about;
        let resources = spec.resources;
        let most = |name: &Name| match name.as_str() {
            IMAGE => MAX_IMAGE.as_bytes(),
            DISK => resources.disk().as_bytes(),
            MANIFEST => 0,
            _ => resources.memory().as_bytes(),
        };
        let is_sound = files.len() <= MAX_FILES
            && files.contains_key(&DISK.parse()?)
            && files.iter().all(|(name, file)| (1..=most(name)).contains(&file.length));
        let size = Size::bytes(files.values().map(Layout::data).sum());
        if let Some(budget) = self.disk.budget.filter(|budget| size > *budget) {
            let message =
                format!("it has {} MiB, which is over the disk budget of {budget}", size.as_mib());
            return Err(Error::new(ErrorKind::StorageFull, message));
        }
        let image = files.remove(&IMAGE.parse()?).filter(|_| is_sound);
        let image = image.ok_or_else(|| {
            Error::new(ErrorKind::Corrupt, "its files are not those of a sandbox")
        })?;
        if memory {
            super::manifest::restorer(self, &then)?;
        }
        spec.image = self.receive_image(depot, spec.image, image).await?;
        let draft = Draft::create(&self.storage).await?;
        for (name, layout) in files.iter().filter(|(name, _)| memory || name.as_str() == DISK) {
            if let Err(error) =
                layout.receive(depot, &draft.path().join(name.as_str()), &self.progress).await
            {
                draft.discard().await;
                return Err(error);
            }
        }
        let checkpoint = Checkpoint::new(id, &spec, &then.isolation, Reason::Move, memory);
        self.publish(draft, &checkpoint, &self.namespace, &spec).await
    }

    /// Nothing proves that an image came from the layers that it `claims`, so it is stored under
    /// the digest of its own content. It could otherwise take the place of another's image.
    async fn receive_image(
        &self,
        depot: &dyn Depot,
        claims: Digest,
        layout: Layout,
    ) -> Result<Digest> {
        let digest = layout.digest();
        for image in [digest, claims] {
            self.use_cached(&Images::volume(image)?).await;
        }
        let _turn = self.turn_to_make(digest).await;
        if self.images.path(digest).is_some() {
            return Ok(digest);
        }
        if let Some((path, layout)) = self.images.path(claims).map(|path| (path, layout.clone()))
            && blocking(move || layout.describes(&File::open(path)?)).await?
        {
            return Ok(claims);
        }
        let draft = Draft::create(&self.storage).await?;
        let received =
            layout.receive(depot, &draft.path().join(Images::FILE), &self.progress).await;
        draft.publish_if(received, &Images::volume(digest)?).await.map(|()| digest)
    }
}
