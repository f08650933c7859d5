"""The ways to a runtime, and that the SDK has all that a runtime offers."""

import json
import re
import socket
import subprocess
from pathlib import Path

import pytest
import space_sandbox
from conftest import BIN, ROOT, serving, until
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
        return (
            re.search(rf"(api|\))\.{method}\(", handles) or f'"{verb.upper()}", "{path}"' in threads + handles
        )

    operations = [
        (verb, path, it["operationId"]) for path, of in DOCUMENT["paths"].items() for verb, it in of.items()
    ]
    assert {it[2] for it in operations if not is_used(*it)} == NOT_FOR_AN_SDK


def test_each_kind_of_error_has_an_exception():
    kinds = {it["const"] for it in DOCUMENT["components"]["schemas"]["ErrorKind"]["oneOf"]}
    assert kinds == {it.kind for it in SpaceError.__subclasses__() if it.__name__ in space_sandbox.__all__}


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


@pytest.fixture
def remote(server, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Runtime(
        server["E2B_API_URL"], key=server["OPERATOR_KEY"], authority=server["SSL_CERT_FILE"]
    ) as remote:
        yield remote


def test_the_wheel_has_the_library_that_few_hosts_have():
    assert re.search(
        r"libbtrfsutil.*/lib/space-sandbox/", subprocess.check_output(["ldd", BIN / "space"], text=True)
    )


def test_an_operator_builds_from_files_of_its_own(remote, tmp_path):
    files = {
        "Dockerfile": "FROM base\nCOPY . /app\n",
        ".dockerignore": "\ufeff**/.env\r\nlogs\r\n!logs/keep*\r\n**.pem\r\nlogs/../up\r\n",
        "deep/a.pem": "never sent",
        "up": "never sent",
        "deep/.env": "never sent",
        "deep/a.txt": "a",
        "logs/keep.log": "b",
        "logs/other.log": "never sent",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with (tmp_path.parent / "body").open("w+b") as body:
        space_sandbox._context.pack({"dockerfile": str(tmp_path / "Dockerfile")}, body)
        sent = body.read()
    assert b"keep.log" in sent and b"never sent" not in sent

    steps = [{"copy": {"from": tmp_path / "deep/a.txt", "to": "/opt/"}}]
    remote.templates.build("sent", dockerfile=tmp_path / "Dockerfile", steps=steps, ready_timeout=60)
    with remote.sandboxes.create("sent") as sandbox:
        found = sandbox.shell("find /app /opt -type f | sort").stdout.split()
    kept = [".dockerignore", "Dockerfile", "deep/a.txt", "logs/keep.log"]
    assert found == [*(f"/app/{name}" for name in kept), "/opt/a.txt"]


@pytest.mark.parametrize("target", ["/etc/passwd", "/etc/no-such-file"])
def test_a_build_reads_nothing_of_the_servers_host(remote, tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    for source in ["link", "lin*", f"../../../../..{target}"]:
        (tmp_path / "Dockerfile").write_text(f"FROM base\nCOPY {source} /stolen\n")
        with pytest.raises(InvalidInputError, match="leads out of the context"):
            remote.templates.build("thief", dockerfile=tmp_path / "Dockerfile")
    with pytest.raises(PermissionDeniedError):
        remote.templates.build("thief", image=ROOT, dockerfile=tmp_path / "Dockerfile")

    archive = subprocess.check_output(["tar", "-C", tmp_path, "-cf", "-", "."])
    for request in [
        {"dockerfile": "link"},
        {"dockerfile": target},
        {"dockerfile": "Dockerfile", "context": "/etc"},
        {"image": "base", "steps": [{"copy": {"from": "link", "to": "/stolen"}}]},
    ]:
        with pytest.raises(InvalidInputError, match="is not in the archive"):
            remote._api.build_template_from_files("thief", json.dumps(request).encode() + b"\n" + archive)


@pytest.mark.parametrize("where", ["runtime", "remote"])
def test_a_port_is_forwarded_in_any_protocol(request, where):
    greeter = "import socket\nfor c, _ in iter(socket.create_server(('', 7000)).accept, 0):\n"
    greeter += " c.send(b'hi'); c.sendall(c.makefile('rb').read(3 << 20)[::-1]); c.close()"
    data = bytes(range(256)) * (3 << 12)
    with request.getfixturevalue(where).sandboxes.create("base") as sandbox:
        sandbox.spawn(["python3", "-c", greeter])
        until(lambda: ":1B58" in sandbox.fs.read_text("/proc/net/tcp"))
        with sandbox.forward(7000) as port, socket.create_connection(("127.0.0.1", port)) as client:
            assert client.recv(2) == b"hi"
            client.sendall(data)
            assert client.makefile("rb").read() == data[::-1]
        pytest.raises(ConnectionRefusedError, socket.create_connection, ("127.0.0.1", port))


def test_lists_have_filters_and_pages(runtime):
    made = [runtime.sandboxes.create("base", labels={"a.b": "x=y", "n": str(n)}) for n in range(3)]
    assert [it["id"] for it in runtime.sandboxes.list({"labels.n": 1, "durable": False})] == [made[1].id]
    with pytest.raises(InvalidInputError, match="one of.*state"):
        runtime.sandboxes.list({"status": "running"})
    first = runtime._api.list_sandboxes(filter=["labels.a.b=x=y"], limit=2)
    made[1].remove()
    second = runtime._api.list_sandboxes(filter=["labels.a.b=x=y"], limit=2, cursor=first["next"])
    assert [it["id"] for it in first["items"] + second["items"]] == [it.id for it in made]
    assert "next" not in second

    before = made[0].checkpoint()
    made[0].fs.write("/srv/new", "")
    changes = runtime.checkpoints.changes(before, made[0].checkpoint())
    assert ("created", "/srv/new") in [(it["kind"], it["path"]) for it in changes]
    for sandbox in made:
        sandbox.remove()
