"""A thread that calls a function at the moment last asked for."""

import contextlib
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import perf_counter

from hetsched.execution.jobs.worker import Worker


class Alarm:
    def __init__(self, when: Callable[[], float | None], ring: Callable[[], None]) -> None:
        self.at: float | None = None
        """When the thread will next ask `when` by itself."""
        self._when, self._ring = when, ring
        self._stopping = False
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._worker = Worker("timer")
        self._worker.post(self._run)

    def advance(self, at: float) -> None:
        self.at = at
        self._bell.put(None)

    def stop(self) -> None:
        self._stopping = True
        self._bell.put(None)
        self._worker.stop()

    def _run(self) -> None:
        while not self._stopping:
            if (at := self._when()) is not None and at <= perf_counter():
                self._ring()
                continue
            with contextlib.suppress(Empty):
                self._bell.get(timeout=None if at is None else max(at - perf_counter(), 0))
