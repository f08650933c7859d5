//! The calls that the daemon serves.
//!
//! The host opens a stream and sends a [`Request`]. Any data from the host follows unframed, up to
//! the end of the stream. Any call may end with [`Reply::Failed`]. Paths, arguments and variables
//! are bytes, as they are to Linux.
//!
//! To stay compatible, add only fields that have a default, or requests behind a capability.

use std::{io, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::packet::Lane;

/// From host to guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Makes a started VM one of a kind. Answered by `Done`.
    Awaken(Identity),
    /// Moves the clock forward to this time since the epoch, after a pause. Answered by `Done`.
    CatchUp(Duration),
    /// Writes the guest's dirty file data to its disk. Answered by `Done`.
    Sync,
    /// Starts a process. Answered by `Started`, and then as `Follow` is after `Ready`.
    Spawn(Spawn),
    /// Reads a process's output. Answered by `Ready`, then data, `Gap` and `Ended`, then `Exited`.
    Follow {
        /// The process.
        id: u64,
        /// What to read.
        from: Offsets,
    },
    /// The data that follows is a process's input, and its end closes that. Answered by `Done`.
    Input {
        /// The process.
        id: u64,
        /// Whether dropping the stream closes the input too.
        close_on_drop: bool,
    },
    /// Signals a process and all that it started. Answered by `Done`.
    Signal {
        /// The process.
        id: u64,
        /// The signal's number.
        signal: i32,
    },
    /// A call on a file.
    File {
        /// Who makes it, and where a relative path starts.
        actor: Actor,
        /// The file.
        path: Bytes,
        /// What to do with it.
        call: FileCall,
    },
}

/// What is done with a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FileCall {
    /// Answered by `Ready`, data and `Done`.
    Read {
        /// The first byte.
        offset: u64,
        /// The most to read.
        length: Option<u64>,
    },
    /// The data that follows replaces the file in one step. Answered by `Ready` and `Done`.
    Write {
        /// Permission bits. By default a file keeps its own, and a new one gets 0644.
        mode: Option<u32>,
    },
}

/// From guest to host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The call has succeeded.
    Done,
    /// The call has failed.
    Failed(Failure),
    /// Data can flow.
    Ready,
    /// The process runs.
    Started {
        /// The daemon's id for it, which is never used again.
        id: u64,
        /// Its id in the guest's kernel.
        pid: u32,
    },
    /// Output was overwritten before this reader got to it.
    Gap {
        /// Which output.
        lane: Lane,
        /// How much of it.
        bytes: u64,
    },
    /// One output has ended.
    Ended(Lane),
    /// The process has ended, and the output asked for has been sent.
    Exited(Exit),
}

/// What sets a VM apart from others started from the same checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// The time since the epoch.
    pub time: Duration,
    /// A seed for the kernel's random generator.
    pub entropy: Bytes,
    /// The host name.
    pub hostname: String,
    /// The content of `/etc/machine-id`.
    pub machine_id: String,
}

/// Who a command or file call acts as, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    /// `user` or `user:group`, by name or number. By default root.
    pub user: Option<String>,
    /// The working directory. By default `/`.
    pub cwd: Option<Bytes>,
}

/// A process to start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spawn {
    /// The program and its arguments.
    pub argv: Vec<Bytes>,
    /// The environment. `PATH`, `HOME` and `HOSTNAME` are added where it lacks them.
    pub env: Vec<(Bytes, Bytes)>,
    /// Who runs it, and where.
    pub actor: Actor,
    /// Whether it gets a pipe for input, and not `/dev/null`.
    pub stdin: bool,
    /// Whether its output is kept, and not sent to `/dev/null`.
    pub stdout: bool,
    /// The same for standard error.
    pub stderr: bool,
    /// Whether output is sent on this stream. If so, dropping the stream kills the process tree,
    /// and the process is forgotten when it ends.
    pub collect: bool,
    /// Whether it is meant to outlive the host's handles.
    pub detached: bool,
    /// When to kill the process tree.
    pub timeout: Option<Duration>,
}

/// Where to start reading each output. `None` leaves it out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offsets {
    /// Standard output.
    pub stdout: Option<u64>,
    /// Standard error.
    pub stderr: Option<u64>,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    /// The status, as `waitpid` gives it.
    pub status: i32,
    /// Whether the timeout killed it.
    pub timed_out: bool,
    /// Whether it was killed because memory ran out.
    pub out_of_memory: bool,
}

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The Linux error number that fits best.
    pub errno: i32,
    /// The cause, in words.
    pub message: String,
}

impl Failure {
    /// A failure in the daemon's own words.
    pub fn new(errno: i32, message: impl Into<String>) -> Self {
        Self { errno, message: message.into() }
    }

    /// Puts what the failure is about in front of its message.
    #[must_use]
    pub fn about(self, subject: impl std::fmt::Display) -> Self {
        Self::new(self.errno, format!("{subject}: {}", self.message))
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(match error.kind() {
            io::ErrorKind::InvalidInput => libc::EINVAL,
            io::ErrorKind::NotFound => libc::ENOENT,
            io::ErrorKind::PermissionDenied => libc::EACCES,
            io::ErrorKind::ReadOnlyFilesystem => libc::EROFS,
            io::ErrorKind::StorageFull => libc::ENOSPC,
            _ => libc::EIO,
        });
        Self::new(errno, error.to_string())
    }
}

impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}
