//! Takes the steps that [`plan`] decides on.

use std::{sync::Arc, time::SystemTime};

use futures::future::BoxFuture;
use space_core::{Error, ErrorKind, Result};
use tracing::Instrument;

use super::{
    Desired, Engine,
    cell::{Cell, Presence},
    instance::{Instance, Origin},
    manifest::BOOT_COLD,
    plan::{self, Step},
    record::{Record, Vm},
};
use crate::{EventKind, Reason};

impl Engine {
    /// Takes steps until there is none to take. The caller has the turn.
    pub(super) async fn settle(self: &Arc<Self>, cell: &Arc<Cell>) -> Result<()> {
        loop {
            let step = {
                let mut live = cell.live();
                live.failure = None;
                plan::next(live.record.desired, live.observed(), live.record.durable)
            };
            self.announce(cell);
            let Some(step) = step else { return Ok(()) };
            let span = tracing::info_span!("step", sandbox = %cell.id, ?step);
            if let Err(error) = self.take(cell, step).instrument(span).await {
                cell.live().failure = Some(error.clone());
                self.announce(cell);
                return Err(error);
            }
        }
    }

    async fn take(self: &Arc<Self>, cell: &Arc<Cell>, step: Step) -> Result<()> {
        let instance = || cell.instance().ok_or_else(|| cell.interrupted("removed"));
        match step {
            Step::Start => {
                let record = cell.record();
                let (directory, manifest) = self.open_head(&record).await?;
                let origin = manifest
                    .origin(self, directory, record.head.is_some_and(|head| head.memory))
                    .await?;
                // A booted template may have been made anew.
                let authority = manifest.authority_for(&record.namespace).or(record.spec.authority);
                let trust = |record: &mut Record| record.spec.authority = authority.clone();
                self.start(cell, origin, None, trust).await
            }
            Step::Adopt => {
                self.note_saved_work(cell, false).await?;
                self.adopt(cell).await
            }
            Step::Pause => {
                let is_saved = self.keep_work_safe(cell).await;
                instance()?.set_paused(true).await?;
                self.note_saved_work(cell, is_saved).await
            }
            Step::Resume => {
                self.note_saved_work(cell, false).await?;
                instance()?.set_paused(false).await
            }
            Step::Save { memory } => {
                let (reason, how) =
                    if memory { (Reason::Suspend, "suspended") } else { (Reason::Stop, "stopped") };
                self.put_to_rest(cell, &*instance()?, reason, how).await
            }
            Step::ForgetMemory => {
                self.commit(
                    cell,
                    |record| record.head.iter_mut().for_each(|head| head.memory = false),
                    |_| (),
                )
                .await
            }
            Step::Salvage => self.salvage(cell).await,
            Step::Destroy => self.dispose_of(cell).await,
        }
    }

    /// Notes whether its workspace has all of its work, which holds only while it stands still.
    async fn note_saved_work(&self, cell: &Cell, is_saved: bool) -> Result<()> {
        if cell.live().record.work_is_saved == is_saved {
            return Ok(());
        }
        self.commit(cell, |record| record.work_is_saved = is_saved, |_| ()).await
    }

