"""One device's launches, from their grants until they are seen to have ended."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Protocol

from hetsched.core.queues import DEPTH_SECONDS
from hetsched.errors import DriverError
from hetsched.execution.launch import Launch
from hetsched.execution.tasks import Task
from hetsched.execution.worker import Worker
from hetsched.memory.device import OpenDevice

BATCH_SECONDS = DEPTH_SECONDS / 3
"""The completion thread wakes after about so much work. Waking costs the caller the interpreter's
lock; waiting for much more would let the device run dry."""
LINGER_SECONDS = 4e-3
"""How late the end of a launch is noticed while nothing waits for it."""
POLL_SECONDS = 400e-6
"""A caller watches a launch this short without sleeping: waking up takes a tenth of it."""
ATTEND_SECONDS = 0.02
"""Up to this, a caller waits in the driver, where Ctrl-C cannot reach it."""
_OWN_END_SECONDS = 1e-3
"""The moment at which a longer launch was seen to end says more than the times before it."""
_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: None)


class Owner(Protocol):
    def settle(self, tasks: Sequence[Task]) -> list["Pipeline"]:
        """End the tasks. Return the pipelines that have been granted others."""

    def feed(self, pipelines: list["Pipeline"]) -> None: ...

    def is_pressed(self) -> bool:
        """Whether some thread or job is waiting for launches to end."""


class Pipeline:
    """Launches that have ended are settled in order, by whichever thread sees them first."""

    def __init__(self, name: str, target: OpenDevice | None, owner: Owner) -> None:
        self.target = target
        """None where only Python runs."""
        self.granted: deque[Task] = deque()
        """Whoever adds the first task starts them all, and takes each out once it is started."""
        self.starting = threading.Lock()
        """Held while a task is being enqueued or run, so that recovery can wait for that."""
        self.in_flight: deque[Launch] = deque()
        self.urgent = False
        """Something waits for a launch in flight, so the completion thread must not linger."""
        self.worker = Worker(name, target.driver.pinned if target else ())
        """Runs functions, and enqueues launches whose copies may block."""
        self._owner = owner
        self._collecting = threading.RLock()
        self._last_end = 0.0
        self._attended = 0
        self._asleep = self._stopping = False
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._completions: Worker | None = None
        if target is not None:
            self._completions = Worker(f"completions-{name}", target.driver.pinned)
            self._completions.post(self._watch)

    def started(self, launch: Launch, in_a_hurry: bool) -> None:
        """It has just been put in flight."""
        assert self.target is not None
        if len(self.in_flight) == 1 or launch.seconds > POLL_SECONDS:
            self.target.driver.flush()
        if in_a_hurry or launch.awaited or not self.target.driver.timer_scale:
            self.hurry()
        elif self._asleep:
            self._asleep = False
            self._bell.put(None)

    def hurry(self) -> None:
        if not self.urgent and self.in_flight:
            self.urgent = True
            self._bell.put(None)

    def attend(self, launch: Launch, may_block: bool) -> None:
        """Wait here for a launch that should end soon, which is quicker than being woken."""
        assert self.target is not None
        driver, event, in_flight = self.target.driver, launch.last_event, list(self.in_flight)
        if self.urgent or event is None or not in_flight:
            return
        seconds = launch.mark - in_flight[0].mark + in_flight[0].seconds
        if seconds > (ATTEND_SECONDS if may_block else POLL_SECONDS):
            return
        self._attended += 1
        try:
            running = driver.status(event) > 0
            if running and seconds > POLL_SECONDS:
                with contextlib.suppress(DriverError):  # `collect` reports it
                    driver.wait(event)
            elif running:
                driver.flush()
                deadline = perf_counter() + 2 * POLL_SECONDS
                while driver.status(event) > 0 and perf_counter() < deadline:
                    _yield_core()
            self.collect(launch if running else None)
        finally:
            self._attended -= 1

    def collect(self, seen: Launch | None = None) -> None:
        """Settle the launches that have ended. `seen` was being waited for until this moment."""
        target = self.target
        assert target is not None
        with self._collecting:
            ended, status, in_flight = [], target.driver.status, self.in_flight
            while in_flight and (in_flight[0].ended is not None or in_flight[0].done):
                in_flight.popleft()  # Ctrl-C cut a collection short, and recovery settles these
            for launch in list(self.in_flight):
                if (code := status(launch.last_event)) > 0:
                    break
                ended.append((launch, code))
            if not ended:
                return
            now, batch, more = perf_counter(), list[Task](), []
            # Without a clock on the device, launches that ended together share the time.
            shared = (now - max(ended[0][0].enqueued_at, self._last_end)) / len(ended)
            for launch, code in ended:
                batch.append(launch)
                if not self._complete(target, launch, code, now, shared, launch is seen):
                    # Those behind it must find its outputs marked.
                    more += self._owner.settle(batch)
                    batch = []
            target.finished = max(target.finished, ended[-1][0].clock)
            more += self._owner.settle(batch)
            for _ in ended:
                self.in_flight.popleft()
        self._owner.feed(more)

    def _complete(
        self, target: OpenDevice, launch: Launch, code: int, now: float, shared: float, seen: bool
    ) -> bool:
        driver, grant = target.driver, launch.placed
        assert grant is not None
        if not code and launch.transfers is not None:
            code = min(map(driver.status, [launch.event, *launch.transfers.events]))
        if code < 0:
            launch.fail(target, driver.failure(code))
        if launch.failure or (
            launch.failures_seen != launch.context.failures and not launch.check_again()
        ):
            return False
        seconds = driver.duration(launch.event) if driver.timer_scale else shared
        alone = grant.time >= self._last_end
        seen = seen and (seconds > _OWN_END_SECONDS or (alone and self.in_flight[0] is launch))
        start = grant.time if alone else self._last_end
        self._last_end = launch.complete(target, grant, seconds, start, now, seen)
        return True

    def _watch(self) -> None:
        assert self.target is not None
        driver, last_end = self.target.driver, 0.0
        while not self._stopping:
            self.urgent = False
            if self.in_flight and (self._owner.is_pressed() or self._is_awaited()):
                self.urgent = True
            else:
                # In a stream of launches it wakes by itself, so that none has to ring for it.
                self._asleep, last_end = self._last_end == last_end, self._last_end
                deep = self._asleep = self._asleep and not self.in_flight
                with contextlib.suppress(Empty):
                    self._bell.get(timeout=None if deep and not self.in_flight else LINGER_SECONDS)
                    continue
                if self._attended:
                    continue
            if (launch := self._next_to_await()) is None or (event := launch.last_event) is None:
                continue
            if running := driver.status(event) > 0:
                with contextlib.suppress(DriverError):  # `collect` reports it
                    driver.wait(event)
            self.collect(launch if running else None)

    def _is_awaited(self) -> bool:
        assert self.target is not None
        # Without a clock on the device, a launch is timed by the moment that it is seen to end.
        return not self.target.driver.timer_scale or any(x.awaited for x in list(self.in_flight))

    def _next_to_await(self) -> Launch | None:
        assert self.target is not None
        seconds, launch = 0.0, None
        for launch in list(self.in_flight):
            seconds += launch.seconds
            if seconds >= BATCH_SECONDS or launch.awaited or not self.target.driver.timer_scale:
                break
        return launch

    def drain(self) -> None:
        """After Ctrl-C: wait for what was started, settle what is whole, and forget the rest."""
        with self.starting, self._collecting:
            self.granted.clear()
            if self.target is not None and self.target.driver.is_open:
                with contextlib.suppress(DriverError):
                    self.target.driver.finish()
                self.collect()
                self.in_flight.clear()

    def stop(self) -> None:
        self._stopping = True
        self._bell.put(None)
        for worker in filter(None, (self._completions, self.worker)):
            worker.stop()
