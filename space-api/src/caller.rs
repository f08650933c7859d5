//! Who performs an operation.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use space_core::{Digest, Error, ErrorKind, KeyId, Name, Progress, Result, Role, now};
use tokio_util::sync::CancellationToken;

use crate::requests::image_file;

/// Gets what the steps of a build print.
pub type OutputListener = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// Whom a handle acts for.
#[derive(Clone, Debug, PartialEq)]
pub struct Principal {
    /// The tenant.
    pub namespace: Name,
    /// `None` is the tenant's operator.
    pub agent: Option<Name>,
}

/// The identity behind one operation, and where that reports to.
#[derive(Clone)]
pub struct Caller {
    /// The tenant.
    pub namespace: Name,
    /// `None` is the tenant's operator.
    pub agent: Option<Name>,
    /// The role of its key. Whoever has the home or its socket is an admin. See [`role`](Self::role).
    pub key_role: Role,
    /// The key or token that it has shown.
    pub proof: Proof,
    /// The session whose handles keep ephemeral sandboxes alive. A plain HTTP client has none.
    pub session: Option<u64>,
    /// Gets the progress of downloads, imports and builds.
    pub progress: Progress,
    /// Gets what the steps of a build print.
    pub output: Option<OutputListener>,
    /// Whether the files that its build reads are ones that this process has made.
    pub has_own_files: bool,
}

impl Caller {
    /// An admin in the default namespace, with no session.
    pub fn admin() -> Self {
        Self {
            namespace: Name::default(),
            agent: None,
            key_role: Role::Admin,
            proof: Proof::default(),
            session: None,
            progress: Progress::default(),
            output: None,
            has_own_files: false,
        }
    }

    /// Its namespace and its agent.
    pub fn principal(&self) -> Principal {
        Principal { namespace: self.namespace.clone(), agent: self.agent.clone() }
    }

    /// What it may do. Whoever acts as an agent has no higher role than an agent's.
    pub fn role(&self) -> Role {
        if self.agent.is_some() { self.key_role.min(Role::Agent) } else { self.key_role }
    }

    /// Refuses a caller whose role is lower than `least`.
    pub fn require(&self, least: Role) -> Result<()> {
        if self.role() >= least {
            return Ok(());
        }
        let needed = match least {
            Role::Admin => "an admin",
            Role::Operator => "the operator",
            _ => "an agent or the operator",
        };
        let actual = match &self.agent {
            Some(agent) => format!("the agent {agent}"),
            None => format!("a key with the role {}", self.key_role),
        };
        let message = format!("that is for {needed}, and this is {actual}");
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }

    /// Checks the role for a source: an image needs an operator, and a file of the host an admin.
    pub fn check_source(&self, source: &str) -> Result<()> {
        let least = match image_file(source) {
            _ if source.parse::<Name>().is_ok() && source != "scratch" => Role::Agent,
            None => Role::Operator,
            Some(_) => Role::Admin,
        };
        self.require(least).map_err(|it| it.with_remedy("start from a template or a checkpoint"))
    }

    /// Whether it may know what goes on in `namespace`. An admin may in every one.
    pub fn oversees(&self, namespace: &str) -> bool {
        self.role() == Role::Admin || namespace == self.namespace.as_str()
    }

    /// Whether a new sandbox is durable: as `asked`, or else if it is named or there is no session.
    pub fn makes_durable(&self, is_named: bool, asked: Option<bool>) -> bool {
        asked.unwrap_or(is_named || self.session.is_none())
    }
}

impl fmt::Debug for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut caller = f.debug_struct("Caller");
        caller.field("namespace", &self.namespace).field("agent", &self.agent);
        caller.field("role", &self.role()).finish_non_exhaustive()
    }
}

/// What a client has authenticated with, and how long that holds.
#[derive(Clone, Debug, Default)]
pub struct Proof {
    /// The API key that it has shown, or that made its token.
    pub key: Option<KeyProof>,
    /// When that key or token expires.
    pub expires: Option<SystemTime>,
}

/// An API key that worked when it was shown.
#[derive(Clone, Debug)]
pub struct KeyProof {
    /// Its id.
    pub id: KeyId,
    /// The hash of its secret.
    pub hash: Digest,
    /// Cancelled when it is revoked.
    pub revoked: CancellationToken,
}

impl Proof {
    /// Waits until it is revoked or has expired.
    pub async fn lapsed(&self) {
        let revoked = self.key.as_ref().map(|key| key.revoked.clone()).unwrap_or_default();
        let left = |time: SystemTime| time.duration_since(now()).unwrap_or_default();
        let left = self.expires.map_or(Duration::MAX, left);
        let _ = tokio::time::timeout(left, revoked.cancelled()).await;
    }
}

/// What in a sandbox a token gives access to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// One port.
    Port(u16),
    /// Every port.
    Ports,
    /// Its commands and files too.
    Guest,
}
