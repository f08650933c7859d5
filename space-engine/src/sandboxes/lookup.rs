//! Finds and describes sandboxes for a caller.

use std::sync::Arc;

use async_trait::async_trait;
use space_api::{
    Caller, SandboxCount,
    errors::no_such_sandbox,
    types::{SandboxInfo, SandboxInfoFields, State},
};
use space_core::{Name, Result, Role, SandboxId, lock};

use super::{SandboxEntry, Sandboxes, registry::Alias};
use crate::{
    access::RecordIndex,
    record::{Mention, Record},
};

impl Sandboxes {
    /// The sandbox with this id, in any namespace and state.
    pub fn get(&self, id: SandboxId) -> Option<Arc<SandboxEntry>> {
        lock(&self.registry).entries.get(&id).cloned()
    }

    /// Every sandbox, in any namespace and state.
    pub fn all(&self) -> Vec<Arc<SandboxEntry>> {
        self.matching(|_| true)
    }

    /// `filter` must be quick, and must not use the registry.
    pub(crate) fn matching(
        &self,
        filter: impl Fn(&SandboxEntry) -> bool,
    ) -> Vec<Arc<SandboxEntry>> {
        lock(&self.registry).entries.values().filter(|it| filter(it)).cloned().collect()
    }

    pub(crate) fn by_idempotency_key(
        &self,
        namespace: &Name,
        key: &str,
    ) -> Option<Arc<SandboxEntry>> {
        lock(&self.registry).by_alias(namespace, Alias::Key(key.into()))
    }

    /// The sandbox of a namespace that has this id or name, even if it is being removed.
    pub(crate) fn look_up(&self, namespace: &Name, sandbox: &Name) -> Option<Arc<SandboxEntry>> {
        let registry = lock(&self.registry);
        let entry = match sandbox.as_str().parse() {
            Ok(id) => registry.entries.get(&id).cloned(),
            Err(_) => registry.by_alias(namespace, Alias::Name(sandbox.clone())),
        };
        entry.filter(|it| it.namespace == *namespace && it.state().generation > 0)
    }

    /// The sandbox with this id or name, if the caller holds it.
    pub fn find(&self, caller: &Caller, sandbox: &Name) -> Result<Arc<SandboxEntry>> {
        let entry = self.look_up(&caller.namespace, sandbox).filter(|it| it.state().is_visible());
        let entry = entry.ok_or_else(|| no_such_sandbox(sandbox))?;
        self.check_holder(caller, &entry).map(|()| entry)
    }

    pub(crate) fn check_holder(&self, caller: &Caller, entry: &SandboxEntry) -> Result<()> {
        self.access.check_holder(caller, &entry.state().record)
    }

    pub(crate) fn describe(&self, entry: &SandboxEntry) -> SandboxInfo {
        let state = entry.state();
        let end_reason = state.instance().and_then(|it| it.end_reason());
        let machine = state.instance().filter(|_| end_reason.is_none()).map(|it| &it.machine);
        let stored = self.access.describe(&state.record, state.public_state());
        let info = SandboxInfoFields {
            used: state.activity.used,
            vmm_pid: machine.and_then(|it| it.pid()),
            walls: machine.map(|it| it.walls()).unwrap_or_default(),
            failure: state.failure.clone().or(end_reason).or(state.record.disk_failure()),
            pause_reason: state.pause_reason(),
            node: self.host_name.clone(),
            ..stored
        };
        info.build()
    }

    /// Describes a sandbox that another host is about to start.
    pub(crate) fn describe_starting(&self, record: &Record) -> SandboxInfo {
        self.access.describe(record, State::Starting).build()
    }

    /// Counts a new handle of the caller's session, and describes the sandbox for that.
    pub(crate) fn acquire(&self, caller: &Caller, entry: &SandboxEntry) -> SandboxInfo {
        // A viewer keeps nothing alive.
        if caller.key_role > Role::Viewer {
            lock(&self.registry).count_handle(caller.session, entry);
        }
        self.describe(entry)
    }

    fn is_listed(&self, caller: &Caller, entry: &SandboxEntry) -> bool {
        let state = entry.state();
        let is_held = self.access.check_holder(caller, &state.record).is_ok();
        state.is_visible() && !state.record.frozen && is_held
    }

    pub(crate) fn count_sandboxes(&self, caller: &Caller) -> Vec<SandboxCount> {
        let mut entries = self.all();
        entries.retain(|it| caller.oversees(it.namespace.as_str()) && self.is_listed(caller, it));
        entries
            .iter()
            .map(|entry| SandboxCount::of(&entry.namespace, &self.describe(entry)))
            .collect()
    }
}

/// The records of this host, and of any others that share its state.
#[derive(Debug)]
pub(crate) struct HostRecords {
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) all_hosts: Option<Arc<dyn RecordIndex>>,
}

#[async_trait]
impl RecordIndex for HostRecords {
    async fn find(&self, namespace: &Name, sandbox: &Name) -> Result<Record> {
        match (self.sandboxes.look_up(namespace, sandbox), &self.all_hosts) {
            (Some(entry), _) if entry.state().is_visible() => Ok(entry.record()),
            (None, Some(all_hosts)) => all_hosts.find(namespace, sandbox).await,
            _ => Err(no_such_sandbox(sandbox)),
        }
    }

    async fn mentioning(&self, namespace: &Name, mention: Mention<'_>) -> Result<Vec<Record>> {
        if let Some(all_hosts) = &self.all_hosts {
            return all_hosts.mentioning(namespace, mention).await;
        }
        let mut entries = self.sandboxes.matching(|it| it.namespace == *namespace);
        entries.retain(|it| it.state().record.mentions().any(|it| it == mention));
        Ok(entries.iter().map(|entry| entry.record()).collect())
    }

    async fn list(&self, caller: &Caller) -> Result<Vec<SandboxInfo>> {
        let mut entries = self.sandboxes.matching(|it| it.namespace == caller.namespace);
        entries.retain(|entry| self.sandboxes.is_listed(caller, entry));
        let mut all: Vec<_> = entries.iter().map(|entry| self.sandboxes.describe(entry)).collect();
        all.sort_by_key(|info| info.created);
        Ok(all)
    }
}
