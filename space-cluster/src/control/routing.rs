//! Sends each operation to the node that its placement names.

use std::time::Duration;

use serde_json::{Value, json};
use space_api::{
    Caller, HostRequest, Operation, Placement, Route, encode,
    errors::no_such_sandbox,
    http::is_unanswered,
    op,
    requests::{Audit, Build, OnNode, OnSandbox, OnSecret},
};
use space_core::{Error, ErrorKind, Name, Result, Role};
use space_engine::{access::RecordIndex, record::Mention, stored};
use space_store::fleet::SandboxFilter;

use super::{ControlPlane, gather::POLL, peers::Peer};
use crate::build_files;

/// The maximum number of routing attempts for one call, while its sandbox moves between nodes.
const MAX_HOPS: usize = 12;

fn host_path_unsupported(what: &str, remedy: &str) -> Error {
    let message = format!("a cluster cannot use {what} on a local host path");
    Error::new(ErrorKind::Unsupported, message).with_remedy(remedy)
}

/// Whether the error is specific to this node, so that another node may succeed.
pub(super) fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::HostFull | ErrorKind::Incompatible)
}

fn is_missing<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// The value of the field that a route's path names first.
fn subject<'a>(route: &Route, fields: &'a Value) -> &'a Value {
    &fields[route.subject().unwrap_or_default()]
}

/// A control plane, for one caller.
#[derive(Clone, Copy)]
pub(super) struct Router<'a> {
    pub(super) control: &'a ControlPlane,
    pub(super) caller: &'a Caller,
}

