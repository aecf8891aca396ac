"""Short launches that share the task of the launch before them.

A task costs the host several times what a short kernel takes. So while the policy's budget lasts
and no other job is submitted, a launch whose arrays are on the device joins the last task. It is
enqueued at once, and has a Future, a record and a failure of its own.
"""

from collections.abc import Iterable
from concurrent.futures import CancelledError
from typing import Any

from hetsched.core.records import Run, Use
from hetsched.core.values import Cost
from hetsched.execution import ordering
from hetsched.execution.binding import Binding
from hetsched.execution.bound import Bound
from hetsched.execution.tasks import Task
from hetsched.memory.device import OpenDevice, Replica
from hetsched.memory.operands import Managed
from hetsched.opencl.driver import Event

MAX_LAUNCHES = 128
"""In one task. More would save little, and hold more arrays and events."""

_CLOCK_SLACK = 1e-3
"""By how much a kernel's time may exceed the host's before the device's clock is disbelieved."""

Member = tuple[int, float, Binding, list[Any], dict[str, Cost]]
"""A launch's id and arrival, its binding and scalars, and its prices."""


class Batch:
    """Launch 0 is the task's own, and the lists here are about those after it."""

    def __init__(self, target: OpenDevice) -> None:
        self.target = target
        self.members: list[Member] = []
        self.arguments: list[Bound] = []
        self.events: list[Event] = []
        """One short while a member is being enqueued."""
        self.runs: list[Run | None] = []
        """Of those that have ended; None for one that failed."""
        self.failed: dict[int, Task] = {}
        """By number, a task that stands for each launch that has failed."""
        self.interrupted = False
        """A member without an event will never get one."""
        self.last_end = 0.0
        self._buffers: dict[Managed, Any] = {}
        """For the uses that the task is known to cover."""

    def buffers_for(
        self, task: Task, bound: Bound, values: list[Any]
    ) -> list[tuple[Managed, Replica]] | None:
        """Fill in the buffers, if all are ready. Return the uses that are new to the task."""
        new = []
        if bound.local_bytes > self.target.driver.facts.local_memory:
            return None
        for position, use in bound.operands:
            if (buffer := self._buffers.get(use)) is None:  # type: ignore[arg-type]
                replica = use.replicas.get(task.enqueued_on)
                if replica is None or not replica.current or not isinstance(use, Managed):
                    return None
                new.append((use, replica))
                buffer = replica.memory
            values[position] = buffer
        if new:
            earlier: dict[Task, None] = {}
            ordering.conflicts([use for use, _ in new], earlier)
            if any(other.enqueued_on != task.enqueued_on for other in earlier):
                return None
            if any(use.storage.failed.ranges for use, _ in new):
                return None
        return new

    def cover(self, task: Task, uses: list[tuple[Managed, Replica]]) -> None:
        """Have later jobs wait for the task. Needs the engine's lock."""
        task.managed = [*task.managed, *(use for use, _ in uses)]
        ordering.enter(task, [use for use, _ in uses])
        for use, replica in uses:
            replica.last_used = max(replica.last_used, self.target.clock)
            if use.storage.slices is None:  # or a write to another part could outdate it
                self._buffers[use] = replica.memory

    def is_running(self) -> bool:
        events = self.events
        return len(events) < len(self.members) or bool(
            len(self.runs) < len(events) and self.target.driver.status(events[-1]) > 0
        )

    def collect(self, task: Any, start: float, now: float) -> Task | None:
        """Record the launches that have ended well, and return the next if it has failed."""
        driver, id = self.target.driver, self.target.id
        self.last_end = max(self.last_end, start)
        if task.failure is not None:
            failed = self.failed[0] = self._stand_in(task, task.id, task.name, task.bound)
            failed.failure, failed.report, task.failure, task.report = (
                task.failure,
                task.report,
                None,
                None,
            )
            return failed
        if task.failures_seen == task.context.failures:
            self._record(task, self.events[len(self.runs) :], now)
        while (at := len(self.runs)) < len(self.members):
            if (code := driver.status(self.events[at]) if at < len(self.events) else None) is None:
                if not self.interrupted:
                    break
            elif code > 0:
                break
            job, _, binding, *_ = self.members[at]
            member = self._stand_in(task, job, binding.work.name, self.arguments[at])
            if code is None:
                member.failure, member.cancelled = (
                    CancelledError(f"{member.name} was interrupted"),
                    True,
                )
            elif code:
                member.failure = driver.failure(code)
            if not is_sound(member, (use.replicas.get(id) for use in member.managed), task.clock):
                self.failed[at + 1] = member
                self.runs.append(None)
                return member
            self._record(task, self.events[at : at + 1], now)
        return None

    def finish(self, task: Task) -> bool:
        """Once no more can join: say whether all have ended, and if so give the task their runs."""
        if len(self.runs) < len(self.members):
            return False
        task.runs = [*task.runs[: 0 not in self.failed], *filter(None, self.runs)]
        return True

    def facts(self, task: Task, number: int) -> Task:
        """A task with the name, the place and the times of a member, for its Future to read."""
        _, arrival, binding, _, costs = self.members[number - 1]
        member, epoch = Task(task.context, binding.work.name, ()), task.context.broker.epoch
        member.placed = task.placed and task.placed._replace(costs=costs)
        member.left_out, member.started = binding.grid.left_out, arrival
        if number <= len(self.runs) and (run := self.runs[number - 1]) is not None:
            member.started, member.ended = run.start + epoch, run.end + epoch
            member.times = run.kernel_seconds, 0.0, 0.0
        return member

    def _record(self, task: Task, events: list[Event], now: float) -> None:
        runs, epoch = self.runs, task.context.broker.epoch
        id, key, priority = self.target.id, self.target.device.key, task.priority
        first, pinned = len(runs), task.pin and (id,)
        previous = self.members[first - 1][0] if first else task.id
        start, now = self.last_end - epoch, now - epoch
        for at, seconds in enumerate(self.target.driver.durations(events), first):
            job, arrival, binding, _, costs = self.members[at]
            arrival -= epoch
            if arrival > start:
                start = arrival
            if not 0.0 < seconds < now - arrival + _CLOCK_SLACK:
                seconds = 0.0
            end = start + seconds
            uses: tuple[Use, ...] = ()
            for use in self.arguments[at].managed:
                uses += use.record
            run = Run(
                job, binding.work, key, "", arrival, start, end, seconds, 0.0, 0.0, 0,
                costs[id].prediction.seconds, priority, (previous,), uses,
                pinned or binding.allowed,
            )  # fmt: skip
            runs.append(run)
            start, previous = end, job
        self.last_end = start + epoch

    @staticmethod
    def _stand_in(task: Task, id: int, name: str, bound: Bound) -> Task:
        member = Task(task.context, name, bound.managed)
        member.id, member.placed = id, task.placed
        return member

    def drop_references(self) -> None:
        self.arguments, self.events, self._buffers = [], [], {}


def is_sound(task: Task, replicas: Iterable[Replica | None], clock: int) -> bool:
    """Fail a launch that has run, if a job or a copy that was to prepare its data failed."""
    if task.check_inputs():
        errors = (r.error for r in replicas if r and r.error and r.failed_at >= clock)
        task.failure = next(errors, None)
    return task.failure is None
