//! Forks a sandbox, as it is now or as it was.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use futures::{StreamExt, future::OptionFuture, stream};
use space_api::{
    Caller,
    replies::Outcome,
    requests::Fork,
    types::{EventKind, Reason, SandboxInfo},
};
use space_core::{Error, ErrorKind, IsolationInfo, Name, Result, SandboxId, Secret, random};
use space_store::{CacheUser, Draft, Images};
use tracing::Instrument;

use super::{Creator, NewSandbox};
use crate::{
    access::Handover,
    capacity::{Deadline, Reservation},
    checkpoints::{Checkpoints, Pin},
    network::InitialRights,
    record::{Record, Spec},
    sandboxes::{OperationLock, SandboxEntry},
    saving::SaveRequest,
    starting_point::StartingPoint,
    tasks::processors,
    templates::Job,
    vm::{Instance, Origin, Purpose},
};

const MAX_FORKS: usize = 1024;

/// Has other hosts start the durable forks that this one has no room for.
#[async_trait]
pub trait ForkOverflow: fmt::Debug + Send + Sync {
    /// Makes sure that other hosts can get the checkpoint which a fork starts from.
    async fn share(&self, checkpoint: &Pin) -> Result<()>;

    /// Stores a fork with the values of its `secrets`. If it has memory, the host that starts it
    /// must be able to restore what `restorer` can.
    async fn send(
        &self,
        record: Record,
        secrets: Vec<(String, Secret)>,
        restorer: Option<IsolationInfo>,
    ) -> Result<()>;
}

/// What the forks of one request have in common.
struct Forking<'a> {
    creator: &'a Creator,
    caller: &'a Caller,
    job: &'a Job,
    request: &'a Fork,
    original: &'a SandboxEntry,
    start: &'a StartingPoint,
    /// If set, the forks belong to the receiving agent from the moment they are created.
    handover: Option<&'a Handover>,
    deadline: Deadline,
}

