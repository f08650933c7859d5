//! HTTP and WebSockets to a port of a sandbox, which is named by the path, the host or E2B's headers.

use std::collections::BTreeMap;

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, HeaderValue, Method, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use space_sandbox::{Error, ErrorKind, SandboxId, serve::Scope};

use crate::{
    call::{Answer, Call, invalid},
    e2b::{self, interpreter},
    listen::Secure,
    refusal::{ErrorFormat, Refusal},
    route::{Need, Route},
};

/// The header, the query parameter and the cookie.
const TOKEN: &str = "space-token";
const PATH: &str = "/v1/sandboxes/{sandbox}/ports/{port}/";

pub(crate) fn routes() -> Vec<Route> {
    let route = |path| Route::new("*", path, Need::Port, forward);
    vec![route(PATH.to_owned()), route(format!("{PATH}{{*rest}}"))]
}

/// The route of any request that [`named`] finds a port in.
pub(crate) fn by_name() -> Route {
    Route::new("*", "{port}-{sandbox}", Need::Port, forward).with_error_format(ErrorFormat::E2b)
}

/// The sandbox and port in a host name such as `8080-sb-ID.example.test`.
fn in_host(headers: &HeaderMap, uri: &axum::http::Uri) -> Option<(String, String)> {
    let host = uri.host().or_else(|| headers.get(header::HOST)?.to_str().ok())?.to_lowercase();
    let (port, sandbox) = host.split(['.', ':']).next()?.split_once('-')?;
    (port.parse::<u16>().is_ok() && sandbox.parse::<SandboxId>().is_ok())
        .then(|| (sandbox.into(), port.into()))
}

fn target(headers: &HeaderMap, uri: &axum::http::Uri) -> Option<(String, String)> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.to_owned());
    in_host(headers, uri).or_else(|| text("e2b-sandbox-id").zip(text("e2b-sandbox-port")))
}

/// The sandbox and the port that a request is for, apart from its path.
pub(crate) fn addressee(head: &Parts) -> Option<(String, String)> {
    target(&head.headers, &head.uri)
}

/// The port of E2B's daemon is not in the guest: this server answers for it.
pub(crate) fn named(request: &Request) -> Option<BTreeMap<String, String>> {
    let (sandbox, port) =
        target(request.headers(), request.uri()).filter(|it| it.1 != e2b::ENVD)?;
    Some([("sandbox".into(), sandbox), ("port".into(), port)].into())
}

fn cookies(call: &Call) -> impl Iterator<Item = &str> {
    let headers = call.head.headers.get_all(header::COOKIE).into_iter();
    headers
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(';'))
        .map(str::trim)
}

fn value_of_token(pair: &str) -> Option<&str> {
    pair.strip_prefix(TOKEN)?.strip_prefix('=')
}

/// Only a port with a host name of its own is an origin of its own, and can have a cookie.
fn has_own_host(call: &Call) -> bool {
    in_host(&call.head.headers, &call.head.uri).is_some_and(|(_, port)| port != e2b::ENVD)
}

/// To a browser all these hosts are one site, so it sends the cookie for another sandbox's page too.
fn may_use_cookie(call: &Call) -> bool {
    let host = call.head.uri.authority().map(|host| host.as_str()).or(call.header("host"));
    let is_own = |origin: &str| origin.split_once("://").map(|(_, host)| host) == host;
    let is_embedded = call.header("sec-fetch-site") == Some("same-site")
        && call.header("sec-fetch-dest") != Some("document");
    has_own_host(call) && call.header("origin").is_none_or(is_own) && !is_embedded
}

/// Moves a browser's token from the address, where the page could read it, to a cookie.
fn keep_token(call: &Call) -> Option<Response> {
    let is_page = call.head.method == Method::GET && call.header("upgrade").is_none();
    let token = call
        .query(TOKEN)
        .filter(|it| is_page && has_own_host(call) && Some(it) == token(call).as_ref())?;
    let secure = call.head.extensions.get::<Secure>().map_or("", |_| "; Secure");
    let cookie = format!("{TOKEN}={token}; Path=/; HttpOnly; SameSite=Lax{secure}");
    // Two slashes would lead to another host.
    let location = format!("/{}", path(call).trim_start_matches(['/', '\\']));
    let headers = [(header::SET_COOKIE, cookie), (header::LOCATION, location)];
    Some((StatusCode::SEE_OTHER, headers).into_response())
}

pub(crate) fn is_named(call: &Call) -> bool {
    addressee(&call.head).is_some_and(|(_, port)| port != e2b::ENVD)
}

fn is_for_interpreter(call: &Call) -> bool {
    call.part("port") == interpreter::PORT.to_string()
}

pub(crate) fn token(call: &Call) -> Option<String> {
    let full = call.header(e2b::ACCESS_TOKEN).filter(|_| is_for_interpreter(call));
    let header = full.or(call.header(TOKEN)).or(call.header(e2b::TRAFFIC_TOKEN));
    let cookie = || cookies(call).find_map(value_of_token).filter(|_| may_use_cookie(call));
    header.map(String::from).or_else(|| call.query(TOKEN)).or_else(|| cookie().map(String::from))
}

