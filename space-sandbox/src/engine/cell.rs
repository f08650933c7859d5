//! One sandbox in memory: its record, its VM, and the one way in which they change.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use space_core::{Document, Error, ErrorKind, Machine, Name, Resources, Result, SandboxId, lock};

use super::{
    Desired, Engine,
    catalog::Pin,
    instance::Instance,
    plan::Observed,
    record::{KIND, Record},
    workspaces::checkout::Work,
};
use crate::{EventKind, Grant, SandboxInfo, State, stored};

#[derive(Debug)]
pub(crate) struct Cell {
    pub(super) id: SandboxId,
    pub(super) namespace: Name,
    pub(super) gate: Arc<space_net::Gate>,
    /// Held throughout each lifecycle operation.
    pub(super) turn: Arc<tokio::sync::Mutex<()>>,
    /// Held while the record is stored. A removal takes this and not the turn, which may be long.
    pub(super) writing: tokio::sync::Mutex<()>,
    live: Mutex<Live>,
    /// Room for its connections to its workspace and its notes.
    pub(super) visits: tokio::sync::Semaphore,
    /// Whether the upkeep has found nothing due for minutes. Any change to the record ends that.
    pub(super) dormant: AtomicBool,
}

/// What stands for the VM that a record names.
#[derive(Clone, Debug, Default)]
pub(super) enum Presence {
    #[default]
    None,
    Unclaimed(Arc<dyn Machine>),
    Instance(Arc<Instance>),
}

#[derive(Debug)]
pub(super) struct Live {
    pub(super) record: Record,
    /// 0 until it has been created.
    pub(super) generation: u64,
    pub(super) presence: Presence,
    /// Keeps the head from being removed.
    pub(super) pin: Option<Pin>,
    pub(super) gone: bool,
    /// Whether it is gone because it is another node's now.
    pub(super) moved: bool,
    #[cfg(feature = "cluster")]
    pub(super) standing: super::cluster::Standing,
    /// Set once it is chosen to be put to rest, so that a new call waits for that.
    pub(super) leaving: bool,
    /// What it has been granted of its quota, for a start that is under way.
    pub(super) admitted: Option<Resources>,
    /// How many handles each session has.
    pub(super) holds: HashMap<u64, usize>,
    /// The session that holds each loan of a secret, and its id.
    pub(super) loans: Vec<(u64, u64)>,
    /// Why it could not be brought to its desired state.
    pub(super) failure: Option<Error>,
    pub(super) crashes: Vec<SystemTime>,
    pub(super) pulse: Pulse,
    pub(super) work: Work,
    announced: Option<State>,
}

/// When things last happened, for the timeline and the idle policy.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pulse {
    pub(super) used: SystemTime,
    /// The last sign that anything in it may have changed.
    pub(super) stirred: SystemTime,
    pub(super) saved: SystemTime,
    pub(super) disk_saved: SystemTime,
    pub(super) thinned: SystemTime,
    pub(super) failed: Option<SystemTime>,
    /// The last look at it, and the workload's processor time then.
    pub(super) looked: SystemTime,
    pub(super) cpu: Option<Duration>,
}

impl Cell {
    pub(super) fn new(
        record: Record,
        gate: Arc<space_net::Gate>,
        masks: Arc<space_net::Masks>,
        generation: u64,
        presence: Presence,
        pin: Option<Pin>,
    ) -> Self {
        gate.set_masks(masks);
        let (id, namespace, now) = (record.id, record.namespace.clone(), SystemTime::now());
        // The time of last use is stored only with other changes, so that of a VM may be stale.
        let used = if record.vm.is_some() { now } else { record.used };
        let pulse = Pulse {
            used,
            stirred: now,
            saved: now,
            disk_saved: now,
            thinned: now,
            failed: None,
            looked: now,
            cpu: None,
        };
        let live = Live {
            record,
            generation,
            presence,
            pin,
            gone: false,
            moved: false,
            #[cfg(feature = "cluster")]
            standing: Default::default(),
            leaving: false,
            admitted: None,
            holds: HashMap::new(),
            loans: Vec::new(),
            failure: None,
            crashes: Vec::new(),
            pulse,
            work: Work::default(),
            announced: None,
        };
        Self {
            id,
            namespace,
            gate,
            turn: Arc::default(),
            writing: Default::default(),
            live: live.into(),
            visits: tokio::sync::Semaphore::new(super::outbound::MAX_VISITS),
            dormant: false.into(),
        }
    }

