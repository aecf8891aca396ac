"""The process that runs one job and writes down how it ended. It outlives the runner.

It claims the job in the queue's file before it starts it, so no job starts twice, however many
keepers are told to. Starting Python takes a tenth of a second, so one process reads the
runner's orders and forks a keeper for each.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hetsched.commands.queue.files import QueueFiles, process_mark
from hetsched.commands.setting import Setting
from hetsched.errors import CommandError, HistoryError
from hetsched.history.jobs import CANCELLED, DONE, FAILED, RUNNING, WAITING, Entry

if TYPE_CHECKING:
    import psutil

GRACE_SECONDS = 5.0
"""Between SIGTERM and SIGKILL, for a program to save its work."""
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}
_SERVICES = ("-m hetsched.commands.queue.", "-m hetsched daemon start --foreground")
_RETRY_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 3600.0
"""For one call, whose limit is far below that of a timeout."""


class Order(NamedTuple):
    host_folder: str
    id: int
    attempt: int
    token: str
    device: str | None
    reason: str
    scratch: str
    setting: Setting


def keep(order: Order) -> None:
    files, job = QueueFiles(Path(order.host_folder)), [(order.id, order.attempt)]
    # A handler, since the program would inherit a signal that is ignored or blocked.
    signal.signal(signal.SIGTERM, lambda *_: None)
    claim = {"keeper": process_mark(os.getpid()), "token": order.token, "device": order.device}
    if not files.store.change(
        job, [WAITING], state=RUNNING, started=time.time(), reason=order.reason, **claim
    ):
        return
    files.ring()
    (entry,) = files.store.entries([order.id])
    try:
        status, cause = _run(files, entry, order.setting)
    except (CommandError, OSError) as error:
        status, cause = getattr(error, "status", 126), f"It could not be started: {error}"
    ending: dict[str, object] = {
        "ended": time.time(),
        "exit_status": status,
        "reason": cause or order.reason,
    }
    with contextlib.suppress(OSError):
        if (counts := order.setting.launches()) is not None:
            ending |= {
                "launches": sum(counts.values()),
                "device": order.device or ",".join(counts) or None,
            }
    while True:
        with contextlib.suppress(HistoryError):  # a full disk may get room again
            cancelled = cause and any(own.cancelling for own in files.store.entries([order.id]))
            ending["state"] = CANCELLED if cancelled else FAILED if status or cause else DONE
            files.store.change(
                job, [RUNNING], **ending | ({"reason": "It was cancelled."} if cancelled else {})
            )
            return files.ring()
        if not files.store.path.exists():
            return
        time.sleep(_RETRY_SECONDS)


def _run(files: QueueFiles, entry: Entry, setting: Setting) -> tuple[int | None, str]:
    """Its exit status, negative for a signal, and why it was ended if it was."""
    request = entry.request
    # Processes that leave their parents then become ours, so that none escapes a cancellation.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with files.log(entry.id, entry.attempt).open("wb") as log:
        if entry.cancelling:
            return None, "It was cancelled."
        os.chdir(request.folder)
        os.umask(request.umask)
        process = setting.start(request.argv, request.fill, log)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    limit = time.monotonic() + (request.timeout or float("inf"))
    # A cancellation that came before the mask was set has left only its mark in the file.
    cause = "It was cancelled." * any(own.cancelling for own in files.store.entries([entry.id]))
    while not cause and process.poll() is None:
        left = limit - time.monotonic()
        if left <= 0:
            cause = f"It was ended at its timeout of {request.timeout:g} s."
        elif (
            heard := signal.sigtimedwait(_SIGNALS, min(left, _LONGEST_WAIT_SECONDS))
        ) and heard.si_signo == signal.SIGTERM:
            cause = "It was ended from outside, as at a shutdown."
        _reap_orphans(process.pid)
    if cause or _has_children():  # what a job leaves running would use a device without a grant
        _end_descendants()
    return process.wait(), cause


def _reap_orphans(own: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid != own:
            os.waitpid(ended.si_pid, 0)


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _descendants(parent: "psutil.Process") -> Iterator["psutil.Process"]:
    """Without a runner or a daemon that the job has started, since those serve other jobs."""
    import psutil

    for child in parent.children():
        with contextlib.suppress(psutil.Error):
            if not any(service in " ".join(child.cmdline()[:7]) for service in _SERVICES):
                yield from [child, *_descendants(child)]


def _end_descendants() -> None:
    import psutil

    kill_at, asked = time.monotonic() + GRACE_SECONDS, set()
    while True:
        living = False
        for process in list(_descendants(psutil.Process())):
            with contextlib.suppress(psutil.Error):
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                if time.monotonic() > kill_at:
                    process.kill()
                elif process not in asked:
                    process.terminate()
                    process.resume()
                asked.add(process)
                living = True
        if not living:
            return
        time.sleep(0.02)


def _fork_keeper(order: Order) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for descriptor in (0, 1):  # the pipes of a runner that may be killed
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        keep(order._replace(setting=Setting(*order.setting)))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        shutil.rmtree(order.scratch, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended keepers are reaped
    while (line := sys.stdin.readline()).endswith("\n"):
        mark = process_mark(_fork_keeper(Order(*json.loads(line))))
        with contextlib.suppress(BrokenPipeError):
            os.write(1, f"{mark}\n".encode())
