//! Runs SPACE on many hosts, with PostgreSQL and a bucket between them.
//!
//! A [`Node`] is the engine of one host, whose extensions keep its records in the database and cache
//! its volumes from the bucket. A [`ControlPlane`] runs no VM. It answers the operations that need only
//! stored state, and sends each other one to the node that its [`Placement`](space_api::Placement) names.
//!
//! The Rust interface serves the other SPACE crates and changes with them. `space-sandbox`
//! re-exports what programs need.

mod background;

mod settings;

mod identity;

mod shared;

mod feed;

mod names;

mod rows;

mod checkpoints;

mod build_files;

mod control;

mod node;

pub use control::{ControlPlane, ControlSettings};
pub use node::{Joining, Node};
pub use settings::Cluster;
pub use space_store::fleet::Requirement;
