//! A node's checkpoints. The database says which there are, and the catalog only which are here.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use space_api::types::{Checkpoint, Reason};
use space_core::{CheckpointId, Error, ErrorKind, Name, Result, SandboxId, since};
use space_engine::{
    checkpoints::{
        Catalog, CheckpointIndex, CheckpointKey, CheckpointStore, Manifest, Pin, no_such_checkpoint,
    },
    record::Saved,
    stored,
    tasks::Tasks,
};
use space_store::{CacheUser, Draft, Images, fleet::CheckpointRow};
use tokio::sync::Notify;

use super::BucketVolumes;
use crate::{
    checkpoints::{AllCheckpoints, key, manifest},
    names,
    shared::Shared,
};

/// How long a checkpoint that is uploaded stays on its node too.
const LOCAL_RETENTION: Duration = Duration::from_secs(3600);
/// How long a node waits for another to upload a checkpoint.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);
const UPLOAD_POLL: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(super) struct NodeCheckpoints {
    pub(super) catalog: Arc<Catalog>,
    /// Notified when there is something to upload.
    pub(super) upload_due: Arc<Notify>,
    all: AllCheckpoints,
    shared: Arc<Shared>,
    volumes: Arc<BucketVolumes>,
    tasks: Arc<Tasks>,
}

impl NodeCheckpoints {
    pub(super) fn new(
        volumes: Arc<BucketVolumes>,
        catalog: Arc<Catalog>,
        tasks: Arc<Tasks>,
    ) -> Self {
        let shared = volumes.shared.clone();
        Self {
            catalog,
            upload_due: Arc::default(),
            all: AllCheckpoints(shared.clone()),
            shared,
            volumes,
            tasks,
        }
    }

    async fn row(&self, pin: &Pin, is_removed: bool) -> Result<CheckpointRow> {
        let manifest = self.catalog.manifest(pin).await?;
        Ok(CheckpointRow {
            id: pin.id.to_string(),
            namespace: manifest.namespace.to_string(),
            sandbox: pin.sandbox.to_string(),
            node: self.volumes.state.id.clone(),
            volume: pin.volume()?.key().into(),
            image: names::volume(&Images::volume(manifest.spec.image)?),
            is_asked: pin.reason == Reason::Asked,
            is_uploaded: false,
            is_removed,
            manifest: stored::encode_compact(&*manifest)?,
        })
    }

    /// Uploads a checkpoint and its image. What it shares with its relatives or with `base` is not sent.
    pub(super) async fn upload(&self, pin: &Pin, base: Option<Saved>) -> Result<()> {
        let db = &self.shared.db;
        let manifest = self.catalog.manifest(pin).await?;
        let namespace = &manifest.namespace;
        // Write the row first, so that a removed checkpoint that is still a head is not collected.
        let row = self.row(pin, true).await?;
        db.put_checkpoint(&row).await?;
        self.volumes
            .upload(namespace, &row.image, &Images::volume(manifest.spec.image)?, &[])
            .await?;

        let siblings = db.checkpoints_of(pin.sandbox).await?;
        let uploaded = siblings.iter().filter(|it| it.is_uploaded).filter_map(key);
        let nearest =
            uploaded.max_by_key(|it| (it.memory >= pin.memory, it.created)).map(|it| it.id);
        let relatives =
            nearest.into_iter().chain(manifest.checkpoint.parent().map(|it| it.checkpoint));
        let mut bases = relatives
            .map(Saved::Checkpoint)
            .chain(base)
            .map(names::saved)
            .collect::<Result<Vec<_>>>()?;
        bases.dedup();
        self.volumes.upload(namespace, &row.id, &pin.volume()?, &bases).await?;
        db.put_checkpoint(&row).await.and(db.set_uploaded(pin.id).await)
    }

    /// Whether another node that is alive has the checkpoint, and so will upload it.
    async fn is_upload_pending(&self, id: CheckpointId) -> Result<bool> {
        let row =
            self.shared.db.checkpoints(&[id]).await?.pop().ok_or_else(|| no_such_checkpoint(id))?;
        let is_live =
            self.shared.db.nodes().await?.iter().any(|it| it.id == row.node && it.is_live);
        Ok(is_live && row.node != self.volumes.state.id)
    }

