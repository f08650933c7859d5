//! An embedded runtime, as a server needs it.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::prelude::*;
use serde_json::Value;
use space_core::{Error, ErrorKind, KeyId, Progress, Result, Role, SandboxId, Transport};

use super::{Notice, Route, Scope, relay, requests::OnSandbox};
use crate::{
    BuildTemplate, Events, Pending, Runtime, SandboxInfo,
    engine::{Caller, SOCKET},
};

/// An embedded runtime, for one client.
#[derive(Clone, Debug)]
pub struct Served(Caller);

impl Served {
    /// For an admin in the default namespace that has no session.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let remote =
            || Error::new(ErrorKind::Unsupported, "only an embedded runtime can be served");
        let caller = runtime.caller().ok_or_else(remote)?;
        caller.require(Role::Admin).map(|()| Self(Caller::owner(caller.engine)))
    }

    /// For the client that has this API key.
    pub fn with_key(&self, key: &str) -> Result<Self> {
        self.0.with_key(key).map(Self)
    }

    /// For the maker of this token. The server keeps its bearer to where it leads.
    pub fn with_token(&self, token: &str) -> Result<(Self, SandboxId, Scope)> {
        self.0.with_token(token).map(|(caller, sandbox, scope)| (Self(caller), sandbox, scope))
    }

    /// A token that lasts as long as this client's key.
    pub async fn token(&self, sandbox: SandboxId, scope: Scope) -> Result<String> {
        let (caller, sandbox) = (self.0.clone(), sandbox.to_string().parse()?);
        self.0.finish(async move { caller.sign(&sandbox, scope, None).await }).await
    }

    /// For the same client, as these headers ask. They can only narrow what its key may do.
    pub fn on_behalf(
        &self,
        namespace: Option<&str>,
        agent: Option<&str>,
        session: Option<&str>,
    ) -> Result<Self> {
        let invalid = |_| Error::new(ErrorKind::InvalidInput, "that is not the id of a session");
        let mut caller = self.0.clone();
        caller.session = session.map(str::parse).transpose().map_err(invalid)?;
        if let Some(namespace) = namespace.filter(|name| *name != caller.namespace.as_str()) {
            self.require(Role::Admin).map_err(|error| error.during("another namespace"))?;
            caller.namespace = namespace.parse()?;
        }
        if let Some(agent) = agent.filter(|name| self.0.agent.iter().all(|it| it.as_str() != *name))
        {
            self.require(Role::Operator).map_err(|error| error.during("acting as an agent"))?;
            caller.agent = Some(agent.parse()?);
        }
        Ok(Self(caller))
    }

    /// Refuses a client whose role is lower.
    pub fn require(&self, role: Role) -> Result<()> {
        self.0.require(role)
    }

    /// The key that the client has shown, or that made its token.
    pub fn key(&self) -> Option<KeyId> {
        self.0.proof.key.as_ref().map(|issued| issued.key.id)
    }

    /// The namespace that it acts in.
    pub fn namespace(&self) -> &str {
        self.0.namespace.as_str()
    }

    /// Waits until its key or token is revoked or has expired.
    pub async fn lapsed(&self) {
        self.0.proof.lapsed().await;
    }

    /// A handle that can do what this client may. It must not be given another namespace.
    pub fn runtime(&self) -> Runtime {
        Runtime::embedded(self.0.clone())
    }

    /// A build for this client, to which the server may add files of the host that it has made itself.
    pub fn build(&self, name: &str, source: &str) -> Result<BuildTemplate> {
        self.require(Role::Operator).and(self.0.check_source(source))?;
        let trusted = Runtime::embedded(Caller { role: Role::Admin, ..self.0.clone() });
        Ok(trusted.templates().build(name).image(source))
    }

    /// Every sandbox that the client may know of, with its namespace. An admin knows of all.
    pub fn census(&self) -> Vec<(String, SandboxInfo)> {
        self.0.census()
    }

    /// Fails once the runtime has begun to close.
    pub fn check_open(&self) -> Result<()> {
        self.0.check_open()
    }

    /// The runtime's home.
    pub fn home(&self) -> &Path {
        &self.0.home
    }

    /// Tells `listener` of progress and output.
    #[must_use]
    pub fn reporting_to(self, listener: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        let listener = Arc::new(listener);
        let other = listener.clone();
        let progress = Progress::new(move |step| {
            other(Notice::Progress { task: step.task.into(), done: step.done, total: step.total })
        });
        let output =
            Arc::new(move |data: &[u8]| listener(Notice::Output(BASE64_STANDARD.encode(data))));
        Self(Caller { progress, output: Some(output), ..self.0 })
    }

    /// Where clients look for the server of this home.
    pub fn socket(&self) -> PathBuf {
        self.0.home.join(SOCKET)
    }

    /// Performs an operation.
    pub fn perform(self, route: &Route, request: Value) -> Pending<Value> {
        (route.perform)(self.0, request)
    }

    /// The id of a new session, and what ends it. Until that is polled, it lasts.
    pub fn open_session(&self) -> Result<(String, Pending<()>)> {
        self.0.check_open()?;
        let session = self.0.open_session();
        Ok((session.to_string(), Box::pin(self.0.engine.clone().end_session(session))))
    }

    /// What happens in the namespace from now on.
    pub fn events(&self) -> Events {
        Events::of(&self.0)
    }

    /// Wakes a sandbox. Gives the id of its VM, and what relays a client's calls to that.
    pub async fn channel<T: Transport + 'static>(
        &self,
        sandbox: &str,
    ) -> Result<(String, impl FnOnce(T) -> Pending<()> + use<T>)> {
        self.require(Role::Agent)?;
        let (instance, guest, awake) =
            self.0.running(OnSandbox { sandbox: sandbox.parse()? }).await?;
        let ended = instance.ended.clone();
        Ok((awake.vm, |client| Box::pin(relay::serve(client, guest, ended)) as _))
    }

    /// Whether a VM needs the runtime.
    pub fn has_work(&self) -> bool {
        self.0.has_work()
    }

    /// Waits until the runtime has let go of its home.
    pub async fn left(&self) {
        self.0.left.cancelled().await;
    }
}

/// A name for the socket at `path` that fits in an address, however deep that lies. It holds while
/// the file is open.
pub fn socket_address(path: &Path) -> io::Result<(File, PathBuf)> {
    let directory = File::open(path.with_file_name("."))?;
    let address = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd()))
        .join(path.file_name().unwrap_or_default());
    Ok((directory, address))
}
