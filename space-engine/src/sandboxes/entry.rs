//! One sandbox in memory: its record, its VM, and its locks.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, atomic::AtomicBool},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use space_api::{errors::no_such_sandbox, types::State};
use space_core::{
    CheckpointId, Error, ErrorKind, Machine, Name, Resources, Result, SandboxId,
    git::{Commit, Submission},
    lock, now,
};
use space_net::Gate;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use super::plan::{self, Observed, Step};
use crate::{
    checkpoints::Pin,
    record::{Desired, Record},
    vm::Instance,
};

/// How many connections to its workspace and its notes are served at once. More wait.
const MAX_INTERNAL_CONNECTIONS: usize = 16;

/// A sandbox of this host.
///
/// Its locks are taken in the order of its fields: the operation lock, the write lock, the state.
#[derive(Debug)]
pub struct SandboxEntry {
    /// Its id.
    pub id: SandboxId,
    /// Its tenant.
    pub namespace: Name,
    /// Its way to the network, which outlives its VMs.
    pub gate: Arc<Gate>,
    /// Held throughout each lifecycle operation, as an [`OperationLock`].
    operation_lock: Arc<tokio::sync::Mutex<()>>,
    /// Held while the record is stored. A change of permissions or a removal takes only this, as an
    /// operation may be long.
    pub write_lock: tokio::sync::Mutex<()>,
    state: Mutex<EntryState>,
    pub(crate) internal_connections: Semaphore,
    /// Set if nothing is due soon, so that upkeep checks it only once a minute. A commit clears it.
    pub(crate) dormant: AtomicBool,
}

/// Proof that no other lifecycle operation runs on a sandbox.
#[derive(Debug)]
pub struct OperationLock {
    /// That sandbox.
    pub entry: Arc<SandboxEntry>,
    _guard: OwnedMutexGuard<()>,
}

impl OperationLock {
    /// Runs the operation. If the sandbox is removed meanwhile, any error becomes "was removed".
    pub(crate) async fn run<T>(&self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = operation.await;
        let is_removed = self.entry.state().record.desired == Desired::Removed;
        outcome.map_err(|error| if is_removed { self.entry.interrupted("removed") } else { error })
    }
}

/// What this process has of the VM that a record names.
#[derive(Clone, Debug, Default)]
pub(crate) enum VmHandle {
    #[default]
    None,
    /// An earlier runtime has left it running.
    Unadopted(Arc<dyn Machine>),
    Instance(Arc<Instance>),
}

/// The mutable state of a sandbox.
#[derive(Debug)]
pub struct EntryState {
    /// As it is stored.
    pub record: Record,
    /// How often the record has been written. It is 0 until the sandbox has been created.
    pub generation: u64,
    pub(crate) vm: VmHandle,
    /// Pins the checkpoint that the sandbox resumes from, so that it is not deleted.
    pub head_pin: Option<Pin>,
    /// Whether it has been destroyed, or has left this host.
    pub gone: bool,
    /// Whether it has moved to another host. This implies `gone`.
    pub moved: bool,
    /// Set once its idle policy has chosen to pause or suspend it, so that a new call waits for that.
    pub(crate) going_idle: bool,
    /// The size that it has been admitted at, for a start that is under way.
    pub(crate) admitted: Option<Resources>,
    /// How many handles each session has.
    pub handles: HashMap<u64, usize>,
    pub(crate) loans: Vec<Loan>,
    /// Why it could not be brought to its desired state.
    pub(crate) failure: Option<Error>,
    pub(crate) crashes: Vec<SystemTime>,
    pub(crate) activity: Activity,
    pub(crate) checkout: CheckoutState,
    /// The state that the last event named.
    pub(super) announced: Option<State>,
}

/// A secret that may be sent while a session lasts.
#[derive(Debug)]
pub(crate) struct Loan {
    pub(crate) session: u64,
    pub(crate) id: u64,
}

