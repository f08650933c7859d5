//! What sandboxes may reach: the operator's settings, each sandbox's gate, and its secrets.

mod approvals;
mod audit;
mod config;
mod permissions;

use std::sync::Arc;

pub use audit::AuditLog;
pub(crate) use audit::{LocalAudit, template_log};
pub use config::{NetworkConfig, check_config_file};
pub(crate) use permissions::check_secret_count;
use space_api::requests::NetworkAccess;
use space_core::{Approver, Result, Secret};
use space_net::{Gate, Grant, Rights, Subject};

use self::approvals::ApprovalRouter;
use crate::{
    access::Access,
    masks::MaskRegistry,
    questions::Questions,
    record::{Checkout, Record},
    sandboxes::{SandboxEntry, Sandboxes},
    tasks::Tasks,
};

/// What a new sandbox or a build is permitted.
#[derive(Clone, Debug, Default)]
pub(crate) struct InitialRights {
    pub(crate) rights: Rights,
    pub(crate) grants: Vec<space_api::types::Grant>,
    pub(crate) checkout: Option<Checkout>,
    pub(crate) detached_checkout: Option<space_core::Name>,
    /// The values of its own secrets.
    pub(crate) secrets: Vec<(String, Secret)>,
}

impl InitialRights {
    /// What a fork of this sandbox would get now.
    pub(crate) fn of(entry: &SandboxEntry) -> Self {
        let Record { rights, grants, checkout, detached_checkout, .. } = entry.record();
        let checkout = checkout.map(|it| Checkout { owns_workspace: false, ..it });
        Self { rights, grants, checkout, detached_checkout, secrets: entry.gate.bound() }
    }

    /// These, with the policy and the secrets of a request.
    pub(crate) fn with(mut self, access: &NetworkAccess) -> Self {
        access.policy.iter().for_each(|policy| self.rights.set_policy(policy.clone()));
        for (name, value) in &access.secrets {
            permissions::mark_own(&mut self.rights, name);
            self.secrets.push((name.clone(), value.0.clone()));
        }
        self
    }

    /// Gives a gate the values of the secrets that are not revoked there.
    pub(crate) fn bind_secrets(&self, gate: &Gate) -> Result<()> {
        let grants = gate.rights().grants;
        let mut kept =
            self.secrets.iter().filter(|(name, _)| grants.get(name) != Some(&Grant::Revoked));
        kept.try_for_each(|(name, value)| gate.bind(name, value.clone()))
    }
}

/// Makes gates, and changes what they permit.
#[derive(Debug)]
pub(crate) struct Gates {
    pub(crate) config: Arc<NetworkConfig>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) access: Arc<Access>,
    pub(crate) masks: Arc<MaskRegistry>,
    pub(crate) questions: Arc<Questions>,
    pub(crate) tasks: Arc<Tasks>,
    /// The approver that the embedding program has configured, if any.
    pub(crate) approver: Option<Arc<dyn Approver>>,
}

impl Gates {
    /// A gate for a VM that is no sandbox's.
    pub(crate) fn create(
        self: &Arc<Self>,
        subject: Subject,
        initial: &InitialRights,
    ) -> Result<Arc<Gate>> {
        let approver = Arc::new(ApprovalRouter(Arc::downgrade(self)));
        let masks = self.masks.of_namespace(&subject.namespace);
        let gate = Gate::new(self.config.gateway.clone(), subject, approver);
        gate.set_namespace_masks(masks);
        gate.set_rights(&initial.rights);
        initial.bind_secrets(&gate).map(|()| gate)
    }

    /// The entry of a sandbox, with a new gate unless its VM has one already.
    pub(crate) fn new_entry(
        self: &Arc<Self>,
        record: Record,
        gate: Option<Arc<Gate>>,
    ) -> Result<Arc<SandboxEntry>> {
        let create = || {
            let log = record.id.to_string();
            let subject = Subject { namespace: record.namespace.clone(), sandbox: record.id, log };
            let rights = self.access.effective_rights(&record);
            self.create(subject, &InitialRights { rights, ..InitialRights::default() })
        };
        let gate = gate.map_or_else(create, Ok)?;
        gate.set_masks(self.masks.of_lineage(record.lineage()));
        gate.set_holder(record.holder(), &record.options.labels);
        Ok(Arc::new(SandboxEntry::new(record, gate)))
    }

    /// Validates a request's secrets and policy and, if it has a policy, the operator's `config.toml`.
    pub(crate) async fn check(&self, access: &NetworkAccess) -> Result<()> {
        check_secret_count(access.secrets.len())?;
        access.secrets.iter().try_for_each(|(name, value)| Gate::check(name, &value.0))?;
        let Some(policy) = &access.policy else { return Ok(()) };
        policy.check().map_err(|error| error.during("the policy"))?;
        self.config.reload().await
    }
}
