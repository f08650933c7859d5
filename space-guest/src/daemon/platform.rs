//! The two kinds of kernel that the daemon runs on.

use std::{
    path::{Path, PathBuf},
    sync::OnceLock,
};

/// What the daemon is told on gVisor.
pub(crate) struct Prepared {
    pub(crate) private: PathBuf,
    /// The name of an extended attribute of that directory.
    pub(crate) wants_closes: String,
}

static PREPARED: OnceLock<Prepared> = OnceLock::new();

/// Notes, before anything else runs, that this is gVisor.
pub(crate) fn set_prepared(prepared: Prepared) {
    PREPARED.get_or_init(|| prepared);
}

/// `None` in a VM.
pub(crate) fn prepared() -> Option<&'static Prepared> {
    PREPARED.get()
}

pub(crate) fn private_directory() -> Option<&'static Path> {
    prepared().map(|it| it.private.as_path())
}

pub(crate) fn is_vm() -> bool {
    prepared().is_none()
}
