//! Connect RPC in JSON, which is how the SDKs call E2B's daemon.

use std::{convert::Infallible, io, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use base64::prelude::*;
use bytes::{BufMut, Bytes};
use futures::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use space_sandbox::{Error, ErrorKind as Kind, Result};
use tokio::time::Instant;
use tokio_util::codec::LengthDelimitedCodec;

use crate::{
    call::{Answer, Call, invalid},
    refusal::Dialect,
    route::{Need, Route},
};

/// The flag of a stream's last envelope.
const END: u8 = 2;
/// Proxies end a response that is silent for long.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) fn route<F: Future<Output = Answer> + Send + 'static>(
    path: &'static str,
    dialect: Dialect,
    handler: fn(Call) -> F,
) -> Route {
    Route::new("POST", path, Need::Guest, handler).speaking(dialect)
}

pub(crate) fn failure(error: &Error) -> Value {
    let code = match error.kind() {
        Kind::InvalidInput => "invalid_argument",
        Kind::Unauthenticated => "unauthenticated",
        Kind::PermissionDenied => "permission_denied",
        Kind::NotFound => "not_found",
        Kind::AlreadyExists => "already_exists",
        Kind::RateLimited | Kind::QuotaExceeded => "resource_exhausted",
        Kind::TimedOut => "deadline_exceeded",
        Kind::Unsupported => "unimplemented",
        Kind::Unavailable | Kind::Interrupted | Kind::VmFailed => "unavailable",
        _ => "internal",
    };
    json!({ "code": code, "message": error.to_string() })
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let (text, mut envelope) = (message.to_string(), vec![flags]);
    envelope.put_u32(text.len().try_into().expect("a message is small"));
    envelope.extend(text.as_bytes());
    envelope.into()
}

/// A response of these messages, up to the first error.
pub(crate) fn stream(messages: impl Stream<Item = Result<Value>> + Send + 'static) -> Response {
    let envelopes = stream::unfold(Some(messages.boxed()), async |messages| {
        let mut messages = messages?;
        Some(match messages.next().await {
            Some(Ok(message)) => (envelope(0, &message), Some(messages)),
            Some(Err(error)) => (envelope(END, &json!({ "error": failure(&error) })), None),
            None => (envelope(END, &json!({})), None),
        })
    });
    let body = Body::from_stream(envelopes.map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, "application/connect+json")], body).into_response()
}

/// As [`stream`], with `keepalive` in each long silence, and an end at the client's timeout.
pub(super) fn lasting(
    call: &Call,
    keepalive: Value,
    messages: impl Stream<Item = Result<Value>> + Send + 'static,
) -> Response {
    let deadline = timeout(call).and_then(|timeout| Instant::now().checked_add(timeout));
    stream(stream::unfold(
        (messages.boxed(), keepalive),
        move |(mut messages, keepalive)| async move {
            let until = deadline.into_iter().fold(Instant::now() + KEEPALIVE, Instant::min);
            let message = match tokio::time::timeout_at(until, messages.next()).await {
                Ok(message) => message?,
                Err(_) if Some(until) == deadline => Err(timed_out()),
                Err(_) => Ok(keepalive.clone()),
            };
            Some((message, (messages, keepalive)))
        },
    ))
}

pub(super) fn timed_out() -> Error {
    Error::new(Kind::TimedOut, "the timeout has passed")
}

pub(super) fn timeout(call: &Call) -> Option<Duration> {
    call.header("connect-timeout-ms")?.parse().ok().filter(|ms| *ms > 0).map(Duration::from_millis)
}

/// The messages of a streaming call's request.
pub(super) fn messages<T: DeserializeOwned>(
    call: &Call,
) -> impl Stream<Item = Result<T>> + Unpin + use<T> {
    let mut codec = LengthDelimitedCodec::builder();
    let frames =
        codec.length_field_offset(1).max_frame_length(call.api.max_body).new_read(call.reader());
    frames.map(|frame: io::Result<_>| {
        let message = frame.and_then(|frame| Ok(serde_json::from_slice(&frame)?));
        message.map_err(|error| invalid("that is not a message in JSON").caused_by(error))
    })
}

pub(super) async fn message<T: DeserializeOwned>(call: &Call) -> Result<T> {
    messages(call).next().await.ok_or_else(|| invalid("the request is empty"))?
}

/// The user to act as, which comes as a login with no password.
pub(super) fn user(call: &Call) -> Option<String> {
    let login =
        BASE64_STANDARD.decode(call.header("authorization")?.strip_prefix("Basic ")?).ok()?;
    Some(String::from_utf8_lossy(login.strip_suffix(b":").unwrap_or(&login)).into())
}
