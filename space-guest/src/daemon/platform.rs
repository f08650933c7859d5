//! The two kinds of kernel that the daemon runs on.

use std::{path::Path, sync::OnceLock};

static PRIVATE: OnceLock<Box<Path>> = OnceLock::new();

/// Notes, before anything else runs, that this is gVisor with this private directory.
pub(crate) fn set_prepared(private: &Path) {
    PRIVATE.get_or_init(|| private.into());
}

/// The private directory on gVisor, and `None` in a VM.
pub(crate) fn private_directory() -> Option<&'static Path> {
    PRIVATE.get().map(Box::as_ref)
}

pub(crate) fn is_vm() -> bool {
    PRIVATE.get().is_none()
}
