//! The gVisor backend of SPACE: a security boundary at native speed, for hosts with no KVM.
//!
//! A sandbox is two confined processes. gVisor's kernel, the sentry, runs the daemon and its commands.
//! The [file server](space_gofer) gives it the same image and ext4 disk that a VM would have.
//!
//! This crate uses only what `space_sandbox::backend` exports, which shows that this is enough for a backend.

mod backend;
mod control;
mod directory;
mod disk;
mod gofer;
mod machine;
mod memory;
mod network;
mod pause;
mod runsc;
mod sentry;
mod state;
mod usage;

pub use backend::Gvisor;
pub use runsc::Runsc;
