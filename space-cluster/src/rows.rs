//! The records of sandboxes, as rows of the database.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use async_trait::async_trait;
use space_api::{
    Caller, SandboxCount,
    errors::no_such_sandbox,
    types::{SandboxInfo, SandboxInfoFields, State, from_now},
};
use space_core::{Name, Result, Role};
use space_engine::{
    access::{Access, RecordIndex},
    record::{Desired, Mention, Record},
    stored,
};
use space_store::{
    Images,
    fleet::{Location, SandboxFilter, SandboxRow},
};

use crate::{names, shared::Shared};

/// A sandbox's state, as far as that follows from its record.
fn state_of(record: &Record) -> State {
    match (record.desired, &record.vm) {
        (Desired::Removed, _) => State::Removed,
        (Desired::Paused, Some(_)) => State::Paused,
        (_, Some(_)) => State::Running,
        (Desired::Running | Desired::Paused, None) => State::Starting,
        _ if record.has_disk_failed => State::Failed,
        _ if record.head_has_memory() => State::Suspended,
        _ => State::Stopped,
    }
}

/// The row's search tags. They also protect its image and heads from the bucket's garbage collection.
fn mentions(record: &Record) -> Result<Vec<String>> {
    let mut mentions = Vec::from_iter(record.mentions().map(names::mention));
    let fallback = record.migration.fallback.iter().map(|it| (Some(it.0), &it.1));
    for (head, spec) in fallback.chain([(record.head, &record.spec)]) {
        mentions.push(names::volume(&Images::volume(spec.image)?));
        mentions.extend(head.map(|head| names::saved(head.saved)).transpose()?);
    }
    mentions.extend(record.spec.lineage.map(|lineage| format!("line {lineage}")));
    mentions.sort();
    mentions.dedup();
    Ok(mentions)
}

/// When it next needs a node: at once, unless it is durable and saved, and then at its removal time.
fn due(record: &Record) -> Option<SystemTime> {
    let is_saved = matches!(state_of(record), State::Suspended | State::Stopped | State::Failed);
    if !(record.durable && is_saved) {
        return Some(UNIX_EPOCH);
    }
    let idle = record.options.idle.remove_after.and_then(|after| record.used.checked_add(after));
    let far = from_now(Duration::from_secs(99 * 365 * 86_400));
    record.expires.into_iter().chain(idle.filter(|time| Some(*time) < far)).min()
}

/// The row of a record. Generation 0 has no body, and only holds its name, its key and its quota.
pub(crate) fn row(record: &Record, generation: u64) -> Result<SandboxRow> {
    Ok(SandboxRow {
        id: record.id,
        generation,
        body: (generation > 0).then(|| stored::encode_compact(record)).transpose()?,
        namespace: record.namespace.clone(),
        name: record.name.clone(),
        key: record.key.as_ref().map(|(key, _)| names::idempotency_key(key)).transpose()?,
        durable: record.durable,
        state: state_of(record).to_string(),
        has_vm: record.desired.needs_vm(),
        resources: record.spec.resources,
        due: due(record),
        needs: record.head_has_memory().then(|| record.vm.as_ref().map(|vm| vm.backend.clone())),
        mentions: mentions(record)?,
    })
}

/// The record, unless its sandbox is still being created or is being removed.
fn visible(location: &Location) -> Result<Option<Record>> {
    let Some(body) = &location.body else { return Ok(None) };
    let record: Record =
        stored::decode(body.as_bytes(), format_args!("the record of {}", location.id))?;
    Ok((record.desired != Desired::Removed).then_some(record))
}

/// The records of every node.
#[derive(Debug)]
pub(crate) struct AllRecords {
    pub(crate) shared: Arc<Shared>,
    pub(crate) access: Arc<Access>,
}

impl AllRecords {
    async fn locate_any(&self, namespace: &Name, sandbox: &Name) -> Result<(Record, Location)> {
        let found =
            self.shared.db.locate(namespace, SandboxFilter::Named(sandbox), true).await?.pop();
        let location = found.ok_or_else(|| no_such_sandbox(sandbox))?;
        Ok((visible(&location)?.ok_or_else(|| no_such_sandbox(sandbox))?, location))
    }

    /// A sandbox that the caller holds, and where it is.
    pub(crate) async fn locate(
        &self,
        caller: &Caller,
        sandbox: &Name,
    ) -> Result<(Record, Location)> {
        let (record, location) = self.locate_any(&caller.namespace, sandbox).await?;
        self.access.check_holder(caller, &record).map(|()| (record, location))
    }

    pub(crate) fn describe(&self, record: &Record, location: Location) -> SandboxInfo {
        let has_lost_node = location.url.is_none() && record.vm.is_some();
        let state = if has_lost_node { State::Starting } else { state_of(record) };
        let info = self.access.describe(record, state);
        SandboxInfoFields { node: location.node.map(|(_, name)| name), ..info }.build()
    }

    pub(crate) async fn count_sandboxes(&self, caller: &Caller) -> Result<Vec<SandboxCount>> {
        if caller.agent.is_some() {
            let own = self.list(caller).await?;
            return Ok(own.iter().map(|info| SandboxCount::of(&caller.namespace, info)).collect());
        }
        let only = (caller.role() < Role::Admin).then_some(caller.namespace.as_str());
        let count_sandboxes = |it: space_store::fleet::SandboxCount| SandboxCount {
            namespace: it.namespace,
            state: serde_json::from_value(it.state.into()).unwrap_or(State::Starting),
            count: it.count,
            cpus: it.cpus,
            memory: it.memory,
        };
        Ok(self.shared.db.count_sandboxes(only).await?.into_iter().map(count_sandboxes).collect())
    }
}

#[async_trait]
impl RecordIndex for AllRecords {
    async fn find(&self, namespace: &Name, sandbox: &Name) -> Result<Record> {
        Ok(self.locate_any(namespace, sandbox).await?.0)
    }

    async fn mentioning(&self, namespace: &Name, mention: Mention<'_>) -> Result<Vec<Record>> {
        let word = names::mention(mention);
        let found =
            self.shared.db.locate(namespace, SandboxFilter::Mentioning(&word), true).await?;
        found.iter().filter_map(|it| visible(it).transpose()).collect()
    }

    async fn list(&self, caller: &Caller) -> Result<Vec<SandboxInfo>> {
        let word =
            caller.agent.as_ref().map(|agent| names::mention(Mention::Agent(agent.as_str())));
        let which = word.as_deref().map_or(SandboxFilter::All, SandboxFilter::Mentioning);
        let is_listed = |it: &Record| !it.frozen && self.access.check_holder(caller, it).is_ok();
        let mut all = Vec::new();
        for location in self.shared.db.locate(&caller.namespace, which, true).await? {
            all.extend(
                visible(&location)?.filter(is_listed).map(|it| self.describe(&it, location)),
            );
        }
        all.sort_by_key(|info| info.created);
        Ok(all)
    }
}