impl Router<'_> {
    /// The operations that need more than their placement have an arm here.
    pub(super) async fn route(&self, request: HostRequest) -> Result<Value> {
        use HostRequest::*;
        let route = request.route();
        let placement = request.placement();
        let fields = request.fields()?;
        match request {
            CreateSandbox(call) => self.create(call.request).await,
            BrowseCheckpoint(call) => self.browse(call.request).await,
            ForkSandbox(call) => encode(&self.fork(call.request).await?),
            GetSandbox(call) => self.inspect(call.request).await,
            AcquireHandle(call) => self.acquire_handle(call.request).await,
            RevokeSecret(call) => self.revoke_secret(call.request).await,
            ReadAudit(call) => self.read_audit(call.request).await,
            BuildTemplate(call) => self.build(call.request).await,
            CreateWorkspace(call) if call.request.directory.is_some() => {
                Err(host_path_unsupported("a directory", "make the workspace from an upstream"))
            }
            SetPool(_) => {
                encode(&self.fill(space_api::decode(self.on_any(route, fields).await?)?).await?)
            }
            ListPools(_) => encode(&self.pools().await?),
            PruneCache(_) => {
                Ok(self.gather::<op::PruneCache>(Duration::MAX).await?.iter().sum::<usize>().into())
            }
            ListApprovals(_) => encode(&self.gather::<op::ListApprovals>(POLL).await?.concat()),
            AwaitQuestions(call) => encode(&self.questions(call.request).await?),
            _ => self.place(route, placement, fields).await,
        }
    }

    async fn place(&self, route: &Route, placement: Placement, fields: Value) -> Result<Value> {
        match placement {
            Placement::Owner => self.on_owner(route, &fields, false).await,
            Placement::OwnerWithRoom => self.on_owner(route, &fields, true).await,
            Placement::OwnerIfAny => match self.on_owner(route, &fields, false).await {
                outcome if is_missing(&outcome) => Ok(Value::Null),
                outcome => outcome,
            },
            Placement::AnyNode => self.on_any(route, fields).await,
            Placement::WhicheverKnows => self.on_whichever(route, fields).await,
            Placement::SingleHost => Err(host_path_unsupported("a file", "push it to a bucket")),
            Placement::EveryNode | Placement::Scheduled => {
                let message = format!("{} needs an arm in the control plane's `route`", route.name);
                Err(Error::new(ErrorKind::Unsupported, message))
            }
        }
    }

    pub(super) fn peer(&self, url: &str) -> Peer {
        self.control.peers.at(self.caller, url)
    }

    /// The control plane itself, in the same namespace.
    fn admin(&self) -> Caller {
        Caller { key_role: Role::Admin, agent: None, session: None, ..self.caller.clone() }
    }

    /// Runs `attempt` on the sandbox's node, placing the sandbox first if it has none. If the attempt
    /// `wakes` it, and that node is full or incompatible, the sandbox is relocated and this retries.
    pub(super) async fn follow<T, F: Future<Output = Result<T>>>(
        &self,
        sandbox: &Name,
        wakes: bool,
        attempt: impl Fn(Peer) -> F,
    ) -> Result<T> {
        let db = &self.control.shared.db;
        let mut avoid = Vec::new();
        // The last `NotFound`, and how often the sandbox had moved by then.
        let mut missed = None;
        let mut refusal = None::<Error>;
        for _ in 0..MAX_HOPS {
            let found = db
                .locate(&self.caller.namespace, SandboxFilter::Named(sandbox), false)
                .await?
                .pop();
            let location = found.ok_or_else(|| no_such_sandbox(sandbox))?;
            let Some((node, node_name)) = location.node else {
                let placed = db.place(location.id, &avoid, true).await;
                placed.map_err(|error| {
                    refusal.take().filter(|it| it.kind() != ErrorKind::HostFull).unwrap_or(error)
                })?;
                continue;
            };
            // The sandbox has not moved, so the `NotFound` was about something else. Return it.
            if let Some((error, _)) = missed.take().filter(|(_, moves)| *moves == location.moves) {
                return Err(error);
            }
            let url = location.url.ok_or_else(|| {
                Error::new(
                    ErrorKind::Unavailable,
                    format!("{sandbox} is on the node {node_name}, which is away"),
                )
                .with_remedy("retry: the node reconnects, or the sandbox is reassigned when its lease expires")
            })?;
            match attempt(self.peer(&url)).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    missed = Some((error, location.moves))
                }
                // It is placed where its memory can be restored, so one more try is enough.
                Err(error) if error.kind() == ErrorKind::Incompatible && refusal.is_some() => {
                    return Err(error);
                }
                Err(error) if wakes && is_refusal(&error) && !avoid.contains(&node) => {
                    let peer = self.control.peers.at(&self.admin(), &url);
                    let moved = peer
                        .call::<op::RelocateSandbox>(OnSandbox { sandbox: sandbox.clone() })
                        .await;
                    moved.map_err(|_| error.clone())?;
                    avoid.push(node);
                    refusal = Some(error);
                }
                outcome => return outcome,
            }
        }
        Err(Error::new(ErrorKind::Unavailable, format!("{sandbox} does not stay on any node")))
    }

    async fn on_owner(&self, route: &Route, fields: &Value, wakes: bool) -> Result<Value> {
        let sandbox = subject(route, fields).as_str().unwrap_or_default().parse()?;
        self.follow(&sandbox, wakes, |peer| async move { peer.send(route, fields.clone()).await })
            .await
    }

    pub(super) async fn ask_owner<O: Operation>(
        &self,
        request: &O::Request,
        wakes: bool,
    ) -> Result<Value> {
        self.on_owner(O::ROUTE, &encode(request)?, wakes).await
    }

    /// Picks a node by rendezvous hashing, so that a name keeps going to the node that has it cached.
    async fn on_any(&self, route: &Route, fields: Value) -> Result<Value> {
        let mut nodes = self.control.shared.db.nodes().await?;
        nodes.retain(|node| node.is_live && self.control.health.required.check(node).is_ok());
        let name = (&self.caller.namespace, subject(route, &fields));
        nodes.sort_by_cached_key(|node| (node.draining, stored::digest(&(name, &node.id)).ok()));
        let mut outcome = Err(Error::new(ErrorKind::Unavailable, "the cluster has no node"));
        for url in nodes.into_iter().filter_map(|node| node.url) {
            outcome = self.peer(&url).send(route, fields.clone()).await;
            if !outcome
                .as_ref()
                .is_err_and(|it| is_unanswered(it) || it.kind() == ErrorKind::HostFull)
            {
                break;
            }
        }
        outcome
    }

    /// A sandbox whose node does not answer is described by its record.
    pub(super) async fn inspect(&self, request: OnSandbox) -> Result<Value> {
        let (record, location) = self.control.records.locate(self.caller, &request.sandbox).await?;
        if location.url.is_some() {
            match self.ask_owner::<op::GetSandbox>(&request, false).await {
                Err(error) if is_unanswered(&error) => {}
                outcome => return outcome,
            }
        }
        encode(&self.control.records.describe(&record, location))
    }

    /// Only the handles of an ephemeral sandbox are counted, so a durable one needs no node.
    async fn acquire_handle(&self, request: OnSandbox) -> Result<Value> {
        let (record, location) = self.control.records.locate(self.caller, &request.sandbox).await?;
        match record.durable {
            true => encode(&self.control.records.describe(&record, location)),
            false => self.ask_owner::<op::AcquireHandle>(&request, false).await,
        }
    }

    /// A sandbox's node has the entries that are not in the database yet.
    async fn read_audit(&self, request: Audit) -> Result<Value> {
        match self.control.records.locate(self.caller, &request.subject).await {
            Ok((_, location)) if location.url.is_some() => {
                self.ask_owner::<op::ReadAudit>(&request, false).await
            }
            _ => encode(&self.control.metadata.read_audit(self.caller, request).await?),
        }
    }

    async fn build(&self, mut request: Build) -> Result<Value> {
        if self.caller.has_own_files {
            build_files::send(
                &self.control.shared.cluster_bucket,
                &self.caller.namespace,
                &mut request,
            )
            .await?;
        }
        self.on_any(op::BuildTemplate::ROUTE, encode(&request)?).await
    }

    /// A fork that was delegated loses the secret too, on whichever node it is.
    async fn revoke_secret(&self, request: OnSecret) -> Result<Value> {
        let records = &self.control.records;
        let original = records.locate(self.caller, &request.sandbox).await?.0.id;
        let mut outcome = self.ask_owner::<op::RevokeSecret>(&request, false).await;
        let admin = self.admin();
        for fork in records.mentioning(&admin.namespace, Mention::Delegated(original)).await? {
            let fields = json!({ "sandbox": fork.id, "secret": request.secret });
            let revoked =
                self.control.router(&admin).on_owner(op::RevokeSecret::ROUTE, &fields, false).await;
            outcome = if is_missing(&revoked) { outcome } else { outcome.and(revoked) };
        }
        outcome
    }

    pub(super) async fn relocate(&self, request: OnSandbox) -> Result<()> {
        let (record, location) = self.control.records.locate(self.caller, &request.sandbox).await?;
        self.ask_owner::<op::RelocateSandbox>(&request, false).await?;
        let from = Vec::from_iter(location.node.map(|(id, _)| id));
        self.control.shared.db.place(record.id, &from, true).await?;
        // Any call makes the new node take it over now. Otherwise it does at its next heartbeat.
        let _ = self.ask_owner::<op::GetSandbox>(&request, false).await;
        Ok(())
    }

    pub(super) async fn drain(&self, request: OnNode) -> Result<()> {
        let shared = &self.control.shared;
        for node in shared.nodes_named(&request.node).await? {
            shared.db.set_draining(&node.id, true).await?;
            let away =
                || Error::new(ErrorKind::Unavailable, format!("the node {} is away", node.name));
            let url = node.url.as_ref().filter(|_| node.is_live).ok_or_else(away)?;
            self.peer(url).call::<op::DrainNode>(request.clone()).await?;
        }
        Ok(())
    }
}
