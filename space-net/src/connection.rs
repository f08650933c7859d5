//! Handles one guest connection: either tunnels it unchanged or intercepts it as HTTP.

use std::{
    io,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::StreamExt;
use hyper::StatusCode;
use space_core::{
    Attempt, Transport,
    judge::{self, Effect},
    lock,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::{InspectReader, InspectWriter, ReaderStream, StreamReader};

use crate::{
    Authority, Gate, MAX_CONNECTIONS,
    config::Endpoint,
    dial::Socket,
    http,
    permit::{ConnectionGuard, OutboundRequest, Permit},
    refusal::Refusal,
    sniff::{Client, Opening, Protocol},
};

const BUFFER: usize = 128 << 10;
/// If passthrough is not allowed, a client that is silent this long is assumed to await the server.
const SNIFF_TIMEOUT: Duration = Duration::from_secs(3);
/// The same where a rule expects HTTP. A client may load its trust store after it has connected.
const HTTP_SNIFF_TIMEOUT: Duration = Duration::from_secs(20);

type Tunnel = Result<(Arc<Permit>, Socket), Refusal>;

impl Gate {
    /// Serves one connection of a guest that trusts `authority`. If it ends well, `stream` is shut
    /// down before it is dropped. Dropping the future ends it.
    pub async fn carry(
        self: Arc<Self>,
        authority: &Authority,
        host: &str,
        port: u16,
        stream: impl Transport + 'static,
    ) {
        let mut attempt = Attempt::default();
        let name = space_core::judge::host(host);
        attempt.host = name.clone().unwrap_or_else(|| host.escape_default().take(256).collect());
        attempt.port = port;
        match (name, self.connections.try_acquire()) {
            (None, _) => {
                self.refuse(&attempt, &Refusal::forbidden("that is not the name of a host"))
            }
            (_, Err(_)) => {
                self.refuse(&attempt, &Refusal::over_limit(MAX_CONNECTIONS, "connections"))
            }
            (_, Ok(_room)) => match self.all_masks().catch_up().await {
                Ok(()) => serve(self.clone(), authority, attempt, Box::new(stream)).await,
                Err(error) => self.refuse(&attempt, &Refusal::unmaskable(error)),
            },
        }
    }
}

async fn serve(
    gate: Arc<Gate>,
    authority: &Authority,
    attempt: Attempt,
    stream: Box<dyn Transport>,
) {
    let target = Endpoint { host: attempt.host.clone(), port: attempt.port };
    let guard = Arc::new(ConnectionGuard::new(gate, target));
    let connection =
        Connection { guard: guard.clone(), attempt, client: Client::new(stream), early: None };
    tokio::select! {
        biased;
        () = guard.withdrawn() => {}
        () = Box::pin(connection.run(authority)) => {}
    }
}

struct Connection {
    guard: Arc<ConnectionGuard>,
    attempt: Attempt,
    client: Client,
    /// An upstream connection opened before the client sent data, for server-first protocols.
    early: Option<Tunnel>,
}

impl Connection {
    async fn run(mut self, authority: &Authority) {
        let is_web = matches!(self.attempt.port, 80 | 443);
        if !self.listen(is_web).await {
            return;
        }
        match self.client.protocol(is_web).await {
            Ok(Protocol::Other) => self.pass().await,
            Ok(Protocol::Http { is_h2 }) => {
                let socket = self.early.and_then(Result::ok).map(|(_, socket)| socket);
                http::serve(self.guard, self.attempt, self.client, is_h2, socket, None).await
            }
            Ok(Protocol::Tls { name, offers_http }) => {
                self.tls(authority, name, offers_http, is_web).await
            }
            Err(error) => {
                self.refuse(&Refusal::forbidden("cannot parse the TLS ClientHello").because(error))
            }
        }
    }

    /// Waits for the first bytes from either side, or a timeout. Returns whether the client is still there.
    async fn listen(&mut self, is_web: bool) -> bool {
        let (passes, minds_http) = {
            let rules = self.guard.gate.rules();
            let question = self.guard.question(None);
            (rules.passes(question), rules.minds_http(question))
        };
        if is_web {
            return self.client.listen().await.unwrap_or(false);
        } else if passes {
            self.early = Some(tunnel(&self.guard, &self.attempt).await);
        }
        let server = async {
            match &self.early {
                Some(Ok((_, socket))) => _ = socket.stream.tcp.peek(&mut [0]).await,
                _ => {
                    _ = timeout(
                        if minds_http { HTTP_SNIFF_TIMEOUT } else { SNIFF_TIMEOUT },
                        std::future::pending::<()>(),
                    )
                    .await
                }
            }
        };
        tokio::select! {
            biased;
            heard = self.client.listen() => heard.is_ok(),
            () = server => true,
        }
    }

    async fn tls(
        mut self,
        authority: &Authority,
        name: Option<String>,
        offers_http: Option<bool>,
        is_web: bool,
    ) {
        self.attempt.tls = true;
        self.guard.is_tls.store(true, Relaxed);
        let other_name = name.filter(|name| judge::host(name).as_ref() != Some(&self.attempt.host));
        let mut fault = other_name.as_ref().map(|name| {
            let reason = format!("it connected to {} and its TLS names {name}", self.attempt.host);
            Refusal::new(StatusCode::MISDIRECTED_REQUEST, reason)
        });
        let is_passthrough = {
            let rules = self.guard.gate.rules();
            let question = self.guard.question(None);
            let is_asked = rules.verdict(question).0 == Effect::Ask;
            // Another port of a host may be the same web server, whatever the client says that it speaks.
            let may_echo = rules.has_sent_to(question.host);
            let is_http = offers_http.unwrap_or(is_web || !is_asked || rules.minds_http(question));
            !may_echo && (rules.passes(question) || !is_http)
        };
        if fault.is_none() && is_passthrough {
            match self.take_tunnel().await {
                Ok((_permit, Socket { stream, room: _room })) => {
                    return relay(&self.guard.gate, self.client, stream).await;
                }
                // A range in a rule may have matched, and each request may still be allowed.
                Err(_)
                    if offers_http != Some(false)
                        && !self.guard.gate.rules().passes(self.guard.question(None)) => {}
                Err(refusal) => fault = Some(refusal),
            }
        }
        self.early = None;
        if let Some(refusal) = &fault {
            self.refuse(refusal);
        }

        // Terminate TLS even for a denied connection, so that the client gets an HTTP error with the reason.
        let Self { guard, attempt, client, .. } = self;
        let accept = async {
            let config =
                authority.server(vec![other_name.unwrap_or_else(|| attempt.host.clone())])?;
            TlsAcceptor::from(Arc::new(config))
                .accept_with(client, |it| it.set_buffer_limit(Some(BUFFER)))
                .await
        };
        match accept.await {
            Ok(client) => {
                let is_h2 = client.get_ref().1.alpn_protocol() == Some(b"h2");
                http::serve(guard, attempt, client, is_h2, None, fault).await
            }
            Err(error) if fault.is_none() => {
                let rule = guard.gate.rules().verdict(guard.question(None)).1;
                let refusal = Refusal::forbidden(format!(
                    "{rule}, so TLS interception was required, and it failed"
                ));
                guard.gate.refuse(&attempt, &refusal.because(error));
            }
            Err(_) => {}
        }
    }

    async fn take_tunnel(&mut self) -> Tunnel {
        match self.early.take() {
            Some(early) => early,
            None => tunnel(&self.guard, &self.attempt).await,
        }
    }

    /// Relays a protocol that is neither TLS nor HTTP. A client can disguise those, as by sending its
    /// first line in pieces, so the server's first bytes are judged too before the client gets them.
    async fn pass(mut self) {
        let (permit, Socket { stream, room: _room }) = match self.take_tunnel().await {
            Ok(tunnel) => tunnel,
            Err(refusal) => return self.refuse(&refusal),
        };
        let Self { guard, attempt, client, .. } = self;
        let opening = Mutex::new(Opening::default());
        let client = InspectReader::new(client, |bytes: &[u8]| lock(&opening).extend(bytes));
        let (answers, server) = tokio::io::split(stream);
        let answers =
            ReaderStream::with_capacity(answers, BUFFER).enumerate().map(|(at, bytes)| {
                let bytes = bytes?;
                if at == 0 && lock(&opening).is_answered_by_web_server(&bytes) {
                    guard.is_web.store(true, Relaxed);
                    guard.check(&permit).map_err(|refusal| {
                        guard.gate.refuse(&attempt, &refusal);
                        io::ErrorKind::PermissionDenied
                    })?;
                }
                io::Result::Ok(bytes)
            });
        relay(&guard.gate, client, tokio::io::join(StreamReader::new(answers), server)).await;
    }

    fn refuse(&self, refusal: &Refusal) {
        self.guard.gate.refuse(&self.attempt, refusal);
    }
}

async fn relay(
    gate: &Gate,
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    server: impl AsyncRead + AsyncWrite + Unpin,
) {
    let touch = |_: &[u8]| gate.touch();
    let mut server = InspectWriter::new(InspectReader::new(server, touch), touch);
    let _ =
        tokio::io::copy_bidirectional_with_sizes(&mut server, &mut client, BUFFER, BUFFER).await;
}

async fn tunnel(guard: &ConnectionGuard, attempt: &Attempt) -> Tunnel {
    let outbound = OutboundRequest {
        attempt: attempt.clone(),
        call: None,
        secrets: Vec::new(),
        inspectors: None,
        is_masked: false,
    };
    let permit = guard.permit(outbound, None, true).await?;
    guard.commit(&permit)?;
    Ok((permit, guard.destination(false).await?.dial(&guard.gate, true).await?))
}
