"""Directories of this machine, to and from tar archives. What a guest has sent is not trusted."""

import os
import secrets
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO

from .errors import CorruptError


def pack(directory: Path, output: IO[bytes]) -> None:
    """Has files, directories and symbolic links. Each name of a file with several gets a copy."""
    with tarfile.open(fileobj=output, mode="w", format=tarfile.GNU_FORMAT) as archive:

        def plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
            if member.islnk():
                member.type, member.size = tarfile.REGTYPE, (directory / member.name).stat().st_size
            return None if member.isdev() else member

        for path in sorted(directory.iterdir()):
            archive.add(path, path.name, filter=plain)
    output.seek(0)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a new name, which takes the place of `path` if the block succeeds. No link is followed."""
    draft = path.with_name(f".space-{secrets.token_hex(8)}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def unpack(source: IO[bytes], root: Path) -> None:
    """Merges an archive into a directory. Nothing is written through a link, even one that was there."""
    source.seek(0)
    root.mkdir(parents=True, exist_ok=True)
    directories = {PurePath()}
    with tarfile.open(fileobj=source, mode="r|") as archive:
        for member in archive:
            name = PurePath(member.name)
            if name.parent not in directories or name.name in ("", ".."):
                raise CorruptError(f"{member.name!r} leads out of the directory")
            path = root / name
            if member.isdir():
                if path.is_symlink():
                    path.unlink()
                path.mkdir(member.mode & 0o777 | 0o700, exist_ok=True)
                directories.add(name)
                continue
            with replacing(path) as draft:
                if member.issym():
                    draft.symlink_to(member.linkname)
                elif member.isreg() and (content := archive.extractfile(member)):
                    with create(draft, as_private(member.mode, path)) as file:
                        shutil.copyfileobj(content, file)
                    os.utime(draft, (member.mtime, member.mtime))
                else:
                    raise CorruptError(f"{member.name!r} is no file, directory or symbolic link")


def read(path: Path) -> IO[bytes]:
    return path.open("rb")


def create(path: Path, mode: int) -> IO[bytes]:
    """A new file, with no more of `mode` than the umask leaves, and no set-id bit."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o777))


def as_private(mode: int, replaced: Path) -> int:
    """`mode`, without what would let more users read or write than can in the file that it replaces."""
    try:
        old = replaced.lstat().st_mode
    except FileNotFoundError:
        return mode
    return mode & (old | 0o700 | (old & 0o044) >> 2)
