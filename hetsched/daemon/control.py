"""Starting, stopping and asking the daemon from outside."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from hetsched import titles
from hetsched.broker import protocol
from hetsched.broker.address import SUPPORTED, Address
from hetsched.broker.connection import Connection
from hetsched.child import module_command
from hetsched.errors import DaemonError
from hetsched.home import host_folder

START_SECONDS = 120.0
"""A first start runs each device's smoke test."""
ANSWER_SECONDS = 5.0
STOP_SECONDS = 10.0
_FLUSH_SECONDS = 20.0
"""Launches are filed once their programs are read, which takes seconds for a large one."""


def status(address: Address, timeline: bool = False, flush: bool = False) -> dict[str, Any] | None:
    """None if no daemon runs."""
    deadline = time.monotonic() + START_SECONDS
    while SUPPORTED and (pid := address.holder()) is not None:
        try:
            with contextlib.closing(Connection(address, "", ANSWER_SECONDS)) as connection:
                connection.send(protocol.Status(timeline, flush))
                if isinstance(state := connection.receive(), protocol.State):
                    clients = state.status["clients"]
                    clients[:] = [c for c in clients if c["name"] or c["pid"] != os.getpid()]
                    return _with_texts(state.status, titles.reader(host_folder()))  # type: ignore[no-any-return]
                raise DaemonError("it does not answer")
        except DaemonError as error:
            # It has the lock before it listens, and after it has deleted its socket.
            passing = isinstance(error.__cause__, FileNotFoundError | ConnectionRefusedError)
            passing |= not address.socket.exists()
            if (not passing or time.monotonic() > deadline) and address.holder() is not None:
                raise DaemonError(
                    f"The daemon runs as process {pid}, but cannot be asked: {error}."
                ) from None
        time.sleep(0.05)
    return None


def await_history(address: Address) -> None:
    """Returns once a running daemon has written all that it had heard of, or has had its time."""
    give_up = time.monotonic() + _FLUSH_SECONDS
    for stage in ("unfiled_seconds", "unwritten_seconds"):
        began = time.monotonic()
        with contextlib.suppress(DaemonError):
            while (waited := time.monotonic() - began) < give_up - began:
                if (status(address, flush=True) or {}).get(stage, 0.0) <= waited:
                    break
                time.sleep(0.005)


def _with_texts(value: Any, text_of: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {
            k: text_of(v) if k == "title" else _with_texts(v, text_of) for k, v in value.items()
        }
    return [_with_texts(item, text_of) for item in value] if isinstance(value, list) else value


def start(address: Address, options: Sequence[str]) -> bool:
    """Start a daemon in the background and wait for it. False if one was running."""
    address.prepare()
    # One without a socket is either starting or stopping, and `status` waits to see which.
    if address.holder() is not None and (address.socket.exists() or status(address)):
        return False
    command = module_command("hetsched", "daemon", "start", "--foreground", "--quiet", *options)
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
            env=os.environ | {"HETSCHED_HOME": str(address.host_folder.parent)},
        )
        threading.Thread(target=child.wait, daemon=True).start()
        while child.returncode is None and address.holder() is None:
            time.sleep(0.02)
        if (state := status(address)) is not None:
            return bool(state["pid"] == child.pid)
        child.wait()
        errors.seek(0)
        message = errors.read().decode(errors="replace").strip().removeprefix("error: ")
        raise DaemonError(f"The daemon did not start. {message}")


def stop(address: Address) -> bool:
    """False if none was running."""
    deadline, signalled = time.monotonic() + STOP_SECONDS, 0
    while SUPPORTED and (pid := address.holder()) is not None and signalled in (0, pid):
        if pid and not signalled:
            signalled = pid
            if os.getuid() not in (0, address.owner):
                raise DaemonError(
                    "The daemon is shared, and only the user who started it can stop it."
                )
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
        if time.monotonic() > deadline:
            raise DaemonError(f"The daemon has not stopped. End it with `kill -9 {pid}`.")
        time.sleep(0.02)
    return bool(signalled)
