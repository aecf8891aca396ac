"""The processes that run one job and write down how it ended. They outlive the runner.

The keeper claims the job in the queue's file before it starts it, so no job starts twice, however
many are told to. Its parent, the guard, only waits. Both are subreapers: a process that leaves its
parent becomes the keeper's child, or the guard's if the keeper is killed, so none gets away.
"""

import contextlib
import ctypes
import importlib
import json
import math
import os
import resource
import select
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from hetsched.broker import processes
from hetsched.commands.output import Output
from hetsched.commands.queue import forkers, notices, standing
from hetsched.commands.queue.files import QueueFiles, living_pid, process_mark, tell
from hetsched.commands.queue.orphans import KILLED
from hetsched.commands.setting import Setting
from hetsched.commands.watch import FIRST_LOOK_SECONDS, Watch
from hetsched.errors import CommandError, HistoryError
from hetsched.history.jobs import CANCELLED, DONE, FAILED, RUNNING, Entry, JobStore
from hetsched.history.outcomes import Usage
from hetsched.home import host_folder

GRACE_SECONDS = 5.0
"""Between SIGTERM and SIGKILL, for a program to save its work."""
_CANCELLED = "It was cancelled."
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}
_SERVICES = ("-m hetsched.commands.queue.", "-m hetsched daemon start --foreground")
_RETRY_SECONDS = 1.0
_STOPPED_SECONDS = 3.0
"""Whoever has stopped a keeper will signal it again, so its id is kept for so long at its end."""
_IDLE_SECONDS = 10.0
"""A forker asks so often whether it is still needed."""
_LOOK_SECONDS = 0.002
_QUIET_LOOKS = 10
"""If children are left but none of the job's is seen so often in a row, they are services."""


class Order(NamedTuple):
    id: int
    revision: int
    runner: int
    runner_mark: str
    device: str | None
    place: str | None
    reason: str
    setting: Setting
    standing: standing.Standing


class Ending(NamedTuple):
    status: int | None
    """Negative for a signal."""
    cause: str = ""
    """Why it was ended, or did not start."""
    usage: Usage | None = None


class Keeper:
    def __init__(self, files: QueueFiles, token: str) -> None:
        self._files, self._token = files, token
        self._store = JobStore(files.store.path, for_keeper=True)
        self._scratch = files.scratch / token

    def guard(self) -> None:
        _adopt_orphans()
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        order = msgspec.convert(json.loads((self._scratch / "order").read_bytes()), Order)
        # Once this is held the daemon keeps the grant. A runner that has died before has lost it.
        with processes.hold(self._token):
            mark, was_stopped = process_mark(os.getpid()), False
            if living_pid(order.runner_mark):
                has_failed, was_stopped = _wait_for(_fork(lambda: self._keep(order, mark)))
                if has_failed:
                    _end_all(processes.Family(os.getpid()), 0.0)
                    for entry in self._store.entries([order.id], [RUNNING]):
                        if entry.guard == mark:
                            self._write_down(entry, Ending(None, KILLED), {})
        shutil.rmtree(self._scratch, ignore_errors=True)
        time.sleep(_STOPPED_SECONDS * was_stopped)

    def _keep(self, order: Order, guard: str) -> None:
        _adopt_orphans()
        marks = {"keeper": process_mark(os.getpid()), "guard": guard, "token": self._token}
        about = {"device": order.device, "place": order.place, "reason": order.reason}
        claim = {"started": time.time(), **marks, **about}
        if (entry := self._store.claim(order.id, order.revision, order.runner, claim)) is None:
            return
        try:
            ending = self._run(entry, order)
        except (CommandError, OSError) as error:
            ending = Ending(getattr(error, "status", 126), f"It could not be started: {error}")
        fields: dict[str, object] = {"reason": order.reason}
        if (counts := order.setting.launches()) is not None:
            device = order.device or ",".join(counts) or None
            fields |= {"launches": sum(counts.values()), "device": device}
        self._write_down(entry, ending, fields)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _write_down(self, entry: Entry, ending: Ending, fields: dict[str, object]) -> None:
        status, cause, usage = ending
        fields |= {
            "ended": time.time(),
            "exit_status": status,
            "usage": usage and json.dumps(usage),
        }
        fields |= {"state": FAILED if status or cause else DONE}
        fields |= {"reason": cause} if cause else {}
        while self._store.path.exists():
            with contextlib.suppress(HistoryError):  # a full disk may get room again
                if cause and any(own.cancelling for own in self._store.entries([entry.id])):
                    fields |= {"state": CANCELLED, "reason": _CANCELLED}
                self._store.change([(entry.id, entry.attempt)], [RUNNING], **fields)
                self._files.ring()
                signal.pthread_sigmask(signal.SIG_SETMASK, [])  # or the notice would inherit it
                return notices.send(self._files, [entry], self._store)
            time.sleep(_RETRY_SECONDS)

    def _run(self, entry: Entry, order: Order) -> Ending:
        request, setting = entry.request, order.setting
        output = Output(self._files.log(entry.id, entry.attempt))
        try:
            os.chdir(request.folder)
            os.umask(request.umask)
            began = time.monotonic()
            process = setting.start(request, output.inlet, prepare=order.standing.take)
        finally:
            output.start()
        self._files.ring()
        watch = Watch(os.getpid(), True, setting.cards, setting.shares)
        limit, cause, look_at = (
            began + (request.timeout or math.inf),
            "",
            began + FIRST_LOOK_SECONDS,
        )
        while not cause and (statuses := _reap()).get(process.pid) is None:
            if (now := time.monotonic()) >= look_at:
                look_at = now + (_RETRY_SECONDS if request.per_launch else watch.look())
            if now >= limit:
                cause = f"It was ended at its timeout of {request.timeout:g} s."
            elif _is_told_to_end(min(limit, look_at) - time.monotonic()):
                cause = "It was ended from outside, as at a shutdown."
        seconds = time.monotonic() - began
        # What a job leaves running would use its device without a grant.
        statuses |= _end_all(watch.family, GRACE_SECONDS)
        process.returncode = statuses.get(process.pid)
        while not output.finish(_RETRY_SECONDS) and output.is_stalled and not cause:
            if _is_told_to_end(0.0):
                cause = "The end of its output was lost, since the disk is full."
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        usage = watch.usage(seconds, used.ru_utime + used.ru_stime, setting.interfaces())
        return Ending(process.returncode, cause, usage)


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _wait_for(keeper: int) -> tuple[bool, bool]:
    """Whether it has failed, and whether it was ever stopped. It is left a zombie."""
    events, was_stopped = os.WEXITED | os.WSTOPPED | os.WCONTINUED, False
    while child := os.waitid(os.P_ALL, 0, events | os.WNOWAIT):
        if child.si_pid == keeper and child.si_code not in (os.CLD_STOPPED, os.CLD_CONTINUED):
            return bool(child.si_status), was_stopped
        if child.si_pid == keeper:  # it may hold the queue's file locked, so nobody else could tell
            was_stopped = True
            os.kill(keeper, signal.SIGCONT)
        with contextlib.suppress(ChildProcessError):
            others = events if child.si_pid != keeper else events & ~os.WEXITED
            os.waitid(os.P_PID, child.si_pid, others | os.WNOHANG)
    return True, was_stopped


