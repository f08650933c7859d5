"""A sandbox's files, and copies to and from this machine."""

import io
import os
import tarfile

import pytest
from space_sandbox import CorruptError, InvalidInputError, NotFoundError, PermissionDeniedError
from space_sandbox._archive import unpack

AWKWARD = ["a b+c&d=%41#?", "line\nbreak\u2028", os.fsdecode(b"\xff\xfe"), "é" * 100]


def test_every_call_takes_any_name(sandbox):
    fs = sandbox.fs
    for name in AWKWARD:
        fs.write(f"/d/{name}", b"\x00\xffcontent", mode=0o600)
        assert fs.read(f"/d/{name}", offset=1, length=3) == b"\xffco"
        fs.symlink(f"/d/{name}", "/link")
        assert (fs.stat("/link", follow=False)["target"], fs.stat("/link")["mode"]) == (f"/d/{name}", 0o600)
        fs.remove("/link")
        fs.chmod(f"/d/{name}", 0o640)
        fs.mkdir("/e/f")
        fs.rename(f"/d/{name}", f"/e/f/{name}")
    assert {it["name"]: it["mode"] for it in fs.list("/e/f")} == dict.fromkeys(AWKWARD, 0o640)
    with pytest.raises(InvalidInputError, match="not empty"):
        fs.remove("/e")
    fs.remove("/e", recursive=True)
    assert (fs.exists("/d"), fs.exists("/e")) == (True, False)


def test_a_failure_names_its_cause_and_leaves_the_file(sandbox):
    def broken():
        yield b"new"
        raise ZeroDivisionError

    sandbox.fs.write("/kept", "old", mode=0o600)
    with pytest.raises(ZeroDivisionError):
        sandbox.fs.write("/kept", broken())
    with pytest.raises(PermissionDeniedError, match="/kept"):
        sandbox.fs.user("nobody").read("/kept")
    with pytest.raises(PermissionDeniedError, match="/kept"):
        sandbox.fs.user("nobody").write("/kept", bytes(30 << 20))
    assert sandbox.fs.read_text("/kept") == "old"
    with pytest.raises(InvalidInputError, match="over 1000 bytes"):
        sandbox.fs.read("/dev/zero", limit=1000)
    sandbox.remove()
    with pytest.raises(NotFoundError):
        sandbox.fs.exists("/kept")


def test_a_long_directory_is_listed_whole(sandbox):
    sandbox.shell("cd /dev/shm && seq 10001 | xargs touch").check()
    assert sorted(int(it["name"]) for it in sandbox.fs.list("/dev/shm")) == list(range(1, 10002))


def test_a_change_is_seen(sandbox):
    with sandbox.fs.watch("/tmp", recursive=True) as changes:
        sandbox.run(["mkdir", "/tmp/new\u2028line"]).check()
        change = next(changes)
    assert (change["kind"], change["path"].endswith("new\u2028line")) == ("created", True)


def describe(root):
    def entry(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_file() and (path.read_bytes(), path.stat().st_mode, int(path.stat().st_mtime))

    return {path.relative_to(root): entry(path) for path in root.rglob("*")}


def test_a_tree_goes_there_and_back(sandbox, tmp_path):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    for name in AWKWARD:
        (source / name).mkdir()
        (source / name / name).write_bytes(os.fsencode(name) * 5000)
    (source / "tool").write_text("#!/bin/sh\necho it runs")
    (source / "tool").chmod(0o755)
    (source / "twin").hardlink_to(source / "tool")
    (source / "python").symlink_to("/usr/bin/python3")
    sandbox.fs.write("/tree/other", "stays")
    sandbox.fs.upload(source, "/tree")
    assert (
        sandbox.shell("/tree/twin; cat /tree/other; rm /tree/other; ln -s tree /link").stdout
        == "it runs\nstays"
    )
    for path in ["/tree", "/link"]:
        sandbox.fs.download(path, tmp_path / "back")
        assert describe(tmp_path / "back") == describe(source)

    sandbox.fs.upload(source / "tool", "/one/file")
    sandbox.fs.download("/one/file", tmp_path / "one/file")
    assert os.access(tmp_path / "one/file", os.X_OK)
    with pytest.raises(InvalidInputError, match="limit"):
        sandbox.fs.download("/dev/zero", tmp_path / "one/file", limit=1000)
    assert [it.read_text() for it in (tmp_path / "one").iterdir()] == ["#!/bin/sh\necho it runs"]


def test_a_download_writes_through_no_link_of_an_earlier_one(sandbox, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("mine")
    sandbox.shell(f"mkdir /t; ln -s {outside} /t/a; ln -s {outside}/file /t/b").check()
    sandbox.fs.download("/t", tmp_path / "t")
    assert (tmp_path / "t/a/file").read_text() == "mine"
    sandbox.shell("cd /t; rm a b; mkdir a; echo theirs | tee a/file b; chmod 4755 b").check()
    sandbox.fs.download("/t", tmp_path / "t")
    assert [it.read_text() for it in [tmp_path / "t/a/file", tmp_path / "t/b"]] == ["theirs\n"] * 2
    assert ((outside / "file").read_text(), (tmp_path / "t/b").stat().st_mode & 0o7000) == ("mine", 0)


@pytest.mark.parametrize("name", ["../x", "..", "link/x", "ROOT/x"])
def test_no_archive_leads_out_of_its_directory(tmp_path, name):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, ".."
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo(name.replace("ROOT", str(tmp_path))))
    with pytest.raises(CorruptError, match="leads out"):
        unpack(data, tmp_path / "inside")
    assert [it.name for it in tmp_path.iterdir()] == ["inside"]


def test_a_careless_call_destroys_and_exposes_nothing(sandbox, tmp_path):
    sandbox.fs.write("/real/sub/.env", "kept", mode=0o644)
    sandbox.fs.symlink("/real", "/link")
    for path in ["/real/.", "/real/sub/../"]:
        with pytest.raises(InvalidInputError, match="ends in"):
            sandbox.fs.remove(path, recursive=True)
    sandbox.fs.remove("/link/", recursive=True)
    with pytest.raises(TypeError):
        sandbox.fs.write("/real/sub/.env", None)
    assert (sandbox.fs.exists("/link"), sandbox.fs.read_text("/real/sub/.env")) == (False, "kept")

    (private := tmp_path / ".env").touch(0o600)
    for source, target in [("/real/sub", tmp_path), ("/real/sub/.env", private)]:
        sandbox.fs.download(source, target)
        assert (private.read_text(), private.stat().st_mode & 0o777) == ("kept", 0o600)
