"""A sandbox's files."""

from __future__ import annotations

import base64
import builtins
import os
import tempfile
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import IO

from .. import _archive, types
from .._blocking import in_thread
from .._endpoint import StrPath
from ..errors import InvalidInputError, NotFoundError
from ..values import GiB, MiB
from .commands import as_bytes
from .operations import AsyncOperations


def exact(file: types.FileInfo) -> types.FileInfo:
    """Gives a name that is not UTF-8 as Python's `os` does, so that it can be passed back."""
    if name := file.get("name_base64"):
        file["name"] = base64.b64decode(name).decode(errors="surrogateescape")
    if target := file.get("target_base64"):
        file["target"] = base64.b64decode(target).decode(errors="surrogateescape")
    return file


async def chunks_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    while data := await in_thread(file.read, MiB):
        yield data


async def save(chunks: AsyncIterator[bytes], file: IO[bytes], limit: int) -> None:
    async for data in chunks:
        if file.tell() + len(data) > limit:
            raise InvalidInputError(
                f"the download is over its limit of {limit} bytes", remedy="raise `limit`"
            )
        await in_thread(file.write, data)


class AsyncFiles:
    """A sandbox's files, as its user sees them. A relative path starts from its working directory."""

    def __init__(self, api: AsyncOperations, sandbox: str, user: str | None = None) -> None:
        self._api = api
        self._sandbox = sandbox
        self._user = user

    def user(self, user: str | None) -> AsyncFiles:
        """The same files, with the rights of `user` or `user:group`."""
        return AsyncFiles(self._api, self._sandbox, user)

    def open(
        self, path: StrPath, *, offset: int = 0, length: int | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """The content of a file, a piece at a time."""
        return self._api.read_file(
            self._sandbox, os.fspath(path), user=self._user, offset=offset, length=length
        )

    async def read(
        self, path: StrPath, *, offset: int = 0, length: int | None = None, limit: int = GiB
    ) -> bytes:
        """The content of a file. More than `limit` bytes are an error, as a guest can offer any number."""
        content = bytearray()
        async with self.open(path, offset=offset, length=length) as chunks:
            async for data in chunks:
                content += data
                if len(content) > limit:
                    remedy = "raise `limit`, or use `open` or `download`"
                    raise InvalidInputError(f"{os.fspath(path)!r} has over {limit} bytes", remedy=remedy)
        return bytes(content)

    async def read_text(self, path: StrPath) -> str:
        return (await self.read(path)).decode()

    async def write(
        self, path: StrPath, content: str | bytes | AsyncIterable[bytes], *, mode: int | None = None
    ) -> None:
        """Replaces a file in one step, and makes the directories that it lacks."""
        if content is None:
            raise TypeError("the content is None")
        body = as_bytes(content) if isinstance(content, str | bytes | bytearray | memoryview) else content
        await self._api.write_file(self._sandbox, os.fspath(path), body, user=self._user, mode=mode)

    async def stat(self, path: StrPath, *, follow: bool = True) -> types.FileInfo:
        return exact(
            await self._api.get_file_info(self._sandbox, os.fspath(path), user=self._user, follow=follow)
        )

    async def exists(self, path: StrPath) -> bool:
        try:
            return bool(await self.stat(path))
        except NotFoundError as error:
            if error.from_guest:
                return False
            raise

    async def list(self, path: StrPath = ".") -> builtins.list[types.FileInfo]:
        """What is in a directory, in order of name."""
        files: builtins.list[types.FileInfo] = []
        cursor = None
        while True:
            page = await self._api.list_directory(
                self._sandbox, os.fspath(path), user=self._user, cursor=cursor
            )
            files += map(exact, page["items"])
            if not (cursor := page.get("next")):
                return files

    async def mkdir(self, path: StrPath) -> None:
        """Makes a directory and its parents. One that exists is no error."""
        await self._api.make_directory(self._sandbox, os.fspath(path), user=self._user)

    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        await self._api.remove_file(self._sandbox, os.fspath(path), user=self._user, recursive=recursive)

    async def rename(self, path: StrPath, to: StrPath) -> None:
        await self._api.rename_file(self._sandbox, os.fspath(path), os.fspath(to), user=self._user)

    async def chmod(self, path: StrPath, mode: int) -> None:
        await self._api.set_file_mode(self._sandbox, path=os.fspath(path), mode=mode, user=self._user)

    async def symlink(self, target: StrPath, link: StrPath) -> None:
        await self._api.make_symlink(self._sandbox, os.fspath(link), os.fspath(target), user=self._user)

    def watch(
        self, path: StrPath, *, recursive: bool = False
    ) -> AbstractAsyncContextManager[AsyncIterator[types.FileChange]]:
        """The changes in a directory. None is missed once the block has been entered."""
        return self._api.watch_directory(self._sandbox, os.fspath(path), user=self._user, recursive=recursive)

    async def upload(self, local: StrPath, to: StrPath) -> None:
        """Copies a file of this machine to the path `to`, or merges a directory into it."""
        source = Path(local)
        if not source.is_dir():
            with await in_thread(_archive.read, source) as file:
                return await self.write(to, chunks_of(file), mode=source.stat().st_mode & 0o777)
        with tempfile.TemporaryFile() as archive:
            await in_thread(_archive.pack, source, archive)
            await self._api.write_tree(self._sandbox, os.fspath(to), chunks_of(archive), user=self._user)

    async def download(self, path: StrPath, local: StrPath, *, limit: int = 64 * GiB) -> None:
        """Copies a file to the path `local`, or merges a directory into it. Nothing outside that is written."""
        destination = Path(local)
        found = await self.stat(path)
        if found["kind"] != "directory":
            destination.parent.mkdir(parents=True, exist_ok=True)
            mode = _archive.as_private(found["mode"], destination)
            with _archive.replacing(destination) as draft, _archive.create(draft, mode) as file:
                async with self.open(path) as chunks:
                    return await save(chunks, file, limit)
        with tempfile.TemporaryFile() as archive:
            # With the dot, a link to a directory is followed.
            async with self._api.read_tree(self._sandbox, f"{os.fspath(path)}/.", user=self._user) as chunks:
                await save(chunks, archive, limit)
            await in_thread(_archive.unpack, archive, destination)
