//! Authentication, authorization and rate limiting for every request.

use std::{collections::BTreeMap, io, time::Instant};

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    response::Response,
};
use futures::{StreamExt, stream};
use space_api::http;
use space_sandbox::{
    Error, ErrorKind, Result, Role,
    serve::{Scope, Served},
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    admission::Ticket,
    call::{Call, lapsed},
    e2b, ports,
    route::{Need, Route},
    shared::Shared,
};

/// Past this many, the keys that have been quiet for a second are forgotten.
const MAX_RATES: usize = 10_000;
/// The body size limit for routes that need only the viewer role.
const MAX_VIEWER_BODY: usize = 64 << 10;

/// The identity given to a request that has no key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Keyless {
    Nobody,
    /// The runtime's own user, as only that can open the home's socket.
    Owner,
}

pub(crate) async fn serve(
    server: Shared,
    keyless: Keyless,
    route: &Route,
    path: BTreeMap<String, String>,
    request: Request,
) -> Response {
    let began = Instant::now();
    let state = server.state.clone();
    let (head, body) = request.into_parts();
    let work = (!route.is_endless).then(|| state.work.token());
    let mut call = Call { served: server.served.clone(), server, path, head, body: body.into() };
    if route.need == Need::Key(Role::Viewer) {
        call.server.max_body = call.server.max_body.min(MAX_VIEWER_BODY);
    }
    // The home's own user needs no key, and can end a control plane whose database is away.
    let is_keyless = route.need == Need::Nothing || keyless == Keyless::Owner;
    let fresh = if is_keyless { Ok(()) } else { call.served.refresh().await };
    let is_anonymous =
        route.need == Need::Port && ports::is_named(&call) && ports::token(&call).is_none();
    let visitor = match call.server.public_ports.as_ref().filter(|_| is_anonymous) {
        Some(ports) => ports.visitor(&call).await,
        None => None,
    };
    let is_visitor = visitor.is_some();
    let identified = fresh.and_then(|()| match visitor {
        Some(visitor) => Ok(visitor),
        None => identify(&mut call, route.need, keyless),
    });
    let identified = identified.map(|served| call.served = served);
    let served = call.served.clone();
    let mut namespace = String::new();
    if identified.is_ok() && route.need != Need::Nothing {
        namespace = served.namespace().into();
        call.head.extensions.get().into_iter().filter(|_| !is_visitor).for_each(Ticket::keep);
    }
    let answer = match identified.and_then(|()| admit(&call, route, keyless)) {
        Ok(()) => tokio::select! {
            biased;
            answer = (route.handler)(call) => answer,
            () = served.lapsed() => Err(lapsed().into()),
        },
        Err(error) => Err(error.into()),
    };
    let status = answer.as_ref().map_or_else(|it| it.status(route.error_format), Response::status);
    if let Some(refusal) = answer.as_ref().err().filter(|_| status.as_u16() == 500) {
        tracing::warn!(route = route.path, error = %refusal.error, "a request failed");
    }
    tracing::debug!(route.method, route.path, namespace, key = ?served.key(), %status);
    state.counters.count(
        namespace,
        format!("{} {}", route.method, route.path),
        status,
        began.elapsed(),
    );
    let response = answer.unwrap_or_else(|refusal| refusal.render(route.error_format));
    // Only a guest's response can have a known length and still be on its way.
    let is_whole = |body: &Body| {
        body.is_end_stream() || body.size_hint().exact().is_some() && route.need != Need::Port
    };
    response.map(|body| if is_whole(&body) { body } else { while_valid(body, served, work) })
}

/// Breaks a streamed body off when its key or token lapses.
fn while_valid(body: Body, served: Served, work: Option<TaskTrackerToken>) -> Body {
    let lapse = Box::pin(async move { (served.lapsed().await, work) });
    Body::from_stream(stream::unfold(Some((body.into_data_stream(), lapse)), async |state| {
        let (mut body, mut lapse) = state?;
        tokio::select! {
            biased;
            _ = &mut lapse => Some((Err(lapsed().into()), None)),
            data = body.next() => Some((data?.map_err(io::Error::other), Some((body, lapse)))),
        }
    }))
}

/// Authenticates the request, and gives the runtime as that identity may use it.
fn identify(call: &mut Call, need: Need, keyless: Keyless) -> Result<Served> {
    Ok(match need {
        Need::Nothing => call.served.clone(),
        Need::Key(_) => by_key(call, keyless)?,
        Need::Guest => {
            let sandbox = ports::addressee(&call.head).map(|(sandbox, _)| sandbox);
            call.path.extend(sandbox.map(|sandbox| ("sandbox".into(), sandbox)));
            let seen = &call.server.state.guest_tokens;
            let token = match call.header(e2b::ACCESS_TOKEN) {
                Some(token) => token.into(),
                None => {
                    let (sandbox, token) = seen.signer(call)?;
                    call.path.insert("sandbox".into(), sandbox);
                    token
                }
            };
            let served = by_token(call, &token, |scope| scope == Scope::Guest)?;
            seen.add(served.namespace(), call.part("sandbox"), &token);
            served
        }
        Need::Port => match ports::token(call) {
            Some(token) => by_token(call, &token, |scope| ports::is_within(call, scope))?,
            None => by_key(call, keyless)?,
        },
    })
}

fn by_key(call: &Call, keyless: Keyless) -> Result<Served> {
    let bearer = call.header("authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let served = match call.header("x-api-key").or(bearer.map(|(_, key)| key)) {
        Some(key) => call.served.with_key(key.trim())?,
        None if keyless == Keyless::Owner => call.served.clone(),
        None => {
            return Err(Error::new(ErrorKind::Unauthenticated, "the request has no key")
                .with_remedy("send one from `space key create` as `Authorization: Bearer KEY`, or set SPACE_KEY for `space`"));
        }
    };
    let [namespace, agent, session, role] =
        [http::NAMESPACE, http::AGENT, http::SESSION, http::ROLE].map(|name| call.header(name));
    served.on_behalf(namespace, agent, session, role)
}

fn by_token(call: &Call, token: &str, is_enough: impl Fn(Scope) -> bool) -> Result<Served> {
    let (served, sandbox, scope) = call.served.with_token(token)?;
    match call.part("sandbox") == sandbox.to_string() && is_enough(scope) {
        true => Ok(served),
        false => Err(Error::new(
            ErrorKind::Unauthenticated,
            "the token is not valid for this sandbox or port",
        )
        .with_remedy("name its sandbox by id, and its port")),
    }
}

fn admit(call: &Call, route: &Route, keyless: Keyless) -> Result<()> {
    call.served.require(match route.need {
        Need::Nothing => return Ok(()),
        Need::Key(role) => role,
        Need::Guest | Need::Port => Role::Agent,
    })?;
    if keyless == Keyless::Owner || call.served.is_node() {
        Ok(())
    } else if call.server.state.draining.is_cancelled() && !route.helps_to_drain {
        Err(Error::new(ErrorKind::Unavailable, "the server is shutting down"))
    } else {
        let limited = |_| Error::new(ErrorKind::RateLimited, "the key has made too many requests");
        let rate = &call.server.rate;
        if rate.len() > MAX_RATES {
            rate.retain_recent();
        }
        rate.check_key(&(call.served.namespace().into(), call.served.key())).map_err(limited)
    }
}
