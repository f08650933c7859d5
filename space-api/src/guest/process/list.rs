use std::ffi::OsString;

use space_core::Result;
use space_protocol::message::{Reply, Request};

use super::{ExitStatus, ProcessId};
use crate::guest::call::{Guest, os_string, unexpected_reply};

/// The maximum size of a process list. Only a malicious guest could reach it.
const MAX_BYTES: usize = 256 << 20;

/// A process that was started through SPACE.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its id, for `Sandbox::attach`.
    pub id: ProcessId,
    /// Its id in the guest's kernel.
    pub pid: u32,
    /// Its program and arguments: the first 256 bytes of each of the first 64.
    pub command: Vec<OsString>,
    /// How it ended, if it has.
    pub status: Option<ExitStatus>,
    /// How many bytes it has written to its standard output. [Seek](crate::guest::ChildOutput::seek) there
    /// to read only what is new.
    pub stdout_len: u64,
    /// The same for its standard error.
    pub stderr_len: u64,
    /// Whether it has a [terminal](crate::guest::Command::terminal).
    pub has_terminal: bool,
}

/// The processes that can be attached to, the oldest first.
pub async fn processes(guest: &Guest) -> Result<Vec<ProcessInfo>> {
    let mut call = guest.call(&Request::Processes).await?;
    let mut processes = Vec::new();
    let mut bytes = 0;
    loop {
        match call.reply().await? {
            Reply::Process { id, pid, argv, exit, written: [stdout_len, stderr_len], terminal }
                if bytes < MAX_BYTES =>
            {
                bytes += argv.iter().fold(64, |sum, argument| sum + argument.len() + 64);
                let command = argv.iter().map(|argument| os_string(argument)).collect();
                processes.push(ProcessInfo {
                    id: ProcessId(id),
                    pid,
                    command,
                    status: exit.map(ExitStatus),
                    stdout_len,
                    stderr_len,
                    has_terminal: terminal,
                });
            }
            Reply::Done => return Ok(processes),
            _ => return Err(unexpected_reply()),
        }
    }
}
