"""The life of a runner's process, for a machine's queue and for a cluster's."""

import contextlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from hetsched.commands.queue import forkers, standing
from hetsched.commands.queue.files import QueueFiles
from hetsched.errors import HetschedError
from hetsched.history.jobs import LaterQueueError
from hetsched.home import write_atomically

IDLE_SECONDS = 30.0
"""Then it ends. The next command starts another, which takes a second or two."""
_Files = TypeVar("_Files", bound=QueueFiles)


class _Runner(Protocol):
    def run(self, idle_seconds: float) -> None: ...


def identity(files: QueueFiles) -> tuple[int, str] | None:
    """Changes when the queue is removed or moved aside, and when hetsched is upgraded."""
    with contextlib.suppress(OSError):
        version = forkers.installed_version() or forkers.loaded_version()
        return files.store.path.stat().st_ino, version
    return None


def serve(files: _Files, make: Callable[[_Files], _Runner], lock: int, idle_seconds: float) -> None:
    """The caller has taken `lock`."""
    os.set_inheritable(lock, False)
    forkers.loaded_version()
    try:
        files.prepare()
        with files.writing():
            os.pwrite(lock, f"{os.getpid():<20}\n".encode(), 0)
            runner = make(files)
        runner.run(idle_seconds)
    except HetschedError as error:
        with contextlib.suppress(OSError):
            write_atomically(files.forecast, json.dumps({"error": str(error)}).encode())
        raise
    os.close(lock)
    # A command that added a job just now found the lock taken, and started no runner.
    with contextlib.suppress(LaterQueueError):
        if not files.store.unfinished():
            return
    files.wake_runner()


def main(files_in: Callable[[Path], _Files], make: Callable[[_Files], _Runner]) -> None:
    """Its arguments are the lock's descriptor and the queue's host folder."""
    warnings.showwarning = lambda message, *_, **__: print(time.ctime(), message, flush=True)
    standing.shed()
    try:
        serve(files_in(Path(sys.argv[2])), make, int(sys.argv[1]), IDLE_SECONDS)
    except HetschedError as error:
        sys.exit(f"{time.ctime()} {error}")
