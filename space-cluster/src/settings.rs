//! The settings of a cluster's member.

use std::{fmt, time::Duration};

use space_api::types::Bucket;
use space_core::Secret;

/// What all members of a cluster are given alike: a PostgreSQL database, a bucket and a key.
///
/// Open a control plane or a node with it, by `RuntimeBuilder::control` or `RuntimeBuilder::node`.
/// Whoever has all three can read and do all that the cluster can.
#[derive(Clone)]
#[must_use]
pub struct Cluster {
    pub(crate) database: String,
    pub(crate) bucket: Bucket,
    pub(crate) key: Secret,
    pub(crate) lease: Duration,
}

impl Cluster {
    /// `database` is a URL such as `postgres://USER:PASSWORD@HOST/DATABASE`. The `key` has at least 32
    /// random characters. It encrypts the bucket, and by it control planes and nodes know each other.
    pub fn new(database: impl Into<String>, bucket: Bucket, key: impl Into<Secret>) -> Self {
        Self { database: database.into(), bucket, key: key.into(), lease: Duration::from_secs(30) }
    }

    /// How long a node may be silent before it loses its sandboxes: from 2 seconds to an hour, and by
    /// default 30 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }
}

/// The URL holds a password.
impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("bucket", &self.bucket).finish_non_exhaustive()
    }
}
