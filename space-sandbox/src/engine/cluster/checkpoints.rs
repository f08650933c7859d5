//! Checkpoints in a cluster. The database says which there are, and the catalog only what is here.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use space_core::{CheckpointId, Error, ErrorKind, Name, Result, SandboxId, Shelf, Volume};
use space_store::{Draft, Images, fleet::CheckpointRow};

use super::{Fleet, Node, volumes};
use crate::{
    Checkpoint, Reason,
    engine::{
        Caller, Engine,
        catalog::{Entry, Pin, missing},
        cell::Cell,
        instance::Spec,
        manifest::{MANIFEST, Manifest},
        record::{Head, Record, Saved},
    },
    stored, template,
};

/// How long a checkpoint that is uploaded stays on its node too.
const KEPT: Duration = Duration::from_secs(3600);
/// How long a node waits for another to upload a checkpoint, and how often it looks.
const WAIT: (Duration, Duration) = (Duration::from_secs(600), Duration::from_millis(200));
/// How many other checkpoints go up before the heads are looked at again.
const BETWEEN: usize = 4;

pub(super) fn manifest(row: &CheckpointRow) -> Result<Manifest> {
    let mut manifest: Manifest =
        stored::decode(row.manifest.as_bytes(), format_args!("the manifest of {}", row.id))?;
    manifest.checkpoint.uploaded.0 = row.is_uploaded;
    Ok(manifest)
}

fn entry(row: &CheckpointRow) -> Option<Entry> {
    Entry::parse(&Volume::new(Shelf::Checkpoints, &row.volume).ok()?)
}

impl Fleet {
    pub(in crate::engine) async fn history(&self, sandbox: SandboxId) -> Result<Vec<Entry>> {
        let mut all = Vec::from_iter(self.db.reachable_of(sandbox).await?.iter().filter_map(entry));
        all.sort_by_key(|entry| entry.created);
        Ok(all)
    }

    /// The last checkpoint in a sandbox's line of history that is uploaded, if that is after its head.
    pub(super) async fn latest_uploaded(&self, record: &Record) -> Result<Option<(Head, Spec)>> {
        let rows = self.db.checkpoints_of(record.id).await?;
        let mut next = record.latest.map(|it| it.checkpoint);
        while let Some(row) = next.and_then(|id| rows.iter().find(|row| row.id == id.to_string())) {
            let Manifest { checkpoint, spec, .. } = manifest(row)?;
            if Some(checkpoint.id) == record.head_checkpoint() && row.is_uploaded {
                break;
            } else if row.is_uploaded {
                let head =
                    Head { saved: Saved::Checkpoint(checkpoint.id), memory: checkpoint.has_memory };
                return Ok(Some((head, spec)));
            }
            next = checkpoint.parent.map(|it| it.checkpoint);
        }
        Ok(None)
    }

    /// Removes the checkpoints of a sandbox that never came to be.
    pub(in crate::engine) async fn forget(&self, sandbox: SandboxId) -> Result<()> {
        let ids = Vec::from_iter(self.history(sandbox).await?.iter().map(|it| it.id));
        self.db.remove_checkpoints(&ids).await
    }

    pub(in crate::engine) async fn checkpoints(
        &self,
        namespace: &Name,
        sandbox: Option<SandboxId>,
    ) -> Result<Vec<Checkpoint>> {
        let rows = match sandbox {
            Some(sandbox) => self.db.checkpoints_of(sandbox).await?,
            None => self.db.checkpoints_in(namespace).await?,
        };
        let mut all =
            Vec::from_iter(rows.iter().filter_map(|row| Some(manifest(row).ok()?.checkpoint)));
        all.sort_by_key(Checkpoint::created);
        Ok(all)
    }
}

impl Engine {
    fn pin(&self, row: &CheckpointRow) -> Result<(Pin, Arc<Manifest>)> {
        let manifest = Arc::new(manifest(row)?);
        let entry = Entry::of(&manifest.checkpoint);
        let pin = if self.node().is_some() {
            self.catalog.enter(entry, manifest.clone())
        } else {
            entry.into()
        };
        Ok((pin, manifest))
    }

    pub(in crate::engine) async fn stored_checkpoint(
        &self,
        fleet: &Fleet,
        namespace: &Name,
        id: CheckpointId,
    ) -> Result<(Pin, Arc<Manifest>)> {
        let row = fleet.db.checkpoints(&[id]).await?.pop();
        self.pin(
            &row.filter(|row| !row.is_removed && row.namespace == namespace.as_str())
                .ok_or_else(|| missing(id))?,
        )
    }

    /// Pins a checkpoint, even if it is removed.
    pub(in crate::engine) async fn enter_checkpoint(
        &self,
        fleet: &Fleet,
        id: Option<CheckpointId>,
    ) -> Result<Option<Pin>> {
        let Some(id) = id else { return Ok(None) };
        if let Some(pin) = self.catalog.hold(id) {
            return Ok(Some(pin));
        }
        fleet.db.checkpoints(&[id]).await?.pop().map(|row| Ok(self.pin(&row)?.0)).transpose()
    }

