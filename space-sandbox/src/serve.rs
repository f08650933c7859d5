//! What a server needs of an embedded runtime. `space-server` is built on this alone.
//!
//! A server wraps the runtime in a [`Served`], and narrows that to each client with
//! [`with_key`](Served::with_key) and [`on_behalf`](Served::on_behalf). The routes, headers and notices
//! that these calls take are those of `space-api`.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::prelude::*;
use serde_json::Value;
use space_api::{
    Caller, Pending,
    http::{Notice, SOCKET},
};
pub use space_api::{Relay, Route, SandboxCount, Scope};
use space_core::{Error, ErrorKind, IsolationLevel, KeyId, Progress, Result, Role, SandboxId};

use crate::{BuildTemplate, Events, Runtime, runtime::Embedded};

/// An embedded runtime, for one client.
#[derive(Clone, Debug)]
pub struct Served(Embedded);

impl Served {
    /// For an admin in the default namespace that has no session.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let remote =
            || Error::new(ErrorKind::Unsupported, "only an embedded runtime can be served");
        let served = Self(runtime.as_embedded().ok_or_else(remote)?);
        served.require(Role::Admin).map(|()| served.with_caller(Caller::admin()))
    }

    fn with_caller(&self, caller: Caller) -> Self {
        Self(Embedded { caller, ..self.0.clone() })
    }

    /// For the client that has this API key.
    pub fn with_key(&self, key: &str) -> Result<Self> {
        Ok(self.with_caller(self.0.service.with_key(&self.0.caller, key)?))
    }

    /// Authenticates a token as its issuer. The server must limit it to the returned sandbox and scope.
    pub fn with_token(&self, token: &str) -> Result<(Self, SandboxId, Scope)> {
        let (caller, sandbox, scope) = self.0.service.with_token(&self.0.caller, token)?;
        Ok((self.with_caller(caller), sandbox, scope))
    }

    /// A token that lasts as long as this client's key.
    pub async fn token(&self, sandbox: SandboxId, scope: Scope) -> Result<String> {
        self.0.service.token(&self.0.caller, sandbox, scope).await
    }

    /// For the same client, as these headers ask. They can only narrow what its key may do.
    pub fn on_behalf(
        &self,
        namespace: Option<&str>,
        agent: Option<&str>,
        session: Option<&str>,
        role: Option<&str>,
    ) -> Result<Self> {
        let invalid = |_| Error::new(ErrorKind::InvalidInput, "that is not the id of a session");
        let mut caller = self.0.caller.clone();
        caller.session = session.map(str::parse).transpose().map_err(invalid)?;
        if let Some(namespace) = namespace.filter(|name| *name != caller.namespace.as_str()) {
            self.require(Role::Admin).map_err(|error| error.during("another namespace"))?;
            caller.namespace = namespace.parse()?;
        }
        if let Some(agent) = agent.filter(|name| caller.agent.iter().all(|it| it.as_str() != *name))
        {
            self.require(Role::Operator).map_err(|error| error.during("acting as an agent"))?;
            caller.agent = Some(agent.parse()?);
        }
        caller.key_role =
            role.map(str::parse).transpose()?.into_iter().fold(caller.key_role, Role::min);
        Ok(self.with_caller(caller))
    }

    /// Refuses a client whose role is lower.
    pub fn require(&self, role: Role) -> Result<()> {
        self.0.caller.require(role)
    }

    /// The key that the client has shown, or that made its token.
    pub fn key(&self) -> Option<KeyId> {
        self.0.caller.proof.key.as_ref().map(|key| key.id)
    }

    /// The namespace that it acts in.
    pub fn namespace(&self) -> &str {
        self.0.caller.namespace.as_str()
    }

    /// Waits until its key or token is revoked or has expired.
    pub async fn lapsed(&self) {
        self.0.caller.proof.lapsed().await;
    }

    /// A handle that can do what this client may. It must not be given another namespace.
    pub fn runtime(&self) -> Runtime {
        Runtime::embedded(self.0.clone())
    }

    /// A build for this client, to which the server may add files of the host that it has made itself.
    pub fn build(&self, name: &str, source: &str) -> Result<BuildTemplate> {
        Ok(self.with_own_files(Some(source))?.runtime().templates().build(name).image(source))
    }

    /// For one build of this client from `image`. The server must see to it that the build reads only
    /// files that the server has made itself.
    pub fn with_own_files(&self, image: Option<&str>) -> Result<Self> {
        self.require(Role::Operator)?;
        image.iter().try_for_each(|image| self.0.caller.check_source(image))?;
        let trusted =
            Caller { key_role: Role::Admin, has_own_files: true, ..self.0.caller.clone() };
        Ok(self.with_caller(trusted))
    }

    /// Counts the sandboxes that the client may know of. An admin knows of those of all namespaces.
    pub async fn count_sandboxes(&self) -> Result<Vec<SandboxCount>> {
        self.0.service.count_sandboxes(&self.0.caller).await
    }

    /// Reads the keys that other control planes have made or revoked.
    pub async fn refresh(&self) -> Result<()> {
        self.0.service.refresh_keys().await
    }

    /// Has a control plane refuse its clients while a node is emulated and has not been allowed to be.
    pub fn refuse_emulation(&self) {
        self.0.service.refuse_emulation();
    }

    /// The isolation of the VMs that this process runs. A control plane runs none.
    pub fn own_isolation(&self) -> Option<IsolationLevel> {
        self.0.service.own_isolation()
    }

    /// Whether it is a cluster's node, whose only clients are control planes.
    pub fn is_node(&self) -> bool {
        self.0.service.is_node()
    }

    /// For a node, the certificate that control planes accept at `address`, and its key, in PEM.
    pub fn certify(&self, address: IpAddr) -> Result<Option<[String; 2]>> {
        self.0.service.certify(address)
    }

    /// Has a node tell its cluster where it listens.
    pub fn advertise(&self, url: &str) {
        self.0.service.advertise(url);
    }

    /// Fails once the runtime has begun to close, and while a node has no lease.
    pub fn check_ready(&self) -> Result<()> {
        self.0.service.check_ready()
    }

    /// The runtime's home.
    pub fn home(&self) -> &Path {
        self.0.service.home()
    }

    /// Where clients look for the server of this home.
    pub fn socket(&self) -> PathBuf {
        self.home().join(SOCKET)
    }

    /// Tells `listener` of progress and output.
    #[must_use]
    pub fn reporting_to(mut self, listener: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        let on_progress = Arc::new(listener);
        let on_output = on_progress.clone();
        self.0.caller.progress = Progress::new(move |step| {
            on_progress(Notice::Progress {
                task: step.task.into(),
                done: step.done,
                total: step.total,
            })
        });
        self.0.caller.output =
            Some(Arc::new(move |data| on_output(Notice::Output(BASE64_STANDARD.encode(data)))));
        self
    }

    /// Performs an operation, with the bodies of its HTTP request and response.
    pub fn perform(self, route: &Route, request: Value) -> Pending<Value> {
        route.perform(self.0.service, self.0.caller, request)
    }

    /// Opens a session. Returns its id, and a future that ends the session when it is awaited.
    pub async fn open_session(&self) -> Result<(String, Pending<()>)> {
        let service = self.0.service.clone();
        service.check_open()?;
        let session = service.open_session(self.0.caller.session).await?;
        Ok((session.to_string(), Box::pin(async move { service.end_session(session).await })))
    }

    /// What happens in the namespace from now on.
    pub async fn events(&self) -> Result<Events> {
        self.0.service.clone().events(&self.0.caller).await
    }

    /// Wakes a sandbox. Gives the id of its VM, and what relays a client's calls to that.
    pub async fn channel(&self, sandbox: &str) -> Result<(String, Relay)> {
        self.require(Role::Agent)?;
        self.0.service.open_channel(&self.0.caller, &sandbox.parse()?).await
    }

    /// Whether a VM or a pool needs the runtime, or a secret would be lost with it.
    pub fn has_work(&self) -> bool {
        self.0.service.has_work()
    }

    /// Waits until the runtime has let go of its home.
    pub async fn closed(&self) {
        self.0.service.closed().cancelled().await;
    }
}
