"""What happens to open runtimes when the process exits or forks."""

import atexit
import ctypes
import os
import sys
import traceback
from typing import Any

from hetsched.core.values import Device
from hetsched.execution.engine.engine import Engine
from hetsched.opencl.discovery import FORKED

_open: dict[Engine, Any] = {}
"""Each with its `Runtime`."""


def opened(engine: Engine, runtime: object) -> None:
    _open[engine] = runtime


def runtime_of(engine: Engine) -> Any:
    return _open[engine]


def current_runtime() -> Any:
    """The one whose grant this thread is inside, else the last that was opened, else None."""
    engines = [engine for engine in list(_open) if not engine.refusal]
    inside = [engine for engine in engines if engine.thread.outer is not None]
    return _open.get((inside or engines)[-1]) if engines else None


def held_device() -> Device | None:
    """The device of the lease or the submitted function that this thread is inside."""
    outers = (engine.thread.outer for engine in list(_open))
    return next((outer.placed.device for outer in outers if outer is not None), None)


def close(engine: Engine) -> BaseException | None:
    """Finish the pending jobs and flush the history. Return a failure that nobody has read."""
    if engine not in _open:
        return None
    engine.wait(closing=True)
    if _open.pop(engine, None) is not None:
        engine.stop()
    return engine.take_unread()


@atexit.register
def _close_all() -> None:
    # Without this, pending jobs abort the process on Intel's runtime and are lost on PoCL.
    for engine in list(_open):
        if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
            engine.interrupt()
        if (failure := close(engine)) is not None:
            print("hetsched: a job failed, and nothing read its result:", file=sys.stderr)
            traceback.print_exception(failure)


def _abandon_in_child() -> None:
    for engine in _open:
        engine.refusal = FORKED
        # Releasing a driver's objects in the child can hang, so they are never released.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_in_child)
