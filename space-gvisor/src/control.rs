//! Calls on the sentry's control socket. Each is one JSON object and its answer, with descriptors beside it.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::fd::BorrowedFd,
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Deserialize;
use serde_json::{Value, json};
use space_core::{Error, ErrorKind, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest, Take},
    net::UnixStream,
};

/// The longest answer is the stacks of all the sentry's threads.
const MAX_ANSWER: u64 = 64 << 20;
/// The reason for a failure goes on with a dump of the sentry's state.
const MAX_REASON: usize = 400;

#[derive(Deserialize)]
struct Answer {
    success: bool,
    err: String,
    #[serde(default)]
    result: Value,
}

/// A call that the sentry has got.
#[derive(Debug)]
pub(crate) struct Call {
    method: &'static str,
    socket: Take<UnixStream>,
    received: Vec<u8>,
}

pub(crate) async fn send(
    mut socket: UnixStream,
    method: &'static str,
    argument: Value,
    descriptors: &[BorrowedFd<'_>],
) -> Result<Call> {
    let request = json!({"method": method, "arg": argument}).to_string();
    let send = || {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut ancillary = SendAncillaryBuffer::new(&mut room);
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        let request = [IoSlice::new(request.as_bytes())];
        Ok(rustix::net::sendmsg(&socket, &request, &mut ancillary, SendFlags::NOSIGNAL)?)
    };
    let sent = socket.async_io(Interest::WRITABLE, send).await?;
    socket.write_all(&request.as_bytes()[sent..]).await?;
    // The sentry hangs up once it has answered all that it will be asked.
    socket.shutdown().await?;
    Ok(Call { method, socket: socket.take(MAX_ANSWER), received: Vec::new() })
}

impl Call {
    /// If this is cancelled, it can be awaited again.
    pub(crate) async fn answer(&mut self) -> Result<Value> {
        while self.socket.read_buf(&mut self.received).await? > 0 {}
        let answer: Answer = serde_json::from_slice(&self.received).map_err(io::Error::from)?;
        if answer.success {
            return Ok(answer.result);
        }
        let message = format!("gVisor refused {}: {}", self.method, printable(&answer.err));
        Err(Error::new(ErrorKind::VmFailed, message))
    }
}

/// The start of the first line of what a sandbox has said, safe to show.
pub(crate) fn printable(text: &str) -> String {
    let line = text.chars().take_while(|it| *it != '\n');
    line.filter(|it| !it.is_control()).take(MAX_REASON).collect()
}
