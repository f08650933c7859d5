//! What `run_code` talks to: a small server in the guest, so that its variables live through pauses,
//! snapshots and forks. A template that has its own on that port is left to it.

use space_sandbox::{Error, ErrorKind, ProcessInfo, Result, Stdio};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::account::Guest;

pub(crate) const PORT: u16 = 49999;
const SERVER: &str = "/dev/shm/space-interpreter/server.py";

pub(super) fn is(process: &ProcessInfo) -> bool {
    process.command.last().is_some_and(|word| word == SERVER)
}

/// The calls on contexts run no code, and the SDKs send them only the token for ports.
pub(crate) fn is_harmless(path: &str) -> bool {
    let path = path.split('?').next().unwrap_or_default();
    path.starts_with("/contexts") && !path.contains(['.', '%'])
}

/// Returns once something listens. Of two that start at once, one finds the port taken and ends.
pub(crate) async fn start(guest: &Guest) -> Result<()> {
    let files = guest.files(None);
    files.write(SERVER, include_str!("server.py")).await?;
    for (name, text) in [
        ("kernel.py", include_str!("kernel.py")),
        ("space_inline.py", include_str!("space_inline.py")),
    ] {
        files.write(std::path::Path::new(SERVER).with_file_name(name), text).await?;
    }
    let mut command = guest.command("python3", None);
    let started = command.arg(SERVER).stdin(Stdio::null()).detached(true).spawn().await;
    let mut child = started.map_err(|error| {
        Error::new(
            ErrorKind::Unsupported,
            format!("running code needs Python 3.8 or later: {error}"),
        )
    })?;
    let mut line = String::new();
    if let Some(stdout) = child.stdout.take() {
        BufReader::new(stdout.take(64)).read_line(&mut line).await?;
    }
    if line == "ready\n" {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&child.wait_with_output().await?.stderr).into_owned();
    Err(Error::new(ErrorKind::CommandFailed, "the interpreter did not start").with_console(said))
}
