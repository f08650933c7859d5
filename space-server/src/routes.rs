//! The native API as HTTP.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::{FromRequestParts, RawPathParams, Request},
    http::{HeaderMap, Method, StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::{self, MethodFilter},
};
use futures::{Stream, StreamExt, stream};
use hyper_util::rt::TokioIo;
use serde_json::{Map, Value, json};
use space_sandbox::{
    Error, ErrorKind,
    api::{self, Notice, Route, Served},
};

use crate::sessions::Sessions;

const MAX_BODY: usize = 16 << 20;
/// A client that is further behind misses progress and output, but never the reply.
const MAX_NOTICES: usize = 1024;

type Answer = Result<Response, Refusal>;

pub(crate) fn router(served: Served, sessions: Arc<Sessions>) -> Router {
    let mut router = Router::new();
    for route in api::ROUTES {
        let method = route
            .method
            .parse::<Method>()
            .ok()
            .and_then(|method| MethodFilter::try_from(method).ok());
        let handler =
            async move |client, path, request| perform(route, client, path, request).await;
        router = router.route(
            route.path,
            routing::on(method.expect("each route has a method of HTTP"), handler),
        );
    }
    let unknown = async |request: Request| {
        Refusal(Error::new(
            ErrorKind::Unsupported,
            format!("there is no route {} {}", request.method(), request.uri().path()),
        ))
    };
    router
        .route(api::SESSIONS, routing::post(async move |client| session(sessions, client)))
        .route(
            api::EVENTS,
            routing::get(async |Client(served)| {
                lines(served.events().map(|event| notice(event.map(|event| json!(event)))))
            }),
        )
        .route(api::CHANNEL, routing::get(channel))
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .with_state(served)
}

struct Client(Served);

impl FromRequestParts<Served> for Client {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, served: &Served) -> Result<Self, Refusal> {
        let [namespace, agent, session] =
            [api::NAMESPACE, api::AGENT, api::SESSION].map(|name| text(&parts.headers, name));
        Ok(Self(served.on_behalf(namespace.as_deref(), agent.as_deref(), session.as_deref())?))
    }
}

fn text(headers: &HeaderMap, name: &str) -> Option<String> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

async fn perform(
    route: &'static Route,
    Client(served): Client,
    path: RawPathParams,
    request: Request,
) -> Answer {
    let is_streamed =
        text(request.headers(), "accept").is_some_and(|accepted| accepted.contains(api::NOTICES));
    let invalid = |why: &str| Error::new(ErrorKind::InvalidInput, format!("the body {why}"));
    let body = axum::body::to_bytes(request.into_body(), MAX_BODY).await;
    let body = body.map_err(|error| invalid("is cut short, or over 16 MiB").caused_by(error))?;
    let mut fields: Map<String, Value> = match body.trim_ascii() {
        [] => Map::new(),
        body => serde_json::from_slice(body)
            .map_err(|error| invalid("is no JSON object").caused_by(error))?,
    };
    fields.extend(path.iter().map(|(name, value)| (name.into(), value.into())));
    if !is_streamed {
        return Ok(whole(StatusCode::OK, &served.perform(route, fields.into()).await?));
    }
    let (sender, notices) = tokio::sync::mpsc::channel(MAX_NOTICES);
    let reply = served
        .reporting_to(move |notice| drop(sender.try_send(notice)))
        .perform(route, fields.into());
    // It goes on while a client does not read, and is dropped when one hangs up.
    let (reply, handle) = futures::FutureExt::remote_handle(reply);
    tokio::spawn(reply);
    Ok(lines(stream::unfold(Some((notices, handle)), async |state| {
        let (mut notices, mut reply) = state?;
        tokio::select! {
            biased;
            Some(notice) = notices.recv() => Some((notice, Some((notices, reply)))),
            reply = &mut reply => Some((notice(reply), None)),
        }
    })))
}

fn session(sessions: Arc<Sessions>, Client(served): Client) -> Answer {
    let (id, open) = sessions.open(&served)?;
    let left = async move { (served.left().await, open) };
    Ok(lines(stream::iter([Notice::Result(id.into())]).chain(stream::pending()).take_until(left)))
}

async fn channel(Client(served): Client, path: RawPathParams, request: Request) -> Answer {
    if text(request.headers(), "upgrade").is_none_or(|protocol| protocol != api::PROTOCOL) {
        return Err(Error::new(
            ErrorKind::Incompatible,
            format!("this route upgrades to {} only", api::PROTOCOL),
        )
        .into());
    }
    let (vm, relay) = served.channel(path.iter().next().unwrap_or_default().1).await?;
    tokio::spawn(
        async move { relay(TokioIo::new(hyper::upgrade::on(request).await.ok()?)).await.ok() },
    );
    let headers = [("connection", "upgrade"), ("upgrade", api::PROTOCOL), (api::VM, &vm)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

fn notice(outcome: Result<Value, Error>) -> Notice {
    outcome.map_or_else(Notice::Error, Notice::Result)
}

fn lines(notices: impl Stream<Item = Notice> + Send + 'static) -> Response {
    let body = Body::from_stream(
        notices.map(|notice| Ok::<_, Infallible>(format!("{}\n", json!(notice)))),
    );
    ([(header::CONTENT_TYPE, api::NOTICES)], body).into_response()
}

fn whole(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], format!("{body}\n")).into_response()
}

struct Refusal(Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        use ErrorKind as Kind;
        let status = match self.0.kind() {
            Kind::InvalidInput => StatusCode::BAD_REQUEST,
            Kind::PermissionDenied | Kind::QuotaExceeded => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::AlreadyExists | Kind::Busy | Kind::Conflict | Kind::Interrupted => {
                StatusCode::CONFLICT
            }
            Kind::CommandFailed | Kind::Corrupt | Kind::Incompatible => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Kind::Unsupported => StatusCode::NOT_IMPLEMENTED,
            Kind::Unavailable | Kind::HostFull => StatusCode::SERVICE_UNAVAILABLE,
            Kind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Kind::StorageFull => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        whole(status, &json!(Notice::Error(self.0)))
    }
}
