//! Handles one HTTP request, from the policy check to the masked response.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body as _, Incoming},
    ext::ReasonPhrase,
    header::{self, HeaderValue},
    http::{request::Parts, uri::Authority},
    upgrade::OnUpgrade,
};
use space_core::{
    Attempt, Inspection, Ruling,
    judge::{self, Call, Effect},
    lock,
};
use tokio::time::timeout;

use super::{Body, Session, body, mask, mcp, swap, upstream::Failure, websocket};
use crate::{Masker, gate::MAX_REQUESTS, permit::OutboundRequest, refusal::Refusal};

const INSPECTOR_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the body of a refused request is read.
const DRAIN: Duration = Duration::from_secs(2);
const OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

struct Examined {
    /// What is to be sent, if it was read.
    body: Option<Body>,
    /// The same, decompressed.
    content: Option<Bytes>,
    /// How many inspectors have allowed it. See [`OutboundRequest`].
    inspectors: Option<usize>,
}

impl Session {
    /// Handles a request. An error means that the server closed its connection, and closes the guest's too.
    pub(super) async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> io::Result<Response<Body>> {
        let mut attempt = self.attempt.clone();
        attempt.method = Some(request.method().to_string());
        attempt.path = Some(request.uri().path().into());
        attempt.query = request.uri().query().map(Into::into);
        let (head, body) = request.into_parts();
        let waits = head.headers.contains_key(header::EXPECT);
        let mut unread = Some(body);
        let refusal = match self.fault.clone() {
            Some(refusal) => refusal,
            None => match self.forward(head, &mut unread, &mut attempt).await {
                Ok(response) => return Ok(response),
                Err(Failure::HungUp) => return Err(io::ErrorKind::ConnectionReset.into()),
                Err(Failure::Refused(refusal)) => {
                    self.guard.gate.refuse(&attempt, &refusal);
                    refusal
                }
            },
        };
        // Drain the body first: a client that is reset while sending may never read the error response.
        if let Some(mut body) = unread.filter(|_| !waits) {
            let _ = timeout(DRAIN, async { while let Some(Ok(_)) = body.frame().await {} }).await;
        }
        Ok(explain(attempt, &refusal))
    }

