//! New sandboxes, and changes to what was chosen for them.

use std::{sync::Arc, time::SystemTime};

use space_core::{
    CheckpointId, Error, ErrorKind, Name, Permissions, Resources, Result, Role, SandboxId, lock,
    random,
};
use tracing::Instrument;

use super::{
    Caller, Desired,
    budget::{Deadline, Room},
    cache,
    catalog::Pin,
    cell::{Cell, Presence},
    instance::{Origin, Spec},
    manifest::Manifest,
    moving::Received,
    plan::Observed,
    pools::Claim,
    record::{Habits, Head, Record, Saved},
    registry::Alias,
    rights::Endowment,
    workspaces::checkout::DIRECTORY,
};
use crate::{
    Ancestor, EventKind, Grant, SandboxInfo,
    api::requests::{Choices, Create, OnCheckpoint, Source, Update},
    limits::from_now,
    settings::{Settings, Sizes},
    stored, template,
};

const MAX_KEY: usize = 256;
const MAX_LABELS: usize = 128;
const MAX_LABEL: usize = 4096;

/// What new sandboxes are started from.
#[derive(Clone, Debug)]
pub(super) struct Seed {
    pub(super) spec: Spec,
    pub(super) origin: Origin,
    pub(super) head: Option<Head>,
    pub(super) ancestor: Option<Ancestor>,
    pub(super) habits: Habits,
    pub(super) endowment: Endowment,
    /// If its origin is a template's memory.
    pub(super) booted: Option<Arc<template::Booted>>,
    pub(super) _pin: Option<Pin>,
}

/// What the source of a request comes to.
struct Resolved {
    seed: Seed,
    /// The name that comes with it.
    name: Option<Name>,
    claim: Option<Claim>,
    notices: Vec<String>,
}

#[derive(Default)]
struct Ends {
    expires: Option<SystemTime>,
    suspends: Option<SystemTime>,
}

impl Choices {
    fn apply(&self, habits: &mut Habits, ends: &mut Ends) -> Result<()> {
        let invalid = |message: String| Error::new(ErrorKind::InvalidInput, message);
        for (key, value) in &self.labels {
            match value {
                Some(value) if key.is_empty() || key.len() + value.len() > MAX_LABEL => {
                    return Err(invalid(format!(
                        "a label needs a key, and has at most {MAX_LABEL} bytes"
                    )));
                }
                Some(value) => habits.labels.insert(key.clone(), value.clone()),
                None => habits.labels.remove(key),
            };
        }
        if habits.labels.len() > MAX_LABELS {
            return Err(invalid(format!("a sandbox has at most {MAX_LABELS} labels")));
        }
        habits.timeline = self.timeline.or(habits.timeline);
        habits.idle = self.idle.unwrap_or(habits.idle);
        habits.recover_from = self.recover_from.unwrap_or(habits.recover_from);
        habits.timeline.iter().try_for_each(|timeline| timeline.check())?;
        ends.expires = self.lifetime.map_or(ends.expires, from_now);
        ends.suspends = self.suspend_in.map_or(ends.suspends, from_now);
        Ok(())
    }
}