    /// Starts a VM, and puts it in place of any other as it stores `change`. To the next runtime,
    /// the new one is garbage until then, and the old one afterwards.
    ///
    /// One that was started from `origin` ahead of time and is `waiting` serves, unless it has died.
    pub(super) async fn start(
        self: &Arc<Self>,
        cell: &Arc<Cell>,
        origin: Origin,
        waiting: Option<Instance>,
        change: impl Fn(&mut Record),
    ) -> Result<()> {
        let (mut record, is_new) = (cell.record(), cell.live().generation == 0);
        change(&mut record);
        let is_restore = matches!(origin, Origin::Whole(..));
        let started = match resume(waiting).await {
            Some(instance) => Ok(instance),
            None => {
                Instance::start(&self.backends, &cell.gate, &record.spec, origin, record.frozen)
                    .await
            }
        };
        let instance = Arc::new(started.map_err(|error| match error.kind() {
            ErrorKind::VmFailed if is_restore => error.with_remedy(BOOT_COLD),
            _ => error,
        })?);
        let mut released = Ok(());
        let install = async {
            let prepare = Box::pin(self.prepare(cell, &instance, &record, is_restore, is_new));
            let is_held = || instance.processors.held().is_some();
            match instance.unless_held(prepare).await {
                // A sandbox that exists must be able to wake, so that its owner can repair it.
                Err(error) if !is_new && instance.fate().is_none() && !is_held() => {
                    self.emit(cell, EventKind::Failed { error })
                }
                prepared => prepared?,
            }
            if record.durable {
                instance.secure_disk().await?;
                // No record may name a VM that would die with this process.
                released = instance.machine.release();
            }
            let vm =
                Some(Vm { key: instance.volume.key().into(), backend: instance.backend.clone() });
            let store = |record: &mut Record| {
                change(record);
                (record.vm, record.work_is_saved, record.has_disk_failed) = (vm, false, false);
            };
            self.commit(cell, store, |live| {
                live.touch();
                live.pulse.cpu = None;
                std::mem::replace(&mut live.presence, Presence::Instance(instance.clone()))
            })
            .await
        };
        let old = match install.await {
            Ok(old) => old,
            Err(error) => {
                instance.stop(error.clone()).await;
                return Err(error);
            }
        };
        if record.durable {
            instance.keep();
        }
        if let Err(error) = released {
            self.emit(cell, EventKind::Failed { error });
        }
        self.watch(cell, &instance);
        self.dismiss(old, record.vm, cell.interrupted("rewound")).await
    }

    async fn prepare(
        &self,
        cell: &Cell,
        instance: &Instance,
        record: &Record,
        is_restore: bool,
        is_new: bool,
    ) -> Result<()> {
        let (guest, service) = (instance.with(&record.spec.settings), &record.spec.service);
        if record.frozen {
            return Ok(());
        } else if is_new && record.make_checkout {
            self.make_checkout(cell, &guest).await?;
            // A crash would otherwise leave its files empty, and that would pass for its work.
            instance.sync(true).await?;
        }
        if is_new && record.make_workdir {
            guest.make_workdir(&record.spec.settings).await?;
        }
        if is_restore {
            service.restored(&guest, self.guest_timeout).await
        } else {
            service.start(&guest).await
        }
    }

    /// Ends a VM that no record names any more, and removes its files.
    pub(super) async fn dismiss(
        &self,
        presence: Presence,
        vm: Option<Vm>,
        reason: Error,
    ) -> Result<()> {
        match (presence, vm) {
            (Presence::Instance(instance), _) => instance.stop(reason).await,
            (Presence::Unclaimed(machine), Some(vm)) => {
                self.clear_away(Some(&*machine), &vm.volume()?).await
            }
            (_, Some(vm)) => self.clear_away(None, &vm.volume()?).await,
            (_, None) => {}
        }
        Ok(())
    }

    /// Reconciles the sandbox when this VM ends.
    fn watch(self: &Arc<Self>, cell: &Arc<Cell>, instance: &Instance) {
        let (engine, cell, ended) =
            (Arc::downgrade(self), Arc::downgrade(cell), instance.ended.clone());
        tokio::spawn(async move {
            ended.cancelled().await;
            if let Some((engine, cell)) = engine.upgrade().zip(cell.upgrade()) {
                engine.settle_later(cell);
            }
        });
    }

