//! The handle to a runtime, which is in this process or in another.

use std::sync::Arc;

#[cfg(feature = "client")]
use space_api::http::Client;
use space_api::{
    Caller, Operation, OutputListener, Pending, Principal, Service,
    guest::{Connections, Guest},
    op,
    replies::{About, Awake},
    requests::{self, Nothing, OnSandbox, image_file},
};
use space_core::{
    Error, ErrorKind, IsolationInfo, Name, Result, Role, StorageInfo, Transport, uninterrupted,
};

use crate::{Events, Quota};

/// The buffer between a handle and a control plane that is in the same process.
const RELAY_BUFFER: usize = 256 << 10;

/// A home directory, and the sandboxes that run from it.
///
/// One runtime at a time can have a home open, and any number can be [connected](Self::connect) to
/// that one. If its last handle goes or its process is killed, that is as good as
/// [`detach`](Self::detach).
#[derive(Clone, Debug)]
pub struct Runtime {
    link: Link,
    about: Arc<About>,
    principal: Principal,
}

#[derive(Clone)]
enum Link {
    Embedded(Embedded),
    #[cfg(feature = "client")]
    Remote(Arc<Client>),
}

/// Every handle has a link, and the parts of an engine would print megabytes.
impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Embedded(_) => f.write_str("Embedded"),
            #[cfg(feature = "client")]
            Self::Remote(_) => f.write_str("Remote"),
        }
    }
}

/// A runtime in this process, and who calls it.
#[derive(Clone, Debug)]
pub(crate) struct Embedded {
    pub(crate) service: Arc<dyn Service>,
    pub(crate) caller: Caller,
    /// The settings of its gateway. A control plane has none.
    #[cfg(feature = "engine")]
    pub(crate) network: Option<Arc<space_engine::network::NetworkConfig>>,
}

impl Runtime {
    #[cfg(feature = "client")]
    pub(crate) fn remote(client: Arc<Client>, about: About) -> Self {
        let principal =
            Principal { namespace: about.namespace.clone(), agent: about.agent.clone() };
        Self { link: Link::Remote(client), about: about.into(), principal }
    }

    pub(crate) fn embedded(embedded: Embedded) -> Self {
        Self {
            about: embedded.service.about(&embedded.caller).into(),
            principal: embedded.caller.principal(),
            link: Link::Embedded(embedded),
        }
    }

    /// The same runtime, for another tenant, who sees only their own templates, sandboxes, checkpoints
    /// and events. A namespace exists once it is used, and the first is `default`.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// let tenant = runtime.namespace("acme")?;
    /// let sandbox = tenant.sandboxes().create("python:3.12-slim").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` if that is no valid name, and `PermissionDenied` for a handle that acts as an
    /// agent.
    pub fn namespace(&self, name: &str) -> Result<Self> {
        self.acting_for(Principal { namespace: name.parse()?, agent: None })
    }

    /// The same runtime, for one of the namespace's [`agents`](Self::agents).
    ///
    /// The agent holds the sandboxes that it creates, and sees no others. It cannot do the operator's
    /// work: to set agents, quotas, templates, pools or workspaces, to grant a secret, to answer an
    /// approval, to reach the host's files, or to act as anyone else.
    pub fn agent(&self, name: &str) -> Result<Self> {
        self.acting_for(Principal { agent: Some(name.parse()?), ..self.principal.clone() })
    }

    fn acting_for(&self, principal: Principal) -> Result<Self> {
        match &self.principal.agent {
            Some(_) if principal == self.principal => Ok(self.clone()),
            Some(agent) => Err(Error::new(
                ErrorKind::PermissionDenied,
                format!("{agent} cannot act as anyone else"),
            )),
            None => Ok(Self { principal, ..self.clone() }),
        }
    }

    /// The most that the namespace may have.
    pub async fn quota(&self) -> Result<Quota> {
        self.call::<op::GetQuota>(Nothing {}).await
    }

    /// Stores the most that the namespace may have. What it has already stays.
    pub async fn set_quota(&self, quota: Quota) -> Result<()> {
        self.call::<op::SetQuota>(quota).await
    }

