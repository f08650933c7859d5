"""Runs `true` through each SDK and by a bare request, in turns. `cargo xtask bench-sdks` prepares it."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory

from space_sandbox import AsyncRuntime, Runtime

SAMPLES = 1000


def bare_request(sandbox: str) -> str:
    body = json.dumps({"command": ["true"]})
    head = f"POST /v1/sandboxes/{sandbox}/commands HTTP/1.1\r\nhost: space\r\ncontent-length: {len(body)}"
    return f"{head}\r\n\r\n{body}"


def report(name: str, times: list[float], floor: list[float]) -> None:
    deciles, bare = quantiles(times, n=10), quantiles(floor, n=10)
    print(f"| {name} | {deciles[4]:.2f} | {deciles[8]:.2f} | {bare[4]:.2f} | {deciles[4] - bare[4]:.2f} |")


async def in_python(path: Path, name: str) -> None:
    url, request = f"unix:{path}", bare_request(name).encode()
    async with AsyncRuntime(url) as asynchronous:
        with Runtime(url) as synchronous, socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            sandbox, awaited = synchronous.sandboxes.get(name), await asynchronous.sandboxes.get(name)

            async def barely() -> None:
                connection.sendall(request)
                reply = connection.recv(4096)
                assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"}\n"), reply

            async def blocking() -> None:
                sandbox.run(["true"]).check()

            async def awaiting() -> None:
                (await awaited.run(["true"])).check()

            times: dict[Callable[[], Awaitable[None]], list[float]] = {barely: [], blocking: [], awaiting: []}
            for _ in range(SAMPLES):
                for way, taken in times.items():
                    began = time.perf_counter()
                    await way()
                    taken.append((time.perf_counter() - began) * 1000)
    report("Python", times[blocking], times[barely])
    report("Python, with `asyncio`", times[awaiting], times[barely])


def main(image: str, script: str) -> None:
    with TemporaryDirectory() as home, Runtime(home=home) as runtime:
        try:
            name, path = runtime.sandboxes.create(image).id, Path(home) / "socket"
            print("| Milliseconds | p50 | p90 | Bare request, p50 | Added |\n|---|--:|--:|--:|--:|")
            asyncio.run(in_python(path, name))
            node = ["node", script, str(path), name, bare_request(name), str(SAMPLES)]
            report("TypeScript", *json.loads(subprocess.check_output(node)))
        finally:
            runtime.shutdown()


main(*sys.argv[1:])
