//! Outbound networking for a VM that has no network interface.
//!
//! Each name gets an address of its own from [`dns`]. Every TCP connection that has no other route
//! is [caught](capture) or [redirected], and becomes a stream to the host, labelled with that name.

mod capture;
mod dns;
mod redirected;

use std::{
    io,
    net::{SocketAddr, SocketAddrV4},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use space_guest::prepared::RESOLVER;
use space_protocol::{
    channel::{Channel, Stream},
    message::{Outbound, Reply},
    packet::{self, CHUNK, Packet},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::watch,
};

use self::dns::Names;
use crate::platform;

/// If opening the stream takes longer than this, check whether the client has disconnected.
const SLOW_CONNECT: Duration = Duration::from_secs(2);

type Sessions = watch::Receiver<Option<Channel>>;

/// Serves the workload from now on, through whichever session is the latest.
pub(crate) fn start(sessions: Sessions) -> io::Result<()> {
    let ((listener, resolver), link) = match platform::is_vm() {
        true => capture::set_up().map(|(sockets, link)| (sockets, Some(link)))?,
        false => (redirected::set_up()?, None),
    };
    let listener = TcpListener::from_std(listener)?;
    let resolver = UdpSocket::from_std(resolver)?;
    let names = Arc::new(Mutex::new(Names::default()));
    tokio::spawn(resolve(resolver, names.clone()));
    tokio::spawn(async move {
        let _link = link;
        loop {
            let Ok((socket, client)) = listener.accept().await else {
                // Memory or descriptors have run out.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let server = match platform::is_vm() {
                true => socket.local_addr().ok().and_then(as_v4),
                false => redirected::destination(&socket),
            };
            let target = server.and_then(|server| {
                let host =
                    names.lock().unwrap_or_else(PoisonError::into_inner).host(*server.ip())?;
                Some(Outbound { host, port: server.port() })
            });
            let carried = carry(socket, target, sessions.clone());
            tokio::spawn(async move {
                if carried.await.is_err()
                    && !platform::is_vm()
                    && let Some((client, server)) = as_v4(client).zip(server)
                {
                    let _ = redirected::prompt(client, server);
                }
            });
        }
    });
    Ok(())
}

fn as_v4(address: SocketAddr) -> Option<SocketAddrV4> {
    if let SocketAddr::V4(address) = address { Some(address) } else { None }
}

async fn resolve(socket: UdpSocket, names: Arc<Mutex<Names>>) {
    let mut query = [0; 512];
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut query).await else { continue };
        let answer = names.lock().unwrap_or_else(PoisonError::into_inner).answer(&query[..length]);
        if let Some(answer) = answer {
            let _ = socket.send_to(&answer, peer).await;
        }
    }
}

/// A connection that fails is reset, so that no program takes half a download for the whole.
async fn carry(
    mut socket: TcpStream,
    target: Option<Outbound>,
    sessions: Sessions,
) -> io::Result<()> {
    let carried = async {
        let began = Instant::now();
        let stream = open(&target.ok_or(io::ErrorKind::HostUnreachable)?, sessions).await?;
        // Do not deliver a request that the client has abandoned and may already have retried.
        if began.elapsed() > SLOW_CONNECT
            && socket.ready(Interest::READABLE | Interest::WRITABLE).await?.is_read_closed()
        {
            return Err(io::ErrorKind::TimedOut.into());
        }
        socket.set_nodelay(true)?;
        relay(&mut socket, &stream).await
    };
    let outcome = carried.await;
    outcome.inspect_err(|_| _ = socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO)))
}

/// A process may connect after a restore, or while no runtime is there, before a new session begins.
async fn open(target: &Outbound, mut sessions: Sessions) -> io::Result<Stream> {
    loop {
        let is_open =
            |session: &Option<Channel>| session.as_ref().is_some_and(|it| !it.is_closed());
        let session = sessions.wait_for(is_open).await.map_err(io::Error::other)?.clone();
        let session = session.ok_or(io::ErrorKind::NotConnected)?;
        let opened = async {
            let mut stream = session.open()?;
            packet::send(&mut stream, target).await?;
            match packet::receive(&mut stream).await? {
                Packet::Message(Reply::Ready) => Ok(stream),
                _ => Err(io::ErrorKind::ConnectionRefused.into()),
            }
        };
        match opened.await {
            Err(_) if session.is_closed() => {}
            opened => return opened,
        }
    }
}

async fn relay(socket: &mut TcpStream, stream: &Stream) -> io::Result<()> {
    let (mut from, mut to) = socket.split();
    let mut host = stream;
    let outward = async {
        let mut buffer = Vec::with_capacity(CHUNK);
        while from.read_buf(&mut buffer).await? > 0 {
            // If the host has hung up, the client must still be able to read why.
            match host.write_all(&buffer).await {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                written => written?,
            }
            buffer.clear();
        }
        host.shutdown().await
    };
    let inward = async {
        while let Some(mut data) = stream.next_chunk().await? {
            to.write_all_buf(&mut data).await?;
        }
        to.shutdown().await?;
        stream.abandoned().await;
        Ok(())
    };
    tokio::pin!(inward);
    tokio::select! {
        ended = outward => ended?,
        ended = &mut inward => return ended,
    }
    inward.await
}