    pub(super) fn live(&self) -> MutexGuard<'_, Live> {
        lock(&self.live)
    }

    pub(super) fn record(&self) -> Record {
        self.live().record.clone()
    }

    pub(super) fn instance(&self) -> Option<Arc<Instance>> {
        self.live().instance().cloned()
    }

    /// A control plane takes `NotFound` as a reason to look where it is now.
    pub(super) fn check_present(&self) -> Result<()> {
        match &*self.live() {
            live if live.moved => Err(super::registry::absent(self.id)),
            live if live.record.desired == Desired::Removed => Err(self.interrupted("removed")),
            _ => Ok(()),
        }
    }

    /// The error of calls that were under way when it was removed, rewound, suspended or stopped.
    pub(super) fn interrupted(&self, how: &str) -> Error {
        Error::new(ErrorKind::Interrupted, format!("{} was {how}", self.id))
    }
}

impl Live {
    pub(super) fn instance(&self) -> Option<&Arc<Instance>> {
        match &self.presence {
            Presence::Instance(instance) => Some(instance),
            _ => None,
        }
    }

    /// Why its VM is held, if it is.
    pub(super) fn pause_reason(&self) -> Option<Error> {
        self.instance().filter(|it| it.fate().is_none())?.processors.held()
    }

    pub(super) fn touch(&mut self) {
        let now = SystemTime::now();
        (self.pulse.used, self.pulse.stirred) = (now, now);
    }

    pub(super) fn is_visible(&self) -> bool {
        self.generation > 0 && self.record.desired != Desired::Removed
    }

    pub(super) fn observed(&self) -> Observed {
        match &self.presence {
            _ if self.gone => Observed::Gone,
            Presence::Unclaimed(_) => Observed::Unclaimed,
            Presence::Instance(instance) if instance.fate().is_some() => Observed::Lost,
            Presence::Instance(instance) if instance.is_paused() => Observed::Paused,
            Presence::Instance(_) => Observed::Running,
            Presence::None if self.record.vm.is_some() => Observed::Lost,
            Presence::None => {
                Observed::Saved { memory: self.record.head.is_some_and(|head| head.memory) }
            }
        }
    }

    pub(super) fn state(&self) -> State {
        match self.observed() {
            Observed::Gone if self.moved => State::Starting,
            Observed::Gone => State::Removed,
            Observed::Running if self.pause_reason().is_some() => State::Paused,
            Observed::Running => State::Running,
            Observed::Paused => State::Paused,
            _ if self.failure.is_some() => State::Failed,
            Observed::Lost if !self.record.durable => State::Failed,
            Observed::Lost | Observed::Unclaimed => State::Starting,
            Observed::Saved { .. } if self.record.desired.needs_vm() => State::Starting,
            Observed::Saved { .. } if self.record.has_disk_failed => State::Failed,
            Observed::Saved { memory: true } => State::Suspended,
            Observed::Saved { memory: false } => State::Stopped,
        }
    }
}

impl Engine {
    /// Stores a change to the record, then applies it in memory together with `then`. This is the
    /// instant at which a step takes effect. Once a removal is stored, nothing else is.
    pub(super) async fn commit<T>(
        &self,
        cell: &Cell,
        change: impl FnOnce(&mut Record),
        then: impl FnOnce(&mut Live) -> T,
    ) -> Result<T> {
        let change = |record: &mut Record| {
            change(record);
            Ok(())
        };
        self.try_commit(cell, change, then).await
    }

