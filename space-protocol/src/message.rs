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

/// How many ranges a [`Reply::Ranges`] has at most. They are the largest.
pub const MAX_RANGES: usize = 32_768;

/// From host to guest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Gives a booted or restored VM its own clock, entropy, host name and machine id. Answered by `Done`.
    Awaken(Identity),
    /// Moves the clock forward to this time since the epoch, after a pause. Answered by `Done`.
    CatchUp(Duration),
    /// Writes the guest's dirty file data to its disk. Answered by `Done`, or with `EIO` or `EROFS`
    /// if the disk has failed.
    Sync,
    /// Asks which parts of the disk its filesystem does not use. Answered by `Ranges`.
    FreeRanges,
    /// Answered by `Activity`.
    Activity,
    /// Starts a process. Answered by `Started`, and then as `Follow` is after `Ready`.
    Spawn(Spawn),
    /// Reads a process's output. Answered by `Ready`, then data, `Gap` and `Ended`, then `Exited`.
    Follow {
        /// The process.
        id: u64,
        /// What to read.
        from: Offsets,
        /// Whether the process waits for this reader even if another is faster.
        #[serde(default)]
        lossless: bool,
    },
    /// The data that follows is a process's input, and its end closes that. Answered by `Done`.
    Input {
        /// The process.
        id: u64,
        /// Whether dropping the stream closes the input too.
        close_on_drop: bool,
    },
    /// As `Input`, but its end leaves the input open. Answered by `Done` once all is written.
    Send {
        /// The process.
        id: u64,
    },
    /// Signals a process and all that it started. Answered by `Done`.
    Signal {
        /// The process.
        id: u64,
        /// The signal's number.
        signal: i32,
    },
    /// Resizes a process's terminal. Answered by `Done`.
    Resize {
        /// The process.
        id: u64,
        /// The new size.
        window: Window,
    },
    /// Closes an output, so that writing to it fails as on a broken pipe. Answered by `Done`.
    CloseOutput {
        /// The process.
        id: u64,
        /// Which output.
        lane: Lane,
    },
    /// Answered by a `Process` for each that the daemon knows, and `Done`.
    Processes,
    /// Connects to a TCP port on the loopback. After `Ready` the stream is that connection.
    Connect(u16),
    /// A call on a file.
    File {
        /// Who makes it, and where a relative path starts.
        actor: Actor,
        /// The file.
        path: Bytes,
        /// What to do with it.
        call: FileCall,
        /// Whether each [`Entry`] of the reply has its attributes.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        with_attributes: bool,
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
        /// Its extended attributes below `user.`. With any, `Understood` takes the place of `Ready`.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        attributes: Vec<(String, Bytes)>,
    },
    /// Answered by `Entries` with one entry.
    Stat {
        /// Whether a symbolic link stands for its target.
        follow: bool,
    },
    /// Answered by `Entries` until the directory is listed, and `Done`.
    List,
    /// As `List`, of all that is below the directory on its filesystem. Each name is a whole path.
    Survey,
    /// Makes a directory and its parents, unless it exists. Answered by `Done`, as are the next four.
    MakeDirectory {
        /// Who gets it, if not the caller.
        owner: Option<String>,
    },
    /// Moves the file to this path.
    Rename(Bytes),
    /// Removes it.
    Remove {
        /// Whether a directory goes with all that is in it.
        recursive: bool,
    },
    /// Makes it a symbolic link to this target.
    Symlink(Bytes),
    /// Sets its permission bits.
    SetMode(u32),
    /// Answered by `Ready`, data that is a [`tree`](crate::tree), and `Done`.
    Pack,
    /// The data that follows is a [`tree`](crate::tree). Answered by `Ready` and `Done`.
    Unpack {
        /// Who gets it, if not the caller.
        owner: Option<String>,
        /// Permission bits for all of it.
        mode: Option<u32>,
    },
    /// Answered by `Ready`, then `Changed` until the directory is gone, then `Done`.
    Watch {
        /// Whether the directories below it are watched too.
        recursive: bool,
        /// Has `Understood` take the place of `Ready`. Each byte from the host is then answered by
        /// `Ready`, after all the changes that came before it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        marks: bool,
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
    /// One of the daemon's processes.
    Process {
        /// The daemon's id for it.
        id: u64,
        /// Its id in the guest's kernel.
        pid: u32,
        /// The start of its program and arguments.
        argv: Vec<Bytes>,
        /// How it ended, if it has.
        exit: Option<Exit>,
        /// How many bytes it has written to its standard output, and to its standard error.
        written: [u64; 2],
        /// Whether it has a terminal.
        terminal: bool,
    },
    /// What the workload has been doing.
    Activity(Activity),
    /// The offset and the length of each, in bytes and in order. There are at most [`MAX_RANGES`].
    Ranges(Vec<(u64, u64)>),
    /// Some files.
    Entries(Vec<Entry>),
    /// A watched file has changed.
    Changed {
        /// How.
        change: Change,
        /// Which.
        path: Bytes,
        /// What was done to it, if that is known.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cause: Option<Cause>,
    },
    /// As `Ready`, where an older daemon would have passed over a field of the request.
    Understood,
}

