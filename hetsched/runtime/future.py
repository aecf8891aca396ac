"""What a launch returns."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any

from hetsched.core.values import Device, Prediction, format_seconds
from hetsched.execution.engine.engine import Engine
from hetsched.execution.jobs.states import DONE, GRANTED
from hetsched.execution.jobs.tasks import Part, Task
from hetsched.execution.launches.sizes import usual_local_size
from hetsched.opencl.advice import missing_attribute
from hetsched.runtime import lifetime

_SETTING_UP = threading.RLock()


class JobFuture(Future[Any]):
    """A `concurrent.futures.Future` that also says where the job ran, why, and for how long.

    `device`, `predicted_seconds` and `reason` are set when the job starts, and the times
    when it ends. Until then they are None.
    """

    # Setting up the base class costs as much as a tiny launch does. The methods here answer from
    # the task, and the base is set up only when something else asks for it, such as `as_completed`.

    def __init__(self, engine: Engine, task: Task, number: int = 0) -> None:
        self._engine = engine
        self._task = task
        self._number = number
        """Of its launch in the task's batch."""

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
            task.listeners, task.awaited = [*task.listeners, self._resolve], True
        is_over = task.state >= DONE or task.cancelled
        self._resolve()
        if is_over:  # its siblings may not have been told yet
            task.listeners = [other for other in task.listeners if other != self._resolve]
        else:
            self._engine.hurry()

    def _resolve(self) -> None:
        if not self._task.has_ended(self._number):
            return
        try:
            self._unresolved.pop()
        except IndexError:
            return  # it was told twice
        if (outcome := self._outcome()).cancelled:
            super().cancel()
            self.set_running_or_notify_cancel()
        elif outcome.failure is not None:
            self.set_exception(outcome.failure)
        else:
            self.set_result(outcome.value)

    def _outcome(self) -> Task:
        batch = self._task.batch
        return self._task if batch is None else batch.failed.get(self._number, self._task)

    def _facts(self) -> Task:
        """A task with this job's name, place and times."""
        if not self._number:
            return self._task
        if self._task.has_ended(self._number) and len(self._task.batch.seconds) < self._number:
            self._engine.look(self._task)
        facts: Task = self._task.batch.facts(self._task, self._number)
        return facts

    @property
    def name(self) -> str:
        return self._facts().name

    @property
    def device(self) -> Device | None:
        return None if self._task.placed is None else self._task.placed.device

    @property
    def started(self) -> float | None:
        """When it took the device, on the clock of `time.perf_counter`."""
        return self._facts().started

    @property
    def ended(self) -> float | None:
        return self._facts().ended

    @property
    def kernel_seconds(self) -> float | None:
        return None if (times := self._facts().times) is None else times[0]

    @property
    def transfer_seconds(self) -> float | None:
        return None if (times := self._facts().times) is None else times[1]

    @property
    def build_seconds(self) -> float | None:
        """Compilation that this job triggered or was the first to use. Not part of `seconds`."""
        return None if (times := self._facts().times) is None else times[2]

    @property
    def seconds(self) -> float | None:
        """The kernel's time plus that of the copies made for it."""
        return None if (times := self._facts().times) is None else times[0] + times[1]

    @property
    def prediction(self) -> Prediction | None:
        """What `seconds` was expected to be when the device was chosen, with its interval."""
        if (grant := self._facts().placed) is None or grant.device is None or not grant.costs:
            return None
        return grant.costs[grant.device.id].prediction

    @property
    def predicted_seconds(self) -> float | None:
        return None if (prediction := self.prediction) is None else prediction.seconds

    @property
    def reason(self) -> str | None:
        """Why this device, what the others would have cost, and why any was left out."""
        facts = self._facts()
        if facts.placed is None:
            return None
        reason = f"{facts.placed.reason(facts.why_not())}."
        if facts.parts:
            return f"{reason} It ran in {len(facts.parts)} pieces: {_shares(facts.parts)}."
        why = getattr(getattr(facts, "likeness", None), "why_whole", "")
        return f"{reason} It cannot be split: {why}." if why else reason

    @property
    def parts(self) -> list[Part]:
        """Its pieces, or one entry for a job that ran whole. Empty until it has ended well."""
        facts, device, seconds = self._facts(), self.device, self.seconds
        if facts.parts or device is None or seconds is None:
            return list(facts.parts)
        if (binding := getattr(facts, "likeness", None)) is None:
            return [Part(device, 1, seconds)]
        grid = binding.grid
        local_size = grid.local_sizes[device.id] or usual_local_size(grid.global_size)
        return [Part(device, int(grid.items) // math.prod(local_size), seconds)]

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._task.value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        task, number = self._task, self._number
        if not task.has_ended(number) and not self._engine.wait_for(task, timeout, number):
            raise TimeoutError
        if (outcome := self._outcome()).cancelled:
            raise CancelledError
        if outcome.report is not None:
            self._engine.mark_read(outcome.report)
        return outcome.failure

    def done(self) -> bool:
        if not self._task.has_ended(self._number):
            self._engine.look(self._task)
        return self._task.has_ended(self._number)

    def running(self) -> bool:
        return self._task.state >= GRANTED and not self.done()

    def cancelled(self) -> bool:
        return self._task.cancelled

    def cancel(self) -> bool:
        """Cancel the job unless it has started. Jobs that need its output then fail."""
        if not self._engine.refusal:
            self._engine.cancel(self._task)
        return self._task.cancelled

    def then(self, fn: Callable[..., Any], /, *args: Any, **options: Any) -> "JobFuture":
        """Place `fn(queue, result, *args)` after this job, and return at once.

        It takes the options of `Runtime.submit`, and fails if this job does.
        """
        self._engine.check_open()
        if self._engine.thread.outer is not None:
            self.exception()  # work inside a function runs at once, so this must have ended
        job: JobFuture = lifetime.runtime_of(self._engine)._place(fn, args, self, **options)
        return job

    def __repr__(self) -> str:
        ended = self._task.has_ended(self._number) if self._engine.refusal else self.done()
        where = f" on {self.device.id}" if self.device else ""
        if self.cancelled() or not ended:
            state = "cancelled" if self.cancelled() else f"running{where}" if where else "waiting"
        elif (error := self._outcome().failure) is not None:
            state = f"failed{where} with {type(error).__name__}"
        else:
            state = f"done{where}" + (f" in {format_seconds(self.seconds)}" if self.seconds else "")
        return f"<hetsched.JobFuture {self.name}: {state}>"

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(future)` when the job ends, never on a device's worker thread."""
        if super().done() and self._engine.thread.outer is None:
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda _: self._engine.call_back(lambda: fn(self)))


def _shares(parts: Sequence[Part]) -> str:
    groups: Counter[str] = Counter()
    for part in parts:
        groups[part.device.id] += part.groups
    return ", ".join(f"{n / groups.total():.0%} on {id}" for id, n in groups.most_common())


def submitted(engine: Engine, task: Task) -> JobFuture:
    engine.submit(task)
    return JobFuture(engine, task)
