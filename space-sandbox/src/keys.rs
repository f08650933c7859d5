//! API keys and port tokens, which let others in through a server.

use std::time::Duration;

use space_api::{
    Pending, op,
    requests::{self, Nothing, OnKey},
};
use space_core::{KeyId, Result, Role};

use crate::{Key, NewKey, Runtime, Sandbox};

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
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// use space_sandbox::Role;
    ///
    /// let key = runtime.keys().create(Role::Agent).agent("coder").label("CI").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `PermissionDenied` for a role that the caller does not manage, and `QuotaExceeded` past the
    /// limit.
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
