"""E2B's Python SDKs: commands, terminals, files and code."""

import asyncio
import io
import os

import e2b
import httpx
import pytest
from conftest import until
from e2b_code_interpreter import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox


def test_commands(sandbox):
    pieces = []
    line = "echo $A $PWD $(id -un); echo é >&2"
    done = sandbox.commands.run(line, envs={"A": "'$b"}, cwd="/tmp", user="nobody", on_stdout=pieces.append)
    assert (done.stdout, done.stderr, pieces) == ("'$b /tmp nobody\n", "é\n", ["'$b /tmp nobody\n"])
    assert len(sandbox.commands.run("head -c 3000000 /dev/zero").stdout) == 3_000_000
    failed = pytest.raises(e2b.CommandExitException, sandbox.commands.run, "echo no >&2; exit 3").value
    assert (failed.exit_code, failed.stderr) == (3, "no\n")
    pytest.raises(e2b.InvalidArgumentException, sandbox.commands.run, "true", cwd="/missing")
    pytest.raises(e2b.TimeoutException, sandbox.commands.run, "sleep 600", timeout=1)
    until(lambda: not sandbox.commands.list())


def test_background_commands_take_input_and_can_be_found_again(sandbox):
    handle = sandbox.commands.run("read a; echo $a; wc -c", background=True, stdin=True)
    handle.send_stdin("early\n")
    assert next(iter(handle))[0] == "early\n"
    handle.disconnect()
    assert [process.pid for process in sandbox.commands.list()] == [handle.pid]
    again = Sandbox.connect(sandbox.sandbox_id).commands.connect(handle.pid)
    sandbox.commands.send_stdin(handle.pid, b"x" * 1_000_000)
    sandbox.commands.stream_input(handle.pid, [b"a", "b"])
    sandbox.commands.close_stdin(handle.pid)
    assert again.wait().stdout == "1000002\n"

    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert (sleeper.kill(), sleeper.kill()) == (True, False)
    assert pytest.raises(e2b.CommandExitException, sleeper.wait).value.exit_code == -1
    pytest.raises(e2b.NotFoundException, sandbox.commands.connect, 999_999)


def test_terminals(sandbox):
    terminal, shown = sandbox.pty.create(e2b.PtySize(rows=24, cols=80)), []
    terminal.disconnect()
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=101))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; echo $TERM; exit\n")
    assert again.wait(on_pty=shown.append).exit_code == 0
    assert b"31 101\r\nxterm-256color" in b"".join(shown)
    assert sandbox.pty.kill(sandbox.pty.create(e2b.PtySize(rows=24, cols=80)).pid)


def test_files(sandbox):
    files, data = sandbox.files, os.urandom(2_000_000)
    written = files.write("tmp/f/a b&é.txt", "text")
    assert (written.name, written.path) == ("a b&é.txt", "/tmp/f/a b&é.txt")
    files.write_files([{"path": "/tmp/f/sub/one", "data": data}, {"path": "/tmp/f/empty", "data": ""}])
    files.write("/tmp/f/packed", io.BytesIO(data), gzip=True)
    assert (files.read(written.path), files.read("/tmp/f/empty")) == ("text", "")
    assert files.read("/tmp/f/sub/one", "bytes") == b"".join(files.read("/tmp/f/packed", "stream")) == data
    assert [len(files.list("/tmp/f", depth=depth)) for depth in (1, 2)] == [4, 5]
    moved = files.rename("/tmp/f/packed", "/tmp/f/new/moved")
    assert (moved.size, moved.type, moved.owner, moved.permissions) == (
        len(data),
        e2b.FileType.FILE,
        "root",
        "-rw-r--r--",
    )
    assert (files.make_dir("/tmp/f/d/e"), files.make_dir("/tmp/f/d/e")) == (True, False)
    assert (files.get_info("/bin").symlink_target, files.get_info("/tmp").type) == (
        "/usr/bin",
        e2b.FileType.DIR,
    )
    files.write("/tmp/theirs", "x", user="nobody")
    assert files.get_info("/tmp/theirs").owner == "nobody"
    with pytest.raises(e2b.SandboxException, match="ermission denied"):
        files.read("/root/.profile", user="nobody")
    pytest.raises(e2b.InvalidArgumentException, files.read, "/tmp/f")
    with pytest.raises(e2b.SandboxException, match="stranger"):
        files.remove("/tmp/f", user="stranger")
    files.remove("/tmp/f")
    assert (files.exists("/tmp/f"), files.exists("/tmp")) == (False, True)
    for call in [
        files.read,
        files.list,
        files.get_info,
        files.watch_dir,
        lambda path: files.rename(path, "/x"),
    ]:
        pytest.raises(e2b.FileNotFoundException, call, "/tmp/f")


