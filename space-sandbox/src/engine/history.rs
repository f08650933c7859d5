//! Checkpoints that are asked for, rewinds and forks.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, future::OptionFuture, stream};
use space_core::{CheckpointId, Error, ErrorKind, Name, Result, SandboxId, random};
use space_store::{Draft, Images};
use tracing::Instrument;

use super::{
    Caller, Desired,
    agents::Passing,
    budget::Deadline,
    catalog::Pin,
    cell::Cell,
    create::Seed,
    instance::{Origin, Purpose, Spec},
    plan::Observed,
    record::Record,
    rights::Endowment,
};
use crate::{
    Checkpoint, EventKind, Reason, Rewound, SandboxInfo,
    api::requests::{Fork, Nothing, OnCheckpoint, OnSandbox, Outcome, Rewind, Save, When},
};

const MAX_FORKS: usize = 1024;
const MAX_LABEL: usize = 1024;
const WORTH_OF_MEMORY: Duration = Duration::from_secs(300);

impl Caller {
    pub(crate) async fn take_checkpoint(self, request: Save) -> Result<Checkpoint> {
        if request.label.as_ref().is_some_and(|label| label.len() > MAX_LABEL) {
            let message = format!("the label is over the limit of {MAX_LABEL} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let cell = self.find(&request.sandbox)?;
        let take = async {
            self.settle(&cell).await?;
            let _admitted = self.admit_checkpoint().await?;
            self.make_room().await?;
            Ok(self.advance(&cell, Reason::Asked, request.label, !request.disk_only).await?.1)
        };
        self.in_turn(&cell, take).await.map_err(|error| error.during("cannot take a checkpoint"))
    }

    pub(crate) async fn checkpoint(self, request: OnCheckpoint) -> Result<Checkpoint> {
        Ok(self.visible(request.checkpoint).await?.1.checkpoint.clone())
    }

    pub(crate) async fn checkpoints(self, _: Nothing) -> Result<Vec<Checkpoint>> {
        let (mut all, mut seen) =
            (self.checkpoints_in(&self.namespace, None).await?, HashMap::new());
        for sandbox in HashSet::<SandboxId>::from_iter(all.iter().map(Checkpoint::sandbox)) {
            seen.insert(sandbox, self.may_see(sandbox).await?);
        }
        all.retain(|checkpoint| seen[&checkpoint.sandbox]);
        Ok(all)
    }

    pub(crate) async fn timeline(self, request: OnSandbox) -> Result<Vec<Checkpoint>> {
        let sandbox = self.find_record(&request.sandbox).await?.id;
        self.checkpoints_in(&self.namespace, Some(sandbox)).await
    }

    /// One that is too damaged to tell its namespace can be removed by anyone who knows its id.
    pub(crate) async fn delete_checkpoint(self, request: OnCheckpoint) -> Result<()> {
        match self.visible(request.checkpoint).await.map(drop) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) if self.agent.is_some() || error.kind() == ErrorKind::Unavailable => {
                Err(error)
            }
            _ => self.remove_checkpoint(request.checkpoint).await,
        }
    }

