//! Creates a sandbox from a template, an image, a checkpoint or a transfer.

use space_api::{
    Caller,
    requests::{Create, Source},
    settings::{Settings, Sizes},
    types::{Reason, SandboxInfo},
};
use space_core::{
    CheckpointId, Digest, Error, ErrorKind, Name, Permissions, Resources, Result, Role, SandboxId,
    random,
};

use super::{Creator, NewSandbox};
use crate::{
    access::check_bounds,
    capacity::{Deadline, Reservation},
    checkpoints::{MANIFEST, Manifest, Pin, Unpublished, new_checkpoint},
    network::InitialRights,
    pools::Claim,
    record::{Deadlines, Options, Record, Spec},
    starting_point::StartingPoint,
    stored,
    templates::Job,
    transfer::Received,
    workspaces::CHECKOUT_DIRECTORY,
};

const MAX_KEY: usize = 256;

/// A request that has passed every check that needs no slow work.
struct Checked {
    /// Without its secrets, its idempotency key and its time to wait.
    request: Create,
    name: Option<Name>,
    initial: InitialRights,
    /// The idempotency key, and the digest of the request.
    key: Option<(String, Digest)>,
    waits: bool,
    deadline: Deadline,
}

/// The `source` of a create request, resolved to a starting point.
struct Resolved {
    start: StartingPoint,
    /// The name that comes with it.
    name: Option<Name>,
    claim: Option<Claim>,
    detached_checkout: Option<Name>,
    notices: Vec<String>,
}

impl Resolved {
    fn new(start: StartingPoint) -> Self {
        Self { start, name: None, claim: None, detached_checkout: None, notices: Vec::new() }
    }
}

impl Creator {
    pub(crate) async fn create(&self, caller: &Caller, request: Create) -> Result<SandboxInfo> {
        let checked = self.check(caller, request).await?;
        let mut _creating = None;
        if let Some((key, digest)) = &checked.key {
            _creating = Some(self.creating.lock((caller.namespace.clone(), key.clone())).await);
            if let Some(earlier) = self.created_earlier(caller, key, *digest).await? {
                return Ok(earlier);
            }
        }
        self.sandboxes.check_name(&caller.namespace, checked.name.as_ref())?;

        let text = if let Source::Text(text) = &checked.request.source { Some(text) } else { None };
        // Pin the source checkpoint, so that freeing disk space does not delete it.
        let _source = text.and_then(|text| self.checkpoints.catalog.pin(text.parse().ok()?));
        // A request that waits holds no cached volume and no member of a pool meanwhile.
        let mut reservation = None;
        if let Some(text) = text.filter(|_| checked.waits) {
            let size = self.size_of(caller, text, &checked.request).await?;
            reservation = Some(self.capacity.reserve(size, checked.deadline).await?);
        }
        self.reclaimer.make_room().await?;

        let id = SandboxId::from_bytes(random());
        let created = self.create_checked(caller, id, checked, reservation).await;
        if created.is_err() {
            self.remove_checkpoints_of(id).await;
        }
        self.cache.trim_if_changed().await;
        created
    }

