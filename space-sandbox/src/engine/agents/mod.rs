//! Stores agents and revocations, and keeps an agent to what it holds.
//!
//! A sandbox's record only names its grants. Ceilings are looked up, so one write changes them for all.

mod handoff;
mod roster;

pub(super) use roster::check_bounds;
use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

pub(super) use handoff::Passing;
pub(super) use roster::Roster;
use serde::{Deserialize, Serialize};
use space_core::{
    CheckpointId, Document, Error, ErrorKind, GrantId, Name, Permissions, Result, SandboxId, lock,
    random,
};
use space_net::{Outcome, Rights};

use super::{
    Caller, Engine,
    catalog::{Pin, missing},
    cell::{Cell, Live},
    manifest::Manifest,
    record::{Mention, Record},
};
use crate::{
    Grant,
    api::requests::{Nothing, OnAgent, OnGrant, SetAgent},
    stored,
};

pub(super) const AGENT: &str = "agent";
pub(super) const REVOKED: &str = "revoked-grant";

#[derive(Serialize, Deserialize)]
struct Stored {
    ceiling: Arc<Permissions>,
}

#[derive(Serialize, Deserialize)]
struct Revocation {
    /// Who made it, in the words of the audit log.
    by: String,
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

impl Engine {
    pub(super) fn absorb_agent(&self, document: &Document) -> Result<()> {
        let (namespace, agent) = stored::names(document)?;
        let key = (namespace.clone(), agent.to_string());
        let action = match stored::content(document)? {
            Some(Stored { ceiling }) => {
                lock(&self.roster).agents.insert(key, (document.generation, ceiling));
                format!("set the ceiling of {agent}")
            }
            None => {
                lock(&self.roster).agents.remove(&key);
                format!("remove the agent {agent}")
            }
        };
        self.reconsider(&action, "by the operator", |of, it| {
            *of == namespace && it.agent == agent.as_str()
        });
        Ok(())
    }

    pub(super) fn absorb_revocation(&self, document: &Document) -> Result<()> {
        let id: GrantId = document.id.parse()?;
        let read = stored::content::<Revocation>(document);
        let by = read.iter().flatten().next().map_or("by someone", |it| &it.by);
        let is_news = lock(&self.roster).revoked.insert(id);
        if is_news {
            for cell in self.reconsider(&format!("revoke {id}"), by, |_, it| it.id == id) {
                self.end_hold(&cell, &mut cell.live(), "revoked");
            }
        }
        read.map(drop)
    }

    /// Applies a change of the roster to the sandboxes here that it bears on, and gives those.
    fn reconsider(
        &self,
        action: &str,
        by: &str,
        is_meant: impl Fn(&Name, &Grant) -> bool,
    ) -> Vec<Arc<Cell>> {
        let mut cells = self.cells();
        cells.retain(|it| {
            it.live().record.grants.iter().any(|grant| is_meant(&it.namespace, grant))
        });
        for cell in &cells {
            self.enforce(cell, &cell.live());
            // A log that cannot be written must not keep a door open.
            let _ = cell.gate.log(action.into(), Outcome::Allowed, by);
        }
        cells
    }

    /// Tells a sandbox's gate what it may do. Holding `live` keeps an older word from coming later.
    pub(super) fn enforce(&self, cell: &Cell, live: &Live) {
        let Record { rights, grants, .. } = &live.record;
        let mut rights = lock(&self.roster).apply(&cell.namespace, rights, grants);
        if live.moved {
            rights.bind("what is left to a copy on a node that has lost it", Arc::default());
        }
        cell.gate.set_rights(&rights);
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
        let is_held = self.may_see(manifest.checkpoint.sandbox).await?;
        if is_held { Ok((pin, manifest)) } else { Err(missing(id)) }
    }

    /// As [`holds`](Self::holds), of a sandbox that may be on another node.
    pub(super) async fn may_see(&self, sandbox: SandboxId) -> Result<bool> {
        if self.agent.is_none() {
            return Ok(true);
        }
        match self.find_record(&sandbox.to_string().parse()?).await {
            Err(it) if matches!(it.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                Ok(false)
            }
            found => found.map(|_| true),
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
        let key = (self.namespace.clone(), agent.to_string());
        let generation = lock(&self.roster).agents.get(&key).map_or(1, |(last, _)| last + 1);
        let body = stored::encode(&Stored { ceiling: ceiling.into() })?;
        self.store(Document::new(AGENT, format!("{}/{agent}", self.namespace), generation, body))
            .await
    }

    /// Its keys and grants are revoked, so that a later agent of the same name gets nothing from them.
    pub(crate) async fn remove_agent(self, OnAgent { agent }: OnAgent) -> Result<()> {
        let _turn = self.turn_to_make(stored::digest(&AGENT)?).await;
        let key = (self.namespace.clone(), agent.to_string());
        lock(&self.roster).ceiling(&self.namespace, agent.as_str())?;
        self.discard_keys(|it| it.key.agent.as_deref() == Some(agent.as_str())).await?;
        let records = self.records(Mention::Agent(agent.as_str())).await?;
        let grants = records.iter().flat_map(|record| &record.grants);
        for grant in Vec::from_iter(grants.filter(|it| it.agent == agent.as_str())) {
            self.withdraw(grant.id).await?;
        }
        let generation = lock(&self.roster).agents.get(&key).map_or(0, |(last, _)| *last);
        self.store(Document::new(AGENT, format!("{}/{agent}", self.namespace), generation, ""))
            .await
    }

    pub(crate) async fn revoke_grant(self, OnGrant { grant: id }: OnGrant) -> Result<()> {
        let is_above = |agent: &Name, record: &Record| {
            let mut since = record.grants.iter().skip_while(|it| it.agent != agent.as_str());
            since.any(|grant| grant.id == id)
        };
        let holders = self.records(Mention::Grant(id)).await?;
        if !holders.iter().any(|record| self.agent.iter().all(|agent| is_above(agent, record))) {
            let message = format!("no sandbox has a grant {id} that can be revoked {}", self.by());
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        self.withdraw(id).await
    }

    /// It takes effect before it is stored, and even if it cannot be.
    async fn withdraw(&self, id: GrantId) -> Result<()> {
        let revocation = Revocation { by: self.by() };
        let document = Document::new(REVOKED, id, 1, stored::encode(&revocation)?);
        self.absorb(&document)?;
        match self.store(document).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            written => written,
        }
    }
}
