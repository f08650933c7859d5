"""One context for code. It reads a request on each line, and writes events to the given descriptor."""

from __future__ import annotations

import ast
import base64
import builtins
import fcntl
import inspect
import io
import json
import linecache
import os
import shlex
import signal
import subprocess
import sys
import traceback
import types
from contextlib import suppress
from typing import Any

FORMS = ("html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript")

events = os.fdopen(int(sys.argv[1]), "w", buffering=1)
language = sys.argv[2]
# This module lives on beside the one that takes its name.
kernel, main = sys.modules["__main__"], types.ModuleType("__main__")
loop: Any = None
bash: Bash | None = None
# The variables without those of one call.
plain = dict(os.environ)


def flush() -> None:
    for output in (sys.stdout, sys.stderr):
        with suppress(Exception):
            output.flush()


def emit(kind: str, **fields: object) -> None:
    flush()
    events.write(json.dumps({"type": kind, **fields}, default=repr) + "\n")


def display(value: Any, is_main_result: bool = False) -> None:
    """Shows a value in each form that it has, by Jupyter's convention."""
    forms: dict[str, object] = {}
    for form in FORMS:
        with suppress(Exception):
            shown = getattr(value, f"_repr_{form}_")()
            forms[form] = shown[0] if isinstance(shown, tuple) else shown
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot and isinstance(value, pyplot.Figure):
        picture = io.BytesIO()
        value.savefig(picture, format="png", bbox_inches="tight")
        forms["png"] = picture.getvalue()
        pyplot.close(value)
    for form, shown in forms.items():
        if isinstance(shown, bytes):
            forms[form] = base64.b64encode(shown).decode()
    # E2B gives a string without its quotes.
    text = value if isinstance(value, str) else repr(value)
    emit("result", text=text, is_main_result=is_main_result, **forms)


def evaluate(tree: Any, name: str, mode: str) -> Any:
    global loop
    code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    value = eval(code, main.__dict__)
    if not code.co_flags & inspect.CO_COROUTINE:
        return value
    import asyncio

    loop = loop or asyncio.new_event_loop()
    return loop.run_until_complete(value)


def shell(line: str) -> int:
    flush()
    return subprocess.run(["bash", "-c", line], check=False).returncode


class Bash:
    """One shell for all the cells of a context, so that they share its variables and its directory."""

    # An interrupt ends the cell and not the shell. The cell has neither of the two pipes.
    LOOP = """trap 'continue 1000' INT
        while echo "$__cell $?" >&{1}; IFS= read -r -d '' __code <&{0}; do eval "$__code" {0}<&- {1}>&-; done"""

    def __init__(self) -> None:
        (their_input, own_output), (own_input, their_output) = os.pipe(), os.pipe()
        # Scripts use the low descriptors for themselves.
        pipes = [fcntl.fcntl(it, fcntl.F_DUPFD_CLOEXEC, 200) for it in (their_input, their_output)]
        self.process = subprocess.Popen(["bash", "-c", self.LOOP.format(*pipes)], pass_fds=pipes, env=plain)
        for descriptor in [their_input, their_output, *pipes]:
            os.close(descriptor)
        self.cells, self.statuses = os.fdopen(own_output, "w", encoding="utf-8"), os.fdopen(own_input)
        self.count = 0

    def run(self, source: str, variables: dict[str, str]) -> int:
        self.count += 1
        names = filter(str.isidentifier, variables)
        settings = "".join(f"{name}={shlex.quote(variables[name])} " for name in names)
        self.cells.write(f"__cell={self.count}; {settings}eval {shlex.quote(source.replace(chr(0), ''))}\0")
        self.cells.flush()
        for line in self.statuses:
            cell, _, status = line.partition(" ")
            if cell == str(self.count):
                return int(status)
        return self.process.wait()


def parse(source: str, name: str) -> ast.Module:
    try:
        return ast.parse(source, name)
    except SyntaxError as error:
        # A line that starts with `!` or `%pip` is for the shell, as in a notebook.
        lines, at = source.split("\n"), (error.lineno or 0) - 1
        line = lines[at].lstrip() if 0 <= at < len(lines) else ""
        if not line.startswith(("!", "%pip", "%matplotlib")):
            raise
        call = "pass" if line.startswith("%matplotlib") else f"_exit_code = _shell({line[1:]!r})"
        lines[at] = lines[at][: -len(line)] + call
        return parse("\n".join(lines), name)


def run(source: str, name: str, variables: dict[str, str]) -> None:
    global bash
    if language == "bash":
        if not bash or bash.process.poll() is not None:
            bash = Bash()
        status = bash.run(source, variables)
        if status:
            raise subprocess.CalledProcessError(status, "bash")
        return
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    tree = parse(source, name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    evaluate(tree, name, "exec")
    if isinstance(last, ast.Expr):
        value = evaluate(ast.Expression(last.value), name, "eval")
        if value is not None and not source.rstrip().endswith(";"):
            display(value, True)
    show_figures()


def show_figures() -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    for number in pyplot.get_fignums() if pyplot else []:
        display(sys.modules["matplotlib.pyplot"].figure(number))


def report(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<cell"):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    emit("error", name=type(error).__name__, value=str(error), traceback="".join(lines))


def machine() -> str:
    with suppress(OSError), open("/etc/machine-id") as file:
        return file.read()
    return ""


def reseed() -> None:
    """Gives a fork of the sandbox its own random numbers, as Python gives a fork of a process."""
    for name in ("random", "numpy.random"):
        with suppress(KeyError, AttributeError):
            sys.modules[name].seed()


def serve() -> None:
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(events.fileno(), False)
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, "utf-8", "backslashreplace") for fd in (1, 2))
    here = os.path.dirname(__file__)
    sys.path.append(here)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), here]))
    os.environ.setdefault("MPLBACKEND", "module://space_inline")
    vars(builtins).update(display=display, _shell=shell, _show_figures=show_figures)
    sys.modules["__main__"], sys.path[0], sys.argv[1:] = main, "", []
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    seeded_on = machine()
    for count, request in enumerate(map(json.loads, requests), 1):
        if seeded_on != (seeded_on := machine()):
            reseed()
        variables = request.get("env_vars") or {}
        before = {name: os.environ[name] for name in variables if name in os.environ}
        emit("number_of_executions", execution_count=count)
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                os.environ.update(variables)
                run(request["code"], f"<cell {count}>", variables)
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except BaseException as error:  # noqa: BLE001
            report(error)
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
        emit("end_of_execution")


serve()
