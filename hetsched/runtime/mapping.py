"""`Runtime.map`: gathering its results, and keeping a worker process for each device."""

import concurrent.futures
import contextlib
import functools
import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hetsched.broker.confinement import device_environment
from hetsched.broker.protocol import Access
from hetsched.child import Child, ChildEnded
from hetsched.errors import ArgumentError, DeviceError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.functions.call import Call
from hetsched.execution.functions.functions import map_arrays, name_of
from hetsched.execution.jobs.context import holding
from hetsched.memory.array import to_numpy
from hetsched.opencl import cards, icd
from hetsched.opencl.driver import Driver
from hetsched.progress import progress
from hetsched.runtime import map_worker
from hetsched.runtime.future import JobFuture

_EXIT_SECONDS = 5.0
"""For a worker's own exit handlers, which may have files to close."""


def gather(
    submit: Callable[..., JobFuture], iterables: Sequence[Iterable[Any]], title: str | None
) -> list[Any]:
    """Without a title there is no progress bar."""
    jobs: list[JobFuture] = []
    try:
        jobs.extend(submit(*args) for args in zip(*iterables, strict=False))
        bar = contextlib.nullcontext(str) if title is None else progress(len(jobs), quiet=True)
        with bar as step:
            step(f"{title}: 0 of {len(jobs):,}")
            for count, job in enumerate(concurrent.futures.as_completed(jobs), 1):
                job.result()
                step(f"{title}: {count:,} of {len(jobs):,}")
    except BaseException as error:
        running = [job for job in jobs if not job.cancel()]
        for job in () if isinstance(error, KeyboardInterrupt) else running:
            job.exception()  # read, so that closing does not raise it again
        raise
    return [job.result() for job in jobs]


def remote_call(
    engine: Engine,
    fn: Callable[..., Any],
    remote: Callable[..., Any],
    args: tuple[Any, ...],
    priority: int,
) -> Call:
    """Its times are filed under `fn`. The worker gets copies, so nothing counts as written."""
    arrays: list[np.ndarray] = []

    def on_the_host(array: Any) -> np.ndarray:
        arrays.append(array if isinstance(array, np.ndarray) else to_numpy(array))
        return arrays[-1]

    task = Call(engine, fn, None, map_arrays(args, on_the_host), {}, arrays, priority)
    task.describe(None, "in a process")
    task._function = remote
    return task


def _pickled(value: object, what: str) -> bytes:
    import cloudpickle

    try:
        data: bytes = cloudpickle.dumps(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ArgumentError(
            f"{what} cannot be sent to another process ({error}). Make contexts, programs and "
            "open files inside the function."
        ) from None
    return data


class Workers:
    def __init__(self, drivers: Sequence[Driver]) -> None:
        self._workers = {driver.device.id: _Worker(driver) for driver in drivers}

    def loaded(self, fn: Callable[..., Any], ids: Sequence[str]) -> Callable[..., Any]:
        """What runs `fn` in the granted device's process. Its imports are done now, untimed."""
        code = _pickled(fn, name_of(fn))
        with concurrent.futures.ThreadPoolExecutor(len(ids)) as pool:
            list(pool.map(lambda id: self._workers[id].call(code, None), ids))
        return functools.partial(self._run, code)

    def _run(self, code: bytes, _: object, *args: Any) -> Any:
        return self._workers[str(holding.device)].call(code, _pickled(args, "An item"))

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


class _Worker:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock, self._resources = threading.Lock(), contextlib.ExitStack()
        self._child: Child | None = None
        self._code = b""

    def call(self, code: bytes, args: bytes | None) -> Any:
        with self._lock:
            child, device = self._child or self._confined_child(), self._driver.device
            is_known = code is self._code and child.is_running
            try:
                answer = child.call(map_worker.run, None if is_known else code, args, device.cores)
            except ChildEnded as ended:
                raise DeviceError(
                    f"The process for {device.id} ended with the status {ended.status}. A kernel "
                    "that writes out of bounds can cause that."
                ) from None
            worked, value = pickle.loads(answer)
            self._code = code if worked else b""
        if not worked:
            raise value
        return value

    def _confined_child(self) -> Child:
        device, keep = self._driver.device, self._resources.enter_context
        scratch = Path(keep(tempfile.TemporaryDirectory(prefix="hetsched-map-")))
        handle, uuid = self._driver._handle, self._driver.facts.uuid
        card = cards.behind(device, uuid, icd.card_position(handle))
        access = Access(*icd.way_to(handle, uuid), card=card)
        vendors = {other.vendor for other in cards.listed()}
        environment, _ = device_environment(
            [access], vendors, os.environ, "map", None, scratch, len(device.cores)
        )
        self._child = Child(environment, quiet=False)
        self._resources.callback(self._child.close, _EXIT_SECONDS)
        return self._child

    def close(self) -> None:
        self._resources.close()