    async fn forward(
        &self,
        mut head: Parts,
        unread: &mut Option<Incoming>,
        attempt: &mut Attempt,
    ) -> Result<Response<Body>, Failure> {
        let guard = &self.guard;
        let gate = &self.guard.gate;
        let room = gate
            .exchanges
            .clone()
            .try_acquire_owned()
            .map_err(|_| Refusal::over_limit(MAX_REQUESTS, "open requests"))?;
        let client = head.extensions.remove::<OnUpgrade>();
        check_target(&head, &attempt.host)?;
        let is_websocket = websocket::keep_only(&mut head.headers);
        let methods = methods(&head, is_websocket);
        attempt.method = Some(methods.join(" as "));
        let too_long =
            || Refusal::new(StatusCode::URI_TOO_LONG, "its path is over 8 KiB or 256 segments");
        let mut call = Call::new(methods, head.uri.path()).ok_or_else(too_long)?;
        // An inspector's scope may be a range of addresses.
        if !gate.gateway.inspectors.is_empty()
            && gate.rules().verdict(guard.question(Some(&call))).0 == Effect::Allow
        {
            guard.destination(!attempt.tls).await?;
        }
        let Examined { body, content, inspectors } =
            self.examine(&head, unread, &mut call, attempt, is_websocket).await?;

        let wanted = swap::wanted(
            &head.headers,
            &gate.rules().swaps(guard.question(Some(&call)), attempt.tls),
        );
        let masks = gate.all_masks();
        masks.catch_up().await.map_err(Refusal::unmaskable)?;
        let is_masked = gate.rules().has_secret(guard.question(None))
            || gate.rules().has_sent_to(&attempt.host);
        let outbound = OutboundRequest {
            attempt: attempt.clone(),
            call: Some(call),
            secrets: wanted.names.clone(),
            inspectors,
            is_masked,
        };
        let permit = guard.permit(outbound, content.as_deref(), is_websocket).await?;
        let mut secrets = Vec::new();
        for name in &wanted.names {
            secrets.push((name.clone(), gate.secret(name, &attempt.host).await?));
        }
        wanted.apply(&mut head.headers, &secrets)?;
        if !secrets.is_empty() {
            let server = (attempt.host.clone(), attempt.port);
            masks.note(&server, &secrets).await.map_err(Refusal::unmaskable)?;
        }
        guard.commit(&permit)?;
        let masker = is_masked.then(|| Masker::following(&masks, &attempt.host));
        if is_masked {
            mask::prepare(&mut head.headers);
        }
        drop((secrets, content));
        let body = body
            .or_else(|| Some(unread.take()?.map_err(io::Error::other).boxed_unsync()))
            .unwrap_or_default();

        let mut response = self
            .upstream
            .send(Request::from_parts(head, body::holding(body, permit.clone())))
            .await?;
        match response.status() {
            StatusCode::UNAUTHORIZED => wanted.names.iter().for_each(|name| gate.forget(name)),
            StatusCode::SWITCHING_PROTOCOLS
                if let Some(client) = client.clone().filter(|_| is_websocket) =>
            {
                let server = hyper::upgrade::on(&mut response);
                let bridge =
                    websocket::bridge(client, server, masker.clone(), gate.clone(), permit.clone());
                *lock(&self.websocket_relay) = Some(Box::pin(bridge));
            }
            StatusCode::SWITCHING_PROTOCOLS => {
                return Err(Refusal::failed("the server switched protocols unasked").into());
            }
            _ => {}
        }
        Ok(mask::response(response, masker)?.map(|body| body::holding(body, (permit, room))))
    }

    /// Reads the body if a rule, an inspector or an approver needs it.
    async fn examine(
        &self,
        head: &Parts,
        unread: &mut Option<Incoming>,
        call: &mut Call,
        attempt: &mut Attempt,
        is_websocket: bool,
    ) -> Result<Examined, Refusal> {
        let guard = &self.guard;
        let gate = &self.guard.gate;
        let judged = |call: &Call| {
            let rules = gate.rules();
            let question = guard.question(Some(call));
            (rules.verdict(question).0, rules.inspectors(question))
        };
        let minds_tools = gate.rules().minds_tools(guard.question(Some(call)));
        let (effect, inspectors) = judged(call);
        let is_needed = minds_tools || effect != Effect::Deny && !inspectors.is_empty();
        let length = unread.as_ref().and_then(|body| body.size_hint().exact());
        let is_small =
            length.is_some_and(|length| (1..=body::MAX_INSPECTED_BODY as u64).contains(&length));
        if is_needed && is_websocket {
            return Err(Refusal::forbidden(
                "WebSocket messages cannot be checked by the tool rule or inspector that applies",
            ));
        }
        let Some(body) = unread.take_if(|_| is_needed || effect == Effect::Ask && is_small) else {
            let inspectors = (length == Some(0) && !is_websocket).then_some(0);
            call.tools = inspectors.map(|_| Vec::new());
            return Ok(Examined { body: None, content: None, inspectors });
        };
        let (sent, content) = body::read(gate, &head.headers, body).await?;
        let content = match content {
            Err(_) if !is_needed => {
                return Ok(Examined { body: Some(sent), content: None, inspectors: None });
            }
            content => content?,
        };
        let tools = mcp::tools(&content);
        let is_understood = tools.is_ok();
        call.tools = match tools {
            Err(fault) if minds_tools => {
                return Err(Refusal::forbidden(format!("a rule on tools applies, and {fault}")));
            }
            tools => tools.unwrap_or_default(),
        };
        attempt.tools = call.tools.clone().unwrap_or_default();

        let (effect, inspectors) = judged(call);
        let headers: Vec<_> =
            head.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect();
        let mut inspection = Inspection::new(
            gate.subject.namespace.as_str(),
            gate.subject.sandbox,
            attempt,
            &content,
        );
        inspection.headers = &headers;
        for inspector in inspectors.iter().filter(|_| effect != Effect::Deny) {
            let refused = |why: &str| {
                Refusal::forbidden(format!("the operator's inspector refused it: {why}"))
            };
            match timeout(INSPECTOR_TIMEOUT, inspector.inspect(&inspection)).await {
                Ok(Ok(Ruling::Allow)) => {}
                Ok(Ok(Ruling::Refuse(reason))) => return Err(refused(&reason)),
                Ok(Err(error)) => return Err(refused("it failed").because(error)),
                _ => return Err(refused("it gave no answer in time")),
            }
        }
        let inspectors = Some(if effect == Effect::Deny { 0 } else { inspectors.len() })
            .filter(|count| is_understood || *count > 0);
        Ok(Examined {
            body: Some(sent),
            content: Some(content).filter(|content| !content.is_empty()),
            inspectors,
        })
    }
}

