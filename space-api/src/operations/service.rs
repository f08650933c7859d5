//! What performs operations.

use std::{fmt, net::IpAddr, path::Path, sync::Arc};

use async_trait::async_trait;
use space_core::{Error, ErrorKind, IsolationLevel, Name, Result, SandboxId, Size, Transport};
use tokio_util::sync::CancellationToken;

use crate::{
    Caller, ClusterRequest, HostRequest, MetadataRequest, Pending, Reply, RuntimeRequest, Scope,
    guest::Guest,
    replies::About,
    requests::OnLoan,
    types::{Events, SandboxInfo, State},
};

/// Carries a client's calls to a guest, until the client hangs up.
pub type Relay = Box<dyn FnOnce(Box<dyn Transport>) -> Pending<()> + Send>;

/// A runtime in this process: the engine of one host, a node of a cluster, or a control plane.
///
/// The methods that have a default concern clusters, and the default is right for one host.
#[async_trait]
pub trait Service: fmt::Debug + Send + Sync {
    /// Performs an operation on this process. [`perform`](crate::perform) has checked the role.
    fn perform_runtime(self: Arc<Self>, caller: Caller, request: RuntimeRequest) -> Pending<Reply>;

    /// Performs an operation that needs only stored state.
    fn perform_metadata(
        self: Arc<Self>,
        caller: Caller,
        request: MetadataRequest,
    ) -> Pending<Reply>;

    /// Performs an operation that needs a host with VMs.
    fn perform_host(self: Arc<Self>, caller: Caller, request: HostRequest) -> Pending<Reply>;

    /// Performs an operation on the cluster.
    fn perform_cluster(self: Arc<Self>, _: Caller, _: ClusterRequest) -> Pending<Reply> {
        let message = "this runtime is not one of a cluster";
        Box::pin(async move { Err(Error::new(ErrorKind::Unsupported, message)) })
    }

    /// Describes the runtime, as far as it knows without asking.
    fn about(&self, caller: &Caller) -> About;

    /// Its home directory.
    fn home(&self) -> &Path;

    /// Authenticates an API key, and returns `caller` with that key's identity.
    fn with_key(&self, caller: &Caller, key: &str) -> Result<Caller>;

    /// Verifies a token, and returns its issuer's identity and the sandbox and scope that it covers.
    fn with_token(&self, caller: &Caller, token: &str) -> Result<(Caller, SandboxId, Scope)>;

    /// Makes a token that lasts as long as the caller's key.
    async fn token(&self, caller: &Caller, sandbox: SandboxId, scope: Scope) -> Result<String>;

    /// Opens a session. In a cluster, one that is still open is `resumed`.
    async fn open_session(&self, resumed: Option<u64>) -> Result<u64>;

    /// Ends a session's loans, and removes the ephemeral sandboxes that only it had handles to.
    async fn end_session(&self, session: u64) -> Result<()>;

    /// What happens in the caller's namespace from now on.
    async fn events(self: Arc<Self>, caller: &Caller) -> Result<Events>;

    /// Counts the sandboxes that the caller may know of.
    async fn count_sandboxes(&self, caller: &Caller) -> Result<Vec<SandboxCount>>;

    /// Wakes a sandbox and connects to its guest, or gives `None` if VMs run in other processes.
    async fn local_guest(&self, caller: &Caller, sandbox: &Name) -> Result<Option<Guest>>;

    /// Wakes a sandbox. Gives the id of its VM, and what relays a client's calls to that.
    async fn open_channel(&self, caller: &Caller, sandbox: &Name) -> Result<(String, Relay)>;

    /// Ends a loan before it returns, if it can do so without waiting. Says whether it could.
    fn end_loan_now(&self, caller: &Caller, loan: &OnLoan) -> bool;

    /// Whether a VM or a pool needs this process, or a secret would be lost with it.
    fn has_work(&self) -> bool;

    /// Fails once it has begun to close.
    fn check_open(&self) -> Result<()>;

    /// Cancelled once it has closed, and let go of its home.
    fn closed(&self) -> CancellationToken;

    /// The isolation of the VMs that this process runs. A control plane runs none.
    fn own_isolation(&self) -> Option<IsolationLevel>;

    /// Fails while it cannot take requests, as when a node has no lease.
    fn check_ready(&self) -> Result<()> {
        self.check_open()
    }

    /// Reads the keys that other control planes have made or revoked.
    async fn refresh_keys(&self) -> Result<()> {
        Ok(())
    }

    /// Has a control plane refuse its clients while a node is emulated and has not been allowed to be.
    fn refuse_emulation(&self) {}

    /// Whether it is a node, whose only clients are control planes.
    fn is_node(&self) -> bool {
        false
    }

    /// For a node, the certificate that control planes accept at `address`, and its key, in PEM.
    fn certify(&self, _address: IpAddr) -> Result<Option<[String; 2]>> {
        Ok(None)
    }

    /// Has a node tell its cluster where it listens.
    fn advertise(&self, _url: &str) {}
}

/// Some sandboxes of one namespace that are in one state.
#[derive(Debug)]
pub struct SandboxCount {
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

impl SandboxCount {
    /// The count for one sandbox.
    pub fn of(namespace: &Name, sandbox: &SandboxInfo) -> Self {
        Self {
            namespace: namespace.to_string(),
            state: sandbox.state,
            count: 1,
            cpus: sandbox.resources.cpus().into(),
            memory: sandbox.resources.memory(),
        }
    }
}
