"""Looking after running jobs whose keepers are stopped or gone."""

import contextlib
import os
import signal
import time

import psutil

from hetsched.broker import processes
from hetsched.commands.queue import notices
from hetsched.commands.queue.files import QueueFiles, boot_id, living_pid
from hetsched.history.jobs import CANCELLED, FAILED, RUNNING, Entry

KILLED = "Its keeper was killed."
_KILLING_SECONDS = 1.0
"""What is left after this may hang in a driver. It is tried again at the next look."""


def _signal_keepers(entry: Entry, number: int) -> bool:
    """Whether there is any. One that was stopped goes on."""
    pids = [pid for mark in (entry.keeper, entry.guard) if (pid := living_pid(mark))]
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
            if processes.is_stopped(pid):
                os.kill(pid, signal.SIGCONT)
    return bool(pids)


def tend(files: QueueFiles) -> None:
    """A job with neither keeper nor guard fails, once nothing is left of it."""
    for entry in [] if files.is_slurm else files.store.entries(states=[RUNNING]):
        if _signal_keepers(entry, signal.SIGTERM if entry.cancelling else 0):
            continue
        rebooted = not entry.keeper.startswith(boot_id())
        if rebooted or _kill_what_is_left(entry):
            cause = "The machine was restarted while it ran." if rebooted else KILLED
            state, cause = (CANCELLED, "It was cancelled.") if entry.cancelling else (FAILED, cause)
            ending = {"state": state, "ended": time.time(), "reason": cause}
            if files.store.change([(entry.id, entry.attempt)], [RUNNING], **ending):
                files.ring()
                notices.send(files, [entry])


def _kill_what_is_left(entry: Entry) -> bool:
    """Its processes are known by its token, or by the session that its guard led."""
    words, give_up = entry.guard.split(), time.monotonic() + _KILLING_SECONDS
    # While a session has members, its number is given to no new process.
    session = int(words[1]) if words and not psutil.pid_exists(int(words[1])) else None
    while left := [
        process
        for process in {*processes.heirs_of(entry.token), *_in_session(session)}
        if process.pid != os.getpid() and processes.start_tick(process.pid)
    ]:
        processes.signal_all(left, signal.SIGKILL)
        if time.monotonic() > give_up:
            return False
    return True


def _in_session(session: int | None) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter() if session else ():
        with contextlib.suppress(OSError):
            found += [process] * (os.getsid(process.pid) == session)
    return found
