"""The handle to one sandbox."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Self, Unpack, overload

import httpx

from .. import types
from .._blocking import undoing_if_cancelled
from .._endpoint import StrPath
from .._forward import forwarding
from .._wire import Moment, Operation, moment
from ..errors import CallInterruptedError, NotFoundError, UnavailableError, error_from
from .access import AsyncSandboxSecret
from .commands import AsyncCommands
from .files import AsyncFiles
from .operations import AsyncOperations
from .workspaces import AsyncCheckout


async def close_all(sandboxes: list[AsyncSandbox]) -> None:
    for sandbox in sandboxes:
        await sandbox.close()


class AsyncSandbox(AsyncCommands):
    """One Linux machine. Any call that needs its guest wakes it.

    One with no name is ephemeral: it is removed when its last handle is closed, or its runtime is,
    or this process dies. One with a name, or made with `durable=True`, stays until it is removed.
    """

    def __init__(self, api: AsyncOperations, info: types.SandboxInfo) -> None:
        self._api = api
        self._counted_for = None if info["durable"] else os.getpid()
        self.id = info["id"]
        self.name = info.get("name")
        self.fs = AsyncFiles(api, self.id)
        self.checkout = AsyncCheckout(api, self.id)

    def __repr__(self) -> str:
        return f"<sandbox {self.name or self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Gives up this handle. A durable sandbox stays as it is."""
        was_counted, self._counted_for = self._counted_for == os.getpid(), None
        # In each of these cases it has gone, or goes with the session.
        with suppress(NotFoundError, CallInterruptedError, UnavailableError):
            if was_counted:
                await self._api.release_handle(self.id)

    async def remove(self, **options: Unpack[types.RemoveSandboxOptions]) -> types.Removed:
        """Ends it, and removes its files. That fails if the work in its checkout cannot be saved."""
        try:
            return await self._api.remove_sandbox(self.id, **options)
        except NotFoundError:
            return {}

    async def inspect(self) -> types.SandboxInfo:
        """All that is known of it. This does not wake it."""
        return await self._api.get_sandbox(self.id)

    async def state(self) -> types.State:
        try:
            return (await self.inspect())["state"]
        except NotFoundError:
            return "removed"

    async def usage(self) -> types.Usage:
        return await self._api.get_usage(self.id)

    async def update(self, **changes: Unpack[types.UpdateSandboxOptions]) -> None:
        """Changes its labels, timeline, idle policy or lifetime, or the size of a stopped one."""
        await self._api.update_sandbox(self.id, **changes)

    async def take_notices(self) -> list[str]:
        """What has happened to it that no caller has been told of, such as a restart after a crash."""
        return (await self._api.take_notices(self.id))["items"]

    async def pause(self) -> None:
        """Stops its processors."""
        await self._api.pause_sandbox(self.id)

    async def suspend(self) -> None:
        """Saves its memory and processes to disk, and ends its VM."""
        await self._api.suspend_sandbox(self.id)

    async def stop(self) -> None:
        """Saves its disk alone, and ends its VM and its processes."""
        await self._api.stop_sandbox(self.id)

    async def resume(self) -> None:
        await self._api.resume_sandbox(self.id)

    async def checkpoint(self, **options: Unpack[types.TakeCheckpointOptions]) -> types.Checkpoint:
        """Saves its disk, memory and processes. The checkpoint stays when the sandbox is removed."""
        return await self._api.take_checkpoint(self.id, **options)

    async def timeline(self) -> list[types.Checkpoint]:
        """Its checkpoints, the oldest first."""
        return (await self._api.get_timeline(self.id))["items"]

    async def rewind(self, to: Moment, *, discard: bool = False) -> types.Rewound:
        """Restores it to a checkpoint or a time. Its present is kept as `undo`, unless it is discarded."""
        return await self._api.rewind_sandbox(self.id, moment(to), discard=discard)

    @overload
    async def fork(
        self, *, at: Moment | None = None, **options: Unpack[types.ForkSandboxOptions]
    ) -> AsyncSandbox: ...

    @overload
    async def fork(
        self, count: int, *, at: Moment | None = None, **options: Unpack[types.ForkSandboxOptions]
    ) -> list[AsyncSandbox]: ...

    async def fork(
        self,
        count: int | None = None,
        *,
        at: Moment | None = None,
        **options: Unpack[types.ForkSandboxOptions],
    ) -> AsyncSandbox | list[AsyncSandbox]:
        """Makes a sandbox, or a list of `count`, that goes on from this instant or from `at`.

        If one of them cannot be made, none is left.
        """
        forking = self._forks(count, None if at is None else moment(at), **options)
        forks = await undoing_if_cancelled(forking, close_all)
        return forks[0] if count is None else forks

    async def _forks(
        self, count: int | None, at: str | None, **options: Unpack[types.ForkSandboxOptions]
    ) -> list[AsyncSandbox]:
        outcomes = await self._api.fork_sandbox(self.id, count, at, **options)
        forks = [AsyncSandbox(self._api, it["result"]) for it in outcomes["items"] if "result" in it]
        for failure in (it["error"] for it in outcomes["items"] if "error" in it):
            for fork in forks:
                await fork.remove(force=True)
            raise error_from(failure)
        return forks

    async def policy(self) -> types.Policy:
        """What it may reach."""
        return await self._api.get_policy(self.id)

    async def set_policy(self, policy: types.Policy) -> None:
        """Replaces what it may reach, and cuts the connections that the new policy does not permit."""
        await self._api.set_policy(self.id, policy)

    def secret(self, name: str) -> AsyncSandboxSecret:
        """Its use of the secret that its policy calls `name`."""
        return AsyncSandboxSecret(self._api, self.id, name)

    async def audit(self, *, last: int | None = None) -> list[types.Decision]:
        """The gateway's latest decisions on it, the oldest first."""
        return (await self._api.read_audit(self.id, last=last))["items"]

    async def hand_off(self, to: str, **options: Unpack[types.HandOffSandboxOptions]) -> types.Grant:
        """Passes it to an agent, or with `fork` a fork of it with that name."""
        return await self._api.hand_off_sandbox(self.id, to, **options)

    async def port_token(self, port: int, lifetime: types.Duration) -> str:
        """A token with which others reach one of its ports through a server."""
        return (await self._api.create_token(self.id, port=port, lifetime=lifetime))["token"]

    @asynccontextmanager
    async def http(self, port: int) -> AsyncIterator[httpx.AsyncClient]:
        """An httpx client whose relative URLs lead to one of its ports."""
        base = (await self._api.connection.open()).base_url.join(f"v1/sandboxes/{self.id}/ports/{port}/")
        # It has a token in place of the key, as a redirect of the guest's may lead anywhere.
        headers = {"space-token": await self.port_token(port, "24h")}
        async with self._api.connection.new_client(base_url=base, headers=headers) as client:
            yield client

    @asynccontextmanager
    async def forward(self, port: int, *, local_port: int = 0) -> AsyncIterator[int]:
        """Gives a port on 127.0.0.1 that leads to one of its own, in any protocol, until the block ends."""
        await self._api.connection.open()
        endpoint = self._api.connection.session.endpoint
        path, _ = Operation("GET", "/v1/sandboxes/{sandbox}/tcp/{port}", False).encode(
            {"sandbox": self.id, "port": port}
        )
        with forwarding(endpoint, path, self._api.headers, local_port) as listening:
            yield listening

    async def export(self, path: StrPath) -> types.Sent:
        """Writes it to an archive on the runtime's host."""
        return await self._api.export_sandbox(self.id, os.path.abspath(path))

    async def push(self, bucket: types.Bucket) -> types.Sent:
        """Sends it to a bucket, from which another runtime can create it."""
        return await self._api.push_sandbox(self.id, bucket)

    async def relocate(self) -> None:
        """Moves it to another node of its cluster, with its processes."""
        await self._api.relocate_sandbox(self.id)
