//! API keys and port tokens, which let others in through a server.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use space_core::{KeyId, Result, Role, schema::Time};

use crate::{
    Pending, Runtime, Sandbox,
    api::{
        op,
        requests::{self, Nothing, OnKey},
    },
};

/// What is known of an API key. Of the key itself, only a hash is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Key {
    /// What it is revoked by.
    pub id: KeyId,
    /// The tenant that it acts for. An admin's key can name another.
    pub namespace: String,
    /// What it may do.
    pub role: Role,
    /// The agent that it acts as, whose ceiling it has.
    pub agent: Option<String>,
    /// What it is for, in words.
    pub label: Option<String>,
    /// When it was made.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Time")]
    pub created: SystemTime,
    /// When it stops working.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<Time>")]
    pub expires: Option<SystemTime>,
}

/// A key that has just been made. This is the only time that its secret is told.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct NewKey {
    /// What is known of it.
    pub key: Key,
    /// What a client sends. It has the form that the E2B SDKs expect. `Debug` hides it.
    pub secret: String,
}

impl fmt::Debug for NewKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewKey").field("key", &self.key).finish_non_exhaustive()
    }
}

/// The API keys of a namespace. An operator manages those of agents and viewers, and an admin all.
#[derive(Clone, Debug)]
pub struct Keys(Runtime);

impl Runtime {
    /// The API keys of the namespace.
    pub fn keys(&self) -> Keys {
        Keys(self.clone())
    }
}

impl Keys {
    /// Makes one of up to 4096 keys. It expires no later than the key that makes it.
    pub fn create(&self, role: Role) -> CreateKey {
        let request = requests::CreateKey { role, agent: None, label: None, lifetime: None };
        CreateKey { runtime: self.0.clone(), request }
    }

    /// Those that work, the oldest first.
    pub async fn list(&self) -> Result<Vec<Key>> {
        self.0.call::<op::ListKeys>(Nothing {}).await
    }

    /// Refuses a key from now on, with the tokens that it made, and ends the streams that they have open.
    pub async fn revoke(&self, key: KeyId) -> Result<()> {
        self.0.call::<op::RevokeKey>(OnKey { key }).await
    }
}

/// The request of [`Keys::create`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct CreateKey {
    runtime: Runtime,
    request: requests::CreateKey,
}

impl CreateKey {
    /// The [agent](crate::Agents) that a key of [`Role::Agent`] acts as. The key goes with the agent.
    pub fn agent(mut self, name: impl Into<String>) -> Self {
        self.request.agent = Some(name.into());
        self
    }

    /// Any text of up to 1024 bytes, to know it by.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.request.label = Some(label.into());
        self
    }

    /// How long it works. By default, until it is revoked.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.request.lifetime = Some(lifetime);
        self
    }
}

impl IntoFuture for CreateKey {
    type Output = Result<NewKey>;
    type IntoFuture = Pending<NewKey>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::CreateKey>(self.request).await })
    }
}

impl Sandbox {
    /// A token with which a server lets HTTP and WebSockets through to this port, and to nothing else.
    ///
    /// It works for `lifetime`, and only while whoever asks for it could reach the port themselves.
    pub async fn port_token(&self, port: u16, lifetime: Duration) -> Result<String> {
        let request = requests::CreateToken { sandbox: self.key(), port, lifetime };
        self.runtime().call::<op::CreateToken>(request).await
    }
}
