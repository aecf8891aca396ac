"""What a launch returns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from hetsched.core.jobs import Grant
from hetsched.core.values import Device, Prediction
from hetsched.runtime.habits import missing_attribute

if TYPE_CHECKING:
    from hetsched.runtime.engine import Engine
    from hetsched.runtime.tasks import Failure, Task


_LAZY_PARTS = {"_condition": threading.Condition, "_waiters": list, "_done_callbacks": list}
_MAKING_PARTS = threading.RLock()


class JobFuture(Future[Any]):
    """A `concurrent.futures.Future` that also says where the job ran, why, and for how long.

    `device`, `predicted_seconds` and `reason` are set when the job starts, and the times
    when it ends. Until then they are None.
    """

    device: Device | None = None
    kernel_seconds: float | None = None
    transfer_seconds: float | None = None
    build_seconds: float | None = None
    """Compilation that this job triggered or was the first to use. Not part of `seconds`."""
    started: float | None = None
    """When it took the device, on the clock of `time.perf_counter`."""
    ended: float | None = None

    _result: Any = None
    _exception: BaseException | None = None
    _task: "Task | None" = None
    _report: "Failure | None" = None
    _launch: tuple[Any, ...] | None = None
    """For `explain`: the kernel's analysis, the grid, the work and the scalars."""
    _grant: Grant | None = None
    _left_out: dict[str, str] | None = None

    def __init__(self, engine: "Engine", name: str) -> None:
        super().__init__()
        self._engine = engine
        self.name = name

    @classmethod
    def _started(
        cls, engine: "Engine", name: str, grant: Grant, left_out: dict[str, str], start: float
    ) -> "JobFuture":
        """The Future of a tiny launch. It has no lock until one is needed."""
        future = cls.__new__(cls)
        future.__dict__ = {
            "_state": "RUNNING",
            "_engine": engine,
            "_grant": grant,
            "_left_out": left_out,
            "name": name,
            "device": grant.device,
            "started": start,
        }
        return future

    def _end(self, end: float, seconds: float) -> None:
        self.ended, self.kernel_seconds = end, seconds
        self.transfer_seconds = self.build_seconds = 0.0

    def _succeed(self) -> None:
        """Whoever waits or adds a callback makes the lock first, so without one nobody has."""
        with _MAKING_PARTS:
            if "_condition" not in self.__dict__:
                self._state = "FINISHED"
                return
        self.set_result(None)

    def __getattr__(self, name: str) -> Any:
        if name not in _LAZY_PARTS:
            raise missing_attribute("A job", name)
        part = _LAZY_PARTS[name]()
        with _MAKING_PARTS:
            return self.__dict__.setdefault(name, part)

    @property
    def seconds(self) -> float | None:
        """The kernel's time plus that of the copies made for it."""
        if self.kernel_seconds is None:
            return None
        return self.kernel_seconds + (self.transfer_seconds or 0.0)

    @property
    def prediction(self) -> Prediction | None:
        """What `seconds` was expected to be when the device was chosen, with its interval."""
        if self._grant is None or self._grant.device is None or not self._grant.costs:
            return None
        return self._grant.costs[self._grant.device.id].prediction

    @property
    def predicted_seconds(self) -> float | None:
        return None if (prediction := self.prediction) is None else prediction.seconds

    @property
    def reason(self) -> str | None:
        """Why this device, what the others would have cost, and why any was left out."""
        if self._grant is None:
            return None
        return f"{self._grant.reason(self._left_out)}."

    def result(self, timeout: float | None = None) -> Any:
        if self._state == "FINISHED" and self._exception is None:
            if self._engine.unread_launches > 0:
                self._engine.unread_launches = 0
            return self._result
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            if not self.done():
                self._engine.before_waiting(self)
            error = super().exception(timeout)
        except KeyboardInterrupt:
            self._engine.interrupt()
            raise
        if self._report is not None:
            self._engine.mark_read(self._report)
        return error

    def cancel(self) -> bool:
        """Cancel the job unless it has started. Jobs that need its output then fail."""
        task = self._task
        if task is not None and not self._engine.refusal:
            self._engine.cancel(task)
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(future)` when the job ends, never on a device's worker thread."""
        if self.done() and self._engine.thread.outer is None:
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda future: self._engine.call_back(fn, future))

    def _set_cancelled(self) -> None:
        if not self.done():
            super().cancel()
            self.set_running_or_notify_cancel()
