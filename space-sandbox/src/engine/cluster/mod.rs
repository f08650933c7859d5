//! The engine as a member of a cluster.
//!
//! A [`node`] is the embedded engine with its records in PostgreSQL and its volumes cached from a
//! bucket. A [`control`] plane is the same engine with no VM. It performs the operations that need
//! only the database, and sends each other one to a node.

mod checkpoints;
mod control;
mod gather;
mod identity;
mod moves;
mod node;
mod repository;
mod routing;
mod rows;
mod volumes;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use control::{Control, Nowhere};
pub(crate) use node::Node;
pub(super) use rows::Standing;
use space_core::{Document, Error, ErrorKind, Name, Result, blocking};
use space_store::{
    Postgres,
    fleet::{Key, NodeRow, Requirement, Vault},
    parcel::Bucket,
};

use super::{Backends, Caller, Engine, Parts};
use crate::{
    Cluster, NodeInfo, Pending,
    api::{Operation, client::decode},
};

/// How long a call waits for the news that another is reading.
const NEWS: Duration = Duration::from_secs(10);
const NODE_CONNECTIONS: u32 = 3;

/// What a member has of its cluster.
#[derive(Debug)]
pub(crate) struct Fleet {
    pub(crate) id: String,
    pub(crate) db: Postgres,
    pub(crate) lease: Duration,
    vault: Vault,
    pub(super) key: Key,
    duty: Duty,
    /// The database, on a connection that no load can take from the lease.
    line: Postgres,
    seen: tokio::sync::Mutex<Seen>,
}

/// The last news.
#[derive(Debug, Default)]
struct Seen {
    /// That of the documents.
    version: i64,
    asked: Option<Instant>,
    has_arrivals: bool,
}

#[derive(Debug)]
enum Duty {
    Control(Box<Control>),
    Node(Arc<Node>),
}

impl Fleet {
    /// With no `node`, it is a control plane's, which holds the nodes to what is `required`.
    pub(crate) async fn connect(
        cluster: Cluster,
        node: Option<Arc<Node>>,
        required: Requirement,
    ) -> Result<Arc<Self>> {
        let Cluster { database, bucket, key, lease } = cluster;
        if !(2..=3600).contains(&lease.as_secs()) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a lease is from 2 seconds to an hour",
            ));
        }
        let (key, shown) = (Key::new(key.expose())?, bucket.location.clone());
        let bucket = blocking(move || Bucket::open(&bucket.location, &bucket.options)).await;
        let unusable = |error: Error| error.during(format!("cannot use the bucket {shown}"));
        let bucket = bucket.map_err(unusable)?;
        let db = Postgres::connect(&database).await?;
        let id = db.found(&key).await?;
        let check = async {
            bucket.check().await?;
            db.check_mark(&bucket).await
        };
        if let Err(error) = check.await.map_err(unusable) {
            // A node must get back to its VMs before its lease runs out, even while the bucket is away.
            let returning = node.as_ref().filter(|_| error.kind() == ErrorKind::Unavailable);
            match returning {
                Some(node) if db.load_of(&node.id).await? != (0, 0) => tracing::warn!(%error),
                _ => return Err(error),
            }
        }
        let (db, duty) = match node {
            Some(node) => (db.as_node(&node.id).apart(NODE_CONNECTIONS), Duty::Node(node)),
            None => {
                let control = Control::new(&key, &id, required.clone())?;
                (db.requiring(required), Duty::Control(control.into()))
            }
        };
        let (vault, line) = (Vault::new(db.clone(), bucket, key.clone()), db.apart(1));
        Ok(Arc::new(Self { id, db, lease, vault, key, duty, line, seen: Default::default() }))
    }

    /// Enrols a node, and gives the records of the sandboxes that it has had.
    pub(crate) async fn enter(self: Arc<Self>, mut parts: Parts) -> Result<(Parts, Vec<Document>)> {
        let mut records = Vec::new();
        if let Some(node) = self.node() {
            let memory = *parts.budgets.memory.get_or_insert_with(super::host_memory);
            node.join(&self, &*parts.isolation, memory).await?;
            records = self.db.records(true).await?;
        }
        Ok((Parts { fleet: Some(self), ..parts }, records))
    }

    pub(crate) fn node(&self) -> Option<&Node> {
        match &self.duty {
            Duty::Node(node) => Some(node),
            Duty::Control(_) => None,
        }
    }

    /// How often a lease is renewed, and the cluster is looked over.
    fn beat(&self) -> Duration {
        (self.lease / 8).min(Duration::from_secs(1))
    }

    /// A node that is replaced shares its name with its successor until its lease has run out.
    pub(super) async fn named(&self, name: &Name) -> Result<Vec<NodeRow>> {
        let mut nodes = self.db.nodes().await?;
        nodes.retain(|node| node.name == name.as_str());
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no node {name}"));
        if nodes.is_empty() { Err(missing()) } else { Ok(nodes) }
    }

    pub(super) async fn describe_nodes(&self) -> Result<Vec<NodeInfo>> {
        let mut all = Vec::new();
        for NodeRow { id, name, url, isolation, memory, used, draining, is_live, .. } in
            self.db.nodes().await?
        {
            let ((sandboxes, local_checkpoints), url) =
                (self.db.load_of(&id).await?, url.filter(|_| is_live));
            all.push(NodeInfo {
                name,
                url,
                draining,
                isolation,
                memory,
                used,
                sandboxes,
                local_checkpoints,
            });
        }
        Ok(all)
    }
}

