"""Where hetsched keeps its files."""

import os
import platform
import re
import tempfile
from pathlib import Path

import platformdirs

Home = str | os.PathLike[str] | None


def host_folder(home: Home = None) -> Path:
    """Return this host's folder under `home`, `HETSCHED_HOME` or the user's data folder.

    Home folders are often shared between machines over NFS, where neither the timings
    nor SQLite's locks of one host are any good to another.
    """
    root = home or os.environ.get("HETSCHED_HOME") or platformdirs.user_data_dir("hetsched")
    host = re.sub(r"[^\w.-]", "_", platform.node()).strip(".") or "localhost"
    return Path(root).expanduser().absolute() / host


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` so that a reader sees the old contents or the new, never a mixture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".partial")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        Path(name).replace(path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
