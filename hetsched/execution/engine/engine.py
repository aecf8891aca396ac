"""Takes tasks from their callers: orders and submits them, cancels them, and waits for them.

docs/architecture.md follows one launch through it.
"""

import math
import threading
from concurrent.futures import CancelledError
from time import perf_counter
from typing import Any

from hetsched.core.queues import GRAIN_SECONDS
from hetsched.errors import DriverError, UsageError
from hetsched.execution.engine.dispatcher import Dispatcher, announce
from hetsched.execution.engine.pipeline import Pipeline
from hetsched.execution.jobs import ordering
from hetsched.execution.jobs.context import holding
from hetsched.execution.jobs.states import DONE, GRANTED
from hetsched.execution.jobs.tasks import ALL, HostTask, Pin, Task
from hetsched.execution.launches.batch import MAX_LAUNCHES, Batch
from hetsched.execution.launches.binding import Binding
from hetsched.execution.launches.bound import Bound
from hetsched.execution.launches.launch import Launch

BACKLOG_STEP = 1024
_CATCH_UP_SECONDS, _CATCH_UP_JOBS = 0.02, 32
"""At each `BACKLOG_STEP` pending jobs, a submitter pauses for as long as so many end in so many
seconds. That keeps a stream of short jobs from filling the memory, and never waits on long ones."""


class Engine(Dispatcher):
    _looked_at = 0.0
    """When a submitter last looked for launches that have ended."""

    # Submitting

    def submit(self, task: Task) -> None:
        if (outer := self.thread.outer) is not None:
            self.check_open()
            outer.run_nested(task)
            return
        try:
            if (last := self.open) is not None:
                self.look(last)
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
                with task.running:
                    mine = [] if task.done else self.run(task)
                self.feed(mine)
        except KeyboardInterrupt:
            self.interrupt(task)
            raise

    def _request(self, task: Task) -> tuple[list[Pipeline], bool]:
        """Return the pipelines to feed, and whether the task needs no device and can run now."""
        if self.refusal:
            raise UsageError(self.refusal)  # before the lock, which a fork may have left taken
        task.inside = holding.device
        with self.lock, self.update:
            if self.refusal:
                raise UsageError(self.refusal)
            after = dict.fromkeys(
                [*task.upstream, *task.follows] if task.follows else task.upstream
            )
            ordering.conflicts(task.managed, after)
            for other in self.pending.values() if task.buffers else ():
                shared = task.buffers.keys() & other.buffers.keys()
                if any(task.buffers[handle] or other.buffers[handle] for handle in shared):
                    after[other] = None
            self.register(task)
            ordering.enter(task, task.managed)
            for earlier in after:
                # The history has no record of `get`, `set` and `fill`, so it looks through them.
                task.after += earlier.after if type(earlier) is HostTask else (earlier.last_id,)
            if self._deferred is not None:
                self._deferred[task] = after
                return [], False
            try:
                mine = self._dispatch(self.broker.request(task, after, task.arrival), task)
            except Exception as error:
                return self._abandon(error), False
            return mine, task.state is GRANTED and task.placed is None

    def join(self, task: Launch, binding: Binding, bound: Bound, pin: Pin | None) -> int:
        """Enqueue a launch as part of the open task. Return its number there; 0 if it cannot."""
        id, values = task.enqueued_on, bound.values.copy()
        pipeline, grid = self.pipelines[id], binding.grid
        if (kernel := grid.fitting.get(id)) is None or pin is not task.pin or self.thread.outer:
            return 0
        try:
            with pipeline.enqueuing:
                with self.lock, self.update:
                    if self.open is not task or task.awaited or self.refusal:
                        return 0
                    batch = task.batch = task.batch or Batch(self.devices[id])
                    if (new := batch.buffers_for(task, bound, values)) is None:
                        return 0
                    costs = self.broker.scheduler.extend(task, binding.work, binding)
                    if costs is None:
                        return 0
                    if new:
                        batch.cover(task, new)
                    task.last_id = self._last_id = self._last_id + 1
                    batch.arguments.append(bound)
                    batch.members.append(
                        (task.last_id, perf_counter(), binding, bound.values, costs)
                    )
                    if (number := len(batch.members)) == MAX_LAUNCHES - 1:
                        self.open = None
                try:
                    event = batch.target.driver.launch(
                        kernel, values, grid.global_size, grid.local_sizes[id], grid.offset
                    )
                except DriverError:  # a task of its own can try again, or elsewhere
                    self.close(task)
                    del batch.members[-1], batch.arguments[-1]
                    return 0
                for use, replica in new:
                    if use.written:
                        use.wrote(replica, event, None, binding.work)
                batch.events.append(event)
        except KeyboardInterrupt:
            self.interrupt()
            raise
        return number

    def _keep_up(self, task: Task) -> None:
        """The task must wait. A busy submitter holds the interpreter's lock, so it collects too."""
        if task.arrival - self._looked_at > GRAIN_SECONDS / 2:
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

    # Cancelling

    def cancel(self, task: Task) -> None:
        with self.lock, self.update:
            if task.state < GRANTED and not task.cancelled:
                task.cancelled, task.failure = True, CancelledError(f"{task.name} was cancelled")
                task.report = None
                announce(task)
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

    # Waiting

    def wait_for(self, task: Task, timeout: float | None = None, number: int = ALL) -> bool:
        """Until it, or its launch of that number, has ended or is cancelled. Say whether it has."""
        self.check_open()
        if self.thread.outer is not None:
            raise UsageError(
                f"Waiting for {task.name} inside a submitted function could deadlock, since it "
                "may need this device. Pass its arrays to submit(), or wait before submitting."
            )
        try:
            if task.enqueued_on:
                self._attend(self.pipelines[task.enqueued_on], task, number, timeout)
            if task.has_ended(number):
                return True
            task.awaited = True
            return self.waiters.until(lambda: task.has_ended(number), timeout)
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

    def _attend(self, pipeline: Pipeline, launch: Any, number: int, timeout: float | None) -> None:
        # Intel's runtime works on the thread that waits, whose core may be another device's.
        alone = len(self.pending) <= len(pipeline.in_flight)
        pipeline.attend(launch, number, alone and timeout is None)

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
                    self._attend(pipeline, launch, ALL, None)
            self.waiters.until(over)
        except KeyboardInterrupt:
            self.interrupt()
            raise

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
