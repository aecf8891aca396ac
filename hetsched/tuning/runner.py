"""What the tuner's child process does: it runs forms on copies of the data."""

import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hetsched.errors import HetschedError
from hetsched.memory.matching import difference
from hetsched.opencl import cores, discovery
from hetsched.opencl.alignment import aligned_bytes
from hetsched.opencl.driver import Event, Kernel, Series
from hetsched.opencl.values import ImageLayout, LocalMemory, Memory, Sampler
from hetsched.tuning.orders import Buffer, Order, Setup
from hetsched.tuning.samples import sampled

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


class AbandonedError(HetschedError):
    pass


class Runner:
    def __init__(self, setup: Setup) -> None:
        self._folder, self._expected = Path(setup.folder), setup.expected
        (self._driver,) = discovery.open_drivers(setup.selection, self._folder)
        cores.pin(self._driver.pinned)
        self._given, self._offset = setup.args, setup.offset if any(setup.offset) else None
        first = {id(arg): at for at, arg in reversed(list(enumerate(setup.args)))}
        self._places = [first[id(arg)] for arg in setup.args]
        """For each argument, where it is first passed."""
        self._memory = {
            at: self._allocate(arg.data.nbytes, arg.layout)
            for at, arg in enumerate(setup.args)
            if isinstance(arg, Buffer) and self._places[at] == at
        }
        self._scratch: dict[int, tuple[Memory, int]] = {}
        self._kernels: dict[object, dict[str, Kernel]] = {}
        self._uploaded: Sequence[Any] | None = None
        """The arguments whose inputs the device holds."""
        self._samples: dict[int, tuple[list[Any], list[np.ndarray]]] = {}
        """Random arguments, and the original's outputs for them."""

    def _for_driver(self, at: int, arg: Any) -> Any:
        if isinstance(arg, Sampler):
            return self._driver.sampler(arg)
        if isinstance(arg, bytes):
            return bytes(arg)
        return LocalMemory(arg) if isinstance(arg, int) else self._memory.get(self._places[at])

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

    def measure(self, order: Order, best: float, timed: bool) -> tuple[str, float, Any]:
        """The status, the seconds, and either a note or, the first time, the outputs.

        One far slower than `best` is timed only once.
        """
        limit = max(_FAR_SLOWER * best, best + _RESTART_SECONDS)
        times = [self._run(order, self._given, limit)]
        outputs, first = self._outputs(), self._expected is None
        if self._expected is None:
            self._expected = outputs
        if problem := self._difference(outputs, self._expected):
            return "wrong", 0.0, problem
        if timed and times[0] < min(4 * _ENOUGH_SECONDS, _FAR_SLOWER * best + _COLD_SECONDS):
            times = [self._run(order, self._given)]  # the first was on cold caches
            while (
                len(times) < _MOST_RUNS
                and (sum(times) < _ENOUGH_SECONDS or len(times) < 3)
                and min(times) < _HOPELESS * best
            ):
                times.append(self._run(order, self._given))
        return "ok", statistics.median_low(times), outputs if first else ""

    def expect(self, original: Order, sample: int) -> bool:
        """Keep the original's outputs for random arguments. Say whether all are finite."""
        if sample not in self._samples:
            self._run(original, args := sampled(self._given, sample))
            self._samples[sample] = args, self._outputs()
        floats = (values for values in self._samples[sample][1] if values.dtype.kind in "fc")
        return all(np.isfinite(values).all() for values in floats)

    def compare(self, original: Order, order: Order, sample: int) -> str:
        """How the outputs for those arguments differ, unless rounding alone moves them as far."""
        args, expected = self._samples[sample]
        self._run(order, args)
        if problem := self._difference(self._outputs(), expected):
            self._run(original, sampled(self._given, sample, nudged=True))
            return "" if self._difference(self._outputs(), expected) else problem
        return ""

    def _difference(self, ours: list[np.ndarray], theirs: list[np.ndarray]) -> str:
        names = (self._given[at].name for at in self._memory if self._given[at].written)
        for name, a, b in zip(names, ours, theirs, strict=True):
            if problem := difference(a, b):
                self._uploaded = None  # it may have written anywhere
                return f"'{name}' {problem}"
        return ""

    def _run(self, order: Order, args: Sequence[Any], limit: float = math.inf) -> float:
        for at, memory in self._memory.items():
            if args[at].written or self._uploaded is not args:
                self._driver.upload(memory, args[at].data, args[at].layout)
        self._uploaded = args
        kernels, series = self.build(order), Series(self._driver)
        slots = [self._for_driver(at, arg) for at, arg in enumerate(args)]
        slots += [memory for memory, _ in self._scratch.values()]
        start = time.perf_counter()
        for name, (global_size, local_size), own in order.steps:
            if any(required := kernels[name].required_group):
                local_size = local_size or required[: len(global_size)]
            values = [slots[arg] if isinstance(arg, int) else arg for arg in own]
            last = series.launch(
                kernels[name], values, global_size, local_size or None, offset=self._offset
            )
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
                raise AbandonedError(f"it was abandoned after {limit:.3g} s, far behind the best")
            time.sleep(_POLL_SECONDS)

    def _outputs(self) -> list[np.ndarray]:
        found = []
        for at, memory in self._memory.items():
            if (buffer := self._given[at]).written:
                self._driver.download(data := np.empty_like(buffer.data), memory, buffer.layout)
                found.append(buffer.values(data))
        return found


_runner: list[Runner] = []


def load(setup: Setup) -> None:
    _runner.clear()  # before its successor takes memory
    _runner.append(Runner(setup))


def build(order: Order) -> None:
    _runner[0].build(order)


def ask(method: str, *args: Any) -> Any:
    return getattr(_runner[0], method)(*args)
