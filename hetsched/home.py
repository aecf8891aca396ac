"""Where hetsched keeps its files."""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import platformdirs

from hetsched.errors import UsageError

MAX_CACHED_FILES = 1024
"""Binaries and analyses of some hundred programs, at tens of kilobytes each."""

SLURM_FOLDER = "slurm@"
"""With a cluster's name, this stands beside the hosts' folders. No host's has such a name."""
Home = str | os.PathLike[str] | None


def host_folder(home: Home = None) -> Path:
    """Return this host's folder under `home`, `HETSCHED_HOME` or the user's data folder.

    Home folders are often shared between machines over NFS, where neither the timings
    nor SQLite's locks of one host are any good to another.
    """
    root = home or os.environ.get("HETSCHED_HOME") or platformdirs.user_data_dir("hetsched")
    host = re.sub(r"[^\w.-]", "_", platform.node()).strip(".") or "localhost"
    try:
        return Path(root).expanduser().absolute() / host
    except RuntimeError:
        raise UsageError(
            f"The home folder {root} names an unknown user. Give a full path."
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` so that a reader sees the old contents or the new, never a mixture."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)


def prune(folder: Path, kept: int) -> None:
    """Delete all but the files that were written last."""
    for old in sorted(folder.iterdir(), key=lambda file: file.stat().st_mtime)[:-kept]:
        old.unlink()


class FileCache:
    """Bytes by key, a file each, for any number of processes. A fault is only ever a miss."""

    def __init__(self, folder: Path, kept: int = MAX_CACHED_FILES) -> None:
        self.folder, self._kept = folder, kept

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            data = self._path(key).read_bytes()
            # A damaged binary could crash a driver.
            if hashlib.sha256(data[32:]).digest() == data[:32]:
                return data[32:]
        return None

    def put(self, key: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            write_atomically(self._path(key), hashlib.sha256(data).digest() + data)
            prune(self.folder, self._kept)

    def _path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()


@contextlib.contextmanager
def appending(path: Path) -> Iterator[IO[str]]:
    """A private file that several processes add to, while this one has it to itself."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    with os.fdopen(descriptor, "a+", errors="replace") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def append_lines(path: Path, lines: Iterable[str], most_bytes: int) -> None:
    """Beyond that size, the older half is forgotten."""
    with appending(path) as file:
        file.writelines(f"{line}\n" for line in lines)
        if file.tell() > most_bytes:
            file.seek(0)
            kept = file.readlines()
            file.truncate(0)
            file.writelines(kept[len(kept) // 2 :])
