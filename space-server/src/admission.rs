//! Limits the connections on each listener, so that file descriptors are left for the VMs.
//!
//! At the limit, a new connection takes the place of one that has shown no key: the oldest of the
//! client address that has the most of those. So clients with no key cannot keep anyone out.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, IoSlice},
    net::{IpAddr, Ipv6Addr},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use axum::{Extension, middleware::AddExtension};
use axum_server::accept::Accept;
use futures::future::BoxFuture;
use space_core::lock;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tower_layer::Layer;

#[derive(Clone, Debug)]
pub(crate) struct Admission {
    places: Arc<Semaphore>,
    unauthenticated: Arc<Mutex<Unauthenticated>>,
}

/// The connections that have shown no key, each by its number, with what closes it.
#[derive(Debug, Default)]
struct Unauthenticated {
    by_address: HashMap<IpAddr, BTreeMap<u64, CancellationToken>>,
    count: u64,
}

/// Groups IPv6 addresses by /64, because one client usually controls a whole prefix.
fn client_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl Unauthenticated {
    fn remove(&mut self, address: IpAddr, number: u64) -> Option<CancellationToken> {
        let own = self.by_address.get_mut(&address)?;
        let removed = own.remove(&number);
        if own.is_empty() {
            self.by_address.remove(&address);
        }
        removed
    }

    fn evict(&mut self) -> Option<()> {
        let oldest = self.by_address.iter().filter_map(|(address, own)| {
            Some((own.len(), std::cmp::Reverse(*own.keys().next()?), *address))
        });
        let (_, std::cmp::Reverse(number), address) = oldest.max()?;
        self.remove(address, number).map(|closer| closer.cancel())
    }
}

/// A request extension that identifies the request's connection.
#[derive(Clone, Debug)]
pub(crate) struct Ticket {
    unauthenticated: Arc<Mutex<Unauthenticated>>,
    address: IpAddr,
    number: u64,
}

impl Ticket {
    /// Marks the connection as authenticated, so that it is never evicted.
    pub(crate) fn keep(&self) {
        lock(&self.unauthenticated).remove(self.address, self.number);
    }
}

impl Admission {
    pub(crate) fn new(limit: usize) -> Self {
        Self { places: Arc::new(Semaphore::new(limit)), unauthenticated: Arc::default() }
    }

    async fn admit(self, stream: TcpStream) -> io::Result<Admitted> {
        let Self { places, unauthenticated } = self;
        let address = client_of(stream.peer_addr()?.ip());
        stream.set_nodelay(true)?;
        let place = match places.clone().try_acquire_owned() {
            Ok(place) => place,
            Err(full) => {
                lock(&unauthenticated).evict().ok_or_else(|| io::Error::other(full))?;
                places.acquire_owned().await.map_err(io::Error::other)?
            }
        };
        let closer = CancellationToken::new();
        let number = {
            let mut unauthenticated = lock(&unauthenticated);
            unauthenticated.count += 1;
            let number = unauthenticated.count;
            unauthenticated.by_address.entry(address).or_default().insert(number, closer.clone());
            number
        };
        let evicted = Box::pin(closer.cancelled_owned());
        Ok(Admitted {
            stream,
            evicted,
            ticket: Ticket { unauthenticated, address, number },
            _place: place,
        })
    }
}

impl<S: Send + 'static> Accept<TcpStream, S> for Admission {
    type Stream = Admitted;
    type Service = AddExtension<S, Ticket>;
    type Future = BoxFuture<'static, io::Result<(Self::Stream, Self::Service)>>;

    fn accept(&self, stream: TcpStream, service: S) -> Self::Future {
        let admit = self.clone().admit(stream);
        Box::pin(async {
            let stream = admit.await?;
            let service = Extension(stream.ticket.clone()).layer(service);
            Ok((stream, service))
        })
    }
}

/// A stream that holds its connection permit, because an upgraded stream outlives its service.
#[derive(Debug)]
pub(crate) struct Admitted {
    stream: TcpStream,
    evicted: Pin<Box<WaitForCancellationFutureOwned>>,
    ticket: Ticket,
    _place: OwnedSemaphorePermit,
}

impl Admitted {
    fn stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        match self.evicted.as_mut().poll(cx) {
            Poll::Ready(()) => Err(io::ErrorKind::ConnectionAborted.into()),
            Poll::Pending => Ok(Pin::new(&mut self.stream)),
        }
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        lock(&self.ticket.unauthenticated).remove(self.ticket.address, self.ticket.number);
    }
}

impl AsyncRead for Admitted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_read(cx, buf)
    }
}

impl AsyncWrite for Admitted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use axum::{Router, routing::get};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn ask(stream: &mut TcpStream, path: &str) -> io::Result<()> {
        stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: a\r\n\r\n").as_bytes()).await?;
        let mut reply = Vec::new();
        while !reply.ends_with(b"\r\n\r\n") {
            reply.push(stream.read_u8().await?);
        }
        Ok(())
    }

    #[test]
    fn the_addresses_of_an_ipv6_network_count_as_one_client() {
        let client = |address: &str| client_of(address.parse().unwrap());
        assert_eq!(client("2001:db8::1"), client("2001:db8::ffff:2"));
        assert_ne!(client("2001:db8::1"), client("2001:db8:0:1::1"));
        assert_ne!(client("::ffff:192.0.2.1"), client("::ffff:192.0.2.2"));
    }

    #[tokio::test]
    async fn at_the_limit_only_a_connection_with_no_key_gives_way() {
        let socket =
            tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap().into_std().unwrap();
        let address = socket.local_addr().unwrap();
        let keep = async |Extension(ticket): Extension<Ticket>| ticket.keep();
        let router = Router::new().route("/key", get(keep)).into_make_service();
        tokio::spawn(
            axum_server::from_tcp(socket).unwrap().acceptor(Admission::new(2)).serve(router),
        );
        let open = async |path| {
            let mut stream = TcpStream::connect(address).await?;
            ask(&mut stream, path).await.map(|()| stream)
        };
        let mut known = open("/key").await.unwrap();
        let mut keyless = open("/").await.unwrap();
        let second = open("/key").await.unwrap();
        ask(&mut keyless, "/").await.unwrap_err();
        open("/key").await.unwrap_err();
        ask(&mut known, "/").await.unwrap();
        drop(second);
        while open("/").await.is_err() {}
    }
}
