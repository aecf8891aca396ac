"""Takes tasks from submission to their end: orders them, asks for grants, and starts them.

Whoever makes a task ready starts it, unless that would block. So a steady stream of launches
changes thread nowhere. docs/architecture.md follows one launch through it.
"""

import logging
import math
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from time import perf_counter
from typing import Any

from hetsched.broker.local import LocalBroker
from hetsched.core.jobs import Grant
from hetsched.core.values import Device
from hetsched.errors import DriverError, HetschedError, UsageError
from hetsched.execution import ordering
from hetsched.execution.alarm import Alarm
from hetsched.execution.context import Context, holding
from hetsched.execution.health import Health
from hetsched.execution.launch import Launch
from hetsched.execution.pipeline import BATCH_SECONDS, Pipeline
from hetsched.execution.states import CANCELLED, DONE, ENQUEUED, FAILED, GRANTED, WAITING
from hetsched.execution.tasks import Failure, HostTask, Retry, Task
from hetsched.execution.waiting import Waiters
from hetsched.execution.worker import Worker
from hetsched.memory.device import OpenDevice
from hetsched.memory.snapshots import Snapshots

BACKLOG_STEP = 1024
_CATCH_UP_SECONDS, _CATCH_UP_JOBS = 0.02, 32
"""At each `BACKLOG_STEP` pending jobs, a submitter pauses for as long as so many end in so many
seconds. That keeps a stream of short jobs from filling the memory, and never waits on long ones."""

log = logging.getLogger("hetsched")
_new = tuple.__new__  # skips a named tuple's argument parsing


