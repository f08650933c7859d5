"""Sandboxes from their start to their end."""

import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from conftest import until
from space_sandbox import AlreadyExistsError, CommandFailedError, MiB, QuotaExceededError, Runtime

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_checkpoint_fork_and_rewind(runtime, sandbox):
    sandbox.fs.write("/state", "before")
    before = sandbox.checkpoint(label="before")
    between = datetime.now()
    sandbox.fs.write("/state", "after")
    forks = [*sandbox.fork(count=2), sandbox.fork(at=before), runtime.sandboxes.create(before)]
    assert [it.fs.read_text("/state") for it in forks] == ["after", "after", "before", "before"]
    for fork in forks:
        fork.close()
    undo = sandbox.rewind(between)["undo"]
    assert sandbox.fs.read_text("/state") == "before"
    with runtime.checkpoints.files(undo) as files:
        assert files.read_text("/state") == "after"
    assert before["id"] in [it["id"] for it in sandbox.timeline()]
    assert runtime.checkpoints.get(before["id"])["label"] == "before"
    runtime.checkpoints.remove(before)
    assert before["id"] not in [it["id"] for it in runtime.checkpoints.list()]


def test_an_ephemeral_sandbox_goes_with_its_last_handle_and_a_durable_one_stays(runtime):
    with runtime.sandboxes.create("base") as first:
        second = runtime.sandboxes.get(first.id)
    first.close()
    assert second.shell("true").success
    second.close()
    until(lambda: second.state() == "removed")

    with Runtime() as own, own.sandboxes.create("base", name="kept") as kept:
        unclosed = own.sandboxes.create("base")
        with pytest.raises(AlreadyExistsError, match="kept"):
            own.sandboxes.create("base", name="kept")
    found = [it["id"] for it in runtime.sandboxes.list()]
    assert (kept.id in found, unclosed.id in found) == (True, False)
    kept = runtime.sandboxes.get("kept")
    for change, state in [
        (kept.pause, "paused"),
        (kept.suspend, "suspended"),
        (kept.resume, "running"),
        (kept.stop, "stopped"),
    ]:
        change()
        assert kept.state() == state
    kept.update(labels={"a": "b"}, resources={"memory": 300 * MiB})
    assert (kept.inspect()["labels"], kept.take_notices()) == ({"a": "b"}, [])
    assert (kept.remove(), kept.remove(), kept.state()) == ({"disk": None, "pending": None}, {}, "removed")


def test_the_sandboxes_of_a_dead_client_are_removed(runtime):
    script = "from space_sandbox import *; print(Runtime().sandboxes.create('base').id, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as client:
        id = client.stdout.readline().strip()
        assert id in [it["id"] for it in runtime.sandboxes.list()]
        client.kill()
    until(lambda: id not in [it["id"] for it in runtime.sandboxes.list()])


def test_forks_that_do_not_all_fit_leave_none(runtime):
    small = runtime.namespace("small")
    small.set_quota({"sandboxes": 2})
    assert small.quota()["sandboxes"] == 2
    with small.sandboxes.create(f"tar:{os.environ['SPACE_TEST_SMALL_ROOT']}") as sandbox:
        with pytest.raises(QuotaExceededError):
            sandbox.fork(3, name="try")
        assert [it["id"] for it in small.sandboxes.list()] == [sandbox.id]


def test_a_template_is_built_from_this_directory_and_pooled(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("index.html").write_text("a page")
    printed = bytearray()
    template = runtime.templates.build(
        "site",
        image="base",
        steps=[{"copy": {"from": "index.html", "to": "/site/index.html"}}, {"run": "echo building"}],
        start="python3 -m http.server --directory /site 8000",
        ready="curl -s 127.0.0.1:8000",
        on_output=printed.extend,
    )
    assert b"building\n" in printed
    runtime.pools.set("site", 1)
    until(lambda: runtime.pools.list()[0]["ready"])
    with runtime.sandboxes.create(template) as sandbox, sandbox.http(8000) as http:
        assert (http.get("/index.html").text, runtime.pools.list()[0]["hits"]) == ("a page", 1)
    runtime.pools.remove("site")
    runtime.templates.remove("site")
    assert "site" not in [it["name"] for it in runtime.templates.list()]
    with pytest.raises(CommandFailedError, match="exit 7"):
        runtime.templates.build("broken", image="base", steps=[{"run": "echo first; exit 7"}])


def test_a_sandbox_moves_by_an_archive(runtime, sandbox, tmp_path):
    sandbox.fs.write("/state", "moved")
    sandbox.export(tmp_path / "archive")
    with runtime.sandboxes.import_archive(tmp_path / "archive") as imported:
        assert imported.fs.read_text("/state") == "moved"


def test_work_lands_in_a_workspace(runtime):
    runtime.workspaces.create("shared")
    with (
        runtime.sandboxes.create("base", workspace="shared") as one,
        runtime.sandboxes.create("base", workspace="shared") as other,
    ):
        one.fs.write("new.txt", "text\n")
        assert b"+text\n" in one.checkout.diff()
        assert one.checkout.save() == runtime.workspaces.saved_work("shared", one.id)
        head = one.checkout.submit("Add a file")["head"]
        assert other.checkout.sync()["head"] == head == runtime.workspaces.get("shared")["heads"]["main"]
        assert other.fs.read_text("new.txt") == "text\n"


def test_the_tree_search_finds_its_answer(runtime):
    printed = subprocess.check_output([sys.executable, EXAMPLES / "tree_search.py", "base"], text=True)
    assert printed.splitlines()[-1].startswith("The winner goes on")


FORKING_CLIENT = """
import os, sys
from space_sandbox import Runtime

with Runtime() as runtime, runtime.sandboxes.create("base") as sandbox:
    for name in "abcd":
        sandbox.fs.write(name, name)
    for name in "abcd":
        if os.fork() == 0:
            sys.exit(any(sandbox.fs.read_text(name) != name for _ in range(30)))
    assert [os.wait()[1] for _ in "abcd"] == [0] * 4
    assert sandbox.fs.read_text("a") == "a"
    if os.fork() == 0:
        print(sandbox.id, flush=True)
        sys.stdin.read()
    os._exit(0)
"""


def test_a_forked_client_shares_no_connection_with_its_parent(runtime):
    command = [sys.executable, "-c", FORKING_CLIENT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        made = client.stdout.readline().strip()
        assert made.startswith("sb-") and client.wait() == 0
        until(lambda: made not in [it["id"] for it in runtime.sandboxes.list()])
