"""A real daemon, and a client that speaks its protocol by hand."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

from support import PATIENCE

from hetsched.broker.address import Address
from hetsched.daemon import control


def until(condition, seconds=PATIENCE, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


class Daemon:
    def __init__(self, folder, selection):
        self.address, self.selection, self.process = Address(folder), selection, None

    def start(self, *options):
        command = [sys.executable, "-m", "hetsched", "daemon", "start", "--foreground"]
        self.process = subprocess.Popen([*command, "--devices", self.selection, *map(str, options)])
        until(lambda: self.process.poll() is not None or self.status())
        return self

    def status(self):
        return control.status(self.address)

    def running(self):
        return [device["job"] for device in self.status()["devices"] if device["job"]]

    def stop(self, number=signal.SIGTERM):
        if self.process is not None:
            self.process.send_signal(number)
            self.process.send_signal(signal.SIGCONT)
            return self.process.wait(PATIENCE)

    @contextlib.contextmanager
    def paused(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.process.pid, signal.SIGCONT)


class Raw:
    """As a program in another language would do it."""

    def __init__(self, address, hello=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(PATIENCE)
        with address.short_path() as path:
            self.socket.connect(path)
        self.file = self.socket.makefile("rb")
        if hello:
            self.send("hello", version=1, name="raw")
            self.devices = [device["id"] for device in self.read()["devices"]]

    def send(self, type, **fields):
        self.socket.sendall(json.dumps({"type": type, **fields}).encode() + b"\n")

    def ask(self, id, device=None, name="job", **fields):
        options = [{"device": device}] if device else []
        self.send("request", id=id, work={"name": name}, options=options, **fields)

    def read(self):
        return json.loads(self.file.readline())

    def quiet(self):
        """Whether the daemon has nothing to say, having read all that was sent."""
        for _ in range(2):
            self.send("ping")
            if self.read() != {"type": "pong"}:
                return False
        return True

    def close(self):
        self.file.close()
        self.socket.close()
