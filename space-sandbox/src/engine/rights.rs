//! Changes to what a sandbox is permitted. They do not wait for its turn, which may be long.

use std::sync::Arc;

use space_core::{Error, ErrorKind, Name, Policy, Result, SandboxId, Secret, lock};
use space_net::{Decision, Gate, Grant, Rights, Subject};

use super::{
    Caller, Engine,
    approvals::Desk,
    cell::Cell,
    record::{Mention, Record},
    workspaces::checkout::Checkout,
};
use crate::api::requests::{
    Access, Audit, Bind, GrantSecret, OnLoan, OnSandbox, OnSecret, SetPolicy,
};

/// How many secrets a sandbox may have values, grants or loans of, each.
const MAX_SECRETS: usize = 1024;
const AUDIT_ENTRIES: usize = 1000;

/// What a new VM's gate is given.
#[derive(Clone, Debug, Default)]
pub(crate) struct Endowment {
    pub(crate) rights: Rights,
    pub(super) grants: Vec<crate::Grant>,
    pub(super) checkout: Option<Checkout>,
    pub(super) values: Vec<(String, Secret)>,
}

impl Endowment {
    pub(super) fn of(cell: &Cell) -> Self {
        let Record { rights, grants, checkout, .. } = cell.record();
        Self { rights, grants, checkout, values: cell.gate.bound() }
    }

    /// Gives a gate the values of the secrets that it has not lost.
    pub(super) fn give(&self, gate: &Gate) -> Result<()> {
        let grants = gate.rights().grants;
        let mut kept =
            self.values.iter().filter(|(name, _)| grants.get(name) != Some(&Grant::Revoked));
        kept.try_for_each(|(name, value)| gate.bind(name, value.clone()))
    }

    pub(crate) fn with(mut self, access: &Access) -> Self {
        access.policy.iter().for_each(|policy| self.rights.set_policy(policy.clone()));
        for (name, value) in &access.secrets {
            make_own(&mut self.rights, name);
            self.values.push((name.clone(), value.0.clone()));
        }
        self
    }
}

/// A new value also lifts a revocation.
fn make_own(rights: &mut Rights, name: &str) {
    rights.own.insert(name.into());
    rights.grants.retain(|other, grant| other != name || *grant != Grant::Revoked);
}

fn check_count(count: usize) -> Result<()> {
    let message = format!("a sandbox has values, grants or loans of at most {MAX_SECRETS} secrets");
    if count > MAX_SECRETS { Err(Error::new(ErrorKind::InvalidInput, message)) } else { Ok(()) }
}

pub(crate) fn template_log(name: &Name) -> String {
    format!("template.{name}")
}

impl Engine {
    pub(crate) fn gate(
        self: &Arc<Self>,
        subject: Subject,
        endowment: &Endowment,
    ) -> Result<Arc<Gate>> {
        let gate = Gate::new(self.gateway.clone(), subject, Arc::new(Desk(Arc::downgrade(self))));
        gate.set_rights(&endowment.rights);
        endowment.give(&gate).map(|()| gate)
    }

    pub(super) fn gate_of(self: &Arc<Self>, record: &Record) -> Result<Arc<Gate>> {
        let subject = Subject {
            namespace: record.namespace.clone(),
            sandbox: record.id,
            log: record.id.to_string(),
        };
        let rights = lock(&self.roster).apply(&record.namespace, &record.rights, &record.grants);
        self.gate(subject, &Endowment { rights, ..Endowment::default() })
    }

    /// Reports a mistake in a request, or in the operator's file that it will be judged under.
    pub(crate) async fn check_access(&self, access: &Access) -> Result<()> {
        check_count(access.secrets.len())?;
        access.secrets.iter().try_for_each(|(name, value)| Gate::check(name, &value.0))?;
        match &access.policy {
            Some(policy) => {
                policy.check().map_err(|error| error.during("the policy")).and(self.reload().await)
            }
            None => Ok(()),
        }
    }

    /// Takes from a new fork what its original lost while that fork was starting, unseen.
    pub(super) async fn catch_up(
        &self,
        fork: SandboxId,
        then: &Endowment,
        now: Endowment,
    ) -> Result<()> {
        let Some(cell) = self.cell(fork).filter(|_| then.rights != now.rights) else {
            return Ok(());
        };
        let revoked = now.rights.grants.iter().filter(|(_, grant)| **grant == Grant::Revoked);
        revoked.for_each(|(name, _)| cell.gate.revoke(name));
        let catch_up = |record: &mut Record| {
            // What it has lost by being delegated stays lost, approvals included.
            let (own, rights) =
                (std::mem::replace(&mut record.rights, now.rights), &mut record.rights);
            own.bounds.into_iter().for_each(|it| rights.bind(it.name, it.permissions));
            rights.grants.extend(own.grants.into_iter().filter(|(_, it)| *it == Grant::Revoked));
            rights.set_policy(Policy::clone(&rights.policy));
        };
        self.commit(&cell, catch_up, |_| ()).await
    }

    pub(super) fn end_loans(&self, session: u64) {
        for cell in self.cells() {
            let ended: Vec<_> =
                cell.live().loans.extract_if(.., |(holder, _)| *holder == session).collect();
            ended.into_iter().for_each(|(_, loan)| cell.gate.end_loan(loan));
        }
    }
}

