//! How sandboxes come to a node, and leave it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use futures::{StreamExt, stream};
use space_core::{Document, Error, ErrorKind, Result, lock};
use space_store::fleet::Writing;

use super::{Fleet, Node};
use crate::{
    Event, EventKind, Reason, RecoverFrom, Recovery, SandboxInfo, State,
    engine::{
        Caller, Desired, Engine,
        cell::{Cell, Presence},
        create::Seed,
        instance::{Origin, Spec},
        plan::Observed,
        record::{Head, Record, Saved},
    },
    stored, template,
};

/// A sandbox that has been at rest this long leaves its node, and costs nothing but its row.
const RESTING: Duration = Duration::from_secs(3600);

/// A head that is lost here is no worse off elsewhere.
fn unless_lost(error: Error) -> Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

impl Engine {
    /// Takes in the sandboxes that a control plane has given to this node.
    pub(super) async fn welcome_all(self: &Arc<Self>) -> Result<()> {
        let Some((fleet, node)) = self.node().filter(|(_, node)| node.is_open.load(Relaxed)) else {
            return Ok(());
        };
        let _door = node.door.lock().await;
        for document in fleet.db.records(false).await? {
            match self.welcome(fleet, node, &document).await {
                Ok(()) => fleet.db.arrived(&[document.id]).await?,
                Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
                Err(error) => {
                    tracing::warn!(%error, sandbox = document.id, "a sandbox is given back");
                    fleet.db.release(document.id.parse()?, document.generation).await?;
                }
            }
        }
        Ok(())
    }

    async fn welcome(
        self: &Arc<Self>,
        fleet: &Fleet,
        node: &Node,
        document: &Document,
    ) -> Result<()> {
        let Some(mut record) = stored::content::<Record>(document)? else { return Ok(()) };
        if self.cell(record.id).is_some_and(|cell| !cell.live().moved) {
            return Ok(());
        }
        let recovery = self.recover(fleet, &mut record).await?;
        let (holds, is_removed) =
            (std::mem::take(&mut record.abroad.holds), record.desired == Desired::Removed);
        for (session, _) in &holds {
            // One that has ended meanwhile is found out in a moment, as any other.
            fleet.db.join_session(*session).await?;
            lock(&self.registry).sessions.insert(*session);
        }
        let cell = self.enrol(record, document.generation, Presence::None).await?;
        cell.live().holds.extend(holds.clone());
        lock(&node.sessions).extend(holds.into_iter().map(|(session, _)| session));
        if let Some(recovery) = recovery.filter(|_| !is_removed) {
            cell.live().work.has_gone_back = true;
            self.emit(&cell, EventKind::Recovered { recovery });
            // If this fails, it is written again in the background.
            let _ = self.commit(&cell, |_| (), |_| ()).await;
        }
        self.clone().settle_later(cell);
        Ok(())
    }

    /// Makes a record go on from the last head that can be had, if its node was lost with anything later.
    async fn recover(&self, fleet: &Fleet, record: &mut Record) -> Result<Option<Recovery>> {
        let mut has_lost = record.vm.take().is_some();
        let is_at_hand = async |saved: Saved| {
            let volume = match saved {
                Saved::Template(key) => Some(template::volume(key)?),
                Saved::Checkpoint(id) => {
                    self.catalog.hold(id).map(|pin| pin.volume()).transpose()?
                }
            };
            let is_here = volume.is_some_and(|volume| self.storage.path(&volume).exists());
            Ok::<_, Error>(
                is_here || fleet.vault.find(&record.namespace, &saved.parcel()?).await?.is_some(),
            )
        };
        let mut back = None;
        if let Some((head, fallback)) = record.head.zip(record.abroad.fallback.clone())
            && !is_at_hand(head.saved).await?
            && is_at_hand(fallback.0.saved).await?
        {
            back = Some(*fallback);
        }
        // The newest state that is uploaded wins, unless it was told to keep its processes.
        let reachable = back.as_ref().map(|it| it.0).or(record.head);
        let with_memory = match reachable {
            Some(Head { saved: Saved::Checkpoint(id), memory: true }) => Some(id),
            _ => record.last_with_memory().filter(|_| back.is_none()),
        };
        let wants_memory = record.habits.recover_from == RecoverFrom::Memory
            && reachable.is_some_and(|head| head.memory);
        if (has_lost || back.is_some()) && !wants_memory {
            back = fleet.latest_uploaded(record).await?.or(back);
        }
        if let Some((head, spec)) = back {
            let Spec { settings, lineage, .. } = record.spec.clone();
            record.spec = Spec { settings, lineage, ..spec };
            (record.head, record.abroad.fallback, has_lost) = (Some(head), None, true);
        }
        if !has_lost {
            return Ok(None);
        }
        let (from, time) =
            (self.enter_checkpoint(fleet, record.head_checkpoint()).await?, SystemTime::now());
        let saved = from.as_ref().map_or(record.created, |from| from.created);
        record.latest = from.as_ref().map(|from| from.ancestor());
        let processes_lost = !record.head.is_some_and(|head| head.memory);
        record.work_is_saved = false;
        record.note_recovery(Recovery {
            time,
            cause: "its node was lost".into(),
            checkpoint: from.map(|from| from.id),
            lost: time.duration_since(saved).unwrap_or_default(),
            disk: None,
            files_lost: true,
            processes_lost,
            memory: with_memory.filter(|_| processes_lost),
        });
        Ok(record.recovery.clone())
    }

