//! Who may do what: agents and their ceilings, API keys, and quotas.
//!
//! A sandbox's record only names its grants. Ceilings are looked up, so one write changes them for all.

mod agents;
mod directory;
mod keys;
mod quotas;
mod roster;

use std::sync::{Arc, Mutex, OnceLock, Weak};

pub(crate) use agents::Agents;
pub use directory::{RecordIndex, SandboxDirectory};
pub use keys::Keys;
pub use quotas::{Quotas, check_limit};
pub(crate) use roster::check_bounds;
use serde::{Deserialize, Serialize};
use space_api::{
    Caller,
    types::{Grant, GrantFields, SandboxInfoFields, State},
};
use space_core::{
    Document, Error, ErrorKind, GrantId, Name, Permissions, Result, SandboxId, lock, now, random,
};
use space_net::Rights;

use self::roster::Roster;
use crate::{
    documents::{Documents, Subscriber},
    record::Record,
    stored,
};

const AGENT: &str = "agent";
const REVOKED: &str = "revoked-grant";
const MAX_GRANTS: usize = 1024;

#[derive(Serialize, Deserialize)]
struct StoredAgent {
    ceiling: Arc<Permissions>,
}

#[derive(Serialize, Deserialize)]
struct Revocation {
    /// Who made it, in the words of the audit log.
    by: String,
}

/// Told when an agent changes or a grant is revoked, to update the affected sandboxes.
pub(crate) trait RosterListener: Send + Sync {
    /// An agent has another ceiling, or was removed. `action` says which, for the audit log.
    fn agent_changed(&self, namespace: &Name, agent: &str, action: &str);

    fn grant_revoked(&self, grant: GrantId, by: &str);
}

/// To whom a sandbox passes, and on what terms.
pub(crate) struct Handover {
    pub(crate) to: Name,
    pub(crate) only: Option<Permissions>,
    pub(crate) note: Option<String>,
}

/// Holds the agents and the revoked grants, and authorizes callers against them.
#[derive(Debug, Default)]
pub struct Access {
    /// A leaf lock: its guard stays in this module, and no other lock is taken while it is held.
    roster: Mutex<Roster>,
    /// Held while an agent is set or removed, and while a key is made for one.
    changing_agents: tokio::sync::Mutex<()>,
    listener: OnceLock<Weak<dyn RosterListener>>,
}

/// The grant by which `agent` comes to hold a sandbox now.
pub(crate) fn new_grant(agent: &str, sandbox: SandboxId) -> Grant {
    let grant = GrantFields {
        id: GrantId::from_bytes(random()),
        agent: agent.into(),
        sandbox,
        from: None,
        forked_from: None,
        time: now(),
        note: None,
        dropped: Vec::new(),
        revoked: false,
    };
    grant.build()
}

/// Names a caller for the audit log.
pub(crate) fn by(caller: &Caller) -> String {
    format!("by {}", caller.agent.as_ref().map_or("the operator", Name::as_str))
}

impl Subscriber for Access {
    fn apply(&self, document: &Document) -> Result<()> {
        if document.kind == AGENT {
            self.apply_agent(document)
        } else {
            self.apply_revocation(document)
        }
    }
}

impl Access {
    /// Follows the agents and revocations in `documents`.
    pub fn new(documents: &Documents) -> Arc<Self> {
        let access = Arc::new(Self::default());
        documents.subscribe(AGENT, &access);
        documents.subscribe(REVOKED, &access);
        access
    }

    pub(crate) fn set_listener(&self, listener: Weak<dyn RosterListener>) {
        self.listener.get_or_init(|| listener);
    }

    fn listener(&self) -> Option<Arc<dyn RosterListener>> {
        self.listener.get()?.upgrade()
    }

    fn apply_agent(&self, document: &Document) -> Result<()> {
        let (namespace, agent) = stored::names(document)?;
        let key = (namespace.clone(), agent.to_string());
        let action = match stored::content(document)? {
            Some(StoredAgent { ceiling }) => {
                lock(&self.roster).agents.insert(key, (document.generation, ceiling));
                format!("set the ceiling of {agent}")
            }
            None => {
                lock(&self.roster).agents.remove(&key);
                format!("remove the agent {agent}")
            }
        };
        if let Some(listener) = self.listener() {
            listener.agent_changed(&namespace, agent.as_str(), &action);
        }
        Ok(())
    }

