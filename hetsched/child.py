"""Calling functions in a child process, where a crash or a hang can do no harm."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from hetsched.errors import HetschedError

_T = TypeVar("_T")


class ChildEnded(Exception):
    """`status` is None if it ran out of time, and was ended for that."""

    def __init__(self, status: int | None, seconds: float | None) -> None:
        late = f"it did not end within {seconds or 0:.3g} s"
        super().__init__(late if status is None else f"it ended the process (status {status})")
        self.status = status


def module_command(module: str, *args: str) -> list[str]:
    """Not multiprocessing's `spawn`, which would run the user's script again."""
    return [sys.executable, "-P", "-m", module, *args]


class Child:
    """It starts at the first call, and again after it has ended. One thread may call at a time.

    A function is sent by its name, and what it keeps in its module lasts from call to call.
    After `idle_seconds` without a call it ends.
    """

    def __init__(
        self,
        environment: Mapping[str, str] | None = None,
        quiet: bool = True,
        niceness: int = 0,
        idle_seconds: float | None = None,
    ) -> None:
        self._environment, self._quiet = environment, quiet
        self._settings = niceness, idle_seconds
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def call(self, function: Callable[..., _T], *args: Any, timeout: float | None = None) -> _T:
        """Raises `ChildEnded`, or the function's own `HetschedError`."""
        process = self._process if self._process and self.is_running else self._start()
        try:
            with contextlib.suppress(ConnectionError):  # it has left, and the reply tells why
                self._pipe.send((function, args))
            if not self._pipe.poll(timeout):
                raise ChildEnded(None, timeout)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            self.close(patience=1.0)
            raise ChildEnded(process.returncode, None) from None
        except BaseException:
            self.close()  # or the next call would get this one's answer
            raise
        if reply is None:
            self.close()
            return self.call(function, *args, timeout=timeout)
        error, value = reply
        if error is not None:
            raise error
        result: _T = value
        return result

    def kill(self) -> None:
        """From any thread. A call that is under way raises `ChildEnded`."""
        if (process := self._process) is not None:
            process.kill()

    def close(self, patience: float = 0.0) -> None:
        """It gets so many seconds to end by itself."""
        if (process := self._process) is not None:
            self._process = None
            self._pipe.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
            process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        self.close()
        ours, theirs = socket.socketpair()
        output = subprocess.DEVNULL if self._quiet else None
        environment = os.environ if self._environment is None else self._environment
        with theirs:
            self._pipe = Connection(ours.detach())
            self._process = subprocess.Popen(
                module_command(__name__, str(theirs.fileno())),
                env={**environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._pipe.send(self._settings)
        return self._process


def _die_with(parent: int) -> None:
    """A kernel that never ends would keep it from noticing that its pipe has closed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve(parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    niceness, idle_seconds = parent.recv()
    os.nice(niceness)
    while parent.poll(idle_seconds):
        function, args = parent.recv()
        try:
            answer = None, function(*args)
        except HetschedError as error:
            answer = error, None  # type: ignore[assignment]
        parent.send(answer)
    parent.send(None)  # A call may be on its way, and must not take this end for a crash.


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
