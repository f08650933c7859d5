"""What sandboxes share: Git workspaces and notes."""

from __future__ import annotations

import base64
import builtins
import os
from dataclasses import dataclass
from typing import Unpack

from .. import types
from .operations import AsyncOperations


@dataclass
class AsyncWorkspaces:
    """Repositories on the runtime's host, of which a sandbox can have a checkout."""

    _api: AsyncOperations

    async def create(self, name: str, **options: Unpack[types.CreateWorkspaceOptions]) -> types.Workspace:
        """Makes one that is empty, or has an `upstream` or a `directory` of the runtime's host."""
        if directory := options.get("directory"):
            options["directory"] = os.path.abspath(directory)
        return await self._api.create_workspace(name, **options)

    async def get(self, name: str) -> types.Workspace:
        return await self._api.get_workspace(name)

    async def list(self) -> builtins.list[types.Workspace]:
        return (await self._api.list_workspaces())["items"]

    async def remove(self, name: str) -> None:
        await self._api.remove_workspace(name)

    async def pull(self, name: str, branch: str, *, token: str | None = None) -> types.Submission:
        """Merges a branch from the upstream."""
        return await self._api.pull_workspace(name, branch, token=token)

    async def push(self, name: str, branch: str, *, token: str | None = None) -> str:
        """Sends a branch to the upstream, and gives its commit."""
        return (await self._api.push_workspace(name, branch, token=token))["commit"]

    async def saved_work(self, name: str, sandbox: str) -> str | None:
        """The commit that has a sandbox's work in progress, as it was last saved."""
        return (await self._api.get_saved_work(name, sandbox))["commit"]


@dataclass
class AsyncCheckout:
    """A sandbox's checkout of its workspace."""

    _api: AsyncOperations
    _sandbox: str

    async def submit(self, message: str) -> types.Submission:
        """Commits its changes, and lands them on its branch."""
        return await self._api.submit_work(self._sandbox, message)

    async def sync(self) -> types.Synced:
        """Merges the branch into it."""
        return await self._api.sync_work(self._sandbox)

    async def save(self) -> str:
        """Saves its work in progress, and gives that commit."""
        return (await self._api.save_work(self._sandbox))["commit"]

    async def diff(self) -> bytes:
        return base64.b64decode((await self._api.diff_work(self._sandbox))["patch"])

    async def apply(self) -> types.Applied:
        """Makes its changes in the directory that the workspace came from."""
        return await self._api.apply_work(self._sandbox)

    async def keep(self, branch: str) -> str | None:
        """Puts its work on a new branch, and gives the repository if that is the directory's."""
        return (await self._api.keep_work(self._sandbox, branch))["repository"]


@dataclass
class AsyncNotes:
    """Versioned text in notebooks, which no rewind changes."""

    _api: AsyncOperations

    async def notebooks(self) -> list[str]:
        return (await self._api.list_notebooks())["items"]

    async def get(self, notebook: str, key: str) -> types.Note:
        return await self._api.get_note(notebook, key)

    async def put(self, notebook: str, key: str, text: str, **options: Unpack[types.WriteNoteOptions]) -> int:
        """Writes the next version, and gives its number."""
        return (await self._api.write_note(notebook, key=key, text=text, **options))["version"]

    async def remove(self, notebook: str, key: str) -> None:
        await self._api.remove_note(notebook, key)

    async def versions(self, notebook: str, key: str) -> list[types.Note]:
        return (await self._api.list_note_versions(notebook, key))["items"]

    async def search(self, **query: Unpack[types.SearchNotesOptions]) -> list[types.Note]:
        return (await self._api.search_notes(**query))["items"]
