//! One connection of a guest: it passes untouched, or is opened as HTTP.

use std::{sync::Arc, time::Duration};

use hyper::StatusCode;
use space_core::{
    Attempt, Transport,
    judge::{self, Effect},
};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::io::{InspectReader, InspectWriter};

use crate::{
    Authority, Gate,
    config::Endpoint,
    dial::Socket,
    http,
    permit::{Errand, Permit, Warden},
    refusal::Refusal,
    sniff::{Client, Speech},
};

const BUFFER: usize = 128 << 10;
/// A client that is silent this long, on a port that cannot pass unseen, is waiting for the server.
const SILENCE: Duration = Duration::from_secs(3);
/// The same where a rule expects HTTP. A client may load its trust store after it has connected.
const LONG_SILENCE: Duration = Duration::from_secs(20);

type Tunnel = Result<(Arc<Permit>, Socket), Refusal>;

pub(crate) async fn carry(
    gate: Arc<Gate>,
    authority: &Authority,
    attempt: Attempt,
    stream: Box<dyn Transport>,
) {
    let target = Endpoint { host: attempt.host.clone(), port: attempt.port };
    let warden = Arc::new(Warden::new(gate, target));
    let connection =
        Connection { warden: warden.clone(), attempt, client: Client::new(stream), early: None };
    tokio::select! {
        biased;
        () = warden.withdrawn() => {}
        () = Box::pin(connection.run(authority)) => {}
    }
}

struct Connection {
    warden: Arc<Warden>,
    attempt: Attempt,
    client: Client,
    /// Made before the client spoke, in case the server speaks first.
    early: Option<Tunnel>,
}

impl Connection {
    async fn run(mut self, authority: &Authority) {
        let is_web = matches!(self.attempt.port, 80 | 443);
        if !self.listen(is_web).await {
            return;
        }
        match self.client.speech(is_web).await {
            Ok(Speech::Other) => self.pass().await,
            Ok(Speech::Http { is_h2 }) => {
                let socket = self.early.and_then(Result::ok).map(|(_, socket)| socket);
                http::serve(self.warden, self.attempt, self.client, is_h2, socket, None).await
            }
            Ok(Speech::Tls { name, offers_http }) => {
                self.tls(authority, name, offers_http, is_web).await
            }
            Err(error) => {
                self.refuse(&Refusal::forbidden("its TLS greeting cannot be read").because(error))
            }
        }
    }

    /// Waits until it is known who speaks first. Says whether the client is still there.
    async fn listen(&mut self, is_web: bool) -> bool {
        let (passes, minds_http) = {
            let (rules, question) = (self.warden.gate.rules(), self.warden.question(None));
            (rules.passes(question), rules.minds_http(question))
        };
        if is_web {
            return self.client.listen().await.unwrap_or(false);
        } else if passes {
            self.early = Some(tunnel(&self.warden, &self.attempt).await);
        }
        let server = async {
            match &self.early {
                Some(Ok((_, socket))) => _ = socket.stream.tcp.peek(&mut [0]).await,
                _ => {
                    _ = timeout(
                        if minds_http { LONG_SILENCE } else { SILENCE },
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
        self.warden.is_tls.store(true, std::sync::atomic::Ordering::Relaxed);
        let other_name = name.filter(|name| judge::host(name).as_ref() != Some(&self.attempt.host));
        let mut fault = other_name.as_ref().map(|name| {
            let reason = format!("it connected to {} and its TLS names {name}", self.attempt.host);
            Refusal::new(StatusCode::MISDIRECTED_REQUEST, reason)
        });
        let stays_shut = {
            let (rules, question) = (self.warden.gate.rules(), self.warden.question(None));
            let is_asked = rules.verdict(question).0 == Effect::Ask;
            // Another port of a host may be the same web server.
            let may_echo = offers_http == Some(true) && rules.has_sent_to(question.host);
            rules.passes(question) && !may_echo
                || !offers_http.unwrap_or(is_web || !is_asked || rules.minds_http(question))
        };
        if fault.is_none() && stays_shut {
            match self.take_tunnel().await {
                Ok(tunnel) => return self.relay(tunnel).await,
                // A range in a rule may have matched, and each request may still be allowed.
                Err(_)
                    if offers_http != Some(false)
                        && !self.warden.gate.rules().passes(self.warden.question(None)) => {}
                Err(refusal) => fault = Some(refusal),
            }
        }
        self.early = None;
        if let Some(refusal) = &fault {
            self.refuse(refusal);
        }

        // What is refused is opened too, so that the client can be told why.
        let Self { warden, attempt, client, .. } = self;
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
                http::serve(warden, attempt, client, is_h2, None, fault).await
            }
            Err(error) if fault.is_none() => {
                let rule = warden.gate.rules().verdict(warden.question(None)).1;
                let refusal = Refusal::forbidden(format!(
                    "{rule}, so its TLS had to be opened, which failed"
                ));
                warden.gate.refuse(&attempt, &refusal.because(error));
            }
            Err(_) => {}
        }
    }

    async fn take_tunnel(&mut self) -> Tunnel {
        match self.early.take() {
            Some(early) => early,
            None => tunnel(&self.warden, &self.attempt).await,
        }
    }

    async fn pass(mut self) {
        match self.take_tunnel().await {
            Ok(tunnel) => self.relay(tunnel).await,
            Err(refusal) => self.refuse(&refusal),
        }
    }

    async fn relay(mut self, (_permit, Socket { stream, room: _room }): (Arc<Permit>, Socket)) {
        let touch = |_: &[u8]| self.warden.gate.touch();
        let mut server = InspectWriter::new(InspectReader::new(stream, touch), touch);
        let _ =
            tokio::io::copy_bidirectional_with_sizes(&mut server, &mut self.client, BUFFER, BUFFER)
                .await;
    }

    fn refuse(&self, refusal: &Refusal) {
        self.warden.gate.refuse(&self.attempt, refusal);
    }
}

async fn tunnel(warden: &Warden, attempt: &Attempt) -> Tunnel {
    let errand = Errand {
        attempt: attempt.clone(),
        call: None,
        secrets: Vec::new(),
        inspectors: None,
        is_masked: false,
    };
    let permit = warden.permit(errand, None, true).await?;
    warden.commit(&permit)?;
    Ok((permit, warden.way(false).await?.dial(&warden.gate, true).await?))
}
