//! The headers, paths and streams that the server and its clients agree on.

#[cfg(feature = "client")]
mod client;

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

#[cfg(feature = "client")]
pub use client::{Address, Client, Endpoint, HttpClient, is_unanswered};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use space_core::Error;

/// The name of the socket in a home at which its server listens.
pub const SOCKET: &str = "socket";
/// The header that names the namespace of a request.
pub const NAMESPACE: &str = "space-namespace";
/// The header that names the agent that a request acts as.
pub const AGENT: &str = "space-agent";
/// The header that names the highest role that a request is to have.
pub const ROLE: &str = "space-role";
/// The header that names the session that a request belongs to.
pub const SESSION: &str = "space-session";
/// The media type of a response that is one [`Notice`] on each line.
pub const NOTICES: &str = "application/x-ndjson";
/// The protocol that [`CHANNEL`] upgrades to.
pub const PROTOCOL: &str = "space-channel/1";
/// `POST` opens a session, whose id is in the first result. It lasts as long as the response.
pub const SESSIONS: &str = "/v1/sessions";
/// `GET` gives a result for each event.
pub const EVENTS: &str = "/v1/events";
/// `GET` wakes a sandbox, and relays the guest protocol to its VM.
pub const CHANNEL: &str = "/v1/sandboxes/{sandbox}/channel";
/// The header in which the answer to [`CHANNEL`] names that VM.
pub const VM: &str = "space-vm";

/// One line of a streamed response.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    /// A [`Step`](space_core::Step).
    Progress {
        /// What is being done.
        task: String,
        /// Bytes done so far.
        done: u64,
        /// Bytes in all.
        total: Option<u64>,
    },
    /// What a build printed, in Base64.
    Output(String),
    /// The reply.
    Result(Value),
    /// Why there is none.
    Error(Error),
}

/// A name for the socket at `path` that fits in an address. On Linux it does so however deep that
/// lies, and holds while the file is open.
pub fn socket_address(path: &Path) -> io::Result<(File, PathBuf)> {
    let directory = File::open(path.with_file_name("."))?;
    if !cfg!(target_os = "linux") {
        return Ok((directory, path.into()));
    }
    let address = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd()))
        .join(path.file_name().unwrap_or_default());
    Ok((directory, address))
}