/// Checks that `Host` and the URI authority match the host that the guest connected to.
fn check_target(head: &Parts, host: &str) -> Result<(), Refusal> {
    let path = head.uri.path();
    if head.method == Method::CONNECT || !(path.starts_with('/') || path == "*") {
        return Err(Refusal::forbidden(
            "the gateway carries no CONNECT: unset the proxy, and connect directly",
        ));
    }
    let headers = head.headers.get_all(header::HOST).iter().map(HeaderValue::as_bytes);
    for name in headers.chain(head.uri.authority().map(|it| it.as_str().as_bytes())) {
        let authority = Authority::try_from(name).ok().filter(|_| !name.contains(&b'@'));
        if authority.and_then(|it| judge::host(it.host())).is_none_or(|it| it != host) {
            let reason =
                format!("it connected to {host} and its request names {}", name.escape_ascii());
            return Err(Refusal::new(StatusCode::MISDIRECTED_REQUEST, reason));
        }
    }
    Ok(())
}

/// Every method that a server might apply: the real one, any method overrides, and `WEBSOCKET`.
fn methods(head: &Parts, is_websocket: bool) -> Vec<String> {
    let headers = OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name));
    let fields = head.uri.query().unwrap_or_default().split('&');
    let fields = fields.filter_map(|field| {
        Some(
            percent_encoding::percent_decode_str(field)
                .collect::<Vec<_>>()
                .strip_prefix(b"_method=")?
                .to_vec(),
        )
    });
    let overrides = headers.map(|value| value.as_bytes().to_vec()).chain(fields);
    let overrides =
        overrides.map(|method| String::from_utf8_lossy(method.trim_ascii()).to_uppercase());
    let mut methods = vec![head.method.to_string()];
    methods.extend(overrides.chain(is_websocket.then(|| "WEBSOCKET".into())));
    methods.dedup();
    methods
}

fn explain(mut attempt: Attempt, refusal: &Refusal) -> Response<Body> {
    attempt.query = None;
    let (verb, phrase) = match refusal.status.is_server_error() {
        true => ("could not deliver", "Not delivered by the sandbox's gateway"),
        false => ("refused", "Refused by the sandbox's gateway"),
    };
    let text = format!("The sandbox's gateway {verb} {attempt}: {}.\n", refusal.reason);
    let mut response = Response::new(Full::from(text).map_err(io::Error::other).boxed_unsync());
    *response.status_mut() = refusal.status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(
        "space-gateway",
        HeaderValue::from_static(if verb == "refused" { verb } else { "failed" }),
    );
    // Many clients show only the status line.
    response.extensions_mut().insert(ReasonPhrase::from_static(phrase.as_bytes()));
    response
}
