//! Stores agents and revocations, and keeps an agent to what it holds.
//!
//! A sandbox's record only names its grants. Ceilings are looked up, so one write changes them for all.

mod handoff;
mod roster;

use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

pub(super) use handoff::Passing;
pub(super) use roster::Roster;
use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, Document, Error, ErrorKind, GrantId, Name, Permissions, Result, SandboxId,
    StateStore, lock, random,
};
use space_net::{Outcome, Rights};

use super::{
    Caller, Engine,
    catalog::{Pin, missing},
    cell::{Cell, Live},
    manifest::Manifest,
    record::Record,
};
use crate::{
    Grant,
    api::requests::{Nothing, OnAgent, OnGrant, SetAgent},
    stored,
};

pub(super) const AGENT: &str = "agent";
const REVOKED: &str = "revoked-grant";

#[derive(Serialize, Deserialize)]
struct Stored {
    namespace: Name,
    name: String,
    ceiling: Arc<Permissions>,
}

impl Grant {
    pub(super) fn new(agent: &str, sandbox: SandboxId) -> Self {
        Self {
            id: GrantId::from_bytes(random()),
            agent: agent.into(),
            sandbox,
            from: None,
            forked_from: None,
            time: SystemTime::now(),
            note: None,
            dropped: Vec::new(),
            revoked: false,
        }
    }
}

impl Roster {
    pub(super) async fn read(state: &dyn StateStore) -> Result<Self> {
        let mut roster = Self::default();
        for Document { id, generation, body, .. } in state.list(AGENT).await? {
            let Stored { namespace, name, ceiling } =
                stored::decode(body.as_bytes(), format_args!("the agent {id}"))?;
            roster.agents.insert((namespace, name), (generation, ceiling));
        }
        roster.revoked =
            state.list(REVOKED).await?.iter().map(|it| it.id.parse()).collect::<Result<_>>()?;
        Ok(roster)
    }
}

impl Engine {
    /// Tells a sandbox's gate what it may do. Holding `live` keeps an older word from coming later.
    pub(super) fn enforce(&self, cell: &Cell, live: &Live) {
        let Record { rights, grants, .. } = &live.record;
        cell.gate.set_rights(&lock(&self.roster).apply(&cell.namespace, rights, grants));
    }

    /// Ends the loans, approvals, calls and streams of whoever has held a sandbox.
    fn end_hold(&self, cell: &Cell, live: &mut Live, why: &str) {
        live.loans.clear();
        cell.gate.change_hands();
        lock(&self.waiting).retain(|(approval, _)| approval.sandbox != cell.id);
        if let Some(instance) = live.instance() {
            instance.guest.channel.recall(Arc::new(cell.interrupted(why)));
        }
    }
}

impl Caller {
    /// The ceiling of the agent that calls. The operator has none.
    pub(super) fn ceiling(&self) -> Result<Option<Arc<Permissions>>> {
        let ceiling = |agent: &Name| lock(&self.roster).ceiling(&self.namespace, agent.as_str());
        self.agent.as_ref().map(ceiling).transpose()
    }

    /// That ceiling, as what the agent may do with no sandbox.
    pub(super) fn own_rights(&self) -> Result<Option<Rights>> {
        Ok(self.agent.as_ref().zip(self.ceiling()?).map(|(agent, ceiling)| {
            let mut rights = Rights::default();
            rights.bind(roster::ceiling_of(agent.as_str()), ceiling);
            rights
        }))
    }

    pub(super) fn check_holder(&self, record: &Record) -> Result<()> {
        let Some(agent) = self.agent.as_ref().map(Name::as_str) else { return Ok(()) };
        let shown = record.name.as_ref().map_or(record.id.to_string(), Name::to_string);
        let message = match record.holder() {
            Some(holder) if holder == agent => {
                let revoked = record.grants.iter().find(|it| lock(&self.roster).is_revoked(it));
                let Some(Grant { id, .. }) = revoked else { return self.ceiling().map(drop) };
                format!("{agent} held {shown} through {id}, which was revoked")
            }
            Some(holder) => format!("{shown} is held by {holder}, and not by {agent}"),
            None => format!("{shown} has not been handed to {agent}"),
        };
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }

    pub(super) fn holds(&self, sandbox: SandboxId) -> bool {
        let is_held = |cell: Arc<Cell>| self.check_holder(&cell.live().record).is_ok();
        self.agent.is_none() || self.cell(sandbox).is_some_and(is_held)
    }

    /// [`Engine::commit`], unless a hand-off has come first.
    pub(super) async fn commit<T>(
        &self,
        cell: &Cell,
        change: impl FnOnce(&mut Record),
        then: impl FnOnce(&mut Live) -> T,
    ) -> Result<T> {
        let change = |record: &mut Record| self.check_holder(record).map(|()| change(record));
        self.try_commit(cell, change, then).await
    }

    /// [`Engine::in_turn`], unless a hand-off has come first.
    pub(super) async fn in_turn<T>(
        &self,
        cell: &Arc<Cell>,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let operation = async {
            self.check_holder(&cell.live().record)?;
            operation.await
        };
        self.engine.in_turn(cell, operation).await
    }

