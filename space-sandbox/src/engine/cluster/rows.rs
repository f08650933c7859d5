//! Records as rows of the cluster's database.

use std::time::UNIX_EPOCH;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use space_core::{Error, ErrorKind, Name, Result, SandboxId, Secret, Size, lock};
use space_net::{Gate, Grant};
use space_store::{
    Images,
    fleet::{Location, SandboxRow, Which, Writing},
};

use super::{Fleet, Node, volumes};
use crate::{
    SandboxInfo, State,
    api::Census,
    engine::{
        Caller, Desired, Engine,
        admission::within,
        cell::Cell,
        record::{Head, Mention, Record, Saved},
        registry::absent,
    },
    stored, template,
};

/// What the cluster has of a sandbox that is on this node.
#[derive(Debug, Default)]
pub(in crate::engine) struct Standing {
    /// The last head that is known to be in the bucket.
    pub(super) secured: Option<Saved>,
    /// Whether a write has failed, which may yet have changed its row.
    pub(super) is_unsure: bool,
}

impl Mention<'_> {
    fn word(self) -> String {
        match self {
            Self::Agent(name) => format!("agent {name}"),
            Self::Grant(id) => id.to_string(),
            Self::Workspace(name) => format!("workspace {name}"),
            Self::Delegated(original) => format!("fork of {original}"),
        }
    }
}

impl Saved {
    /// The name of its parcel.
    pub(super) fn parcel(self) -> Result<String> {
        match self {
            Self::Checkpoint(id) => Ok(id.to_string()),
            Self::Template(key) => Ok(volumes::name(&template::volume(key)?)),
        }
    }
}

pub(super) fn key_digest(key: &str) -> Result<String> {
    Ok(stored::digest(&key)?.hex())
}

impl Record {
    /// Its state, as far as that follows from it.
    fn state(&self) -> State {
        match (self.desired, &self.vm, self.head) {
            (Desired::Removed, ..) => State::Removed,
            (Desired::Paused, Some(_), _) => State::Paused,
            (_, Some(_), _) => State::Running,
            (Desired::Running | Desired::Paused, ..) => State::Starting,
            _ if self.has_disk_failed => State::Failed,
            (.., Some(Head { memory: true, .. })) => State::Suspended,
            _ => State::Stopped,
        }
    }

    pub(super) fn row(&self, generation: u64) -> Result<SandboxRow> {
        let mut mentions = Vec::from_iter(self.mentions().map(Mention::word));
        let fallback = self.abroad.fallback.iter().map(|it| (Some(it.0), &it.1));
        for (head, spec) in fallback.chain([(self.head, &self.spec)]) {
            mentions.push(volumes::name(&Images::volume(spec.image)?));
            mentions.extend(head.map(|head| head.saved.parcel()).transpose()?);
        }
        mentions.extend(self.spec.lineage.map(|line| format!("line {line}")));
        mentions.sort();
        mentions.dedup();
        let idle = self.habits.idle.remove_after.and_then(|after| self.used.checked_add(after));
        let is_at_rest = self.durable
            && matches!(self.state(), State::Suspended | State::Stopped | State::Failed);
        let far = crate::limits::from_now(std::time::Duration::from_secs(99 * 365 * 86_400));
        let due = self.expires.into_iter().chain(idle.filter(|time| Some(*time) < far)).min();
        let has_memory = self.head.is_some_and(|head| head.memory);
        Ok(SandboxRow {
            id: self.id,
            generation,
            body: (generation > 0).then(|| stored::encode_briefly(self)).transpose()?,
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            key: self.key.as_ref().map(|(key, _)| key_digest(key)).transpose()?,
            durable: self.durable,
            state: self.state().to_string(),
            has_vm: self.desired.needs_vm(),
            resources: self.spec.resources,
            due: if is_at_rest { due } else { Some(UNIX_EPOCH) },
            needs: has_memory.then(|| self.vm.as_ref().map(|vm| vm.backend.clone())),
            mentions,
        })
    }
}

/// The record, unless it is on its way in or out.
fn visible(location: &Location) -> Result<Option<Record>> {
    let Some(body) = &location.body else { return Ok(None) };
    let record: Record =
        stored::decode(body.as_bytes(), format_args!("the record of {}", location.id))?;
    Ok((record.desired != Desired::Removed).then_some(record))
}

impl Fleet {
    pub(in crate::engine) async fn records(
        &self,
        namespace: &Name,
        mention: Mention<'_>,
    ) -> Result<Vec<Record>> {
        let found = self.db.locate(namespace, Which::Mentioning(&mention.word()), true).await?;
        found.iter().filter_map(|it| visible(it).transpose()).collect()
    }

    /// Puts the values of the secrets that it has not lost into a record.
    pub(super) fn seal(&self, record: &mut Record, mut values: Vec<(String, Secret)>) {
        values.retain(|(name, _)| record.rights.grants.get(name) != Some(&Grant::Revoked));
        // Neither a name nor a value can have a line break.
        let lines = values.iter().flat_map(|(name, value)| [name.as_bytes(), value.expose()]);
        let (key, lines) =
            (self.key.of(record.namespace.as_str()), Vec::from_iter(lines).join(&b'\n'));
        let seal = || BASE64_STANDARD.encode(key.seal(&record.id.to_string(), lines));
        record.abroad.secrets = (!values.is_empty()).then(seal);
    }

