//! Makes checkpoints of a sandbox, from its VM or from files, and thins them.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use space_core::{
    CheckpointId, Error, ErrorKind, IsolationInfo, Name, Result, SandboxId, Volume, random,
};
use space_net::Subject;
use space_store::Draft;

use super::{
    Backends, Engine,
    catalog::{Entry, Pin},
    cell::Cell,
    instance::{Instance, Purpose, Spec},
    manifest::Manifest,
    record::{Head, Record, Saved},
    retention,
};
use crate::{Checkpoint, EventKind, Reason};

impl Checkpoint {
    pub(super) fn new(
        sandbox: SandboxId,
        spec: &Spec,
        isolation: &IsolationInfo,
        reason: Reason,
        has_memory: bool,
    ) -> Self {
        Self {
            id: CheckpointId::from_bytes(random()),
            sandbox,
            parent: None,
            label: None,
            reason,
            created: SystemTime::now(),
            pause: Duration::ZERO,
            has_memory,
            resources: spec.resources,
            isolation: isolation.clone().into(),
            uploaded: Default::default(),
        }
    }
}

impl Instance {
    /// Fills a new draft, and describes it.
    async fn save(
        &self,
        backends: &Backends,
        id: SandboxId,
        spec: &Spec,
        reason: Reason,
        memory: bool,
    ) -> Result<(Draft, Checkpoint)> {
        let (draft, memory) =
            (Draft::create(&backends.storage).await?, memory && self.backend.memory_checkpoints);
        match self
            .capture(&draft.path(), if memory { Purpose::Checkpoint } else { Purpose::Disk })
            .await
        {
            Ok(pause) => Ok((
                draft,
                Checkpoint { pause, ..Checkpoint::new(id, spec, &self.backend, reason, memory) },
            )),
            Err(error) => {
                draft.discard().await;
                Err(error)
            }
        }
    }

    /// Saves it as a booted template. Other namespaces may start from that too.
    pub(crate) async fn save_as(
        &self,
        backends: &Backends,
        Subject { namespace, sandbox: id, .. }: Subject,
        spec: &Spec,
        volume: &Volume,
    ) -> Result<()> {
        let (draft, checkpoint) = self.save(backends, id, spec, Reason::Asked, true).await?;
        Manifest::publish(
            backends,
            draft,
            (checkpoint, namespace, spec.clone(), Default::default()),
            volume,
        )
        .await
        .map(drop)
    }
}

impl Record {
    /// Makes a checkpoint what it goes on from.
    pub(super) fn stand_on(&mut self, entry: &Entry) {
        self.head = Some(Head { saved: Saved::Checkpoint(entry.id), memory: entry.memory });
        self.latest = Some(entry.ancestor());
    }
}

impl Engine {
    /// Saves the present, whether that is in a VM or in the head. The caller has the turn.
    pub(super) async fn save(
        &self,
        cell: &Cell,
        reason: Reason,
        label: Option<String>,
        memory: bool,
    ) -> Result<(Pin, Checkpoint)> {
        let (record, began) = (cell.record(), SystemTime::now());
        let (draft, checkpoint) = match cell.instance() {
            Some(instance) => {
                instance.fate().map_or(Ok(()), Err)?;
                instance.save(self, cell.id, &record.spec, reason, memory).await?
            }
            None => self.copy_head(&record, reason, memory).await?,
        };
        if cell.live().moved {
            draft.discard().await;
            return Err(super::registry::absent(cell.id));
        }
        let checkpoint = Checkpoint { label, parent: record.latest, ..checkpoint };
        let pin = self.publish(draft, &checkpoint, &record.namespace, &record.spec).await?;
        {
            let pulse = &mut cell.live().pulse;
            (pulse.disk_saved, pulse.saved) = (began, if memory { began } else { pulse.saved });
        }
        self.emit(cell, EventKind::Checkpointed { checkpoint: checkpoint.clone() });
        Ok((pin, checkpoint))
    }

    async fn copy_head(
        &self,
        record: &Record,
        reason: Reason,
        memory: bool,
    ) -> Result<(Draft, Checkpoint)> {
        let (directory, manifest) = self.open_head(record).await?;
        let memory = memory && record.head.is_some_and(|head| head.memory);
        manifest.verify(&directory, memory).await?;
        let draft =
            self.copy(&directory, manifest.names(memory).map(Name::as_str).collect()).await?;
        let isolation = &manifest.checkpoint.isolation;
        Ok((draft, Checkpoint::new(record.id, &record.spec, isolation, reason, memory)))
    }

    /// Makes a checkpoint of the disk in its head, whatever has become of its VM.
    pub(super) async fn save_head(
        &self,
        cell: &Cell,
        reason: Reason,
        label: Option<String>,
    ) -> Result<Pin> {
        let record = cell.record();
        let (draft, checkpoint) = self.copy_head(&record, reason, false).await?;
        let checkpoint = Checkpoint { label, parent: record.latest, ..checkpoint };
        self.publish(draft, &checkpoint, &record.namespace, &record.spec).await
    }

