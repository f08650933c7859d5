//! A node's lease, and what it does by the clock.

use std::{
    collections::{HashSet, VecDeque},
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};
use space_core::{Isolation, Name, Result, SandboxId, Shelf, Size, lock, random};
use space_net::{Decision, Lease, Subject};
use space_store::fleet::{AuditLine, Beat};
use tokio::sync::Notify;

use super::{Fleet, every, repeat};
use crate::{
    engine::{Caller, Engine},
    stored,
};

/// A node stops acting this much of its lease early, as its clock may run slow.
const MARGIN: f64 = 0.1;
/// How many audit entries may wait for the database, and how many go in one statement.
const AUDIT: (usize, usize) = (100_000, 1000);
/// Logs are trimmed after this many entries.
const TRIMMING: usize = 10_000;
const UPLOADS: Duration = Duration::from_secs(2);
const TIDYING: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Node {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) url: Mutex<Option<String>>,
    /// When its lease runs out, by [`uptime`].
    until: Mutex<Duration>,
    pub(super) draining: AtomicBool,
    /// Whether it has loaded what it had, and can take more in.
    pub(super) is_open: AtomicBool,
    is_listed: AtomicBool,
    /// How often it has been taken for lost.
    pub(super) losses: AtomicU64,
    /// Held while sandboxes come in or go out.
    pub(super) door: tokio::sync::Mutex<()>,
    /// The ids of the nodes that take sandboxes.
    peers: Mutex<Vec<String>>,
    /// What it has last said that it can start from at once.
    has: Mutex<Option<Vec<String>>>,
    pub(super) uploads: Arc<Notify>,
    /// The sessions of control planes that it knows.
    pub(super) sessions: Mutex<HashSet<u64>>,
    /// The sandboxes that are gone, and whose rows may not be.
    pub(super) stale: Mutex<HashSet<SandboxId>>,
    audit: Mutex<VecDeque<AuditLine>>,
    /// How many entries have been shipped since the logs were trimmed, and to which.
    shipped: tokio::sync::Mutex<(usize, HashSet<(String, String)>)>,
}

/// Unlike `Instant`, this goes on while the host sleeps.
fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or(Duration::MAX)
}

impl Lease for Node {
    fn check(&self) -> io::Result<()> {
        let lapsed = || io::Error::other("the lease of this node has run out");
        (uptime() < *lock(&self.until)).then_some(()).ok_or_else(lapsed)
    }

    fn record(&self, subject: &Subject, decision: &Decision) -> io::Result<()> {
        let line = space_net::encode_decision(decision)?;
        let mut audit = lock(&self.audit);
        if audit.len() >= AUDIT.0 {
            return Err(io::Error::other("too many entries wait for the database"));
        }
        audit.push_back(AuditLine::new(&subject.namespace, &subject.log, decision.time, line));
        Ok(())
    }
}

impl Node {
    /// With no `id`, it is a new one.
    pub(crate) fn new(id: Option<String>, name: &Name) -> Arc<Self> {
        let id = id.unwrap_or_else(|| format!("{:016x}", u64::from_ne_bytes(random())));
        Arc::new(Self { id, name: name.to_string(), ..Self::default() })
    }

