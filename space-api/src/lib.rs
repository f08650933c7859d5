//! Every operation of a SPACE runtime, defined once.
//!
//! A handle of `space-sandbox` turns a call into an [`Operation`]. An embedded runtime gives that to
//! a [`Service`] directly. A connected one sends it over [`http`], and `space-server` gives it to the
//! service there. Commands, files and ports are no operations: they are streams to a [`guest`].
//!
//! To add an operation, add its row to the table in `operations/table.rs`. The compiler then points
//! to each service that must answer it.
//!
//! The Rust interface serves the other SPACE crates and changes with them. `space-sandbox`
//! re-exports what programs need.

mod caller;
pub mod errors;
pub mod guest;
pub mod http;
mod operations;
pub mod replies;
pub mod requests;
pub mod settings;
pub mod types;

pub use caller::{Caller, KeyProof, OutputListener, Principal, Proof, Scope};
pub use operations::{
    Call, ClusterRequest, Completion, HostRequest, MetadataRequest, Operation, Placement, Relay,
    Reply, Route, RuntimeRequest, SandboxCount, Service, decode, encode, op, perform, routes,
};

/// What a request builder becomes when it is awaited.
pub type Pending<T> = std::pin::Pin<Box<dyn Future<Output = space_core::Result<T>> + Send>>;
