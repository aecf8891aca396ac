"""Tiny launches that nobody is waiting for: started by the caller, and collected together.

To the engine they are one running task, which holds their device and their arrays.
More may join it until anything else is submitted or awaited.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from time import perf_counter
from typing import Any

from hetsched.core.jobs import Grant
from hetsched.core.values import Demand, Option, Work
from hetsched.opencl.driver import Event
from hetsched.runtime import ordering
from hetsched.runtime.array import Array
from hetsched.runtime.engine import Engine
from hetsched.runtime.future import JobFuture
from hetsched.runtime.operands import Managed
from hetsched.runtime.station import Station
from hetsched.runtime.tasks import Task

UNREAD_BEFORE = 8
"""A convoy pays for its change of thread only if about so many launches join it."""
GATHER_SECONDS = 5e-3
_PAUSE_LAUNCHES = 256
"""So many launches are watched one by one after a convoy that did not pay."""

Member = tuple[JobFuture, Event, int, Work, Any, Callable[..., None]]
"""Its Future, event, id, work and uses, and what records it."""


class Convoy(Task):
    tiny = True

    def __init__(self, engine: Engine, station: Station, work: Work) -> None:
        self._held: list[Managed] = []
        super().__init__(engine, work.name, self._held, 0)
        self.station, self.work, self.allowed = station, work, (station.id,)
        self.members: list[Member] = []
        self.hurry = threading.Event()
        self._written: dict[int, bool] = {}
        """By region."""
        self._ended = 0
        Future.add_done_callback(self.future, self._resolve)

    def hold(self, array: Array, written: bool) -> None:
        if self._written.get(region := array._region.id) not in (True, written):
            self._written[region] = written
            self._held.append(use := array._use("an array", written))
            ordering.enter(self, [use])

    def demand(self) -> Demand:
        return Demand(self.work, (Option(self.station.id),))

    def recorded_as(self) -> tuple[int, ...]:
        return tuple(member[2] for member in self.members[-1:])

    def run(self, grant: Grant) -> None:
        self.hurry.wait(GATHER_SECONDS)
        engine, times = self.engine, list[float]()
        with engine.lock:
            if engine.convoy is self:
                engine.convoy = None
            if len(self.members) < UNREAD_BEFORE:
                engine.unread_launches = -_PAUSE_LAUNCHES
        try:
            self.station.driver.wait_for_all([member[1] for member in self.members], times)
        finally:
            with engine.lock:
                self._record(times)

    def _record(self, times: list[float]) -> None:
        """Each is taken to have started when it was launched, or when the one before it ended."""
        now, end = perf_counter(), 0.0
        for (future, _, id, work, uses, record), seconds in zip(self.members, times, strict=False):
            start = future.started = max(future.started or 0.0, end)
            end = min(start + seconds, now)
            record(future, id, work, uses, start, end, seconds)
            self._ended += 1

    def _resolve(self, _: object) -> None:
        members, self.members = self.members, []
        for place, (future, *_) in enumerate(members):
            if place < self._ended:
                future._succeed()
            else:
                future._report = self.report
                future.set_exception(
                    self.failure or CancelledError(f"{future.name} was interrupted")
                )

    def drop_references(self) -> None:
        super().drop_references()
        self._held = []