    async fn check(&self, caller: &Caller, mut request: Create) -> Result<Checked> {
        request.sizes.over(Default::default())?;
        Options::default().apply(&request.choices, &mut Deadlines::default())?;
        Settings::default().apply(request.settings.clone())?;
        let name = request.name.as_deref().map(str::parse).transpose()?;
        self.gates.check(&request.access).await?;
        let initial = self.initial_rights(caller, &request).await?;
        if initial.checkout.is_some() {
            request.settings.workdir.get_or_insert(CHECKOUT_DIRECTORY.into());
        }
        let wait = request.wait.take();
        // The digest of the request is stored, and a secret could be guessed from it.
        request.access.secrets.clear();
        let key = match request.key.take() {
            Some(key) if !(1..=MAX_KEY).contains(&key.len()) => {
                let message = format!("an idempotency key has 1 to {MAX_KEY} bytes");
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            Some(key) => Some((key, stored::digest(&request)?)),
            None => None,
        };
        Ok(Checked {
            request,
            name,
            initial,
            key,
            waits: wait.is_some(),
            deadline: Deadline::after(wait),
        })
    }

    /// What a sandbox that is created or imported may do. Its source can only narrow that.
    async fn initial_rights(&self, caller: &Caller, request: &Create) -> Result<InitialRights> {
        match &request.source {
            Source::Text(text) => caller.check_source(text)?,
            _ => caller.require(Role::Admin)?,
        }
        let mut initial = InitialRights::default();
        let ceiling = self.access.ceiling_of(caller)?;
        // What its checkout must be within.
        let mut limits = self.access.rights_of(caller)?.unwrap_or_default();
        if let (Source::Text(text), Some(_)) = (&request.source, &caller.agent)
            && let Ok(id) = text.parse()
        {
            // Inherit the source sandbox's limits, so that an agent cannot escape them through a checkpoint.
            let source = self.directory.get(caller, id).await?.sandbox();
            let record =
                self.directory.sandboxes.find(caller, &source.to_string().parse()?).await?;
            limits.bounds.extend(record.rights.bounds.clone());
            initial.rights.bounds = record.rights.bounds;
            initial.grants = record.grants;
        }
        let policy =
            request.permissions.iter().chain(ceiling.as_deref()).find_map(Permissions::policy);
        if let Some(policy) = policy {
            self.gates.config.reload().await?;
            initial.rights.set_policy(policy.clone());
        }
        if let Some(permissions) = &request.permissions {
            permissions.check().map_err(|error| error.during("the permissions"))?;
            for rights in [&mut initial.rights, &mut limits] {
                rights.bind("what the sandbox was created with", permissions.clone().into());
            }
        }
        check_bounds(&initial.rights)?;
        initial.checkout = self.checkouts.plan(caller, &request.checkout, &limits).await?;
        Ok(initial.with(&request.access))
    }

    /// The sandbox that the same request has made under this idempotency key.
    async fn created_earlier(
        &self,
        caller: &Caller,
        key: &str,
        digest: Digest,
    ) -> Result<Option<SandboxInfo>> {
        let Some(entry) = self.sandboxes.by_idempotency_key(&caller.namespace, key) else {
            return Ok(None);
        };
        let is_same = entry.record().key.is_none_or(|(_, earlier)| earlier == digest);
        if !is_same || self.sandboxes.check_holder(caller, &entry).is_err() {
            let message = format!("the idempotency key {key:?} was used for another request");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        if entry.state().is_visible() {
            return Ok(Some(self.sandboxes.acquire(caller, &entry)));
        }
        self.lifecycle.remove(&entry).await.map(|()| None)
    }

    async fn size_of(&self, caller: &Caller, source: &str, request: &Create) -> Result<Resources> {
        if let Ok(id) = source.parse() {
            return request.sizes.over(self.directory.find(caller, id).await?.1.spec.resources);
        }
        let job = self.templates.job(caller);
        self.tasks
            .while_open(self.templates.find(&job, source, request.pull))
            .await?
            .resources(request.sizes)
    }

    async fn create_checked(
        &self,
        caller: &Caller,
        id: SandboxId,
        checked: Checked,
        reservation: Option<Reservation>,
    ) -> Result<SandboxInfo> {
        let Checked { request, name, initial, key, deadline, .. } = checked;
        let job = &self.templates.job(caller);
        let Resolved { mut start, name: own_name, claim, detached_checkout, notices } =
            self.resolve(caller, job, id, &request).await?;
        let member = claim.as_ref().and_then(|claim| claim.member.as_ref());
        let id = member.map_or(id, |member| member.instance.gate.subject().sandbox);
        start.spec.settings.apply(request.settings.clone())?;

        let new = NewSandbox { caller, job, start: &start, initial: &initial };
        let record = Record {
            key,
            detached_checkout,
            notices,
            make_workdir: request.settings.workdir.is_some(),
            make_checkout: initial.checkout.is_some(),
            ..new.record(id, name.or(own_name), request.durable, &request.choices)?
        };
        let reservation = match reservation {
            Some(reservation) => reservation,
            None => self.capacity.reserve(start.spec.resources, deadline).await?,
        };
        self.create_from(&new, record, claim, reservation).await
    }

    /// Cleans up after a failed create: an import writes a checkpoint before its sandbox exists.
    async fn remove_checkpoints_of(&self, sandbox: SandboxId) {
        let store = &self.checkpoints.store;
        let history = store.history(sandbox).await.unwrap_or_default();
        let _ = store.retract(&Vec::from_iter(history.iter().map(|key| key.id))).await;
        self.checkpoints.catalog.unlist_automatic(sandbox);
        let _ = self.checkpoints.catalog.collect_garbage().await;
    }

    async fn resolve(
        &self,
        caller: &Caller,
        job: &Job,
        id: SandboxId,
        request: &Create,
    ) -> Result<Resolved> {
        let memory = !request.cold_boot;
        let of_checkpoint =
            |pin| StartingPoint::of_checkpoint(&self.checkpoints, pin, request.sizes, memory);
        let Source::Text(text) = &request.source else {
            let Received { pin, name, options, detached_checkout, notices } =
                self.transfers.receive(job, id, request).await?;
            let start = StartingPoint { options, ancestor: None, ..of_checkpoint(pin).await? };
            return Ok(Resolved { name, detached_checkout, notices, ..Resolved::new(start) });
        };
        if let Ok(checkpoint) = text.parse() {
            let pin = match self.directory.find(caller, checkpoint).await {
                Err(error) if error.kind() == ErrorKind::NotFound && caller.agent.is_none() => {
                    self.copy_unlisted(job, checkpoint, id).await?
                }
                found => found?.0,
            };
            return Ok(Resolved::new(of_checkpoint(pin).await?));
        }

        let template = self.tasks.while_open(self.templates.find(job, text, request.pull)).await?;
        let claim =
            if memory { self.pools.claim(&job.namespace, &template, request.sizes)? } else { None };
        let start = match claim.as_ref().and_then(|claim| claim.member.as_ref()) {
            Some(member) => member.start.clone(),
            None => {
                StartingPoint::of_template(&self.templates, job, &template, request.sizes, memory)
                    .await?
            }
        };
        Ok(Resolved { claim, notices: Vec::from_iter(template.notice), ..Resolved::new(start) })
    }

    /// Downloads a checkpoint that the index does not list, and republishes it under `sandbox`.
    async fn copy_unlisted(&self, job: &Job, id: CheckpointId, sandbox: SandboxId) -> Result<Pin> {
        let draft =
            self.checkpoints.store.download_unlisted(&job.namespace, id, &*job.lease).await?;
        let Manifest { checkpoint: original, spec, sent, .. } =
            Manifest::read(&draft.path()).await?;
        std::fs::remove_file(draft.path().join(MANIFEST))?;
        let spec = Spec { lineage: None, ..spec };
        let checkpoint = new_checkpoint(
            sandbox,
            &spec,
            original.isolation(),
            Reason::Move,
            original.has_memory(),
        );
        let masks = self.checkpoints.masks.of_lineage(sandbox);
        masks.inherit(&sent).await?;
        self.checkpoints.masks.of_namespace(&job.namespace).inherit(&sent).await?;
        Ok(self
            .checkpoints
            .publish(Unpublished::new(draft, checkpoint), &job.namespace, &spec)
            .await?
            .0)
    }

    /// Starts a sandbox whose processes are frozen, so that the files of a checkpoint can be read.
    pub(crate) async fn browse(
        &self,
        caller: &Caller,
        checkpoint: CheckpointId,
    ) -> Result<SandboxInfo> {
        let (pin, manifest) = self.directory.find(caller, checkpoint).await?;
        let memory = self.checkpoints.restorer(&manifest.checkpoint).is_ok();
        let start =
            StartingPoint::of_checkpoint(&self.checkpoints, pin, Sizes::default(), memory).await?;
        let job = &self.templates.job(caller);
        let new = NewSandbox { caller, job, start: &start, initial: &InitialRights::default() };
        let record =
            new.record(SandboxId::from_bytes(random()), None, Some(false), &Default::default())?;
        let reservation =
            self.capacity.reserve(start.spec.resources, Deadline::after(None)).await?;
        self.create_from(&new, Record { frozen: true, ..record }, None, reservation).await
    }
}
