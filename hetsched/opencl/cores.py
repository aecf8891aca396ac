"""Confining CPU runtimes to cores.

Sub-devices confine neither Intel's runtime nor PoCL. It takes a limit on their threads,
set before they load, and an affinity on each thread that they start.
"""

import contextlib
import math
import os
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

THREAD_LIMITS = {
    "intel": ("DPCPP_CPU_NUM_CUS",),
    "pocl": ("POCL_CPU_MAX_CU_COUNT", "POCL_MAX_PTHREAD_COUNT"),
}
CAN_PIN = hasattr(os, "sched_setaffinity")
_TASKS = Path("/proc/self/task")


def allowed_cores() -> tuple[int, ...]:
    """The cores that this process may use."""
    return tuple(sorted(os.sched_getaffinity(0) if CAN_PIN else range(os.cpu_count() or 1)))


def quota() -> int | None:
    """The container's CPU quota in whole cores, which the runtimes ignore at great cost."""
    root = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            limit, period = " ".join((root / name).read_text() for name in names).split()
            return math.ceil(int(limit) / int(period)) if int(limit) > 0 else None
    return None


def user_thread_limit(vendor: str) -> int | None:
    """A limit that the user has set in the runtime's own variable."""
    values = (os.environ.get(name, "") for name in THREAD_LIMITS.get(vendor, ()))
    return next((int(value) for value in values if value.isdecimal() and int(value)), None)


def pin(cores: Collection[int], thread: int = 0) -> None:
    """Confine a thread, by default the calling one."""
    if CAN_PIN and cores:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


def pin_runtime_thread(cores: Collection[int], thread: int) -> None:
    """Confine a CPU runtime's thread, and keep it from pushing aside the thread that wakes it.

    That one holds the interpreter's lock, which every other device's thread would then wait for.
    """
    pin(cores, thread)
    if CAN_PIN and cores:
        with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
            os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def pinned(cores: Collection[int]) -> Iterator[None]:
    """Confine the calling thread for the length of the block."""
    before = allowed_cores() if cores else ()
    pin(cores)
    try:
        yield
    finally:
        pin(before)


@contextlib.contextmanager
def new_threads() -> Iterator[list[int]]:
    """Collect the native threads that start during the block and have no name of their own.

    GPU drivers name their threads, and Python's are known, so these are a CPU runtime's.
    """
    before = _threads()
    found: list[int] = []
    try:
        yield found
    finally:
        own_name = _name(threading.get_native_id())
        python = {thread.native_id for thread in threading.enumerate()}
        found += [id for id in _threads() - before - python if _name(id) == own_name]


def _threads() -> set[int]:
    return {int(path.name) for path in _TASKS.iterdir()} if _TASKS.exists() else set()


def _name(thread: int) -> bytes:
    try:
        return (_TASKS / str(thread) / "comm").read_bytes()
    except OSError:
        return b""
