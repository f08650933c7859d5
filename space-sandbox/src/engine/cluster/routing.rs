//! Which node an operation goes to.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use space_core::{CheckpointId, Error, ErrorKind, Name, Resources, Result, Role, Size, Transport};
use space_store::{
    Images,
    fleet::{Which, Wish},
};
use tokio_util::sync::CancellationToken;

use super::{Control, Fleet, checkpoints, control::Peer, gather::POLL, rows::key_digest, volumes};
use crate::{
    SandboxInfo, State,
    api::{
        Operation, Route,
        client::{decode, is_unanswered},
        op,
        requests::{Create, Fork, OnCheckpoint, OnNode, OnSandbox, OnSecret, Outcome, Source},
    },
    engine::{Caller, admission::within, record::Mention, registry::absent},
    settings::Sizes,
    stored, template,
};

/// How often one call follows a sandbox that moves.
const HOPS: usize = 12;
/// How often a request that waits for room asks again.
const RETRY: Duration = Duration::from_millis(250);

/// What a node says that it has while a member of this pool is ready.
pub(super) fn pool(namespace: &Name, template: &Name) -> String {
    format!("pool {namespace}/{template}")
}

fn name(fields: &Value, field: &str) -> Result<Name> {
    fields[field].as_str().unwrap_or_default().parse()
}

fn on_no_host(what: &str, remedy: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("a cluster has no one host on which {what} could be"),
    )
    .with_remedy(remedy)
}

/// Whether another node may do better.
fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::HostFull | ErrorKind::Incompatible)
}

fn is_missing<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// A control plane, for one caller.
pub(super) struct Router<'a> {
    pub(super) caller: &'a Caller,
    pub(super) fleet: &'a Fleet,
    pub(super) control: &'a Control,
}

impl Caller {
    pub(super) fn router(&self) -> Option<Router<'_>> {
        self.control().map(|(fleet, control)| Router { caller: self, fleet, control })
    }

    /// The reply of the nodes, or `None` if the operation needs none.
    pub(super) async fn route(&self, route: &Route, fields: Value) -> Result<Option<Value>> {
        let Some(router) = self.router() else { return Ok(None) };
        let (is_of_sandbox, is_of_workspace) =
            (route.path.starts_with("/v1/sandboxes/"), route.path.starts_with("/v1/workspaces"));
        Ok(Some(match route.name {
            "CreateToken" | "GetTimeline" => return Ok(None),
            "CreateSandbox" => router.create(route, decode(fields)?).await?,
            "BrowseCheckpoint" => {
                let OnCheckpoint { checkpoint } = decode(fields.clone())?;
                let wish =
                    Wish { needs: None, ..router.wish_of(checkpoint, Sizes::default()).await? };
                router.start(route, &fields, wish).await?
            }
            "GetSandbox" | "AcquireHandle" => router.inspect(route, fields).await?,
            "ForkSandbox" => router.fork(route, decode(fields)?).await?,
            "RevokeSecret" => router.revoke(route, decode(fields)?).await?,
            "RelocateSandbox" => router.relocate(name(&fields, "sandbox")?).await?,
            "ReleaseHandle" | "EndLoan" => match router.on_owner(route, &fields, "sandbox").await {
                outcome if is_missing(&outcome) => Value::Null,
                outcome => outcome?,
            },
            // Its node has the entries of the last moment.
            "ReadAudit" => {
                match self.stored_sandbox(router.fleet, &name(&fields, "subject")?).await {
                    Ok((_, location)) if location.url.is_some() => {
                        router.on_owner(route, &fields, "subject").await?
                    }
                    _ => return Ok(None),
                }
            }
            "DrainNode" => router.drain(decode(fields)?).await?,
            "ExportSandbox" => return Err(on_no_host("a file", "push it to a bucket")),
            "CreateWorkspace" if !fields["directory"].is_null() => {
                return Err(on_no_host("a directory", "make the workspace from an upstream"));
            }
            "BuildTemplate" if self.has_own_files => {
                let request = self.send_files(router.fleet, decode(fields)?).await?;
                router.on_any(route, json!(request), "name").await?
            }
            "BuildTemplate" | "RemoveTemplate" | "RemovePools" => {
                router.on_any(route, fields, "name").await?
            }
            "SetPool" => router.fill(decode(router.on_any(route, fields, "name").await?)?).await?,
            "ListPools" => json!(router.pools().await?),
            "PruneCache" => {
                json!(
                    router
                        .gather::<op::PruneCache>(Duration::MAX)
                        .await?
                        .into_iter()
                        .sum::<usize>()
                )
            }
            "ListApprovals" => json!(router.gather::<op::ListApprovals>(POLL).await?.concat()),
            "AnswerApproval" | "ProvideSecret" => router.on_whichever(route, fields).await?,
            "AwaitQuestions" => json!(router.questions(decode(fields)?).await?),
            _ if is_of_workspace => router.on_any(route, fields, "workspace").await?,
            _ if is_of_sandbox => router.on_owner(route, &fields, "sandbox").await?,
            _ => return Ok(None),
        }))
    }

    /// Wakes a sandbox, and gives its VM's id and a connection to that, which ends if its node is lost.
    pub(crate) async fn dial(
        &self,
        sandbox: &Name,
    ) -> Result<(String, impl Transport + use<>, CancellationToken)> {
        let router = self.router().ok_or_else(|| absent(sandbox))?;
        router.control.check_nodes()?;
        let dial = |peer: Peer| async move {
            let (vm, stream) = peer.unless_lost(peer.wire.upgrade(&peer.party, sandbox)).await?;
            Ok((vm, stream, peer.lost))
        };
        router.follow(sandbox, true, dial).await
    }
}

