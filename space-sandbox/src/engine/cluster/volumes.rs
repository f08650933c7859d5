//! Volumes on their way to and from the bucket. A node's storage is a cache of that.

use space_core::{Error, ErrorKind, Name, Result, Volume, random};
use space_net::Lease;
use space_store::Draft;

use super::Fleet;
use crate::{
    api::requests::{Build, Instruction},
    engine::{Backends, Caller},
    stored,
};

/// What a path begins with if it stands for the parcel with the name that follows.
const SENT: &str = "in the bucket:";
const FILE: &str = "file";

/// The name of the parcel of an image or a template.
pub(super) fn name(volume: &Volume) -> String {
    format!("{}-{}", volume.shelf().name(), volume.key())
}

impl Fleet {
    /// A node that has no lease writes nothing to the bucket.
    pub(crate) fn permit(&self) -> Result<()> {
        let checked = self.node().map_or(Ok(()), Lease::check);
        checked.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))
    }
}

impl Backends {
    /// Gets an image or a template that is not here, if the bucket has it.
    pub(in crate::engine) async fn download(
        &self,
        fleet: &Fleet,
        namespace: &Name,
        volume: &Volume,
    ) -> Result<()> {
        if !self.storage.path(volume).exists()
            && let Some(parcel) = fleet.vault.find(namespace, &name(volume)).await?
        {
            self.receive(fleet, namespace, &parcel, volume).await?;
        }
        Ok(())
    }

    pub(super) async fn receive(
        &self,
        fleet: &Fleet,
        namespace: &Name,
        parcel: &str,
        volume: &Volume,
    ) -> Result<()> {
        let _turn = self.turn_to_make(stored::digest(&("download", volume.to_string()))?).await;
        if self.storage.path(volume).exists() {
            return Ok(());
        }
        let draft = Draft::create(&self.storage).await?;
        let received = fleet.vault.receive(namespace, parcel, &draft.path()).await;
        match draft.publish_if(received, volume).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            published => {
                published.map_err(|error| error.during(format!("cannot download {volume}")))
            }
        }
    }

    /// Makes sure that the bucket has a volume as the parcel `name`. What the `bases` have stays here.
    pub(super) async fn upload(
        &self,
        fleet: &Fleet,
        (namespace, name): (&Name, &str),
        volume: &Volume,
        bases: &[String],
    ) -> Result<()> {
        let _turn = self.turn_to_make(stored::digest(&("upload", namespace, name))?).await;
        if fleet.vault.find(namespace, name).await?.is_some() {
            return Ok(());
        }
        let (directory, permit) = (self.storage.path(volume), || fleet.permit());
        let upload = fleet.vault.send((namespace, name), &directory, bases, &permit).await;
        let upload = upload.map_err(|error| error.during(format!("cannot upload {name}")))?;
        tracing::info!(%namespace, name, upload.sent, "uploaded");
        fleet.vault.keep(&upload).await
    }

    /// A template is stored only once every node can get its volumes. Its disk is the base of its VM.
    pub(crate) async fn upload_template(
        &self,
        fleet: &Fleet,
        namespace: &Name,
        volumes: &[Volume],
    ) -> Result<()> {
        let names = Vec::from_iter(volumes.iter().map(name));
        for (n, volume) in volumes.iter().enumerate() {
            self.upload(fleet, (namespace, &names[n]), volume, &names[..n]).await?;
        }
        Ok(())
    }
}

impl Caller {
    /// Puts the files that a build copies where a node finds them. They are collected as images are.
    pub(super) async fn send_files(&self, fleet: &Fleet, mut request: Build) -> Result<Build> {
        for step in &mut request.steps {
            let Instruction::Copy { from, .. } = step else { continue };
            let directory = tempfile::tempdir_in(from.with_file_name(""))?;
            std::fs::hard_link(&from, directory.path().join(FILE))?;
            let name = format!("files-{:032x}", u128::from_ne_bytes(random()));
            fleet.vault.send((&self.namespace, &name), directory.path(), &[], &|| Ok(())).await?;
            *from = format!("{SENT}{name}").into();
        }
        Ok(request)
    }

    /// Gets those files. They stay for as long as the drafts do.
    pub(crate) async fn receive_files(&self, request: &mut Build) -> Result<Vec<Draft>> {
        let (Some(fleet), mut drafts) = (&self.fleet, Vec::new()) else { return Ok(Vec::new()) };
        for step in &mut request.steps {
            let Instruction::Copy { from, .. } = step else { continue };
            let Some(name) = from.to_str().and_then(|it| it.strip_prefix(SENT)) else { continue };
            let gone = || Error::new(ErrorKind::NotFound, "the files of the build are gone");
            let parcel = fleet.vault.find(&self.namespace, name).await?.ok_or_else(gone)?;
            let draft = Draft::create(&self.storage).await?;
            fleet.vault.receive(&self.namespace, &parcel, &draft.path()).await?;
            *from = draft.path().join(FILE);
            drafts.push(draft);
        }
        Ok(drafts)
    }
}