def _is_told_to_end(seconds: float) -> bool:
    """Waits so long at most, and only until a child ends."""
    heard = signal.sigtimedwait(_SIGNALS, max(seconds, 0.0))
    return heard is not None and heard.si_signo == signal.SIGTERM


def _reap() -> dict[int, int]:
    """The exit statuses of the children that have ended."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _is_service(process: psutil.Process) -> bool:
    """A runner or a daemon that the job has started serves other jobs, as do its children."""
    while process.pid != os.getpid():
        words = " ".join(process.cmdline()[:7])
        # Our own fork shows our words until it has become the job, and is in our session.
        if any(s in words for s in _SERVICES) and os.getsid(process.pid) != os.getsid(0):
            return True
        process = psutil.Process(process.ppid())
    return False


def _end_all(family: processes.Family, grace: float) -> dict[int, int]:
    """With no child left there is no descendant, however fast they fork. Gives their statuses."""
    kill_at, asked, quiet = time.monotonic() + grace, set[psutil.Process](), 0
    statuses = _reap()
    while _has_children() and quiet < _QUIET_LOOKS:
        quiet += 1
        for process in family.members():
            with contextlib.suppress(psutil.Error, OSError):
                if _is_service(process):
                    continue
                quiet = 0
                if time.monotonic() >= kill_at:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
                    process.resume()
        time.sleep(_LOOK_SECONDS)
        statuses |= (ended := _reap())
        quiet *= not ended
    return statuses


def _fork(action: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        action()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _is_needed(files: QueueFiles) -> bool:
    with contextlib.suppress(HistoryError):
        has_jobs = JobStore(files.store.path, for_keeper=True).unfinished()
        return bool(has_jobs or tell(files.bell, b""))
    return False


def serve(files: QueueFiles, orders: int, fifo: Path) -> None:
    """As a forker."""

    def guard(token: str) -> None:
        os.setsid()
        os.close(orders)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        Keeper(files, token).guard()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended guards are reaped
    with contextlib.suppress(OSError):
        fifo.with_suffix(".pid").write_text(process_mark(os.getpid()))
    while True:
        if select.select([orders], [], [], _IDLE_SECONDS)[0]:
            token = os.read(orders, forkers.ORDER_BYTES).decode()
            if (files.scratch / token).exists():  # or the order was called off
                _fork(lambda token=token: guard(token))  # type: ignore[misc]
        elif not _is_needed(files) or forkers.installed_version() not in (
            "",
            forkers.loaded_version(),
        ):
            break
    for path in (fifo, fifo.with_suffix(".json"), fifo.with_suffix(".pid")):
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    standing.shed()
    forkers.loaded_version()
    importlib.import_module("pynvml")  # once, and not in each keeper
    serve(QueueFiles(host_folder()), int(sys.argv[1]), Path(sys.argv[2]))