impl Router<'_> {
    pub(super) fn peer(&self, url: &str) -> Peer {
        self.control.peer(self.caller, url)
    }

    /// The control plane itself, in the same namespace.
    fn admin(&self) -> Caller {
        Caller { role: Role::Admin, agent: None, session: None, ..self.caller.clone() }
    }

    /// Makes an attempt on the node that has a sandbox, which is given one if need be. One that
    /// `wakes` it moves it if that node cannot.
    async fn follow<T, F: Future<Output = Result<T>>>(
        &self,
        sandbox: &Name,
        wakes: bool,
        attempt: impl Fn(Peer) -> F,
    ) -> Result<T> {
        let (db, mut avoid, mut missed, mut refusal) =
            (&self.fleet.db, Vec::new(), None, None::<Error>);
        for _ in 0..HOPS {
            let found =
                db.locate(&self.caller.namespace, Which::Named(sandbox), false).await?.pop();
            let location = found.ok_or_else(|| absent(sandbox))?;
            let Some((node, shown)) = location.node else {
                let placed = db.place(location.id, &avoid, true).await;
                placed.map_err(|error| {
                    refusal.take().filter(|it| it.kind() != ErrorKind::HostFull).unwrap_or(error)
                })?;
                continue;
            };
            // It has not moved, so what was missing was something else.
            if let Some((_, error)) = missed.take().filter(|(moves, _)| *moves == location.moves) {
                return Err(error);
            }
            let url = location.url.ok_or_else(|| {
                Error::new(
                    ErrorKind::Unavailable,
                    format!("{sandbox} is on the node {shown}, which is away"),
                )
                .with_remedy("it comes back there or elsewhere within the lease")
            })?;
            match attempt(self.peer(&url)).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    missed = Some((location.moves, error))
                }
                // It is placed where its memory can be restored, so one more try is enough.
                Err(error) if error.kind() == ErrorKind::Incompatible && refusal.is_some() => {
                    return Err(error);
                }
                Err(error) if wakes && is_refusal(&error) && !avoid.contains(&node) => {
                    let (peer, sandbox) = (self.control.peer(&self.admin(), &url), sandbox.clone());
                    peer.call::<op::RelocateSandbox>(OnSandbox { sandbox })
                        .await
                        .map_err(|_| error.clone())?;
                    avoid.push(node);
                    refusal = Some(error);
                }
                outcome => return outcome,
            }
        }
        Err(Error::new(ErrorKind::Unavailable, format!("{sandbox} does not stay on any node")))
    }

    async fn on_owner(&self, route: &Route, fields: &Value, field: &str) -> Result<Value> {
        let wakes = matches!(route.name, "WakeSandbox" | "ResumeSandbox" | "RewindSandbox")
            || route.path.contains("/work/");
        let send = |peer: Peer| async move { peer.send(route, fields.clone()).await };
        self.follow(&name(fields, field)?, wakes, send).await
    }

    /// The same name leads to the same node, which has it cached.
    async fn on_any(&self, route: &Route, fields: Value, field: &str) -> Result<Value> {
        let mut nodes = self.fleet.db.nodes().await?;
        nodes.retain(|node| self.control.required.check(node).is_ok());
        let about = (&self.caller.namespace, &fields[field]);
        nodes.sort_by_cached_key(|node| (node.draining, stored::digest(&(about, &node.id)).ok()));
        let mut outcome = Err(Error::new(ErrorKind::Unavailable, "the cluster has no node"));
        for url in nodes.into_iter().filter(|node| node.is_live).filter_map(|node| node.url) {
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

    /// One that has no node that answers is described by its record.
    async fn inspect(&self, route: &Route, fields: Value) -> Result<Value> {
        let (record, location) =
            self.caller.stored_sandbox(self.fleet, &name(&fields, "sandbox")?).await?;
        let is_counted = route.name == "AcquireHandle" && !record.durable;
        if location.url.is_some() && route.name == "GetSandbox" || is_counted {
            match self.on_owner(route, &fields, "sandbox").await {
                Err(error) if is_unanswered(&error) && !is_counted => {}
                outcome => return outcome,
            }
        }
        Ok(json!(self.caller.describe_stored(&record, location)))
    }

    async fn wish_of(&self, id: CheckpointId, sizes: Sizes) -> Result<Wish> {
        let row = self.fleet.db.checkpoints(&[id]).await?.pop();
        let Some(row) = row.filter(|row| row.namespace == self.caller.namespace.as_str()) else {
            return Ok(Wish::default());
        };
        let manifest = checkpoints::manifest(&row)?;
        Ok(Wish {
            memory: sizes.over(manifest.spec.resources)?.memory().as_bytes(),
            needs: manifest.checkpoint.has_memory.then_some(*manifest.checkpoint.isolation),
            near: Some(row.node),
            likes: vec![row.image],
            avoid: Vec::new(),
        })
    }

    /// A source that is wrong is left for a node to refuse.
    async fn wish(&self, Create { source, sizes, cold_boot, .. }: &Create) -> Result<Wish> {
        let text = if let Source::Text(text) = source { text.as_str() } else { "" };
        if let Ok(id) = text.parse() {
            let wish = self.wish_of(id, *sizes).await?;
            return Ok(Wish { needs: wish.needs.filter(|_| !cold_boot), ..wish });
        }
        let (mut resources, mut likes) = (sizes.over(Resources::default())?, Vec::new());
        if let Ok(name) = text.parse()
            && let Ok(record) = self.caller.template_record(&name)
        {
            resources = record.resources(*sizes)?;
            let (image, booted) = record.starts_from();
            let volumes = booted.map(template::volume).into_iter().chain([Images::volume(image)]);
            likes = volumes.map(|it| Ok(volumes::name(&it?))).collect::<Result<_>>()?;
            // A member that is ready is worth more than all that could be downloaded.
            likes.extend(std::iter::repeat_n(pool(&self.caller.namespace, &name), 4));
        }
        Ok(Wish { memory: resources.memory().as_bytes(), likes, ..Wish::default() })
    }

    /// Has the best node that is willing start a sandbox.
    async fn start(&self, route: &Route, fields: &Value, mut wish: Wish) -> Result<Value> {
        let mut refusal = None;
        loop {
            let chosen = self.fleet.db.choose(&wish, None).await;
            let node = chosen
                .map_err(|error| refusal.take().filter(|_| is_refusal(&error)).unwrap_or(error))?;
            let started =
                self.peer(&node.url.unwrap_or_default()).send(route, fields.clone()).await;
            if started.is_err() {
                let _ = self.fleet.db.refund(&node.id, &wish).await;
            }
            match started {
                Err(error) if is_refusal(&error) || is_unanswered(&error) => {
                    refusal = (error.kind() != ErrorKind::HostFull).then_some(error);
                }
                outcome => return outcome,
            }
            wish.avoid.push(node.id);
        }
    }

    async fn create(&self, route: &Route, mut request: Create) -> Result<Value> {
        let (wait, key) =
            (request.wait.take(), request.key.as_deref().map(key_digest).transpose()?);
        let (wish, fields) = (self.wish(&request).await?, &json!(request));
        // No room would help with that.
        let (namespace, memory) = (&self.caller.namespace, Size::bytes(wish.memory));
        within(namespace, "memory", memory, self.caller.limits.of(namespace).1.memory)?;
        let earlier = async || match &key {
            Some(key) => {
                self.fleet.db.locate(&self.caller.namespace, Which::Keyed(key), false).await
            }
            None => Ok(Vec::new()),
        };
        let attempt = async || {
            let mut first = earlier().await?.pop();
            if first.is_none() {
                let started = self.start(route, fields, wish.clone()).await;
                // Its twin may have come through another control plane at the same moment.
                if started.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
                    first = earlier().await?.pop();
                }
                if first.is_none() {
                    return started;
                }
            }
            let id = first.map(|it| it.id.to_string()).unwrap_or_default().parse()?;
            self.follow(&id, false, |peer| async move { peer.send(route, fields.clone()).await })
                .await
        };
        patiently(wait, attempt).await
    }

    /// The forks that its own node has no room for start on others.
    async fn fork(&self, route: &Route, mut request: Fork) -> Result<Value> {
        let is_durable = self.caller.is_durable(request.name.is_some(), request.durable);
        let wait = request.wait.take_if(|_| is_durable);
        let forks: Vec<Outcome<SandboxInfo>> =
            decode(self.on_owner(route, &json!(request), "sandbox").await?)?;
        let start = async |fork: Outcome<SandboxInfo>| {
            let fork = Result::from(fork)?;
            if fork.state != State::Starting {
                return Ok(json!(fork));
            }
            let fields = json!({ "sandbox": fork.id });
            let resume = async || {
                self.fleet.db.place(fork.id, &[], false).await?;
                self.on_owner(&op::ResumeSandbox::ROUTE, &fields, "sandbox").await
            };
            if let Err(error) = patiently(wait, resume).await {
                return self
                    .on_owner(&op::RemoveSandbox::ROUTE, &fields, "sandbox")
                    .await
                    .and(Err(error));
            }
            self.inspect(&op::GetSandbox::ROUTE, fields).await
        };
        let forks = futures::future::join_all(forks.into_iter().map(start)).await;
        Ok(json!(Vec::from_iter(forks.into_iter().map(Outcome::from))))
    }

    /// A fork that was passed on loses the secret too, on whichever node it is.
    async fn revoke(&self, route: &Route, request: OnSecret) -> Result<Value> {
        let original = self.caller.find_record(&request.sandbox).await?.id;
        let mut outcome = self.on_owner(route, &json!(request), "sandbox").await;
        let admin = self.admin();
        let router = Router { caller: &admin, ..*self };
        for fork in self.caller.records(Mention::Delegated(original)).await? {
            let fields = json!({ "sandbox": fork.id, "secret": request.secret });
            let revoked = router.on_owner(route, &fields, "sandbox").await;
            outcome = if is_missing(&revoked) { outcome } else { outcome.and(revoked) };
        }
        outcome
    }

    async fn relocate(&self, sandbox: Name) -> Result<Value> {
        let (record, location) = self.caller.stored_sandbox(self.fleet, &sandbox).await?;
        self.on_owner(&op::RelocateSandbox::ROUTE, &json!(OnSandbox { sandbox }), "sandbox")
            .await?;
        let from = Vec::from_iter(location.node.map(|(id, _)| id));
        self.fleet.db.place(record.id, &from, true).await.map(|()| Value::Null)
    }

    async fn drain(&self, request: OnNode) -> Result<Value> {
        for node in self.fleet.named(&request.node).await? {
            self.fleet.db.set_draining(&node.id, true).await?;
            let away =
                || Error::new(ErrorKind::Unavailable, format!("the node {} is away", node.name));
            let url = node.url.as_ref().filter(|_| node.is_live).ok_or_else(away)?;
            self.peer(url).call::<op::DrainNode>(request.clone()).await?;
        }
        Ok(Value::Null)
    }
}

/// Tries again for as long as there is no room, and the caller is willing to `wait`.
async fn patiently<F: Future<Output = Result<Value>>>(
    wait: Option<Duration>,
    attempt: impl Fn() -> F,
) -> Result<Value> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::HostFull && Some(began.elapsed()) < wait => {
                tokio::time::sleep(RETRY).await
            }
            outcome => return outcome,
        }
    }
}
