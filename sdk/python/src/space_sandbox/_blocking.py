"""What the asynchronous code and its synchronous copy do differently."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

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