fn names(request: &Fork) -> Result<Vec<Option<Name>>> {
    let count = request.count.unwrap_or(1);
    if count > MAX_FORKS {
        let message = format!("{count} forks are over the limit of {MAX_FORKS} at once");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let name = |number: usize| match &request.name {
        Some(name) if request.count.is_some() => format!("{name}-{number}").parse().map(Some),
        name => name.as_deref().map(str::parse).transpose(),
    };
    (1..=count).map(name).collect()
}

fn is_durable(caller: &Caller, request: &Fork) -> bool {
    caller.makes_durable(request.name.is_some(), request.durable)
}

impl Creator {
    pub(crate) async fn fork(
        &self,
        caller: &Caller,
        request: Fork,
        handover: Option<&Handover>,
    ) -> Result<Vec<Outcome<SandboxInfo>>> {
        let deadline = Deadline::after(request.wait);
        let names = names(&request)?;
        self.gates.check(&request.access).await?;
        let original = &self.sandboxes.find(caller, &request.sandbox)?;
        // Pin the source checkpoint, so that freeing disk space does not delete it.
        let source = request.from.map(|when| self.directory.choose(caller, original.id, when));
        let _source = OptionFuture::from(source).await;
        self.reclaimer.make_room().await?;

        let job = &self.templates.job(caller);
        let request = &request;
        let mut draft = None;
        let forks = async {
            // The original may be removed while a fork waits for room.
            job.lease.keep(Images::volume(original.record().spec.image)?).await;
            let start = &self.starting_point(caller, original, request, &mut draft).await?;
            let forking = Forking {
                creator: self,
                caller,
                job,
                request,
                original,
                start,
                handover,
                deadline,
            };
            let forks: Vec<_> = names.into_iter().map(|name| forking.fork(name)).collect();
            Ok(stream::iter(forks).buffered(2 * processors()).map(Outcome::from).collect().await)
        };
        let forks: Result<_> =
            forks.instrument(tracing::info_span!("fork", sandbox = %original.id)).await;
        if let Some(draft) = draft {
            draft.discard().await;
        }
        forks.map_err(|error| error.during("cannot fork"))
    }

    /// A durable fork needs a checkpoint to return to. For an ephemeral one, a `draft` that is never
    /// synced is enough.
    async fn starting_point(
        &self,
        caller: &Caller,
        original: &Arc<SandboxEntry>,
        request: &Fork,
        draft: &mut Option<Draft>,
    ) -> Result<StartingPoint> {
        let lock = self.sandboxes.begin_for(caller, original).await?;
        lock.run(async {
            if let Some(when) = request.from {
                let pin = self.directory.choose(caller, original.id, when).await?.pin;
                return self.fork_checkpoint(&lock, pin).await;
            }
            self.lifecycle.settle(&lock).await?;
            if let Some(instance) = original.instance().filter(|_| !is_durable(caller, request)) {
                instance.check_alive()?;
                let draft = draft.insert(self.checkpoints.volumes.draft().await?);
                return capture_for_forks(&self.checkpoints, &lock, &instance, draft).await;
            }
            let (pin, _) = self.saver.checkpoint(&lock, SaveRequest::new(Reason::Fork)).await?;
            self.fork_checkpoint(&lock, pin).await
        })
        .await
    }

    /// A fork keeps its original's settings, options and lineage, whatever the checkpoint has.
    async fn fork_checkpoint(&self, lock: &OperationLock, pin: Pin) -> Result<StartingPoint> {
        let start =
            StartingPoint::of_checkpoint(&self.checkpoints, pin, Default::default(), true).await?;
        let record = lock.entry.record();
        let lineage = record.lineage();
        self.checkpoints.masks.inherit(lineage, start.spec.lineage_of(record.id)).await?;
        let spec = Spec { settings: record.spec.settings, lineage: Some(lineage), ..start.spec };
        Ok(StartingPoint { spec, options: record.options, ..start })
    }
}

async fn capture_for_forks(
    checkpoints: &Checkpoints,
    lock: &OperationLock,
    instance: &Instance,
    draft: &Draft,
) -> Result<StartingPoint> {
    let record = lock.entry.record();
    let previous = checkpoints.relatives(&record).previous(true).await;
    instance.capture(&draft.path(), Purpose::Fork, previous).await?;
    let origin = match instance.backend.memory_checkpoints {
        true => Origin::Memory(draft.path(), instance.backend.clone().into()),
        false => Origin::Disk(draft.path()),
    };
    Ok(StartingPoint {
        spec: Spec { lineage: Some(record.lineage()), ..record.spec },
        origin,
        head: None,
        ancestor: record.latest,
        options: record.options,
        booted: None,
        pin: None,
    })
}

impl Forking<'_> {
    async fn fork(&self, name: Option<Name>) -> Result<SandboxInfo> {
        let overflow =
            self.creator.overflow.as_deref().filter(|_| is_durable(self.caller, self.request));
        let reserved =
            self.creator.capacity.reserve(self.start.spec.resources, self.deadline).await;
        match (reserved, overflow) {
            (Err(error), Some(overflow)) if error.kind() == ErrorKind::HostFull => {
                self.fork_elsewhere(name, overflow).await
            }
            (reservation, _) => self.fork_here(name, reservation?).await,
        }
    }

    /// Read these only after any wait, so that a right which is withdrawn meanwhile stays withdrawn.
    fn initial_rights(&self) -> InitialRights {
        InitialRights::of(self.original).with(&self.request.access)
    }

    fn new_sandbox<'a>(&'a self, initial: &'a InitialRights) -> NewSandbox<'a> {
        NewSandbox { caller: self.caller, job: self.job, start: self.start, initial }
    }

    fn record(&self, name: Option<Name>, initial: &InitialRights) -> Result<Record> {
        let Fork { durable, choices, .. } = self.request;
        let mut record = self.new_sandbox(initial).record(
            SandboxId::from_bytes(random()),
            name,
            *durable,
            choices,
        )?;
        self.creator.access.check_holder(self.caller, &record)?;
        if let Some(handover) = self.handover {
            self.creator.access.hand_over(&mut record, handover, Some(self.original.id))?;
        }
        Ok(record)
    }

    async fn fork_here(&self, name: Option<Name>, reservation: Reservation) -> Result<SandboxInfo> {
        let initial = self.initial_rights();
        let record = self.record(name, &initial)?;
        let fork = self
            .creator
            .create_from(&self.new_sandbox(&initial), record, None, reservation)
            .await?;
        self.creator
            .gates
            .narrow_fork(fork.id, &initial.rights, self.initial_rights().rights)
            .await?;
        Ok(fork)
    }

    async fn fork_elsewhere(
        &self,
        name: Option<Name>,
        overflow: &dyn ForkOverflow,
    ) -> Result<SandboxInfo> {
        if let Some(pin) = &self.start.pin {
            overflow.share(pin).await?;
        }
        // A remote fork's rights cannot be corrected later, so lock the original until it is stored.
        let _unchanged = self.original.write_lock.lock().await;
        let initial = self.initial_rights();
        let record = self.record(name, &initial)?;
        let restorer = match &self.start.origin {
            Origin::Memory(_, restorer) => Some(*restorer.clone()),
            _ => None,
        };
        overflow.send(record.clone(), initial.secrets, restorer).await?;
        let sandboxes = &self.creator.sandboxes;
        let holder = record.holder().map(String::from);
        sandboxes.events.send(record.namespace.as_str(), record.id, holder, EventKind::Created);
        Ok(sandboxes.describe_starting(&record))
    }
}
