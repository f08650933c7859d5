use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Result, SandboxId};

/// Where secrets come from. The gateway asks when a request needs one, and never before.
#[async_trait]
pub trait Credentials: fmt::Debug + Send + Sync {
    /// The present value, or `None` if it has no such secret for that sandbox.
    ///
    /// An error goes to the audit log, so it must not hold the value. The guest learns only that
    /// there was one. Calls may overlap, and their futures may be dropped.
    async fn fetch(&self, request: &SecretRequest) -> Result<Option<Secret>>;
}

/// Which secret is needed, and by whom.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SecretRequest {
    /// The name that the policy has for it.
    pub name: String,
    /// The namespace of the sandbox.
    pub namespace: String,
    /// The sandbox.
    pub sandbox: SandboxId,
    /// The host that it is about to be sent to.
    pub host: String,
    /// The agent that holds the sandbox, if one does. Only a hand-off changes this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// The sandbox's labels. Whoever holds the sandbox can set them, so they prove nothing about an
    /// agent that is not trusted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl SecretRequest {
    /// A request with these parts, for a sandbox with no agent and no labels.
    pub fn new(
        name: impl Into<String>,
        namespace: impl Into<String>,
        sandbox: SandboxId,
        host: impl Into<String>,
    ) -> Self {
        Self {
            name: name.into(),
            namespace: namespace.into(),
            sandbox,
            host: host.into(),
            agent: None,
            labels: BTreeMap::new(),
        }
    }
}

/// The value of a credential. `Debug` hides it, and it is wiped when its last clone goes.
#[derive(Clone)]
pub struct Secret {
    value: Arc<Zeroizing<Vec<u8>>>,
    lifetime: Duration,
}

impl Secret {
    /// A value that is fetched again for each request.
    pub fn new(value: impl Into<Vec<u8>>) -> Self {
        Self { value: Arc::new(Zeroizing::new(value.into())), lifetime: Duration::ZERO }
    }

    /// Lets the gateway keep it this long, unless it is revoked or a server answers 401.
    #[must_use]
    pub fn valid_for(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    /// How long the gateway may keep it.
    pub fn lifetime(&self) -> Duration {
        self.lifetime
    }

    /// The value itself.
    pub fn expose(&self) -> &[u8] {
        &self.value
    }

    /// What a guest has in place of the secret `name`. It is the same on every host.
    pub fn placeholder(name: &str) -> String {
        format!("space-secret-{name}-placeholder")
    }

    /// Whether a secret can be called `name`: 1 to 128 letters, digits and `_`, and no digit first.
    pub fn is_name(name: &str) -> bool {
        (1..=128).contains(&name.len())
            && !name.starts_with(|c: char| c.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    }
}

impl From<String> for Secret {
    fn from(value: String) -> Self {
        Self::new(value)
    }
}

impl From<&str> for Secret {
    fn from(value: &str) -> Self {
        Self::new(value)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