    /// What happens in the namespace from now on.
    ///
    /// ```no_run
    /// # async fn example(runtime: space_sandbox::Runtime) -> space_sandbox::Result<()> {
    /// use futures::StreamExt;
    ///
    /// let mut events = runtime.events().await?;
    /// while let Some(event) = events.next().await {
    ///     println!("{:?}", event?.kind);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn events(&self) -> Result<Events> {
        match &self.link {
            Link::Embedded(it) => it.service.clone().events(&self.caller(it)).await,
            #[cfg(feature = "client")]
            Link::Remote(client) => client.events(&self.principal).await,
        }
    }

    /// The agent that this handle acts as, by its key or by [`agent`](Self::agent).
    pub fn agent_name(&self) -> Option<&str> {
        self.principal.agent.as_ref().map(Name::as_str)
    }

    /// The backend in use, and how strongly it isolates.
    pub fn isolation(&self) -> &IsolationInfo {
        &self.about.isolation
    }

    /// The storage in use.
    pub fn storage(&self) -> &StorageInfo {
        &self.about.storage
    }

    /// Removes the ephemeral sandboxes, suspends the durable ones, and lets go of the home. No process
    /// is left, and calls fail afterwards.
    ///
    /// A connected runtime removes only its own ephemeral sandboxes, and leaves the rest alone.
    pub async fn close(self) -> Result<()> {
        self.leave(false).await
    }

    /// As [`close`](Self::close), but leaves the durable sandboxes running for the next runtime.
    pub async fn detach(self) -> Result<()> {
        self.leave(true).await
    }

    /// Closes the runtime that has the home, even from a connected one.
    pub fn shutdown(self) -> Shutdown {
        Shutdown { runtime: self, request: requests::Shutdown { detach: false } }
    }

    async fn leave(self, detach: bool) -> Result<()> {
        match &self.link {
            Link::Embedded(_) => self.call::<op::Shutdown>(requests::Shutdown { detach }).await,
            #[cfg(feature = "client")]
            Link::Remote(client) => client.close().await,
        }
    }

    fn caller(&self, embedded: &Embedded) -> Caller {
        let Principal { namespace, agent } = self.principal.clone();
        Caller { namespace, agent, ..embedded.caller.clone() }
    }

    /// The runtime itself, unless that is in another process.
    pub(crate) fn as_embedded(&self) -> Option<Embedded> {
        match &self.link {
            Link::Embedded(it) => Some(Embedded { caller: self.caller(it), ..it.clone() }),
            #[cfg(feature = "client")]
            Link::Remote(_) => None,
        }
    }

    /// Makes the path in an image source absolute, if the runtime is in another process.
    pub(crate) fn locate(&self, source: String) -> String {
        let is_remote = !matches!(self.link, Link::Embedded(_));
        let file = image_file(&source).filter(|(_, path)| is_remote && !path.is_empty());
        match file.zip(std::env::current_dir().ok()) {
            Some(((kind, path), here)) => format!("{kind}:{}", here.join(path).display()),
            None => source,
        }
    }

    pub(crate) async fn call<O: Operation>(&self, request: O::Request) -> Result<O::Reply> {
        self.call_with::<O>(request, None).await
    }

    pub(crate) async fn call_with<O: Operation>(
        &self,
        request: O::Request,
        output: Option<OutputListener>,
    ) -> Result<O::Reply> {
        match &self.link {
            Link::Embedded(it) => {
                space_api::perform::<O>(
                    it.service.clone(),
                    Caller { output, ..self.caller(it) },
                    request,
                )
                .await
            }
            #[cfg(feature = "client")]
            Link::Remote(client) => {
                let client = client.clone();
                let principal = self.principal.clone();
                let call =
                    async move { client.perform::<O>(Some(&principal), request, output).await };
                match O::ROUTE.completion {
                    space_api::Completion::Abort => call.await,
                    _ => uninterrupted(call).await,
                }
            }
        }
    }

    /// Wakes a sandbox, and connects to its VM.
    pub(crate) async fn guest(
        &self,
        sandbox: &Name,
        connections: &Arc<Connections>,
    ) -> Result<Guest> {
        match &self.link {
            Link::Embedded(it) => {
                let caller = self.caller(it);
                caller.require(Role::Agent)?;
                if let Some(guest) = it.service.local_guest(&caller, sandbox).await? {
                    return Ok(guest);
                }
                let dial = async {
                    let (vm, relay) = it.service.open_channel(&caller, sandbox).await?;
                    let (near, far) = tokio::io::duplex(RELAY_BUFFER);
                    tokio::spawn(relay(Box::new(far)));
                    Ok((vm, near))
                };
                self.relayed_guest(sandbox, connections, dial).await
            }
            #[cfg(feature = "client")]
            Link::Remote(client) => {
                self.relayed_guest(
                    sandbox,
                    connections,
                    client.http.upgrade(&self.principal, sandbox),
                )
                .await
            }
        }
    }

    /// `dial` is used unless the handle has a connection to the sandbox's current VM.
    async fn relayed_guest<T: Transport + 'static>(
        &self,
        sandbox: &Name,
        connections: &Arc<Connections>,
        dial: impl Future<Output = Result<(String, T)>>,
    ) -> Result<Guest> {
        let Awake { vm, settings } =
            self.call::<op::WakeSandbox>(OnSandbox { sandbox: sandbox.clone() }).await?;
        let channel = connections.channel(&vm, dial).await?;
        Ok(Guest { channel, settings, sandbox: None, connections: Some(connections.clone()) })
    }
}

/// The request of [`Runtime::shutdown`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Shutdown {
    runtime: Runtime,
    request: requests::Shutdown,
}

impl Shutdown {
    /// Leaves the durable sandboxes running for the next runtime.
    pub fn detach(mut self) -> Self {
        self.request.detach = true;
        self
    }
}

impl IntoFuture for Shutdown {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { self.runtime.call::<op::Shutdown>(self.request).await })
    }
}
