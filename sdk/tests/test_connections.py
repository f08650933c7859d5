"""The ways to a runtime, and that the SDK has all that a runtime offers."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import space_sandbox
from conftest import BACKEND, BIN, ROOT
from space_sandbox import (
    CallInterruptedError,
    InvalidInputError,
    PermissionDeniedError,
    Runtime,
    SpaceError,
    UnauthenticatedError,
    UnavailableError,
)

DOCUMENT = json.loads((Path(__file__).parents[2] / "space-server/openapi.json").read_text())
# These are for probes, for Prometheus, and for clients that speak the guest's protocol.
NOT_FOR_AN_SDK = {"Health", "Readiness", "Metrics", "OpenChannel", "WakeSandbox"}


def test_no_operation_is_missing():
    package = Path(space_sandbox.__file__).parent
    handles = "".join(it.read_text() for it in package.glob("_sync/*.py") if it.name != "operations.py")
    threads = (package / "_session.py").read_text() + (package / "_questions.py").read_text()

    def is_used(verb, path, name):
        method = re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()
        return re.search(rf"(_api|\))\.{method}\(", handles) or f'"{verb.upper()}", "{path}"' in threads

    operations = [
        (verb, path, it["operationId"]) for path, of in DOCUMENT["paths"].items() for verb, it in of.items()
    ]
    assert {it[2] for it in operations if not is_used(*it)} == NOT_FOR_AN_SDK


def test_each_kind_of_error_has_an_exception():
    kinds = {it["const"] for it in DOCUMENT["components"]["schemas"]["ErrorKind"]["oneOf"]}
    assert kinds == {it.kind for it in SpaceError.__subclasses__() if it.__name__ in space_sandbox.__all__}


@contextmanager
def serving(home, certificates, address):
    command = [BIN / "space", "--home", home, "--backend", BACKEND, "serve", "--listen", address]
    command += ["--tls-cert", certificates / "web.pem", "--tls-key", certificates / "web.key"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGTERM)


def test_a_server_needs_a_key_and_its_restart_loses_no_durable_sandbox(tmp_path, certificates, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    trust = {"authority": certificates / "ca.pem"}
    with serving(tmp_path, certificates, "127.0.0.1:0") as url:
        with Runtime(home=tmp_path) as admin:
            admin.templates.build("base", image=ROOT)
            operator, viewer = (admin.keys.create(role) for role in ["operator", "viewer"])
            with pytest.raises(PermissionDeniedError):
                Runtime(url, key=viewer["secret"], approver=print, **trust).about()
            admin.keys.revoke(viewer["key"]["id"])
            assert admin.keys.list() == [operator["key"]]
        with pytest.raises(UnauthenticatedError, match="revoked"):
            Runtime(url, key=viewer["secret"], **trust).about()
        with pytest.raises(UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            Runtime(url, key=operator["secret"]).about()
        runtime = Runtime(url, key=operator["secret"] + "\r\n", **trust)
        durable = runtime.sandboxes.create("base", name="durable")
        process = durable.spawn("cat", open_input=True)
    with pytest.raises(UnavailableError, match=url):
        durable.state()
    with serving(tmp_path, certificates, url.removeprefix("https://")):
        process.send("still here", close=True)
        assert process.output().stdout == "still here"
        assert not runtime.sandboxes.create("base").inspect()["durable"]
        durable.remove()
        runtime.close()
    with pytest.raises(CallInterruptedError, match="closed"):
        durable.state()


def test_a_wrong_address_is_named(tmp_path):
    for url, error in [("localhost:7700", InvalidInputError), (f"unix:{tmp_path}/socket", UnavailableError)]:
        with pytest.raises(error, match=url):
            Runtime(url).about()
    (tmp_path / "file").touch()
    with pytest.raises(SpaceError, match="file"):
        Runtime(home=tmp_path / "file").about()
