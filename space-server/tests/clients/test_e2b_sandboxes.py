"""E2B's Python SDK: whole sandboxes, their network, and templates."""

import json
import os
from datetime import UTC, datetime, timedelta

import e2b
import httpx
import pytest
from conftest import until
from e2b import Sandbox, SandboxQuery, SandboxState, Template


def listed(**query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=1), []
    while pages.has_next:
        found += [info.sandbox_id for info in pages.next_items()]
    return found


def left(sandbox):
    return sandbox.get_info().end_at - datetime.now(UTC)


def test_create_list_timeout_and_kill():
    mark = {"owner": "a&b=ü %41"}
    first = Sandbox.create(metadata=mark, envs={"GREETING": "hi"}, timeout=600, idempotency_key="one")
    again = Sandbox.create(metadata=mark, envs={"GREETING": "hi"}, timeout=600, idempotency_key="one")
    second = Sandbox.create(metadata=mark)
    assert again.sandbox_id == first.sandbox_id
    info = first.get_info()
    assert (info.metadata, info.template_id, info.state, info.memory_mb) == (mark, "base", "running", 256)
    assert first.commands.run("echo $GREETING").stdout == "hi\n"
    assert listed(metadata=mark) == [second.sandbox_id, first.sandbox_id]
    assert listed(metadata={"owner": "other"}) == []
    assert first.sandbox_id in listed()

    Sandbox.connect(first.sandbox_id, timeout=30)
    assert left(first) > timedelta(seconds=400)
    first.connect(timeout=7200)
    assert left(first) > timedelta(hours=1)
    second.set_timeout(1)
    until(lambda: not second.is_running())
    assert (first.is_running(), first.kill(), first.kill()) == (True, True, False)
    for call in [first.get_info, first.connect, first.pause, lambda: first.set_timeout(5)]:
        pytest.raises(e2b.SandboxNotFoundException, call)
    pytest.raises(e2b.SandboxNotRunningException, first.commands.run, "true")
    pytest.raises(e2b.SandboxNotRunningException, first.files.read, "/etc/passwd")
    pytest.raises(e2b.SandboxNotRunningException, first.files.list, "/")


def test_pause_snapshots_and_forks_keep_processes():
    with Sandbox.create(metadata={"test": "pause"}) as sandbox:
        pid = sandbox.commands.run("exec sleep 6000", background=True, timeout=0).pid
        sandbox.files.write("/note", "before")
        assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
        assert listed(metadata={"test": "pause"}, state=[SandboxState.PAUSED]) == [sandbox.sandbox_id]
        assert listed(metadata={"test": "pause"}, state=[SandboxState.RUNNING]) == []
        snapshot = Sandbox.connect(sandbox.sandbox_id).create_snapshot("saved")
        forks = sandbox.fork(count=2, timeout=900)
        sandbox.files.write("/note", "after")
        for other in [*forks, Sandbox.create(snapshot.snapshot_id), Sandbox.create("saved")]:
            with other:
                assert (other.files.read("/note"), other.commands.list()[0].pid) == ("before", pid)
        assert sandbox.list_snapshots().next_items() == [snapshot]
        assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


def test_a_timeout_can_pause_and_traffic_resume():
    with Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        until(lambda: sandbox.get_info().state == "paused")
        assert sandbox.commands.run("echo back").stdout == "back\n"
        assert sandbox.get_info().state == "running" and left(sandbox) > timedelta(minutes=2)


def test_a_sandbox_that_e2b_did_not_make_gets_no_timeout(server):
    server.space("create base --name native")
    assert Sandbox.pause("native")
    with Sandbox.connect("native") as sandbox:
        assert sandbox.files.exists("/etc") and sandbox.sandbox_id not in listed()
        assert json.loads(server.space("--json inspect native"))["expires"] is None


def test_network_rules(web):
    def reach(sandbox):
        line = "for n in a b; do curl -sf https://$n.example.test > /dev/null && printf $n; done; true"
        return sandbox.commands.run(line).stdout

    with Sandbox.create(allow_internet_access=False) as sandbox:
        assert reach(sandbox) == "" and sandbox.get_info().allow_internet_access is False
        sandbox.update_network({})
        assert reach(sandbox) == "ab"
        sandbox.update_network({"deny_out": ["a.example.test"]})
        assert reach(sandbox) == "b"
    rules = {
        host: [{"transform": {"headers": {"X-Key": "hunter2-secret"}}}]
        for host in ["a.example.test", "b.example.test"]
    }
    network = {"allow_out": ["a.example.test"], "deny_out": [e2b.ALL_TRAFFIC], "rules": rules}
    with Sandbox.create(network=network) as sandbox:
        assert reach(sandbox) == "a"
        assert {name.lower(): value for name, value in web.seen[-1].items()}["x-key"] == "hunter2-secret"
        shown = sandbox.commands.run("env").stdout + str(sandbox.get_info())
        assert "PATH=" in shown and "hunter2" not in shown
        assert sandbox.get_info().network["allow_out"] == ["a.example.test"]