/// When things last happened, for the timeline and the idle policy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Activity {
    pub(crate) used: SystemTime,
    /// The last sign that anything in it may have changed.
    pub(crate) changed: SystemTime,
    pub(crate) memory_saved: SystemTime,
    pub(crate) disk_saved: SystemTime,
    /// How long the last checkpoint of its timeline has taken.
    pub(crate) timeline_cost: Duration,
    /// Before these times its timeline saves no memory, and no disk alone.
    pub(crate) memory_rests_until: SystemTime,
    pub(crate) disk_rests_until: SystemTime,
    pub(crate) thinned: SystemTime,
    /// When background work on it last failed.
    pub(crate) failed: Option<SystemTime>,
    /// When its guest was last polled, and the workload's processor time then.
    pub(crate) polled: SystemTime,
    pub(crate) cpu: Option<Duration>,
}

/// What goes on in a sandbox's checkout.
#[derive(Debug, Default)]
pub(crate) struct CheckoutState {
    /// Held throughout a submit or a sync.
    pub(crate) git_lock: Arc<tokio::sync::Mutex<()>>,
    /// Held throughout a save. It has what the script printed at the last one.
    pub(crate) save_lock: Arc<tokio::sync::Mutex<String>>,
    /// When the last save began.
    pub(crate) saved: Option<SystemTime>,
    /// Whether a rewind or a recovery may have made it older than the work that was last saved.
    pub(crate) was_rolled_back: bool,
    /// The error that the guest's Git was refused with, if the shared repository was unreachable.
    pub(crate) outage: Option<Error>,
    /// What came of its last pushes.
    pub(crate) outcomes: Vec<(Commit, Result<Submission>)>,
    /// The work that was last put on a branch.
    pub(crate) on_branch: Option<Commit>,
    /// The head of that branch, if it is in the repository that the workspace was taken from.
    pub(crate) in_directory: Option<Commit>,
    /// The checkpoint of its disk, if it was removed with work that could not be saved.
    pub(crate) kept_disk: Option<CheckpointId>,
}

impl CheckoutState {
    pub(crate) fn is_saving(&self) -> bool {
        self.save_lock.try_lock().is_err()
    }
}

impl SandboxEntry {
    /// A sandbox that has no VM, and has not been stored.
    pub(crate) fn new(record: Record, gate: Arc<Gate>) -> Self {
        let now = now();
        let activity = Activity {
            // The time of last use is stored only with other changes, so that of a VM may be stale.
            used: if record.vm.is_some() { now } else { record.used },
            changed: now,
            memory_saved: now,
            disk_saved: now,
            timeline_cost: Duration::ZERO,
            memory_rests_until: UNIX_EPOCH,
            disk_rests_until: UNIX_EPOCH,
            thinned: now,
            failed: None,
            polled: now,
            cpu: None,
        };
        Self {
            id: record.id,
            namespace: record.namespace.clone(),
            gate,
            operation_lock: Arc::default(),
            write_lock: Default::default(),
            state: Mutex::new(EntryState {
                record,
                generation: 0,
                vm: VmHandle::None,
                head_pin: None,
                gone: false,
                moved: false,
                going_idle: false,
                admitted: None,
                handles: HashMap::new(),
                loans: Vec::new(),
                failure: None,
                crashes: Vec::new(),
                activity,
                checkout: CheckoutState::default(),
                announced: None,
            }),
            internal_connections: Semaphore::new(MAX_INTERNAL_CONNECTIONS),
            dormant: false.into(),
        }
    }

    /// Waits until the operations before have ended.
    pub async fn lock(self: &Arc<Self>) -> OperationLock {
        let _guard = self.operation_lock.clone().lock_owned().await;
        OperationLock { entry: self.clone(), _guard }
    }

    pub(crate) fn try_lock(self: &Arc<Self>) -> Option<OperationLock> {
        let _guard = self.operation_lock.clone().try_lock_owned().ok()?;
        Some(OperationLock { entry: self.clone(), _guard })
    }

