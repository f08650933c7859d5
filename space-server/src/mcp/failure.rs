//! A failure is a result that the model reads, and not one of the protocol.

use rmcp::model::{ContentBlock, IntoContents};
use space_sandbox::{Error, ErrorKind};

use super::excerpt::Excerpt;

/// It has no remedy of the runtime's, as those name commands and settings that are the operator's.
pub(super) struct Failure {
    message: String,
    advice: Option<&'static str>,
}

pub(super) type Text = Result<String, Failure>;

impl Failure {
    pub(super) fn new(message: impl Into<String>, advice: &'static str) -> Self {
        Self { message: message.into(), advice: Some(advice) }
    }

    /// Has `advice` follow an error that says that something does not exist.
    pub(super) fn if_missing(advice: &'static str) -> impl Fn(Error) -> Self {
        move |error| match error.kind() {
            ErrorKind::NotFound => Self::new(error.message(), advice),
            _ => error.into(),
        }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error: Error = error.into();
        let advice = match error.kind() {
            _ if error.is_from_guest() => None,
            ErrorKind::HostFull | ErrorKind::QuotaExceeded | ErrorKind::StorageFull => {
                Some("remove a sandbox that you no longer need, or tell the user")
            }
            ErrorKind::PermissionDenied | ErrorKind::HostSetup | ErrorKind::Unsupported => {
                Some("only the user can change that")
            }
            ErrorKind::VmFailed => Some("try again, or `rewind` to a checkpoint"),
            ErrorKind::Busy | ErrorKind::RateLimited => Some("try again later"),
            _ => None,
        };
        Self { message: error.message().into(), advice }
    }
}

impl IntoContents for Failure {
    fn into_contents(self) -> Vec<ContentBlock> {
        let advice = self.advice.map(|it| format!("; {it}")).unwrap_or_default();
        Excerpt::of(self.message + &advice).into_contents()
    }
}
