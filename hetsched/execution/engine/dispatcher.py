"""Acts on the broker's grants: starts tasks, ends them, and recovers when that was cut short.

Whoever makes a task ready starts it, unless that would block. So a steady stream of launches
changes thread nowhere.
"""

import logging
import math
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from time import perf_counter
from typing import Any

from hetsched.broker.local import LocalBroker
from hetsched.core.jobs import Grant
from hetsched.core.values import Device
from hetsched.errors import DriverError, HetschedError
from hetsched.execution.engine.alarm import Alarm
from hetsched.execution.engine.health import Health
from hetsched.execution.engine.pipeline import Pipeline
from hetsched.execution.engine.waiting import Waiters
from hetsched.execution.jobs import ordering
from hetsched.execution.jobs.context import Context
from hetsched.execution.jobs.states import (
    CANCELLED,
    DIVIDED,
    DONE,
    ENQUEUED,
    FAILED,
    GRANTED,
    WAITING,
)
from hetsched.execution.jobs.tasks import Failure, HostTask, Retry, Task
from hetsched.execution.jobs.worker import Worker
from hetsched.execution.launches.launch import Launch
from hetsched.memory.device import OpenDevice
from hetsched.memory.snapshots import Snapshots

log = logging.getLogger("hetsched")
_new = tuple.__new__  # skips a named tuple's argument parsing


class _Update:
    """Entered inside the lock, by an update that the program's own thread may make.

    If Ctrl-C cuts the update short, no other thread acts on the half of it that was made.
    The lock cannot do this itself: an `__exit__` in Python can be interrupted before it lets go.
    """

    def __init__(self, suspend: Callable[[], None]) -> None:
        self._suspend = suspend

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is KeyboardInterrupt:
            self._suspend()


