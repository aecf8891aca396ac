"""Where a host's daemon lives, and the lock that says whether it does."""

import contextlib
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hetsched.errors import DaemonError

SUPPORTED = hasattr(socket, "AF_UNIX") and hasattr(socket, "SO_PEERCRED")
_LONGEST_SOCKET_PATH = 100


class Address:
    def __init__(self, host_folder: Path) -> None:
        self.host_folder = host_folder
        self.folder = host_folder / "daemon"
        self.socket = self.folder / "socket"
        self.log = self.folder / "log"
        self._lock = self.folder / "lock"

    def prepare(self) -> None:
        """Make the folder, which only this user can enter."""
        if not SUPPORTED:
            raise DaemonError(
                f"The daemon needs Unix sockets with peer credentials, which {sys.platform} lacks. "
                "The library works without it."
            )
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if self.folder.stat().st_uid != os.getuid():
                raise PermissionError(1, "it belongs to another user")
            self.folder.chmod(0o700)
        except OSError as error:
            raise DaemonError(
                f"Cannot use {self.folder}: {error.strerror}. Set HETSCHED_HOME to a folder of "
                "your own."
            ) from None

    @contextlib.contextmanager
    def short_path(self) -> Iterator[str]:
        """A socket's path may have only about a hundred bytes, so go through an open folder."""
        if len(os.fsencode(self.socket)) <= _LONGEST_SOCKET_PATH:
            yield str(self.socket)
            return
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{folder}/{self.socket.name}"
        finally:
            os.close(folder)

    def take_lock(self) -> bool:
        """Hold it until this process ends. Another that is only looking holds it for a moment."""
        import fcntl

        lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        for _ in range(10):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.pwrite(lock, f"{os.getpid():<20}\n".encode(), 0)
                return True
            time.sleep(0.02)
        os.close(lock)
        return False

    def holder(self) -> int | None:
        """The daemon's process id, if one runs; 0 if it has only just begun."""
        import fcntl

        with contextlib.suppress(OSError), self._lock.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read().strip() or 0)
        return None


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end."""
    pid, uid, _ = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return pid, uid