/// What the workload has been doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// The processor time that it has used since the boot.
    pub cpu: Duration,
    /// Whether a process runs that keeps the sandbox awake.
    pub keep_awake: bool,
}

/// What is known of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its name in its directory.
    pub name: Bytes,
    /// Its type and permissions, as `stat` gives them.
    pub mode: u32,
    /// Its length.
    pub size: u64,
    /// Its user and group.
    pub owner: (u32, u32),
    /// When it was last written, in seconds and nanoseconds from the epoch.
    pub modified: (i64, u32),
    /// When its content or metadata last changed. No program can set this.
    #[serde(default)]
    pub changed: (i64, u32),
    /// Where it leads, if it is a symbolic link.
    pub target: Option<Bytes>,
    /// Its extended attributes below `user.`, without that prefix, if they were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<(String, Bytes)>,
}

/// What was done to a watched file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// A program made it, wrote to it or removed it.
    Direct,
    /// It was renamed.
    Move,
    /// Its mode, owner, times or attributes changed.
    Metadata,
    /// A [`FileCall::Write`] made it.
    Write,
    /// A [`FileCall::Write`] replaced it.
    Overwrite,
}

/// What happened to a watched file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// It was made, or moved here.
    Created,
    /// Its content or metadata changed.
    Modified,
    /// It was removed, or moved away.
    Removed,
    /// Some changes were lost.
    Overflow,
}

/// The size of a terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// Its height.
    pub rows: u16,
    /// Its width.
    pub columns: u16,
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
    /// Whether to freeze the workload's cgroup permanently.
    #[serde(default)]
    pub frozen: bool,
    /// The authorities that its programs are to trust.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trust: Option<Trust>,
}

/// Certificates of authorities, in PEM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// The gateway's and the operator's, in place of those given before.
    pub own: String,
    /// For an image that has none of the public ones. Only a cold boot is given them.
    pub public: String,
}

/// The one call that the guest makes: a TCP connection. After [`Reply::Ready`] the stream is that
/// connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outbound {
    /// The name that was asked for, or an address.
    pub host: String,
    /// The port.
    pub port: u16,
}

/// Who a command or file call acts as, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    /// `user` or `user:group`, by name or number. By default root.
    pub user: Option<String>,
    /// The working directory. By default `/`.
    pub cwd: Option<Bytes>,
    /// Whether a file call has root's rights, though what it makes belongs to the user.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub privileged: bool,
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
    /// Whether dropping this stream before the process has ended kills the process tree.
    pub kill_on_drop: bool,
    /// A terminal in place of the three pipes. All output is then on the main lane.
    pub terminal: Option<Window>,
    /// Whether all output is kept on the disk.
    pub spool: bool,
    /// Whether the sandbox is not idle while it runs.
    pub keep_awake: bool,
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

    /// What its number means. That is a number of Linux, which the host may not be.
    pub fn kind(&self) -> io::ErrorKind {
        match self.errno {
            11 => io::ErrorKind::WouldBlock,
            // Every Unix agrees on these.
            1..=34 => io::Error::from_raw_os_error(self.errno).kind(),
            36 => io::ErrorKind::InvalidFilename,
            38 | 95 => io::ErrorKind::Unsupported,
            39 => io::ErrorKind::DirectoryNotEmpty,
            98 => io::ErrorKind::AddrInUse,
            104 => io::ErrorKind::ConnectionReset,
            110 => io::ErrorKind::TimedOut,
            111 => io::ErrorKind::ConnectionRefused,
            122 => io::ErrorKind::QuotaExceeded,
            _ => io::ErrorKind::Other,
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let errno = error.raw_os_error().unwrap_or(match error.kind() {
            io::ErrorKind::InvalidInput => libc::EINVAL,
            io::ErrorKind::AlreadyExists => libc::EEXIST,
            io::ErrorKind::IsADirectory => libc::EISDIR,
            io::ErrorKind::NotADirectory => libc::ENOTDIR,
            io::ErrorKind::NotFound => libc::ENOENT,
            io::ErrorKind::PermissionDenied => libc::EACCES,
            io::ErrorKind::ReadOnlyFilesystem => libc::EROFS,
            io::ErrorKind::StorageFull => libc::ENOSPC,
            _ => libc::EIO,
        });
        Self::new(errno, error.to_string())
    }
}

#[cfg(target_os = "linux")]
impl From<rustix::io::Errno> for Failure {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}
