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


def test_only_who_may_use_a_sandbox_is_shown_its_tokens(server):
    with Sandbox.create() as sandbox:

        def shown(key):
            return httpx.get(f"{server.url}/sandboxes/{sandbox.sandbox_id}", headers={"X-API-Key": key}).text

        assert "envdAccessToken" in shown(os.environ["E2B_API_KEY"])
        viewed = shown(server.space("key create --role viewer"))
        assert sandbox.sandbox_id in viewed and "Token" not in viewed
        assert "Token" not in shown(server.agent("stranger", ""))


def test_a_public_port_needs_the_operators_consent_and_no_token(server):
    public = {"allow_public_traffic": True}
    with pytest.raises(e2b.SandboxException, match="--allow-public-ports"):
        Sandbox.create(network=public)

    def get(sandbox, port, path="/"):
        return httpx.get(server.url + path, headers={"Host": sandbox.get_host(port)}, timeout=60)

    server.restart("--allow-public-ports")
    with Sandbox.create(network=public) as shown, Sandbox.create() as private:
        for sandbox in [shown, private]:
            sandbox.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
        until(lambda: get(shown, 8000).status_code != 502)
        assert (get(shown, 8000).status_code, get(private, 8000).status_code) == (200, 401)
        assert get(shown, 49983, "/files?path=/etc/passwd").status_code == 401
        assert get(shown, 49999, "/contexts").status_code == 401
        server.restart()
        assert get(shown, 8000).status_code == 401


def test_header_rules_outlive_the_server_and_are_stored_encrypted(server, web):
    rules = {"a.example.test": [{"transform": {"headers": {"X-Key": "kept-through-it-all"}}}]}
    with Sandbox.create(network={"rules": rules}) as sandbox, sandbox.fork()[0] as fork:
        server.restart()
        for each in [sandbox, fork]:
            web.seen.clear()
            each.commands.run("curl -sSf https://a.example.test")
            assert {name.lower(): it for name, it in web.seen[-1].items()}["x-key"] == "kept-through-it-all"
        state = b"".join(path.read_bytes() for path in server.home.glob("state.sqlite*"))
        assert sandbox.sandbox_id.encode() in state and b"kept-through-it-all" not in state


def test_the_account_user_is_the_default_where_there_is_one(server):
    add_user = (
        "echo user:x:1000:1000::/home/user:/bin/bash >> /etc/passwd; install -d -o 1000 -g 1000 /home/user"
    )
    server.space("template build homely --from base --run", add_user)
    with Sandbox.create("homely") as sandbox:
        assert sandbox.files.write("a.txt", "x").path == "/home/user/a.txt"
        assert sandbox.commands.run("echo $(id -un) $PWD $HOME; stat -c %U a.txt").stdout.split() == [
            *["user", "/home/user", "/home/user", "user"]
        ]
        assert sandbox.commands.run("id -un", user="root").stdout == "root\n"
        assert sandbox.files.get_info(sandbox.files.write("/srv/new/a", "x").path).owner == "user"
    with Sandbox.create() as sandbox:
        sandbox.commands.run(add_user)
        assert sandbox.commands.run("id -un").stdout == "root\n"


def test_tags_name_builds():
    def build(word, name):
        return Template.build(
            Template().from_template("base").run_cmd(f"echo {word} > /word", user="root"), name
        )

    def word(name):
        with Sandbox.create(name) as sandbox:
            return sandbox.files.read("/word").strip()

    first, _ = build("one", "tagged:v1"), build("two", "tagged")
    Template.assign_tags("tagged:v1", ["stable"])
    assert [word(it) for it in ["tagged", "tagged:stable", f"tagged:{first.build_id}"]] == [
        "two",
        "one",
        "one",
    ]
    Template.remove_tags("tagged", ["v1"])
    assert sorted(it.tag for it in Template.get_tags("tagged")) == ["default", "stable"]
    with pytest.raises(e2b.SandboxException, match="tag 'v1' does not exist"):
        Sandbox.create("tagged:v1")
    assert (Template.delete("tagged"), Template.exists("tagged")) == (True, False)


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
        lambda: Sandbox.create(volume_mounts={"/data": "volume"}),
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