    /// Saves and uploads a sandbox, and lets go of it. If that fails, it goes on here.
    pub(in crate::engine) async fn release(self: &Arc<Self>, cell: Arc<Cell>) -> Result<()> {
        let engine = self.clone();
        let release = async move {
            let _turn = cell.turn.lock().await;
            let released = engine.hand_back(&cell).await;
            if released.is_err() && cell.check_present().is_ok() {
                let _ = engine.settle(&cell).await;
            }
            released.map_err(|error| error.during(format!("cannot move {}", cell.id)))
        };
        self.finish(release).await
    }

    async fn hand_back(self: &Arc<Self>, cell: &Arc<Cell>) -> Result<()> {
        let Some((fleet, node)) = self.node() else { return Ok(()) };
        cell.check_present()?;
        if matches!(cell.live().observed(), Observed::Lost | Observed::Unclaimed) {
            self.settle(cell).await?;
        }
        if let Some(instance) = cell.instance() {
            // Most of it goes up while it runs, and a bucket that is away does not stop it at all.
            self.secure(cell).await.or_else(unless_lost)?;
            self.advance(cell, Reason::Move, None, true).await?;
            self.secure(cell).await?;
            self.put_to_rest(cell, &instance, Reason::Move, "moved to another node").await?;
        }
        self.secure(cell).await.or_else(unless_lost)?;
        let holds = Vec::from_iter(cell.live().holds.clone());
        self.commit(cell, |record| record.abroad.holds = holds, |_| ()).await?;
        // Until the database has answered, nobody can tell whose it is.
        let _writing = cell.writing.lock().await;
        let generation = {
            let mut live = cell.live();
            (live.moved, live.gone, live.pin) = (true, true, None);
            live.generation
        };
        let _door = loop {
            let door = node.door.lock().await;
            match fleet.db.release(cell.id, generation).await {
                Err(_) if self.check_open().is_ok() => drop(door),
                released => break released.map(|()| door)?,
            }
            tokio::time::sleep(fleet.beat()).await;
        };
        lock(&self.registry).remove(cell);
        self.recount();
        Ok(())
    }

    /// Takes no more sandboxes, gives away those that it has, and uploads every checkpoint.
    pub(in crate::engine) async fn drain(self: &Arc<Self>) -> Result<()> {
        let Some((fleet, node)) = self.node() else { return Ok(()) };
        fleet.db.set_draining(&node.id, true).await?;
        node.draining.store(true, Relaxed);
        self.refresh().await?;
        self.empty().await
    }

    pub(super) async fn empty(self: &Arc<Self>) -> Result<()> {
        let Some((fleet, node)) = self.node() else { return Ok(()) };
        let give = async |cell: Arc<Cell>| {
            if fleet.db.peers().await?.contains(&node.id) {
                return Err(Error::new(ErrorKind::Interrupted, "the node takes sandboxes again"));
            }
            let is_spent = {
                let live = cell.live();
                let is_dead = !live.record.durable
                    && live.generation > 0
                    && live.observed() == Observed::Lost;
                is_dead || live.record.frozen || live.record.desired == Desired::Removed
            };
            let given =
                if is_spent { self.remove(&cell).await } else { self.release(cell.clone()).await };
            given.or_else(|error| if cell.live().gone { Ok(()) } else { Err(error) })
        };
        let at_once = std::thread::available_parallelism().map_or(1, usize::from);
        let moves = Vec::from_iter(self.cells().into_iter().map(give));
        let outcomes: Vec<_> = stream::iter(moves).buffer_unordered(at_once).collect().await;
        outcomes
            .into_iter()
            .collect::<Result<()>>()
            .and(self.upload_others(usize::MAX).await.map(drop))
    }

    pub(super) async fn release_resting(self: &Arc<Self>) -> Result<()> {
        let is_resting = |cell: &Arc<Cell>| {
            let live = cell.live();
            let is_old =
                live.pulse.used.max(live.pulse.stirred).elapsed().is_ok_and(|time| time > RESTING);
            live.record.durable
                && live.is_visible()
                && live.record.vm.is_none()
                && live.is_settled()
                && is_old
        };
        for cell in self.cells() {
            if is_resting(&cell) {
                self.release(cell).await?;
            }
        }
        Ok(())
    }

    /// Ends its copies of the sandboxes that are no longer its own.
    pub(super) async fn abandon_all(&self) {
        let reason = Error::new(
            ErrorKind::Interrupted,
            "its node was taken for lost, and it goes on elsewhere",
        );
        for cell in self.cells() {
            let (presence, vm) = {
                let mut live = cell.live();
                (live.moved, live.gone, live.pin) = (true, true, None);
                // A VM that is being started is out of reach, and must be able to do nothing.
                self.enforce(&cell, &live);
                (std::mem::take(&mut live.presence), live.record.vm.clone())
            };
            lock(&self.registry).remove(&cell);
            let _ = self.dismiss(presence, vm, reason.clone()).await;
        }
        self.recount();
    }
}

impl Caller {
    /// Stores a fork that this node has no room for, for another to start. Its head is uploaded.
    pub(in crate::engine) async fn send_fork(
        &self,
        fleet: &Fleet,
        mut record: Record,
        seed: &Seed,
    ) -> Result<SandboxInfo> {
        fleet.seal(&mut record, seed.endowment.values.clone());
        let mut row = record.row(1)?;
        if let Origin::Whole(_, restorer) = &seed.origin {
            row.needs = Some(Some(restorer.clone()));
        }
        self.put_row(fleet, &row, Writing::Unplaced).await?;
        let (namespace, agent) = (self.namespace.to_string(), record.holder().map(String::from));
        let (time, sandbox, kind) = (SystemTime::now(), record.id, EventKind::Created);
        let _ = self.events.send(Event { time, namespace, sandbox, agent, kind });
        Ok(self.describe_record(&record, State::Starting))
    }
}
