"""Reading the programs of the platform's clients, in a child process so that the daemon never
waits for the parser or falls with it.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from hetsched.errors import HetschedError
from hetsched.home import FileCache
from hetsched.kernel.cache import analyser_version
from hetsched.kernel.info import KernelInfo, kernel_key
from hetsched.kernel.types import Scalar

_LONGEST_SECONDS = 30
"""For one program. The largest libraries' take a few."""
_IDLE_SECONDS = 30.0
"""Then the child ends, and with it the parser's memory."""
_NICENESS = 10
_DESCRIBED_ARGUMENTS = 64
"""The platform has a bit for each."""


class Kernel(msgspec.Struct):
    key: str
    arguments: int = 0
    read_only: int = 0
    """A bit for each buffer that it is proved not to write."""
    steering: list[tuple[int, str, str]] = []
    """The position, role and NumPy type of each scalar that bears on its time."""
    portable: bool = True
    """False if its arguments differ between devices."""


Kernels = dict[str, Kernel]
_decode = msgspec.json.Decoder(Kernels).decode


class Reader:
    def __init__(self, folder: Path) -> None:
        self._cache = FileCache(folder / "programs")
        self._thread = ThreadPoolExecutor(1, "hetsched-reader")
        self._child: subprocess.Popen[bytes] | None = None

    def read(self, source: str, options: str, folder: str) -> "Future[Kernels]":
        """No kernels if it cannot be read."""
        # A header may have changed since.
        key = (
            ""
            if "include" in source or "-include" in options
            else repr((analyser_version(), source, options))
        )
        if key and (stored := self._cache.get(key)) is not None:
            done: Future[Kernels] = Future()
            done.set_result(_decode(stored))
            return done
        return self._thread.submit(self._ask, msgspec.json.encode((source, options, folder)), key)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if (child := self._child) is not None:
            child.kill()
        self._thread.shutdown()
        self._end_child()

    def _ask(self, question: bytes, key: str) -> Kernels:
        if self._child is not None and self._child.poll() is not None:
            self._end_child()
        command = [sys.executable, "-P", "-m", __name__]
        child = self._child = self._child or subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        assert child.stdin is not None and child.stdout is not None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            child.stdin.write(question + b"\n")
            child.stdin.flush()
            kernels = _decode(answer := child.stdout.readline())
            if key:
                self._cache.put(key, answer)
            return kernels
        self._end_child()
        return {}

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with contextlib.suppress(OSError), child:
                child.kill()


def _described(digest: str, info: KernelInfo, trusted: bool) -> Kernel:
    params = list(enumerate(info.params))
    unwritten = (
        i for i, p in params[:_DESCRIBED_ARGUMENTS] if trusted and p.is_memory and not p.written
    )
    steering = [
        (i, p.steers, f"{p.type.kind}{p.type.size}")
        for i, p in params
        if p.steers and isinstance(p.type, Scalar)
    ]
    key = kernel_key(digest, info.name)
    return Kernel(key, len(params), sum(1 << i for i in unwritten), steering, not info.varying)


def _answer_questions() -> None:
    from hetsched.kernel.analysis import read_program
    from hetsched.kernel.source import load_source

    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (
        line := sys.stdin.buffer.readline()
    ):
        source, options, folder = msgspec.json.decode(line)
        kernels = {}
        signal.alarm(_LONGEST_SECONDS)
        with contextlib.suppress(HetschedError, OSError), contextlib.chdir(folder):
            program = read_program(load_source(source, options))
            for name, info in program.kernels.items():
                kernels[name] = _described(program.digest, info, not program.errors)
        signal.alarm(0)
        sys.stdout.buffer.write(msgspec.json.encode(kernels) + b"\n")
        sys.stdout.flush()


if __name__ == "__main__":
    os.nice(_NICENESS)
    _answer_questions()
