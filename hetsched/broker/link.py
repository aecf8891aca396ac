"""Staying in touch with a daemon that may come, go or hang."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

from hetsched.broker import protocol
from hetsched.broker.address import SUPPORTED, Address
from hetsched.broker.connection import Connection
from hetsched.errors import DaemonError, HetschedWarning

TIMEOUT = 1.5
"""After so long a silence the daemon is pinged. Two pings unanswered, and it is given up."""
RETRY_SECONDS = 0.5


class Link:
    """Tries the daemon at once. `start` then keeps a thread listening, or trying again."""

    def __init__(self, folder: Path, name: str = "") -> None:
        self._folder = folder
        self._name = name or Path(sys.argv[0] if sys.argv else "").name
        self._warned = False
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self.connection = self._connect()

    def start(
        self,
        on_change: Callable[[Connection | None], None],
        on_message: Callable[[protocol.Message], None],
    ) -> None:
        def run() -> None:
            while not self._closing.is_set():
                if self.connection is not None:
                    self._listen(self.connection, on_message)
                    on_change(None)
                    self.connection.close()
                    self.connection = None
                elif not self._closing.wait(RETRY_SECONDS) and (connection := self._connect()):
                    self.connection = connection
                    on_change(connection)

        if self.connection is not None:
            on_change(self.connection)
        if SUPPORTED:
            self._thread = threading.Thread(target=run, name="hetsched-daemon-link", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if (connection := self.connection) is not None:
            connection.hang_up()
        if self._thread is not None:
            self._thread.join()
        if self.connection is not None:
            self.connection.close()

    def _connect(self) -> Connection | None:
        try:
            if SUPPORTED and (address := Address.in_use(self._folder)).socket.exists():
                return Connection(address, self._name, TIMEOUT)
        except (DaemonError, OSError) as error:
            # A socket that nobody listens on is what a killed daemon leaves behind.
            if not isinstance(error.__cause__, ConnectionRefusedError | FileNotFoundError):
                self._warn(error)
        return None

    def _listen(
        self, connection: Connection, on_message: Callable[[protocol.Message], None]
    ) -> None:
        # Timeouts are counted, not the clock, which also runs while this process is stopped.
        silences = 0
        try:
            while silences < 3:
                message = connection.receive()
                silences = silences + 1 if message is None else 0
                on_message(message or protocol.Ping())
            raise DaemonError("it does not answer")
        except DaemonError as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._warned and not self._closing.is_set():
            self._warned = True
            message = f"Cannot use the daemon: {error}. Scheduling alone until it is back."
            with contextlib.suppress(HetschedWarning):
                warnings.warn(message, HetschedWarning, stacklevel=1)
