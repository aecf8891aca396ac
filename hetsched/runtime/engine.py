"""Takes tasks from submission to their end: orders them, asks for grants, and runs them.

One lock guards the tasks' states and the broker. No driver call is made under it.
"""

import logging
import math
import threading
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from time import perf_counter
from typing import TYPE_CHECKING, Any

from hetsched.core.jobs import Grant
from hetsched.core.values import Device
from hetsched.daemon.local import LocalBroker
from hetsched.errors import DriverError, HetschedError, HetschedWarning, UsageError
from hetsched.runtime import ordering
from hetsched.runtime.future import JobFuture
from hetsched.runtime.host_memory import HostMemory
from hetsched.runtime.station import Station
from hetsched.runtime.tasks import Failure, Pin, Retry, Task
from hetsched.runtime.worker import Worker

if TYPE_CHECKING:
    from hetsched.runtime.convoy import Convoy

FAILURES_BEFORE_SET_ASIDE = 3
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 60.0
"""A device that is set aside is tested after pauses that double. A test may start a process."""
_FEW = 4
_CATCH_UP_SECONDS = 0.02
BACKLOG_STEP = 1024
"""At each so many pending jobs, the submitter lets the workers catch up if they can."""

log = logging.getLogger("hetsched")


class _ThreadState(threading.local):
    outer: Any = None
    """The function task that this thread is inside."""


class _Holding(threading.local):
    device = ""
    """What this thread holds, whichever engine granted it."""
    station: Station | None = None
    """The same, while the user's own code runs there."""


holding = _Holding()