    async fn row(&self, node: &Node, pin: &Pin, is_removed: bool) -> Result<CheckpointRow> {
        let manifest = self.manifest(pin).await?;
        Ok(CheckpointRow {
            id: pin.id.to_string(),
            namespace: manifest.namespace.to_string(),
            sandbox: pin.sandbox.to_string(),
            node: node.id.clone(),
            volume: pin.volume()?.key().into(),
            image: volumes::name(&Images::volume(manifest.spec.image)?),
            is_asked: pin.reason == Reason::Asked,
            is_uploaded: false,
            is_removed,
            manifest: stored::encode_briefly(&*manifest)?,
        })
    }

    /// Tells the cluster of a new checkpoint. Without that it is only a cache, and is evicted.
    pub(in crate::engine) async fn announce_checkpoint(
        &self,
        fleet: &Fleet,
        node: &Node,
        pin: &Pin,
    ) -> Result<()> {
        fleet.db.put_checkpoint(&self.row(node, pin, false).await?).await?;
        node.uploads.notify_one();
        Ok(())
    }

    pub(in crate::engine) async fn download_checkpoint(
        &self,
        fleet: &Fleet,
        pin: &Pin,
    ) -> Result<()> {
        let (volume, began) = (pin.volume()?, Instant::now());
        // An earlier copy may be on its way out.
        drop(self.catalog.collecting.lock().await);
        while !self.storage.path(&volume).exists() {
            let namespace = &self.manifest(pin).await?.namespace;
            if let Some(parcel) = fleet.vault.find(namespace, &pin.id.to_string()).await? {
                return self.receive(fleet, namespace, &parcel, &volume).await;
            }
            let row =
                fleet.db.checkpoints(&[pin.id]).await?.pop().ok_or_else(|| missing(pin.id))?;
            let is_other = fleet.node().is_some_and(|own| own.id != row.node);
            let is_live = fleet.db.nodes().await?.iter().any(|it| it.id == row.node && it.is_live);
            if !(is_other && is_live && began.elapsed() < WAIT.0) {
                let message = format!(
                    "{} is not uploaded, and the node that took it does not send it",
                    pin.id
                );
                return Err(Error::new(ErrorKind::Unavailable, message)
                    .with_remedy("bring that node back, or use a checkpoint that is uploaded"));
            }
            self.check_open()?;
            tokio::time::sleep(WAIT.1).await;
        }
        Ok(())
    }

    pub(in crate::engine) async fn upload_checkpoint(
        &self,
        pin: &Pin,
        base: Option<Saved>,
    ) -> Result<()> {
        let Some((fleet, node)) = self.node() else { return Ok(()) };
        let (manifest, row) = (self.manifest(pin).await?, self.row(node, pin, true).await?);
        let namespace = &manifest.namespace;
        // One that was removed, and is the head of a sandbox, is not collected from here on.
        fleet.db.put_checkpoint(&row).await?;
        self.upload(fleet, (namespace, &row.image), &Images::volume(manifest.spec.image)?, &[])
            .await?;
        let siblings = fleet.db.checkpoints_of(pin.sandbox).await?;
        let uploaded = siblings.iter().filter(|it| it.is_uploaded).filter_map(entry);
        let nearest =
            uploaded.max_by_key(|it| (it.memory >= pin.memory, it.created)).map(|it| it.id);
        let relatives =
            nearest.into_iter().chain(manifest.checkpoint.parent.map(|it| it.checkpoint));
        let bases = relatives.map(Saved::Checkpoint).chain(base).map(Saved::parcel);
        let mut bases = bases.collect::<Result<Vec<_>>>()?;
        bases.dedup();
        self.upload(fleet, (namespace, &row.id), &pin.volume()?, &bases).await?;
        fleet.db.put_checkpoint(&row).await.and(fleet.db.set_uploaded(pin.id).await)
    }

    /// Uploads a sandbox's head, which is then what it comes back from if this node is lost.
    pub(super) async fn secure(&self, cell: &Cell) -> Result<()> {
        let (Record { head, spec, abroad, .. }, pin, secured) = {
            let live = cell.live();
            (live.record.clone(), live.pin.clone(), live.standing.secured)
        };
        let (Some((fleet, _)), Some(head)) =
            (self.node(), head.filter(|it| Some(it.saved) != secured))
        else {
            return Ok(());
        };
        match head.saved {
            Saved::Checkpoint(id) => {
                let base = abroad.fallback.as_ref().map(|it| it.0.saved);
                self.upload_checkpoint(&pin.ok_or_else(|| missing(id))?, base).await?
            }
            Saved::Template(key) => {
                for volume in [Images::volume(spec.image)?, template::volume(key)?] {
                    self.upload(fleet, (&cell.namespace, &volumes::name(&volume)), &volume, &[])
                        .await?;
                }
            }
        }
        let fall_back = |record: &mut Record| {
            let is_behind = record.head.is_some_and(|now| now.saved != head.saved);
            record.abroad.fallback = is_behind.then(|| (head, spec).into());
        };
        cell.live().standing.secured = Some(head.saved);
        if cell.live().record.abroad.fallback.is_some() {
            let noted = self.commit(cell, fall_back, |_| ()).await;
            noted.inspect_err(|_| cell.live().standing.secured = secured)?;
        }
        Ok(())
    }