impl Caller {
    /// The record of a new sandbox, as far as it follows from `seed`.
    pub(super) fn draft(
        &self,
        id: SandboxId,
        seed: &Seed,
        name: Option<Name>,
        durable: Option<bool>,
        choices: &Choices,
    ) -> Result<Record> {
        if let Some(name) = name.as_ref().filter(|name| name.as_str().parse::<SandboxId>().is_ok())
        {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{name} is an id, and cannot be a name"),
            ));
        }
        let (now, mut habits, mut ends) = (SystemTime::now(), seed.habits.clone(), Ends::default());
        choices.apply(&mut habits, &mut ends)?;
        let mut grants = seed.endowment.grants.clone();
        if grants.is_empty() {
            grants.extend(self.agent.iter().map(|agent| Grant::new(agent.as_str(), id)));
        }
        Ok(Record {
            id,
            namespace: self.namespace.clone(),
            key: None,
            durable: self.is_durable(name.is_some(), durable),
            name,
            frozen: false,
            make_workdir: false,
            make_checkout: false,
            created: now,
            used: now,
            expires: ends.expires,
            suspends: ends.suspends,
            habits,
            rights: seed.endowment.rights.clone(),
            grants,
            checkout: seed.endowment.checkout.clone(),
            spec: seed.spec.clone(),
            desired: Desired::Running,
            vm: None,
            head: seed.head,
            origin: seed.ancestor,
            latest: seed.ancestor,
            recovery: None,
            notices: Vec::new(),
            work_is_saved: false,
            has_disk_failed: false,
            abroad: Default::default(),
        })
    }

    pub(super) fn is_durable(&self, is_named: bool, asked: Option<bool>) -> bool {
        asked.unwrap_or(is_named || self.session.is_none())
    }

    /// Starts a sandbox. Its record is stored only once it runs, so a crash leaves all or nothing.
    pub(super) async fn found(
        &self,
        record: Record,
        seed: &Seed,
        claim: Option<Claim>,
        mut room: Room,
    ) -> Result<SandboxInfo> {
        let (name, resources, durable) =
            (record.name.clone(), record.spec.resources, record.durable);
        let gate = match claim.as_ref().and_then(Claim::member) {
            Some(member) => member.instance.gate.clone(),
            None => self.gate_of(&record)?,
        };
        let masks = self.masks_of(record.line());
        let cell = Arc::new(Cell::new(record, gate, masks, 0, Presence::None, None));
        let _turn = cell.turn.lock().await;
        {
            let mut registry = lock(&self.registry);
            self.check_open()?;
            registry.check_name(&self.namespace, name.as_ref())?;
            self.check_quota(&registry, &cell, resources, true)?;
            room.give_up(&mut registry);
            self.check_budget(&registry, None, resources)?;
            if !durable && !self.hold(&registry, &cell) {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    "an ephemeral sandbox needs a session that is open",
                ));
            }
            registry.insert(cell.clone());
        }
        self.recount();
        let waiting = claim.and_then(Claim::take).map(|member| member.instance);
        let start = async {
            #[cfg(feature = "cluster")]
            if let Some((fleet, _)) = self.node() {
                self.reserve_row(fleet, &cell.record()).await?;
            }
            self.enforce(&cell, &cell.live());
            seed.endowment.give(&cell.gate)?;
            let instance = match (waiting, &seed.booted) {
                (None, Some(booted)) => {
                    Some(Box::pin(booted.restore(self, &cell.gate, &seed.origin)).await?)
                }
                (waiting, _) => waiting,
            };
            self.start(&cell, seed.origin.clone(), instance, |_| ()).await
        };
        let span = tracing::info_span!("create", sandbox = %cell.id);
        if let Err(error) = start.instrument(span).await {
            return self.destroy(&cell).await.and(Err(error));
        }
        self.emit(&cell, EventKind::Created);
        for text in cell.record().notices {
            self.emit(&cell, EventKind::Notice { text });
        }
        self.announce(&cell);
        Ok(self.describe(&cell))
    }

    pub(crate) async fn create(self, mut request: Create) -> Result<SandboxInfo> {
        // Mistakes in the request are reported before any slow work.
        request.sizes.over(Default::default())?;
        request.choices.apply(&mut Habits::default(), &mut Ends::default())?;
        Settings::default().apply(request.settings.clone())?;
        let name: Option<Name> = request.name.as_deref().map(str::parse).transpose()?;
        self.check_access(&request.access).await?;
        let endowment = self.endow(&request).await?;
        if endowment.checkout.is_some() {
            request.settings.workdir.get_or_insert(DIRECTORY.into());
        }
        let wait = request.wait.take();
        let deadline = Deadline::after(wait);
        // The digest of the request is stored, and a secret could be guessed from it.
        request.access.secrets.clear();
        let key = request
            .key
            .take()
            .map(|key| Ok::<_, Error>((key, stored::digest(&request)?)))
            .transpose()?;
        let mut _turn = None;
        if let Some((key, digest)) = &key {
            if !(1..=MAX_KEY).contains(&key.len()) {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("an idempotency key has 1 to {MAX_KEY} bytes"),
                ));
            }
            _turn = Some(self.turn_to_make(stored::digest(&("key", &self.namespace, key))?).await);
            let earlier = lock(&self.registry).by_alias(&self.namespace, Alias::Key(key.clone()));
            match earlier {
                Some(cell)
                    if cell.record().key.is_some_and(|(_, then)| then != *digest)
                        || !self.holds(cell.id) =>
                {
                    return Err(Error::new(
                        ErrorKind::Conflict,
                        format!("the idempotency key {key:?} was used for another request"),
                    ));
                }
                Some(cell) if cell.live().is_visible() => return Ok(self.hand_out(&cell)),
                Some(cell) => self.remove(&cell).await?,
                None => {}
            }
        }
        lock(&self.registry).check_name(&self.namespace, name.as_ref())?;
        let _source = match &request.source {
            Source::Text(text) => text.parse().ok().and_then(|id| self.catalog.hold(id)),
            _ => None,
        };
        // One that waits holds no cached volume and no member meanwhile.
        let room = match &request.source {
            Source::Text(text) if wait.is_some() => {
                Some(self.room(self.size_of(text, &request).await?, deadline).await?)
            }
            _ => None,
        };
        self.make_room().await?;

        let (id, leased) = (SandboxId::from_bytes(random()), self.with_cache_lease());
        let created = async {
            let Resolved { mut seed, name: own_name, claim, notices } =
                leased.source(id, &request).await?;
            let member = claim.as_ref().and_then(Claim::member);
            let id = member.map_or(id, |member| member.instance.gate.subject().sandbox);
            seed.endowment = endowment;
            seed.spec.settings.apply(request.settings.clone())?;
            let record =
                self.draft(id, &seed, name.or(own_name), request.durable, &request.choices)?;
            let (make_workdir, make_checkout) =
                (request.settings.workdir.is_some(), record.checkout.is_some());
            let room = match room {
                Some(room) => room,
                None => self.room(seed.spec.resources, deadline).await?,
            };
            let record = Record { key, make_workdir, make_checkout, notices, ..record };
            leased.found(record, &seed, claim, room).await
        };
        let created = created.await;
        drop(leased);
        if created.is_err() {
            // An import has a checkpoint by now.
            self.catalog.drop_automatic(id);
            #[cfg(feature = "cluster")]
            if let Some(fleet) = &self.fleet {
                let _ = fleet.forget(id).await;
            }
            let _ = self.collect().await;
        }
        cache::trim_if_grown(&self).await;
        created
    }

    /// Refuses an image to an agent, and a file of the host to all but an admin.
    pub(crate) fn check_source(&self, text: &str) -> Result<()> {
        let least = match space_store::Images::is_in_file(text) {
            _ if text.parse::<Name>().is_ok() => Role::Agent,
            false => Role::Operator,
            true => Role::Admin,
        };
        self.require(least).map_err(|it| it.with_remedy("start from a template or a checkpoint"))
    }

    /// What a sandbox that is created or imported may do. Its source can only narrow that.
    async fn endow(&self, request: &Create) -> Result<Endowment> {
        match &request.source {
            Source::Text(text) => self.check_source(text)?,
            _ => self.require(Role::Admin)?,
        }
        let (mut endowment, ceiling) = (Endowment::default(), self.ceiling()?);
        let mut within = self.own_rights()?.unwrap_or_default();
        if let (Source::Text(text), Some(_)) = (&request.source, &self.agent)
            && let Ok(id) = text.parse()
        {
            // An agent does not shed a sandbox's limits by way of a checkpoint.
            let source = self.visible(id).await?.1.checkpoint.sandbox;
            let record = self.find_record(&source.to_string().parse()?).await?;
            within.bounds.extend(record.rights.bounds.clone());
            (endowment.rights.bounds, endowment.grants) = (record.rights.bounds, record.grants);
        }
        let limits = request.permissions.iter().chain(ceiling.as_deref());
        if let Some(policy) = { limits }.find_map(Permissions::policy) {
            self.reload().await?;
            endowment.rights.set_policy(policy.clone());
        }
        if let Some(permissions) = &request.permissions {
            permissions.check().map_err(|error| error.during("the permissions"))?;
            for rights in [&mut endowment.rights, &mut within] {
                rights.bind("what the sandbox was created with", permissions.clone().into());
            }
        }
        super::agents::check_bounds(&endowment.rights)?;
        endowment.checkout = self.enlist(&request.checkout, &within).await?;
        Ok(endowment.with(&request.access))
    }

    async fn size_of(&self, source: &str, request: &Create) -> Result<Resources> {
        let sizes = request.sizes;
        match source.parse() {
            Ok(id) => sizes.over(self.visible(id).await?.1.spec.resources),
            Err(_) => {
                let leased = self.with_cache_lease();
                let find = template::Record::find(&leased, source, request.pull);
                self.while_open(find).await?.resources(sizes)
            }
        }
    }

    async fn source(&self, id: SandboxId, request: &Create) -> Result<Resolved> {
        let (sizes, memory) = (request.sizes, !request.cold_boot);
        let Source::Text(text) = &request.source else {
            let Received { pin, name, habits, notices } = self.receive(id, request).await?;
            let seed = Seed { habits, ancestor: None, ..self.seed_of(pin, sizes, memory).await? };
            return Ok(Resolved { seed, name, claim: None, notices });
        };
        if let Ok(checkpoint) = text.parse::<CheckpointId>() {
            let found = self.visible(checkpoint).await.map(|(pin, _)| pin);
            #[cfg(feature = "cluster")]
            let found = match (found, &self.fleet) {
                (Err(error), Some(fleet))
                    if error.kind() == ErrorKind::NotFound && self.agent.is_none() =>
                {
                    self.borrow(fleet, checkpoint, id).await
                }
                (found, _) => found,
            };
            let pin = found?;
            let seed = self.seed_of(pin, sizes, memory).await?;
            return Ok(Resolved { seed, name: None, claim: None, notices: Vec::new() });
        }
        let template = self.while_open(template::Record::find(self, text, request.pull)).await?;
        let claim = if memory { self.claim(&template, sizes)? } else { None };
        let seed = match claim.as_ref().and_then(Claim::member) {
            Some(member) => member.seed.clone(),
            None => self.seed_of_template(&template, sizes, memory).await?,
        };
        Ok(Resolved { seed, name: None, claim, notices: Vec::from_iter(template.notice) })
    }

    /// The caller has a lease on the cache.
    pub(super) async fn seed_of_template(
        &self,
        template: &template::Record,
        sizes: Sizes,
        memory: bool,
    ) -> Result<Seed> {
        let (spec, key, manifest) = self.while_open(template.prepare(self, None, sizes)).await?;
        let directory = self.storage.path(&template::volume(key)?);
        let origin = manifest.unchecked_origin(self, directory, memory)?;
        let authority = Some(
            manifest
                .authority_for(&self.namespace)
                .map_or_else(space_net::Authority::generate, Ok)?,
        );
        let (spec, endowment) = (Spec { authority, ..spec }, Endowment::default());
        let memory = matches!(origin, Origin::Whole(..));
        let head = Some(Head { saved: Saved::Template(key), memory });
        let booted = memory.then(|| {
            let (template, spec) = (template.clone(), spec.clone());
            Arc::new(template::Booted { template, spec, key, id: manifest.id() })
        });
        let habits = Habits::default();
        Ok(Seed { spec, origin, head, ancestor: None, habits, endowment, booted, _pin: None })
    }

    pub(super) async fn seed_of(&self, pin: Pin, sizes: Sizes, memory: bool) -> Result<Seed> {
        let directory = self.files_of(&pin).await?;
        let manifest = Manifest::read(&directory).await.map_err(|error| error.during(pin.id))?;
        let (memory, resources) = (memory && pin.memory, sizes.over(manifest.spec.resources)?);
        if memory && resources != manifest.spec.resources {
            return Err(Error::new(ErrorKind::InvalidInput, "a checkpoint keeps its size")
                .with_remedy(
                    "with `cold_boot` it can have other CPUs and memory, and a larger disk",
                ));
        }
        Ok(Seed {
            origin: manifest.origin(self, directory, memory).await?,
            spec: Spec {
                resources,
                lineage: Some(manifest.spec.line(pin.sandbox)),
                ..manifest.spec
            },
            head: Some(Head { saved: Saved::Checkpoint(pin.id), memory }),
            ancestor: Some(pin.ancestor()),
            habits: Habits::default(),
            endowment: Endowment::default(),
            booted: None,
            _pin: Some(pin),
        })
    }

    pub(crate) async fn browse(self, request: OnCheckpoint) -> Result<SandboxInfo> {
        let (pin, manifest) = self.visible(request.checkpoint).await?;
        let memory = self.isolation.restorer(&manifest.checkpoint.isolation).is_some();
        let seed = self.seed_of(pin, Sizes::default(), memory).await?;
        let record = self.draft(
            SandboxId::from_bytes(random()),
            &seed,
            None,
            Some(false),
            &Choices::default(),
        )?;
        let room = self.room(seed.spec.resources, Deadline::after(None)).await?;
        self.found(Record { frozen: true, ..record }, &seed, None, room).await
    }

    pub(crate) async fn update(self, request: Update) -> Result<()> {
        let cell = self.find(&request.sandbox)?;
        let update = async {
            let Record { mut habits, expires, suspends, spec, desired, .. } = cell.record();
            let mut ends = Ends { expires, suspends };
            request.choices.apply(&mut habits, &mut ends)?;
            let (old, new) = (spec.resources, request.sizes.over(spec.resources)?);
            if new.disk() < old.disk() {
                let message = format!("a disk of {} cannot shrink to {}", old.disk(), new.disk());
                return Err(Error::new(ErrorKind::InvalidInput, message));
            } else if new != old
                && (desired.needs_vm()
                    || cell.live().observed() != Observed::Saved { memory: false })
            {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    "only a stopped sandbox can be resized",
                )
                .with_remedy("stop it first"));
            }
            self.check_quota(&lock(&self.registry), &cell, new, false)?;
            let change = |record: &mut Record| {
                (record.habits, record.spec.resources) = (habits, new);
                (record.expires, record.suspends) = (ends.expires, ends.suspends);
            };
            self.commit(&cell, change, |_| ()).await?;
            self.thin(&cell).await;
            Ok(())
        };
        self.in_turn(&cell, update).await
    }
}
