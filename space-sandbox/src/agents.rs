//! Agents, and how a sandbox passes from one to another.

use std::collections::BTreeMap;

use space_api::{
    Pending, op,
    requests::{self, Nothing, OnAgent, OnGrant, SetAgent},
};
use space_core::{GrantId, Permissions, Result};

use crate::{Grant, Runtime, Sandbox};

/// The agents of a namespace. Each has a ceiling on what it and its sandboxes may do, and
/// [`Runtime::agent`] acts as one.
#[derive(Clone, Debug)]
pub struct Agents(Runtime);

impl Runtime {
    /// The agents of the namespace.
    pub fn agents(&self) -> Agents {
        Agents(self.clone())
    }
}

impl Agents {
    /// Makes an agent, or replaces its ceiling. That applies at once to all that it holds or has
    /// passed on, though a higher one brings back nothing that a hand-off dropped.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// use space_sandbox::{Permissions, Policy};
    ///
    /// runtime.agents().set("coder", Permissions::new().network(Policy::package_managers())).await?;
    /// let sandbox = runtime.agent("coder")?.sandboxes().create("python").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the name or a rule has a mistake, and `PermissionDenied` for a caller who is
    /// an agent.
    pub async fn set(&self, name: &str, ceiling: Permissions) -> Result<()> {
        self.0.call::<op::SetAgent>(SetAgent { agent: name.parse()?, ceiling }).await
    }

    /// Each agent's ceiling, by name. An agent sees its own alone.
    pub async fn list(&self) -> Result<BTreeMap<String, Permissions>> {
        self.0.call::<op::ListAgents>(Nothing {}).await
    }

    /// Removes an agent, with its keys, and [revokes](Self::revoke) its grants. Its sandboxes stay.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.0.call::<op::RemoveAgent>(OnAgent { agent: name.parse()? }).await
    }

    /// Takes every permission, for good, from the sandboxes that have this grant: the one that it was
    /// made for, wherever that has gone since, and its forks. They go on running, and only the operator
    /// can use them.
    ///
    /// An agent can revoke its own grants, and those that came from them.
    pub async fn revoke(&self, grant: GrantId) -> Result<()> {
        self.0.call::<op::RevokeGrant>(OnGrant { grant }).await
    }
}

impl Sandbox {
    /// Passes a durable sandbox to an agent in one step, with its processes and its workspace.
    ///
    /// The agent gets what the sandbox may do now, cut down to its own ceiling. The sender's handles
    /// stop working. Every call and stream that is open ends as if it were dropped, while detached
    /// processes go on. Loans and approvals end, and the guest's connections are judged again.
    ///
    /// Data that is in the sandbox goes with it, whoever was permitted to fetch that.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let grant = sandbox.hand_off("reviewer").note("The tests pass.").await?;
    /// for dropped in &grant.dropped {
    ///     println!("it has lost {dropped}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such agent, and `InvalidInput` if the sandbox is ephemeral. After a
    /// failure the sender still holds it.
    pub fn hand_off(&self, agent: impl Into<String>) -> HandOff {
        let request = requests::HandOff {
            sandbox: self.key(),
            to: agent.into(),
            only: None,
            note: None,
            fork: None,
        };
        HandOff { runtime: self.runtime().clone(), request }
    }

    /// As [`hand_off`](Self::hand_off), but it is a new fork called `name` that passes. This sandbox
    /// stays as it is, and a secret that is revoked here is revoked there too.
    pub fn delegate(&self, agent: impl Into<String>, name: impl Into<String>) -> HandOff {
        let mut delegation = self.hand_off(agent);
        delegation.request.fork = Some(name.into());
        delegation
    }
}

/// The request of [`Sandbox::hand_off`] or [`Sandbox::delegate`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct HandOff {
    runtime: Runtime,
    request: requests::HandOff,
}

impl HandOff {
    /// Passes on no more than this.
    pub fn only(mut self, permissions: Permissions) -> Self {
        self.request.only = Some(permissions);
        self
    }

    /// What the receiver should know, in up to 64 KiB. It is in [`SandboxInfo::grants`](crate::SandboxInfo::grants).
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.request.note = Some(note.into());
        self
    }
}

impl IntoFuture for HandOff {
    type Output = Result<Grant>;
    type IntoFuture = Pending<Grant>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::HandOffSandbox>(self.request).await })
    }
}