impl Backends {
    pub(crate) fn node(&self) -> Option<(&Arc<Fleet>, &Node)> {
        self.fleet.as_ref().and_then(|fleet| Some((fleet, fleet.node()?)))
    }

    pub(crate) fn control(&self) -> Option<(&Arc<Fleet>, &Control)> {
        let fleet = self.fleet.as_ref()?;
        match &fleet.duty {
            Duty::Control(control) => Some((fleet, control)),
            Duty::Node(_) => None,
        }
    }
}

impl Engine {
    pub(super) async fn read_news(self: &Arc<Self>, fleet: &Fleet) -> Result<()> {
        if self.read_documents(fleet).await? {
            let engine = self.clone();
            space_core::uninterrupted(async move { engine.welcome_all().await }).await?;
        }
        Ok(())
    }

    /// Says whether this node has been given sandboxes. Calls that overlap share one query.
    async fn read_documents(&self, fleet: &Fleet) -> Result<bool> {
        let silent = |_| {
            Error::new(ErrorKind::Unavailable, "the database cannot be reached: it does not answer")
        };
        let called = Instant::now();
        let mut seen = tokio::time::timeout(NEWS, fleet.seen.lock()).await.map_err(silent)?;
        if seen.asked < Some(called) {
            let (asked, (version, has_arrivals)) = (Some(Instant::now()), fleet.line.news().await?);
            if version > seen.version {
                for (version, document) in fleet.line.changes(seen.version).await? {
                    self.absorb_or_drop(document);
                    seen.version = version;
                }
            }
            *seen = Seen { version: seen.version.max(version), asked, has_arrivals };
        }
        Ok(seen.has_arrivals)
    }

    /// What a later release has written must neither stop this one, nor leave an older word in force.
    fn absorb_or_drop(&self, document: Document) {
        if let Err(error) = self.absorb(&document) {
            tracing::warn!(%error, "a document cannot be read");
            if document.kind != super::admission::KIND {
                let _ = self.absorb(&Document::new(
                    document.kind,
                    document.id,
                    document.generation,
                    "",
                ));
            }
        }
    }

    /// Begins its work in the background.
    pub(super) fn serve_in(self: &Arc<Self>, fleet: &Arc<Fleet>) {
        match &fleet.duty {
            Duty::Control(_) => control::start(self, fleet),
            Duty::Node(node) => node::start(self, fleet, node),
        }
    }

    /// Its last words. What cannot be said is left to the leases.
    pub(super) async fn retire(self: &Arc<Self>, fleet: &Fleet, is_for_good: bool) {
        let retire = async {
            let Some(node) = fleet.node() else {
                let own =
                    self.control().and_then(|(_, control)| control.own_session.get().copied());
                return futures::future::try_join_all(own.map(|id| self.close_session(id)))
                    .await
                    .map(drop);
            };
            node.ship_audit(fleet).await?;
            if is_for_good { fleet.db.leave().await } else { Ok(()) }
        };
        if let Err(error) = retire.await {
            tracing::warn!(%error, "the cluster was not told that this member has ended");
        }
    }
}

/// Performs an operation on up-to-date documents, and `here` unless it belongs elsewhere.
pub(crate) fn perform<O: Operation>(
    caller: Caller,
    request: O::Request,
    here: fn(Caller, O::Request) -> Pending<O::Reply>,
) -> Pending<O::Reply> {
    let perform = async move {
        let route = &O::ROUTE;
        if matches!(route.name, "Shutdown" | "GetRuntime" | "EndSession") {
            return here(caller, request).await;
        }
        caller.check_open().and(caller.refresh().await)?;
        if let Some((fleet, node)) = caller.node() {
            caller.join_session(fleet, node).await?;
            return here(caller, request).await;
        }
        // What is needed to get rid of a node that falls short goes on working.
        if route.method != "GET" && route.method != "DELETE" && !route.path.starts_with("/v1/nodes")
        {
            caller.control().iter().try_for_each(|(_, control)| control.check_nodes())?;
        }
        let fields = crate::api::client::encode(&request)?;
        if let Some(reply) = caller.while_open(Box::pin(caller.route(route, fields))).await? {
            return decode(reply);
        }
        let reply = here(caller.clone(), request).await?;
        if matches!(route.name, "SetAgent" | "RemoveAgent" | "RevokeGrant") {
            caller.tell_nodes().await?;
        }
        Ok(reply)
    };
    if O::IS_ABORTABLE {
        Box::pin(perform)
    } else {
        Box::pin(async { space_core::uninterrupted(perform).await })
    }
}

/// Does `work` again and again, until the engine is gone or has left. A lasting failure is logged once.
fn repeat<F: Future<Output = Result<()>> + Send>(
    engine: &Arc<Engine>,
    what: &'static str,
    rest: impl Fn() -> futures::future::BoxFuture<'static, ()> + Send + 'static,
    mut work: impl FnMut(Arc<Engine>) -> F + Send + 'static,
) {
    let (left, engine) = (engine.left.clone(), Arc::downgrade(engine));
    let run = async move {
        let mut has_failed = false;
        while let Some(engine) = engine.upgrade() {
            let outcome = work(engine).await;
            match (&outcome, std::mem::replace(&mut has_failed, outcome.is_err())) {
                (Err(error), false) => {
                    tracing::warn!(%error, "{what} has failed, and is tried again")
                }
                (Ok(()), true) => tracing::info!("{what} works again"),
                _ => {}
            }
            rest().await;
        }
    };
    tokio::spawn(left.run_until_cancelled_owned(run));
}

fn every(time: Duration) -> impl Fn() -> futures::future::BoxFuture<'static, ()> {
    move || Box::pin(tokio::time::sleep(time))
}
