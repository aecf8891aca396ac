"""Finding a process that can start a job with all that its submitter had.

Starting Python takes a tenth of a second, so a forker stays, reads the runner's orders from a
FIFO, and forks a keeper for each. The runner has one. A submitter that has more than any of them,
such as a higher limit or a further group, leaves one of its own.
"""

import contextlib
import functools
import hashlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import msgspec

from hetsched.commands.queue.files import QueueFiles, living_pid, tell
from hetsched.commands.queue.standing import Standing
from hetsched.home import write_atomically

ORDER_BYTES = 16
"""A job's token. Writes of one size to a FIFO stay whole, however many processes read it."""


def installed_version() -> str:
    """Changes when hetsched is installed again. Empty while that is under way."""
    with contextlib.suppress(OSError):
        path = Path(__file__).with_name("keeper.py")
        return hashlib.sha256(os.fsencode(f"{path} {path.stat().st_ctime_ns}")).hexdigest()[:8]
    return ""


loaded_version = functools.cache(installed_version)


def _living(files: QueueFiles) -> Iterator[tuple[Path, Standing]]:
    for path in sorted(files.forkers.glob(f"{loaded_version()}-*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if tell(fifo := path.with_suffix(""), b""):
                yield fifo, msgspec.json.decode(path.read_bytes(), type=Standing)


def own(files: QueueFiles, standing: Standing) -> Path:
    """The one with this process's standing, which is started if need be."""
    digest = hashlib.sha256(
        msgspec.json.encode(standing._replace(cores=[], ignored=[]))
    ).hexdigest()
    if not tell(fifo := files.forkers / f"{loaded_version()}-{digest[:16]}", b""):
        if not (about := fifo.with_suffix(".json")).exists():
            write_atomically(about, msgspec.json.encode(standing))
        with contextlib.suppress(FileExistsError):
            os.mkfifo(fifo, 0o600)
        orders = os.open(fifo, os.O_RDWR)  # so that it takes orders before Python has started
        try:
            files.start_service("keeper", [str(orders), str(fifo)], orders)
        finally:
            os.close(orders)
    return fifo


def able(files: QueueFiles, wanted: Standing) -> Path | None:
    return next((fifo for fifo, theirs in _living(files) if theirs.can_give(wanted)), None)


def resume_all(files: QueueFiles) -> None:
    for path in files.forkers.glob("*.pid"):
        with contextlib.suppress(OSError):
            if pid := living_pid(path.read_text()):
                os.kill(pid, signal.SIGCONT)
