//! New sandboxes. Each is admitted, started from a starting point, and only then stored.

mod create;
mod fork;

use std::sync::Arc;

pub use fork::ForkOverflow;
use space_api::{
    Caller,
    requests::OptionChanges,
    types::{EventKind, SandboxInfo, event},
};
use space_core::{Error, ErrorKind, Name, Result, SandboxId, now};
use tracing::Instrument;

use crate::{
    access::{Access, new_grant},
    capacity::{Capacity, Reservation},
    checkpoints::{CheckpointDirectory, Checkpoints},
    disk::{CacheKeeper, Reclaimer},
    lifecycle::Lifecycle,
    network::{Gates, InitialRights},
    pools::{Claim, Pools},
    record::{Deadlines, Desired, Record},
    sandboxes::{OperationLock, Sandboxes},
    saving::Saver,
    starting_point::StartingPoint,
    tasks::{KeyedLock, Tasks},
    templates::{Job, Templates},
    transfer::Transfers,
    vm::Instance,
    workspaces::Checkouts,
};

/// Creates, imports and forks sandboxes.
#[derive(Debug)]
pub(crate) struct Creator {
    /// Held throughout a creation under this namespace and idempotency key.
    pub(crate) creating: KeyedLock<(Name, String)>,
    pub(crate) overflow: Option<Arc<dyn ForkOverflow>>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) access: Arc<Access>,
    pub(crate) gates: Arc<Gates>,
    pub(crate) capacity: Arc<Capacity>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) saver: Arc<Saver>,
    pub(crate) checkpoints: Arc<Checkpoints>,
    pub(crate) directory: Arc<CheckpointDirectory>,
    pub(crate) checkouts: Arc<Checkouts>,
    pub(crate) templates: Arc<Templates>,
    pub(crate) pools: Arc<Pools>,
    pub(crate) transfers: Arc<Transfers>,
    pub(crate) reclaimer: Arc<Reclaimer>,
    pub(crate) cache: Arc<CacheKeeper>,
    pub(crate) tasks: Arc<Tasks>,
}

/// A sandbox that is about to be made.
struct NewSandbox<'a> {
    caller: &'a Caller,
    job: &'a Job,
    start: &'a StartingPoint,
    initial: &'a InitialRights,
}

impl NewSandbox<'_> {
    fn record(
        &self,
        id: SandboxId,
        name: Option<Name>,
        durable: Option<bool>,
        changes: &OptionChanges,
    ) -> Result<Record> {
        let Self { caller, start, initial, .. } = *self;
        if let Some(name) = name.as_ref().filter(|name| name.as_str().parse::<SandboxId>().is_ok())
        {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{name} is an id, and cannot be a name"),
            ));
        }
        let mut options = start.options.clone();
        let mut deadlines = Deadlines::default();
        options.apply(changes, &mut deadlines)?;
        let mut grants = initial.grants.clone();
        if grants.is_empty() {
            grants.extend(caller.agent.iter().map(|agent| new_grant(agent.as_str(), id)));
        }
        let created = now();
        Ok(Record {
            id,
            namespace: caller.namespace.clone(),
            key: None,
            durable: caller.makes_durable(name.is_some(), durable),
            name,
            frozen: false,
            make_workdir: false,
            make_checkout: false,
            created,
            used: created,
            expires: deadlines.expires,
            suspends: deadlines.suspends,
            options,
            rights: initial.rights.clone(),
            grants,
            checkout: initial.checkout.clone(),
            detached_checkout: initial.detached_checkout.clone(),
            spec: start.spec.clone(),
            desired: Desired::Running,
            vm: None,
            head: start.head,
            origin: start.ancestor,
            latest: start.ancestor,
            recovery: None,
            notices: Vec::new(),
            work_is_saved: false,
            has_disk_failed: false,
            migration: Default::default(),
        })
    }
}

impl Creator {
    /// Starts a sandbox. Its record is stored only once it runs, so a crash leaves all or nothing.
    async fn create_from(
        &self,
        new: &NewSandbox<'_>,
        record: Record,
        claim: Option<Claim>,
        reservation: Reservation,
    ) -> Result<SandboxInfo> {
        let member = claim.as_ref().and_then(|claim| claim.member.as_ref());
        let gate = member.map(|member| member.instance.gate.clone());
        // Check the name first, so that a name conflict is reported rather than a quota error.
        self.sandboxes.check_name(&record.namespace, record.name.as_ref())?;
        let entry = self.gates.new_entry(record, gate)?;
        let lock = entry.lock().await;
        let _starting = self.capacity.admit_new(&entry, new.caller.session, reservation)?;

        let waiting = claim.and_then(|mut claim| claim.member.take()).map(|member| member.instance);
        let span = tracing::info_span!("create", sandbox = %entry.id);
        if let Err(error) = self.start(new, &lock, waiting).instrument(span).await {
            return self.lifecycle.destroy(&lock).await.and(Err(error));
        }
        self.sandboxes.emit(&entry, EventKind::Created);
        for text in entry.record().notices {
            self.sandboxes.emit(&entry, event::notice(text));
        }
        self.sandboxes.announce(&entry);
        Ok(self.sandboxes.describe(&entry))
    }

    async fn start(
        &self,
        new: &NewSandbox<'_>,
        lock: &OperationLock,
        waiting: Option<Instance>,
    ) -> Result<()> {
        let entry = &lock.entry;
        self.sandboxes.store.reserve(&entry.record()).await?;
        self.sandboxes.update_gate(entry, &entry.state());
        new.initial.bind_secrets(&entry.gate)?;
        let origin = &new.start.origin;
        let instance = match (waiting, &new.start.booted) {
            (None, Some(booted)) => {
                Some(Box::pin(self.templates.restore(new.job, booted, &entry.gate, origin)).await?)
            }
            (waiting, _) => waiting,
        };
        self.lifecycle.start(lock, origin.clone(), instance, |_| ()).await
    }
}
