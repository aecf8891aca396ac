"""A client's end of the socket."""

import os
import socket
from collections import deque

import msgspec

from hetsched.broker import protocol
from hetsched.broker.address import Address, peer_of
from hetsched.errors import DaemonError


class Connection:
    """Every failure is a `DaemonError`. One thread may send while another receives."""

    def __init__(self, address: Address, name: str, timeout: float) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout)
        self._lines: deque[bytes] = deque()
        self._rest = b""
        try:
            with address.short_path() as path:
                self._socket.connect(path)
            if (user := peer_of(self._socket)[1]) != address.owner:
                raise DaemonError("it belongs to another user")
            self.send(
                protocol.Hello(protocol.VERSION, name.encode(errors="replace").decode()[:200])
            )
            if not isinstance(answer := self.receive(), protocol.Welcome):
                raise DaemonError("it does not answer")
        except (OSError, DaemonError) as error:
            self._socket.close()
            raise DaemonError(getattr(error, "strerror", None) or str(error)) from error
        self.welcome = answer
        self.is_foreign = user != os.getuid()
        """Another user runs it. It keeps no history for us, and its paths are not to be trusted."""

    def send(self, *messages: protocol.Message) -> None:
        try:
            self._socket.sendall(b"".join(map(protocol.line, messages)), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise DaemonError(error.strerror or "it does not read") from None

    def receive(self) -> protocol.FromDaemon | None:
        """None if nothing came within the timeout."""
        try:
            while not self._lines:
                if not (data := self._socket.recv(1 << 16)):
                    raise DaemonError("it has stopped")
                *whole, self._rest = (self._rest + data).split(b"\n")
                self._lines += whole
            message: protocol.FromDaemon = protocol.read_from_daemon(self._lines.popleft())
        except TimeoutError:
            return None
        except (OSError, msgspec.DecodeError) as error:
            raise DaemonError(getattr(error, "strerror", None) or str(error)) from None
        if isinstance(message, protocol.Error):
            raise DaemonError(message.message.rstrip("."))
        return message

    def hang_up(self) -> None:
        """Ends the connection for forked children too, and wakes a thread that is receiving."""
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

    def close(self) -> None:
        self.hang_up()
        self._socket.close()