pub(crate) fn is_within(call: &Call, scope: Scope) -> bool {
    let port = call.part("port").parse();
    match scope {
        Scope::Port(own) => port == Ok(own),
        // A token for a web app is handed to its visitors, and must not run code.
        Scope::Ports if port == Ok(interpreter::PORT) => interpreter::is_harmless(&path(call)),
        Scope::Ports | Scope::Guest => true,
    }
}

/// What the guest is asked for, as it was written, but for the token.
fn path(call: &Call) -> String {
    let uri = &call.head.uri;
    let skipped = if is_named(call) { 1 } else { PATH.matches('/').count() };
    let path = uri.path().splitn(skipped + 1, '/').nth(skipped).unwrap_or_default();
    let query = uri.query().into_iter().flat_map(|query| query.split('&'));
    match Vec::from_iter(query.filter(|pair| value_of_token(pair).is_none())) {
        query if query.is_empty() => format!("/{path}"),
        query => format!("/{path}?{}", query.join("&")),
    }
}

fn drop_hop_headers(headers: &mut HeaderMap) {
    let names =
        ["keep-alive", "proxy-authorization", "proxy-connection", "te", "transfer-encoding"];
    names.into_iter().for_each(|name| _ = headers.remove(name));
    if !headers.contains_key(header::UPGRADE) {
        headers.remove(header::CONNECTION);
    }
}

/// The headers to forward, without this server's keys and tokens.
fn headers(call: &Call) -> HeaderMap {
    let mut headers = call.head.headers.clone();
    let is_ours = |name: &str| {
        name.starts_with("e2b-") || name.starts_with("space-") || name == header::COOKIE
    };
    // An app may have credentials of its own, in the same headers. Ours are known by being valid.
    let is_credential = |value: &HeaderValue| {
        let word = value.to_str().unwrap_or_default().split_whitespace().last().unwrap_or_default();
        call.server.served.with_key(word).is_ok() || call.server.served.with_token(word).is_ok()
    };
    for (name, value) in &call.head.headers {
        let may_hold = ["authorization", "x-api-key", e2b::ACCESS_TOKEN].contains(&name.as_str());
        let tells = name == header::REFERER && value.to_str().is_ok_and(|it| it.contains(TOKEN));
        if is_ours(name.as_str()) || tells || may_hold && is_credential(value) {
            headers.remove(name);
        }
    }
    let cookies =
        Vec::from_iter(cookies(call).filter(|it| value_of_token(it).is_none())).join("; ");
    let host = call.head.uri.authority().map_or("localhost", |host| host.as_str());
    headers.extend(
        cookies.parse().ok().filter(|_| !cookies.is_empty()).map(|it| (header::COOKIE, it)),
    );
    if let Ok(host) = host.parse() {
        headers.entry(header::HOST).or_insert(host);
    }
    drop_hop_headers(&mut headers);
    headers
}

fn bad_gateway(error: Error) -> Refusal {
    match error.kind() {
        ErrorKind::Unavailable => Refusal::from(error).with_status(StatusCode::BAD_GATEWAY),
        _ => error.into(),
    }
}

async fn forward(mut call: Call) -> Answer {
    let port = call.part("port").parse().map_err(|_| invalid("a port is a number up to 65535"))?;
    if let Some(redirect) = keep_token(&call) {
        return Ok(redirect);
    }
    let is_code = port == interpreter::PORT && is_named(&call);
    let guest =
        if is_code { e2b::guest(&call).await? } else { e2b::resume_for_traffic(&call).await? };
    let sandbox = &guest.sandbox;
    let stream = match sandbox.connect(port).await {
        Err(error) if is_code && error.kind() == ErrorKind::Unavailable => {
            interpreter::start(&guest).await?;
            sandbox.connect(port).await
        }
        stream => stream,
    };
    let broken = |error| {
        let message = format!("port {port} does not answer in HTTP");
        bad_gateway(Error::new(ErrorKind::Unavailable, message).caused_by(error))
    };
    let stream = TokioIo::new(stream.map_err(bad_gateway)?);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(stream).await.map_err(broken)?;
    tokio::spawn(connection.with_upgrades());

    let mut request = Request::new(call.take_body());
    *request.uri_mut() = path(&call).parse().map_err(|_| invalid("that is not a path"))?;
    (*request.method_mut(), *request.headers_mut()) = (call.head.method.clone(), headers(&call));
    let mut response = sender.send_request(request).await.map_err(broken)?;

    let headers = response.headers_mut();
    drop_hop_headers(headers);
    if !has_own_host(&call) {
        // It would let one guest's script see the requests for every other.
        headers.remove("service-worker-allowed");
    }
    if headers
        .get_all(header::SET_COOKIE)
        .iter()
        .any(|it| it.as_bytes().starts_with(TOKEN.as_bytes()))
    {
        headers.remove(header::SET_COOKIE);
    }
    let outer = call.head.extensions.remove::<OnUpgrade>();
    if let Some(outer) = outer.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        let inner = hyper::upgrade::on(&mut response);
        let join = async {
            let (outer, inner) = tokio::try_join!(outer, inner).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(outer), &mut TokioIo::new(inner))
                .await
                .ok()
        };
        tokio::spawn(async move {
            tokio::select! {
                _ = join => {}
                () = call.served.lapsed() => {}
            }
        });
    }
    *response.version_mut() = Default::default();
    Ok(response.map(Body::new))
}
