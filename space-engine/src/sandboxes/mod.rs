//! The sandboxes of this host, and [the one way](Sandboxes::commit) in which their records change.

mod entry;
mod events;
mod holds;
mod lookup;
pub(crate) mod plan;
mod registry;
mod store;

use std::sync::{Arc, Mutex, atomic::Ordering::Relaxed};

pub use entry::{EntryState, OperationLock, SandboxEntry};
pub(crate) use entry::{Loan, VmHandle};
pub(crate) use lookup::HostRecords;
use space_api::{
    Caller,
    errors::no_such_sandbox,
    types::{EventKind, Grant, event},
};
use space_core::{Error, ErrorKind, GrantId, Name, Result, lock};
use space_net::Outcome;
pub(crate) use store::LocalRecords;
pub use store::RecordStore;
use tokio::sync::watch;

use self::{events::EventBus, registry::Registry};
use crate::{
    access::{Access, RosterListener},
    checkpoints::Catalog,
    home::HomeLock,
    questions::Questions,
    record::{Desired, Record},
    tasks::Tasks,
};

/// What [`Sandboxes`] is made of.
pub(crate) struct Parts {
    pub(crate) store: Arc<dyn RecordStore>,
    pub(crate) access: Arc<Access>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) questions: Arc<Questions>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) host_name: Option<String>,
    pub(crate) home_lock: HomeLock,
}

/// The sandboxes of this host.
#[derive(Debug)]
pub struct Sandboxes {
    /// An entry's state may be locked while this is, and not the other way round.
    registry: Mutex<Registry>,
    pub(crate) events: EventBus,
    /// Told whenever a sandbox may have taken or freed some of the host's memory.
    pub(crate) usage_changed: watch::Sender<()>,
    /// The timeline of a durable sandbox that has not chosen one.
    pub(crate) store: Arc<dyn RecordStore>,
    access: Arc<Access>,
    catalog: Arc<Catalog>,
    questions: Arc<Questions>,
    tasks: Arc<Tasks>,
    host_name: Option<String>,
    /// The last field, so that the home stays locked until nothing can change a record any more.
    home_lock: Mutex<Option<HomeLock>>,
}

impl Sandboxes {
    pub(crate) fn new(parts: Parts) -> Arc<Self> {
        let sandboxes = Arc::new(Self {
            registry: Mutex::default(),
            events: EventBus::default(),
            usage_changed: watch::Sender::default(),
            store: parts.store,
            access: parts.access,
            catalog: parts.catalog,
            questions: parts.questions,
            tasks: parts.tasks,
            host_name: parts.host_name,
            home_lock: Mutex::new(Some(parts.home_lock)),
        });
        sandboxes.access.set_listener(Arc::downgrade(&sandboxes) as _);
        sandboxes
    }

    /// Fails if a sandbox of the namespace has this name.
    pub(crate) fn check_name(&self, namespace: &Name, name: Option<&Name>) -> Result<()> {
        lock(&self.registry).check_name(namespace, name)
    }

