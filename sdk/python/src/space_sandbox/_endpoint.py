"""Where a runtime is, and the start of the home's own."""

import json
import os
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from typing import Any

import httpx

from .errors import HostSetupError, InvalidInputError, IoError, UnavailableError, error_from

StrPath = str | os.PathLike[str]


def program() -> str:
    """The `space` that came in the wheel, or else the one on `PATH`."""
    carried = (file for file in metadata.files("space-sandbox") or [] if file.name == "space")
    return str(next((file.locate() for file in carried), "space"))


@contextmanager
def running(home: StrPath | None, backend: str | None) -> Iterator[str]:
    """Gives the URL of a home's runtime, which is started if need be, and stays until the block ends."""
    command = [program(), "--json", "connect"]
    command += [f"--home={os.fspath(home)}"] if home else []
    command += [f"--backend={backend}"] if backend else []
    environment = {name: value for name, value in os.environ.items() if name != "SPACE_URL"}
    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    except FileNotFoundError:
        remedy = "install the wheel for Linux, or give the URL of a server"
        raise HostSetupError("there is no `space` program to run sandboxes here", remedy=remedy) from None
    with process:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise IoError(f"`space connect` ended with status {process.wait()}")
        if "error" in (reply := json.loads(line)):
            raise error_from(reply["error"])
        try:
            yield reply["url"]
        finally:
            # Its input may stay open in a fork of this process.
            process.terminate()


class Endpoint:
    """How to reach a server, in the terms of httpx."""

    def __init__(self, url: str, key: str | None, authority: StrPath | None, held: ExitStack) -> None:
        self.url = url
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
        self.client: dict[str, Any] = {"timeout": httpx.Timeout(None, connect=30), "limits": limits}
        self.socket: dict[str, Any] = {}
        """The arguments of a transport, if the server is at a Unix socket."""
        if key:
            if not (key.strip().isascii() and key.strip().isprintable()):
                raise InvalidInputError("the key has characters that no key has")
            self.client["headers"] = {"authorization": f"Bearer {key.strip()}"}
        if url.startswith("unix:"):
            self.client["base_url"] = "http://space"
            self.socket = {"uds": short_address(url.removeprefix("unix:"), held), "limits": limits}
            # There is no TLS on a socket, and loading the authorities takes long.
            self.socket["verify"] = False
        elif url.startswith(("http://", "https://")):
            self.client |= {"base_url": url, "verify": ssl.create_default_context(cafile=authority)}
        else:
            remedy = "write unix:PATH, http://HOST:PORT or https://HOST:PORT"
            raise InvalidInputError(f"{url!r} is not the URL of a runtime", remedy=remedy)


def short_address(path: str, held: ExitStack) -> str:
    """A name for a socket that fits in an address, however deep it lies."""
    if sys.platform != "linux":
        return path
    try:
        directory = os.open(os.path.dirname(path) or ".", os.O_PATH)
    except OSError as error:
        raise UnavailableError(f"cannot reach unix:{path}: {error.strerror}") from error
    held.callback(os.close, directory)
    return f"/proc/self/fd/{directory}/{os.path.basename(path)}"