    /// An agent sees only the checkpoints of the sandboxes that it holds.
    pub(super) async fn visible(&self, id: CheckpointId) -> Result<(Pin, Arc<Manifest>)> {
        let (pin, manifest) = self.checkpoint_in(&self.namespace, id).await?;
        if self.holds(manifest.checkpoint.sandbox) { Ok((pin, manifest)) } else { Err(missing(id)) }
    }

    /// Each sandbox of the namespace, with each of its grants that `is_meant`.
    fn grants(&self, is_meant: impl Fn(&Grant) -> bool) -> Vec<(Arc<Cell>, Grant)> {
        let of = |cell: Arc<Cell>| {
            let live = cell.live();
            let meant = live.record.grants.iter().filter(|grant| is_meant(grant));
            meant.map(|grant| (cell.clone(), grant.clone())).collect::<Vec<_>>()
        };
        self.cells().into_iter().filter(|it| it.namespace == self.namespace).flat_map(of).collect()
    }

    /// Applies a change of the roster to the sandboxes that it bears on.
    fn reconsider(&self, action: &str, is_meant: impl Fn(&Grant) -> bool) {
        let mut affected = self.grants(is_meant);
        affected.dedup_by_key(|(cell, _)| cell.id);
        for (cell, _) in affected {
            self.enforce(&cell, &cell.live());
            // A log that cannot be written must not keep a door open.
            let _ = cell.gate.log(action.into(), Outcome::Allowed, self.by());
        }
    }

    fn by(&self) -> String {
        format!("by {}", self.agent.as_ref().map_or("the operator", Name::as_str))
    }

    pub(crate) async fn agents(self, _: Nothing) -> Result<BTreeMap<String, Permissions>> {
        let is_seen = |(namespace, name): &(Name, String)| {
            *namespace == self.namespace && self.agent.iter().all(|own| own.as_str() == name)
        };
        let roster = lock(&self.roster);
        let seen = roster.agents.iter().filter(|(key, _)| is_seen(key));
        Ok(seen.map(|((_, name), (_, ceiling))| (name.clone(), (**ceiling).clone())).collect())
    }

    pub(crate) async fn set_agent(self, SetAgent { agent, ceiling }: SetAgent) -> Result<()> {
        ceiling.check().map_err(|error| error.during("the ceiling"))?;
        let _turn = self.turn_to_make(stored::digest(&AGENT)?).await;
        let (namespace, name, ceiling) =
            (self.namespace.clone(), agent.to_string(), Arc::new(ceiling));
        let key = (namespace.clone(), name.clone());
        let generation = lock(&self.roster).agents.get(&key).map_or(1, |(last, _)| last + 1);
        let id = format!("{namespace}/{name}");
        let body = stored::encode(&Stored { namespace, name, ceiling: ceiling.clone() })?;
        self.state.write(Document::new(AGENT, id, generation, body)).await?;
        lock(&self.roster).agents.insert(key, (generation, ceiling));
        self.reconsider(&format!("set the ceiling of {agent}"), |it| it.agent == agent.as_str());
        Ok(())
    }

    /// Its keys and grants are revoked, so that a later agent of the same name gets nothing from them.
    pub(crate) async fn remove_agent(self, OnAgent { agent }: OnAgent) -> Result<()> {
        let _turn = self.turn_to_make(stored::digest(&AGENT)?).await;
        let (key, is_own) =
            ((self.namespace.clone(), agent.to_string()), |it: &Grant| it.agent == agent.as_str());
        lock(&self.roster).ceiling(&self.namespace, agent.as_str())?;
        self.discard_keys(|it| it.key.agent.as_deref() == Some(agent.as_str())).await?;
        for (_, grant) in self.grants(is_own) {
            self.withdraw(grant.id).await?;
        }
        let generation = lock(&self.roster).agents[&key].0;
        let id = format!("{}/{agent}", self.namespace);
        self.state.remove(Document::new(AGENT, id, generation, "")).await?;
        lock(&self.roster).agents.remove(&key);
        self.reconsider(&format!("remove the agent {agent}"), is_own);
        Ok(())
    }

    pub(crate) async fn revoke_grant(self, OnGrant { grant: id }: OnGrant) -> Result<()> {
        let is_above = |agent: &Name, cell: &Cell| {
            let live = cell.live();
            let mut since = live.record.grants.iter().skip_while(|it| it.agent != agent.as_str());
            since.any(|grant| grant.id == id)
        };
        let mut holders = self.grants(|grant| grant.id == id).into_iter();
        if !holders.any(|(cell, _)| self.agent.iter().all(|agent| is_above(agent, &cell))) {
            let message = format!("no sandbox has a grant {id} that can be revoked {}", self.by());
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        self.withdraw(id).await
    }

    /// It takes effect before it is stored, and even if it cannot be.
    async fn withdraw(&self, id: GrantId) -> Result<()> {
        if lock(&self.roster).revoked.insert(id) {
            self.reconsider(&format!("revoke {id}"), |grant| grant.id == id);
            for (cell, _) in self.grants(|grant| grant.id == id) {
                self.end_hold(&cell, &mut cell.live(), "revoked");
            }
        }
        match self.state.write(Document::new(REVOKED, id, 1, "{}")).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            written => written,
        }
    }
}
