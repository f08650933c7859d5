"""The values that are not plain JSON: what a command gives, and a secret with a lifetime."""

from dataclasses import dataclass, field
from typing import Literal, Self

from .errors import CommandFailedError
from .types import Duration

MiB = 1 << 20
GiB = 1 << 30


@dataclass(frozen=True)
class Status:
    """How a process ended."""

    code: int | None
    """What it exited with, unless a signal ended it."""
    signal: int | None
    timed_out: bool
    out_of_memory: bool

    @property
    def success(self) -> bool:
        return self.code == 0

    @property
    def returncode(self) -> int:
        """Its status as a shell gives it: the code, or 128 more than the signal."""
        return 128 + (self.signal or 0) if self.code is None else self.code


@dataclass(frozen=True)
class Output(Status):
    """How a command ended, and what it printed."""

    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool
    """Whether some output is missing: it is past `max_output`, or the guest no longer had it."""

    @property
    def stdout(self) -> str:
        """As text. Bytes that are not UTF-8 are replaced."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> Self:
        """Raises `CommandFailedError` unless it succeeded."""
        if self.success:
            return self
        why = "timed out" if self.timed_out else f"ended with status {self.returncode}"
        why = "ran out of memory" if self.out_of_memory else why
        last_words = (self.stderr or self.stdout)[-2000:]
        raise CommandFailedError(f"the command {why}\n{last_words}".rstrip(), from_guest=True)


@dataclass(frozen=True)
class Chunk:
    """Some of a process's output."""

    stream: Literal["stdout", "stderr"]
    offset: int
    """That of its first byte in the stream. It jumps where the guest no longer had the bytes between."""
    data: bytes


@dataclass(frozen=True)
class Secret:
    """What a provider of credentials gives when the runtime may use a value again without asking."""

    value: str = field(repr=False)
    valid_for: Duration
