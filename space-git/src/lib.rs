//! The workspaces of SPACE.
//!
//! A [`Repository`] is an ordinary bare Git repository. It [serves](Repository::serve) Git's own
//! protocol on byte streams, and knows nothing of VMs. What is pushed waits in its branch's queue, is
//! merged onto the head, and lands by compare-and-swap. All merging is done by the `git` program,
//! which runs no hook and reads no configuration that a client could have written.
//!
//! The Rust interface serves the other SPACE crates and changes with them. `space-sandbox`
//! re-exports what programs need.

mod directory;
mod git;
mod mark;
mod merge;
mod mirror;
mod packet;
mod queue;
mod receive;
mod repository;
mod serve;
mod tree;
mod upstream;

pub use directory::{Changes, Directory};
pub use mark::Mark;
#[doc(hidden)]
pub use receive::updates;
pub use repository::{RefStore, Repository};
pub use serve::GitClient;
pub use space_core::git::{Branch, Commit, Conflict, Hunk, Submission};
pub use upstream::Upstream;
