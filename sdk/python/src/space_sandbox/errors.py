"""An exception for each kind of error."""

from collections.abc import Mapping
from typing import Any, ClassVar


class SpaceError(Exception):
    """What failed on what, and where known what to do about it."""

    kind: ClassVar[str]
    """The `kind` of the HTTP API."""

    def __init__(
        self, message: str, *, remedy: str | None = None, console: str | None = None, from_guest: bool = False
    ) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy
        self.console = console
        """The last lines of the guest's console, if its VM has failed."""
        self.from_guest = from_guest
        """Whether the sandbox worked, and its guest refused the call, as for a missing program or file."""

    def __str__(self) -> str:
        text = f"{self.message}; {self.remedy}" if self.remedy else self.message
        return f"{text}\nthe console's last lines:\n{self.console}" if self.console else text


class InvalidInputError(SpaceError):
    """An argument is wrong, or past a limit."""

    kind = "invalid_input"


class NotFoundError(SpaceError):
    """A sandbox, template, checkpoint, file or program does not exist."""

    kind = "not_found"


class AlreadyExistsError(SpaceError):
    """What was to be created exists already."""

    kind = "already_exists"


class PermissionDeniedError(SpaceError):
    """The host or the guest refused access."""

    kind = "permission_denied"


class UnauthenticatedError(SpaceError):
    """A server got no key or token, or one that is wrong, expired or revoked."""

    kind = "unauthenticated"


class RateLimitedError(SpaceError):
    """A key has sent more requests than its server takes. Trying later may work."""

    kind = "rate_limited"


class BusyError(SpaceError):
    """Something else is using what was asked for."""

    kind = "busy"


class ConflictError(SpaceError):
    """The call does not fit the present state, or another writer came first."""

    kind = "conflict"


class QuotaExceededError(SpaceError):
    """A namespace would go over its quota."""

    kind = "quota_exceeded"


class HostFullError(SpaceError):
    """The host would go over its memory budget. Trying later may work."""

    kind = "host_full"


class HostSetupError(SpaceError):
    """The host lacks something, such as a kernel or a VMM. The remedy says how to get it."""

    kind = "host_setup"


class UnsupportedError(SpaceError):
    """The backend or the guest cannot do this."""

    kind = "unsupported"


class IncompatibleError(SpaceError):
    """Stored state comes from another format version, VMM or processor."""

    kind = "incompatible"


class CorruptError(SpaceError):
    """Data is damaged, or is not what it claims to be."""

    kind = "corrupt"


class StorageFullError(SpaceError):
    """A disk is full, on the host or in the guest, or the home is over its budget."""

    kind = "storage_full"


class VmFailedError(SpaceError):
    """The VM did not start or is gone: its VMM died, or its kernel panicked."""

    kind = "vm_failed"


class CallInterruptedError(SpaceError):
    """The sandbox was rewound, suspended, stopped or removed while the call was under way."""

    kind = "interrupted"


class UnavailableError(SpaceError):
    """A server or a port cannot be reached now. Trying later may work."""

    kind = "unavailable"


class CommandFailedError(SpaceError):
    """A command that had to succeed did not, such as a step of a template."""

    kind = "command_failed"


class LaggedError(SpaceError):
    """A reader fell behind and missed some output. It can read on."""

    kind = "lagged"


class TimedOutError(SpaceError):
    """No answer came in time."""

    kind = "timed_out"


class IoError(SpaceError):
    """Any other failure of the operating system, or a kind that only a newer server knows."""

    kind = "io"


_BY_KIND = {error.kind: error for error in SpaceError.__subclasses__()}


def error_from(failure: Mapping[str, Any]) -> SpaceError:
    """The exception for an `Error` of the HTTP API."""
    return _BY_KIND.get(failure["kind"], IoError)(
        failure["message"],
        remedy=failure.get("remedy"),
        console=failure.get("console"),
        from_guest=failure.get("from_guest", False),
    )
