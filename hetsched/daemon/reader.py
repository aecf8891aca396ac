"""Reading the programs of the platform's clients, in a child process so that the daemon never
waits for the parser or falls with it.
"""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from hetsched.child import Child, ChildEnded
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
        self._child = Child(niceness=_NICENESS, idle_seconds=_IDLE_SECONDS)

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
        return self._thread.submit(self._ask, source, options, folder, key)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._child.kill()
        self._thread.shutdown()
        self._child.close()

    def _ask(self, source: str, options: str, folder: str, key: str) -> Kernels:
        try:
            kernels = self._child.call(_read, source, options, folder, timeout=_LONGEST_SECONDS)
        except ChildEnded:
            return {}
        if key:
            self._cache.put(key, msgspec.json.encode(kernels))
        return kernels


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


def _read(source: str, options: str, folder: str) -> Kernels:
    from hetsched.kernel.analysis import read_program
    from hetsched.kernel.source import load_source

    with contextlib.suppress(HetschedError, OSError), contextlib.chdir(folder):
        program = read_program(load_source(source, options))
        trusted = not program.errors
        return {n: _described(program.digest, info, trusted) for n, info in program.kernels.items()}
    return {}
