use std::{fmt, os::unix::process::ExitStatusExt};

use space_protocol::message::Exit;

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExitStatus(pub(crate) Exit);

impl ExitStatus {
    fn native(&self) -> std::process::ExitStatus {
        std::process::ExitStatus::from_raw(self.0.status)
    }

    /// Whether it exited with 0.
    pub fn success(&self) -> bool {
        self.native().success()
    }

    /// Its exit code, unless a signal ended it.
    pub fn code(&self) -> Option<i32> {
        self.native().code()
    }

    /// The number of the signal that ended it.
    pub fn signal(&self) -> Option<i32> {
        self.native().signal()
    }

    /// Whether it was killed by its [`timeout`](crate::guest::Command::timeout).
    pub fn timed_out(&self) -> bool {
        self.0.timed_out
    }

    /// Whether it was killed because the sandbox ran out of memory.
    pub fn out_of_memory(&self) -> bool {
        self.0.out_of_memory
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Exit { timed_out: true, .. } => f.write_str("timed out"),
            Exit { out_of_memory: true, .. } => {
                f.write_str("killed because the sandbox ran out of memory")
            }
            _ => self.native().fmt(f),
        }
    }
}

/// What a finished process printed, and how it ended.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
    /// Whether some output is missing, as it is past [`max_output`](crate::guest::Command::max_output).
    pub truncated: bool,
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output")
            .field("status", &format_args!("{}", self.status))
            .field("stdout", &String::from_utf8_lossy(&self.stdout))
            .field("stderr", &String::from_utf8_lossy(&self.stderr))
            .field("truncated", &self.truncated)
            .finish()
    }
}

/// A Linux signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal(pub(crate) i32);

impl Signal {
    /// The terminal has hung up.
    pub const HUP: Self = Self(1);
    /// What Ctrl-C sends.
    pub const INT: Self = Self(2);
    /// Ends a process, which cannot refuse.
    pub const KILL: Self = Self(9);
    /// Asks a process to end.
    pub const TERM: Self = Self(15);
    /// Lets a stopped process go on.
    pub const CONT: Self = Self(18);
    /// Stops a process.
    pub const STOP: Self = Self(19);

    /// The signal with this number, from 1 to 31.
    pub const fn from_number(number: i32) -> Self {
        Self(number)
    }
}
