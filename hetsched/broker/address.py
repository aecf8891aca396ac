"""Where a host's daemon lives, and the lock that says whether it does."""

import array
import contextlib
import os
import socket
import stat
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from hetsched.errors import DaemonError

SUPPORTED = hasattr(socket, "AF_UNIX") and hasattr(socket, "SO_PEERCRED")
_LONGEST_SOCKET_PATH = 100


SHARED_VARIABLE = "HETSCHED_SHARED"
_SHARED_FOLDER = "/var/tmp/hetsched-shared"
"""Any user can make it, and unlike /tmp it is seldom cleared while the machine runs."""
_SO_PEERGROUPS, _MOST_GROUP_BYTES = 59, 1024
"""Python asks for at most so much of a socket option, which is 256 groups."""


class Address:
    """Of this user's own daemon, or of the one that a group shares."""

    def __init__(self, host_folder: Path, shared: bool = False) -> None:
        self.host_folder, self.shared = host_folder, shared
        own = host_folder / "daemon"
        self.folder = (
            Path(os.environ.get(SHARED_VARIABLE) or _SHARED_FOLDER).absolute() if shared else own
        )
        self.socket = self.folder / "socket"
        self.log = own / "log"
        self._lock = self.folder / "lock"

    @classmethod
    def in_use(cls, host_folder: Path) -> "Address":
        """The shared daemon's, while one runs for a group that this user is in."""
        with contextlib.suppress(OSError):
            status = (shared := cls(host_folder, True)).folder.lstat()
            ours = status.st_uid == os.getuid() or status.st_gid in (os.getgid(), *os.getgroups())
            if SUPPORTED and stat.S_ISDIR(status.st_mode) and ours and shared.holder() is not None:
                return shared
        return cls(host_folder)

    @property
    def owner(self) -> int:
        return self.folder.stat().st_uid if self.shared else os.getuid()

    def share_with(self, group: int) -> None:
        """Make the folder, which the group can enter and only this user can change."""
        Address(self.host_folder).prepare()
        try:
            self.folder.mkdir(0o700, exist_ok=True)
            if self.folder.is_symlink() or self.folder.stat().st_uid != os.getuid():
                raise PermissionError(1, "it belongs to another user")
            if self.holder() is None:
                os.chown(self.folder, -1, group)
                self.folder.chmod(0o750)
                self._lock.touch()
                self._lock.chmod(0o644)
        except OSError as error:
            raise DaemonError(
                f"Cannot share {self.folder}: {error.strerror}. You must be in the group, and the "
                f"folder yours or absent. {SHARED_VARIABLE} names another folder."
            ) from None

    def prepare(self) -> None:
        """Make the folder, which only this user can enter."""
        if self.shared:
            return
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


def peer_of(connection: socket.socket) -> tuple[int, int, int]:
    """The process, user and group ids at the other end."""
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def is_in_group(connection: socket.socket, group: int) -> bool:
    """Whether the process at the other end was, when it connected."""
    with contextlib.suppress(OSError):
        groups = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MOST_GROUP_BYTES)
        if group in array.array("I", groups):
            return True
    return peer_of(connection)[2] == group
