//! Computes a sandbox's effective rights from agents' ceilings and revocations, with no I/O.
//!
//! Permission sets are never intersected into one. Each is kept as a bound, and an action needs
//! every bound to allow it. A hand-off only adds bounds, so it cannot widen permissions.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use space_api::types::Grant;
use space_core::{Dropped, Error, ErrorKind, GrantId, Name, Permissions, Result, judge};
use space_net::Rights;

const MAX_BOUNDS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct Roster {
    /// By namespace and name, each with its generation.
    pub(crate) agents: HashMap<(Name, String), (u64, Arc<Permissions>)>,
    pub(crate) revoked: HashSet<GrantId>,
}

pub(crate) fn ceiling_of(agent: &str) -> String {
    format!("the ceiling of {agent}")
}

impl Roster {
    pub(crate) fn ceiling(&self, namespace: &Name, agent: &str) -> Result<Arc<Permissions>> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no agent {agent}"));
        let found = self.agents.get(&(namespace.clone(), agent.into()));
        found.map(|(_, ceiling)| ceiling.clone()).ok_or_else(missing)
    }

    pub(crate) fn is_revoked(&self, grant: &Grant) -> bool {
        self.revoked.contains(&grant.id)
    }

    /// `rights`, within what each agent that the sandbox has passed through may do now.
    pub(crate) fn apply(&self, namespace: &Name, rights: &Rights, grants: &[Grant]) -> Rights {
        let mut rights = rights.clone();
        for grant in grants {
            match self.ceiling(namespace, &grant.agent) {
                Ok(ceiling) if !self.is_revoked(grant) => {
                    rights.bind(ceiling_of(&grant.agent), ceiling)
                }
                _ => rights.bind(format!("the revoked grant of {}", grant.agent), Arc::default()),
            }
        }
        rights
    }

    /// Computes a hand-off: the rights that `receiver` gets out of `held`, and those that are dropped.
    pub(crate) fn pass(
        &self,
        namespace: &Name,
        held: Rights,
        workspace: Option<&Name>,
        receiver: &str,
        only: Option<&Permissions>,
    ) -> Result<(Rights, Vec<Dropped>)> {
        let mut rights = held;
        let ceiling = self.ceiling(namespace, receiver)?;
        let policy = (*rights.policy).clone();
        let every = |is_held: bool| is_held.then_some("*");
        let own = Permissions::new()
            .network(policy.clone())
            .workspaces(workspace.map(Name::as_str))
            .branches(every(workspace.is_some()))
            .paths(every(workspace.is_some()))
            .notebooks(every(!rights.bounds.is_empty()));

        let before = rights.bounds.iter().map(|bound| &*bound.permissions);
        let before: Vec<_> = [&own].into_iter().chain(before).collect();
        let limits: Vec<_> = only.into_iter().chain([&*ceiling]).collect();
        let dropped = judge::dropped(&before, &limits);
        for name in policy.secrets().map(String::from).chain(rights.own.clone()) {
            let mut policies = limits.iter().filter_map(|limit| limit.policy());
            if policies.any(|policy| policy.secrets().all(|other| other != name)) {
                rights.grants.insert(name, space_net::Grant::Revoked);
            }
        }

        // Setting the policy again clears the stored approvals, which were given to the sender only.
        rights.set_policy(policy);
        rights.bind("what the sender held", own.into());
        if let Some(only) = only {
            rights.bind(format!("what was passed to {receiver}"), only.clone().into());
        }
        rights.bind(ceiling_of(receiver), ceiling);
        check_bounds(&rights).map(|()| (rights, dropped))
    }
}

pub(crate) fn check_bounds(rights: &Rights) -> Result<()> {
    if rights.bounds.len() > MAX_BOUNDS {
        let message = format!("a sandbox can be under at most {MAX_BOUNDS} different limits");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
