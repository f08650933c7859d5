//! The connections to the server that serve one connection of a guest. No other shares them.

use std::sync::Arc;

use hyper::{
    Request, Response, Uri, Version,
    body::Incoming,
    client::conn::{http1, http2},
    header::{self, HeaderValue},
    rt::Executor,
};
use hyper_util::rt::TokioIo;
use space_core::{Transport, root_cause};
use tokio::{sync::Mutex, time::timeout};
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};

use super::{Body, MAX_HEAD, MAX_HEADERS, MAX_STREAMS, Tasks, WINDOWS};
use crate::{
    dial::{Socket, TIMEOUT},
    permit::ConnectionGuard,
    refusal::Refusal,
};

pub(super) enum Failure {
    Refused(Refusal),
    /// The server closed a reused keep-alive connection. The client decides whether to retry.
    HungUp,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

#[derive(Default)]
struct Pool {
    socket: Option<Socket>,
    ones: Vec<http1::SendRequest<Body>>,
    two: Option<http2::SendRequest<Body>>,
}

pub(super) struct Upstream {
    guard: Arc<ConnectionGuard>,
    tasks: Tasks,
    is_tls: bool,
    /// Whether the guest speaks HTTP/2. Only then is the server offered it.
    is_h2: bool,
    pool: Mutex<Pool>,
}

impl Upstream {
    pub(super) fn new(
        guard: Arc<ConnectionGuard>,
        tasks: Tasks,
        is_tls: bool,
        is_h2: bool,
        socket: Option<Socket>,
    ) -> Self {
        Self { guard, tasks, is_tls, is_h2, pool: Mutex::new(Pool { socket, ..Pool::default() }) }
    }

    pub(super) async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        loop {
            let (sender, is_kept) = self.sender().await?;
            let sent = match sender {
                Sender::Two(mut sender) => sender.try_send_request(request).await,
                Sender::One(mut sender) => {
                    self.for_http1(&mut request).await?;
                    let sent = sender.try_send_request(request).await;
                    self.pool.lock().await.ones.push(sender);
                    sent
                }
            };
            let mut error = match sent {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            request = match error.take_message() {
                Some(unsent) if is_kept => unsent,
                None if is_kept => return Err(Failure::HungUp),
                // Without its source, which could quote the server and so a secret.
                _ => {
                    return Err(Refusal::failed(format!(
                        "the server gave no proper answer: {}",
                        error.into_error()
                    ))
                    .into());
                }
            };
        }
    }

    /// Returns a connection to the server, and whether it is a reused one.
    async fn sender(&self) -> Result<(Sender, bool), Refusal> {
        let mut pool = self.pool.lock().await;
        if let Some(sender) = pool.two.clone().filter(|sender| !sender.is_closed()) {
            return Ok((Sender::Two(sender), true));
        }
        pool.ones.retain(|sender| !sender.is_closed());
        // On HTTP/1 the guest has had the last response, so its connection is about to be ready.
        if let Some(at) = pool.ones.iter().position(|sender| sender.is_ready() || !self.is_h2) {
            let mut sender = pool.ones.swap_remove(at);
            if sender.ready().await.is_ok() {
                return Ok((Sender::One(sender), true));
            }
        }
        let sender = self.connect(pool.socket.take()).await?;
        if let Sender::Two(sender) = &sender {
            pool.two = Some(sender.clone());
        }
        Ok((sender, false))
    }

    async fn connect(&self, socket: Option<Socket>) -> Result<Sender, Refusal> {
        let gate = &self.guard.gate;
        let destination = self.guard.destination(!self.is_tls).await?;
        let Socket { stream, room } =
            match socket.filter(|_| destination.proxy_authorization().is_none()) {
                Some(socket) => socket,
                None => destination.dial(gate, self.is_tls || self.is_h2).await?,
            };
        let (stream, is_h2): (Box<dyn Transport>, _) = if self.is_tls {
            let secure = async {
                let mut config = gate.gateway.client().await?;
                config.alpn_protocols = ["h2", "http/1.1"][usize::from(!self.is_h2)..]
                    .iter()
                    .map(|it| Vec::from(*it))
                    .collect();
                let name = ServerName::try_from(self.guard.target.host.clone())
                    .map_err(std::io::Error::other)?;
                timeout(TIMEOUT, TlsConnector::from(Arc::new(config)).connect(name, stream)).await?
            };
            let stream = secure
                .await
                .map_err(|error| Refusal::failed(format!("TLS with the server failed: {error}")))?;
            let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            (Box::new(stream), is_h2)
        } else {
            (Box::new(stream), self.is_h2)
        };
        let failed = |error: hyper::Error| {
            Refusal::failed(format!("HTTP with the server failed: {}", root_cause(&error)))
        };
        if is_h2 {
            let mut client = http2::Builder::new(self.tasks.clone());
            client
                .initial_stream_window_size(WINDOWS[1])
                .initial_connection_window_size(MAX_STREAMS * WINDOWS[1]);
            client.max_header_list_size(4 * MAX_HEAD).max_frame_size(MAX_HEAD);
            let (sender, connection) =
                client.handshake(TokioIo::new(stream)).await.map_err(failed)?;
            self.tasks.execute(async move { (connection.await, room) });
            Ok(Sender::Two(sender))
        } else {
            let mut client = http1::Builder::new();
            client.preserve_header_case(true).max_headers(4 * MAX_HEADERS);
            let (sender, connection) =
                client.handshake(TokioIo::new(stream)).await.map_err(failed)?;
            self.tasks.execute(async move { (connection.with_upgrades().await, room) });
            Ok(Sender::One(sender))
        }
    }

    /// Rewrites a request of HTTP/2 for a server that lacks that, or a plain one for a proxy.
    async fn for_http1(&self, request: &mut Request<Body>) -> Result<(), Refusal> {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str()).to_owned();
        let target = if request.version() == Version::HTTP_2 {
            let host =
                request.uri().authority().and_then(|it| HeaderValue::try_from(it.as_str()).ok());
            let cookies: Vec<_> = request
                .headers()
                .get_all(header::COOKIE)
                .iter()
                .map(HeaderValue::as_bytes)
                .collect();
            let cookies = (cookies.len() > 1)
                .then(|| HeaderValue::from_bytes(&cookies.join(&b"; "[..])).ok())
                .flatten();
            let rest = std::mem::replace(
                request.headers_mut(),
                host.map(|it| (header::HOST, it)).into_iter().collect(),
            );
            request.headers_mut().extend(rest);
            cookies
                .into_iter()
                .for_each(|cookies| _ = request.headers_mut().insert(header::COOKIE, cookies));
            *request.version_mut() = Version::HTTP_11;
            path
        } else if let Some(authorization) = self
            .guard
            .destination(!self.is_tls)
            .await?
            .proxy_authorization()
            .filter(|_| !self.is_tls)
        {
            request.headers_mut().remove(header::PROXY_AUTHORIZATION);
            request
                .headers_mut()
                .extend(authorization.map(|it| (header::PROXY_AUTHORIZATION, it.clone())));
            format!("http://{}{path}", self.guard.target)
        } else {
            return Ok(());
        };
        *request.uri_mut() =
            Uri::try_from(target).map_err(|_| Refusal::forbidden("its target is no path"))?;
        Ok(())
    }
}
