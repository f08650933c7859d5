"""Sends requests in a session."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

import httpx

from .._blocking import in_thread, loop_for_callbacks, settled
from .._session import HEADER, Session
from .._wire import LINES, Lines, Operation, refusal, transport_errors
from ..errors import CallInterruptedError

Fields = Mapping[str, Any]


class AsyncConnection:
    """What all the handles of a runtime share."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._clients: dict[int, httpx.AsyncClient] = {}
        """One for each process. On its parent's connections, a forked one would get another's replies."""

    async def open(self) -> httpx.AsyncClient:
        if not self.session.is_open:
            self.session.hooks.loop = loop_for_callbacks()
            await in_thread(self.session.open)
        return self._clients.get(os.getpid()) or self._clients.setdefault(os.getpid(), self.new_client())

    def new_client(self, **changes: Any) -> httpx.AsyncClient:
        endpoint = self.session.endpoint
        transport = httpx.AsyncHTTPTransport(**endpoint.socket) if endpoint.socket else None
        return httpx.AsyncClient(transport=transport, **endpoint.client | changes)

    async def close(self) -> None:
        await in_thread(self.session.close)
        if client := self._clients.get(os.getpid()):
            await client.aclose()


class AsyncCaller:
    """Performs operations in one namespace, and as one agent or none."""

    def __init__(self, connection: AsyncConnection) -> None:
        self.connection = connection
        self.headers: dict[str, str] = {}
        self._listener: Callable[[Fields], object] | None = None

    def with_header(self, name: str, value: str | None) -> Self:
        caller = copy.copy(self)
        caller.headers = self.headers | ({name: value} if value is not None else {})
        return caller

    def reporting_to(self, listener: Callable[[Fields], object]) -> Self:
        """Gives `listener` the notices that come before each reply."""
        caller = self.with_header("accept", LINES)
        caller._listener = listener
        return caller

    @asynccontextmanager
    async def chunks(
        self, operation: Operation, fields: Fields, content: bytes | AsyncIterable[bytes] = b""
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        target, body = operation.encode(fields)
        http = await self.connection.open()
        session = self.connection.session
        headers = self.headers | {HEADER: session.id}
        request = http.build_request(operation.method, target, content=body or content, headers=headers)
        with transport_errors(session.endpoint.url):
            response = await http.send(request, stream=True)

        async def read() -> AsyncIterator[bytes]:
            with transport_errors(session.endpoint.url):
                async for data in response.aiter_bytes():
                    yield data

        try:
            if not response.is_success:
                with transport_errors(session.endpoint.url):
                    await response.aread()
                raise refusal(response)
            yield read()
        finally:
            await response.aclose()

    @asynccontextmanager
    async def results(
        self, operation: Operation, fields: Fields, content: bytes | AsyncIterable[bytes] = b""
    ) -> AsyncIterator[AsyncIterator[Any]]:
        async def parse(chunks: AsyncIterator[bytes]) -> AsyncIterator[Any]:
            lines = Lines()
            async for data in chunks:
                for notice in lines.feed(data):
                    if "result" in notice:
                        yield notice["result"]
                    elif self._listener:
                        await settled(self._listener(notice))

        async with self.chunks(operation, fields, content) as chunks:
            yield parse(chunks)

    async def call(
        self, operation: Operation, fields: Fields, content: bytes | AsyncIterable[bytes] = b""
    ) -> Any:
        if not self._listener:
            async with self.chunks(operation, fields, content) as chunks:
                return json.loads(b"".join([data async for data in chunks]))
        async with self.results(operation, fields, content) as results:
            if replies := [reply async for reply in results]:
                return replies[0]
        raise CallInterruptedError("the response ended before its reply")
