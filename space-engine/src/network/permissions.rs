//! Changes to what a sandbox is permitted. They take no operation lock, as an operation may be long.

use std::sync::Arc;

use space_api::{
    Caller,
    requests::{BindSecret, GrantSecret, OnLoan, OnSecret, SetPolicy},
    types::from_now,
};
use space_core::{Error, ErrorKind, Name, Policy, Result, SandboxId};
use space_net::{Gate, Grant, Rights};

use super::Gates;
use crate::{
    record::{Mention, Record},
    sandboxes::{EntryState, Loan, SandboxEntry},
};

/// How many secrets a sandbox may have values, grants or loans of, each.
const MAX_SECRETS: usize = 1024;

/// Notes that a sandbox has its own value of a secret. That also lifts a revocation.
pub(super) fn mark_own(rights: &mut Rights, name: &str) {
    rights.own.insert(name.into());
    rights.stored.remove(name);
    rights.grants.retain(|other, grant| other != name || *grant != Grant::Revoked);
}

pub(crate) fn check_secret_count(count: usize) -> Result<()> {
    let message = format!("a sandbox has values, grants or loans of at most {MAX_SECRETS} secrets");
    if count > MAX_SECRETS { Err(Error::new(ErrorKind::InvalidInput, message)) } else { Ok(()) }
}

impl Gates {
    pub(crate) fn policy(&self, caller: &Caller, sandbox: &Name) -> Result<Policy> {
        Ok(Policy::clone(&self.sandboxes.find(caller, sandbox)?.state().record.rights.policy))
    }

    pub(crate) async fn set_policy(&self, caller: &Caller, request: SetPolicy) -> Result<()> {
        let entry = self.sandboxes.find(caller, &request.sandbox)?;
        request.policy.check().map_err(|error| error.during("the policy"))?;
        // A mistake in the operator's file must not keep anyone from narrowing a policy.
        let _ = self.config.reload().await;
        self.sandboxes.commit_for(caller, &entry, |it| it.rights.set_policy(request.policy)).await
    }

    pub(crate) async fn bind_secret(&self, caller: &Caller, request: BindSecret) -> Result<()> {
        let entry = self.sandboxes.find(caller, &request.sandbox)?;
        let name = request.secret.0;
        let value = request.value.0;
        let others = entry.gate.bound().into_iter().filter(|(other, _)| *other != name).count();
        check_secret_count(others + 1)?;
        Gate::check(&name, &value)?;
        let mark = |record: &mut Record| {
            self.access.check_holder(caller, record).map(|()| mark_own(&mut record.rights, &name))
        };
        let bind = |_: &mut EntryState| entry.gate.bind(&name, value);
        self.sandboxes.try_commit(&entry, mark, bind).await??;
        // The store takes the value from the gate. A shared one always does, so that it moves with the sandbox.
        if request.store || self.sandboxes.store.is_shared() {
            let keep = |it: &mut Record| it.rights.stored.extend(request.store.then_some(name));
            self.sandboxes.commit_for(caller, &entry, keep).await?;
        }
        Ok(())
    }

    pub(crate) async fn grant_secret(&self, caller: &Caller, request: GrantSecret) -> Result<()> {
        let entry = self.sandboxes.find(caller, &request.sandbox)?;
        let is_other = |name: &&String| **name != request.secret.0;
        check_secret_count(entry.state().record.rights.grants.keys().filter(is_other).count() + 1)?;
        let grant = request.span.and_then(from_now).map_or(Grant::Granted, Grant::Until);
        let insert = |record: &mut Record| _ = record.rights.grants.insert(request.secret.0, grant);
        self.sandboxes.commit_for(caller, &entry, insert).await
    }

    /// Revokes a secret of a sandbox, and of the forks that it has delegated.
    pub(crate) async fn revoke_secret(&self, caller: &Caller, request: OnSecret) -> Result<()> {
        let entry = self.sandboxes.find(caller, &request.sandbox)?;
        let name = &request.secret.0;
        // The limit on secrets does not apply to revoking one that the sandbox could send.
        let Record { rights, .. } = entry.record();
        if !rights.grants.contains_key(name) && rights.policy.secrets().all(|it| it != name) {
            check_secret_count(rights.grants.len() + 1)?;
        }
        let original = Mention::Delegated(entry.id);
        let revoked = self.revoke_in(entry, name).await;

        let mut forks = self.sandboxes.all();
        forks.retain(|it| it.state().record.mentions().any(|it| it == original));
        let forks: Vec<_> = forks.into_iter().map(|fork| self.revoke_in(fork, name)).collect();
        let mut errors = futures::future::join_all(forks).await.into_iter().filter_map(Result::err);
        // A fork that is being removed needs no revocation.
        revoked.and(errors.find(|it| it.kind() != ErrorKind::Interrupted).map_or(Ok(()), Err))
    }

    /// Revokes the secret in memory first, so that it is refused even if the write fails.
    async fn revoke_in(&self, entry: Arc<SandboxEntry>, name: &str) -> Result<()> {
        let revoke = |record: &mut Record| {
            record.rights.grants.insert(name.into(), Grant::Revoked);
            entry.state().record.rights = record.rights.clone();
            entry.gate.revoke(name);
        };
        self.sandboxes.commit(&entry, revoke).await
    }

    /// Applies to a new fork the changes of rights that its original had while the fork was starting.
    pub(crate) async fn narrow_fork(
        &self,
        fork: SandboxId,
        then: &Rights,
        now: Rights,
    ) -> Result<()> {
        let Some(entry) = self.sandboxes.get(fork).filter(|_| *then != now) else { return Ok(()) };
        let revoked = now.grants.iter().filter(|(_, grant)| **grant == Grant::Revoked);
        revoked.for_each(|(name, _)| entry.gate.revoke(name));
        let narrow = |record: &mut Record| {
            // Keep the limits and revocations that delegation gave the fork, and clear stored approvals.
            let own = std::mem::replace(&mut record.rights, now);
            let rights = &mut record.rights;
            own.bounds.into_iter().for_each(|it| rights.bind(it.name, it.permissions));
            rights.grants.extend(own.grants.into_iter().filter(|(_, it)| *it == Grant::Revoked));
            rights.set_policy(Policy::clone(&rights.policy));
        };
        self.sandboxes.commit(&entry, narrow).await
    }

    /// Returns the id of the loan.
    pub(crate) fn lend_secret(&self, caller: &Caller, request: &OnSecret) -> Result<String> {
        let entry = self.sandboxes.find(caller, &request.sandbox)?;
        let lend = |session| {
            let loans = &mut entry.state().loans;
            check_secret_count(loans.len() + 1)?;
            let id = entry.gate.lend(&request.secret.0);
            loans.push(Loan { session, id });
            Ok(id.to_string())
        };
        let lent = caller.session.and_then(|it| self.sandboxes.in_session(it, || lend(it)));
        lent.ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "lending a secret requires an open session")
        })?
    }

    pub(crate) fn end_loan(&self, namespace: &Name, request: &OnLoan) {
        let entry = self.sandboxes.look_up(namespace, &request.sandbox);
        if let Some((entry, id)) = entry.zip(request.loan.parse().ok()) {
            entry.gate.end_loan(id);
            entry.state().loans.retain(|loan| loan.id != id);
        }
    }
}
