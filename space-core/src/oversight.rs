//! How people and programs outside a sandbox decide on what it tries to do.

use std::{fmt, time::SystemTime};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{ApprovalId, Result, SandboxId, schema::Time};

/// A connection or a request that a sandbox tried to make. The guest chose all of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Attempt {
    /// The name that was asked for, or an address.
    pub host: String,
    /// The port.
    pub port: u16,
    /// Whether it is known to be TLS.
    pub tls: bool,
    /// The method, if it is HTTP that the gateway sees, such as `GET`, `POST as DELETE` where a
    /// header overrides it, or `GET as WEBSOCKET`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// The path, as it was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The query. The audit log leaves it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,
    /// The MCP tools that it calls, if its body was read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<String>,
    /// In words, if it is no traffic but a submission, a use of a note, or a change of hands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(action) = &self.action {
            return f.write_str(action);
        }
        let Self { host, port, .. } = self;
        let Some(method) = &self.method else { return write!(f, "a connection to {host}:{port}") };
        let (scheme, usual) = if self.tls { ("https", 443) } else { ("http", 80) };
        write!(f, "{method} {scheme}://{host}")?;
        (*port != usual).then(|| write!(f, ":{port}")).transpose()?;
        f.write_str(self.path.as_deref().unwrap_or_default())?;
        self.query.iter().try_for_each(|query| write!(f, "?{query}"))?;
        self.tools.iter().try_for_each(|tool| write!(f, ", tool {tool:?}"))
    }
}

/// An attempt that an `ask` rule holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Approval {
    /// What it is answered by.
    pub id: ApprovalId,
    /// The namespace of the sandbox.
    pub namespace: String,
    /// The sandbox, or the VM of a template's build.
    pub sandbox: SandboxId,
    /// What it wants to do.
    pub attempt: Attempt,
    /// Up to 4096 bytes of the request's body, if that has a stated length of up to 4 MiB.
    pub body: Option<String>,
    /// The rule that holds it, in words.
    pub rule: String,
    /// Whether the host's ceiling holds it, so that only an [admin](crate::Role::Admin) can approve.
    pub needs_admin: bool,
    /// When it is refused for want of an answer.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Time")]
    pub expires: SystemTime,
}

impl Approval {
    /// One with a new id, as for a test of an [`Approver`]. Set the other fields as they apply.
    pub fn new(
        namespace: impl Into<String>,
        sandbox: SandboxId,
        attempt: Attempt,
        rule: impl Into<String>,
    ) -> Self {
        let namespace = namespace.into();
        let rule = rule.into();
        let id = ApprovalId::from_bytes(crate::random());
        let expires = SystemTime::now();
        Self { id, namespace, sandbox, attempt, body: None, rule, needs_admin: false, expires }
    }
}

/// The answer to an [`Approval`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Answer {
    /// It goes on.
    Approve,
    /// It goes on. So does all that this rule holds for the same host, port, method and tools, until
    /// the sandbox's policy is set again.
    Always,
    /// It is refused.
    Deny,
}

/// Answers `ask` rules.
#[async_trait]
pub trait Approver: fmt::Debug + Send + Sync {
    /// The future is dropped if time runs out, someone else answers first, or the guest gives up.
    async fn decide(&self, approval: &Approval) -> Answer;
}

/// Reads the bodies of requests, to refuse what rules cannot describe, such as SQL that writes.
#[async_trait]
pub trait Inspector: fmt::Debug + Send + Sync {
    /// The body is whole and decompressed. An error refuses the request too, and goes to the audit log
    /// alone.
    async fn inspect(&self, request: &Inspection<'_>) -> Result<Ruling>;
}

/// What an [`Inspector`] decides.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ruling {
    /// The request goes on.
    Allow,
    /// It is refused, for a reason that the guest is told.
    Refuse(String),
}

/// What an [`Inspector`] is shown.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Inspection<'a> {
    /// The namespace of the sandbox.
    pub namespace: &'a str,
    /// The sandbox.
    pub sandbox: SandboxId,
    /// The request.
    pub attempt: &'a Attempt,
    /// The names and values of its headers, in which placeholders are not yet swapped.
    pub headers: &'a [(&'a str, &'a [u8])],
    /// Its body.
    pub body: &'a [u8],
}

impl<'a> Inspection<'a> {
    /// A request with no headers.
    pub fn new(
        namespace: &'a str,
        sandbox: SandboxId,
        attempt: &'a Attempt,
        body: &'a [u8],
    ) -> Self {
        Self { namespace, sandbox, attempt, headers: &[], body }
    }
}
