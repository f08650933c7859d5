//! What a sandbox may reach, the secrets that it may use, and the record of what it did.

use std::{fmt::Display, time::Duration};

use space_core::{
    Answer, Approval, ApprovalId, Error, ErrorKind, Policy, Result, Secret, uninterrupted,
};
use space_net::{Decision, Network};

use crate::{
    Pending, Runtime, Sandbox,
    api::{
        op,
        requests::{self, Nothing, OnLoan, OnSecret, Value},
    },
};

impl Sandbox {
    /// What it may reach.
    pub async fn policy(&self) -> Result<Policy> {
        self.call::<op::GetPolicy>().await
    }

    /// Replaces what it may reach, at once: connections that the new policy does not permit are cut.
    /// If the policy has a mistake, the old one stays. This does not wake it.
    ///
    /// A policy is no part of a checkpoint. A rewind leaves it alone and a fork gets a copy, while a
    /// sandbox that is created or imported has only the one that it is given.
    pub async fn set_policy(&self, policy: Policy) -> Result<()> {
        self.runtime()
            .call::<op::SetPolicy>(requests::SetPolicy { sandbox: self.key(), policy })
            .await
    }

    /// Its use of the secret that its policy calls `name`.
    pub fn secret(&self, name: impl Into<String>) -> SandboxSecret {
        SandboxSecret { sandbox: self.clone(), name: name.into() }
    }

    /// The gateway's decisions on it, which no rewind changes.
    pub fn audit(&self) -> Audit {
        self.runtime().audit(self.id())
    }
}

/// One sandbox's use of one secret. A rewind undoes none of these calls, and each applies at once,
/// to requests that are under way too.
#[derive(Clone, Debug)]
pub struct SandboxSecret {
    sandbox: Sandbox,
    name: String,
}

impl SandboxSecret {
    fn request(&self) -> Result<OnSecret> {
        Ok(OnSecret { sandbox: self.sandbox.key(), secret: self.name.clone().try_into()? })
    }

    /// Gives it a value of its own, in place of the operator's, and lifts a revocation. The value is
    /// only in the runtime's memory, so the next runtime must be given it again.
    pub async fn set(&self, value: impl Into<Secret>) -> Result<()> {
        let OnSecret { sandbox, secret } = self.request()?;
        let request = requests::Bind { sandbox, secret, value: Value(value.into()) };
        self.sandbox.runtime().call::<op::BindSecret>(request).await
    }

    /// Lets it be sent until it is revoked.
    pub async fn grant(&self) -> Result<()> {
        self.grant_for(Duration::MAX).await
    }

    /// Lets it be sent for this long, and no longer.
    pub async fn grant_for(&self, span: Duration) -> Result<()> {
        let OnSecret { sandbox, secret } = self.request()?;
        self.sandbox
            .runtime()
            .call::<op::GrantSecret>(requests::GrantSecret { sandbox, secret, span: Some(span) })
            .await
    }

    /// Lets it be sent while the loan is held, such as round one tool call. That is of use where its
    /// rule [needs a grant](crate::Rule::needs_grant).
    pub async fn lend(&self) -> Result<Loan> {
        let (sandbox, request) = (self.sandbox.clone(), self.request()?);
        uninterrupted(async move {
            let id = sandbox.runtime().call::<op::LendSecret>(request).await?;
            let request = Some(OnLoan { sandbox: sandbox.key(), loan: id });
            Ok(Loan {
                runtime: sandbox.runtime().clone(),
                request,
                tokio: tokio::runtime::Handle::current(),
            })
        })
        .await
    }

    /// Refuses it from now on, ends its loans, and wipes the value that was set or cached. A fork
    /// that exists already has its own grant, unless it was [delegated](Sandbox::delegate).
    pub async fn revoke(&self) -> Result<()> {
        self.sandbox.runtime().call::<op::RevokeSecret>(self.request()?).await
    }
}

