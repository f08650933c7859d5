use std::fmt::Display;

use hyper::StatusCode;

use crate::Outcome;

/// Why a connection or request was denied or failed.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    /// For the guest, and a model that may read it.
    pub(crate) reason: String,
    /// For the audit log alone, as it may say something of the host.
    pub(crate) detail: Option<String>,
}

impl Refusal {
    /// The masks cannot be loaded or saved, so traffic is refused (fail closed).
    pub(crate) fn unmaskable(error: space_core::Error) -> Self {
        Self::failed("the masks of its secrets cannot be read or stored").because(error)
    }

    pub(crate) fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), detail: None }
    }

    pub(crate) fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, reason)
    }

    pub(crate) fn failed(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, reason)
    }

    pub(crate) fn over_limit(limit: usize, what: &str) -> Self {
        let reason = format!("the sandbox is at its limit of {limit} {what}");
        Self::new(StatusCode::TOO_MANY_REQUESTS, reason)
    }

    pub(crate) fn because(self, detail: impl Display) -> Self {
        Self { detail: Some(detail.to_string()), ..self }
    }

    pub(crate) fn outcome(&self) -> Outcome {
        if self.status.is_server_error() { Outcome::Failed } else { Outcome::Refused }
    }
}
