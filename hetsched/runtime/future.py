"""What a launch returns."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from hetsched.core.values import Device, Prediction
from hetsched.execution.engine import Engine
from hetsched.execution.states import DONE, GRANTED
from hetsched.execution.tasks import Task
from hetsched.opencl.advice import missing_attribute

_SETTING_UP = threading.RLock()


class JobFuture(Future[Any]):
    """A `concurrent.futures.Future` that also says where the job ran, why, and for how long.

    `device`, `predicted_seconds` and `reason` are set when the job starts, and the times
    when it ends. Until then they are None.
    """

    # Setting up the base class costs as much as a tiny launch does. The methods here answer from
    # the task, and the base is set up only when something else asks for it, such as `as_completed`.

    def __init__(self, engine: Engine, task: Task) -> None:
        self._engine = engine
        self._task = task

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__") and "_task" in vars(self):
            self._set_up()
            if name in vars(self):
                return vars(self)[name]
        raise missing_attribute("A job", name)

    def _set_up(self) -> None:
        """Takes no lock of the engine's, since `wait` calls this with other Futures' locks held."""
        with _SETTING_UP:
            if "_unresolved" in vars(self):
                return
            super().__init__()
            self._unresolved = [True]
        task = self._task
        task.listeners, task.awaited = [self._resolve], True
        if task.state >= DONE or task.cancelled:
            task.listeners = ()
            self._resolve()
        else:
            self._engine.hurry()

    def _resolve(self) -> None:
        try:
            self._unresolved.pop()
        except IndexError:
            return  # the job ended just as the base was set up, and both threads came here
        if self._task.cancelled:
            super().cancel()
            self.set_running_or_notify_cancel()
        elif self._task.failure is not None:
            self.set_exception(self._task.failure)
        else:
            self.set_result(self._task.value)

    @property
    def name(self) -> str:
        return self._task.name

    @property
    def device(self) -> Device | None:
        return None if self._task.placed is None else self._task.placed.device

    @property
    def started(self) -> float | None:
        """When it took the device, on the clock of `time.perf_counter`."""
        return self._task.started

    @property
    def ended(self) -> float | None:
        return self._task.ended

    @property
    def kernel_seconds(self) -> float | None:
        return None if self._task.times is None else self._task.times[0]

    @property
    def transfer_seconds(self) -> float | None:
        return None if self._task.times is None else self._task.times[1]

    @property
    def build_seconds(self) -> float | None:
        """Compilation that this job triggered or was the first to use. Not part of `seconds`."""
        return None if self._task.times is None else self._task.times[2]

    @property
    def seconds(self) -> float | None:
        """The kernel's time plus that of the copies made for it."""
        return None if (times := self._task.times) is None else times[0] + times[1]

    @property
    def prediction(self) -> Prediction | None:
        """What `seconds` was expected to be when the device was chosen, with its interval."""
        if (grant := self._task.placed) is None or grant.device is None or not grant.costs:
            return None
        return grant.costs[grant.device.id].prediction

    @property
    def predicted_seconds(self) -> float | None:
        return None if (prediction := self.prediction) is None else prediction.seconds

    @property
    def reason(self) -> str | None:
        """Why this device, what the others would have cost, and why any was left out."""
        grant = self._task.placed
        return None if grant is None else f"{grant.reason(self._task.why_not())}."

    def result(self, timeout: float | None = None) -> Any:
        if self._task.state is not DONE and (error := self.exception(timeout)) is not None:
            raise error
        return self._task.value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        task = self._task
        if task.state < DONE and not task.cancelled and not self._engine.wait_for(task, timeout):
            raise TimeoutError
        if task.cancelled:
            raise CancelledError
        if task.report is not None:
            self._engine.mark_read(task.report)
        return task.failure

    def done(self) -> bool:
        if self._task.state < DONE:
            self._engine.look(self._task)
        return self._task.state >= DONE or self._task.cancelled

    def running(self) -> bool:
        return self._task.state >= GRANTED and not self.done()

    def cancelled(self) -> bool:
        return self._task.cancelled

    def cancel(self) -> bool:
        """Cancel the job unless it has started. Jobs that need its output then fail."""
        if not self._engine.refusal:
            self._engine.cancel(self._task)
        return self._task.cancelled

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(future)` when the job ends, never on a device's worker thread."""
        if self._task.state >= DONE and self._engine.thread.outer is None:
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda _: self._engine.call_back(lambda: fn(self)))


def submitted(engine: Engine, task: Task) -> JobFuture:
    engine.submit(task)
    return JobFuture(engine, task)
