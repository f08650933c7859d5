//! The device that leads to the host.

use std::{convert::Infallible, fs, io, time::Duration};

use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, SockAddr, Socket, Type};
use space_guest::{CHANNEL_VARIABLE, VSOCK_PORT};
use space_protocol::{
    channel::{Channel, Listener},
    message::Failure,
};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Result, fd::Fd, platform};

/// Polling interval: there is no event for the port appearing or for the host reconnecting.
const SERIAL_RETRY: Duration = Duration::from_millis(20);

/// Serves the host for ever, passing each new session to `started`.
pub(crate) async fn serve(started: impl Fn(Channel)) -> Result<Infallible> {
    if !platform::is_vm() {
        return Ok(standard_streams(started).await?);
    }
    match std::env::var(CHANNEL_VARIABLE).as_deref() {
        Ok("vsock") => vsock(started).await.map_err(|error| Failure::from(error).about("vsock")),
        Ok("serial") => serial(started).await,
        _ => Err(Failure::new(libc::EINVAL, format!("{CHANNEL_VARIABLE} is not vsock or serial"))),
    }
}

/// A save moves what is in the pipe to a buffer that no poll sees. So a thread reads it, and blocks.
async fn standard_streams(started: impl Fn(Channel)) -> io::Result<Infallible> {
    let output = Fd::new(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 0)?)?;
    Listener::default().serve(tokio::io::join(tokio::io::stdin(), output), &started).await
}

async fn vsock(started: impl Fn(Channel)) -> io::Result<Infallible> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM.nonblocking(), None)?;
    socket.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, VSOCK_PORT))?;
    socket.listen(16)?;
    // SAFETY: a `Socket` keeps its descriptor open, and the same, until it is dropped.
    let socket = unsafe { AsyncFd::register(socket) }?;
    let accept = async || loop {
        let (connection, peer) = socket.async_io(Interest::READABLE, Socket::accept).await?;
        // The workload can reach this port too, through the vsock loopback.
        if peer.as_vsock_address().is_some_and(|(cid, _)| cid == libc::VMADDR_CID_HOST) {
            return Fd::new(connection);
        }
    };
    let mut listener = Listener::default();
    let mut connection = accept().await?;
    loop {
        // The host connects again only when it has given up on the last connection.
        connection = tokio::select! {
            next = accept() => next?,
            _ = listener.serve(connection, &started) => accept().await?,
        };
    }
}

async fn serial(started: impl Fn(Channel)) -> Result<Infallible> {
    let port = loop {
        if let Some(port) = open_port() {
            break port;
        }
        tokio::time::sleep(SERIAL_RETRY).await;
    };
    let mut listener = Listener::default();
    loop {
        // The host's greeting can come before the news that it is connected, and could not be
        // answered then.
        let mut state = [PollFd::new(&port, PollFlags::empty())];
        if rustix::event::poll(&mut state, Some(&Timespec::default())) == Ok(0) {
            let _ = listener.serve(Fd::new(port.try_clone()?)?, &started).await;
        }
        tokio::time::sleep(SERIAL_RETRY).await;
    }
}

fn open_port() -> Option<fs::File> {
    let name = fs::read_dir("/sys/class/virtio-ports").ok()?.next()?.ok()?.file_name();
    fs::File::options().read(true).write(true).open(std::path::Path::new("/dev").join(name)).ok()
}