def test_an_agent_cannot_get_past_its_ceiling(server):
    key = server.agent("narrow", '[[network.allow]]\nhost = "b.example.test"')
    with Sandbox.create(api_key=key) as sandbox:
        sandbox.update_network({"allow_out": ["a.example.test"]})
        assert sandbox.commands.run("curl -sf https://b.example.test").stdout == "hello"
        with pytest.raises(e2b.CommandExitException) as refused:
            sandbox.commands.run("curl -sSf https://a.example.test")
        assert "403" in refused.value.stderr


def test_ports_need_the_token_and_wake_the_sandbox(server):
    with Sandbox.create() as sandbox:
        sandbox.files.write("/srv/index.html", "page")
        sandbox.commands.run("python3 -m http.server 8000 -d /srv", background=True, timeout=0)
        host, token = (
            {"Host": sandbox.get_host(8000)},
            {"E2B-Traffic-Access-Token": sandbox.traffic_access_token},
        )
        until(lambda: httpx.get(server.url, headers=host | token, timeout=60).status_code != 502)
        sandbox.pause()
        assert (httpx.get(server.url, headers=host).status_code, sandbox.is_running()) == (401, False)
        assert (httpx.get(server.url, headers=host | token, timeout=60).text, sandbox.is_running()) == (
            "page",
            True,
        )
        assert sandbox.get_info().end_at > datetime.now(UTC)
        assert json.loads(server.space("--json inspect", sandbox.sandbox_id))["expires"] is None
        code = {"Host": sandbox.get_host(49999)} | token
        assert httpx.post(f"{server.url}/execute", headers=code, json={"code": "1"}).status_code == 401


def test_refusals_have_the_types_that_e2b_raises(server):
    pytest.raises(e2b.AuthenticationException, Sandbox.create, api_key="e2b_" + "0" * 40)
    with pytest.raises(e2b.SandboxException, match=r"404.*space template build"):
        Sandbox.create("missing")
    with pytest.raises(e2b.SandboxException, match="404"):
        Sandbox.create(f"tar:{os.environ['SPACE_TEST_ROOT']}")
    server.space("quota --sandboxes 0")
    try:
        pytest.raises(e2b.RateLimitException, Sandbox.create, retries=0)
    finally:
        server.space("quota --reset")
    for call in [
        lambda: Sandbox.create(network={"allow_public_traffic": True}),
        lambda: Sandbox.create(volume_mounts={"/data": "volume"}),
        lambda: Sandbox.get_metrics("any"),
        lambda: Template.get_tags("base"),
        lambda: e2b.Volume.create("volume"),
    ]:
        with pytest.raises(Exception, match="is not supported"):
            call()


def test_a_template_is_built_from_an_image(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/it's.txt").write_text("copied")
    template = (
        Template(tmp_path)
        .from_image(f"tar:{os.environ['SPACE_TEST_SMALL_ROOT']}")
        .set_envs({"WORD": "built"})
        .set_workdir("/work")
        .copy("app", "app", user="7")
        .set_start_cmd("echo $WORD > started; exec sleep 6000", "test -s started")
    )
    with pytest.raises(e2b.BuildException, match=r"403.*admin"):
        Template.build(template, "made", memory_mb=128)
    assert not Template.exists("made")
    Template.build(template, "made", memory_mb=128, api_key=os.environ["SPACE_TEST_ADMIN_KEY"])
    assert Template.exists("made")
    with Sandbox.create("made") as sandbox:
        assert [sandbox.files.read(path) for path in ["app/it's.txt", "started"]] == ["copied", "built\n"]
        assert sandbox.files.get_info("app/it's.txt").owner == "7"

    (tmp_path / "app/deep").mkdir()
    (tmp_path / "app/deep/.hidden.py").write_text("")
    dockerfile = "FROM any\nENV PATH=/opt:$PATH TO=/srv\nCOPY app/**/*.py $TO/\nRUN echo $PATH > /srv/path"
    derived = Template(tmp_path)
    derived.from_dockerfile(dockerfile)
    Template.build(derived.from_template("made").set_start_cmd("true", "true"), "derived")
    with Sandbox.create("derived") as sandbox:
        assert sandbox.files.read("/srv/path").startswith("/opt:/usr/")
        assert sandbox.files.exists("/srv/deep/.hidden.py")
        assert sandbox.files.get_info(sandbox.files.write("own", "").path).owner == "user"

    log, failing = [], Template().from_template("made").run_cmd("echo as $(id -u); exit 3", user="9")
    with pytest.raises(e2b.BuildException, match="exit status: 3"):
        Template.build(failing, "broken", on_build_logs=lambda entry: log.append(entry.message))
    assert "as 9" in log
    assert (Template.delete("made"), Template.exists("made")) == (True, False)
