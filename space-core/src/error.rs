use std::{fmt, io};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The result of any SPACE call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Source = Box<dyn std::error::Error + Send + Sync>;

/// What a caller can do about an [`Error`], as something to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong, or past a limit.
    InvalidInput,
    /// A sandbox, template, checkpoint, file or program does not exist.
    NotFound,
    /// What was to be created exists already.
    AlreadyExists,
    /// The host or the guest refused access.
    PermissionDenied,
    /// A server got no key or token, or one that is wrong, expired or revoked.
    Unauthenticated,
    /// A key has sent more requests than its server takes. Trying later may work.
    RateLimited,
    /// Something else is using what was asked for.
    Busy,
    /// The call does not fit the present state, or another writer came first.
    Conflict,
    /// A namespace would go over its quota.
    QuotaExceeded,
    /// The host would go over its memory budget. Trying later may work.
    HostFull,
    /// The host lacks something, such as a kernel or a VMM. The remedy says how to get it.
    HostSetup,
    /// The backend or the guest cannot do this.
    Unsupported,
    /// Stored state comes from another format version, VMM or processor.
    Incompatible,
    /// Data is damaged, or is not what it claims to be.
    Corrupt,
    /// A disk is full, on the host or in the guest, or the home is over its budget.
    StorageFull,
    /// The VM did not start or is gone: its VMM died, or its kernel panicked.
    VmFailed,
    /// The sandbox was rewound, suspended, stopped or removed while the call was under way.
    Interrupted,
    /// A server or a port cannot be reached now. Trying later may work.
    Unavailable,
    /// A command that had to succeed did not, such as a step of a template.
    CommandFailed,
    /// A reader fell behind and missed some output. It can read on.
    Lagged,
    /// No answer came in time.
    TimedOut,
    /// Any other failure of the operating system, or a kind that only a newer server knows.
    #[serde(other)]
    Io,
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::NotFound => Self::NotFound,
            Io::AlreadyExists | Io::AddrInUse => Self::AlreadyExists,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => Self::PermissionDenied,
            Io::StorageFull | Io::QuotaExceeded => Self::StorageFull,
            Io::ResourceBusy => Self::Busy,
            Io::InvalidData => Self::Corrupt,
            Io::ConnectionRefused => Self::Unavailable,
            Io::TimedOut => Self::TimedOut,
            Io::Unsupported => Self::Unsupported,
            Io::InvalidInput
            | Io::InvalidFilename
            | Io::IsADirectory
            | Io::NotADirectory
            | Io::DirectoryNotEmpty
            | Io::ArgumentListTooLong => Self::InvalidInput,
            _ => Self::Io,
        }
    }
}

/// A failure: its [kind](Self::kind), what failed on what, and where known what to do about it.
///
/// `Display` gives all of it, including the [cause](Self::underlying). So that a report which
/// walks the chain prints that cause once, `source` starts with what caused it in turn.
#[derive(Clone, thiserror::Error, Serialize, Deserialize, JsonSchema)]
#[error(transparent)]
#[schemars(description = "What failed on what, and where known what to do about it.")]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
struct Details {
    kind: ErrorKind,
    message: String,
    remedy: Option<String>,
    console: Option<String>,
    /// Whether the sandbox worked, and its guest refused the call, as for a program or a file that is missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    from_guest: bool,
    #[serde(skip)]
    source: Option<std::sync::Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error that says what failed, and on what.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details {
            kind,
            message,
            remedy: None,
            console: None,
            from_guest: false,
            source: None,
        }))
    }

    /// Adds the [underlying](Self::underlying) error, and appends it to the message.
    #[must_use]
    pub fn caused_by(mut self, source: impl Into<Source>) -> Self {
        let source = source.into();
        self.0.message = format!("{}: {source}", self.0.message);
        self.0.source = Some(source.into());
        self
    }

    /// Puts the operation that was under way in front of the message.
    #[must_use]
    pub fn during(mut self, operation: impl fmt::Display) -> Self {
        self.0.message = format!("{operation}: {}", self.0.message);
        self
    }

    /// Adds what the user can do about it.
    #[must_use]
    pub fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        self.0.remedy = Some(remedy.into());
        self
    }

    /// Adds the last lines of a VM's console, unless there are none.
    #[must_use]
    pub fn with_console(mut self, console: impl Into<String>) -> Self {
        self.0.console = Some(console.into()).filter(|lines| !lines.is_empty());
        self
    }

    /// Marks it as [from the guest](Self::is_from_guest).
    #[must_use]
    pub fn by_guest(mut self) -> Self {
        self.0.from_guest = true;
        self
    }

    /// Whether the sandbox worked, and its guest refused the call.
    ///
    /// That tells a program or a file that is missing, which may be a model's mistake, from a sandbox that is.
    pub fn is_from_guest(&self) -> bool {
        self.0.from_guest
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What failed and why, without remedy or console.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The error that caused this one, such as an [`io::Error`]. It does not cross a connection.
    pub fn underlying(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.source.as_deref()
    }

    /// What the user can do about it.
    pub fn remedy(&self) -> Option<&str> {
        self.0.remedy.as_deref()
    }

    /// The last lines that the VMM and the guest's kernel printed. The guest controls this text.
    pub fn console(&self) -> Option<&str> {
        self.0.console.as_deref()
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(remedy) = &self.remedy {
            write!(f, "; {remedy}")?;
        }
        if let Some(console) = &self.console {
            f.write_str("\nthe console's last lines:")?;
            console.lines().try_for_each(|line| write!(f, "\n  | {line}"))?;
        }
        Ok(())
    }
}

