//! A route, which cannot be made without the rule for who may use it.

use std::sync::Arc;

use futures::future::BoxFuture;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use space_sandbox::Role;

use crate::{
    call::{Answer, Call},
    refusal::ErrorFormat,
};

pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    Nothing,
    /// A key with at least this role.
    Key(Role),
    /// The token for the commands and files of the sandbox that the E2B headers name.
    Guest,
    /// A token for the sandbox and port in the path, or a key that could use the sandbox.
    Port,
}

pub(crate) struct Route {
    /// `*` is any.
    pub(crate) method: &'static str,
    pub(crate) path: String,
    pub(crate) need: Need,
    pub(crate) error_format: ErrorFormat,
    /// Whether its response may go on for ever, so that draining does not wait for it.
    pub(crate) is_endless: bool,
    /// Whether the work that draining waits for may need it, so that it is still served then.
    pub(crate) helps_to_drain: bool,
    /// `None` leaves it out of the OpenAPI document.
    pub(crate) about: Option<About>,
    pub(crate) handler: Arc<dyn Fn(Call) -> BoxFuture<'static, Answer> + Send + Sync>,
}

/// A handler that is also given a clone of `state`.
pub(crate) fn with_state<S: Clone, F>(
    state: &S,
    handler: fn(Call, S) -> F,
) -> impl Fn(Call) -> F + use<S, F> {
    let state = state.clone();
    move |call| handler(call, state.clone())
}

impl Route {
    pub(crate) fn new<F: Future<Output = Answer> + Send + 'static>(
        method: &'static str,
        path: impl Into<String>,
        need: Need,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> Self {
        let path = path.into();
        let handler = Arc::new(move |call| Box::pin(handler(call)) as _);
        Self {
            method,
            path,
            need,
            error_format: ErrorFormat::Native,
            is_endless: false,
            helps_to_drain: false,
            about: None,
            handler,
        }
    }

    pub(crate) fn with_error_format(self, error_format: ErrorFormat) -> Self {
        Self { error_format, ..self }
    }

    pub(crate) fn endless(self) -> Self {
        Self { is_endless: true, ..self }
    }

    pub(crate) fn helping_to_drain(self) -> Self {
        Self { helps_to_drain: true, ..self }
    }

    pub(crate) fn about(self, about: About) -> Self {
        Self { about: Some(about), ..self }
    }
}

/// An object with no fields.
#[derive(serde::Deserialize, JsonSchema)]
#[schemars(inline)]
pub(crate) struct Done {}

/// What the OpenAPI document says of a route.
pub(crate) struct About {
    pub(crate) name: &'static str,
    pub(crate) summary: &'static str,
    /// Its fields, which are in the path, and in the query or else in the body.
    pub(crate) request: Option<Describe>,
    /// Whether they are in the query, though the method has a body.
    pub(crate) has_query: bool,
    /// Whether the body is a file.
    pub(crate) takes_bytes: bool,
    /// Whether the reply is the `result` of each of many lines.
    pub(crate) gives_lines: bool,
    /// Whether it takes filters, and gives pages.
    pub(crate) is_list: bool,
    /// JSON, or else a media type.
    pub(crate) reply: Result<Describe, &'static str>,
}

impl About {
    pub(crate) fn json(
        name: &'static str,
        summary: &'static str,
        request: Describe,
        reply: Describe,
    ) -> Self {
        Self { request: Some(request), reply: Ok(reply), ..Self::other(name, summary, "") }
    }

    pub(crate) fn other(name: &'static str, summary: &'static str, media: &'static str) -> Self {
        Self {
            name,
            summary,
            request: None,
            has_query: false,
            takes_bytes: false,
            gives_lines: false,
            is_list: false,
            reply: Err(media),
        }
    }

    pub(crate) fn of<Request: JsonSchema, Reply: JsonSchema>(
        name: &'static str,
        summary: &'static str,
    ) -> Self {
        Self::json(name, summary, Request::json_schema, SchemaGenerator::subschema_for::<Reply>)
    }

    pub(crate) fn in_query(self) -> Self {
        Self { has_query: true, ..self }
    }

    pub(crate) fn taking_bytes(self) -> Self {
        Self { takes_bytes: true, ..self.in_query() }
    }

    pub(crate) fn in_lines(self) -> Self {
        Self { gives_lines: true, ..self }
    }

    pub(crate) fn in_pages(self) -> Self {
        Self { is_list: true, ..self }
    }

    pub(crate) fn giving(self, media: &'static str) -> Self {
        Self { reply: Err(media), ..self }
    }
}