    /// A [`commit`](Self::commit) of a change that may refuse to be made.
    pub(super) async fn try_commit<T>(
        &self,
        cell: &Cell,
        change: impl FnOnce(&mut Record) -> Result<()>,
        then: impl FnOnce(&mut Live) -> T,
    ) -> Result<T> {
        let _writing = cell.writing.lock().await;
        let (mut record, generation) = {
            let live = cell.live();
            (Record { used: live.pulse.used, ..live.record.clone() }, live.generation + 1)
        };
        cell.check_present()?;
        change(&mut record)?;
        self.write(cell, &mut record, generation).await?;
        let (pin, mut live) =
            (record.head_checkpoint().and_then(|id| self.catalog.hold(id)), cell.live());
        if live.moved {
            return Err(super::registry::absent(cell.id));
        }
        (live.record, live.generation, live.pin) = (record, generation, pin);
        self.enforce(cell, &live);
        cell.dormant.store(false, Ordering::Relaxed);
        Ok(then(&mut live))
    }

    async fn write(&self, cell: &Cell, record: &mut Record, generation: u64) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some((fleet, node)) = self.node() {
            return self.write_row(fleet, node, cell, record, generation).await;
        }
        match record.is_stored() {
            true => {
                self.state
                    .write(Document::new(KIND, cell.id, generation, stored::encode(record)?))
                    .await
            }
            false => Ok(()),
        }
    }

    /// Tells listeners its state, if that has changed.
    pub(super) fn announce(&self, cell: &Cell) {
        self.recount();
        let (state, before) = {
            let mut live = cell.live();
            // On its way out it is in no state worth telling.
            if live.moved || live.record.desired == Desired::Removed && !live.gone {
                return;
            }
            let state = live.state();
            (state, live.announced.replace(state))
        };
        if before != Some(state) {
            self.emit(cell, EventKind::Changed { state });
        }
    }

    pub(super) fn describe(&self, cell: &Cell) -> SandboxInfo {
        let live = cell.live();
        let (instance, fate) = (live.instance(), live.instance().and_then(|it| it.fate()));
        let machine = instance.filter(|_| fate.is_none()).map(|it| &it.machine);
        SandboxInfo {
            used: live.pulse.used,
            vmm_pid: machine.and_then(|it| it.pid()),
            walls: machine.map(|it| it.walls()).unwrap_or_default(),
            failure: live.failure.clone().or(fate).or(live.record.disk_failure()),
            pause_reason: live.pause_reason(),
            #[cfg(feature = "cluster")]
            node: self.node().map(|(_, node)| node.name.clone()),
            ..self.describe_record(&live.record, live.state())
        }
    }

    pub(super) fn describe_record(&self, record: &Record, state: State) -> SandboxInfo {
        let as_it_stands =
            |it: &Grant| Grant { revoked: lock(&self.roster).is_revoked(it), ..it.clone() };
        SandboxInfo {
            id: record.id,
            name: record.name.as_ref().map(Name::to_string),
            state,
            durable: record.durable,
            labels: record.habits.labels.clone(),
            resources: record.spec.resources,
            image: record.spec.image,
            created: record.created,
            used: record.used,
            expires: record.expires,
            suspends: record.suspends,
            timeline: record.timeline(self.default_timeline()),
            idle: record.habits.idle,
            recover_from: record.habits.recover_from,
            origin: record.origin,
            latest: record.latest,
            recovery: record.recovery.clone(),
            workspace: record.checkout.as_ref().map(|it| it.workspace.to_string()),
            branch: record.checkout.as_ref().map(|it| it.branch.to_string()),
            grants: record.grants.iter().map(as_it_stands).collect(),
            node: None,
            vmm_pid: None,
            walls: Vec::new(),
            failure: record.disk_failure(),
            pause_reason: None,
        }
    }
}
