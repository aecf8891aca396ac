"""The daemon's socket: one thread that never blocks on any one client."""

import contextlib
import itertools
import logging
import math
import os
import selectors
import signal
import socket
from functools import partial
from time import perf_counter

import msgspec

from hetsched.broker import processes, protocol, records
from hetsched.broker.address import Address, is_in_group, peer_of
from hetsched.daemon.clients import Client, User
from hetsched.daemon.coordinator import Coordinator
from hetsched.daemon.platform import Platforms
from hetsched.daemon.status import snapshot
from hetsched.errors import DaemonError

MAX_CLIENTS = 400
"""Each takes two file descriptors, of the 1,024 that a process is usually allowed."""
MAX_UNREAD_BYTES = 4 << 20
MESSAGES_PER_SECOND = 20_000
BURST = 50_000
STATUS_COST = 200
"""A status counts as so many messages."""
SILENT_SECONDS = 5.0
"""For the hello, and for the rest of a message that has begun."""
_RUNS_AT_ONCE = 16
_PATROL_SECONDS = 0.25
_CLOSING_SECONDS = 5.0
"""For planners that have yet to describe the programs whose runs wait to be filed."""
_READ_BYTES = 1 << 14

log = logging.getLogger("hetsched.daemon")


class _Peer:
    def __init__(self, connection: socket.socket, pid: int, number: int, user: User) -> None:
        self.socket = connection
        self.client = Client(number, pid, user, self.send)
        self.greeted = self.blocked = self.is_platform = False
        self.watch: int | None = None
        """Readable once the process has ended, whoever else holds its socket."""
        self.incoming, self.outgoing = bytearray(), bytearray()
        self.allowance = float(BURST)
        self.heard = perf_counter()

    def send(self, message: protocol.Message | records.Record) -> None:
        if isinstance(message, protocol.Expired) and self.is_platform:
            message = records.Recall(message.id, 0, 0)
        elif isinstance(message, protocol.Message) and self.is_platform:
            message = records.Notice(getattr(message, "message", ""))
        self.outgoing += (
            records.pack(message) if isinstance(message, tuple) else protocol.line(message)
        )
        if not self.blocked:
            self.flush()

    def flush(self) -> None:
        try:
            del self.outgoing[: self.socket.send(self.outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.outgoing.clear()  # reading will find that it is gone
        self.blocked = bool(self.outgoing)


class Server:
    """The caller holds the address's lock."""

    def __init__(
        self,
        address: Address,
        coordinator: Coordinator,
        welcome: protocol.Welcome,
        idle_exit: float,
        group: int | None,
    ) -> None:
        self._address, self._coordinator, self._welcome = address, coordinator, welcome
        self._platforms = Platforms(coordinator)
        self._idle_exit, self._group = idle_exit, group
        self._selector = selectors.DefaultSelector()
        self._peers: dict[_Peer, None] = {}
        self._numbers = itertools.count(1)
        self._stop_time = math.inf
        self._began = self._last_busy = perf_counter()

    def serve(self) -> None:
        """Until SIGTERM or SIGINT, or until its socket is deleted."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        self._address.socket.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            with self._address.short_path() as path:
                listener.bind(path)
            self._address.socket.chmod(
                0o600 if self._group is None else 0o666
            )  # the folder guards it
            listener.listen(MAX_CLIENTS)
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))
            try:
                self._loop()
            finally:
                self._address.socket.unlink(missing_ok=True)
                for peer in list(self._peers):
                    self._drop(peer)
                self._platforms.filing.file(patience=0.0)

    def _stop(self, *_: object) -> None:
        self._stop_time = min(self._stop_time, perf_counter())

    def _loop(self) -> None:
        coordinator, patrol_at = self._coordinator, 0.0
        filing = self._platforms.filing

        def end() -> float:
            return self._stop_time + _CLOSING_SECONDS * filing.is_behind

        while (now := perf_counter()) < end():
            if now >= patrol_at:
                self._patrol(now)
                patrol_at = now + _PATROL_SECONDS
            coordinator.decide()
            behind = coordinator.record(_RUNS_AT_ONCE) | self._platforms.tend(_RUNS_AT_ONCE)
            coordinator.decide()  # for the requests that were weighed again
            times = coordinator.scheduler.wake_at, self._platforms.wake_at, patrol_at, end()
            wait = min(time for time in times if time is not None) - now
            for key, _ in self._selector.select(0 if behind else wait):
                key.data()
        coordinator.record()

    def _patrol(self, now: float) -> None:
        for peer in list(self._peers):
            if peer.blocked:
                peer.flush()
            if len(peer.outgoing) > MAX_UNREAD_BYTES:
                self._drop(peer, f"it left over {MAX_UNREAD_BYTES >> 20} MiB unread")
            elif (peer.incoming or not peer.greeted) and now - peer.heard > SILENT_SECONDS:
                self._read(peer, last_chance=True)
            elif (
                peer.watch is None
                and peer.client.pid
                and processes.start_tick(peer.client.pid) is None
            ):
                self._drop(peer)
        self._coordinator.patrol()
        if self._peers or self._coordinator.scheduler.running:
            self._last_busy = now
        if now - self._last_busy > self._idle_exit or not self._address.socket.exists():
            self._stop()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        connection.setblocking(False)
        pid, uid, _ = peer_of(connection)
        welcome = uid == os.getuid() or (
            self._group is not None and is_in_group(connection, self._group)
        )
        user = self._coordinator.users.of(uid if welcome else os.getuid())
        peer = _Peer(connection, pid, next(self._numbers) % 2**22, user)
        self._peers[peer] = None
        self._selector.register(connection, selectors.EVENT_READ, partial(self._read, peer))
        if not welcome:
            whom = "the user who started it" if self._group is None else "the members of its group"
            return self._drop(peer, f"this daemon serves only {whom}")
        if len(self._peers) > MAX_CLIENTS:
            return self._drop(peer, f"over the limit of {MAX_CLIENTS} clients")
        with contextlib.suppress(OSError, AttributeError):
            peer.watch = os.pidfd_open(pid)
            self._selector.register(peer.watch, selectors.EVENT_READ, partial(self._ended, peer))

    def _ended(self, peer: _Peer) -> None:
        """Its last words may still be unread."""
        for _ in range(MAX_UNREAD_BYTES // _READ_BYTES):
            if not self._read(peer):
                break
        self._drop(peer)

    def _read(self, peer: _Peer, last_chance: bool = False) -> bool:
        """Take in what has come, and say whether anything had."""
        try:
            data = peer.socket.recv(_READ_BYTES)
        except BlockingIOError:
            if last_chance:
                self._drop(peer, f"a message was not finished within {SILENT_SECONDS:g} s")
            return False
        except OSError:
            data = b""
        if not data:
            self._drop(peer, "the last message was cut off" if peer.incoming else "")
            return False
        now = perf_counter()
        peer.allowance = min(peer.allowance + (now - peer.heard) * MESSAGES_PER_SECOND, BURST)
        peer.heard = now
        peer.incoming += data
        try:
            if len(peer.incoming) > protocol.MAX_MESSAGE_BYTES + _READ_BYTES:
                raise DaemonError(
                    f"a message is over the limit of {protocol.MAX_MESSAGE_BYTES >> 20} MiB"
                )
            if b"\n" in data:
                *lines, peer.incoming = peer.incoming.split(b"\n")
                for line in lines:
                    self._handle(peer, line)
        except (DaemonError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self._drop(peer, str(error))
            return False
        return True

    def _handle(self, peer: _Peer, line: bytearray) -> None:
        peer.allowance -= 1
        if peer.allowance < 0:
            raise DaemonError(f"over the limit of {MESSAGES_PER_SECOND:,} messages a second")
        if len(peer.outgoing) > MAX_UNREAD_BYTES:
            raise DaemonError(f"it left over {MAX_UNREAD_BYTES >> 20} MiB unread")
        if peer.blocked:
            peer.flush()
        message = protocol.read_from_client(line)
        if isinstance(message, protocol.Attach) and not peer.greeted:
            peer.greeted = peer.is_platform = True
            peer.client.name = protocol.from_bytes(message.name)[:256]
            self._coordinator.join(peer.client)
        if not peer.greeted and not isinstance(message, protocol.Described):
            self._greet(peer, message)
        elif isinstance(message, protocol.Status):
            peer.allowance -= STATUS_COST
            welcome = self._welcome
            about = {
                "running": True,
                "pid": welcome.pid,
                "policy": welcome.policy,
                "selection": welcome.selection,
                "group": self._group,
            }
            files = {"socket": str(self._address.socket), "log": str(self._address.log)}
            status = snapshot(self._coordinator, peer.client.user, message.timeline) | {
                "uptime_seconds": perf_counter() - self._began
            }
            if message.flush:
                self._coordinator.record()
                status["unfiled_seconds"] = self._platforms.filing.seconds_behind
                status["unwritten_seconds"] = peer.client.user.broker.recorder.hurry()
            peer.send(protocol.State(about | files | status))
        elif isinstance(message, protocol.FromPlatform):
            self._platforms.handle(peer.client, message)
        else:
            self._coordinator.handle(peer.client, message)

    def _greet(self, peer: _Peer, message: protocol.Message) -> None:
        if not isinstance(message, protocol.Hello):
            raise DaemonError("the first message must be a hello")
        if not 1 <= message.version <= protocol.VERSION:
            raise DaemonError(
                f"it speaks protocol version {protocol.VERSION}, not {message.version}. Restart it "
                "with `hetsched daemon stop` and `start`"
            )
        peer.greeted, peer.client.name = True, message.name
        self._coordinator.join(peer.client)
        peer.send(self._welcome)

    def _drop(self, peer: _Peer, why: str = "") -> None:
        if self._peers.pop(peer, peer) is peer:
            return
        if why:
            log.warning("refused %r: %r", str(peer.client), why[:300])
            peer.send(protocol.Error(why[:1000]))
        self._selector.unregister(peer.socket)
        peer.socket.close()
        if peer.watch is not None:
            self._selector.unregister(peer.watch)
            os.close(peer.watch)
        self._coordinator.leave(peer.client)
        self._platforms.leave(peer.client)
        peer.client.send = lambda _: None  # which also frees the peer without the collector
