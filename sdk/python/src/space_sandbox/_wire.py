"""Requests and replies as the HTTP API has them. Nothing here does any I/O."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, urlencode

import httpx

from .errors import CallInterruptedError, InvalidInputError, SpaceError, UnavailableError, error_from
from .types import Checkpoint, Duration

LINES = "application/x-ndjson"
Moment: TypeAlias = Checkpoint | str | datetime
Where: TypeAlias = Mapping[str, str | int | bool | None] | None
"""The value that each field of an item must have, such as `{"state": "running", "labels.team": "red"}`."""


class Operation(NamedTuple):
    method: str
    path: str
    """With a `{field}` for each field that goes there."""
    has_body: bool
    """Whether the other fields are in the body, and not in the query."""
    durations: tuple[str, ...] = ()

    def encode(self, given: Mapping[str, Any]) -> tuple[str, bytes]:
        """The target and the body of a request."""
        fields = {name: value for name, value in given.items() if value is not None}
        fields |= {name: span(fields[name]) for name in self.durations if name in fields}
        path = re.sub(r"{(\w+)}", lambda it: segment(it[1], fields.pop(it[1], "")), self.path)
        if self.has_body:
            return path, json.dumps(fields, default=plain).encode()
        fields = {name: json.dumps(it) if isinstance(it, bool) else it for name, it in fields.items()}
        query = urlencode(fields, doseq=True, errors="surrogateescape")
        return f"{path}?{query}" if query else path, b""


def segment(field: str, value: object) -> str:
    # In a URL, these would lead to another operation.
    if value in ("", ".", ".."):
        raise InvalidInputError(f"{value!r} is not valid for {field!r}")
    return quote(str(value), safe="")


def span(duration: Duration) -> str:
    if isinstance(duration, str):
        return duration
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not 0 <= seconds < 1e12:
        raise InvalidInputError(f"{duration!r} is not a duration")
    return f"{round(seconds * 1e6)}us"


def plain(value: object) -> str:
    if isinstance(value, timedelta):
        return span(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(f"a {type(value).__name__} cannot be part of a request")


def filters(where: Where) -> list[str]:
    return [f"{field}={it if isinstance(it, str) else json.dumps(it)}" for field, it in (where or {}).items()]


def moment(when: Moment) -> str:
    if isinstance(when, dict):
        return when["id"]
    return when if isinstance(when, str) else plain(when)


def locate(source: str) -> str:
    """Makes the path in an image source absolute, as the runtime has another working directory."""
    kind, _, path = source.partition(":")
    is_file = kind in ("tar", "oci", "docker-archive") and path
    return f"{kind}:{os.path.join(os.getcwd(), path)}" if is_file else source


def refusal(response: httpx.Response) -> SpaceError:
    """The error in a response that has been read."""
    try:
        return error_from(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        return UnavailableError(f"{response.url.host} answers {response.status_code}, and not as SPACE does")


@contextmanager
def transport_errors(server: str) -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise UnavailableError(f"cannot reach {server}: {error}") from error
    except httpx.TransportError as error:
        raise CallInterruptedError(f"the connection to {server} was cut: {error}") from error


class Lines:
    """Parses a line of JSON for each notice. Only `\\n` ends one, whatever a guest's text has in it."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> Iterator[dict[str, Any]]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for notice in map(json.loads, filter(None, lines)):
            if "error" in notice:
                raise error_from(notice["error"])
            yield notice
