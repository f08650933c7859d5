"""What the asynchronous code and its synchronous copy do differently."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple

from .errors import SpaceError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


async def in_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    return await asyncio.to_thread(function, *arguments)


def in_place(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    return function(*arguments)


def loop_for_callbacks() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def no_loop() -> asyncio.AbstractEventLoop | None:
    """A synchronous call blocks any loop that it is made in, so that could run no callback."""
    return None


async def settled(outcome: object) -> None:
    """Waits for what a callback has returned, if that is a coroutine."""
    if inspect.isawaitable(outcome):
        await outcome


def already_settled(outcome: object) -> None:
    if inspect.iscoroutine(outcome):
        outcome.close()
        raise TypeError("an asynchronous `on_output` needs an `AsyncRuntime`")


# The event loop keeps only weak references to its tasks.
UNDOING: set[asyncio.Task[None]] = set()


async def undoing_if_cancelled(call: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[None]]) -> T:
    """The runtime finishes such a call even if its caller has left, so someone must take the result."""
    task = asyncio.create_task(call)

    async def clean_up() -> None:
        with suppress(SpaceError):
            await undo(await task)

    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        UNDOING.add(cleaning := asyncio.create_task(clean_up()))
        cleaning.add_done_callback(UNDOING.discard)
        raise


def never_cancelled(result: T, undo: Callable[[T], None]) -> T:
    return result