class Engine(Context):
    def __init__(
        self, devices: Sequence[OpenDevice], broker: LocalBroker, snapshot_limit: int
    ) -> None:
        super().__init__(devices, broker)
        self.snapshots = Snapshots(snapshot_limit)
        self.when_stopped: list[Callable[[], None]] = []
        self.pending: OrderedDict[int, Task] = OrderedDict()
        """By id, oldest first."""
        self.pipelines = {d.id: Pipeline(d.id, d, self) for d in devices}
        self.waiters = Waiters(self.lock, self.hurry)
        self._host = Pipeline("host", None, self)
        self._callbacks = Worker("callbacks")
        self._callbacks_due = 0
        self._unread: dict[Failure, None] = {}
        self._last_id = 0
        self._looked_at = 0.0
        """When a submitter last looked for launches that have ended."""
        self._deferred: dict[Task, Iterable[Task]] | None = None
        """During recovery new tasks wait here, and the broker is told nothing."""
        self._health = Health(self, self.call_back)
        self._alarm = Alarm(self._alarm_time, lambda: self.feed(self._ask(self.broker.wake)))

    @property
    def is_recovering(self) -> bool:
        return self._deferred is not None

    # Submitting

    def submit(self, task: Task) -> None:
        if (outer := self.thread.outer) is not None:
            self.check_open()
            outer.run_nested(task)
            return
        try:
            if task.borrowed:
                self.check_open()
                self.waiters.until(lambda: self.snapshots.has_room(task))
                with self.snapshots.submitting:
                    task.upstream = self.snapshots.enter(task)
                    # What it reads from them is there only when they have ended.
                    task.eager = task.eager and not task.upstream
                    mine, runs_here = self._request(task)
            else:
                mine, runs_here = self._request(task)
            if mine:
                self.feed(mine, task)
            if task.state < GRANTED:
                self._keep_up(task)
            elif runs_here:
                self.feed(self.run(task))
        except KeyboardInterrupt:
            self.interrupt(task)
            raise

    def _request(self, task: Task) -> tuple[list[Pipeline], bool]:
        """Return the pipelines to feed, and whether the task needs no device and can run now."""
        if self.refusal:
            raise UsageError(self.refusal)  # before the lock, which a fork may have left taken
        task.inside = holding.device
        with self.lock:
            if self.refusal:
                raise UsageError(self.refusal)
            after = dict.fromkeys(task.upstream)
            ordering.conflicts(task.managed, after)
            for other in self.pending.values() if task.buffers else ():
                shared = task.buffers.keys() & other.buffers.keys()
                if any(task.buffers[handle] or other.buffers[handle] for handle in shared):
                    after[other] = None
            self.register(task)
            ordering.enter(task, task.managed)
            for earlier in after:
                # The history has no record of `get`, `set` and `fill`, so it looks through them.
                task.after += earlier.after if type(earlier) is HostTask else (earlier.id,)
            if self._deferred is not None:
                self._deferred[task] = after
                return [], False
            try:
                mine = self._dispatch(self.broker.request(task, after, task.arrival), task)
            except Exception as error:
                return self._abandon(error), False
            return mine, task.state is GRANTED and task.placed is None

    def register(self, task: Task) -> None:
        """Needs the lock."""
        task.id = self._last_id = self._last_id + 1
        task.arrival = perf_counter()
        self.pending[task.id] = task

    def _keep_up(self, task: Task) -> None:
        """The task must wait. A busy submitter holds the interpreter's lock, so it collects too."""
        if task.arrival - self._looked_at > BATCH_SECONDS / 2:
            self._looked_at = task.arrival
            for pipeline in list(self.pipelines.values()):
                if pipeline.in_flight:
                    pipeline.collect()
        self.hurry()
        if len(self.pending) % BACKLOG_STEP == BACKLOG_STEP - 1:
            while before := len(self.pending):
                self.waiters.until(lambda: not self.pending, _CATCH_UP_SECONDS)
                if before - len(self.pending) < _CATCH_UP_JOBS:
                    return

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
        with self.lock:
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
            with pipeline.starting:
                if self._deferred is not None or not pipeline.granted:
                    return
                task = pipeline.granted[0]
                if task.pipelined and target is not None and (grant := task.placed) is not None:
                    launch: Launch = task  # type: ignore[assignment]
                    if not (may_block or launch.is_light(target, grant)):
                        return pipeline.worker.post(self._start_granted, pipeline, None, True)
                    others, more = self._enqueue(pipeline, target, launch, own)
                elif may_block or task.failure is not None:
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
        try:
            launch.failures_seen = self.failures
            if self.failures and not launch.check_inputs():
                raise Retry  # it then ends after those that it follows
            launch.enqueue(target)
        except Retry as caught:
            self._health.note((retry := caught).cause)
        except Exception as error:
            launch.failure, retry = error, Retry()
        with self.lock:
            if retry is None:
                launch.move(ENQUEUED)
                pipeline.in_flight.append(launch)
                others = self._ask(self.broker.enqueued, launch) if launch.followers else []
                launch.enqueued_on = target.id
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
        with self.lock:
            if error is not None and task.placed is not None and task.placed.device is not None:
                log.info("job %d, %s, moves to another device: %s", task.id, task.name, error)
                task.leave_out(task.placed.device.id, str(error))
            task.move(WAITING)
            task.placed = task.started = None
            self.hurry()
            return self._ask(self.broker.hand_back, task)

    # Ending

    def settle(self, tasks: Sequence[Task]) -> list[Pipeline]:
        """End tasks: free what waits for them, then resolve their Futures. It can be repeated."""
        for task in tasks:
            if task.failure is not None:
                self._report(task, task.failure)
            if task.borrowed:
                self.snapshots.leave(task)
        now = perf_counter()
        with self.lock:
            broker = self.broker
            for task in tasks:
                ordering.leave(task)
                if task.report is not None:
                    self.failures += 1
                    self._unread.update({task.report: None} if task.report.unread else {})
                elif self._health.failures_in_a_row and task.placed and task.placed.device:
                    self._health.failures_in_a_row.pop(task.placed.device.id, None)
                if self._deferred is None:
                    try:
                        broker.finish(task, now, task.run_record)
                    except Exception as error:
                        self._abandon(error)
                task.done = True
                if task.state < DONE:
                    task.move(
                        DONE if task.report is None else CANCELLED if task.cancelled else FAILED
                    )
                task.drop_references()
                self.pending.pop(task.id, None)
                if task.listeners:
                    _announce(task)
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
        def call() -> None:
            try:
                function()
            finally:
                with self.lock:
                    self._callbacks_due -= 1
                    self.waiters.notify()

        with self.lock:
            self._callbacks_due += 1
        self._callbacks.post(call)

    # Cancelling and recovering

    def cancel(self, task: Task) -> None:
        with self.lock:
            if task.state < GRANTED and not task.cancelled:
                task.cancelled, task.failure = True, CancelledError(f"{task.name} was cancelled")
                task.report = None
                _announce(task)
                self.waiters.notify()
                self.tell(self.broker.refresh, [task])

    def interrupt(self, submitting: Task | None = None) -> None:
        """Ctrl-C: cancel every job that has not started.

        The exception may have struck in the middle of any update made by this thread,
        so the scheduler is dropped, and replaced once the running jobs have ended.
        """
        if self.refusal:
            return
        with self.lock:
            self._suspend()
            if submitting is not None and not submitting.done:
                if not submitting.id:
                    self.register(submitting)
                self.pending[submitting.id] = submitting
            for task in list(self.pending.values()):
                self.cancel(task)

    def _abandon(self, error: Exception) -> list[Pipeline]:
        """The policy raised. Fail the waiting jobs with its error rather than hang."""
        self._suspend()
        report = Failure(error, self._last_id)
        for task in self.pending.values():
            if task.state < ENQUEUED and task.failure is None:
                task.error_of_the_policy = report
        return []

    def _suspend(self) -> None:
        self._deferred = {}
        self.broker.give_up()
        self._host.worker.post(self._recover)

    def _recover(self) -> None:
        deferred = self._deferred
        for pipeline in (*list(self.pipelines.values()), self._host):
            pipeline.drain()
        with self.lock:
            if deferred is None or deferred is not self._deferred:
                return  # a later call does it
            left = [task for task in self.pending.values() if task not in deferred]
        for task in left:
            if task.ended is None and task.failure is None and task.state < DONE:
                task.report = task.error_of_the_policy
                task.failure = (
                    task.report.error
                    if task.report
                    else CancelledError(f"{task.name} was interrupted")
                )
                task.cancelled = task.report is None and task.state < ENQUEUED
            self.settle([task])
            if isinstance(task.failure, CancelledError) and task.report is not None:
                self.mark_read(task.report)
        with self.lock:
            if deferred is self._deferred:
                self.broker.forget_jobs()
                self._deferred = None
                for task, after in deferred.items():
                    self.tell(self.broker.request, task, after, perf_counter())

    # Waiting

    def wait_for(self, task: Task, timeout: float | None = None) -> bool:
        """Until it has ended or is cancelled. Say whether it has."""
        self.check_open()
        if self.thread.outer is not None:
            raise UsageError(
                f"Waiting for {task.name} inside a submitted function could deadlock, since it "
                "may need this device. Pass its arrays to submit(), or wait before submitting."
            )
        try:
            if task.enqueued_on:
                self._attend(self.pipelines[task.enqueued_on], task, timeout)
            if task.state >= DONE:
                return True
            task.awaited = True
            return self.waiters.until(lambda: task.state >= DONE or task.cancelled, timeout)
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def complete(self, task: Task) -> Any:
        """Submit a task, wait for it, and return its value or raise its error."""
        self.submit(task)
        if task.state < DONE:
            self.wait_for(task)
        if task.report is not None:
            self.mark_read(task.report)
        if task.failure is not None:
            raise task.failure
        return task.value

    def _attend(self, pipeline: Pipeline, launch: Any, timeout: float | None) -> None:
        # Intel's runtime works on the thread that waits, whose core may be another device's.
        alone = len(self.pending) <= len(pipeline.in_flight)
        pipeline.attend(launch, alone and timeout is None)

    def look(self, task: Task) -> None:
        """Settle a launch that has ended unnoticed."""
        if task.enqueued_on and not self.refusal:
            try:
                self.pipelines[task.enqueued_on].collect()
            except KeyboardInterrupt:
                self.interrupt()
                raise

    def wait(self, closing: bool = False) -> None:
        """Wait for all submitted so far; when closing, also for what callbacks add."""
        last = math.inf if closing else self._last_id
        callbacks = closing and threading.current_thread() is not self._callbacks.thread

        def over() -> bool:
            if next(iter(self.pending), math.inf) <= last and self.pending:
                return False
            if callbacks and self._callbacks_due:
                return False
            if closing:
                self.refusal = "The runtime is closed. Read results before it closes."
            return True

        try:
            for pipeline in list(self.pipelines.values()):
                for launch in list(pipeline.in_flight)[-1:]:
                    self._attend(pipeline, launch, None)
            self.waiters.until(over)
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def mark_read(self, failure: Failure) -> None:
        """Someone has seen this failure, and with a dependant's the one behind it."""
        for seen in filter(None, (failure, failure.cause)):
            seen.unread = False
            self._unread.pop(seen, None)

    def take_unread(self) -> BaseException | None:
        """The earliest failure that nobody has read. All count as read from now on."""
        if not self._unread:
            return None
        with self.lock:
            unread = sorted(self._unread, key=lambda failure: failure.job)
            for report in unread:
                self.mark_read(report)
        self.snapshots.forget_failures()
        failure = unread[0].error if unread else None
        if failure is not None and len(unread) > 1:
            failure.add_note(f"{len(unread) - 1} more jobs failed; their Futures hold the errors.")
        return failure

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


def _announce(task: Task) -> None:
    listeners, task.listeners = task.listeners, ()
    for listener in listeners:
        listener()


def _log_start(task: Task) -> None:
    assert task.placed is not None
    log.debug("job %d, %s, starts on %s", task.id, task.name, task.placed.reason())
