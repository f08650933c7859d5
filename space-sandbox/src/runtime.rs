use std::{path::PathBuf, sync::Arc};

use space_core::{Error, ErrorKind, IsolationInfo, Name, Result, StorageInfo, uninterrupted};
use space_guest::channel::Channel;

#[cfg(feature = "client")]
use crate::api::client::Client;
use crate::{
    Checkpoints, Events, Pending, Pools, Quota, RuntimeBuilder, Sandbox, SandboxInfo, Sandboxes,
    Templates,
    api::{
        Listener, Operation, op,
        requests::{About, Leave, Nothing, OnSandbox},
    },
    engine::Caller,
    settings::Settings,
};

#[cfg(feature = "client")]
pub(crate) type Lines = crate::api::client::Lines;
#[cfg(not(feature = "client"))]
pub(crate) type Lines = std::marker::PhantomData<()>;

/// A home directory, and the sandboxes that run from it.
///
/// One runtime at a time can have a home open, and any number can be [connected](Self::connect) to
/// that one. If its last handle goes or its process is killed, that is as good as
/// [`detach`](Self::detach).
#[derive(Clone, Debug)]
pub struct Runtime {
    link: Link,
    about: Arc<About>,
    party: Party,
}

/// Whom a handle acts for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Party {
    pub(crate) namespace: Name,
    /// `None` is the operator.
    pub(crate) agent: Option<Name>,
}

#[derive(Clone, Debug)]
enum Link {
    Embedded(Caller),
    #[cfg(feature = "client")]
    Remote(Arc<Client>),
}

impl Runtime {
    /// Opens `home` with the default settings.
    pub async fn open(home: impl Into<PathBuf>) -> Result<Self> {
        Self::builder().home(home).open().await
    }

    /// Settings for a runtime, and the calls that prepare a host for one.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    #[cfg(feature = "client")]
    pub(crate) fn remote(client: Arc<Client>, about: About) -> Self {
        let party = Party { namespace: about.namespace.clone(), agent: about.agent.clone() };
        Self { link: Link::Remote(client), about: about.into(), party }
    }

    pub(crate) fn embedded(caller: Caller) -> Self {
        let party = Party { namespace: caller.namespace.clone(), agent: caller.agent.clone() };
        Self { about: caller.description().into(), link: Link::Embedded(caller), party }
    }

    /// The same runtime, for another tenant, who sees only their own templates, sandboxes, checkpoints
    /// and events. A namespace exists once it is used, and the first is `default`.
    pub fn namespace(&self, name: &str) -> Result<Self> {
        self.acting_for(Party { namespace: name.parse()?, agent: None })
    }

    /// The same runtime, for one of the namespace's [`agents`](Self::agents).
    ///
    /// The agent holds the sandboxes that it creates, and sees no others. It cannot do the operator's
    /// work: to set agents, quotas, templates, pools or workspaces, to grant a secret, to answer an
    /// approval, to reach the host's files, or to act as anyone else.
    pub fn agent(&self, name: &str) -> Result<Self> {
        self.acting_for(Party { agent: Some(name.parse()?), ..self.party.clone() })
    }

    fn acting_for(&self, party: Party) -> Result<Self> {
        match &self.party.agent {
            Some(_) if party == self.party => Ok(self.clone()),
            Some(agent) => Err(Error::new(
                ErrorKind::PermissionDenied,
                format!("{agent} cannot act as anyone else"),
            )),
            None => Ok(Self { party, ..self.clone() }),
        }
    }

    /// The templates of the namespace.
    pub fn templates(&self) -> Templates {
        Templates(self.clone())
    }

    /// The sandboxes of the namespace.
    pub fn sandboxes(&self) -> Sandboxes {
        Sandboxes(self.clone())
    }

    /// The warm pools of the namespace.
    pub fn pools(&self) -> Pools {
        Pools(self.clone())
    }

