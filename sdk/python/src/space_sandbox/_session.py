"""The session that keeps a client's ephemeral sandboxes. It has a thread, so no event loop need be running."""

import os
import socket
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from ._endpoint import Endpoint, StrPath, running
from ._questions import Hooks, Questions
from ._wire import Lines, Operation, refusal, transport_errors
from .errors import CallInterruptedError, SpaceError

HEADER = "space-session"
RETRY_SECONDS = 1
# The server writes every 20 seconds, so only a connection that has gone is silent for this long.
SILENCE_SECONDS = 90


@dataclass(eq=False)
class Session:
    url: str | None
    key: str | None = field(repr=False)
    authority: StrPath | None
    home: StrPath | None
    backend: str | None
    hooks: Hooks

    def __post_init__(self) -> None:
        self._begin()
        SESSIONS.add(self)

    def _begin(self) -> None:
        self.id = ""
        self.is_open = False
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._socket: socket.socket | None = None

    def leave_to_parent(self) -> None:
        """A forked process gets a session of its own. It neither ends its parent's nor keeps that alive."""
        if self.closed.is_set():
            return
        if self._socket:
            self._socket.close()
            self.hooks = Hooks(None, None)
        self._begin()

    def open(self) -> None:
        """Connects for the first time, or again after the server was away."""
        with self._lock:
            if self.closed.is_set():
                raise CallInterruptedError("the runtime has been closed")
            if not self.id:
                self._connect()
            elif not self.is_open:
                self._resume()

    def _connect(self) -> None:
        with ExitStack() as starting, ExitStack() as held:
            url = self.url or starting.enter_context(running(self.home, self.backend))
            self.endpoint = Endpoint(url, self.key, self.authority, held)
            transport = httpx.HTTPTransport(**self.endpoint.socket) if self.endpoint.socket else None
            self._http = held.enter_context(httpx.Client(transport=transport, **self.endpoint.client))
            questions = Questions(self.hooks, self.call, self.closed)
            questions.register()
            self._resume()
            questions.start()
            self._held = held.pop_all()

    def _resume(self) -> None:
        """A cluster goes on with the session that is named. Any other server makes a new one."""
        notices = self._notices({HEADER: self.id} if self.id else {})
        if not (first := next(notices, None)):
            raise CallInterruptedError(f"{self.endpoint.url} opened no session")
        self.id, self.is_open = first["result"]["session"], True
        threading.Thread(target=self._hold, args=[notices], name="space-session", daemon=True).start()

    def _notices(self, headers: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        request = self._http.build_request("POST", "/v1/sessions", headers=headers, timeout=SILENCE_SECONDS)
        with transport_errors(self.endpoint.url), closing(self._http.send(request, stream=True)) as response:
            if not response.is_success:
                response.read()
                raise refusal(response)
            self._socket = response.extensions["network_stream"].get_extra_info("socket")
            lines = Lines()
            for data in response.iter_bytes():
                yield from lines.feed(data)

    def _hold(self, notices: Iterator[dict[str, Any]]) -> None:
        with suppress(SpaceError):
            list(notices)
        self.is_open = False
        while not self.closed.wait(RETRY_SECONDS):
            with suppress(SpaceError):
                return self.open()

    def call(self, operation: Operation, fields: Mapping[str, Any], headers: Mapping[str, str]) -> Any:
        target, body = operation.encode(fields)
        with transport_errors(self.endpoint.url):
            response = self._http.request(operation.method, target, content=body, headers=headers)
        if not response.is_success:
            raise refusal(response)
        return response.json()

    def close(self) -> None:
        with self._lock, self._held:
            self.closed.set()
            was_open, self.is_open = self.is_open, False
            # A server that has gone has ended the session itself.
            with suppress(SpaceError):
                if was_open:
                    self.call(Operation("DELETE", "/v1/sessions", False), {}, {HEADER: self.id})


SESSIONS: weakref.WeakSet[Session] = weakref.WeakSet()


def after_fork() -> None:
    for session in SESSIONS:
        session.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