    /// A time stands for the last checkpoint before it, or one with memory that is nearly as late.
    /// In that case the last is given too.
    async fn choose(&self, cell: &Cell, when: When) -> Result<(Pin, Option<CheckpointId>)> {
        let time = match when {
            When::Checkpoint(id) => return Ok((self.visible(id).await?.0, None)),
            When::Time(time) => time,
        };
        let mut earlier = self.history(cell.id).await?;
        earlier.retain(|entry| entry.created <= time);
        let best = earlier.iter().max_by_key(|entry| {
            entry.created + if entry.memory { WORTH_OF_MEMORY } else { Duration::ZERO }
        });
        let best = best.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("{} has no checkpoint that old", cell.id))
        })?;
        let skipped = earlier.last().map(|last| last.id).filter(|last| *last != best.id);
        Ok((self.visible(best.id).await?.0, skipped))
    }

    async fn resolve(&self, cell: &Cell, when: When) -> Result<Pin> {
        Ok(self.choose(cell, when).await?.0)
    }

    pub(crate) async fn rewind(self, request: Rewind) -> Result<Rewound> {
        let cell = self.find(&request.sandbox)?;
        let rewind = async {
            let (pin, skipped) = self.choose(&cell, request.to).await?;
            let to = self.visible(pin.id).await?.1.checkpoint.clone();
            let seed = self.seed_of(pin.clone(), Default::default(), true).await?;
            let _admitted = self.admit(&cell, seed.spec.resources)?;
            let line = cell.live().record.line();
            self.join_lines(line, seed.spec.line(pin.sandbox)).await?;
            let undo = if request.discard { None } else { self.save_for_undo(&cell).await? };
            let rewind = |record: &mut Record| {
                record.stand_on(&pin);
                let Spec { settings, lineage, .. } = record.spec.clone();
                record.spec = Spec { settings, lineage, ..seed.spec.clone() };
                record.desired = Desired::Running;
            };
            cell.live().work.has_gone_back = true;
            self.start(&cell, seed.origin.clone(), None, rewind).await?;
            let undo = undo.map(|(_, checkpoint)| checkpoint);
            let processes_lost = !matches!(seed.origin, Origin::Whole(..));
            let event = EventKind::Rewound {
                to: to.id,
                undo: undo.as_ref().map(Checkpoint::id),
                processes_lost,
            };
            self.emit(&cell, event);
            self.thin(&cell).await;
            self.settle(&cell).await.map(|()| Rewound { to, processes_lost, skipped, undo })
        };
        let rewind = rewind.instrument(tracing::info_span!("rewind", sandbox = %cell.id));
        self.in_turn(&cell, rewind).await.map_err(|error| error.during("cannot rewind"))
    }

    /// Of a VM that has died, this saves the disk. A present that is damaged must not stand in the way.
    async fn save_for_undo(&self, cell: &Arc<Cell>) -> Result<Option<(Pin, Checkpoint)>> {
        let save = async || {
            let observed = cell.live().observed();
            let settled = match observed {
                Observed::Lost => self.salvage(cell).await,
                Observed::Unclaimed => self.settle(cell).await,
                _ => Ok(()),
            };
            if cell.live().record.vm.is_some() {
                settled?;
            }
            self.advance(cell, Reason::Undo, None, true).await
        };
        // If the VM dies as it is saved, the second try keeps its disk.
        let saved = match save().await {
            Err(error) if error.kind() == ErrorKind::VmFailed => save().await,
            saved => saved,
        };
        match saved {
            Err(error) if matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::VmFailed) => {
                Ok(None)
            }
            Err(error) => Err(error
                .during("cannot save the present")
                .with_remedy("rewind with `discard` to do without it")),
            Ok(saved) => Ok(Some(saved)),
        }
    }

    pub(crate) async fn fork(self, request: Fork) -> Result<Vec<Outcome<SandboxInfo>>> {
        self.fork_for(request, None).await
    }

    /// The forks are never anyone's but the receiver's, if they are `passing`.
    pub(super) async fn fork_for(
        &self,
        request: Fork,
        passing: Option<&Passing>,
    ) -> Result<Vec<Outcome<SandboxInfo>>> {
        let (count, deadline) = (request.count.unwrap_or(1), Deadline::after(request.wait));
        if count > MAX_FORKS {
            let message = format!("{count} forks are over the limit of {MAX_FORKS} at once");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let name = |n: usize| match &request.name {
            Some(name) if request.count.is_some() => format!("{name}-{n}").parse().map(Some),
            name => name.as_deref().map(str::parse).transpose(),
        };
        let names: Vec<Option<Name>> = (1..=count).map(name).collect::<Result<_>>()?;
        self.check_access(&request.access).await?;
        let cell = self.find(&request.sandbox)?;
        let _source = OptionFuture::from(request.from.map(|when| self.resolve(&cell, when))).await;
        self.make_room().await?;
        let (leased, mut draft) = (self.with_cache_lease(), None);
        let forks = async {
            // Its original may be removed while it waits for room.
            leased.use_cached(&Images::volume(cell.record().spec.image)?).await;
            let seed = self.in_turn(&cell, self.seed_for(&cell, &request, &mut draft)).await?;
            let fork = async |name| {
                // Rights that are withdrawn during the wait stay withdrawn.
                let room = self.room(seed.spec.resources, deadline).await;
                let can_leave = self.is_in_cluster()
                    && self.is_durable(request.name.is_some(), request.durable);
                let room = match room {
                    Err(error) if can_leave && error.kind() == ErrorKind::HostFull => Err(error),
                    room => Ok(room?),
                };
                #[cfg(feature = "cluster")]
                if let Some(pin) = seed._pin.as_ref().filter(|_| room.is_err()) {
                    self.upload_checkpoint(pin, None).await?;
                }
                // One that starts elsewhere cannot catch up, so its original loses no right meanwhile.
                let _unchanged =
                    OptionFuture::from(room.is_err().then(|| cell.writing.lock())).await;
                let endowment = || Endowment::of(&cell).with(&request.access);
                let seed = Seed { endowment: endowment(), ..seed.clone() };
                let mut record = self.draft(
                    SandboxId::from_bytes(random()),
                    &seed,
                    name,
                    request.durable,
                    &request.choices,
                )?;
                self.check_holder(&record)?;
                passing.iter().try_for_each(|it| self.pass(&mut record, it, Some(cell.id)))?;
                #[cfg(feature = "cluster")]
                if let Some((fleet, _)) = self.node().filter(|_| room.is_err()) {
                    return self.send_fork(fleet, record, &seed).await;
                }
                let fork = self.found(record, &seed, None, room?).await?;
                self.catch_up(fork.id, &seed.endowment, endowment()).await.map(|()| fork)
            };
            let at_once = 2 * std::thread::available_parallelism().map_or(1, usize::from);
            let forks: Vec<_> = names.into_iter().map(fork).collect();
            Ok(stream::iter(forks).buffered(at_once).map(Outcome::from).collect().await)
        };
        let forks: Result<_> =
            forks.instrument(tracing::info_span!("fork", sandbox = %cell.id)).await;
        if let Some(draft) = draft {
            draft.discard().await;
        }
        forks.map_err(|error| error.during("cannot fork"))
    }

    /// A durable fork needs a checkpoint to return to. For an ephemeral one, a `draft` that is never
    /// synced is enough.
    async fn seed_for(
        &self,
        cell: &Arc<Cell>,
        request: &Fork,
        draft: &mut Option<Draft>,
    ) -> Result<Seed> {
        let pin = match request.from {
            Some(when) => self.resolve(cell, when).await?,
            None => {
                self.settle(cell).await?;
                match cell.instance() {
                    Some(instance) if !self.is_durable(request.name.is_some(), request.durable) => {
                        instance.fate().map_or(Ok(()), Err)?;
                        let path = draft.insert(Draft::create(&self.storage).await?).path();
                        instance.capture(&path, Purpose::Fork).await?;
                        let (Record { spec, habits, latest, .. }, backend) =
                            (cell.record(), instance.backend.clone());
                        let origin = if backend.memory_checkpoints {
                            Origin::Whole(path, backend)
                        } else {
                            Origin::Disk(path)
                        };
                        return Ok(Seed {
                            spec: Spec { lineage: Some(spec.line(cell.id)), ..spec },
                            origin,
                            head: None,
                            ancestor: latest,
                            habits,
                            endowment: Endowment::default(),
                            booted: None,
                            _pin: None,
                        });
                    }
                    _ => self.advance(cell, Reason::Fork, None, true).await?.0,
                }
            }
        };
        let (seed, Record { spec, habits, .. }) =
            (self.seed_of(pin, Default::default(), true).await?, cell.record());
        let line = spec.line(cell.id);
        self.join_lines(line, seed.spec.line(cell.id)).await?;
        let spec = Spec { settings: spec.settings, lineage: Some(line), ..seed.spec };
        Ok(Seed { spec, habits, ..seed })
    }
}
