"""Makes the parts of the package that are not written by hand, and puts the `space` program in the wheel."""

import json
import os
import re
import runpy
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import unasync
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# What the synchronous code has in place of each name. Our own classes lose their `Async` too.
SYNCHRONOUS = {
    "AbstractAsyncContextManager": "AbstractContextManager",
    "AsyncClient": "Client",
    "AsyncHTTPTransport": "HTTPTransport",
    "aclose": "close",
    "aiter_bytes": "iter_bytes",
    "aread": "read",
    "in_thread": "in_place",
    "loop_for_callbacks": "no_loop",
    "settled": "already_settled",
    "undoing_if_cancelled": "never_cancelled",
}


def make_synchronous(package: Path) -> None:
    sources = sorted((package / "_async").glob("*.py"))
    classes = [name for path in sources for name in re.findall(r"(?m)^class Async(\w+)", path.read_text())]
    names = SYNCHRONOUS | {f"Async{name}": name for name in classes}
    shutil.rmtree(package / "_sync", ignore_errors=True)
    rule = unasync.Rule(str(package / "_async"), str(package / "_sync"), additional_replacements=names)
    unasync.unasync_files([str(path) for path in sources], [rule])


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        package = root / "src/space_sandbox"
        document = json.loads((root / "../../space-server/openapi.json").read_bytes())
        types, operations = runpy.run_path(str(root / "build_hooks/from_openapi.py"))["translate"](document)
        (package / "types.py").write_text(types, encoding="utf-8")
        (package / "_async/operations.py").write_text(operations, encoding="utf-8")
        make_synchronous(package)
        build_data["artifacts"] += ["/src/space_sandbox/**/*.py"]
        # Without the program, the wheel is a client for any system.
        if directory := os.environ.get("SPACE_PACKAGE_FILES"):
            files = {path.name: str(path) for path in Path(directory).resolve().iterdir()}
            build_data["shared_scripts"] = {files.pop("space"): "space"}
            build_data["shared_data"] = {path: f"lib/space-sandbox/{name}" for name, path in files.items()}
            build_data["tag"] = "py3-none-" + re.sub(r"\W", "_", sysconfig.get_platform())
            build_data["pure_python"] = False
