"""What happens to open runtimes when the process exits or forks."""

import atexit
import ctypes
import os
import sys
import traceback

from hetsched.opencl.discovery import FORKED
from hetsched.runtime.engine import Engine

_open: dict[Engine, None] = {}


def opened(engine: Engine) -> None:
    _open[engine] = None


def close(engine: Engine) -> BaseException | None:
    """Finish the pending jobs and flush the history. Return a failure that nobody has read."""
    if engine not in _open:
        return None
    engine.wait(closing=True)
    if _open.pop(engine, engine) is None:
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
