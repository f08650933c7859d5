//! What a sandbox may reach, the secrets that it may use, and the record of what it did.

use std::{fmt::Display, time::Duration};

use space_api::{
    Pending, op,
    requests::{self, Nothing, OnLoan, OnSecret, SecretValue},
};
use space_core::{
    Answer, Approval, ApprovalId, Policy, Result, Secret, audit::Decision, uninterrupted,
};

use crate::{Runtime, Sandbox};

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
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// use space_sandbox::Policy;
    ///
    /// sandbox.set_policy(Policy::package_managers()).await?;
    /// sandbox.shell("pip install pandas").status().await?;
    /// sandbox.set_policy(Policy::new()).await?; // It reaches nothing again.
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` if a rule has a mistake. A rule that goes beyond the sandbox's permissions is
    /// no error, and allows nothing more.
    pub async fn set_policy(&self, policy: Policy) -> Result<()> {
        self.runtime()
            .call::<op::SetPolicy>(requests::SetPolicy { sandbox: self.key(), policy })
            .await
    }

    /// Its use of the secret that its policy calls `name`.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// use space_sandbox::{Policy, Rule};
    ///
    /// let rule = Rule::host("api.example.test").secret("API_TOKEN");
    /// sandbox.set_policy(Policy::new().allow(rule)).await?;
    /// sandbox.secret("API_TOKEN").set("the real value").await?;
    /// // The variable holds a placeholder, which the gateway replaces on the way to that host.
    /// sandbox.shell(r#"curl -H "Authorization: Bearer $API_TOKEN" https://api.example.test"#).status().await?;
    /// # Ok(()) }
    /// ```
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
        self.bind(value.into(), false).await
    }

    /// As [`set`](Self::set), and keeps the value in the home, so that it outlasts a restart of the runtime.
    ///
    /// It is encrypted with the home's `move.key`, so whoever can read the whole home can read it.
    pub async fn store(&self, value: impl Into<Secret>) -> Result<()> {
        self.bind(value.into(), true).await
    }

    async fn bind(&self, value: Secret, store: bool) -> Result<()> {
        let OnSecret { sandbox, secret } = self.request()?;
        let request = requests::BindSecret { sandbox, secret, value: SecretValue(value), store };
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
        let sandbox = self.sandbox.clone();
        let request = self.request()?;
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
        let Some(request) = self.request.take() else { return };
        if !self
            .runtime
            .as_embedded()
            .is_some_and(|it| it.service.end_loan_now(&it.caller, &request))
        {
            let runtime = self.runtime.clone();
            self.tokio.spawn(async move { runtime.call::<op::EndLoan>(request).await });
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

    /// Answers one of them.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// use space_sandbox::Answer;
    ///
    /// for approval in runtime.approvals().list().await? {
    ///     runtime.approvals().answer(approval.id, Answer::Deny).await?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if it waits no longer.
    pub async fn answer(&self, approval: ApprovalId, answer: Answer) -> Result<()> {
        self.0.call::<op::AnswerApproval>(requests::AnswerApproval { approval, answer }).await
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
