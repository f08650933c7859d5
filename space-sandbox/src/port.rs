use std::{net::SocketAddr, time::Duration};

use space_core::{Context, Error, Result};
use space_guest::{
    message::{Reply, Request},
    packet::CHUNK,
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Sandbox,
    call::{Call, read_through, write_through},
};

/// A forward accepts no more until one ends, so that streams are left for commands.
const MAX_CONNECTIONS: usize = 1024;
/// A failed `accept` mostly means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A TCP connection to a port of a sandbox.
#[derive(Debug)]
pub struct PortStream(Call);

read_through!(PortStream.0);
write_through!(PortStream.0);

/// A host address that leads to a port of a sandbox, until this is dropped.
#[derive(Debug)]
#[must_use = "forwarding ends when this is dropped"]
pub struct Forward {
    address: SocketAddr,
    _task: AbortOnDropHandle<()>,
}

impl Forward {
    /// Listens on `address`, and has `relay` serve each client.
    pub(crate) async fn open<F: Future<Output = Result<()>> + Send + 'static>(
        address: SocketAddr,
        relay: impl Fn(TcpStream) -> F + Send + 'static,
    ) -> Result<Self> {
        let listener =
            TcpListener::bind(address).await.context(|| format!("cannot listen on {address}"))?;
        let address = listener.local_addr()?;
        let serve = async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                        Ok((client, _)) => _ = connections.spawn(relay(client)),
                        Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
                    },
                    Some(ended) = connections.join_next() => if let Ok(Err(error)) = ended {
                        tracing::debug!(%error, "a forwarded connection failed");
                    },
                }
            }
        };
        Ok(Self { address, _task: AbortOnDropHandle::new(tokio::spawn(serve)) })
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl Sandbox {
    /// Connects to a TCP port on the guest's loopback, IPv4 or IPv6. The connection goes on through
    /// pauses and checkpoints. In a fork, the guest's end of it is closed.
    pub async fn connect(&self, port: u16) -> Result<PortStream> {
        let connect = async {
            let mut call = self.guest().await?.call(&Request::Connect(port)).await?;
            call.expect(Reply::Ready).await.map(|()| PortStream(call))
        };
        connect.await.map_err(|error: Error| error.during(format!("cannot connect to port {port}")))
    }

    /// Listens on `address`, where port 0 means any, and [connects](Self::connect) each client to
    /// `port`, up to 1024 at once. Whoever can reach the address can reach the port.
    pub async fn forward(&self, address: impl Into<SocketAddr>, port: u16) -> Result<Forward> {
        let sandbox = self.clone();
        Forward::open(address.into(), move |client| relay(client, sandbox.clone(), port)).await
    }
}

async fn relay(mut client: TcpStream, sandbox: Sandbox, port: u16) -> Result<()> {
    client.set_nodelay(true)?;
    let mut server = sandbox.connect(port).await?;
    Ok(tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, CHUNK, CHUNK)
        .await
        .map(drop)?)
}
