//! A node's lease, what it knows of its place in the cluster, and the audit entries that it has yet to ship.

use std::{
    collections::{HashSet, VecDeque},
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use rustix::time::{ClockId, clock_gettime};
use space_core::{Error, ErrorKind, Isolation, Name, Result, Size, audit::Decision, lock, random};
use space_engine::{capacity::HostShare, network::AuditLog, stored};
use space_net::{Lease, Subject};
use space_store::fleet::AuditLine;

use crate::shared::Shared;

/// A node treats its lease as expired this fraction early, in case its clock runs slow.
const MARGIN: f64 = 0.1;
/// How many audit entries may wait for the database.
const MAX_UNSHIPPED: usize = 100_000;
/// How many go in one statement.
const BATCH: usize = 1000;
/// Logs are trimmed after this many entries.
const TRIM_AFTER_ENTRIES: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct NodeState {
    pub(super) id: String,
    pub(super) name: String,
    /// Where it listens.
    pub(super) url: Mutex<Option<String>>,
    /// Whether its URL has been written to the database.
    pub(super) is_listed: AtomicBool,
    pub(super) is_draining: AtomicBool,
    /// How many times it has been declared dead.
    pub(super) losses: AtomicU64,
    /// The ids of the nodes that take sandboxes.
    pub(super) peers: Mutex<Vec<String>>,
    /// The volumes and pools that it has last reported having.
    pub(super) reported: Mutex<Option<Vec<String>>>,
    /// When its lease runs out, by [`uptime`].
    lease_end: Mutex<Duration>,
    unshipped: Mutex<VecDeque<AuditLine>>,
    shipped: tokio::sync::Mutex<Shipped>,
}

/// What has been shipped since the logs were trimmed.
#[derive(Debug, Default)]
struct Shipped {
    entries: usize,
    logs: HashSet<(String, String)>,
}

/// Unlike `Instant`, this goes on while the host sleeps.
pub(super) fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or(Duration::MAX)
}

impl Lease for NodeState {
    fn check(&self) -> io::Result<()> {
        let lapsed = || io::Error::other("the lease of this node has run out");
        (uptime() < *lock(&self.lease_end)).then_some(()).ok_or_else(lapsed)
    }

    fn record(&self, subject: &Subject, decision: &Decision) -> io::Result<()> {
        let line = space_net::encode_decision(decision)?;
        let mut unshipped = lock(&self.unshipped);
        if unshipped.len() >= MAX_UNSHIPPED {
            return Err(io::Error::other("too many entries wait for the database"));
        }
        unshipped.push_back(AuditLine::new(&subject.namespace, &subject.log, decision.time, line));
        Ok(())
    }
}

impl HostShare for NodeState {
    fn check_accepting(&self) -> Result<()> {
        match self.is_draining.load(Relaxed) {
            true => Err(Error::new(ErrorKind::HostFull, "the node is draining")),
            false => Ok(()),
        }
    }

    /// Every node ranks the nodes alike for a pool, so that their parts add up to `count`.
    fn pool_share(&self, pool: Option<&str>, count: u32) -> u32 {
        let peers = lock(&self.peers);
        let nodes = u32::try_from(peers.len()).unwrap_or(u32::MAX).max(1);
        let Some(pool) = pool else { return count.div_ceil(nodes) };
        let rank = |node: &String| stored::digest(&(pool, node)).ok();
        let own = rank(&self.id);
        let before = peers.iter().filter(|other| rank(other) < own).count();
        let part = count / nodes + u32::from(before < (count % nodes) as usize);
        if peers.contains(&self.id) { part } else { 0 }
    }
}

impl NodeState {
    /// With no `id`, it is a new one.
    pub(super) fn new(id: Option<String>, name: &Name) -> Self {
        let id = id.unwrap_or_else(|| format!("{:016x}", u64::from_ne_bytes(random())));
        Self { id, name: name.to_string(), ..Self::default() }
    }

    /// Adds its row to the database. That does not begin its lease here.
    pub(super) async fn register(
        &self,
        shared: &Shared,
        isolation: &dyn Isolation,
        memory: Size,
    ) -> Result<()> {
        lock(&self.reported).take();
        shared.db.join(&self.name, isolation.info(), &isolation.walls(), memory, shared.lease).await
    }

    /// The lease counts from when it was `asked` for, however late the answer has come.
    pub(super) fn extend_lease(&self, asked: Duration, lease: Duration) {
        *lock(&self.lease_end) = asked.saturating_add(lease.mul_f64(1.0 - MARGIN));
    }

    /// Ends the lease locally, after the cluster has declared this node dead.
    pub(super) fn lose_lease(&self) {
        *lock(&self.lease_end) = Duration::ZERO;
        self.losses.fetch_add(1, Relaxed);
    }

    /// A node that has no lease writes nothing to the bucket.
    pub(super) fn check_lease(&self) -> Result<()> {
        self.check().map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))
    }

    pub(super) async fn ship_audit(&self, shared: &Shared) -> Result<()> {
        let mut shipped = self.shipped.lock().await;
        let mut left = lock(&self.unshipped).len();
        while left > 0 {
            let lines = Vec::from_iter(lock(&self.unshipped).iter().take(left.min(BATCH)).cloned());
            shared.db.append_audit(&lines).await?;
            lock(&self.unshipped).drain(..lines.len());
            left -= lines.len();
            shipped.entries += lines.len();
            shipped.logs.extend(lines.into_iter().map(|line| line.log));
        }
        if shipped.entries >= TRIM_AFTER_ENTRIES {
            for log in std::mem::take(&mut *shipped).logs {
                shared.db.trim_audit(&log).await?;
            }
        }
        Ok(())
    }
}

/// The logs in the database, with all that this node has to add.
#[derive(Debug)]
pub(super) struct NodeAudit {
    pub(super) shared: Arc<Shared>,
    pub(super) state: Arc<NodeState>,
}

#[async_trait]
impl AuditLog for NodeAudit {
    async fn read(
        &self,
        namespace: &Name,
        log: &str,
        last: usize,
    ) -> Result<Option<Vec<Decision>>> {
        self.state.ship_audit(&self.shared).await?;
        self.shared.read_audit(namespace, log, last).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_of_a_pool_add_up_to_it() {
        let ids = Vec::from_iter((0..7).map(|n| n.to_string()));
        let node =
            |id: &str| NodeState { id: id.into(), peers: ids.clone().into(), ..Default::default() };
        for count in 0..30 {
            let shares =
                Vec::from_iter(ids.iter().map(|id| node(id).pool_share(Some("pool"), count)));
            assert_eq!(shares.iter().sum::<u32>(), count);
            assert_eq!(shares.into_iter().max(), Some(node("0").pool_share(None, count)));
            assert_eq!(node("draining").pool_share(Some("pool"), count), 0);
        }
    }
}