    pub(super) fn settle_later(self: Arc<Self>, cell: Arc<Cell>) {
        let tasks = self.tasks.clone();
        let settle: BoxFuture<'static, ()> = Box::pin(async move {
            let _turn = cell.turn.lock().await;
            let has_failed = cell.live().failure.is_some();
            if self.check_open().is_ok()
                && !has_failed
                && let Err(error) = self.settle(&cell).await
            {
                self.emit(&cell, EventKind::Failed { error });
            }
        });
        tasks.spawn(settle);
    }

    async fn adopt(self: &Arc<Self>, cell: &Arc<Cell>) -> Result<()> {
        let (record, presence) = (cell.record(), cell.live().presence.clone());
        let (Presence::Unclaimed(machine), Some(vm)) = (presence, record.vm) else { return Ok(()) };
        match Instance::adopt(
            &self.backends,
            &cell.gate,
            &record.spec,
            machine.clone(),
            vm.volume()?,
            vm.backend,
        )
        .await
        {
            Ok(instance) => {
                self.watch(cell, &instance);
                cell.live().presence = Presence::Instance(Arc::new(instance));
                self.emit(cell, EventKind::Adopted);
            }
            Err(error) if error.kind() == ErrorKind::VmFailed => {
                machine.kill().await;
                cell.live().presence = Presence::None;
            }
            // A guest that hangs may recover, and a rewind or a removal works without it.
            Err(error) => return Err(error.during("cannot adopt its VM")),
        }
        Ok(())
    }

    pub(super) async fn put_to_rest(
        &self,
        cell: &Cell,
        instance: &Instance,
        reason: Reason,
        how: &str,
    ) -> Result<()> {
        let memory = reason != Reason::Stop;
        if memory {
            self.check_disk_is_not_full().await?;
        }
        let is_saved = self.keep_work_safe(cell).await;
        if let Err(error) = instance.trim().await {
            tracing::debug!(%error, "a disk is saved with its free blocks");
        }
        if !memory && !instance.is_paused() {
            instance.sync(true).await?;
        }
        // It stays paused, so that it does nothing that the checkpoint lacks.
        instance.set_paused(true).await?;
        let (pin, _) = self.save(cell, reason, None, memory).await?;
        let rest = |record: &mut Record| {
            record.stand_on(&pin);
            record.vm = None;
            record.work_is_saved |= is_saved;
        };
        self.commit(cell, rest, |live| live.presence = Presence::None).await?;
        instance.stop(cell.interrupted(how).with_remedy("`attach` finds a process again")).await;
        self.thin(cell).await;
        Ok(())
    }

    /// Stores a desired state and makes it true, or else goes back to the one before. The caller has
    /// the turn.
    pub(super) async fn drive(self: &Arc<Self>, cell: &Arc<Cell>, desired: Desired) -> Result<()> {
        let Record { desired: before, spec, .. } = cell.record();
        let _admitted = (desired.needs_vm() && !before.needs_vm())
            .then(|| self.admit(cell, spec.resources))
            .transpose()?;
        let aim = async |desired| {
            if cell.live().record.desired != desired {
                let change = |record: &mut Record| {
                    record
                        .suspends
                        .take_if(|time| desired.needs_vm() && *time <= SystemTime::now());
                    record.desired = desired;
                };
                self.commit(cell, change, |_| ()).await?;
            }
            self.settle(cell).await?;
            cell.instance().and_then(|instance| instance.fate()).map_or(Ok(()), Err)
        };
        let outcome = aim(desired).await;
        if outcome.is_err() && before != desired {
            let _ = aim(before).await;
        }
        outcome
    }

    /// Runs a lifecycle operation after those before it, on a sandbox that has settled if it can.
    pub(super) async fn in_turn<T>(
        self: &Arc<Self>,
        cell: &Arc<Cell>,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let _turn = cell.turn.lock().await;
        cell.check_present().and_then(|()| self.check_open())?;
        cell.live().touch();
        let is_removed = || cell.live().record.desired == Desired::Removed;
        operation
            .await
            .map_err(|error| if is_removed() { cell.interrupted("removed") } else { error })
    }
}

async fn resume(waiting: Option<Instance>) -> Option<Instance> {
    let instance = waiting?;
    let Err(error) = instance.set_paused(false).await else { return Some(instance) };
    tracing::warn!(%error, "a member of a pool does not run");
    instance.stop(error).await;
    None
}
