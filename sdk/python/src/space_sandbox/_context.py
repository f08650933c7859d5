"""The files of a build, as an archive for a server that cannot read them."""

import json
import posixpath
import re
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

from . import types
from ._wire import plain, span

WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def expression(pattern: str) -> re.Pattern[str]:
    """Matches what a line of a `.dockerignore` names, and all that is below that."""

    def translate(part: re.Match[str]) -> str:
        is_set = len(part[0]) > 2 and part[0].startswith("[")
        return WILDCARDS.get(part[0]) or (part[0].replace("[!", "[^") if is_set else re.escape(part[0][-1]))

    clean = posixpath.normpath(pattern).lstrip("/")
    return re.compile(re.sub(r"\*\*/?|\[[^]]+]|\\?.", translate, clean) + "(/.*)?", re.DOTALL)


def wanted_of(context: Path) -> Callable[[str, bool], bool]:
    """What the `.dockerignore` leaves out, such as a `.env`, does not leave this machine."""
    path = context / ".dockerignore"
    lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()] if path.exists() else []
    lines = [line for line in lines if line and not line.startswith("#")]
    rules = [(expression(line.removeprefix("!").strip()), line.startswith("!")) for line in lines]

    def is_wanted(name: str, is_directory: bool) -> bool:
        last = max((n for n, (rule, _) in enumerate(rules) if rule.fullmatch(name)), default=None)
        if last is None or rules[last][1] or name in ("", ".dockerignore"):
            return True
        # A later exception may keep something in a directory.
        return is_directory and any(is_exception for _, is_exception in rules[last:])

    return is_wanted


def pack(options: types.BuildTemplateOptions, output: IO[bytes]) -> None:
    """Writes the body of `BuildTemplateFromFiles`: the request on one line, and then the archive."""
    request = options.copy()
    sources: list[tuple[Path, str, Callable[[str, bool], bool]]] = []

    def place(path: str, is_wanted: Callable[[str, bool], bool] = lambda *_: True) -> str:
        sources.append((Path(path).resolve(), f"{len(sources)}/{Path(path).name}", is_wanted))
        return sources[-1][1]

    if dockerfile := options.get("dockerfile"):
        context = options.get("context") or str(Path(dockerfile).parent)
        request["dockerfile"] = place(dockerfile)
        request["context"] = place(context, wanted_of(Path(context)))
    request["steps"] = [
        {"copy": {"from": place(step["copy"]["from"]), "to": step["copy"]["to"]}} if "copy" in step else step
        for step in options.get("steps", [])
    ]
    if isinstance(seconds := options.get("ready_timeout"), int | float):
        request["ready_timeout"] = span(seconds)
    output.write(json.dumps(request, default=plain).encode() + b"\n")
    with tarfile.open(fileobj=output, mode="w|", format=tarfile.GNU_FORMAT) as archive:

        def add(path: Path, name: PurePosixPath, below: str, is_wanted: Callable[[str, bool], bool]) -> None:
            is_directory = path.is_dir() and not path.is_symlink()
            if is_wanted(below, is_directory):
                archive.add(path, str(name), recursive=False, filter=lambda it: None if it.isdev() else it)
                for child in sorted(path.iterdir()) if is_directory else []:
                    add(child, name / child.name, f"{below}/{child.name}".lstrip("/"), is_wanted)

        for path, name, is_wanted in sources:
            add(path, PurePosixPath(name), "", is_wanted)
    output.seek(0)