    /// Uploads every head, and a few other checkpoints. One that fails does not hold up the rest.
    pub(super) async fn upload_some(self: &Arc<Self>) -> Result<()> {
        let Some((_, node)) = self.node() else { return Ok(()) };
        let mut outcome = Ok(());
        for cell in self.cells() {
            let is_due = {
                let live = cell.live();
                let is_secured = live.standing.secured == live.record.head.map(|head| head.saved);
                live.record.durable && live.is_visible() && !is_secured
            };
            if is_due
                && let Err(error) = self.secure(&cell).await
                && cell.check_present().is_ok()
            {
                outcome = Err(error);
            }
        }
        if self.upload_others(BETWEEN).await? {
            node.uploads.notify_one();
        }
        if node.is_draining() { outcome.and(self.empty().await) } else { outcome }
    }

    /// Uploads the `most` that matter most of the checkpoints that are local. Says whether more are left.
    pub(super) async fn upload_others(&self, most: usize) -> Result<bool> {
        let Some((fleet, _)) = self.node() else { return Ok(false) };
        let mut local =
            Vec::from_iter(fleet.db.local_checkpoints().await?.iter().filter_map(entry));
        local.sort_by_key(|it| std::cmp::Reverse((it.reason == Reason::Asked, it.created)));
        let (has_more, mut outcome) = (local.len() > most, Ok(()));
        for entry in local.into_iter().take(most) {
            let base =
                self.cell(entry.sandbox).and_then(|cell| Some(cell.live().record.head?.saved));
            match self.catalog.hold(entry.id) {
                Some(pin) if self.storage.path(&pin.volume()?).exists() => {
                    outcome = outcome.and(self.upload_checkpoint(&pin, base).await);
                }
                // The disk budget has taken it.
                _ => fleet.db.remove_checkpoints(&[entry.id]).await?,
            }
        }
        outcome.map(|()| has_more)
    }

    /// Frees the copies of checkpoints that are removed, or that are old and in the bucket.
    pub(super) async fn evict_checkpoints(&self) -> Result<()> {
        let Some((fleet, _)) = self.node() else { return Ok(()) };
        let ids = Vec::from_iter(self.catalog.on_disk().iter().map(|pin| pin.id));
        // One that nothing pins has been announced, or never will be.
        for ids in self.catalog.unpinned(ids).chunks(1000) {
            let rows = fleet.db.checkpoints(ids).await?;
            let rows: HashMap<_, _> =
                rows.iter().filter_map(|row| Some((entry(row)?.id, row))).collect();
            let is_young = |row| {
                entry(row).is_some_and(|it| !it.created.elapsed().is_ok_and(|age| age > KEPT))
            };
            let stays = |id| {
                rows.get(id)
                    .is_some_and(|row| !row.is_removed && (!row.is_uploaded || is_young(row)))
            };
            self.catalog.drop_spare(
                Vec::from_iter(ids.iter().filter(|id| !stays(id)).copied()),
                usize::MAX,
            );
        }
        self.collect().await
    }
}

impl Caller {
    /// Makes a checkpoint that another cluster has in the same bucket one of the new sandbox `sandbox`.
    pub(in crate::engine) async fn borrow(
        &self,
        fleet: &Fleet,
        id: CheckpointId,
        sandbox: SandboxId,
    ) -> Result<Pin> {
        let (namespace, vault) = (&self.namespace, &fleet.vault);
        if !fleet.db.checkpoints(&[id]).await?.is_empty() {
            return Err(missing(id));
        }
        let parcel =
            vault.search(namespace, &id.to_string()).await?.pop().ok_or_else(|| missing(id))?;
        let draft = Draft::create(&self.storage).await?;
        vault.receive(namespace, &parcel, &draft.path()).await?;
        let Manifest { checkpoint: then, spec, sent, .. } = Manifest::read(&draft.path()).await?;
        let spec = Spec { lineage: None, ..spec };
        std::fs::remove_file(draft.path().join(MANIFEST))?;
        let image = Images::volume(spec.image)?;
        self.use_cached(&image).await;
        if let Some(parcel) = vault.search(namespace, &volumes::name(&image)).await?.pop() {
            self.backends.receive(fleet, namespace, &parcel, &image).await?;
        }
        let checkpoint =
            Checkpoint::new(sandbox, &spec, &then.isolation, Reason::Move, then.has_memory);
        let masks = self.masks_of(sandbox);
        masks.inherit(&sent).await?;
        self.publish(draft, &checkpoint, namespace, &spec).await
    }
}
