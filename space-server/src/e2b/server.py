"""Serves E2B's calls for running code, inside a sandbox. Each context is a process of kernel.py."""

from __future__ import annotations

import codecs
import errno
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Iterator

KERNEL = os.path.join(os.path.dirname(__file__), "kernel.py")
LANGUAGES = ("python", "bash")
# How many seconds code has to heed an interrupt, before its context is restarted.
PATIENCE = 10


class Refusal(Exception):
    """A status, and the words for it."""


class Context:
    def __init__(self, name: str, language: str, cwd: str) -> None:
        if language not in LANGUAGES:
            raise Refusal(501, f"the language {language} is not supported")
        if not os.path.isdir(cwd):
            raise Refusal(400, f"{cwd} is not a directory")
        self.about = {"id": name, "language": language, "cwd": cwd}
        self.turn = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        read, write = os.pipe()
        self.events = open(read, "rb", buffering=0)  # noqa: SIM115
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [sys.executable, KERNEL, str(write), self.about["language"]],
            cwd=self.about["cwd"],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            pass_fds=[write],
            start_new_session=True,
        )
        os.close(write)
        return process

    def signal(self, number: int) -> None:
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def end(self) -> None:
        process = self.process
        self.signal(signal.SIGKILL)
        if process:
            process.wait()

    def run(self, request: bytes, client: int) -> Iterator[dict[str, Any]]:
        """Gives what comes of a request. If the client hangs up, the code is interrupted."""
        if not self.process or self.process.poll() is not None:
            self.process = self.start()
        process = self.process
        assert process.stdin and process.stdout and process.stderr
        process.stdin.write(request + b"\n")
        process.stdin.flush()
        events, pending, deadline = self.events.fileno(), b"", None
        lanes = {process.stdout.fileno(): "stdout", process.stderr.fileno(): "stderr"}
        decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in lanes}

        def printed(fd: int) -> Iterator[dict[str, Any]]:
            # One read empties a pipe.
            data = os.read(fd, 1 << 20)
            text = decoders[fd].decode(data)
            if text:
                yield {"type": lanes[fd], "text": text, "timestamp": time.time_ns()}
            if not data:
                del lanes[fd]

        while True:
            watched = [events, *lanes] + ([] if deadline else [client])
            ready = select.select(watched, [], [], 1)[0]
            if client in ready:
                deadline = time.monotonic() + PATIENCE
                self.signal(signal.SIGINT)
            elif deadline and time.monotonic() > deadline:
                self.end()
            # What was printed before an event is in its pipe by the time that the event is read.
            data = os.read(events, 1 << 20) if events in ready else b""
            for fd in select.select(list(lanes), [], [], 0)[0]:
                yield from printed(fd)
            if not data and (events in ready or process.poll() is not None):
                why = f"Python ended with the status {process.wait()}, and its variables are lost"
                yield {"type": "error", "name": "KernelDied", "value": why, "traceback": why}
                return
            *lines, pending = (pending + data).split(b"\n")
            for event in map(json.loads, lines):
                yield event
                if event["type"] == "end_of_execution":
                    return


contexts: dict[str, Context] = {}


def find(name: str) -> Context:
    if name not in contexts:
        raise Refusal(404, f"there is no context {name}")
    return contexts[name]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass

    def answer(self, status: int, text: str, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def execute(self, request: dict[str, Any]) -> None:
        language = request.get("language") or "python"
        name = request.get("context_id")
        context = (
            find(name) if name else contexts.setdefault(language, Context(language, language, os.getcwd()))
        )
        self.answer(200, "", "application/x-ndjson")
        with context.turn:
            # Code whose client gave up while it waited for its turn is not run.
            if select.select([self.connection], [], [], 0)[0]:
                return
            for event in context.run(json.dumps(request).encode(), self.connection.fileno()):
                with suppress(OSError):
                    self.wfile.write(json.dumps(event).encode() + b"\n")

    def route(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        call = [self.command, *self.path.partition("?")[0].strip("/").split("/")]
        result: object = {}
        if call == ["POST", "execute"]:
            return self.execute(request)
        if call == ["POST", "contexts"]:
            name, cwd = os.urandom(16).hex(), request.get("cwd") or os.getcwd()
            contexts[name] = Context(name, request.get("language") or "python", cwd)
            result = contexts[name].about
        elif call == ["GET", "contexts"]:
            result = [context.about for context in list(contexts.values())]
        elif call[:2] == ["POST", "contexts"] and call[3:] == ["restart"]:
            find(call[2]).end()
        elif call[:2] == ["DELETE", "contexts"] and len(call) == 3:
            find(call[2]).end()
            contexts.pop(call[2], None)
        else:
            raise Refusal(501, f"{self.command} {self.path} is not supported")
        self.answer(200, json.dumps(result))

    def serve(self) -> None:
        try:
            self.route()
        except Refusal as refusal:
            self.answer(refusal.args[0], refusal.args[1], "text/plain")

    do_GET = do_POST = do_DELETE = serve


class Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


def main() -> None:
    contexts["python"] = Context("python", "python", os.getcwd())
    try:
        server = Server(("127.0.0.1", 49999), Handler)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        server = None
    print("ready", flush=True)
    if server:
        server.serve_forever()


main()