    /// Adds a sandbox that is about to start. An ephemeral one gets a handle in `session`.
    pub(crate) fn insert_new(&self, entry: &Arc<SandboxEntry>, session: Option<u64>) -> Result<()> {
        let Record { name, durable, .. } = entry.record();
        let mut registry = lock(&self.registry);
        self.tasks.check_open()?;
        registry.check_name(&entry.namespace, name.as_ref())?;
        if !durable && !registry.count_handle(session, entry) {
            let message = "an ephemeral sandbox needs a session that is open";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        registry.insert(entry.clone());
        Ok(())
    }

    /// Adds a sandbox that was stored.
    pub(crate) fn insert_stored(&self, entry: Arc<SandboxEntry>) {
        lock(&self.registry).insert(entry);
    }

    /// Takes out a sandbox that this host is done with.
    pub fn forget(&self, entry: &SandboxEntry) {
        lock(&self.registry).remove(entry);
        self.usage_changed.send_replace(());
    }

    /// Begins shutdown, and returns every sandbox. No new one can be created afterwards.
    pub(crate) fn begin_closing(&self) -> Vec<Arc<SandboxEntry>> {
        let registry = lock(&self.registry);
        self.tasks.closing.cancel();
        registry.entries.values().cloned().collect()
    }

    pub(crate) fn release_home(&self) {
        lock(&self.home_lock).take();
    }

    /// Lets a session have handles to ephemeral sandboxes.
    pub fn open_session(&self, session: u64) {
        lock(&self.registry).sessions.insert(session);
    }

    /// Whether a session can have handles.
    pub fn has_session(&self, session: u64) -> bool {
        lock(&self.registry).sessions.contains(&session)
    }

    pub(crate) fn close_session(&self, session: u64) {
        lock(&self.registry).sessions.remove(&session);
    }

    /// Runs `work` if the session is open, and keeps it open meanwhile.
    pub(crate) fn in_session<T>(&self, session: u64, work: impl FnOnce() -> T) -> Option<T> {
        let registry = lock(&self.registry);
        registry.sessions.contains(&session).then(work)
    }

    /// Waits for the operation lock of a sandbox. Fails if that is gone by then, or the runtime closes.
    pub(crate) async fn begin(&self, entry: &Arc<SandboxEntry>) -> Result<OperationLock> {
        let lock = entry.lock().await;
        entry.check_present()?;
        self.tasks.check_open()?;
        entry.state().touch();
        Ok(lock)
    }

    /// As [`begin`](Self::begin), and also fails if a hand-off has taken the sandbox from the caller.
    pub(crate) async fn begin_for(
        &self,
        caller: &Caller,
        entry: &Arc<SandboxEntry>,
    ) -> Result<OperationLock> {
        let lock = self.begin(entry).await?;
        self.check_holder(caller, entry).map(|()| lock)
    }

    /// Stores a change to a record, and then applies it in memory. This is the instant at which a
    /// step takes effect. Once a removal is stored, nothing else is.
    pub async fn commit(
        &self,
        entry: &SandboxEntry,
        change: impl FnOnce(&mut Record),
    ) -> Result<()> {
        self.commit_then(entry, change, |_| ()).await
    }

    /// As [`commit`](Self::commit), and runs `then` before anyone can see the new record.
    pub(crate) async fn commit_then<T>(
        &self,
        entry: &SandboxEntry,
        change: impl FnOnce(&mut Record),
        then: impl FnOnce(&mut EntryState) -> T,
    ) -> Result<T> {
        let change = |record: &mut Record| {
            change(record);
            Ok(())
        };
        self.try_commit(entry, change, then).await
    }

    /// As [`commit`](Self::commit), unless a hand-off has taken the sandbox from the caller.
    pub(crate) async fn commit_for(
        &self,
        caller: &Caller,
        entry: &SandboxEntry,
        change: impl FnOnce(&mut Record),
    ) -> Result<()> {
        let change =
            |record: &mut Record| self.access.check_holder(caller, record).map(|()| change(record));
        self.try_commit(entry, change, |_| ()).await
    }

    /// As [`commit_then`](Self::commit_then), for a change that may refuse to be made.
    pub(crate) async fn try_commit<T>(
        &self,
        entry: &SandboxEntry,
        change: impl FnOnce(&mut Record) -> Result<()>,
        then: impl FnOnce(&mut EntryState) -> T,
    ) -> Result<T> {
        let _writing = entry.write_lock.lock().await;
        let (mut record, generation) = {
            let state = entry.state();
            (Record { used: state.activity.used, ..state.record.clone() }, state.generation + 1)
        };
        entry.check_present()?;
        change(&mut record)?;
        self.store.write(entry, &mut record, generation).await?;

        let head_pin = record.head_checkpoint().and_then(|id| self.catalog.pin(id));
        let mut state = entry.state();
        if state.moved {
            return Err(no_such_sandbox(entry.id));
        }
        state.record = record;
        state.generation = generation;
        state.head_pin = head_pin;
        self.update_gate(entry, &state);
        entry.dormant.store(false, Relaxed);
        Ok(then(&mut state))
    }

    /// Tells a sandbox's gate what it may do. The locked `state` keeps updates in their order.
    pub(crate) fn update_gate(&self, entry: &SandboxEntry, state: &EntryState) {
        let mut rights = self.access.effective_rights(&state.record);
        if state.moved {
            rights
                .bind("the deny-all limit on a sandbox that moved to another host", Arc::default());
        }
        entry.gate.set_rights(&rights);
        entry.gate.set_holder(state.record.holder(), &state.record.options.labels);
    }

    /// Ends the loans, approvals, calls and streams of whoever has held a sandbox.
    pub(crate) fn evict_holder(&self, entry: &SandboxEntry, state: &mut EntryState, why: &str) {
        state.loans.clear();
        entry.gate.change_hands();
        self.questions.deny_approvals_of(entry.id);
        if let Some(instance) = state.instance() {
            instance.guest.channel.recall(Arc::new(entry.interrupted(why)));
        }
    }

    /// Recomputes the rights of the sandboxes with a grant that `affects` matches, and returns them.
    fn reapply_roster(
        &self,
        action: &str,
        by: &str,
        affects: impl Fn(&Name, &Grant) -> bool,
    ) -> Vec<Arc<SandboxEntry>> {
        let mut entries = self.all();
        entries.retain(|it| {
            it.state().record.grants.iter().any(|grant| affects(&it.namespace, grant))
        });
        for entry in &entries {
            self.update_gate(entry, &entry.state());
            // A log that cannot be written must not keep a permission in force.
            let _ = entry.gate.log(action.into(), Outcome::Allowed, by);
        }
        entries
    }

    /// Logs and broadcasts something that has happened to a sandbox.
    pub(crate) fn emit(&self, entry: &SandboxEntry, kind: EventKind) {
        let sandbox = entry.id;
        match &kind {
            EventKind::Failed { error, .. } => {
                tracing::warn!(%sandbox, %error, "background work failed")
            }
            EventKind::Notice { text, .. } => tracing::warn!(%sandbox, "{text}"),
            event => tracing::info!(%sandbox, ?event),
        }
        let agent = entry.state().record.holder().map(String::from);
        self.events.send(entry.namespace.as_str(), sandbox, agent, kind);
    }

    /// Reports the failure of work that no call waits for.
    pub(crate) fn emit_failure(&self, entry: &SandboxEntry, error: Error) {
        self.emit(entry, event::failed(error));
    }

    /// Broadcasts a sandbox's state, if that has changed.
    pub(crate) fn announce(&self, entry: &SandboxEntry) {
        self.usage_changed.send_replace(());
        let (current, last) = {
            let mut state = entry.state();
            // Do not report the intermediate states of a removal or a move.
            if state.moved || state.record.desired == Desired::Removed && !state.gone {
                return;
            }
            let current = state.public_state();
            (current, state.announced.replace(current))
        };
        if last != Some(current) {
            self.emit(entry, event::changed(current));
        }
    }
}

impl RosterListener for Sandboxes {
    fn agent_changed(&self, namespace: &Name, agent: &str, action: &str) {
        self.reapply_roster(action, "by the operator", |of, it| {
            of == namespace && it.agent == agent
        });
    }

    fn grant_revoked(&self, grant: GrantId, by: &str) {
        for entry in self.reapply_roster(&format!("revoke {grant}"), by, |_, it| it.id == grant) {
            self.evict_holder(&entry, &mut entry.state(), "revoked");
        }
    }
}
