//! Volumes on their way to and from the bucket. A node's storage is a cache of that.

use std::sync::Arc;

use async_trait::async_trait;
use space_core::{Error, ErrorKind, Name, Result, Storage, Volume};
use space_engine::{tasks::KeyedLock, volumes::RemoteVolumes};
use space_store::{Draft, fleet::LocalFiles};

use super::{NodeState, relatives::Relatives};
use crate::{names, shared::Shared};

#[derive(Debug)]
pub(super) struct BucketVolumes {
    pub(super) shared: Arc<Shared>,
    pub(super) state: Arc<NodeState>,
    pub(super) storage: Arc<dyn Storage>,
    pub(super) relatives: Relatives,
    downloading: KeyedLock<Volume>,
    uploading: KeyedLock<(Name, String)>,
}

impl BucketVolumes {
    pub(super) fn new(
        shared: Arc<Shared>,
        state: Arc<NodeState>,
        storage: Arc<dyn Storage>,
    ) -> Self {
        Self {
            shared,
            state,
            storage,
            relatives: Relatives::default(),
            downloading: KeyedLock::default(),
            uploading: KeyedLock::default(),
        }
    }

    pub(super) fn is_here(&self, volume: &Volume) -> bool {
        self.storage.path(volume).exists()
    }

    /// Makes the upload with this id a volume, unless that is here.
    pub(super) async fn download(
        &self,
        namespace: &Name,
        upload: &str,
        volume: &Volume,
    ) -> Result<()> {
        let _downloading = self.downloading.lock(volume.clone()).await;
        if self.is_here(volume) {
            return Ok(());
        }
        let draft = Draft::create(&self.storage).await?;
        let relative = self.relatives.of(volume);
        let relative = relative.as_deref().map(|files| (files, &*self.storage));
        let download =
            self.shared.cluster_bucket.receive(namespace, upload, &draft.path(), relative).await;
        match draft.publish_if(download, volume).await {
            Ok(download) => {
                tracing::info!(%namespace, %volume, download.received, "downloaded");
                self.relatives.note(volume, download.files.moved_to(self.storage.path(volume)));
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            Err(error) => Err(error.during(format!("cannot download {volume}"))),
        }
    }

    /// Makes sure that the bucket has a volume under `name`. What the `bases` have is not sent again.
    pub(super) async fn upload(
        &self,
        namespace: &Name,
        name: &str,
        volume: &Volume,
        bases: &[String],
    ) -> Result<()> {
        let cluster_bucket = &self.shared.cluster_bucket;
        let _uploading = self.uploading.lock((namespace.clone(), name.into())).await;
        if cluster_bucket.find(namespace, name).await?.is_some() {
            return Ok(());
        }
        let failed = |error: Error| error.during(format!("cannot upload {name}"));
        let directory = self.storage.path(volume);
        let files =
            LocalFiles::describe(&directory, self.relatives.of(volume)).await.map_err(failed)?;
        let permit = || self.state.check_lease();
        let upload =
            cluster_bucket.send((namespace, name), &files, bases, &permit).await.map_err(failed)?;
        self.relatives.note(volume, files);
        tracing::info!(%namespace, name, upload.sent, "uploaded");
        cluster_bucket.keep(&upload).await
    }
}

#[async_trait]
impl RemoteVolumes for BucketVolumes {
    async fn fetch(&self, namespace: &Name, volume: &Volume) -> Result<()> {
        if !self.is_here(volume)
            && let Some(upload) =
                self.shared.cluster_bucket.find(namespace, &names::volume(volume)).await?
        {
            self.download(namespace, &upload, volume).await?;
        }
        Ok(())
    }

    async fn share_template(&self, namespace: &Name, volumes: &[Volume]) -> Result<()> {
        let names = Vec::from_iter(volumes.iter().map(names::volume));
        for (n, volume) in volumes.iter().enumerate() {
            self.upload(namespace, &names[n], volume, &names[..n]).await?;
        }
        Ok(())
    }
}