    pub(in crate::engine) fn unseal(&self, record: &Record, gate: &Gate) -> Result<()> {
        let Some(sealed) = &record.abroad.secrets else { return Ok(()) };
        let (key, sealed) =
            (self.key.of(record.namespace.as_str()), BASE64_STANDARD.decode(sealed));
        let opened = Secret::new(key.open(&record.id.to_string(), sealed.unwrap_or_default())?);
        let mut lines = opened.expose().split(|byte| *byte == b'\n');
        while let Some((name, value)) = lines.next().zip(lines.next()) {
            gate.bind(&String::from_utf8_lossy(name), Secret::new(value))?;
        }
        Ok(())
    }
}

impl Node {
    /// If this fails, it is tried again in the background.
    pub(in crate::engine) async fn remove_row(&self, fleet: &Fleet, id: SandboxId) {
        match fleet.db.remove_sandbox(id).await {
            Ok(()) => lock(&self.stale).remove(&id),
            Err(_) => lock(&self.stale).insert(id),
        };
    }
}

impl Engine {
    pub(super) async fn put_row(
        &self,
        fleet: &Fleet,
        row: &SandboxRow,
        writing: Writing,
    ) -> Result<()> {
        let (namespace, (_, quota)) = (&row.namespace, self.limits.of(&row.namespace));
        let [count, cpus] = [quota.sandboxes, quota.cpus].map(|most| most.map(u64::from));
        let [disk, memory] = [quota.disk, quota.memory].map(|most| most.map(Size::as_bytes));
        let Some(over) = fleet.db.put_sandbox(row, writing, [count, disk, cpus, memory]).await?
        else {
            return Ok(());
        };
        within(namespace, "sandboxes", over[0], count)?;
        within(namespace, "disk", Size::bytes(over[1]), quota.disk)?;
        within(namespace, "CPUs", over[2], cpus)?;
        within(namespace, "memory", Size::bytes(over[3]), quota.memory)?;
        Err(Error::new(ErrorKind::QuotaExceeded, format!("{namespace} would go over its quota")))
    }

    /// Holds the name, the key and the share of the quota of a sandbox that is about to start.
    pub(in crate::engine) async fn reserve_row(
        &self,
        fleet: &Fleet,
        record: &Record,
    ) -> Result<()> {
        self.put_row(fleet, &record.row(0)?, Writing::Own).await
    }

    pub(in crate::engine) async fn write_row(
        &self,
        fleet: &Fleet,
        node: &Node,
        cell: &Cell,
        record: &mut Record,
        generation: u64,
    ) -> Result<()> {
        let Record { head: before, spec, .. } = cell.record();
        if let Some(before) = before.filter(|it| Some(it.saved) != record.head.map(|it| it.saved)) {
            record.abroad.fallback.get_or_insert((before, spec).into());
        }
        fleet.seal(record, cell.gate.bound());
        let written = self.put_row(fleet, &record.row(generation)?, Writing::Change).await;
        let mut live = cell.live();
        live.standing.is_unsure = written.is_err();
        // The next write must win against this one, even if this one is still on its way.
        if written.is_err() && live.generation > 0 {
            live.generation = generation;
        }
        if live.standing.secured != record.head.map(|head| head.saved) {
            node.uploads.notify_one();
        }
        written
    }
}

impl Caller {
    pub(in crate::engine) async fn stored_sandbox(
        &self,
        fleet: &Fleet,
        sandbox: &Name,
    ) -> Result<(Record, Location)> {
        let found = fleet.db.locate(&self.namespace, Which::Named(sandbox), true).await?.pop();
        let location = found.ok_or_else(|| absent(sandbox))?;
        let record = visible(&location)?.ok_or_else(|| absent(sandbox))?;
        self.check_holder(&record).map(|()| (record, location))
    }

    pub(super) fn describe_stored(&self, record: &Record, location: Location) -> SandboxInfo {
        let is_adrift = location.url.is_none() && record.vm.is_some();
        let state = if is_adrift { State::Starting } else { record.state() };
        SandboxInfo {
            node: location.node.map(|(_, name)| name),
            ..self.describe_record(record, state)
        }
    }

    pub(in crate::engine) async fn list_stored(&self, fleet: &Fleet) -> Result<Vec<SandboxInfo>> {
        let word = self.agent.as_ref().map(|agent| Mention::Agent(agent.as_str()).word());
        let (which, mut all) = (word.as_deref().map_or(Which::All, Which::Mentioning), Vec::new());
        for location in fleet.db.locate(&self.namespace, which, true).await? {
            let record =
                visible(&location)?.filter(|it| !it.frozen && self.check_holder(it).is_ok());
            all.extend(record.map(|record| self.describe_stored(&record, location)));
        }
        all.sort_by_key(|info| info.created);
        Ok(all)
    }

    pub(in crate::engine) async fn count_stored(&self, fleet: &Fleet) -> Result<Vec<Census>> {
        if self.agent.is_some() {
            let own = self.list_stored(fleet).await?;
            return Ok(own.iter().map(|info| Census::of(&self.namespace, info)).collect());
        }
        let only = (self.role() < crate::Role::Admin).then_some(self.namespace.as_str());
        let census = |it: space_store::fleet::Census| {
            let state = serde_json::from_value(it.state.into()).unwrap_or(State::Starting);
            Census {
                namespace: it.namespace,
                state,
                count: it.count,
                cpus: it.cpus,
                memory: it.memory,
            }
        };
        Ok(fleet.db.census(only).await?.into_iter().map(census).collect())
    }
}