    /// The checkpoints of the namespace.
    pub fn checkpoints(&self) -> Checkpoints {
        Checkpoints(self.clone())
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
    pub async fn events(&self) -> Result<Events> {
        match &self.link {
            Link::Embedded(caller) => Events::of(&self.in_namespace(caller)).await,
            #[cfg(feature = "client")]
            Link::Remote(client) => client.events(&self.party).await,
        }
    }

    /// The agent that this handle acts as, by its key or by [`agent`](Self::agent).
    pub fn agent_name(&self) -> Option<&str> {
        self.party.agent.as_ref().map(Name::as_str)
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
        Shutdown { runtime: self, request: Leave { detach: false } }
    }

    async fn leave(self, detach: bool) -> Result<()> {
        match &self.link {
            Link::Embedded(_) => self.call::<op::Shutdown>(Leave { detach }).await,
            #[cfg(feature = "client")]
            Link::Remote(client) => client.close().await,
        }
    }

    fn in_namespace(&self, caller: &Caller) -> Caller {
        let Party { namespace, agent } = self.party.clone();
        Caller { namespace, agent, ..caller.clone() }
    }

    /// The engine, unless that is in another process.
    pub(crate) fn caller(&self) -> Option<Caller> {
        match &self.link {
            Link::Embedded(caller) => Some(self.in_namespace(caller)),
            #[cfg(feature = "client")]
            Link::Remote(_) => None,
        }
    }

    /// A source's text, such that any path in it means the same to the engine.
    pub(crate) fn locate(&self, source: String) -> String {
        let in_file = source.split_once(':').filter(|_| space_store::Images::is_in_file(&source));
        match in_file
            .filter(|(_, path)| self.caller().is_none() && !path.is_empty())
            .zip(std::env::current_dir().ok())
        {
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
        output: Option<Listener>,
    ) -> Result<O::Reply> {
        match &self.link {
            Link::Embedded(caller) => {
                O::perform(Caller { output, ..self.in_namespace(caller) }, request).await
            }
            #[cfg(feature = "client")]
            Link::Remote(client) => {
                let (client, party) = (client.clone(), self.party.clone());
                let call = async move { client.perform::<O>(Some(&party), request, output).await };
                if O::IS_ABORTABLE { call.await } else { uninterrupted(call).await }
            }
        }
    }

    /// Makes a call that counts a handle. The handle is made, and dropped, even if the caller has gone.
    pub(crate) async fn hand_out<O: Operation<Reply = SandboxInfo>>(
        &self,
        request: O::Request,
    ) -> Result<Sandbox> {
        let runtime = self.clone();
        uninterrupted(async move { Sandbox::new(&runtime, runtime.call::<O>(request).await?) })
            .await
    }

    /// Wakes a sandbox, and gives the channel to its VM.
    pub(crate) async fn reach(
        &self,
        sandbox: Name,
        _lines: &Lines,
    ) -> Result<(Channel, Arc<Settings>)> {
        match &self.link {
            #[cfg(feature = "cluster")]
            Link::Embedded(caller) if caller.control().is_some() => {
                let awake =
                    self.call::<op::WakeSandbox>(OnSandbox { sandbox: sandbox.clone() }).await?;
                let dial = async {
                    let (vm, node, lost) = self.in_namespace(caller).dial(&sandbox).await?;
                    let (near, far) = tokio::io::duplex(256 << 10);
                    tokio::spawn(crate::api::relay::splice(far, node, lost));
                    Ok((vm, near))
                };
                Ok((_lines.channel(&awake.vm, dial).await?, awake.settings))
            }
            Link::Embedded(caller) => {
                let (_, guest, awake) =
                    self.in_namespace(caller).running(OnSandbox { sandbox }).await?;
                Ok((guest.channel, awake.settings))
            }
            #[cfg(feature = "client")]
            Link::Remote(client) => {
                let awake =
                    self.call::<op::WakeSandbox>(OnSandbox { sandbox: sandbox.clone() }).await?;
                Ok((
                    _lines.channel(&awake.vm, client.wire.upgrade(&self.party, &sandbox)).await?,
                    awake.settings,
                ))
            }
        }
    }
}

/// The request of [`Runtime::shutdown`]. Await it.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Shutdown {
    runtime: Runtime,
    request: Leave,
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
