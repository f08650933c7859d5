//! A request that has been let in, and the common forms of an answer.

use std::{
    collections::BTreeMap, ffi::OsString, io, os::unix::ffi::OsStringExt, path::PathBuf,
    time::Duration,
};

use axum::{
    body::Body,
    http::{StatusCode, request::Parts},
    response::Response,
};
use bytes::Bytes;
use futures::TryStreamExt;
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Serialize, de::DeserializeOwned};
use space_core::lock;
use space_sandbox::{Error, ErrorKind, Result, Runtime, Sandbox, serve::Served};
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;

use crate::{
    query,
    refusal::{Refusal, json},
    shared::Shared,
};

/// How long a connection may be idle, or take to send a head, or a body that is read into memory.
pub(crate) const IO_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) type Answer = Result<Response, Refusal>;

pub(crate) struct Call {
    pub(crate) server: Shared,
    /// The runtime, for whoever made the request.
    pub(crate) served: Served,
    /// The variable parts of the path, with the `sandbox` and `port` that headers have named.
    pub(crate) path: BTreeMap<String, String>,
    pub(crate) head: Parts,
    /// In a mutex, so that a call can be shared between threads.
    pub(crate) body: std::sync::Mutex<Body>,
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

pub(crate) fn lapsed() -> Error {
    Error::new(ErrorKind::Unauthenticated, "the key or token has expired or was revoked")
}

impl Call {
    pub(crate) fn runtime(&self) -> Runtime {
        self.served.runtime()
    }

    /// The runtime in a session of its own, for a call that needs an ephemeral sandbox. That
    /// ends when the other result is dropped.
    pub(crate) async fn runtime_with_session(&self) -> Result<(Runtime, impl Send + use<>)> {
        let alone = self.served.on_behalf(None, None, None, None)?;
        let (id, open) = self.server.state.sessions.clone().open(&alone).await?;
        Ok((alone.on_behalf(None, None, Some(&id), None)?.runtime(), open))
    }

    pub(crate) fn part(&self, name: &str) -> &str {
        self.path.get(name).map_or("", String::as_str)
    }

    pub(crate) async fn sandbox(&self) -> Result<Sandbox> {
        self.runtime().sandboxes().get(self.part("sandbox")).await
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        // One that is not text must not pass for one that is absent.
        self.head.headers.get(name).map(|value| value.to_str().unwrap_or("\u{fffd}"))
    }

    pub(crate) fn queries(&self) -> impl Iterator<Item = (String, String)> {
        form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes()).into_owned()
    }

    pub(crate) fn query(&self, name: &str) -> Option<String> {
        self.queries().find_map(|(key, value)| (key == name).then_some(value))
    }

    /// The bytes of a field of the query, which need not be UTF-8. One that is missing is empty.
    pub(crate) fn query_path(&self, name: &str) -> PathBuf {
        let fields = self.head.uri.query().unwrap_or_default().split('&');
        let text = fields.filter_map(|it| it.strip_prefix(name)?.strip_prefix('=')).next_back();
        let text = text.unwrap_or_default().replace('+', " ");
        OsString::from_vec(percent_encoding::percent_decode_str(&text).collect()).into()
    }

    /// The whole query, which may have no other fields.
    pub(crate) fn parameters<T: DeserializeOwned + JsonSchema>(&self) -> Result<T> {
        let fields = query::fields(T::json_schema, self.queries());
        let schema = T::json_schema(&mut SchemaGenerator::default()).to_value();
        if let Some(name) = fields.keys().find(|name| schema["properties"][name].is_null()) {
            return Err(invalid(format!("the query has the unknown field {name:?}")));
        }
        serde_json::from_value(fields.into())
            .map_err(|error| invalid("the query is wrong").caused_by(error))
    }

    pub(crate) fn take_body(&self) -> Body {
        std::mem::take(&mut lock(&self.body))
    }

    pub(crate) fn reader(&self) -> impl AsyncBufRead + Send + Unpin + use<> {
        StreamReader::new(self.take_body().into_data_stream().map_err(io::Error::other))
    }

    pub(crate) async fn bytes(&self) -> Result<Bytes, Refusal> {
        let most = self.server.max_body;
        let body =
            tokio::time::timeout(IO_TIMEOUT, axum::body::to_bytes(self.take_body(), most)).await;
        let late = |_| invalid(format!("the body took over {IO_TIMEOUT:?} to arrive"));
        body.map_err(late)?.map_err(|error| {
            match error.into_inner().is::<http_body_util::LengthLimitError>() {
                true => Refusal::from(invalid(format!("the body is over {most} bytes")))
                    .with_status(StatusCode::PAYLOAD_TOO_LARGE),
                false => invalid("the body is cut short").into(),
            }
        })
    }

    /// No body is an empty object.
    pub(crate) async fn json<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        let body = self.bytes().await?;
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body).trim_ascii();
        serde_json::from_slice(if body.is_empty() { b"{}" } else { body }).map_err(|error| {
            invalid("the body is no JSON object of the right form").caused_by(error).into()
        })
    }
}

pub(crate) fn ok(body: impl Serialize) -> Answer {
    Ok(json(StatusCode::OK, body))
}
