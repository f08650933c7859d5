//! Real servers on loopback, each in a directory of its own. They end when they are dropped.
//!
//! The environment names their programs: `SPACE_TEST_POSTGRES` and `SPACE_TEST_KUBERNETES` are
//! directories, and `SPACE_TEST_WEED` is SeaweedFS. Every call blocks.

mod cluster;
mod disk;
mod kubernetes;
mod pgbouncer;
mod postgres;
mod registry;
mod s3;
mod service;

pub use cluster::{Cluster, Member};
pub use disk::SmallDisk;
pub use kubernetes::Kubernetes;
pub use pgbouncer::PgBouncer;
pub use postgres::Postgres;
pub use registry::{Fault, Registry};
pub use s3::S3;
pub use service::Service;
