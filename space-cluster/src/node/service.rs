//! A node catches up with its cluster, and then has its engine perform an operation.

use std::{
    net::IpAddr,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use async_trait::async_trait;
use space_api::{
    Caller, ClusterRequest, HostRequest, MetadataRequest, Pending, Relay, Reply, RuntimeRequest,
    SandboxCount, Scope, Service, answer, guest::Guest, replies::About, requests::OnLoan,
    types::Events,
};
use space_core::{Error, ErrorKind, IsolationLevel, Name, Result, Role, SandboxId, lock};
use tokio_util::sync::CancellationToken;

use super::Node;
use crate::{build_files, identity, shared::complete};

impl Node {
    /// Each operation sees all that was stored before it began, and a session that a control plane
    /// has opened can have handles here.
    async fn prepare(self: &Arc<Self>, caller: &Caller) -> Result<()> {
        self.check_open()?;
        self.refresh().await?;
        let sandboxes = &self.engine.sandboxes;
        if let Some(session) = caller.session.filter(|it| !sandboxes.has_session(*it))
            && self.shared.db.join_session(session).await?
        {
            sandboxes.open_session(session);
            lock(&self.sessions).insert(session);
        }
        Ok(())
    }

    async fn drain_if_named(self: &Arc<Self>, name: &Name) -> Result<()> {
        if name.as_str() != self.state.name {
            let message = format!(
                "this is the node {}, and only a control plane can drain another",
                self.state.name
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.drain().await
    }

    /// With `detach`, its VMs and its row stay for the next process in this home.
    async fn close(self: &Arc<Self>, detach: bool) -> Result<()> {
        let drain = async {
            if !detach && let Err(error) = self.drain().await {
                tracing::warn!(%error, "the sandboxes that could not move are suspended here");
            }
        };
        let deregister = async {
            if let Err(error) = self.deregister(detach).await {
                tracing::warn!(%error, "the cluster was not told that this member has ended");
            }
        };
        self.engine.close(!detach, drain, deregister).await
    }

    /// Deregisters the node. If that fails, its lease expires.
    async fn deregister(&self, detach: bool) -> Result<()> {
        self.state.ship_audit(&self.shared).await?;
        if detach { Ok(()) } else { self.shared.db.leave().await }
    }
}

#[async_trait]
impl Service for Node {
    fn perform_runtime(self: Arc<Self>, caller: Caller, request: RuntimeRequest) -> Pending<Reply> {
        let completion = request.route().completion;
        let reply = answer! {
            match request as RuntimeRequest {
                GetRuntime(_) => Ok(self.about(&caller)),
                Shutdown(it) => self.close(it.detach).await,
            } else {
                request @ RuntimeRequest::EndSession(_) => self.engine.clone().perform_runtime(caller, request),
            }
        };
        complete(completion, reply)
    }

    fn perform_metadata(
        self: Arc<Self>,
        caller: Caller,
        request: MetadataRequest,
    ) -> Pending<Reply> {
        complete(request.route().completion, async move {
            self.prepare(&caller).await?;
            self.engine.clone().perform_metadata(caller, request).await
        })
    }

    fn perform_host(self: Arc<Self>, caller: Caller, mut request: HostRequest) -> Pending<Reply> {
        complete(request.route().completion, async move {
            self.prepare(&caller).await?;
            let mut _files = Vec::new();
            if let HostRequest::BuildTemplate(call) = &mut request
                && call.request.reads_host_files()
            {
                caller.require(Role::Admin)?;
                let storage = &self.volumes.storage;
                let receive = build_files::receive(
                    &self.shared.cluster_bucket,
                    storage,
                    &caller.namespace,
                    &mut call.request,
                );
                _files = self.engine.tasks.while_open(receive).await?;
            }
            self.engine.clone().perform_host(caller, request).await
        })
    }

    fn perform_cluster(self: Arc<Self>, caller: Caller, request: ClusterRequest) -> Pending<Reply> {
        let completion = request.route().completion;
        complete(completion, async move {
            self.prepare(&caller).await?;
            let tasks = self.engine.tasks.clone();
            let reply = answer! {
                match request as ClusterRequest {
                    ListNodes(_) => self.shared.list_nodes().await,
                    DrainNode(it) => self.drain_if_named(&it.node).await,
                    AdmitNode(it) => self.shared.admit_node(&it.node).await,
                    RelocateSandbox(it) => self.relocate(&caller, &it.sandbox).await,
                }
            };
            tasks.run(completion, reply).await
        })
    }

    fn about(&self, caller: &Caller) -> About {
        About { is_cluster: true, ..self.engine.about(caller) }
    }

    fn home(&self) -> &Path {
        self.engine.home()
    }

    fn with_key(&self, caller: &Caller, key: &str) -> Result<Caller> {
        self.engine.with_key(caller, key)
    }

    fn with_token(&self, caller: &Caller, token: &str) -> Result<(Caller, SandboxId, Scope)> {
        self.engine.with_token(caller, token)
    }

    async fn token(&self, caller: &Caller, sandbox: SandboxId, scope: Scope) -> Result<String> {
        self.engine.token(caller, sandbox, scope).await
    }

    async fn open_session(&self, resumed: Option<u64>) -> Result<u64> {
        self.engine.open_session(resumed).await
    }

    async fn end_session(&self, session: u64) -> Result<()> {
        self.engine.end_session(session).await
    }

    async fn events(self: Arc<Self>, caller: &Caller) -> Result<Events> {
        self.engine.clone().events(caller).await
    }

    async fn count_sandboxes(&self, caller: &Caller) -> Result<Vec<SandboxCount>> {
        self.engine.count_sandboxes(caller).await
    }

    async fn local_guest(&self, caller: &Caller, sandbox: &Name) -> Result<Option<Guest>> {
        self.engine.local_guest(caller, sandbox).await
    }

    async fn open_channel(&self, caller: &Caller, sandbox: &Name) -> Result<(String, Relay)> {
        self.engine.open_channel(caller, sandbox).await
    }

    fn end_loan_now(&self, caller: &Caller, loan: &OnLoan) -> bool {
        self.engine.end_loan_now(caller, loan)
    }

    fn has_work(&self) -> bool {
        self.engine.has_work()
    }

    fn check_open(&self) -> Result<()> {
        self.engine.check_open()
    }

    fn closed(&self) -> CancellationToken {
        self.engine.closed()
    }

    fn own_isolation(&self) -> Option<IsolationLevel> {
        self.engine.own_isolation()
    }

    fn check_ready(&self) -> Result<()> {
        if !self.state.is_listed.load(Relaxed) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the cluster does not know of this node yet",
            ));
        }
        self.state.check_lease().and(self.check_open())
    }

    fn is_node(&self) -> bool {
        true
    }

    fn certify(&self, address: IpAddr) -> Result<Option<[String; 2]>> {
        identity::certify(&self.shared, address).map(Some)
    }

    fn advertise(&self, url: &str) {
        *lock(&self.state.url) = Some(url.into());
    }
}
