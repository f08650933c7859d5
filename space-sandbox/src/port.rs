//! Connections to a sandbox's ports.

use std::{net::SocketAddr, time::Duration};

use space_core::{Context, Error, Result};
use space_protocol::packet::CHUNK;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{PortStream, Sandbox};

/// A forward accepts no more until one ends, so that streams are left for commands.
const MAX_CONNECTIONS: usize = 1024;
/// A failed `accept` mostly means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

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
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// use tokio::io::AsyncWriteExt;
    ///
    /// let mut stream = sandbox.connect(6379).await?;
    /// stream.write_all(b"PING\r\n").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `Unavailable` if nothing listens there.
    pub async fn connect(&self, port: u16) -> Result<PortStream> {
        let connect = async { space_api::guest::connect(&self.guest().await?, port).await };
        connect.await.map_err(|error: Error| error.during(format!("cannot connect to port {port}")))
    }

    /// Listens on `address`, where port 0 means any, and [connects](Self::connect) each client to
    /// `port`, up to 1024 at once. Whoever can reach the address can reach the port.
    ///
    /// ```no_run
    /// # async fn example(sandbox: space_sandbox::Sandbox) -> space_sandbox::Result<()> {
    /// let forward = sandbox.forward(([127, 0, 0, 1], 0), 8000).await?;
    /// println!("http://{}", forward.local_addr());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the address is in use.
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