def test_watching(sandbox):
    sandbox.files.make_dir("/tmp/w/deep")
    watcher, seen = sandbox.files.watch_dir("/tmp/w", recursive=True), []

    def has(kind):
        seen.extend((event.name, event.type.value) for event in watcher.get_new_events())
        return ("deep/file", kind) in seen

    sandbox.files.write("/tmp/w/deep/file", "x")
    until(lambda: has("write"))
    sandbox.files.remove("/tmp/w/deep/file")
    until(lambda: has("remove"))
    assert seen == [("deep/file", kind) for kind in ["create", "chmod", "write", "remove"]]
    watcher.stop()


def test_a_poll_has_all_that_happened_before_it(sandbox):
    sandbox.files.write("/tmp/polled/old", "x")
    watcher = sandbox.files.watch_dir("/tmp/polled", include_entry=True)
    sandbox.commands.run("chmod 600 old; mv old new", cwd="/tmp/polled")
    events = watcher.get_new_events()
    kinds = [(event.name, event.type.value) for event in events]
    assert kinds == [("old", "chmod"), ("old", "rename"), ("new", "create")]
    assert events[-1].entry.permissions == "-rw-------"
    watcher.stop()


def test_a_file_has_metadata_until_it_is_replaced(sandbox):
    files = sandbox.files
    assert files.write("/tmp/m/a", "x", metadata={"author": "me"}).metadata == {"author": "me"}
    assert files.rename("/tmp/m/a", "/tmp/m/b").metadata == {"author": "me"}
    assert [entry.metadata for entry in files.list("/tmp/m")] == [{"author": "me"}]
    with pytest.raises(e2b.InvalidArgumentException, match="4096 bytes"):
        files.write("/tmp/m/b", "lost", metadata={"long": "x" * 5000})
    assert files.read("/tmp/m/b") == "x"
    files.write("/tmp/m/b", "y")
    assert not files.get_info("/tmp/m/b").metadata


def test_a_signed_url_is_for_one_file_one_operation_and_one_time(sandbox):
    upload = sandbox.upload_url("/tmp/signed", use_signature_expiration=3600)
    assert httpx.post(upload, files={"file": b"content"}).status_code == 200
    download = sandbox.download_url("/tmp/signed")
    assert httpx.get(download).text == "content"
    for refused in [
        httpx.get(upload),
        httpx.post(download, files={"file": b"other"}),
        httpx.get(
            download.replace("%2Ftmp%2Fsigned", "%2Fetc%2Fpasswd").replace("/tmp/signed", "/etc/passwd")
        ),
        httpx.get(download + "&username=root"),
        httpx.get(sandbox.download_url("/tmp/signed", use_signature_expiration=-10)),
    ]:
        assert refused.status_code == 401, refused.request


def test_metrics_and_logs(sandbox, server):
    (metric,) = sandbox.get_metrics()
    assert (metric.cpu_count, metric.mem_total) == (1, 256 << 20) and 0 < metric.mem_used <= metric.mem_total
    sandbox.commands.run("curl -s https://a.example.test/logged")
    url, key = f"{server.url}/v2/sandboxes/{sandbox.sandbox_id}/logs", os.environ["E2B_API_KEY"]
    first, *later = [it["message"] for it in httpx.get(url, headers={"X-API-Key": key}).json()["logs"]]
    assert "created" in first and "a.example.test" in later[-1]


