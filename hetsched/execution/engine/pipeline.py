"""One device's launches, from their grants until they are seen to have ended."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Protocol

from hetsched.core.queues import DEPTH_SECONDS, GRAIN_SECONDS
from hetsched.errors import DriverError
from hetsched.execution.jobs.tasks import ALL, Task
from hetsched.execution.jobs.worker import Worker
from hetsched.execution.launches.launch import Launch
from hetsched.memory.device import OpenDevice
from hetsched.opencl import cores

LINGER_SECONDS = 4e-3
"""How late the end of a launch is noticed while nothing waits for it."""
POLL_SECONDS = 400e-6
"""A caller watches a launch this short without sleeping: waking up takes a tenth of it."""
ATTEND_SECONDS = 0.02
"""Up to this, a caller waits in the driver, where Ctrl-C cannot reach it."""
_LONGEST_SLEEP = 0.01
"""A launch that ends sooner is looked at between sleeps. A later one is worth a wait in the driver,
after which collecting may take a CPU device's core for a moment."""
_LATE_SECONDS = 50e-6
"""Added to a sleep until a predicted end. Waking too soon means waking twice."""
_OWN_END_SECONDS = 1e-3
"""The moment at which a longer launch was seen to end says more than the times before it."""
_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: None)


class Owner(Protocol):
    def settle(self, tasks: Sequence[Task]) -> list["Pipeline"]:
        """End the tasks. Return the pipelines that have been granted others."""

    def close(self, launch: Launch) -> None: ...

    def progress(self, launch: Launch) -> None: ...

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
        self.feeding = threading.Lock()
        """Held while a granted task is enqueued or run, so that recovery can wait for that."""
        self.enqueuing = threading.Lock()
        """Held while a launch is enqueued, which keeps the driver's order that of the tasks."""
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
            self._completions = Worker(f"completions-{name}")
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

    def attend(self, launch: Launch, number: int, may_block: bool) -> None:
        """Wait here for a launch that should end soon, which is quicker than being woken."""
        assert self.target is not None
        driver, event = self.target.driver, launch.event_of(number)
        try:
            oldest = self.in_flight[0]
        except IndexError:
            return
        seconds = launch.mark - oldest.mark + oldest.seconds
        if number == launch.launches_ended > 0:
            seconds /= number
        if (
            self.urgent
            or event is None
            or seconds > (ATTEND_SECONDS if may_block else POLL_SECONDS)
        ):
            return
        self._attended += 1
        try:
            running = (code := driver.status(event)) > 0
            if running and seconds > POLL_SECONDS:
                with contextlib.suppress(DriverError):  # `collect` reports it
                    driver.wait(event)
            elif running:
                driver.flush()
                deadline = perf_counter() + 2 * POLL_SECONDS
                while (code := driver.status(event)) > 0 and perf_counter() < deadline:
                    _yield_core()
            # A caller that waits for each launch is likely to submit another, so the task goes on.
            spared = launch if may_block and number < ALL else None
            sound = not code and launch.failures_seen == launch.context.failures
            if (
                sound
                and 0 < number == launch.launches_ended
                and spared
                and launch.context.open is spared
            ):
                launch.launches_ended = number + 1  # and it is recorded with the rest
            else:
                self.collect(launch if running else None, spared)
        finally:
            self._attended -= 1

    def collect(self, seen: Launch | None = None, spared: Launch | None = None) -> None:
        """Settle the tasks that have ended. `seen` was being waited for until this moment.

        Later launches may still join `spared`.
        """
        target, in_flight = self.target, self.in_flight
        assert target is not None
        ended: list[Task] = []
        more: list[Pipeline] = []
        with self._collecting:
            while in_flight and in_flight[0].done:
                in_flight.popleft()  # Ctrl-C cut a collection short
            for launch in list(in_flight):
                if launch.ended is None and not launch.launches_ended:
                    if (code := target.driver.status(launch.last_event)) > 0:
                        break
                    self._complete(target, launch, code, launch is seen)
                if launch.was_open and not self._collect_batch(
                    target, launch, launch is spared, more
                ):
                    break
                ended.append(launch)
                target.finished = max(target.finished, launch.clock)
                if launch.failure is not None:  # those behind it must find its outputs marked
                    more += self._owner.settle(ended)
                    ended = []
            if ended:
                more += self._owner.settle(ended)
            while in_flight and in_flight[0].done:
                in_flight.popleft()
        if more:
            self._owner.feed(more)

    def _complete(self, target: OpenDevice, launch: Launch, code: int, seen: bool) -> None:
        driver, grant, now = target.driver, launch.placed, perf_counter()
        assert grant is not None
        if not code and launch.transfers is not None:
            code = min(map(driver.status, [launch.event, *launch.transfers.events]))
        if code < 0:
            launch.fail(target, driver.failure(code))
        if launch.failure or (
            launch.failures_seen != launch.context.failures and not launch.check_again()
        ):
            return
        if driver.timer_scale:
            seconds = driver.duration(launch.event)
        else:  # launches that have ended together share the time
            rest = (x for x in list(self.in_flight) if x.ended is None and not x.done)
            together = sum(driver.status(x.last_event) <= 0 for x in rest)
            seconds = (now - max(launch.enqueued_at, self._last_end)) / max(together, 1)
        alone = grant.time >= self._last_end
        seen = seen and (seconds > _OWN_END_SECONDS or (alone and self.in_flight[0] is launch))
        start = grant.time if alone else self._last_end
        self._last_end = launch.complete(target, grant, seconds, start, now, seen)

    def _collect_batch(
        self, target: OpenDevice, launch: Launch, spared: bool, more: list["Pipeline"]
    ) -> bool:
        """The task's own launch has ended. Say whether all that joined it have, for good."""
        now, before = perf_counter(), launch.launches_ended
        spared = spared and launch.failure is None and now - launch.arrival < LINGER_SECONDS
        if not spared and (launch.batch is None or not launch.batch.is_running()):
            self._owner.close(launch)
        if (batch := launch.batch) is None:
            launch.launches_ended = int(launch.failure is None and spared)
        else:
            batch.start = self._last_end
            while (failed := batch.collect(launch)) is not None:
                more += self._owner.settle([failed])
            launch.launches_ended = max(launch.launches_ended, 1 + len(batch.seconds))
        if launch.context.open is not launch:
            if (batch := launch.batch) is None:
                return True
            if len(batch.seconds) == len(batch.members) and launch.failure is None:
                self._last_end = batch.finish(launch, perf_counter())
                return True
        if launch.awaited and launch.launches_ended > before:
            self._owner.progress(launch)
        return False

    def _watch(self) -> None:
        last_end = 0.0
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
                if self._attended or self._last_end != last_end:
                    continue  # a caller is collecting
            self._await_some()

    def _is_awaited(self) -> bool:
        assert self.target is not None
        # Without a clock on the device, a launch is timed by the moment that it is seen to end.
        return not self.target.driver.timer_scale or any(x.awaited for x in list(self.in_flight))

    def _await_some(self) -> None:
        """Wait for a grain of work to end, and collect it."""
        assert self.target is not None
        driver, seconds, in_flight = self.target.driver, 0.0, list(self.in_flight)
        for launch in in_flight:
            seconds += launch.seconds
            exactly = launch.awaited or not driver.timer_scale
            if exactly or seconds >= GRAIN_SECONDS:
                break
        if not in_flight:
            return
        event = launch.event_of(launch.launches_ended if launch.awaited else ALL)
        if event is None or driver.status(event) <= 0:
            return self.collect()
        left = max(self._last_end, in_flight[0].enqueued_at) + seconds - perf_counter()
        goes_on = launch is not in_flight[-1] or launch.followers
        if goes_on and not exactly and -max(GRAIN_SECONDS, seconds / 2) < left < _LONGEST_SLEEP:
            # The device has more to go on with, and a CPU device's core is better left to that.
            time.sleep(min(max(left, seconds / 8), DEPTH_SECONDS) + _LATE_SECONDS)
            return self.collect()
        # Intel's runtime works on the thread that waits.
        with cores.pinned(driver.pinned), contextlib.suppress(DriverError):  # `collect` reports it
            driver.wait(event)
        self.collect(launch)

    def drain(self) -> None:
        """After Ctrl-C: wait for what was started, settle what is whole, and forget the rest."""
        with self.feeding, self.enqueuing, self._collecting:
            self.granted.clear()
            if self.target is not None and self.target.driver.is_open:
                with contextlib.suppress(DriverError):
                    self.target.driver.finish()
                for launch in self.in_flight:
                    if launch.batch is not None:
                        launch.batch.interrupted = True
                self.collect()
                self.in_flight.clear()
                self._bell.put(None)  # Ctrl-C may have struck just before it was rung

    def stop(self) -> None:
        self._stopping = True
        self._bell.put(None)
        for worker in filter(None, (self._completions, self.worker)):
            worker.stop()