    /// A revocation counts even if its body cannot be read.
    fn apply_revocation(&self, document: &Document) -> Result<()> {
        let id: GrantId = document.id.parse()?;
        let read = stored::content::<Revocation>(document);
        let by = read.iter().flatten().next().map_or("by someone", |it| &it.by);
        let is_new = lock(&self.roster).revoked.insert(id);
        if let Some(listener) = self.listener().filter(|_| is_new) {
            listener.grant_revoked(id, by);
        }
        read.map(drop)
    }

    pub(crate) fn ceiling(&self, namespace: &Name, agent: &str) -> Result<Arc<Permissions>> {
        lock(&self.roster).ceiling(namespace, agent)
    }

    /// The ceiling of the agent that calls. The operator has none.
    pub(crate) fn ceiling_of(&self, caller: &Caller) -> Result<Option<Arc<Permissions>>> {
        let ceiling = |agent: &Name| self.ceiling(&caller.namespace, agent.as_str());
        caller.agent.as_ref().map(ceiling).transpose()
    }

    /// The calling agent's ceiling as `Rights`, for checks that involve no sandbox.
    pub(crate) fn rights_of(&self, caller: &Caller) -> Result<Option<Rights>> {
        Ok(caller.agent.as_ref().zip(self.ceiling_of(caller)?).map(|(agent, ceiling)| {
            let mut rights = Rights::default();
            rights.bind(roster::ceiling_of(agent.as_str()), ceiling);
            rights
        }))
    }

    /// What a sandbox may do now, within the ceilings of the agents that it has passed through.
    pub(crate) fn effective_rights(&self, record: &Record) -> Rights {
        lock(&self.roster).apply(&record.namespace, &record.rights, &record.grants)
    }

    /// Refuses an agent that does not hold the sandbox.
    pub fn check_holder(&self, caller: &Caller, record: &Record) -> Result<()> {
        let Some(agent) = caller.agent.as_ref().map(Name::as_str) else { return Ok(()) };
        let name = record.display_name();
        let message = match record.holder() {
            Some(holder) if holder == agent => {
                let revoked = record.grants.iter().find(|it| lock(&self.roster).is_revoked(it));
                let Some(Grant { id, .. }) = revoked else {
                    return self.ceiling_of(caller).map(drop);
                };
                format!("{agent} held {name} through {id}, which was revoked")
            }
            Some(holder) => format!("{name} is held by {holder}, and not by {agent}"),
            None => format!("{name} has not been handed to {agent}"),
        };
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }

    /// Changes a record so that the receiver holds the sandbox.
    pub(crate) fn hand_over(
        &self,
        record: &mut Record,
        handover: &Handover,
        forked_from: Option<SandboxId>,
    ) -> Result<()> {
        if record.grants.len() >= MAX_GRANTS {
            let message = format!("a sandbox changes hands at most {MAX_GRANTS} times");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let receiver = handover.to.as_str();
        let (rights, dropped) = {
            let roster = lock(&self.roster);
            let held = roster.apply(&record.namespace, &record.rights, &record.grants);
            let workspace = record.checkout.as_ref().map(|checkout| &checkout.workspace);
            roster.pass(&record.namespace, held, workspace, receiver, handover.only.as_ref())?
        };
        let mut grant = new_grant(receiver, record.id);
        grant.from = record.holder().map(String::from);
        grant.forked_from = forked_from;
        grant.note.clone_from(&handover.note);
        grant.dropped = dropped;
        if let Some(last) = record.grants.last_mut() {
            last.note = None;
            last.dropped.clear();
        }
        record.grants.push(grant);
        record.rights = rights;
        Ok(())
    }

    /// Describes a sandbox by its record, on a host that gives durable sandboxes this timeline.
    pub fn describe(&self, record: &Record, state: State) -> SandboxInfoFields {
        let mut info = record.describe(state);
        let roster = lock(&self.roster);
        info.grants.iter_mut().for_each(|grant| grant.revoked = roster.is_revoked(grant));
        info
    }
}
