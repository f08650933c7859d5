//! The responses of Connect RPC in JSON, which the E2B SDKs speak.

use std::convert::Infallible;

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use bytes::{BufMut, Bytes};
use futures::{Stream, StreamExt, stream};
use serde_json::{Value, json};
use space_sandbox::{Error, ErrorKind as Kind, Result};

/// The flag of a stream's last envelope.
const END: u8 = 2;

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
    let text = message.to_string();
    let mut envelope = vec![flags];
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
