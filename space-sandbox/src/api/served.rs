//! An embedded runtime, as a server needs it.

use std::{
    fs::File,
    io,
    net::IpAddr,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::prelude::*;
use futures::FutureExt;
use serde_json::Value;
use space_core::{
    Error, ErrorKind, KeyId, Name, Progress, Result, Role, SandboxId, Size, Transport,
};

use super::{Notice, Route, Scope, relay, requests::OnSandbox};
use crate::{
    BuildTemplate, Events, Pending, Runtime, SandboxInfo, State,
    engine::{Caller, SOCKET},
};

type Relay<T> = Box<dyn FnOnce(T) -> Pending<()> + Send>;

/// Some sandboxes of one namespace that are in one state.
#[derive(Debug)]
pub struct Census {
    /// That namespace.
    pub namespace: String,
    /// That state.
    pub state: State,
    /// How many they are.
    pub count: u64,
    /// Their processors.
    pub cpus: u64,
    /// Their memory.
    pub memory: Size,
}

impl Census {
    pub(crate) fn of(namespace: &Name, SandboxInfo { state, resources, .. }: &SandboxInfo) -> Self {
        let (cpus, memory) = (resources.cpus().into(), resources.memory());
        Self { namespace: namespace.to_string(), state: *state, count: 1, cpus, memory }
    }
}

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
        role: Option<&str>,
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
        caller.role = role.map(str::parse).transpose()?.into_iter().fold(caller.role, Role::min);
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
        let trusted =
            Runtime::embedded(Caller { role: Role::Admin, has_own_files: true, ..self.0.clone() });
        Ok(trusted.templates().build(name).image(source))
    }

    /// Counts the sandboxes that the client may know of. An admin knows of those of all namespaces.
    pub async fn census(&self) -> Result<Vec<Census>> {
        self.0.census().await
    }

    /// Takes in the keys that other control planes have made or revoked.
    pub async fn refresh(&self) -> Result<()> {
        #[cfg(feature = "cluster")]
        self.0.control().iter().try_for_each(|(_, control)| control.check_isolation())?;
        if self.is_node() { Ok(()) } else { self.0.refresh().await }
    }

    /// Has a control plane refuse its clients while a node's emulation has nobody's consent.
    pub fn need_hardware(&self) {
        #[cfg(feature = "cluster")]
        if let Some((_, control)) = self.0.control() {
            control.needs_hardware.store(true, std::sync::atomic::Ordering::Relaxed);
        }
    }

    /// The isolation of the VMs that this process runs. A control plane runs none.
    pub fn own_isolation(&self) -> Option<crate::IsolationLevel> {
        #[cfg(feature = "cluster")]
        if self.0.control().is_some() {
            return None;
        }
        Some(self.0.isolation.info().level)
    }

    /// Whether it is a cluster's node, whose only clients are control planes.
    pub fn is_node(&self) -> bool {
        cfg_select! {
            feature = "cluster" => self.0.node().is_some(),
            _ => false,
        }
    }

    /// For a node, the certificate that control planes know it by at `address`, and its key, in PEM.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub fn certify(&self, address: IpAddr) -> Result<Option<[String; 2]>> {
        cfg_select! {
            feature = "cluster" => self.0.node().map(|(fleet, _)| fleet.certify(address)).transpose(),
            _ => Ok(None),
        }
    }

    /// Has a node tell its cluster where it listens.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub fn advertise(&self, url: &str) {
        #[cfg(feature = "cluster")]
        if let Some((_, node)) = self.0.node() {
            *space_core::lock(&node.url) = Some(url.into());
        }
    }

    /// Fails once the runtime has begun to close, and while a node has no lease.
    pub fn check_ready(&self) -> Result<()> {
        #[cfg(feature = "cluster")]
        if let Some((fleet, node)) = self.0.node() {
            let unknown =
                || Error::new(ErrorKind::Unavailable, "the cluster does not know of this node yet");
            node.is_listed().then_some(()).ok_or_else(unknown).and(fleet.permit())?;
        }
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
    pub async fn open_session(&self) -> Result<(String, Pending<()>)> {
        self.0.check_open()?;
        let session = self.0.open_session(self.0.session).await?;
        Ok((session.to_string(), Box::pin(self.0.engine.clone().end_session(session))))
    }

    /// What happens in the namespace from now on.
    pub async fn events(&self) -> Result<Events> {
        Events::of(&self.0).await
    }

    /// Wakes a sandbox. Gives the id of its VM, and what relays a client's calls to that.
    pub async fn channel<T: Transport + 'static>(
        &self,
        sandbox: &str,
    ) -> Result<(String, Relay<T>)> {
        self.require(Role::Agent)?;
        #[cfg(feature = "cluster")]
        if self.0.control().is_some() {
            let (vm, node, lost) = self.0.dial(&sandbox.parse()?).await?;
            let splice = |client| relay::splice(client, node, lost).map(Ok).boxed();
            return Ok((vm, Box::new(splice)));
        }
        let (instance, guest, awake) =
            self.0.running(OnSandbox { sandbox: sandbox.parse()? }).await?;
        let ended = instance.ended.clone();
        Ok((awake.vm, Box::new(|client| relay::serve(client, guest, ended).boxed())))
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
