"""Commands and processes in a sandbox."""

from __future__ import annotations

import base64
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Unpack

from .. import types
from .._blocking import settled
from ..errors import CallInterruptedError, SpaceError
from ..values import Chunk, MiB, Output, Status
from .operations import AsyncOperations

DEFAULT_OUTPUT = 64 * MiB
# More would not fit in a request, so it is sent once the process has started.
MAX_INLINE_INPUT = MiB
SIGKILL = 9


def as_line(command: str | Sequence[str]) -> types.Line:
    return command if isinstance(command, str) else list(command)


def as_bytes(data: str | bytes | bytearray | memoryview) -> bytes:
    return data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)


def status_of(exit: types.Exit) -> Status:
    return Status(exit.get("code"), exit.get("signal"), exit["timed_out"], exit["out_of_memory"])


async def collect(
    events: AsyncIterator[types.ProcessEvent], max_output: int, listener: Callable[[Chunk], object] | None
) -> Output:
    kept = {"stdout": bytearray(), "stderr": bytearray()}
    truncated = False
    status = None
    async for event in events:
        if event["type"] == "output":
            data = base64.b64decode(event["data"])
            room = max_output - len(kept[event["stream"]])
            kept[event["stream"]] += data[:room]
            truncated |= len(data) > room
            if listener:
                await settled(listener(Chunk(event["stream"], event["offset"], data)))
        elif event["type"] == "gap":
            truncated = True
        elif event["type"] == "exited":
            status = status_of(event)
    if not status:
        raise CallInterruptedError("the response ended before the command did")
    stdout, stderr = map(bytes, kept.values())
    return Output(**vars(status), stdout_bytes=stdout, stderr_bytes=stderr, truncated=truncated)


class AsyncCommands:
    """The part of a sandbox that runs commands."""

    _api: AsyncOperations
    id: str

    async def run(
        self,
        command: str | Sequence[str],
        *,
        input: str | bytes | None = None,
        max_output: int = DEFAULT_OUTPUT,
        on_output: Callable[[Chunk], object] | None = None,
        **options: Unpack[types.RunCommandOptions],
    ) -> Output:
        """Runs a program with its arguments, or a line for the shell, to its end.

        A status other than zero is no error, and neither is a `timeout`: see `Output.check`. If the
        call is cancelled or interrupted, the command is killed with all that it started.
        `on_output` gets all of the output as it comes, and `max_output` bytes of each stream are kept.
        """
        data = None if input is None else as_bytes(input)
        if data and len(data) > MAX_INLINE_INPUT:
            options["spool"] = True
            process = await self.spawn(command, open_input=True, **options)
            return await process._feed_and_collect(data, max_output, on_output)
        line = as_line(command)
        text = None if data is None else base64.b64encode(data).decode()
        if on_output or max_output > DEFAULT_OUTPUT:
            async with self._api.stream_command(self.id, line, "base64", text, **options) as events:
                return await collect(events, max_output, on_output)
        ran = await self._api.run_command(self.id, line, "base64", text, max_output, **options)
        return Output(
            **vars(status_of(ran)),
            stdout_bytes=base64.b64decode(ran["stdout"]),
            stderr_bytes=base64.b64decode(ran["stderr"]),
            truncated=ran["truncated"],
        )

    shell = run

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        open_input: bool = False,
        **options: Unpack[types.StartProcessOptions],
    ) -> AsyncProcess:
        """Starts a command in the background. It outlives this client, and goes on in forks."""
        started = await self._api.start_process(self.id, as_line(command), open_input=open_input, **options)
        return self.attach(started["process"])

    def attach(self, process: int) -> AsyncProcess:
        """A handle for a process, such as one that a fork has from its original."""
        return AsyncProcess(self._api, self.id, process)

    async def processes(self) -> list[types.Process]:
        """The processes that were started through SPACE, the oldest first."""
        return (await self._api.list_processes(self.id))["items"]


class AsyncProcess:
    """A process in the background. The guest keeps the latest 1 MiB of each stream, or with `spool` all."""

    def __init__(self, api: AsyncOperations, sandbox: str, id: int) -> None:
        self._api = api
        self._sandbox = sandbox
        self.id = id

    def __repr__(self) -> str:
        return f"<process {self.id} of {self._sandbox}>"

    async def send(self, data: str | bytes, *, close: bool = False) -> None:
        """Writes to its input, which `open_input` or a `terminal` has left open, and may close that."""
        await self._api.send_input(self._sandbox, self.id, as_bytes(data), close=close)

    async def follow(self, **offsets: Unpack[types.FollowProcessOptions]) -> AsyncIterator[Chunk]:
        """Its output as it comes, until it ends."""
        async with self._api.follow_process(self._sandbox, self.id, **offsets) as events:
            async for event in events:
                if event["type"] == "output":
                    yield Chunk(event["stream"], event["offset"], base64.b64decode(event["data"]))

    async def output(
        self, *, max_output: int = DEFAULT_OUTPUT, on_output: Callable[[Chunk], object] | None = None
    ) -> Output:
        """Waits until it ends, and gives what it printed."""
        async with self._api.follow_process(self._sandbox, self.id) as events:
            return await collect(events, max_output, on_output)

    async def wait(self) -> Status:
        return status_of(await self._api.wait_for_process(self._sandbox, self.id))

    async def signal(self, number: int) -> None:
        """Sends a signal, by its number in Linux, to it and to all that it started."""
        await self._api.signal_process(self._sandbox, self.id, number)

    async def kill(self) -> Status:
        await self.signal(SIGKILL)
        return await self.wait()

    async def resize(self, rows: int, columns: int) -> None:
        await self._api.resize_terminal(self._sandbox, self.id, rows=rows, columns=columns)

    async def _feed_and_collect(
        self, data: bytes, max_output: int, on_output: Callable[[Chunk], object] | None
    ) -> Output:
        try:
            try:
                await self.send(data, close=True)
            except SpaceError as error:
                # A process may end without reading its input.
                if not error.from_guest:
                    raise
            return await self.output(max_output=max_output, on_output=on_output)
        except BaseException:
            with suppress(SpaceError):
                await self.signal(SIGKILL)
            raise
