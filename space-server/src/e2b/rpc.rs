//! Connect RPC in JSON, which is how the SDKs call E2B's daemon.

use std::{io, time::Duration};

use axum::response::Response;
use base64::prelude::*;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::Value;
use space_sandbox::{Error, ErrorKind as Kind, Result, Sandboxes};
use tokio::time::Instant;
use tokio_util::codec::LengthDelimitedCodec;

use crate::{
    call::{Answer, Call, invalid},
    connect_rpc::stream,
    refusal::ErrorFormat,
    route::{Need, Route},
};

/// Proxies end a response that is silent for long.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) fn route<F: Future<Output = Answer> + Send + 'static>(
    path: &'static str,
    error_format: ErrorFormat,
    handler: impl Fn(Call) -> F + Send + Sync + 'static,
) -> Route {
    Route::new("POST", path, Need::Guest, handler).with_error_format(error_format)
}

/// As [`stream`], with `keepalive` in each long silence, and an end at the client's timeout.
pub(super) fn with_keepalive(
    call: &Call,
    keepalive: Value,
    messages: impl Stream<Item = Result<Value>> + Send + 'static,
) -> Response {
    let deadline = timeout(call).and_then(|timeout| Instant::now().checked_add(timeout));
    let sandboxes = call.runtime().sandboxes();
    let id = call.part("sandbox").to_owned();
    let messages = messages.or_else(move |error| explain(error, sandboxes.clone(), id.clone()));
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

/// The SDKs know by these words that a stream has ended with its sandbox.
async fn explain(error: Error, sandboxes: Sandboxes, id: String) -> Result<Value> {
    if error.kind() == Kind::Interrupted
        && sandboxes.get(id).await.is_err_and(|it| it.kind() == Kind::NotFound)
    {
        let gone = "The sandbox was not found: the sandbox was killed or reached its end of life";
        return Err(Error::new(Kind::Unavailable, gone));
    }
    Err(error)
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
        codec.length_field_offset(1).max_frame_length(call.server.max_body).new_read(call.reader());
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
