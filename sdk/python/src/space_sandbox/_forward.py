"""A port of this machine that leads to one of a sandbox. It has a thread, so no event loop need be running."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import httpx

from ._endpoint import Endpoint

log = logging.getLogger("space_sandbox")
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def dial(endpoint: Endpoint) -> Stream:
    if endpoint.socket:
        return await asyncio.open_unix_connection(endpoint.socket["uds"])
    url = httpx.URL(endpoint.url)
    tls = endpoint.client["verify"] if url.scheme == "https" else None
    return await asyncio.open_connection(url.host, url.port or (443 if tls else 80), ssl=tls)


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    # TLS cannot be closed in one direction.
    writer.write_eof() if writer.can_write_eof() else writer.close()


async def relay(endpoint: Endpoint, request: bytes, client: Stream) -> None:
    with closing(client[1]), suppress(OSError, EOFError, asyncio.CancelledError):
        reader, writer = await dial(endpoint)
        with closing(writer):
            writer.write(request)
            status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0]
            if b" 101 " in status:
                await asyncio.gather(copy(client[0], writer), copy(reader, client[1]))
            else:
                log.warning("a forwarded connection was refused: %s", status.decode(errors="replace"))


@contextmanager
def forwarding(endpoint: Endpoint, path: str, headers: Mapping[str, str], local_port: int) -> Iterator[int]:
    fields = {**endpoint.client.get("headers", {}), **headers, "connection": "upgrade", "upgrade": "tcp"}
    head = httpx.Request("GET", endpoint.client["base_url"].rstrip("/") + path, headers=fields)
    lines = [b"GET %s HTTP/1.1" % head.url.raw_path, *(b"%s: %s" % it for it in head.headers.raw), b"", b""]
    if any(b"\n" in line or b"\r" in line for line in lines):
        raise ValueError("a header has a line break")

    async def serve(listener: socket.socket, ended: socket.socket) -> None:
        server = await asyncio.start_server(
            lambda *it: relay(endpoint, b"\r\n".join(lines), it), sock=listener
        )
        await asyncio.get_running_loop().sock_recv(ended, 1)
        server.close()

    ending, ended = socket.socketpair()
    with ending, ended, socket.create_server(("127.0.0.1", local_port)) as listener:
        ended.setblocking(False)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=asyncio.run, args=[serve(listener, ended)], daemon=True)
        thread.start()
        try:
            yield port
        finally:
            ending.close()
            thread.join()
