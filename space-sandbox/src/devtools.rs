//! Proxies a browser's DevTools behind a secret URL path. DevTools gives access to the
//! browser's logins and the sandbox's files, and every user of the host can reach its loopback.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::Duration,
};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http_body_util::{Either, Full};
use hyper::{
    Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONNECTION, HOST, HeaderValue},
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use space_core::{Result, lock, random};
use tokio::net::TcpStream;

use crate::{Forward, Sandbox};

/// How long a connection may stay open without sending a request's headers.
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);

/// A host address that leads to the DevTools of a sandbox's browser, until this is dropped.
#[must_use = "forwarding ends when this is dropped"]
pub struct DevTools {
    forward: Forward,
    secret: Arc<str>,
}

impl DevTools {
    pub(crate) async fn open(sandbox: Sandbox, port: u16) -> Result<Self> {
        let secret: Arc<str> = format!("{:032x}", u128::from_ne_bytes(random())).into();
        let proxy = Proxy { sandbox, port, secret: secret.clone() };
        let address = (Ipv4Addr::LOCALHOST, 0).into();
        let forward = Forward::open(address, move |client| proxy.clone().serve(client)).await?;
        Ok(Self { forward, secret })
    }

    /// `http://127.0.0.1:PORT/SECRET`. Below it are `/json/version`, and the WebSockets which that names.
    pub fn url(&self) -> String {
        format!("http://{}/{}", self.local_addr(), self.secret)
    }

    /// The address that it listens on. A request needs the secret of the [`url`](Self::url) too.
    pub fn local_addr(&self) -> SocketAddr {
        self.forward.local_addr()
    }
}

impl fmt::Debug for DevTools {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DevTools").field(&self.local_addr()).finish()
    }
}

#[derive(Clone)]
struct Proxy {
    sandbox: Sandbox,
    port: u16,
    secret: Arc<str>,
}

/// The two ends of a WebSocket, once the browser has agreed to one.
type Upgrade = Mutex<Option<(OnUpgrade, OnUpgrade)>>;

impl Proxy {
    async fn serve(self, client: TcpStream) -> Result<()> {
        client.set_nodelay(true)?;
        let address = client.local_addr()?;
        let upgrade = Upgrade::default();
        let service = service_fn(|request| self.answer(request, address, &upgrade));
        let mut server = hyper::server::conn::http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT);
        let connection = server.serve_connection(TokioIo::new(client), service);
        connection.with_upgrades().await.map_err(io::Error::other)?;
        let Some((client, browser)) = lock(&upgrade).take() else { return Ok(()) };
        let (client, browser) = tokio::try_join!(client, browser).map_err(io::Error::other)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(browser))
            .await?;
        Ok(())
    }

    /// What follows the secret in a request's target.
    fn below<'a>(&self, target: &'a str) -> Option<&'a str> {
        let (secret, rest) = target.strip_prefix('/')?.split_at_checked(self.secret.len())?;
        verify_slices_are_equal(secret.as_bytes(), self.secret.as_bytes()).ok()?;
        Some(rest).filter(|rest| rest.starts_with('/'))
    }

    async fn answer(
        &self,
        mut request: Request<Incoming>,
        address: SocketAddr,
        upgrade: &Upgrade,
    ) -> io::Result<Response<Either<Incoming, Full<Bytes>>>> {
        let target = request.uri().path_and_query().and_then(|it| self.below(it.as_str()));
        let Some(target) = target.and_then(|it| it.parse().ok()) else {
            let mut refusal =
                Response::new(Either::Right("Use the whole URL, with its secret.\n".into()));
            *refusal.status_mut() = StatusCode::FORBIDDEN;
            refusal.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            return Ok(refusal);
        };
        *request.uri_mut() = target;
        // Chromium puts this header, as it is, at the start of the WebSocket addresses that it gives.
        let host = format!("{address}/{}", self.secret).parse().map_err(io::Error::other)?;
        request.headers_mut().insert(HOST, host);
        let client = hyper::upgrade::on(&mut request);
        let browser = TokioIo::new(self.sandbox.connect(self.port).await?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(browser).await.map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *lock(upgrade) = Some((client, hyper::upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }
}