class Dispatcher(Context):
    def __init__(
        self, devices: Sequence[OpenDevice], broker: LocalBroker, snapshot_limit: int
    ) -> None:
        super().__init__(devices, broker)
        self.update = _Update(self._suspend)
        self.snapshots = Snapshots(snapshot_limit)
        self.when_stopped: list[Callable[[], None]] = []
        self.pipelines = {d.id: Pipeline(d.id, d, self) for d in devices}
        self.waiters = Waiters(self.lock, self.hurry)
        self._host = Pipeline("host", None, self)
        self._callbacks = Worker("callbacks")
        self._callbacks_due: set[Callable[[], None]] = set()
        self._unread: dict[Failure, None] = {}
        self._deferred: dict[Task, Iterable[Task]] | None = None
        """During recovery new tasks wait here, and the broker is told nothing."""
        self._health = Health(self, self.call_back)
        self._alarm = Alarm(self._alarm_time, lambda: self.feed(self._ask(self.broker.wake)))

    @property
    def is_recovering(self) -> bool:
        return self._deferred is not None

    def is_pressed(self) -> bool:
        with self.lock:
            placed = sum(len(p.in_flight) + len(p.granted) for p in self.pipelines.values())
            return bool(self.waiters.asleep) or len(self.pending) > placed

    def hurry(self) -> None:
        for pipeline in list(self.pipelines.values()):
            if not pipeline.urgent:
                pipeline.hurry()

    # Grants

    def tell(self, event: Callable[..., list[Grant]], *args: Any) -> None:
        for pipeline in self._ask(event, *args):
            pipeline.worker.post(self._start_granted, pipeline, None, True)

    def _ask(self, event: Callable[..., list[Grant]], *args: Any) -> list[Pipeline]:
        with self.lock, self.update:
            try:
                return [] if self._deferred is not None else self._dispatch(event(*args), None)
            except Exception as error:
                return self._abandon(error)

    def _dispatch(self, grants: list[Grant], own: Task | None) -> list[Pipeline]:
        """Put tasks in their pipelines. Return those that this thread must now feed."""
        mine = []
        for job, device, time, why, costs in grants:
            task: Task = job  # type: ignore[assignment]
            if device is None:
                pipeline = self._host
            else:
                if task.pin is not None and not self._keeps_to_its_pin(task, device):
                    grants += self.broker.hand_back(task)
                    continue
                pipeline = self.pipelines[device.id]
                task.placed, task.started = _new(Grant, (None, device, time, why, costs)), time
            task.move(GRANTED)
            if task is own and device is None:
                continue  # its submitter does it at once
            if not pipeline.granted:
                mine.append(pipeline)
            pipeline.granted.append(task)
        if (at := self.broker.wake_at) is not None and at < (self._alarm.at or math.inf):
            self._alarm.advance(at)
        return mine

    def _keeps_to_its_pin(self, task: Task, device: Device) -> bool:
        if task.pin is not None and task.accepts(device.id) and len(task.pin.allowed) > 1:
            task.pin.narrow(self, (device.id,))
        return task.accepts(device.id)

    def _alarm_time(self) -> float | None:
        with self.lock:
            self._alarm.at = self.broker.wake_at if self._deferred is None else None
            return self._alarm.at

    def add_device(self, device: Device) -> None:
        """One that only runs Python."""
        with self.lock:
            if device.id not in self.pipelines:
                self.pipelines[device.id] = Pipeline(device.id, None, self)
                self.broker.add_device(device)
                self.tell(self.broker.wake)

    # Starting

    def feed(self, pipelines: list[Pipeline], own: Task | None = None) -> None:
        for pipeline in pipelines:
            self._start_granted(pipeline, own, False)

    def _start_granted(self, pipeline: Pipeline, own: Task | None, may_block: bool) -> None:
        target, more = pipeline.target, True
        while more:
            with pipeline.feeding:
                if self._deferred is not None or not pipeline.granted:
                    return
                task = pipeline.granted[0]
                if task.pipelined and target is not None and (grant := task.placed) is not None:
                    launch: Launch = task  # type: ignore[assignment]
                    if not (may_block or launch.is_light(target, grant)):
                        return pipeline.worker.post(self._start_granted, pipeline, None, True)
                    others, more = self._enqueue(pipeline, target, launch, own)
                elif may_block or task.failure is not None or task.ended is not None:
                    others = self.run(task)
                    with self.lock:
                        pipeline.granted.popleft()
                        more = bool(pipeline.granted)
                else:
                    return pipeline.worker.post(self._start_granted, pipeline, None, True)
            if others:
                self.feed(others)

    def _enqueue(
        self, pipeline: Pipeline, target: OpenDevice, launch: Launch, own: Task | None
    ) -> tuple[list[Pipeline], bool]:
        """Return the other pipelines to feed, and whether this one has more."""
        retry: Retry | None = None
        if log.isEnabledFor(logging.DEBUG):
            _log_start(launch)
        with pipeline.enqueuing:
            try:
                launch.failures_seen = self.failures
                if self.failures and not launch.check_inputs():
                    raise Retry  # it then ends after those that it follows
                launch.enqueue(target)
            except Retry as caught:
                retry = caught
            except Exception as error:
                launch.failure, retry = error, Retry()
        if retry is not None:
            self._health.note(retry.cause)
        with self.lock, self.update:
            if retry is None:
                launch.move(ENQUEUED)
                others = self._ask(self.broker.enqueued, launch) if launch.followers else []
                launch.enqueued_on = target.id
                if launch.id == self._last_id and launch.takes_company(target):
                    self.open, launch.was_open = launch, True
                # Last, since a collector takes no lock, and must know whether others may join it.
                pipeline.in_flight.append(launch)
            else:
                others = self._hand_back(launch, retry.cause)
            pipeline.granted.popleft()
            more = bool(pipeline.granted)
        if retry is None:
            pipeline.started(launch, launch is not own)
        return others, more

    def run(self, task: Task) -> list[Pipeline]:
        """Do all of a task that is not pipelined, in this thread."""
        try:
            if task.failure is None and (grant := task.grant) is not None:
                if grant.device is not None and log.isEnabledFor(logging.DEBUG):
                    _log_start(task)
                task.move(ENQUEUED)
                task.run(grant)
        except Retry as retry:
            self._health.note(retry.cause)
            return self._hand_back(task, retry.cause)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and type(task) is HostTask:
                raise
            task.failure = error
        return self.settle([task])

    def _hand_back(self, task: Task, error: DriverError | None) -> list[Pipeline]:
        with self.lock, self.update:
            if error is not None and task.placed is not None and task.placed.device is not None:
                log.info("job %d, %s, moves to another device: %s", task.id, task.name, error)
                task.leave_out(task.placed.device.id, str(error))
            if task.split is not None and not task.is_helper:
                task.move(DIVIDED)
            else:
                task.move(WAITING)
                task.placed = task.started = None
            self.hurry()
            return self._ask(self.broker.hand_back, task)

    # Ending

    def close(self, launch: Launch) -> None:
        """Nothing more joins the launch's task."""
        with self.lock:
            if self.open is launch:
                self.open = None

    def progress(self, launch: Launch) -> None:
        """Some of a task's launches have ended."""
        with self.lock:
            for listener in launch.listeners:
                listener()
            self.waiters.notify()

    def settle(self, tasks: Sequence[Task]) -> list[Pipeline]:
        """End tasks: free what waits for them, then resolve their Futures. It can be repeated."""
        for task in tasks:
            if task.failure is not None:
                self._report(task, task.failure)
            if task.borrowed:
                self.snapshots.leave(task)
        now = perf_counter()
        with self.lock, self.update:
            broker = self.broker
            for task in tasks:
                ordering.leave(task)
                if task.report is not None:
                    self.failures, self.open = self.failures + 1, None
                    self._unread.update({task.report: None} if task.report.unread else {})
                elif self._health.failures_in_a_row and task.placed and task.placed.device:
                    self._health.failures_in_a_row.pop(task.placed.device.id, None)
                if self._deferred is None:
                    try:
                        if task.report is not None and (run := task.failed_run(now)):
                            broker.record([run], task.placed.device.id)  # type: ignore[union-attr]
                        broker.finish(task, now, task.runs)
                    except Exception as error:
                        self._abandon(error)
                task.done = True
                task.drop_references()
                if task.state < DONE:
                    task.move(
                        DONE if task.report is None else CANCELLED if task.cancelled else FAILED
                    )
                if self.pending.get(task.id) is task:
                    del self.pending[task.id]
                if task.listeners:
                    announce(task)
            if self.waiters.asleep:
                self.waiters.notify()
            return self._ask(broker.wake)

    def _report(self, task: Task, error: BaseException) -> None:
        task.report = task.report or Failure(error, task.id)
        task.report.unread &= not task.cancelled
        if isinstance(error, HetschedError):
            traceback.clear_frames(error.__traceback__)  # they hold device memory
        self._health.note(error)

    def call_back(self, function: Callable[[], object]) -> None:
        """Takes no lock, since the caller may hold that of a Future."""

        def call() -> None:
            try:
                function()
            finally:
                with self.lock:
                    self._callbacks_due.remove(call)
                    self.waiters.notify()

        self._callbacks_due.add(call)
        self._callbacks.post(call)

    # Recovering

    def _abandon(self, error: Exception) -> list[Pipeline]:
        """The policy raised. Fail the waiting jobs with its error rather than hang."""
        self._suspend()
        report = Failure(error, self._last_id)
        for task in self.pending.values():
            if task.state < ENQUEUED and task.failure is None:
                task.error_of_the_policy = report
        return []

    def _suspend(self) -> None:
        """Drop the scheduler, and start nothing until there is a new one. Needs the lock."""
        self._deferred, self.open = {}, None
        self.broker.give_up()
        self._host.worker.post(self._recover)

    def _recover(self) -> None:
        if (deferred := self._deferred) is None:
            return  # an earlier call has done it, and the pipelines hold new tasks
        for pipeline in (*list(self.pipelines.values()), self._host):
            pipeline.drain()
        with self.lock:
            if deferred is not self._deferred:
                return  # a later call does it
            left = [task for task in self.pending.values() if task not in deferred]
        for task in left:
            with task.running:
                self._cut_short(task)
        with self.lock:
            if deferred is self._deferred:
                self.broker.forget_jobs()
                self._deferred = None
                for task, after in deferred.items():
                    self.tell(self.broker.request, task, after, perf_counter())

    def _cut_short(self, task: Task) -> None:
        if task.ended is None and task.failure is None and task.state < DONE:
            task.report = task.error_of_the_policy
            task.failure = (
                task.report.error if task.report else CancelledError(f"{task.name} was interrupted")
            )
            task.cancelled = (
                task.report is None and task.state < ENQUEUED and not (task.split and task.placed)
            )
        self.settle([task])
        if isinstance(task.failure, CancelledError) and task.report is not None:
            self.mark_read(task.report)

    def mark_read(self, failure: Failure) -> None:
        """Someone has seen this failure, and with a dependant's the one behind it."""
        for seen in filter(None, (failure, failure.cause)):
            seen.unread = False
            self._unread.pop(seen, None)

    def stop(self) -> None:
        """End the threads, after `wait(closing=True)`."""
        parts: list[Any] = [self._health, *self.pipelines.values(), *self.builders.values()]
        for part in (*parts, self._host, self._alarm, self._callbacks):
            part.stop()
        for target in self.devices.values():
            target.pool_limit = 0
            target.trim_pool(0)
        self.broker.close()
        while self.when_stopped:
            self.when_stopped.pop()()


def announce(task: Task) -> None:
    listeners, task.listeners = task.listeners, ()
    for listener in listeners:
        listener()


def _log_start(task: Task) -> None:
    assert task.placed is not None
    log.debug("job %d, %s, starts on %s", task.id, task.name, task.placed.reason())
