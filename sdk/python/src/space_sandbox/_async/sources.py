"""Sandboxes, and what they start from: templates, pools and checkpoints."""

from __future__ import annotations

import base64
import builtins
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Unpack

from .. import _context, types
from .._blocking import in_thread, undoing_if_cancelled
from .._endpoint import StrPath
from .._wire import Where, filters, locate, moment
from .files import AsyncFiles, chunks_of
from .operations import AsyncOperations
from .sandbox import AsyncSandbox


@dataclass
class AsyncSandboxes:
    _api: AsyncOperations

    async def create(
        self, source: str | types.Template | types.Checkpoint, **options: Unpack[types.CreateSandboxOptions]
    ) -> AsyncSandbox:
        """Starts a sandbox from a template, a checkpoint or an image. It reaches nothing without a `policy`."""
        fields: Mapping[str, Any] = {"name": locate(source)} if isinstance(source, str) else source
        return await self._start(fields.get("id") or fields["name"], **options)

    async def import_archive(
        self, path: StrPath, **options: Unpack[types.CreateSandboxOptions]
    ) -> AsyncSandbox:
        """Starts a sandbox from what `Sandbox.export` has written."""
        return await self._start({"archive": os.path.abspath(path)}, **options)

    async def pull(
        self, bucket: types.Bucket, pushed: str, **options: Unpack[types.CreateSandboxOptions]
    ) -> AsyncSandbox:
        """Starts a sandbox from what `Sandbox.push` has sent under the name `pushed`."""
        return await self._start({"bucket": bucket, "name": pushed}, **options)

    async def _start(
        self, source: types.Source, **options: Unpack[types.CreateSandboxOptions]
    ) -> AsyncSandbox:
        async def start() -> AsyncSandbox:
            return AsyncSandbox(self._api, await self._api.create_sandbox(source, **options))

        return await undoing_if_cancelled(start(), AsyncSandbox.close)

    async def get(self, sandbox: str) -> AsyncSandbox:
        """A new handle for a sandbox, by name or id. This does not wake it."""
        return AsyncSandbox(self._api, await self._api.acquire_handle(sandbox))

    async def list(self, where: Where = None) -> builtins.list[types.SandboxInfo]:
        return (await self._api.list_sandboxes(filter=filters(where)))["items"]


@dataclass
class AsyncTemplates:
    """Booted images with their programs running, from which a sandbox starts as a fork does."""

    _api: AsyncOperations

    async def build(
        self,
        name: str,
        *,
        on_output: Callable[[bytes], object] | None = None,
        **options: Unpack[types.BuildTemplateOptions],
    ) -> types.Template:
        """Builds one from an `image` or a `dockerfile`, and `steps`. A server is sent the files that it needs."""
        if image := options.get("image"):
            options["image"] = locate(image)
        if dockerfile := options.get("dockerfile"):
            options["dockerfile"] = os.path.abspath(dockerfile)
        if context := options.get("context"):
            options["context"] = os.path.abspath(context)
        options["steps"] = [
            {"copy": {"from": os.path.abspath(step["copy"]["from"]), "to": step["copy"]["to"]}}
            if "copy" in step
            else step
            for step in options.get("steps", [])
        ]

        def listener(notice: Mapping[str, Any]) -> object:
            return on_output and "output" in notice and on_output(base64.b64decode(notice["output"]))

        api = self._api.reporting_to(listener)
        has_files = dockerfile or any("copy" in step for step in options["steps"])
        if not has_files or (api.connection.session.url or "unix:").startswith("unix:"):
            return await api.build_template(name, **options)
        with tempfile.TemporaryFile() as body:
            await in_thread(_context.pack, options, body)
            return await api.build_template_from_files(name, chunks_of(body))

    async def get(self, name: str) -> types.Template:
        return await self._api.get_template(name)

    async def list(self, where: Where = None) -> builtins.list[types.Template]:
        return (await self._api.list_templates(filter=filters(where)))["items"]

    async def remove(self, name: str) -> None:
        await self._api.remove_template(name)

    async def prune(self) -> int:
        """Empties the cache of all that nothing needs, and gives the number of things removed."""
        return (await self._api.prune_cache())["removed"]


@dataclass
class AsyncPools:
    """VMs that are kept ready."""

    _api: AsyncOperations

    async def set(self, template: str, size: int, **options: Unpack[types.SetPoolOptions]) -> types.PoolInfo:
        return await self._api.set_pool(template, size, **options)

    async def list(self) -> builtins.list[types.PoolInfo]:
        return (await self._api.list_pools())["items"]

    async def remove(self, template: str) -> None:
        await self._api.remove_pools(template)


@dataclass
class AsyncCheckpoints:
    _api: AsyncOperations

    async def get(self, id: str) -> types.Checkpoint:
        return await self._api.get_checkpoint(id)

    async def list(self, where: Where = None) -> builtins.list[types.Checkpoint]:
        return (await self._api.list_checkpoints(filter=filters(where)))["items"]

    async def remove(self, checkpoint: types.Checkpoint | str) -> None:
        await self._api.remove_checkpoint(moment(checkpoint))

    async def changes(
        self, since: types.Checkpoint | str, to: types.Checkpoint | str
    ) -> builtins.list[types.FileChange]:
        """The files that differ between two checkpoints, in order of path."""
        return (await self._api.compare_checkpoints(moment(to), moment(since)))["items"]

    @asynccontextmanager
    async def files(self, checkpoint: types.Checkpoint | str) -> AsyncIterator[AsyncFiles]:
        """The files that a checkpoint has. What is written there is gone when the block ends."""
        async with AsyncSandbox(self._api, await self._api.browse_checkpoint(moment(checkpoint))) as frozen:
            yield frozen.fs
