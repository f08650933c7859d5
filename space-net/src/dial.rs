//! How the host reaches a server: by the operator's route, through a proxy, or directly.

use std::{io, net::IpAddr, time::Duration};

use futures::future::select_ok;
use hyper::{Uri, header::HeaderValue};
use hyper_util::client::proxy::matcher::Intercept;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::OwnedSemaphorePermit,
    time::{sleep, timeout},
};

use crate::{
    Gate, Gateway, MAX_CONNECTIONS, address, config::Endpoint, gateway::Settings, lease::Leased,
    refusal::Refusal,
};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
/// Delay between connection attempts to successive addresses (Happy Eyeballs).
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;
const MAX_PROXY_HEAD: usize = 16 << 10;

/// How one server is reached. The addresses that were checked are the ones that are dialled.
#[derive(Debug)]
pub(crate) struct Destination {
    target: Endpoint,
    route: Option<Endpoint>,
    proxy: Option<Intercept>,
    addresses: Vec<IpAddr>,
    /// The addresses for policy checks, with IPv4-mapped and NAT64 addresses converted to IPv4.
    pub(crate) real: Vec<IpAddr>,
}

pub(crate) struct Socket {
    pub(crate) stream: Leased,
    /// Counts it against the sandbox's limit.
    pub(crate) room: OwnedSemaphorePermit,
}

async fn within<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(TIMEOUT, work).await?
}

async fn resolve(gateway: &Gateway, host: &str) -> io::Result<Vec<IpAddr>> {
    gateway.check_lease()?;
    match host.parse() {
        Ok(address) => Ok(vec![address]),
        Err(_) => within(gateway.dialer.resolve(host)).await,
    }
}

impl Destination {
    /// This looks the name up, so policy must have permitted it.
    pub(crate) async fn find(
        gate: &Gate,
        target: Endpoint,
        is_plain_http: bool,
    ) -> Result<Self, Refusal> {
        let settings = gate.rules().settings;
        let route = settings.network.upstream.hosts.get(&target).cloned();
        let uri =
            format!("{}://{target}", if is_plain_http { "http" } else { "https" }).parse::<Uri>();
        let proxy =
            uri.ok().filter(|_| route.is_none()).and_then(|uri| settings.proxies.intercept(&uri));
        let addresses = match route {
            Some(_) => Vec::new(),
            None => match resolve(&gate.gateway, &target.host).await {
                Err(_) if proxy.is_some() && settings.network.upstream.proxy_resolves => Vec::new(),
                Err(error) => {
                    return Err(Refusal::failed(format!("the name {} is not found", target.host))
                        .because(error));
                }
                Ok(addresses) => addresses,
            },
        };
        let real = addresses.iter().copied().map(address::real).collect();
        let way = Self { target, route, proxy, addresses, real };
        way.check(&settings).map(|()| way)
    }

    pub(crate) fn check(&self, settings: &Settings) -> Result<(), Refusal> {
        let upstream = &settings.network.upstream;
        let is_open = |it: &&IpAddr| {
            address::is_public(**it) || upstream.private.iter().any(|range| range.0.contains(*it))
        };
        match self.real.iter().find(|address| !is_open(address)) {
            Some(address) => Err(Refusal::forbidden(format!(
                "{} is at a private, local or metadata address, which only the operator can route",
                self.target.host
            ))
            .because(address)),
            None if upstream.hosts.get(&self.target) != self.route.as_ref() => {
                Err(Refusal::failed("the operator has changed its route"))
            }
            None => Ok(()),
        }
    }

    /// `None` without a proxy. Otherwise its `Proxy-Authorization` value, if it has one.
    pub(crate) fn proxy_authorization(&self) -> Option<Option<&HeaderValue>> {
        self.proxy.as_ref().map(Intercept::basic_auth)
    }

    /// Without `tunnel`, a connection to a proxy is for plain HTTP requests to it.
    pub(crate) async fn dial(&self, gate: &Gate, tunnel: bool) -> Result<Socket, Refusal> {
        let room = gate.sockets.clone().try_acquire_owned();
        let room = room.map_err(|_| Refusal::over_limit(MAX_CONNECTIONS, "connections"))?;
        let stream = within(self.connect(&gate.gateway, tunnel)).await.map_err(|error| {
            let through = if self.proxy.is_some() { " through the proxy" } else { "" };
            Refusal::failed(format!("{} cannot be reached{through}: {error}", self.target))
        })?;
        Ok(Socket { stream, room })
    }

    async fn connect(&self, gateway: &Gateway, tunnel: bool) -> io::Result<Leased> {
        let (addresses, port) = match (&self.route, self.proxy.as_ref().map(Intercept::uri)) {
            (Some(route), _) => (resolve(gateway, &route.host).await?, route.port),
            (_, Some(proxy)) if proxy.scheme_str() != Some("http") => {
                return Err(io::Error::other("only an http:// proxy is supported"));
            }
            (_, Some(proxy)) => {
                let host = proxy.host().unwrap_or_default().trim_matches(['[', ']']);
                (resolve(gateway, host).await?, proxy.port_u16().unwrap_or(80))
            }
            (None, None) => (self.addresses.clone(), self.target.port),
        };
        if addresses.is_empty() {
            return Err(io::Error::other("it has no address"));
        }
        // Both families are tried early, however many addresses the first has.
        let (mut first, other): (Vec<_>, Vec<_>) =
            addresses.iter().partition(|it| it.is_ipv4() == addresses[0].is_ipv4());
        first.splice(1..1, other.into_iter().take(MAX_ADDRESSES / 2));
        let attempts =
            first.into_iter().take(MAX_ADDRESSES).zip(0..).map(|(address, n): (IpAddr, u32)| {
                Box::pin(async move {
                    if n > 0 {
                        sleep(STAGGER * n).await;
                    }
                    gateway.check_lease()?;
                    gateway.dialer.connect((address, port).into()).await
                })
            });
        let tcp = select_ok(attempts.collect::<Vec<_>>()).await?.0;
        tcp.set_nodelay(true)?;
        let mut stream = Leased { tcp, lease: gateway.lease.clone() };
        if let Some(authorization) = self.proxy_authorization().filter(|_| tunnel) {
            self.tunnel(&mut stream, authorization).await?;
        }
        Ok(stream)
    }

    /// Sends `CONNECT`. Reads the reply byte by byte, to avoid consuming the server data that follows.
    async fn tunnel(
        &self,
        proxy: &mut Leased,
        authorization: Option<&HeaderValue>,
    ) -> io::Result<()> {
        let authorization = authorization.and_then(|value| value.to_str().ok());
        let authorization =
            authorization.map_or(String::new(), |it| format!("Proxy-Authorization: {it}\r\n"));
        let request =
            format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n{authorization}\r\n", self.target);
        proxy.write_all(request.as_bytes()).await?;
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_HEAD {
            head.push(proxy.read_u8().await?);
        }
        match head.get(9..12).unwrap_or_default() {
            [b'2', ..] if head.len() < MAX_PROXY_HEAD => Ok(()),
            status => Err(io::Error::other(format!("it answered {}", status.escape_ascii()))),
        }
    }
}
