"""What Linux tells of the clients' processes."""

import contextlib
import os
import socket
import time
from collections.abc import Collection
from pathlib import Path

import psutil

GRANT_VARIABLE = "HETSCHED_GRANT"
"""Set in a process that holds a device because its parent was granted it."""
MARK_VARIABLE = "HETSCHED_MARK"
"""The same for a job on the platform, which holds none."""
_LONGEST_NAME = 100
"""Of a socket, in bytes."""
_EXEC_SECONDS = 0.5
"""An exec takes a millisecond, but on a busy machine it may wait for a core."""


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def start_tick(pid: int) -> int | None:
    """When it started, in clock ticks since the boot. None if it has ended."""
    with contextlib.suppress(psutil.Error):
        booted, process = psutil.boot_time(), psutil.Process(pid)
        if process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            return round((process.create_time() - booted) * os.sysconf("SC_CLK_TCK"))
    return None


def boot_clock() -> float:
    """The clock by which processes' starts are given, rounded down as they are."""
    tick = 1 / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) // tick * tick


def is_descendant(pid: int, ancestor: int, since: float) -> bool:
    """Whether it is, or stems from, a child that `ancestor` started at or after that moment."""
    with contextlib.suppress(psutil.Error):
        while pid > 1:
            child, pid = pid, psutil.Process(pid).ppid()
            if pid == ancestor:
                return (start_tick(child) or 0) >= round(since * os.sysconf("SC_CLK_TCK"))
    return False


def hold(token: str) -> socket.socket:
    """A grant lasts while some process has this open. Another user's daemon can tell that too."""
    held = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    held.bind(_name_of(token))
    return held


def in_use(tokens: Collection[str]) -> set[str]:
    """Those that a process holds, or that one of this user has inherited."""
    found = set()
    for token in tokens:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asking:
            found |= set() if asking.connect_ex(_name_of(token)) else {token}
    rest = set(tokens) - found
    return found | (rest & set(_heirs().values())) if rest else found


def _name_of(token: str) -> bytes:
    """In the abstract namespace, where a name goes with its last holder."""
    return f"\0hetsched-grant-{token}".encode(errors="replace")[:_LONGEST_NAME]


def heirs_of(token: str, root: int | None = None) -> list[psutil.Process]:
    """Those that carry the token, and `root`, with all of their descendants."""
    found = [heir for heir, inherited in _heirs().items() if inherited == token]
    with contextlib.suppress(psutil.Error):
        found += [psutil.Process(root)] if root else []
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found += process.children(recursive=True)
    return list(dict.fromkeys(found))


def signal_all(processes: Collection[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _heirs() -> dict[psutil.Process, str]:
    heirs = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            environment = process.environ() or _environment_after_exec(process)
            if token := environment.get(MARK_VARIABLE) or environment.get(GRANT_VARIABLE):
                heirs[process] = token
    return heirs


def _environment_after_exec(process: psutil.Process) -> dict[str, str]:
    """In the middle of an exec it reads as empty, and so does the command line."""
    give_up = time.monotonic() + _EXEC_SECONDS
    # The kernel's threads have neither, and no executable.
    while time.monotonic() < give_up and Path(f"/proc/{process.pid}/exe").exists():
        words, environment = process.cmdline(), process.environ()
        if environment or (words and words == process.cmdline()):
            return environment
        time.sleep(0.001)
    return {}


class Family:
    """The descendants of a process. Each look reads only the processes that are new."""

    def __init__(self, root: int) -> None:
        self._members: dict[int, psutil.Process] = {}
        self._root, self._strangers = root, {0}

    def members(self) -> list[psutil.Process]:
        living = set(psutil.pids())
        self._strangers &= living | {0}
        parents = {}
        for pid in living - self._strangers - self._members.keys() - {self._root}:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                parents[process] = process.ppid()
        # One whose parent has just ended stays undecided, and has a new parent at the next look.
        while known := [
            (process, parent)
            for process, parent in parents.items()
            if parent == self._root or parent in self._members or parent in self._strangers
        ]:
            for process, parent in known:
                del parents[process]
                if parent in self._strangers:
                    self._strangers.add(process.pid)
                else:
                    self._members[process.pid] = process
        self._members = {pid: own for pid, own in self._members.items() if pid in living}
        return list(self._members.values())
