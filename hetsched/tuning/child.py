"""The process in which variants run, on copies of the data. A crash there hurts nothing."""

import math
import os
import statistics
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from hetsched.errors import HetschedError
from hetsched.memory.matching import difference
from hetsched.opencl import cores, discovery
from hetsched.opencl.alignment import aligned_bytes
from hetsched.opencl.driver import Event, Kernel, Series
from hetsched.opencl.values import ImageLayout, LocalMemory, Memory, Sampler
from hetsched.tuning.bench import Buffer, Order, Setup

_ENOUGH_SECONDS = 0.05
_MOST_RUNS = 9
_HOPELESS = 1.5
_FAR_SLOWER = 4.0
"""Than the best. A first run is slowed by cold caches too, but not by so much."""
_COLD_SECONDS = 0.005
_RESTART_SECONDS = 0.5
"""Only ending its process stops a kernel, and a new process takes this long to start."""
_POLL_SECONDS = 0.001
_RUNNING = 1
"""CL_RUNNING."""


class _AbandonedError(Exception):
    pass


class Runner:
    def __init__(self, setup: Setup) -> None:
        self._folder, self._expected = Path(setup.folder), setup.expected
        (self._driver,) = discovery.open_drivers(setup.selection, self._folder)
        cores.pin(self._driver.pinned)
        self._buffers = {id(arg): arg for arg in setup.args if isinstance(arg, Buffer)}
        self._memory = {
            k: self._allocate(b.data.nbytes, b.layout) for k, b in self._buffers.items()
        }
        self._scratch: dict[int, tuple[Memory, int]] = {}
        self._args = list(map(self._for_driver, setup.args))
        self._kernels: dict[object, dict[str, Kernel]] = {}
        self._outputs: dict[int, np.ndarray] = {}
        self._spoiled = True

    def _for_driver(self, arg: Any) -> Any:
        if isinstance(arg, Sampler):
            return self._driver.sampler(arg)
        return LocalMemory(arg) if isinstance(arg, int) else self._memory.get(id(arg), arg)

    def _allocate(self, nbytes: int, layout: ImageLayout | None = None) -> Memory:
        """The kind of memory that a real launch gets, since page sizes change the time."""
        if not self._driver.in_place or layout is not None:
            return self._driver.allocate(nbytes, layout)
        (host := aligned_bytes(nbytes)).fill(0)
        return self._driver.wrap(host)

    def build(self, order: Order) -> dict[str, Kernel]:
        names = list(dict.fromkeys(step.kernel for step in order.steps))
        if (key := (order.text, order.options, *names)) not in self._kernels:
            built = self._driver.build(order.text, order.options, names, self._folder / "builds")
            if missing := [name for name in names if name not in built]:
                raise HetschedError(f"the build has no kernel {missing[0]}")
            self._kernels[key] = built
        for slot, nbytes in enumerate(order.scratch):
            if self._scratch.get(slot, (None, -1))[1] < nbytes:
                self._scratch[slot] = self._allocate(max(nbytes, 1)), nbytes
        return self._kernels[key]

    def measure(self, order: Order) -> tuple[str, float, Any]:
        """The status, the seconds, and either a note or, the first time, the outputs."""
        times = [self._run(order, max(_FAR_SLOWER * order.best, order.best + _RESTART_SECONDS))]
        outputs = [self._read(key) for key, buffer in self._buffers.items() if buffer.written]
        first = self._expected is None
        if self._expected is None:
            self._expected, self._outputs = outputs, {}
        names = (buffer.name for buffer in self._buffers.values() if buffer.written)
        for name, ours, theirs in zip(names, outputs, self._expected, strict=True):
            if problem := difference(ours, theirs):
                self._spoiled = True
                return "wrong", 0.0, f"'{name}' {problem}"
        if times[0] < min(4 * _ENOUGH_SECONDS, _FAR_SLOWER * order.best + _COLD_SECONDS):
            times = [self._run(order)]  # the first was on cold caches
            while (
                len(times) < _MOST_RUNS
                and (sum(times) < _ENOUGH_SECONDS or len(times) < 3)
                and min(times) < _HOPELESS * order.best
            ):
                times.append(self._run(order))
        return "ok", statistics.median_low(times), outputs if first else ""

    def _run(self, order: Order, limit: float = math.inf) -> float:
        for key, buffer in self._buffers.items():
            if buffer.written or self._spoiled:
                self._driver.upload(self._memory[key], buffer.data, buffer.layout)
        self._spoiled = False
        kernels, series = self.build(order), Series(self._driver)
        slots = self._args + [memory for memory, _ in self._scratch.values()]
        start = time.perf_counter()
        for name, (global_size, local_size), args in order.steps:
            if any(required := kernels[name].required_group):
                local_size = local_size or required[: len(global_size)]
            values = [slots[arg] if isinstance(arg, int) else arg for arg in args]
            last = series.launch(kernels[name], values, global_size, local_size or None)
        if limit < math.inf and len(order.steps) == 1:
            self._watch(last, limit)
        seconds = series.wait()
        wall = time.perf_counter() - start
        return seconds if 0 < seconds <= 1.1 * wall + 1e-4 else wall

    def _watch(self, event: Event, limit: float) -> None:
        """The clock starts when the kernel does, since PoCL compiles at a launch."""
        self._driver.flush()
        began = time.perf_counter()
        while (status := self._driver.status(event)) > 0:
            if status > _RUNNING:
                began = time.perf_counter()
            elif time.perf_counter() > began + limit:
                raise _AbandonedError(f"it was abandoned after {limit:.3g} s, far behind the best")
            time.sleep(_POLL_SECONDS)

    def _read(self, key: int) -> np.ndarray:
        buffer = self._buffers[key]
        if (data := self._outputs.get(key)) is None:
            data = self._outputs[key] = np.empty_like(buffer.data)
        self._driver.download(data, self._memory[key], buffer.layout)
        values = data.view(buffer.dtype)
        return values.reshape(-1, 4)[:, :3] if buffer.padded else values


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    parent = Connection(int(sys.argv[1]))
    try:
        runner = Runner(parent.recv())
    except HetschedError as error:
        parent.send(("failed", 0.0, str(error)))
        sys.exit(1)
    parent.send(None)
    while True:
        order = parent.recv()
        try:
            runner.build(order)
            parent.send(None)
            parent.send(runner.measure(order))
        except HetschedError as error:
            parent.send(("failed", 0.0, str(error)))
        except _AbandonedError as error:
            parent.send(("timed out", 0.0, str(error)))
