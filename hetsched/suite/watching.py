"""A stand-in for a `Runtime` that notes what an application does with it."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from hetsched import Array, JobFuture, Runtime


class Launch(NamedTuple):
    source: Path
    options: str
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    args: list[Any]


class Watcher:
    """`before` sees each launch just before it is submitted."""

    def __init__(self, rt: Runtime, before: Callable[[Launch], None] = lambda _: None) -> None:
        self.runtime, self.before = rt, before
        self.jobs: list[JobFuture] = []
        self.copied_bytes = 0
        self.copy_seconds = 0.0
        """Of the application's own copies, to and from managed arrays."""

    def program(self, source: Path, options: str = "") -> "_Program":
        return _Program(self, source, options)

    def array(self, values: np.ndarray) -> "_Array":
        array = self.empty(values.shape, values.dtype)
        array.set(values)
        return array

    def empty(self, shape: Any, dtype: Any) -> "_Array":
        return _Array(self, self.runtime.empty(shape, dtype))

    def zeros(self, shape: Any, dtype: Any) -> "_Array":
        return _Array(self, self.runtime.zeros(shape, dtype))


class _Array:
    def __init__(self, watcher: Watcher, array: Array) -> None:
        self.watcher, self.array = watcher, array

    def get(self) -> Any:
        return self._copy(self.array.get)

    def set(self, values: np.ndarray) -> None:
        self._copy(lambda: self.array.set(values))

    def _copy(self, action: Callable[[], Any]) -> Any:
        self.watcher.runtime.wait()
        start = perf_counter()
        result = action()
        self.watcher.copy_seconds += perf_counter() - start
        self.watcher.copied_bytes += self.array.nbytes
        return result


class _Program:
    def __init__(self, watcher: Watcher, source: Path, options: str) -> None:
        self._watcher, self._described = watcher, (source, options)
        self._program = watcher.runtime.program(source, options)

    def __getattr__(self, name: str) -> Callable[..., None]:
        def launch(global_size: Any, local_size: Any, *given: Any) -> None:
            args = [arg.array if isinstance(arg, _Array) else arg for arg in given]
            self._watcher.before(Launch(*self._described, name, global_size, local_size, args))
            self._watcher.jobs.append(self._program[name](global_size, local_size, *args))

        return launch
