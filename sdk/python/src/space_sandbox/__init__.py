"""Sandboxes for AI agents that can be checkpointed, forked and rewound, and hold no credential.

with Runtime() as runtime:
    sandbox = runtime.sandboxes.create("python:3.12-slim")
    print(sandbox.shell("ls /").stdout)
"""

from . import types
from ._async.commands import AsyncProcess
from ._async.files import AsyncFiles
from ._async.runtime import AsyncRuntime
from ._async.sandbox import AsyncSandbox
from ._sync.commands import Process
from ._sync.files import Files
from ._sync.runtime import Runtime
from ._sync.sandbox import Sandbox
from .errors import (
    AlreadyExistsError,
    BusyError,
    CallInterruptedError,
    CommandFailedError,
    ConflictError,
    CorruptError,
    HostFullError,
    HostSetupError,
    IncompatibleError,
    InvalidInputError,
    IoError,
    LaggedError,
    NotFoundError,
    PermissionDeniedError,
    QuotaExceededError,
    RateLimitedError,
    SpaceError,
    StorageFullError,
    TimedOutError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
    VmFailedError,
)
from .values import Chunk, GiB, MiB, Output, Secret, Status

__all__ = [
    "AlreadyExistsError",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncRuntime",
    "AsyncSandbox",
    "BusyError",
    "CallInterruptedError",
    "Chunk",
    "CommandFailedError",
    "ConflictError",
    "CorruptError",
    "Files",
    "GiB",
    "HostFullError",
    "HostSetupError",
    "IncompatibleError",
    "InvalidInputError",
    "IoError",
    "LaggedError",
    "MiB",
    "NotFoundError",
    "Output",
    "PermissionDeniedError",
    "Process",
    "QuotaExceededError",
    "RateLimitedError",
    "Runtime",
    "Sandbox",
    "Secret",
    "SpaceError",
    "Status",
    "StorageFullError",
    "TimedOutError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnsupportedError",
    "VmFailedError",
    "types",
]
