//! A control plane's answer to each kind of operation.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use async_trait::async_trait;
use futures::FutureExt;
use space_api::{
    Caller, ClusterRequest, HostRequest, MetadataRequest, Pending, Relay, Reply, Route,
    RuntimeRequest, SandboxCount, Scope, Service, answer,
    guest::{Guest, relay},
    replies::About,
    requests::OnLoan,
    types::Events,
};
use space_core::{IsolationInfo, IsolationLevel, Name, Result, SandboxId, StorageInfo, lock};
use tokio_util::sync::CancellationToken;

use super::{ControlPlane, routing::Router, weakest};
use crate::shared::complete;

/// Reads and removals still work while a node fails the requirements, so that it can be retired.
fn needs_healthy_nodes(route: &Route) -> bool {
    !matches!(route.method, "GET" | "DELETE")
}

impl ControlPlane {
    pub(super) fn router<'a>(&'a self, caller: &'a Caller) -> Router<'a> {
        Router { control: self, caller }
    }

    /// Each operation sees all that was stored before it began.
    async fn prepare(&self, needs_healthy_nodes: bool) -> Result<()> {
        self.check_open()?;
        self.foundation.documents.refresh().await?;
        if needs_healthy_nodes { self.health.check_required() } else { Ok(()) }
    }
}

#[async_trait]
impl Service for ControlPlane {
    fn perform_runtime(self: Arc<Self>, caller: Caller, request: RuntimeRequest) -> Pending<Reply> {
        let completion = request.route().completion;
        let reply = answer! {
            match request as RuntimeRequest {
                GetRuntime(_) => Ok(About { isolation: weakest(self.shared.db.nodes().await?), ..self.about(&caller) }),
                Shutdown(_) => { self.close().await; Ok(()) },
                EndSession(_) => match caller.session {
                    Some(session) => self.end_session(session).await,
                    None => Ok(()),
                },
            }
        };
        complete(completion, reply)
    }

    fn perform_metadata(
        self: Arc<Self>,
        caller: Caller,
        request: MetadataRequest,
    ) -> Pending<Reply> {
        use MetadataRequest::{RemoveAgent, RevokeGrant, SetAgent};
        let route = request.route();
        let changes_rights = matches!(request, SetAgent(_) | RemoveAgent(_) | RevokeGrant(_));
        complete(route.completion, async move {
            self.prepare(needs_healthy_nodes(route)).await?;
            let reply = self.metadata.clone().perform(caller, request).await?;
            if changes_rights {
                self.router(&Caller::admin()).refresh_nodes().await?;
            }
            Ok(reply)
        })
    }

    fn perform_host(self: Arc<Self>, caller: Caller, request: HostRequest) -> Pending<Reply> {
        let route = request.route();
        complete(route.completion, async move {
            self.prepare(needs_healthy_nodes(route)).await?;
            let router = self.router(&caller);
            route.decode_reply(
                self.foundation.tasks.while_open(Box::pin(router.route(request))).await?,
            )
        })
    }

    fn perform_cluster(self: Arc<Self>, caller: Caller, request: ClusterRequest) -> Pending<Reply> {
        complete(request.route().completion, async move {
            self.prepare(matches!(request, ClusterRequest::RelocateSandbox(_))).await?;
            let tasks = self.foundation.tasks.clone();
            let reply = answer! {
                match request as ClusterRequest {
                    ListNodes(_) => self.shared.list_nodes().await,
                    DrainNode(it) => self.router(&caller).drain(it).await,
                    AdmitNode(it) => self.shared.admit_node(&it.node).await,
                    RelocateSandbox(it) => self.router(&caller).relocate(it).await,
                }
            };
            tasks.while_open(reply).await
        })
    }

    fn about(&self, caller: &Caller) -> About {
        let isolation = IsolationInfo::new("control", env!("CARGO_PKG_VERSION"), self.level);
        About { is_cluster: true, ..About::new(isolation, StorageInfo::new("bucket"), caller) }
    }

    fn home(&self) -> &Path {
        &self.home
    }

    fn with_key(&self, caller: &Caller, key: &str) -> Result<Caller> {
        self.metadata.keys.with_key(caller, key)
    }

    fn with_token(&self, caller: &Caller, token: &str) -> Result<(Caller, SandboxId, Scope)> {
        self.metadata.keys.with_token(caller, token)
    }

    async fn token(&self, caller: &Caller, sandbox: SandboxId, scope: Scope) -> Result<String> {
        self.metadata.token(caller, sandbox, scope).await
    }

    async fn open_session(&self, resumed: Option<u64>) -> Result<u64> {
        self.begin_session(resumed).await
    }

    async fn end_session(&self, session: u64) -> Result<()> {
        lock(&self.sessions).remove(&session);
        // If this control plane is shutting down, keep the session: the client has one lease period to reconnect.
        if self.check_open().is_ok() { self.close_session(session).await } else { Ok(()) }
    }

    async fn events(self: Arc<Self>, caller: &Caller) -> Result<Events> {
        self.events_of_all_nodes(caller.clone()).await
    }

    async fn count_sandboxes(&self, caller: &Caller) -> Result<Vec<SandboxCount>> {
        self.records.count_sandboxes(caller).await
    }

    async fn local_guest(&self, _: &Caller, _: &Name) -> Result<Option<Guest>> {
        Ok(None)
    }

    async fn open_channel(&self, caller: &Caller, sandbox: &Name) -> Result<(String, Relay)> {
        self.health.check_required()?;
        let principal = &caller.principal();
        let dial = |peer: super::peers::Peer| async move {
            let (vm, node) = peer.unless_lost(peer.http.upgrade(principal, sandbox)).await?;
            let splice: Relay =
                Box::new(|client| relay::splice(client, node, peer.lost).map(Ok).boxed());
            Ok((vm, splice))
        };
        self.router(caller).follow(sandbox, true, dial).await
    }

    fn end_loan_now(&self, _: &Caller, _: &OnLoan) -> bool {
        false
    }

    fn has_work(&self) -> bool {
        false
    }

    fn check_open(&self) -> Result<()> {
        self.foundation.tasks.check_open()
    }

    fn closed(&self) -> CancellationToken {
        self.foundation.tasks.closed.clone()
    }

    fn own_isolation(&self) -> Option<IsolationLevel> {
        None
    }

    async fn refresh_keys(&self) -> Result<()> {
        self.health.check_emulation()?;
        self.foundation.documents.refresh().await
    }

    fn refuse_emulation(&self) {
        self.health.refuses_emulation.store(true, Relaxed);
    }
}
