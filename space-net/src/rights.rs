//! What one sandbox has been permitted. It is stored with the sandbox, and never in a checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use space_core::{Approval, Aspect, Attempt, Permissions, Policy};

const MAX_STANDING: usize = 1024;

/// What one sandbox has been permitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rights {
    /// Its policy.
    pub policy: Arc<Policy>,
    /// Grants by secret name. A secret with no entry is allowed, unless its rule requires a grant.
    pub grants: BTreeMap<String, Grant>,
    /// Names of the sandbox's own secrets. These never fall back to an operator's secret of the same name.
    pub own: BTreeSet<String>,
    /// Those of them whose values a host that is alone stores too.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub stored: BTreeSet<String>,
    /// Limits that no change of its policy lifts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bounds: Vec<Bound>,
    standing: Vec<StandingApproval>,
}

/// A limit on a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    /// Its name in error messages.
    pub name: String,
    /// The most that it lets the sandbox do.
    pub permissions: Arc<Permissions>,
}

impl Bound {
    /// An error message if the bound has expired.
    pub(crate) fn expiry(&self) -> Option<String> {
        let left = self.permissions.time_left();
        left.filter(Duration::is_zero).map(|_| format!("{} has expired", self.name))
    }
}

/// Whether a secret may be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    /// It may.
    Granted,
    /// It may, up to this time.
    Until(#[serde(with = "humantime_serde")] SystemTime),
    /// It may not.
    Revoked,
}

/// A remembered "always" approval.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct StandingApproval {
    rule: String,
    attempt: Attempt,
}

impl StandingApproval {
    fn new(rule: &str, attempt: &Attempt) -> Self {
        let mut attempt = attempt.clone();
        (attempt.path, attempt.query) = (None, None);
        Self { rule: rule.into(), attempt }
    }
}

impl Rights {
    /// Replaces the policy. Approvals go with the old one, and revocations stay.
    pub fn set_policy(&mut self, policy: Policy) {
        (self.policy, self.standing) = (Arc::new(policy), Vec::new());
    }

    /// Adds a limit, unless it has the same already.
    pub fn bind(&mut self, name: impl Into<String>, permissions: Arc<Permissions>) {
        if self.bounds.iter().all(|bound| bound.permissions != permissions) {
            self.bounds.push(Bound { name: name.into(), permissions });
        }
    }

    /// Checks access to a workspace, branch, path or notebook, and returns the reason for a denial. With no
    /// bounds, the sandbox's workspace is allowed and notebooks are denied.
    pub fn check(&self, aspect: Aspect, name: &str) -> Result<(), String> {
        if self.bounds.is_empty() && matches!(aspect, Aspect::ReadNotes | Aspect::WriteNotes) {
            return Err("the sandbox was given no permissions".into());
        }
        match self.bounds.iter().find(|bound| !bound.permissions.permits(aspect, name)) {
            Some(bound) => {
                Err(bound.expiry().unwrap_or(format!("{} does not permit it", bound.name)))
            }
            None => Ok(()),
        }
    }

    /// From now on, approves requests that differ from `approval` only in path and query.
    pub fn always(&mut self, approval: &Approval) {
        if !self.is_standing(&approval.rule, &approval.attempt) {
            self.standing.drain(..self.standing.len().saturating_sub(MAX_STANDING - 1));
            self.standing.push(StandingApproval::new(&approval.rule, &approval.attempt));
        }
    }

    pub(crate) fn is_standing(&self, rule: &str, attempt: &Attempt) -> bool {
        self.standing.contains(&StandingApproval::new(rule, attempt))
    }
}