    /// Whether control planes know where it listens.
    pub(crate) fn is_listed(&self) -> bool {
        self.is_listed.load(Relaxed)
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    /// The lease counts from when it was `asked` for, however late the answer has come.
    fn extend(&self, asked: Duration, lease: Duration) {
        *lock(&self.until) = asked.saturating_add(lease.mul_f64(1.0 - MARGIN));
    }

    pub(crate) async fn join(
        &self,
        fleet: &Fleet,
        isolation: &dyn Isolation,
        memory: Size,
    ) -> Result<()> {
        let asked = uptime();
        lock(&self.has).take();
        fleet
            .db
            .join(&self.name, isolation.info(), &isolation.walls(), memory, fleet.lease)
            .await?;
        // After a loss, the first renewal begins the lease, as that also reads what was revoked.
        if !self.is_open.load(Relaxed) {
            self.extend(asked, fleet.lease);
        }
        Ok(())
    }

    /// Every node ranks the nodes alike for a pool, so that their parts add up to `count`.
    pub(crate) fn share(&self, pool: Option<&str>, count: u32) -> u32 {
        let peers = lock(&self.peers);
        let nodes = u32::try_from(peers.len()).unwrap_or(u32::MAX).max(1);
        let Some(pool) = pool else { return count.div_ceil(nodes) };
        let rank = |node: &String| stored::digest(&(pool, node)).ok();
        let own = rank(&self.id);
        let before = peers.iter().filter(|other| rank(other) < own).count();
        let part = count / nodes + u32::from(before < (count % nodes) as usize);
        if peers.contains(&self.id) { part } else { 0 }
    }

    pub(super) async fn ship_audit(&self, fleet: &Fleet) -> Result<()> {
        let mut shipped = self.shipped.lock().await;
        let mut left = lock(&self.audit).len();
        while left > 0 {
            let lines = Vec::from_iter(lock(&self.audit).iter().take(left.min(AUDIT.1)).cloned());
            fleet.db.append_audit(&lines).await?;
            lock(&self.audit).drain(..lines.len());
            (left, shipped.0) = (left - lines.len(), shipped.0 + lines.len());
            shipped.1.extend(lines.into_iter().map(|line| line.log));
        }
        if shipped.0 >= TRIMMING {
            for log in std::mem::take(&mut *shipped).1 {
                fleet.db.trim_audit(&log).await?;
            }
        }
        Ok(())
    }
}

impl Fleet {
    pub(crate) async fn audit(
        &self,
        namespace: &Name,
        log: &str,
        last: usize,
    ) -> Result<Option<Vec<Decision>>> {
        if let Some(node) = self.node() {
            node.ship_audit(self).await?;
        }
        let lines = self.db.audit(namespace, log, last).await?;
        let decisions = lines.iter().filter_map(|line| space_net::decode_decision(line.as_bytes()));
        (!lines.is_empty()).then(|| decisions.collect()).transpose()
    }
}

/// The lease has a task of its own, so that nothing slow can cost it.
pub(super) fn start(engine: &Arc<Engine>, fleet: &Fleet, node: &Node) {
    node.is_open.store(true, Relaxed);
    repeat(engine, "renewing the lease", every(fleet.beat()), |engine| engine.renew());
    repeat(engine, "keeping up with the cluster", every(fleet.beat()), |engine| engine.keep_up());
    repeat(engine, "tidying the node", every(TIDYING), |engine| engine.tidy());
    let uploads = node.uploads.clone();
    let rest = move || {
        let told = uploads.clone().notified_owned();
        Box::pin(async { _ = tokio::time::timeout(UPLOADS, told).await }) as _
    };
    repeat(engine, "uploading", rest, async |engine| {
        let uploaded = engine.while_open(engine.upload_some()).await;
        if uploaded.is_err() {
            tokio::time::sleep(UPLOADS).await;
        }
        uploaded.or_else(|error| engine.check_open().map_or(Ok(()), |()| Err(error)))
    });
}

impl Engine {
    async fn renew(self: Arc<Self>) -> Result<()> {
        let Some((fleet, node)) = self.node() else { return Ok(()) };
        let mut has = Vec::from_iter(
            self.pools.stocked().iter().map(|it| super::routing::pool(&it.0, &it.1)),
        );
        for shelf in [Shelf::Images, Shelf::Templates] {
            has.extend(
                self.storage.list(shelf).await.unwrap_or_default().iter().map(super::volumes::name),
            );
        }
        has.sort();
        let is_news = lock(&node.has).as_ref() != Some(&has);
        let (asked, url) = (uptime(), lock(&node.url).clone());
        let beat = Beat { lease: fleet.lease, url: url.as_deref(), has: is_news.then_some(&has) };
        let Some(draining) = fleet.line.renew(beat).await? else {
            *lock(&node.until) = Duration::ZERO;
            tracing::warn!("this node was taken for lost, so it ends its sandboxes and joins anew");
            node.losses.fetch_add(1, Relaxed);
            let _door = node.door.lock().await;
            self.abandon_all().await;
            return node.join(fleet, &*self.isolation, self.capacity()).await;
        };
        *lock(&node.has) = Some(has);
        node.draining.store(draining, Relaxed);
        // What was revoked while it was away takes effect before anything goes out again.
        self.read_documents(fleet).await?;
        node.extend(asked, fleet.lease);
        node.is_listed.store(url.is_some(), Relaxed);
        Ok(())
    }

    fn capacity(&self) -> Size {
        self.budget.memory.unwrap_or_else(crate::engine::host_memory)
    }

    async fn keep_up(self: Arc<Self>) -> Result<()> {
        let Some((fleet, node)) = self.node() else { return Ok(()) };
        self.refresh().await?;
        let peers = fleet.db.peers().await?;
        if std::mem::replace(&mut *lock(&node.peers), peers.clone()) != peers {
            self.pools.nudge();
        }
        let (known, stale) =
            (Vec::from_iter(lock(&node.sessions).clone()), lock(&node.stale).clone());
        for id in stale {
            node.remove_row(fleet, id).await;
        }
        let mut unsure = self.cells();
        unsure.retain(|cell| cell.live().standing.is_unsure);
        for cell in unsure {
            let _ = self.commit(&cell, |_| (), |_| ()).await;
        }
        node.ship_audit(fleet).await?;
        if !known.is_empty() {
            for session in fleet.db.ended_sessions(&known).await? {
                self.clone().end_session(session).await?;
                lock(&node.sessions).remove(&session);
            }
        }
        Ok(())
    }

    /// Keeps the node to what is in use.
    async fn tidy(self: Arc<Self>) -> Result<()> {
        let tidy = async {
            let released = self.release_resting().await;
            released.and(self.evict_checkpoints().await).and(self.evict_mirrors().await)
        };
        self.while_open(tidy).await
    }
}

impl Caller {
    /// Lets a control plane's session hold sandboxes here, if it is open.
    pub(super) async fn join_session(&self, fleet: &Fleet, node: &Node) -> Result<()> {
        let Some(session) = self.session else { return Ok(()) };
        if !{ lock(&self.registry).sessions.contains(&session) }
            && fleet.db.join_session(session).await?
        {
            lock(&self.registry).sessions.insert(session);
            lock(&node.sessions).insert(session);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_of_a_pool_add_up_to_it() {
        let ids = Vec::from_iter((0..7).map(|n| n.to_string()));
        let node = |id: &str| Node { id: id.into(), peers: ids.clone().into(), ..Node::default() };
        for count in 0..30 {
            let shares = Vec::from_iter(ids.iter().map(|id| node(id).share(Some("pool"), count)));
            assert_eq!(shares.iter().sum::<u32>(), count);
            assert_eq!(shares.into_iter().max(), Some(node("0").share(None, count)));
            assert_eq!(node("draining").share(Some("pool"), count), 0);
        }
    }
}
