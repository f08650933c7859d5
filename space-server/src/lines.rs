//! Responses that are a line of JSON for each thing that happens.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use space_api::http::{self, Notice};
use space_sandbox::Result;

pub(crate) const KIND: (header::HeaderName, &str) = (header::CONTENT_TYPE, http::NOTICES);
/// Only a write finds out that a client's host has gone, and proxies end a response that is silent for long.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);

pub(crate) fn line(notice: &Notice) -> String {
    format!("{}\n", json!(notice))
}

pub(crate) fn respond(lines: impl Stream<Item = String> + Send + 'static) -> Response {
    ([KIND], Body::from_stream(lines.map(Ok::<_, Infallible>))).into_response()
}

/// A `result` for each item, and an empty line in each long silence. The first `error` is the last line.
pub(crate) fn results<T: Serialize + 'static>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
) -> Response {
    respond(stream::unfold(Some(items.boxed()), async |items| {
        let mut items = items?;
        Some(match tokio::time::timeout(HEARTBEAT_INTERVAL, items.next()).await {
            Err(_) => ("\n".into(), Some(items)),
            Ok(item) => match item? {
                Ok(item) => (line(&Notice::Result(json!(item))), Some(items)),
                Err(error) => (line(&Notice::Error(error)), None),
            },
        })
    }))
}
