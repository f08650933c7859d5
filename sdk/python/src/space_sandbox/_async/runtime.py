"""The way in."""

from __future__ import annotations

import copy
import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Self

from .. import types
from .._endpoint import StrPath
from .._questions import Approver, Credentials, Hooks
from .._session import Session
from ..errors import InvalidInputError
from .access import AsyncAgents, AsyncApprovals, AsyncKeys
from .connection import AsyncConnection
from .operations import AsyncOperations
from .sources import AsyncCheckpoints, AsyncPools, AsyncSandboxes, AsyncTemplates
from .workspaces import AsyncNotes, AsyncWorkspaces


class AsyncRuntime:
    """A connection to the runtime of a home on this machine, which is started if need be, or to a server.

    Closing it, or the death of this process, removes its ephemeral sandboxes.

    Args:
        url: `unix:PATH`, `http://HOST:PORT` or `https://HOST:PORT`. By default `$SPACE_URL`, or the home.
        key: The API key that a server on TCP needs. By default `$SPACE_KEY`.
        authority: A PEM file with the certificates to trust, in place of the system's.
        home: Where everything is kept. By default `$SPACE_HOME`, or `space` in the user's data directory.
        backend: What the home runs sandboxes on. By default the best that this host has.
        approver: Answers the requests that `ask` rules hold. If it raises, the request is denied.
        credentials: Provides the secrets that the runtime has no source for, each time one is sent.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        authority: StrPath | None = None,
        home: StrPath | None = None,
        backend: Literal["auto", "firecracker", "qemu", "gvisor"] | None = None,
        approver: Approver | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        if url and (home or backend):
            raise InvalidInputError(
                "`home` and `backend` are for a runtime on this machine, which has no `url`"
            )
        if not (home or backend):
            url = url or os.environ.get("SPACE_URL")
        key = key or (os.environ.get("SPACE_KEY") if url else None)
        session = Session(url, key, authority, home, backend, Hooks(approver, credentials))
        api = AsyncOperations(AsyncConnection(session))
        api = api.with_header("space-namespace", os.environ.get("SPACE_NAMESPACE") or None)
        self._use(api.with_header("space-agent", os.environ.get("SPACE_AGENT") or None))

    def _use(self, api: AsyncOperations) -> Self:
        self._api = api
        self.sandboxes = AsyncSandboxes(api)
        self.templates = AsyncTemplates(api)
        self.pools = AsyncPools(api)
        self.checkpoints = AsyncCheckpoints(api)
        self.workspaces = AsyncWorkspaces(api)
        self.notes = AsyncNotes(api)
        self.approvals = AsyncApprovals(api)
        self.agents = AsyncAgents(api)
        self.keys = AsyncKeys(api)
        self.nodes = AsyncNodes(api)
        return self

    async def __aenter__(self) -> Self:
        await self._api.connection.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Removes its ephemeral sandboxes, and ends the connection. The durable ones go on."""
        await self._api.connection.close()

    async def shutdown(self, *, detach: bool = False) -> None:
        """Ends the runtime for all its clients. Durable sandboxes are suspended, or with `detach` run on."""
        await self._api.shutdown(detach=detach)
        await self.close()

    def namespace(self, name: str) -> Self:
        """The same connection, for another tenant."""
        return copy.copy(self)._use(self._api.with_header("space-namespace", name))

    def agent(self, name: str) -> Self:
        """The same connection, as an agent and within its ceiling."""
        return copy.copy(self)._use(self._api.with_header("space-agent", name))

    async def about(self) -> types.About:
        """The backend, the release, and whom the key acts for."""
        return await self._api.get_runtime()

    def events(self) -> AbstractAsyncContextManager[AsyncIterator[types.Event]]:
        """What happens to the sandboxes of the namespace, once the block has been entered."""
        return self._api.watch_events()

    async def audit(self, subject: str, *, last: int | None = None) -> list[types.Decision]:
        """The gateway's decisions on a template's builds, or on a sandbox, which may have been removed."""
        return (await self._api.read_audit(subject, last=last))["items"]

    async def quota(self) -> types.Quota:
        return await self._api.get_quota()

    async def set_quota(self, quota: types.Quota) -> None:
        await self._api.set_quota(**quota)


@dataclass
class AsyncNodes:
    """The hosts of a cluster."""

    _api: AsyncOperations

    async def drain(self, node: str) -> None:
        """Moves every sandbox off a node, which takes no more."""
        await self._api.drain_node(node)

    async def admit(self, node: str) -> None:
        await self._api.admit_node(node)

    async def list(self) -> list[types.NodeInfo]:
        return (await self._api.list_nodes())["items"]
