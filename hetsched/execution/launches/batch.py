"""Short launches that share the task of the launch before them.

A task costs the host several times what a short kernel takes. So while the policy's budget lasts
and no other job is submitted, a launch whose arrays are on the device joins the last task. It is
enqueued at once, and has a Future, a record and a failure of its own.
"""

import itertools
import operator
from collections.abc import Iterable
from concurrent.futures import CancelledError
from typing import Any

from hetsched.core.records import Run
from hetsched.core.values import Cost, Work
from hetsched.execution.jobs import ordering
from hetsched.execution.jobs.tasks import Task
from hetsched.execution.launches.binding import Binding
from hetsched.execution.launches.bound import Bound
from hetsched.memory.device import OpenDevice, Replica
from hetsched.memory.operands import Managed
from hetsched.opencl.driver import Event

MAX_LAUNCHES = 128
"""In one task. More would save little, and hold more arrays and events."""

CLOCK_SLACK = 1e-4
"""By how much a kernel's time may exceed the host's before the device's clock is disbelieved."""

Member = tuple[int, float, Binding, list[Any], dict[str, Cost]]
"""A launch's id and arrival, its binding and scalars, and its prices."""

_BINDING = operator.itemgetter(2)


class Batch:
    """Launch 0 is the task's own, and the lists here are about those after it."""

    def __init__(self, target: OpenDevice) -> None:
        self.target = target
        self.members: list[Member] = []
        self.arguments: list[Bound] = []
        self.events: list[Event] = []
        """One short while a member is being enqueued."""
        self.seconds: list[float] = []
        """Of those that have ended."""
        self.failed: dict[int, Task] = {}
        """By number, a task that stands for each launch that has failed."""
        self.interrupted = False
        """A member without an event will never get one."""
        self.start = 0.0
        """When the task's own launch ended."""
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
            len(self.seconds) < len(events) and self.target.driver.status(events[-1]) > 0
        )

    def collect(self, task: Any) -> Task | None:
        """Time the launches that have ended well, and return the next if it has failed."""
        driver, id = self.target.driver, self.target.id
        if task.failure is not None:
            first = self.failed[0] = self._stand_in(
                task, task.id, task.arrival, task.work, task.bound
            )
            first.failure, first.report = task.failure, task.report
            task.failure = task.report = None
            return first
        if task.failures_seen == task.context.failures:
            self.seconds += driver.durations(self.events[len(self.seconds) :])
        while (at := len(self.seconds)) < len(self.members):
            lost = at == len(self.events)
            if (not self.interrupted) if lost else (code := driver.status(self.events[at])) > 0:
                break
            job, arrival, binding, *_ = self.members[at]
            member = self._stand_in(task, job, arrival, binding.work, self.arguments[at])
            if lost:
                member.failure = CancelledError(f"{member.name} was interrupted")
                member.cancelled = True
            elif code:
                member.failure = driver.failure(code)
            if not is_sound(member, (use.replicas.get(id) for use in member.managed), task.clock):
                self.failed[at + 1] = member
                self.seconds.append(0.0)
                return member
            self.seconds.append(driver.duration(self.events[at]))
        return None

    def finish(self, task: Task, now: float) -> float:
        """All have ended. Give the task their runs, and return when the last is taken to have."""
        runs = [] if 0 in self.failed else [*task.runs]
        id, epoch, end, at = self.target.id, task.context.broker.epoch, self.start, 0
        for binding, group in itertools.groupby(self.members, _BINDING):
            first, at = at, at + len(list(group))
            job, arrival, _, _, costs = self.members[first]
            start, total = max(end, arrival), sum(self.seconds[first:at])
            end = min(max(start + total, self.members[at - 1][1] + self.seconds[at - 1]), now)
            if self.failed and any(first < number <= at for number in self.failed):
                continue
            seconds = (
                total / (at - first) if 0 < total < 1.1 * (now - arrival) + CLOCK_SLACK else 0.0
            )
            uses = tuple([use.record for use in self.arguments[first].managed])
            allowed = (id,) if task.pin else binding.allowed
            run = Run(
                job, binding.work, self.target.device.key, "",
                arrival - epoch, start - epoch, max(end, start) - epoch, seconds, 0.0, 0.0, 0,
                costs[id].prediction.seconds, task.priority, (job - 1,), uses, allowed, "",
                at - first, task.placed.why if task.placed else "",
            )  # fmt: skip
            runs.append(run)
        task.runs = runs
        return end

    def facts(self, task: Task, number: int) -> Task:
        """A task with the name, the place and the times of a member, for its Future to read."""
        _, arrival, binding, _, costs = self.members[number - 1]
        member = Task(task.context, binding.work.name, ())
        member.placed = task.placed and task.placed._replace(costs=costs)
        member.likeness = binding
        member.left_out, member.started = binding.grid.left_out, arrival
        if number <= len(self.seconds) and number not in self.failed:
            end = self.start
            for (_, arrival, *_), seconds in zip(self.members, self.seconds[:number], strict=False):
                member.started = max(end, arrival)
                member.ended = end = member.started + seconds
            member.times = seconds, 0.0, 0.0
        return member

    @staticmethod
    def _stand_in(task: Task, id: int, arrival: float, work: Work, bound: Bound) -> Task:
        member = Task(task.context, work.name, bound.managed)
        member.id, member.arrival, member.work = id, arrival, work
        member.placed, member.priority, member.allowed = task.placed, task.priority, task.allowed
        return member

    def drop_references(self) -> None:
        self.arguments, self.events, self._buffers = [], [], {}


def is_sound(task: Task, replicas: Iterable[Replica | None], clock: int) -> bool:
    """Fail a launch that has run, if a job or a copy that was to prepare its data failed."""
    if task.check_inputs():
        errors = (r.error for r in replicas if r and r.error and r.failed_at >= clock)
        task.failure = next(errors, None)
    return task.failure is None
