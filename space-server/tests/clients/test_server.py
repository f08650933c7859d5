"""The server as its operator meets it: its document, its metrics, and its end."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
from conftest import until
from e2b import Sandbox


def test_schemathesis_finds_no_server_error(server, tmp_path):
    space = "--namespace fuzz"
    key = server.space(f"{space} key create --role operator")
    server.space(f"{space} template build base --memory 256M --from", f"tar:{os.environ['SPACE_TEST_ROOT']}")
    server.space(f"{space} create base --name box")
    # One sandbox is there for the requests to find, and no other can be made.
    server.space(f"{space} quota --sandboxes 1 --cpus 1 --memory 256M --checkpoints 1")
    assert httpx.get(f"{server.url}/v1/sandboxes/box", headers={"X-API-Key": key}).status_code == 200
    left_out = ["OpenSession", "WatchEvents", "AwaitQuestions", "WatchDirectory"]
    left_out += ["FollowProcess", "WaitForProcess", "ConnectToPort"]
    # The hooks cannot keep an image in its body from being looked for in a registry.
    left_out += ["BuildTemplateFromFiles"]
    run = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    run += ["--header", f"Authorization: Bearer {key}"]
    run += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "1"]
    run += ["--phases", "coverage,fuzzing", "--max-examples", "10", "--request-timeout", "120"]
    run += [word for name in left_out for word in ["--exclude-operation-id", name]]
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py"))}
    assert subprocess.run(run, cwd=tmp_path, env=os.environ | hooks, check=False).returncode == 0
    server.space(f"{space} rm box")


def test_the_command_line_uses_a_server_by_its_url(server):
    new = json.loads(
        server.space("--json --namespace shop key create --role viewer --lifetime 1h --label ci")
    )
    remote = {"SPACE_URL": server.url, "SPACE_KEY": new["secret"]}
    assert (
        server.space("--json template ls", **remote),
        "ci" in server.space("--namespace shop key ls"),
    ) == ("[]", True)
    server.space("--namespace shop key revoke", new["key"]["id"])
    refused = subprocess.run(
        server.command("ls"), env=os.environ | remote, capture_output=True, text=True, check=False
    )
    assert refused.returncode == 125 and "revoked" in refused.stderr
    assert json.loads(server.space("openapi")) == httpx.get(f"{server.url}/openapi.json").json()


def test_a_shutdown_loses_nothing(server):
    sandbox = Sandbox.create(timeout=3600)
    waiting = sandbox.commands.run("read word; echo $word", background=True, stdin=True, timeout=0)
    waiting.disconnect()
    under_way = sandbox.commands.run("until [ -e /go ]; do sleep 0.1; done; echo finished", background=True)
    assert httpx.get(f"{server.url}/readyz").status_code == 200

    server.process.send_signal(signal.SIGTERM)
    until(lambda: httpx.get(f"{server.url}/readyz").status_code == 503)
    assert httpx.get(f"{server.url}/healthz").status_code == 200
    assert (
        httpx.get(f"{server.url}/v1/sandboxes", headers={"X-API-Key": os.environ["E2B_API_KEY"]}).status_code
        == 503
    )
    server.space("exec", sandbox.sandbox_id, "--", "touch", "/go")
    assert (under_way.wait().stdout, server.process.wait()) == ("finished\n", 0)

    server.start()
    with sandbox:
        assert sandbox.get_info().state == "running"
        again = sandbox.commands.connect(waiting.pid)
        sandbox.commands.send_stdin(waiting.pid, "alive\n")
        assert again.wait().stdout == "alive\n"