def test_the_asynchronous_sdk(sandbox):
    async def use():
        same, events = await e2b.AsyncSandbox.connect(sandbox.sandbox_id), asyncio.Queue()
        await same.files.make_dir("/tmp/async")
        watcher = await same.files.watch_dir("/tmp/async", events.put_nowait)
        await same.commands.run("mkdir /tmp/async/made")
        event = await events.get()
        await watcher.stop()
        return event.name, event.type.value

    assert asyncio.run(use()) == ("made", "create")


def test_run_code(sandbox):
    ran = sandbox.run_code("import os, sys\nx = 6\nprint('out')\nprint('err', file=sys.stderr)\nx * 7")
    assert (ran.text, *ran.logs.stdout, *ran.logs.stderr, ran.error) == (
        "42",
        "out\n",
        "err\n",
        None,
    )
    error = sandbox.run_code("def f():\n    return 1 / 0\nf()").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / 0" in error.traceback and "kernel.py" not in error.traceback
    rich = "class R:\n    def _repr_html_(s): return '<b>'\n    def _repr_png_(s): return b'P'\nR()"
    assert [(result.html, result.png) for result in sandbox.run_code(rich).results] == [("<b>", "UA==")]
    assert sandbox.run_code("!echo $V", envs={"V": "once"}).logs.stdout == ["once\n"]
    assert sandbox.run_code("async def g(): return 'V' in os.environ\nawait g()").text == "False"
    assert sandbox.run_code("echo $((1 + 2))", language="bash").logs.stdout == ["3\n"]
    with pytest.raises(e2b.SandboxException, match="cobol is not supported"):
        sandbox.run_code("", language="cobol")
    pytest.raises(e2b.TimeoutException, sandbox.run_code, "while True: pass", timeout=2)
    with sandbox.fork()[0] as fork:
        assert (fork.run_code("x += 1; x").text, sandbox.run_code("x").text) == ("7", "6")
    assert sandbox.commands.list() == []


def test_forks_draw_different_numbers(sandbox):
    sandbox.run_code("import random; random.random()")
    numbers = set()
    for fork in sandbox.fork(count=3):
        with fork:
            numbers.add(fork.run_code("random.random()").text)
    assert len(numbers) == 3
    sandbox.run_code("random.seed(1)")
    assert sandbox.run_code("random.random() == random.Random(1).random()").text == "True"


def test_bash_cells_share_a_shell(sandbox):
    def cell(code, **options):
        return sandbox.run_code(code, language="bash", **options)

    cell("cd /tmp; kept=1; greet() { echo $kept $PWD $ONCE; }")
    assert cell("greet", envs={"ONCE": "a 'b"}).logs.stdout == ["1 /tmp a 'b\n"]
    assert cell("false").error and cell("if").error
    pytest.raises(e2b.TimeoutException, cell, "sleep 600", timeout=1)
    assert cell("greet").logs.stdout == ["1 /tmp\n"]
    assert cell("exit 3").error
    assert cell("echo new $kept").logs.stdout == ["new\n"]


def test_code_contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; y = 1; os.getcwd()", context=context).text == "/tmp"
    assert sandbox.run_code("y").error.name == "NameError"
    assert sandbox.run_code("os._exit(5)", context=context).error.name == "KernelDied"
    assert sandbox.run_code("y = 2", context=context).error is None
    sandbox.restart_code_context(context)
    assert sandbox.run_code("y", context=context).error.name == "NameError"
    assert context in sandbox.list_code_contexts()
    sandbox.remove_code_context(context)
    pytest.raises(e2b.NotFoundException, sandbox.run_code, "1", context=context)