    /// Frees the copies of checkpoints that are removed, or that are old and in the bucket.
    pub(super) async fn evict(&self) -> Result<()> {
        let ids = Vec::from_iter(self.catalog.pin_all().iter().map(|pin| pin.id));
        // An unpinned checkpoint is not being published: it has its row already, or never will.
        for ids in self.catalog.unpinned(ids).chunks(1000) {
            let rows = self.shared.db.checkpoints(ids).await?;
            let stays = |row: &CheckpointRow| {
                let key = key(row)?;
                Some((
                    key.id,
                    !row.is_removed && (!row.is_uploaded || since(key.created) <= LOCAL_RETENTION),
                ))
            };
            let stays: HashMap<_, _> = rows.iter().filter_map(stays).collect();
            let spare = ids.iter().copied().filter(|id| stays.get(id) != Some(&true));
            self.catalog.unlist_unpinned(spare, usize::MAX);
        }
        self.catalog.collect_garbage().await
    }
}

#[async_trait]
impl CheckpointIndex for NodeCheckpoints {
    async fn get(&self, namespace: &Name, id: CheckpointId) -> Result<(Pin, Arc<Manifest>)> {
        let (key, manifest) = self.all.get(namespace, id).await?;
        Ok((self.catalog.insert(Arc::unwrap_or_clone(key), manifest.clone()), manifest))
    }

    async fn list(&self, namespace: &Name, sandbox: Option<SandboxId>) -> Result<Vec<Checkpoint>> {
        self.all.list(namespace, sandbox).await
    }

    async fn history(&self, sandbox: SandboxId) -> Result<Vec<CheckpointKey>> {
        self.all.history(sandbox).await
    }

    async fn remove(&self, id: CheckpointId) -> Result<()> {
        self.all.remove(id).await
    }
}

#[async_trait]
impl CheckpointStore for NodeCheckpoints {
    async fn pin_head(&self, id: CheckpointId) -> Result<Option<Pin>> {
        if let Some(pin) = self.catalog.pin(id) {
            return Ok(Some(pin));
        }
        let manifest =
            self.shared.db.checkpoints(&[id]).await?.first().map(manifest).transpose()?;
        Ok(manifest.map(|it| self.catalog.insert(CheckpointKey::of(&it.checkpoint), it.into())))
    }

    async fn fetch(&self, pin: &Pin) -> Result<()> {
        let volume = pin.volume()?;
        let began = Instant::now();
        // Garbage collection may be deleting an earlier local copy, so wait for it.
        self.catalog.wait_for_collection().await;
        while !self.volumes.is_here(&volume) {
            let namespace = &self.catalog.manifest(pin).await?.namespace;
            if let Some(upload) =
                self.shared.cluster_bucket.find(namespace, &pin.id.to_string()).await?
            {
                return self.volumes.download(namespace, &upload, &volume).await;
            }
            if !self.is_upload_pending(pin.id).await? || began.elapsed() >= UPLOAD_TIMEOUT {
                let message = format!(
                    "{} is not uploaded, and the node that took it does not send it",
                    pin.id
                );
                return Err(Error::new(ErrorKind::Unavailable, message)
                    .with_remedy("bring that node back, or use a checkpoint that is uploaded"));
            }
            self.tasks.check_open()?;
            tokio::time::sleep(UPLOAD_POLL).await;
        }
        Ok(())
    }

    /// A checkpoint that has no row is only a cache, and is evicted.
    async fn announce(&self, pin: &Pin) -> Result<()> {
        self.shared.db.put_checkpoint(&self.row(pin, false).await?).await?;
        self.upload_due.notify_one();
        Ok(())
    }

    async fn retract(&self, ids: &[CheckpointId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        self.shared.db.remove_checkpoints(&self.catalog.unpinned(ids.to_vec())).await
    }

    /// Finds one that another cluster has in the same bucket.
    async fn download_unlisted(
        &self,
        namespace: &Name,
        id: CheckpointId,
        cache: &dyn CacheUser,
    ) -> Result<Draft> {
        let Shared { db, cluster_bucket, .. } = &*self.shared;
        if !db.checkpoints(&[id]).await?.is_empty() {
            return Err(no_such_checkpoint(id));
        }
        let upload = cluster_bucket
            .search(namespace, &id.to_string())
            .await?
            .pop()
            .ok_or_else(|| no_such_checkpoint(id))?;
        let draft = Draft::create(&self.volumes.storage).await?;
        cluster_bucket.receive(namespace, &upload, &draft.path(), None).await?;
        let image = Images::volume(Manifest::read(&draft.path()).await?.spec.image)?;
        cache.keep(image.clone()).await;
        if let Some(upload) = cluster_bucket.search(namespace, &names::volume(&image)).await?.pop()
        {
            self.volumes.download(namespace, &upload, &image).await?;
        }
        Ok(draft)
    }
}