/// A grant that ends when this is dropped, or its runtime or connection goes.
#[derive(Debug)]
#[must_use = "the grant ends when this is dropped"]
pub struct Loan {
    runtime: Runtime,
    request: Option<OnLoan>,
    tokio: tokio::runtime::Handle,
}

impl Loan {
    /// Returns once it has ended. On a connected runtime, a drop takes a moment to arrive.
    pub async fn end(mut self) -> Result<()> {
        match self.request.clone() {
            Some(request) => {
                self.runtime.call::<op::EndLoan>(request).await.map(|()| self.request = None)
            }
            None => Ok(()),
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (Some(request), runtime) = (self.request.take(), self.runtime.clone()) else { return };
        match runtime.caller() {
            Some(caller) => caller.end_loan(&request),
            None => {
                drop(self.tokio.spawn(async move { runtime.call::<op::EndLoan>(request).await }))
            }
        }
    }
}

impl Runtime {
    /// The requests of the namespace that `ask` rules hold.
    pub fn approvals(&self) -> Approvals {
        Approvals(self.clone())
    }

    /// The gateway's decisions on a sandbox, by name or id, or on the builds of a template. The log
    /// of a sandbox that has been removed is found by its id.
    pub fn audit(&self, subject: impl Display) -> Audit {
        Audit { runtime: self.clone(), subject: subject.to_string(), last: None }
    }

    /// Replaces the operator's settings at once, and stops following `config.toml`. If they have a
    /// mistake, the old ones stay. Only an embedded runtime can do this.
    pub async fn configure(&self, network: Network) -> Result<()> {
        let remote = || {
            Error::new(ErrorKind::Unsupported, "only an embedded runtime can be configured")
                .with_remedy("edit config.toml in its home")
        };
        let caller = self.caller().ok_or_else(remote)?;
        caller.require(crate::Role::Admin)?;
        caller.configure(network).await
    }
}

/// The requests that `ask` rules hold. Each also comes as an [event](crate::EventKind::Asked), and
/// goes to the runtime's [`Approver`](crate::Approver) if it has one. The first answer counts.
#[derive(Clone, Debug)]
pub struct Approvals(Runtime);

impl Approvals {
    /// Those that wait now, the oldest first.
    pub async fn list(&self) -> Result<Vec<Approval>> {
        self.0.call::<op::ListApprovals>(Nothing {}).await
    }

    /// Answers one. If it waits no longer, this fails with [`ErrorKind::NotFound`].
    pub async fn answer(&self, approval: ApprovalId, answer: Answer) -> Result<()> {
        self.0.call::<op::AnswerApproval>(requests::Reply { approval, answer }).await
    }
}

/// The request of [`Sandbox::audit`]. Await it for the entries, the oldest first.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Audit {
    runtime: Runtime,
    subject: String,
    last: Option<usize>,
}

impl Audit {
    /// How many of the latest entries are wanted. By default 1000.
    pub fn last(self, count: usize) -> Self {
        Self { last: Some(count), ..self }
    }
}

impl IntoFuture for Audit {
    type Output = Result<Vec<Decision>>;
    type IntoFuture = Pending<Vec<Decision>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let request = requests::Audit { subject: self.subject.parse()?, last: self.last };
            self.runtime.call::<op::ReadAudit>(request).await
        })
    }
}

/// Gives a builder with a field `request.access` its setters.
macro_rules! access_setters {
    ($about:literal) => {
        #[doc = $about]
        pub fn policy(mut self, policy: crate::Policy) -> Self {
            self.request.access.policy = Some(policy);
            self
        }

        /// The value of a secret that the policy names. It is kept in the runtime's memory alone.
        pub fn secret(mut self, name: impl Into<String>, value: impl Into<crate::Secret>) -> Self {
            self.request
                .access
                .secrets
                .insert(name.into(), crate::api::requests::Value(value.into()));
            self
        }
    };
}
pub(crate) use access_setters;
