//! The database and the bucket that all members share.

use std::time::Duration;

use space_api::{
    Completion, Pending,
    types::{NodeInfo, NodeInfoFields, bucket_parts},
};
use space_core::{Error, ErrorKind, Name, Result, audit::Decision, blocking, uninterrupted};
use space_store::{
    Postgres,
    fleet::{ClusterBucket, Key, NodeRow},
    transfer::Bucket,
};

use crate::settings::Cluster;

/// Runs an operation, including its preparation. It keeps running if the caller drops the future,
/// unless `completion` is `Abort`.
pub(crate) fn complete<T: Send + 'static>(
    completion: Completion,
    operation: impl Future<Output = Result<T>> + Send + 'static,
) -> Pending<T> {
    match completion {
        Completion::Abort => Box::pin(operation),
        Completion::Finish | Completion::Always => {
            Box::pin(async { uninterrupted(operation).await })
        }
    }
}

/// One member's connections to its cluster.
#[derive(Debug)]
pub(crate) struct Shared {
    /// The cluster's id.
    pub(crate) id: String,
    pub(crate) db: Postgres,
    /// A dedicated connection to the same database, so that load cannot delay lease renewals.
    pub(crate) lease_db: Postgres,
    pub(crate) cluster_bucket: ClusterBucket,
    pub(crate) key: Key,
    pub(crate) lease: Duration,
}

impl Shared {
    /// `node` is the id of the member, if it is a node. `as_member` gives its view of the database.
    pub(crate) async fn connect(
        cluster: Cluster,
        node: Option<&str>,
        as_member: impl FnOnce(Postgres) -> Postgres,
    ) -> Result<Self> {
        let Cluster { database, bucket, key, lease } = cluster;
        if !(2..=3600).contains(&lease.as_secs()) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a lease is from 2 seconds to an hour",
            ));
        }
        let key = Key::new(key.expose())?;
        let location = bucket_parts(&bucket).0.to_owned();
        let unusable = |error: Error| error.during(format!("cannot use the bucket {location}"));
        let open = move || {
            let (location, options) = bucket_parts(&bucket);
            Bucket::open(location, options)
        };
        let bucket = blocking(open).await.map_err(unusable)?;
        let db = Postgres::connect(&database).await?;
        let id = db.found(&key).await?;
        let check = async {
            bucket.check().await?;
            db.check_mark(&bucket).await
        };
        if let Err(error) = check.await.map_err(unusable) {
            // A node must get back to its VMs before its lease runs out, even while the bucket is away.
            match node.filter(|_| error.kind() == ErrorKind::Unavailable) {
                Some(node) if db.load_of(node).await? != (0, 0) => tracing::warn!(%error),
                _ => return Err(error),
            }
        }
        let db = as_member(db);
        let cluster_bucket = ClusterBucket::new(db.clone(), bucket, key.clone());
        Ok(Self { id, lease_db: db.apart(1), db, cluster_bucket, key, lease })
    }

    /// How often a lease is renewed, and the cluster is checked.
    pub(crate) fn heartbeat(&self) -> Duration {
        (self.lease / 8).min(Duration::from_secs(1))
    }

    /// A node that is replaced shares its name with its successor until its lease has run out.
    pub(crate) async fn nodes_named(&self, name: &Name) -> Result<Vec<NodeRow>> {
        let mut nodes = self.db.nodes().await?;
        nodes.retain(|node| node.name == name.as_str());
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no node {name}"));
        if nodes.is_empty() { Err(missing()) } else { Ok(nodes) }
    }

    pub(crate) async fn list_nodes(&self) -> Result<Vec<NodeInfo>> {
        let mut all = Vec::new();
        for NodeRow { id, name, url, isolation, memory, used, draining, is_live, .. } in
            self.db.nodes().await?
        {
            let (sandboxes, local_checkpoints) = self.db.load_of(&id).await?;
            let url = url.filter(|_| is_live);
            let node = NodeInfoFields {
                name,
                url,
                draining,
                isolation,
                memory,
                used,
                sandboxes,
                local_checkpoints,
            };
            all.push(node.build());
        }
        Ok(all)
    }

    pub(crate) async fn admit_node(&self, name: &Name) -> Result<()> {
        for node in self.nodes_named(name).await? {
            self.db.set_draining(&node.id, false).await?;
        }
        Ok(())
    }

    /// The `last` entries of an audit log that nodes have shipped.
    pub(crate) async fn read_audit(
        &self,
        namespace: &Name,
        log: &str,
        last: usize,
    ) -> Result<Option<Vec<Decision>>> {
        let lines = self.db.audit(namespace, log, last).await?;
        let decisions = lines.iter().filter_map(|line| space_net::decode_decision(line.as_bytes()));
        (!lines.is_empty()).then(|| decisions.collect()).transpose()
    }
}