impl Caller {
    pub(crate) async fn policy(self, request: OnSandbox) -> Result<Policy> {
        Ok(Policy::clone(&self.find(&request.sandbox)?.live().record.rights.policy))
    }

    pub(crate) async fn set_policy(self, request: SetPolicy) -> Result<()> {
        let cell = self.find(&request.sandbox)?;
        request.policy.check().map_err(|error| error.during("the policy"))?;
        // A mistake in the operator's file must not keep anyone from closing a door.
        let _ = self.reload().await;
        self.commit(&cell, |record| record.rights.set_policy(request.policy), |_| ()).await
    }

    pub(crate) async fn bind(self, Bind { sandbox, secret, value }: Bind) -> Result<()> {
        let cell = self.find(&sandbox)?;
        check_count(cell.gate.bound().len() + 1)?;
        Gate::check(&secret.0, &value.0)?;
        let bind = |_: &mut _| cell.gate.bind(&secret.0, value.0);
        self.commit(&cell, |record| make_own(&mut record.rights, &secret.0), bind).await??;
        // A cluster stores the value too, so that it moves with the sandbox.
        if self.is_in_cluster() { self.commit(&cell, |_| (), |_| ()).await } else { Ok(()) }
    }

    pub(crate) async fn grant(
        self,
        GrantSecret { sandbox, secret, span }: GrantSecret,
    ) -> Result<()> {
        let cell = self.find(&sandbox)?;
        check_count(cell.live().record.rights.grants.len() + 1)?;
        let grant = span.and_then(crate::limits::from_now).map_or(Grant::Granted, Grant::Until);
        self.commit(&cell, |record| _ = record.rights.grants.insert(secret.0, grant), |_| ()).await
    }

    /// It takes effect before it is stored, and even if it cannot be.
    pub(crate) async fn revoke(self, OnSecret { sandbox, secret }: OnSecret) -> Result<()> {
        let cell = self.find(&sandbox)?;
        // However many there are, one that the sandbox could send can always be revoked.
        let Record { rights, .. } = cell.record();
        if !rights.grants.contains_key(&secret.0)
            && rights.policy.secrets().all(|it| it != secret.0)
        {
            check_count(rights.grants.len() + 1)?;
        }
        let revoke = async |cell: Arc<Cell>| {
            let revoke = |record: &mut Record| {
                record.rights.grants.insert(secret.0.clone(), Grant::Revoked);
                cell.live().record.rights = record.rights.clone();
                cell.gate.revoke(&secret.0);
            };
            self.engine.commit(&cell, revoke, |_| ()).await
        };
        let (original, revoked) = (Mention::Delegated(cell.id), revoke(cell).await);
        let is_delegated = |it: &Arc<Cell>| it.live().record.mentions().any(|it| it == original);
        let forks: Vec<_> = self.cells().into_iter().filter(is_delegated).map(revoke).collect();
        // One that is being removed needs none.
        let forks = futures::future::join_all(forks).await.into_iter().filter_map(Result::err);
        revoked.and({ forks }.find(|it| it.kind() != ErrorKind::Interrupted).map_or(Ok(()), Err))
    }

    pub(crate) async fn lend(self, request: OnSecret) -> Result<String> {
        let (cell, registry) = (self.find(&request.sandbox)?, lock(&self.registry));
        let session = self.session.filter(|session| registry.sessions.contains(session));
        let session = session.ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "a loan needs a session that is open")
        })?;
        let loans = &mut cell.live().loans;
        check_count(loans.len() + 1)?;
        let loan = cell.gate.lend(&request.secret.0);
        loans.push((session, loan));
        Ok(loan.to_string())
    }

    pub(crate) fn end_loan(&self, request: &OnLoan) {
        if let Some((cell, loan)) = self.look_up(&request.sandbox).zip(request.loan.parse().ok()) {
            cell.gate.end_loan(loan);
            cell.live().loans.retain(|(_, other)| *other != loan);
        }
    }

    pub(crate) async fn take_back(self, request: OnLoan) -> Result<()> {
        self.end_loan(&request);
        Ok(())
    }

    async fn read_audit(&self, log: &str, last: usize) -> Result<Option<Vec<Decision>>> {
        #[cfg(feature = "cluster")]
        if let Some(fleet) = &self.fleet {
            return fleet.audit(&self.namespace, log, last).await;
        }
        self.gateway.audit(&self.namespace, log, last).await
    }

    pub(crate) async fn audit(self, Audit { subject, last }: Audit) -> Result<Vec<Decision>> {
        let known = match self.find_record(&subject).await {
            Err(error) if error.kind() == ErrorKind::NotFound && self.agent.is_none() => None,
            record => Some(record?.id),
        };
        let id = known.or(subject.as_str().parse::<SandboxId>().ok());
        let log = id.map_or_else(|| template_log(&subject), |id| id.to_string());
        let entries = self.read_audit(&log, last.unwrap_or(AUDIT_ENTRIES)).await?;
        let is_known = known.is_some() || self.has_template(&subject);
        entries.or(is_known.then(Vec::new)).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("there is no sandbox, template or audit log {subject}"),
            )
            .with_remedy("name a sandbox that was removed by its id")
        })
    }
}