impl std::error::Error for Details {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref()?.source()
    }
}

// `main` and `unwrap` print with `Debug`, so it has to be readable too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// An [`Error`] that travelled through `AsyncRead` or `AsyncWrite` comes out as it went in.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast::<Self>().unwrap_or_else(|error| {
            let mut wrapped = Self::new(error.kind().into(), error.to_string());
            wrapped.0.source = Some(std::sync::Arc::new(error));
            match wrapped.0.message.ends_with("(os error 24)") {
                true => {
                    wrapped.with_remedy("raise `ulimit -n`, as each sandbox holds a dozen files")
                }
                false => wrapped,
            }
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::NotFound => Io::NotFound,
            ErrorKind::AlreadyExists => Io::AlreadyExists,
            ErrorKind::PermissionDenied => Io::PermissionDenied,
            ErrorKind::InvalidInput => Io::InvalidInput,
            ErrorKind::StorageFull => Io::StorageFull,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Busy => Io::ResourceBusy,
            // Never `Io::Interrupted`: readers take that as a request to try again.
            ErrorKind::Interrupted | ErrorKind::VmFailed => Io::ConnectionAborted,
            _ => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// Says which operation an I/O error belongs to.
pub trait Context<T> {
    /// Turns the error into an [`Error`] whose message starts with `operation`.
    fn context<D: fmt::Display>(self, operation: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context<D: fmt::Display>(self, operation: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| Error::from(error.into()).during(operation()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_operation_cause_remedy_and_console() {
        let full: io::Result<()> = Err(io::Error::from_raw_os_error(28));
        let error = full.context(|| "cannot save").unwrap_err();
        let error = error.with_remedy("free some space").with_console("a\nb");
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        assert!(error.underlying().unwrap().is::<io::Error>());
        assert_eq!(
            error.to_string(),
            "cannot save: No space left on device (os error 28); free some space\n\
             the console's last lines:\n  | a\n  | b"
        );
    }

    #[test]
    fn a_report_of_the_chain_has_each_cause_once() {
        #[derive(Debug, thiserror::Error)]
        #[error("the request failed")]
        struct Request(#[source] io::Error);

        let cause = Request(io::Error::other("no route"));
        let error = Error::new(ErrorKind::Io, "cannot pull").caused_by(cause);
        let chain = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        let report: Vec<_> = chain.map(ToString::to_string).collect();
        assert_eq!(report, ["cannot pull: the request failed", "no route"]);
    }

    #[test]
    fn survives_a_trip_through_io_error() {
        let carried = io::Error::from(Error::new(ErrorKind::Interrupted, "rewound"));
        assert_ne!(carried.kind(), io::ErrorKind::Interrupted);
        let error = Error::from(carried);
        assert_eq!((error.kind(), error.message()), (ErrorKind::Interrupted, "rewound"));
    }
}
