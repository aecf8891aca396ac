"""The planner's process. It has the platform's socket, and finishes its work after the program."""

import contextlib
import os
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hetsched.broker import records
from hetsched.environment import leave_platform
from hetsched.planner import messages

_SOCKET = 3
_NICENESS = 19
"""Of the thread that analyses. The program waits only for the other, which gathers headers."""


class _Server:
    def __init__(self, folder: Path) -> None:
        self._folder, self._socket = folder, socket.socket(fileno=_SOCKET)
        self._sending = threading.Lock()

    def serve(self) -> None:
        with (
            ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,)) as analyst,
            contextlib.suppress(ConnectionError),
        ):
            for line in self._socket.makefile("rb"):
                if not line.endswith(b"\n"):
                    break  # the program was killed while it wrote
                if isinstance(message := messages.read(line), messages.Gather):
                    from hetsched.planner.sources import gathered

                    self._send(gathered(message))
                else:
                    analyst.submit(self._answer, message)
        from hetsched.planner.folder import Folder

        with contextlib.suppress(OSError, ValueError):  # it may have been deleted
            Folder(self._folder).prune()

    def _answer(self, message: messages.Program | messages.Launch) -> None:
        try:
            from hetsched.planner.planner import planner_of  # slow to import

            planner_of(self._folder).handle(message)
        except Exception:  # the log has it, and the kernel then runs as written
            traceback.print_exc()
        self._send(
            records.Ready(message.id if isinstance(message, messages.Program) else message.program)
        )

    def _send(self, record: records.Record) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(records.pack(record))


if __name__ == "__main__":
    os.closerange(_SOCKET + 1, os.sysconf("SC_OPEN_MAX"))  # the program's pipes must end with it
    os.set_inheritable(_SOCKET, False)
    leave_platform()
    _Server(Path(sys.argv[1])).serve()
