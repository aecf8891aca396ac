"""What Linux tells of the clients' processes."""

import contextlib
import os
import time

import psutil

GRANT_VARIABLE = "HETSCHED_GRANT"
"""Set in a process that holds a device because its parent was granted it."""
_VISIBILITY = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ZE_AFFINITY_MASK"),
    *("GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
)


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


def visibility() -> dict[str, str]:
    """This process's settings of the variables by which vendors hide and reorder their cards."""
    return {name: os.environ[name] for name in _VISIBILITY if name in os.environ}


def inherited_tokens() -> set[str]:
    """The grants that some living process of this user has inherited."""
    return set(_heirs().values())


def signal_tree(pid: int, token: str, number: int) -> None:
    """Signal a process, its descendants, and those that have left it but carry its grant."""
    found = [heir for heir, inherited in _heirs().items() if inherited == token]
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        found = [root, *root.children(recursive=True), *found]
    for process in dict.fromkeys(found):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)


def signal_heirs(token: str, number: int) -> None:
    for heir, inherited in _heirs().items():
        if inherited == token:
            signal_tree(heir.pid, "", number)


def _heirs() -> dict[psutil.Process, str]:
    heirs = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if token := process.environ().get(GRANT_VARIABLE):
                heirs[process] = token
    return heirs
