"""Where hetsched keeps its files."""

import contextlib
import os
import platform
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import platformdirs

from hetsched.errors import UsageError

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