    /// Locks its state. Do not hold that across an `await`.
    pub fn state(&self) -> MutexGuard<'_, EntryState> {
        lock(&self.state)
    }

    /// A copy of its record.
    pub fn record(&self) -> Record {
        self.state().record.clone()
    }

    pub(crate) fn instance(&self) -> Option<Arc<Instance>> {
        self.state().instance().cloned()
    }

    /// Fails if it is being removed, or has moved. The second is `NotFound`, so that the caller
    /// looks for it elsewhere.
    pub fn check_present(&self) -> Result<()> {
        match &*self.state() {
            state if state.moved => Err(no_such_sandbox(self.id)),
            state if state.record.desired == Desired::Removed => Err(self.interrupted("removed")),
            _ => Ok(()),
        }
    }

    /// The error of calls that were under way when it was removed, rewound, suspended or stopped.
    pub(crate) fn interrupted(&self, how: &str) -> Error {
        Error::new(ErrorKind::Interrupted, format!("{} was {how}", self.id))
    }
}

impl EntryState {
    pub(crate) fn instance(&self) -> Option<&Arc<Instance>> {
        match &self.vm {
            VmHandle::Instance(instance) => Some(instance),
            _ => None,
        }
    }

    /// Why the runtime has paused its VM by itself, if it has.
    pub(crate) fn pause_reason(&self) -> Option<Error> {
        self.instance().filter(|it| it.end_reason().is_none())?.processors.held()
    }

    /// Notes that it is in use.
    pub(crate) fn touch(&mut self) {
        self.activity.used = now();
        self.activity.changed = self.activity.used;
    }

    /// When it was last used, or last changed by itself.
    pub fn last_active(&self) -> SystemTime {
        self.activity.used.max(self.activity.changed)
    }

    /// Whether it has been created, and is not being removed.
    pub fn is_visible(&self) -> bool {
        self.generation > 0 && self.record.desired != Desired::Removed
    }

    /// Whether its VM has died, and that has not been dealt with.
    pub fn has_lost_vm(&self) -> bool {
        self.observed() == Observed::Lost
    }

    pub(crate) fn observed(&self) -> Observed {
        match &self.vm {
            _ if self.gone => Observed::Gone,
            VmHandle::Unadopted(_) => Observed::Unadopted,
            VmHandle::Instance(instance) if instance.end_reason().is_some() => Observed::Lost,
            VmHandle::Instance(instance) if instance.is_paused() => Observed::Paused,
            VmHandle::Instance(_) => Observed::Running,
            VmHandle::None if self.record.vm.is_some() => Observed::Lost,
            VmHandle::None => Observed::Saved { memory: self.record.head_has_memory() },
        }
    }

    pub(crate) fn next_step(&self) -> Option<Step> {
        plan::next(self.record.desired, self.observed(), self.record.durable)
    }

    /// Whether the reconciler has nothing to do for it.
    pub fn is_settled(&self) -> bool {
        self.next_step().is_none()
    }

    /// Its state, as users are told.
    pub(crate) fn public_state(&self) -> State {
        match self.observed() {
            Observed::Gone if self.moved => State::Starting,
            Observed::Gone => State::Removed,
            Observed::Running if self.pause_reason().is_some() => State::Paused,
            Observed::Running => State::Running,
            Observed::Paused => State::Paused,
            _ if self.failure.is_some() => State::Failed,
            Observed::Lost if !self.record.durable => State::Failed,
            Observed::Lost | Observed::Unadopted => State::Starting,
            Observed::Saved { .. } if self.record.desired.needs_vm() => State::Starting,
            Observed::Saved { .. } if self.record.has_disk_failed => State::Failed,
            Observed::Saved { memory: true } => State::Suspended,
            Observed::Saved { memory: false } => State::Stopped,
        }
    }
}