class Engine:
    def __init__(
        self, stations: Sequence[Station], broker: LocalBroker, snapshot_limit: int
    ) -> None:
        self.stations = {station.id: station for station in stations}
        self.has_separate_memory = not all(station.in_place for station in stations)
        self.broker = broker
        self.lock = threading.RLock()
        self.host_memory = HostMemory(snapshot_limit)
        self.thread = _ThreadState()
        self.when_stopped: list[Callable[[], None]] = []
        self.refusal = ""
        """Why no more work is taken: the runtime is closed, or the process was forked."""
        self.set_aside: dict[str, str] = {}
        self.workers = {s.id: Worker(s.id, s.driver.pinned) for s in stations}
        self.builders = {s.id: Worker(f"build-{s.id}", s.driver.pinned) for s in stations}
        self._host_worker = Worker("host")
        self._callbacks = Worker("callbacks")
        self._callbacks_due = 0
        self._pending: OrderedDict[Task, None] = OrderedDict()
        self._running: set[Task] = set()
        self._unread: dict[Failure, None] = {}
        self._stopping = threading.Event()
        self._failures_in_a_row: dict[str, int] = {}
        self._last_id = 0
        self.convoy: Convoy | None = None
        """The only pending task, while tiny launches may still join it."""
        self.unread_launches = 0
        """Tiny launches since anyone last waited for a result."""
        self._deferred: list[tuple[Task, Iterable[Task]]] | None = None
        """After an interrupt, new tasks wait here until the running ones have ended."""
        self._changed = threading.Condition(self.lock)
        self._awaited: list[float] = []
        """For each thread in `wait`: the id of the last task that it waits for."""
        self._alarm = threading.Condition(self.lock)
        self._alarm_at: float | None = None
        self._timer = Worker("timer")
        self._timer.post(self._keep_time)
        for station in stations:
            if not station.driver.is_open:
                self._put_aside(station.id, "it was full or in use when the runtime started")

    # Submitting

    def submit(self, task: Task) -> JobFuture:
        if self.refusal:
            raise UsageError(self.refusal)
        if (outer := self.thread.outer) is not None:
            outer.run_nested(task)
            return task.future
        task.inside = holding.device
        try:
            if task.borrowed:
                with self.host_memory.lock:
                    self.host_memory.wait_for_room(task)
                    task.upstream = self.host_memory.enter(task)
                    own_grant = self._enter(task)
            else:
                own_grant = self._enter(task)
            if own_grant is not None:
                self._execute(task, own_grant, task.run_in_caller)
            elif len(self._pending) % BACKLOG_STEP == BACKLOG_STEP - 1:
                self._let_workers_catch_up()
        except KeyboardInterrupt:
            self.interrupt(task)
            raise
        return task.future

    def _enter(self, task: Task) -> Grant | None:
        """Order the task and request a device. Return its grant if the caller is to run it."""
        with self.lock:
            if self.refusal:
                raise UsageError(self.refusal)
            after = dict.fromkeys(task.upstream)
            ordering.conflicts(task.managed, after)
            for other in self._pending if task.buffers else ():
                shared = task.buffers.keys() & other.buffers.keys()
                if any(task.buffers[handle] or other.buffers[handle] for handle in shared):
                    after[other] = None
            self.register(task)
            ordering.enter(task, task.managed)
            if after:
                task.after = tuple([id for earlier in after for id in earlier.recorded_as()])
            if self._deferred is not None:
                self._deferred.append((task, after))
                return None
            try:
                grants = self.broker.request(task, after, task.arrival)
            except Exception as error:
                self._abandon(error)
                return None
            own = None
            if len(grants) == 1 and grants[0].job is task and task.start_in_caller(grants[0]):
                own = grants.pop()
                task.in_caller = True
            self._dispatch(grants)
            return own if own is not None and self._claim(task, own) else None

    def register(self, task: Task) -> None:
        self._close_convoy()
        task.id = self.next_id()
        task.arrival = perf_counter()
        self._pending[task] = None

    def _close_convoy(self) -> None:
        if (convoy := self.convoy) is not None:
            self.convoy = None
            convoy.hurry.set()

    def note_reading(self) -> None:
        """The caller wants a result, so nothing is to be held back for what may follow."""
        with self.lock:
            self.unread_launches = min(self.unread_launches, 0)
            self._close_convoy()

    def next_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def is_idle(self, patience: float = 0.0) -> bool:
        """Whether no job is pending, after waiting that long for the last few. Needs the lock."""
        if patience and (pending := self._pending):
            self._close_convoy()
            # A stream of tiny launches that has fallen behind would never catch up by itself.
            if (oldest := next(iter(pending))).tiny and next(reversed(pending)).tiny:
                self._let_workers_catch_up()
            elif len(pending) <= _FEW and (left := oldest.arrival + patience - perf_counter()) > 0:
                self._await_idle(left)
        return not self._pending and not self.refusal and self._deferred is None

    def _await_idle(self, seconds: float) -> None:
        self._awaited.append(math.inf)
        try:
            self._changed.wait_for(lambda: not self._pending, seconds)
        finally:
            self._awaited.remove(math.inf)

    def adopt(self, task: Task) -> JobFuture:
        """Leave to a worker a task that the caller started while the engine was idle."""
        task.in_caller = True
        self.register(task)
        ordering.enter(task, task.managed)
        try:
            grant = self.broker.adopt(task, task.arrival)
        except Exception as error:
            self.stations[task.allowed[0]].driver.finish()
            self._abandon(error)
            return task.future
        assert grant.device is not None
        self.mark_started(task, grant)
        self.workers[grant.device.id].post(self._take_over, task, grant)
        return task.future

    def _let_workers_catch_up(self) -> None:
        """Keep a stream of tiny jobs from piling up, without ever waiting on slow ones."""
        with self.lock:
            while before := len(self._pending):
                self._await_idle(_CATCH_UP_SECONDS)
                if before - len(self._pending) < 32:
                    return

    # Grants. All of these need the lock.

    def tell(self, event: Callable[..., list[Grant]], *args: Any) -> None:
        """Report an event to the broker and act on its answer."""
        if self._deferred is None:
            try:
                self._dispatch(event(*args))
            except Exception as error:
                self._abandon(error)

    def _dispatch(self, grants: list[Grant]) -> None:
        for grant in grants:
            worker = self._host_worker if grant.device is None else self.workers[grant.device.id]
            worker.post(self._work, grant.job, grant)
        wake_at = self.broker.wake_at
        if wake_at is not None and (self._alarm_at is None or wake_at < self._alarm_at):
            self._alarm.notify()

    def _claim(self, task: Task, grant: Grant) -> bool:
        """Mark the task as running, unless its grant has been overtaken by events."""
        device = grant.device
        if task.settled or self._deferred is not None:
            return False
        if device is not None:
            if task.cancelled or (task.pin is not None and not task.accepts(device.id)):
                task.in_caller = False
                self.tell(self.broker.hand_back, task)
                return False
            if task.pin is not None and len(task.pin.allowed) > 1:
                self.narrow_pin(task.pin, (device.id,))
            if log.isEnabledFor(logging.DEBUG):
                log.debug("job %d, %s, starts on %s", task.id, task.name, grant.reason())
        self.mark_started(task, grant)
        return True

    def mark_started(self, task: Task, grant: Grant) -> None:
        self._running.add(task)
        future = task.future
        if not task.started and not task.cancelled:
            task.started = True
            future.set_running_or_notify_cancel()
        if task.failure is None:
            future.device, future.started = grant.device, grant.time
            future._grant, future._left_out = grant, task.why_not(grant)

    def narrow_pin(self, pin: Pin, devices: tuple[str, ...]) -> None:
        pin.allowed = devices
        undecided, pin.undecided = pin.undecided, {}
        self.tell(self.broker.refresh, undecided)

    def add_device(self, device: Device) -> None:
        if device.id not in self.workers:
            self.workers[device.id] = Worker(device.id)
            self.broker.add_device(device)
            self.tell(self.broker.wake)

    # Running

    def _work(self, task: Task, grant: Grant) -> None:
        with self.lock:
            if not self._claim(task, grant):
                return
        self._execute(task, grant, task.run)

    def _take_over(self, task: Task, grant: Grant) -> None:
        with self.lock:
            if not task.in_caller:
                return
            task.in_caller = False
        self._execute(task, grant, task.run)

    def _execute(self, task: Task, grant: Grant, run: Callable[[Grant], bool | None]) -> None:
        try:
            if task.failure is None and run(grant) is False and grant.device is not None:
                self.workers[grant.device.id].post(self._take_over, task, grant)
                return
        except Retry as retry:
            self._check_health(retry.cause)
            self._retry(task, grant, retry.cause)
            return
        except BaseException as error:
            if task.in_caller and isinstance(error, KeyboardInterrupt):
                raise
            task.failure = error
            self._check_health(error)
        self.settle(task)

    def _retry(self, task: Task, grant: Grant, error: DriverError | None) -> None:
        assert grant.device is not None
        with self.lock:
            self._running.discard(task)
            task.in_caller = False
            if error is not None:
                log.info("job %d, %s, moves to another device: %s", task.id, task.name, error)
                task.leave_out(grant.device.id, str(error))
            self.tell(self.broker.hand_back, task)
            if self._deferred is not None:
                self._host_worker.post(self._recover)

    def _check_health(self, error: BaseException | None) -> None:
        """A failure counts against a device only if a test kernel then fails there too."""
        if not isinstance(error, DriverError) or error.job_specific:
            return
        if (id := error.device) not in self.stations or self.stations[id].driver.works():
            return
        with self.lock:
            count = self._failures_in_a_row[id] = self._failures_in_a_row.get(id, 0) + 1
            others = self.stations.keys() - {id, *self.set_aside}
            if count >= FAILURES_BEFORE_SET_ASIDE and others and id not in self.set_aside:
                why = f"it was set aside after {count} failures in a row, the last being: {error}"
                self._put_aside(id, why)
                self.call_back(_warn, f"{id} takes no more jobs until it works again: {why}")

    def _put_aside(self, id: str, why: str) -> None:
        self.set_aside = {**self.set_aside, id: why}
        self.broker.remove_device(id)
        threading.Thread(target=self._take_back, args=(self.stations[id],), daemon=True).start()

    def _take_back(self, station: Station) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._stopping.wait(pause):
            if station.driver.works():
                with self.lock:
                    log.info("%s works again, and takes jobs", station.id)
                    self.set_aside = {k: v for k, v in self.set_aside.items() if k != station.id}
                    self._failures_in_a_row.pop(station.id, None)
                    self.broker.add_device(station.device)
                    return self.tell(self.broker.wake)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    def settle(self, task: Task) -> None:
        """End a task: free what waits for it, then resolve its Future."""
        if task.failure is not None:
            task.report = task.future._report = task.report or Failure(task.failure, task.id)
            task.report.unread &= not task.cancelled
        if task.borrowed:
            with self.host_memory.lock:
                self.host_memory.leave(task)
                self._settle(task)
        else:
            self._settle(task)

    def _settle(self, task: Task) -> None:
        failure, future = task.failure, task.future
        with self.lock:
            ordering.leave(task)
            if failure is None:
                if self._failures_in_a_row and future.device is not None:
                    self._failures_in_a_row.pop(future.device.id, None)
            elif not task.cancelled:
                self._note_failure(task, failure)
            self.tell(self.broker.release, task, perf_counter(), task.run_record)
            if self._deferred is not None:
                self.broker.give_up(task)
            task.settled = task.done = True
            value = task.value
            task.drop_references()
            if task.cancelled:
                future._set_cancelled()
            elif future.done():
                pass  # an interrupt cut the first attempt short after this point
            elif failure is None:
                future.set_result(value)
            else:
                future.set_exception(failure)
            future._task = None
            self._running.discard(task)
            self._pending.pop(task, None)
            if self._deferred is not None and not self._running:
                self._host_worker.post(self._recover)
            if self._awaited and (not self._pending or self._oldest() > min(self._awaited)):
                self._changed.notify_all()

    def _note_failure(self, task: Task, failure: BaseException) -> None:
        if task.report is not None and task.report.unread:
            self._unread[task.report] = None
        if isinstance(failure, HetschedError):
            traceback.clear_frames(failure.__traceback__)  # they hold device memory

    def _keep_time(self) -> None:
        with self.lock:
            while not self.refusal:
                at = self._alarm_at = self.broker.wake_at if self._deferred is None else None
                if at is not None and at <= perf_counter():
                    self.tell(self.broker.wake)
                else:
                    self._alarm.wait(None if at is None else at - perf_counter())

    # Cancelling

    def cancel(self, task: Task) -> bool:
        with self.lock:
            if task.started or task.settled:
                return False
            if not task.cancelled:
                task.cancelled = True
                task.failure = CancelledError(f"{task.name} was cancelled")
                task.future._set_cancelled()
                self.tell(self.broker.refresh, [task])
            return True

    def interrupt(self, submitting: Task | None = None) -> None:
        """Ctrl-C: cancel every job that has not started.

        The exception may have struck in the middle of any update made by this thread,
        so the scheduler is dropped, and replaced once the running jobs have ended.
        """
        if self.refusal:
            return
        with self.host_memory.lock, self.lock:
            self._deferred, self.convoy = [], None
            self.broker.give_up(None)
            if submitting is not None and not submitting.settled:
                self._pending[submitting] = None
            if submitting is not None and submitting.in_caller:
                submitting.in_caller = False
                self._running.discard(submitting)
                if (device := submitting.future.device) is not None:
                    self.workers[device.id].post(self.stations[device.id].driver.finish)
            for task in list(self._pending):
                if task not in self._running and not self.cancel(task) and not task.settled:
                    task.failure = CancelledError(f"{task.name} was interrupted")
            self._host_worker.post(self._recover)

    def _abandon(self, error: Exception) -> None:
        """The policy raised. Fail the waiting jobs with its error rather than hang."""
        self._deferred, self.convoy = [], None
        report = Failure(error, self._last_id)
        for task in self._pending:
            if task not in self._running and task.failure is None:
                task.failure, task.report = error, report
        self._host_worker.post(self._recover)

    def _recover(self) -> None:
        with self.host_memory.lock, self.lock:
            if self._deferred is None or self._running:
                return
            deferred = dict(self._deferred)
            for task in [task for task in self._pending if task not in deferred]:
                if task.settled:
                    del self._pending[task]
                    continue
                task.failure = task.failure or CancelledError(f"{task.name} was interrupted")
                task.cancelled |= isinstance(task.failure, CancelledError) and not task.started
                self.settle(task)
                if isinstance(task.failure, CancelledError) and task.report is not None:
                    self.mark_read(task.report)
            self.broker.forget_jobs()
            self._deferred = None
            for task, after in deferred.items():
                self.tell(self.broker.request, task, after, perf_counter())
            self._changed.notify_all()

    # Waiting

    def before_waiting(self, future: JobFuture) -> None:
        if self.refusal and not future.done():
            raise UsageError(self.refusal)
        if self.thread.outer is not None and not future.done():
            raise UsageError(
                f"Waiting for {future.name} inside a submitted function could deadlock, since it "
                "may need this device. Pass its arrays to submit(), or wait before submitting."
            )
        self.note_reading()

    def call_back(self, function: Callable[[Any], object], argument: object) -> None:
        def call() -> None:
            try:
                function(argument)
            finally:
                with self.lock:
                    self._callbacks_due -= 1
                    self._changed.notify_all()

        with self.lock:
            self._callbacks_due += 1
        self._callbacks.post(call)

    def mark_read(self, failure: Failure) -> None:
        """Someone has seen this failure, and with a dependant's the one behind it."""
        for seen in filter(None, (failure, failure.cause)):
            seen.unread = False
            self._unread.pop(seen, None)

    def wait(self, closing: bool = False) -> None:
        """Wait for all submitted so far; when closing, also for what callbacks add."""
        on_callback = threading.current_thread() is self._callbacks.thread
        try:
            with self.lock:
                self.note_reading()
                last = math.inf if closing else self._last_id
                self._awaited.append(last)
                try:
                    while (self._pending and self._oldest() <= last) or (
                        closing and self._callbacks_due and not on_callback
                    ):
                        self._changed.wait()
                finally:
                    self._awaited.remove(last)
                if closing:
                    self.refusal = "The runtime is closed. Read results before it closes."
                    self._alarm.notify()
        except KeyboardInterrupt:
            self.interrupt()
            raise

    def _oldest(self) -> int:
        return next(iter(self._pending)).id

    def take_unread(self) -> BaseException | None:
        """The earliest failure that nobody has read. All count as read from now on."""
        with self.host_memory.lock, self.lock:
            unread = sorted(self._unread, key=lambda failure: failure.job)
            for report in unread:
                self.mark_read(report)
            self.host_memory.forget_failures()
        failure = unread[0].error if unread else None
        if failure is not None and len(unread) > 1:
            failure.add_note(f"{len(unread) - 1} more jobs failed; their Futures hold the errors.")
        return failure

    def stop(self) -> None:
        """End the threads, after `wait(closing=True)`."""
        self._stopping.set()
        workers = [*self.workers.values(), *self.builders.values()]
        for worker in (*workers, self._host_worker, self._timer, self._callbacks):
            worker.stop()
        self.broker.close()
        while self.when_stopped:
            self.when_stopped.pop()()


def _warn(message: str) -> None:
    warnings.warn(message, HetschedWarning, stacklevel=1)
