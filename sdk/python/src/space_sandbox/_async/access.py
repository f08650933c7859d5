"""Who may do what: secrets, approvals, agents and keys."""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Unpack

from .. import types
from ..errors import NotFoundError
from .operations import AsyncOperations


@dataclass
class AsyncSandboxSecret:
    """One sandbox's use of one secret. A rewind undoes none of these calls."""

    _api: AsyncOperations
    _sandbox: str
    name: str

    async def set(self, value: str, *, store: bool = False) -> None:
        """Gives it a value, which stays in the runtime's memory, or with `store` encrypted in its home."""
        await self._api.bind_secret(self._sandbox, self.name, value, store=store)

    async def grant(self, lifetime: types.Duration | None = None) -> None:
        """Lets it be sent for this long, or until it is revoked."""
        await self._api.grant_secret(self._sandbox, self.name, lifetime=lifetime)

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[None]:
        """Lets it be sent until the block ends."""
        loan = (await self._api.lend_secret(self._sandbox, self.name))["loan"]
        try:
            yield
        finally:
            with suppress(NotFoundError):
                await self._api.end_loan(self._sandbox, loan)

    async def revoke(self) -> None:
        """Refuses it from now on, and wipes its value."""
        await self._api.revoke_secret(self._sandbox, self.name)


@dataclass
class AsyncApprovals:
    """The requests that `ask` rules hold."""

    _api: AsyncOperations

    async def list(self) -> builtins.list[types.Approval]:
        return (await self._api.list_approvals())["items"]

    async def answer(self, approval: str, answer: types.Answer) -> None:
        await self._api.answer_approval(approval, answer)


@dataclass
class AsyncAgents:
    """Named identities, each with a maximum set of permissions that is called its ceiling."""

    _api: AsyncOperations

    async def list(self) -> dict[str, types.Permissions]:
        return (await self._api.list_agents())["agents"]

    async def set(self, name: str, ceiling: types.Permissions) -> None:
        await self._api.set_agent(name, ceiling)

    async def remove(self, name: str) -> None:
        await self._api.remove_agent(name)

    async def revoke(self, grant: str) -> None:
        """Takes every permission from the grant of a hand-off."""
        await self._api.revoke_grant(grant)


@dataclass
class AsyncKeys:
    """The API keys of a server."""

    _api: AsyncOperations

    async def list(self) -> builtins.list[types.Key]:
        return (await self._api.list_keys())["items"]

    async def create(self, role: types.Role, **options: Unpack[types.CreateKeyOptions]) -> types.NewKey:
        return await self._api.create_key(role, **options)

    async def revoke(self, key: str) -> None:
        await self._api.revoke_key(key)
