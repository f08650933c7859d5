//! The sandbox that a gate and its decisions belong to.

use space_core::{Name, SandboxId};

/// Whose gate it is.
#[derive(Clone, Debug)]
pub struct Subject {
    /// The tenant.
    pub namespace: Name,
    /// The sandbox, or the VM of a build.
    pub sandbox: SandboxId,
    /// The name of its audit log, which must be safe as a file name.
    pub log: String,
}
