//! An error as a response, in the form that each kind of client understands.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::json;
use space_api::http::Notice;
use space_sandbox::{Error, ErrorKind as Kind};

use crate::connect_rpc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ErrorFormat {
    Native,
    /// E2B's REST.
    E2b,
    /// Connect RPC, with one message each way.
    Unary,
    /// Connect RPC, with a stream of messages.
    Streaming,
}

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) error: Error,
    status: Option<StatusCode>,
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self { error: error.into(), status: None }
    }
}

impl Refusal {
    pub(crate) fn with_status(self, status: StatusCode) -> Self {
        Self { status: Some(status), ..self }
    }

    pub(crate) fn status(&self, error_format: ErrorFormat) -> StatusCode {
        self.status.unwrap_or(match self.error.kind() {
            Kind::Unsupported if error_format != ErrorFormat::Native => StatusCode::NOT_IMPLEMENTED,
            // E2B answers so at its own limit on sandboxes.
            Kind::QuotaExceeded if error_format != ErrorFormat::Native => {
                StatusCode::TOO_MANY_REQUESTS
            }
            Kind::InvalidInput => StatusCode::BAD_REQUEST,
            Kind::Unauthenticated => StatusCode::UNAUTHORIZED,
            Kind::PermissionDenied | Kind::QuotaExceeded => StatusCode::FORBIDDEN,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::AlreadyExists | Kind::Busy | Kind::Conflict | Kind::Interrupted => {
                StatusCode::CONFLICT
            }
            Kind::CommandFailed | Kind::Corrupt | Kind::Incompatible | Kind::Unsupported => {
                StatusCode::UNPROCESSABLE_ENTITY
            }
            Kind::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            Kind::Unavailable | Kind::HostFull => StatusCode::SERVICE_UNAVAILABLE,
            Kind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Kind::StorageFull => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        })
    }

    pub(crate) fn for_e2b(&self) -> serde_json::Value {
        json!({ "code": self.status(ErrorFormat::E2b).as_u16(), "message": self.error.to_string() })
    }

    pub(crate) fn render(self, error_format: ErrorFormat) -> Response {
        let status = self.status(error_format);
        let kind = self.error.kind();
        let mut response = match error_format {
            ErrorFormat::Native => json(status, Notice::Error(self.error)),
            ErrorFormat::E2b => json(status, self.for_e2b()),
            ErrorFormat::Unary => json(status, connect_rpc::failure(&self.error)),
            ErrorFormat::Streaming => connect_rpc::stream(futures::stream::iter([Err(self.error)])),
        };
        let (name, value) = match kind {
            Kind::Unauthenticated => (header::WWW_AUTHENTICATE, "Bearer"),
            Kind::RateLimited => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

pub(crate) fn json(status: StatusCode, body: impl Serialize) -> Response {
    let body = format!("{}\n", serde_json::json!(body));
    (status, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}
