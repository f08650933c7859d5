//! Volumes on their way to and from the bucket. A node's storage is a cache of that.

use space_core::{Error, ErrorKind, Name, Result, Volume};
use space_net::Lease;
use space_store::Draft;

use super::Fleet;
use crate::{engine::Backends, stored};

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