    /// Saves the present, and notes that as what to return to after a crash if it has memory.
    pub(super) async fn advance(
        &self,
        cell: &Cell,
        reason: Reason,
        label: Option<String>,
        memory: bool,
    ) -> Result<(Pin, Checkpoint)> {
        let span = tracing::info_span!("checkpoint", sandbox = %cell.id, %reason);
        let advance = async {
            let (pin, checkpoint) = self.save(cell, reason, label, memory).await?;
            let note = |record: &mut Record| match pin.memory {
                true => record.stand_on(&pin),
                false => record.latest = Some(pin.ancestor()),
            };
            if let Err(error) = self.commit(cell, note, |_| ()).await {
                self.catalog.drop_spare([pin].map(|pin| pin.id), 1);
                return self.collect().await.and(Err(error));
            }
            self.thin(cell).await;
            Ok((pin, checkpoint))
        };
        tracing::Instrument::instrument(advance, span).await
    }

    pub(super) async fn publish(
        &self,
        draft: Draft,
        checkpoint: &Checkpoint,
        namespace: &Name,
        spec: &Spec,
    ) -> Result<Pin> {
        let sent = match self.is_in_cluster() {
            true => self.sent_by(spec.line(checkpoint.sandbox)).await?,
            false => Default::default(),
        };
        let entry = Entry::of(checkpoint);
        let about = (checkpoint.clone(), namespace.clone(), spec.clone(), sent);
        let manifest = Manifest::publish(self, draft, about, &entry.volume()?).await?;
        let pin = self.catalog.enter(entry, manifest.into());
        #[cfg(feature = "cluster")]
        if let Some((fleet, node)) = self.node() {
            self.announce_checkpoint(fleet, node, &pin).await?;
        }
        Ok(pin)
    }

    /// A new draft with clones of these files.
    pub(super) async fn copy(&self, directory: &Path, names: Vec<&str>) -> Result<Draft> {
        let draft = Draft::create(&self.storage).await?;
        for name in names {
            let cloned = async {
                self.storage
                    .clone_file(&File::open(directory.join(name))?, &draft.path().join(name))
                    .await
            };
            if let Err(error) = cloned.await {
                draft.discard().await;
                return Err(error);
            }
        }
        Ok(draft)
    }

    pub(super) async fn open_head(&self, record: &Record) -> Result<(PathBuf, Manifest)> {
        let lost = || {
            Error::new(ErrorKind::Corrupt, "the checkpoint that it was to go on from is missing")
                .with_remedy("rewind to another")
        };
        let (directory, name) = match record.head.ok_or_else(lost)?.saved {
            Saved::Template(key) => {
                let volume = crate::template::volume(key)?;
                self.fetch(&record.namespace, &volume).await?;
                (self.storage.path(&volume), "its template".into())
            }
            Saved::Checkpoint(id) => {
                (self.files_of(&self.catalog.hold(id).ok_or_else(lost)?).await?, id.to_string())
            }
        };
        let manifest = Manifest::read(&directory).await.map_err(|error| error.during(name))?;
        Ok((directory, manifest))
    }

    /// Removes the automatic checkpoints of a sandbox that its timeline has no more use for.
    pub(super) async fn thin(&self, cell: &Cell) {
        let thin = async {
            let spare = self.spare(cell, self.history(cell.id).await?);
            #[cfg(feature = "cluster")]
            if let Some(fleet) = self.fleet.as_ref().filter(|_| !spare.is_empty()) {
                fleet.db.remove_checkpoints(&self.catalog.unpinned(spare.clone())).await?;
            }
            self.catalog.drop_spare(spare, usize::MAX);
            self.collect().await
        };
        if let Err(error) = thin.await {
            self.emit(cell, EventKind::Failed { error });
        }
    }

    fn spare(&self, cell: &Cell, history: Vec<Entry>) -> Vec<CheckpointId> {
        let (now, reflinks) = (SystemTime::now(), self.storage.info().reflinks);
        let (timeline, is_chosen) = {
            let mut live = cell.live();
            live.pulse.thinned = now;
            (live.record.timeline(self.default_timeline()), live.record.habits.timeline.is_some())
        };
        // On a full disk a storage may seem to have no reflinks, which must not cost a week of history.
        let has_history = || history.iter().any(|entry| entry.reason == Reason::Timeline);
        let is_unwanted = timeline.is_off() && (is_chosen || !has_history());
        // A recovery names the checkpoint that has the processes which it has lost.
        let recovery = cell.live().record.recovery.clone();
        let recovery =
            recovery.filter(|it| !it.time.elapsed().is_ok_and(|age| age > timeline.reach));
        let promised = recovery.and_then(|it| it.memory);
        let automatic =
            history.into_iter().filter(|it| it.reason != Reason::Asked && Some(it.id) != promised);
        let (safety, series): (Vec<_>, Vec<_>) =
            automatic.partition(|entry| matches!(entry.reason, Reason::Undo | Reason::Crash));
        let points: Vec<_> = series.iter().map(|entry| (entry.created, entry.memory)).collect();
        let stays = retention::thin(&points, now, timeline.reach);
        let thinned = series.iter().zip(stays).filter(|(_, stays)| !stays || is_unwanted);
        let surplus =
            [(Reason::Undo, 2), (Reason::Crash, 4)].into_iter().flat_map(|(reason, copies)| {
                let newest_first = safety.iter().rev().filter(move |entry| entry.reason == reason);
                newest_first.enumerate().filter(move |(newer, entry)| {
                    *newer >= if reflinks { 16 } else { copies }
                        || now.duration_since(entry.created).is_ok_and(|age| age > timeline.reach)
                })
            });
        thinned.map(|(entry, _)| entry.id).chain(surplus.map(|(_, entry)| entry.id)).collect()
    }
}
