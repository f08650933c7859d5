//! The errors that several crates give in the same words.

use std::fmt::Display;

use space_core::{Error, ErrorKind, root_cause};

/// The runtime has begun to close.
pub fn closed() -> Error {
    Error::new(ErrorKind::Interrupted, "the runtime is closed")
}

/// No sandbox has this name or id.
pub fn no_such_sandbox(sandbox: impl Display) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no sandbox {sandbox}, or it was removed"))
}

/// The guest has broken the protocol.
pub fn unexpected_reply() -> Error {
    Error::new(ErrorKind::Corrupt, "the guest sent an unexpected reply")
}

pub(crate) fn lost(cause: impl std::error::Error + 'static) -> Error {
    let message = format!("the connection to the runtime was lost: {}", root_cause(&cause));
    Error::new(ErrorKind::Unavailable, message)
}
