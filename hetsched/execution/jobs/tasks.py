"""A job as the runtime holds it: what it touches, what it follows, and how it ends."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from hetsched.core.jobs import Grant, Job
from hetsched.core.records import MAX_NOTE_CHARACTERS, Run, Use
from hetsched.core.values import Demand, Device
from hetsched.errors import DependencyError, DeviceError, DriverError
from hetsched.execution.jobs.context import Context
from hetsched.execution.jobs.states import DONE, MOVES, READY, WAITING, State
from hetsched.memory.operands import Borrowed, Managed
from hetsched.textfile import printable

ALL = 1 << 30
"""As the number of a launch: the whole task."""
_NONE_LEFT_OUT: dict[str, str] = {}


class Retry(Exception):
    """The task has not touched its data and wants to be placed again."""

    def __init__(self, cause: DriverError | None = None) -> None:
        # A copy without the traceback, which would hold device memory.
        self.cause = cause and DriverError(str(cause), cause.device, cause.job_specific)


class Failure:
    """One job's error. Two jobs that raise the same exception object have one each."""

    def __init__(self, error: BaseException, job: int, cause: "Failure | None" = None) -> None:
        self.error, self.job = error, job
        self.cause = cause
        """For a job that could not run: the failure that began it."""
        self.unread = True


class Part(NamedTuple):
    """One piece of a launch, or all of it."""

    device: Device
    groups: int
    """How many work-groups it has."""
    seconds: float
    """Its kernel's time, and that of the copies made for it."""
    moved_bytes: int | None = None
    """Copied between the host and devices for a piece. None for a whole launch."""


class Pin:
    """One `pinned()` block. The first of its jobs to be granted fixes the device."""

    def __init__(self, allowed: tuple[str, ...]) -> None:
        self.allowed = allowed
        self.undecided: dict[Task, None] = {}
        """Jobs that were offered to several devices."""

    def narrow(self, context: Context, devices: tuple[str, ...]) -> None:
        """Needs the lock."""
        self.allowed = devices
        undecided, self.undecided = self.undecided, {}
        context.tell(context.broker.refresh, undecided)


class _Defaults(Job):
    """The fields of a task that few launches touch."""

    buffers: Mapping[int, bool] = {}
    """PyOpenCL buffers among its arguments, by handle: whether it may write them."""
    overwrites = False
    """It replaces its outputs whole, so it does not matter what became of them before."""
    follows: Sequence["Task"] = ()
    """Jobs that it must wait for although they share no data."""
    value: Any = None
    parts: Sequence[Part] = ()
    """Of a launch that has run in pieces."""
    error_of_the_policy: Failure | None = None
    """What it is to fail with, unless it has been started by the time of the recovery."""
    running: AbstractContextManager[Any] = nullcontext()
    """Held while its submitter runs it, so that recovery can wait for that."""


@dataclass(slots=True, init=False, eq=False, repr=False)
class Task(_Defaults):
    """Fields are the engine's, under its lock, except while the task is being started or run."""

    context: Context
    name: str
    state: State
    managed: Sequence[Managed]
    borrowed: Sequence[Borrowed]
    upstream: Sequence["Task"]
    """Earlier writers of its NumPy arrays."""
    after: tuple[int, ...]
    """Ids of the jobs that it follows, for the history."""
    pin: Pin | None
    left_out: dict[str, str]
    """Shared between tasks; replaced, never changed."""
    awaited: bool
    """Some thread or callback needs to know as soon as it ends."""
    listeners: Sequence[Callable[[], None]]
    """Called once, when it ends or is cancelled."""

    # The outcome. Moments are on the clock of `time.perf_counter`.
    placed: Grant | None
    """The last grant of a device. Its `job` is not set, since that would make a cycle."""
    arrival: float
    started: float | None
    ended: float | None
    times: tuple[float, float, float] | None
    """The seconds of its kernel, its copies and its build."""
    failure: BaseException | None
    report: Failure | None
    """Set, at the latest, when a task that has failed ends."""
    runs: Sequence[Run]
    """For the history."""
    last_id: int
    """That of the last launch that has joined it, or else its own."""
    batch: Any
    """The launches that have joined it, if any have."""
    launches_ended: int
    """Of those in its batch, if that goes on after them."""

    def __init__(self, context: Context, name: str, managed: Sequence[Managed]) -> None:
        Job.__init__(self, 0)
        self.context = context
        self.name = name
        self.managed = managed
        self.state = WAITING
        self.left_out = _NONE_LEFT_OUT
        self.awaited = False
        self.borrowed = self.upstream = self.after = self.listeners = self.runs = ()
        self.launches_ended = 0
        self.pin = self.placed = self.started = self.ended = self.times = None
        self.failure = self.report = self.batch = None

    def move(self, state: State) -> None:
        if state not in MOVES[self.state]:
            raise AssertionError(f"{self.name} cannot go from {self.state.name} to {state.name}")
        self.state = state

    def has_ended(self, number: int) -> bool:
        """Whether its launch of that number has, or the whole task has or is cancelled."""
        return number < self.launches_ended or self.state >= DONE or self.cancelled

    @property
    def unread(self) -> bool:
        return self.report is not None and self.report.unread

    def run(self, grant: Grant) -> None:
        """Do all of the work, and set `value` and `runs`."""
        raise NotImplementedError

    def run_inside(self, grant: Grant) -> None:
        """Run on the device that an enclosing function holds."""
        self.run(grant)

    def demand(self) -> Demand | None:
        if self.state is WAITING:
            self.move(READY)
        return self.needs() if self.check_inputs() else None

    def needs(self) -> Demand | None:
        """Its demand, now that its inputs are sound."""
        return None

    def check_inputs(self) -> bool:
        """Fail, and return False, if a job that was to write its data did not."""
        if self.failure is not None:
            return False
        for use in self.managed:
            if use.storage.failed.ranges and not (self.overwrites and use.written):
                cause = use.storage.failed.find(use.region.lo, use.region.hi)
                if cause is not None:
                    return self._fail_after(cause, " Set or fill the array to use it again.")
        for earlier in self.upstream:
            if earlier.report is not None:
                return self._fail_after(earlier.report, "")
        return True

    def _fail_after(self, earlier: Failure, advice: str) -> bool:
        first = earlier.cause or earlier
        cause = first.error
        fate = "was cancelled" if isinstance(cause, CancelledError) else "failed"
        self.failure = DependencyError(
            f"{self.name} needs data from an earlier job that {fate} "
            f"({type(cause).__name__}: {cause}).{advice}"
        )
        self.failure.__cause__ = cause
        self.report = Failure(self.failure, self.id, first)
        return False

    def leave_out(self, device: str, why: str) -> None:
        self.left_out = {**self.left_out, device: why}

    def candidates(self) -> Sequence[str]:
        """Ids of the devices that are still in the running."""
        ids = self.allowed
        if self.pin is not None:
            ids = tuple(id for id in ids if id in self.pin.allowed)
            if len(self.pin.allowed) > 1:
                self.pin.undecided[self] = None
        for id, why in self.context.set_aside.items():
            self.leave_out(id, why)
        return [id for id in ids if id not in self.left_out] if self.left_out else ids

    def accepts(self, device: str) -> bool:
        """Whether a grant of this device is one that its `pinned()` block can take."""
        return self.pin is None or device in self.pin.allowed

    def why_not(self) -> dict[str, str]:
        """The reason for each device that was not considered for its grant."""
        return self.left_out

    def no_device(self) -> DeviceError:
        reasons = [f"{id}: {why}" for id, why in self.left_out.items()]
        if self.pin is not None:
            reasons.append(f"its pinned() block is on {' or '.join(self.pin.allowed)}")
        return DeviceError(f"No device can run {self.name}. " + "; ".join(reasons) + ".")

    def note_run(
        self, grant: Grant, start: float, end: float, times: tuple[float, float, float], moved: int
    ) -> None:
        """Record the kernel, transfer and build times of a run on a device."""
        self.started, self.ended, self.times = start, end, times
        device, costs = grant.device, grant.costs
        if not costs or device is None:
            return  # nested work is part of the enclosing job's time
        cost, epoch = costs[device.id], self.context.broker.epoch
        allowed = self.candidates() if self.pin or self.left_out else self.allowed
        kernel, transfer, build = times
        run = Run(
            self.id, self.work, device.key, cost.option.variant,
            self.arrival - epoch, start - epoch, end - epoch, kernel, transfer, build, moved,
            cost.prediction.seconds, self.priority, self.after, self.uses(), tuple(allowed),
            "", 1, grant.why,
        )  # fmt: skip
        self.runs = (run,)

    def failed_run(self, now: float) -> Run | None:
        """For the history, if it failed on a device. It teaches nothing."""
        grant, epoch = self.placed, self.context.broker.epoch
        if grant is None or grant.device is None or not grant.costs or self.cancelled or self.runs:
            return None
        start, error = self.started or now, f"{type(self.failure).__name__}: {self.failure}"
        return Run(
            self.id, self.work, grant.device.key, "",
            self.arrival - epoch, start - epoch, now - epoch, 0.0, 0.0, 0.0, 0,
            grant.costs[grant.device.id].prediction.seconds, self.priority, self.after, (),
            tuple(self.allowed), why=grant.why, error=printable(error[:MAX_NOTE_CHARACTERS]),
        )  # fmt: skip

    def uses(self) -> tuple[Use, ...]:
        uses = [use.record for use in self.managed]
        for use in self.borrowed:
            uses.append(Use(0, use.array.nbytes, use.written))
        return tuple(uses)

    def drop_references(self) -> None:
        """Let go of the arrays, which the caller may keep its Future far longer than."""
        self.managed = self.borrowed = self.upstream = self.runs = ()


class HostTask(Task):
    """Work on the host that is ordered like a launch: `get`, `set` and `fill`."""

    overwrites = True

    def __init__(
        self, context: Context, name: str, managed: Sequence[Managed], action: Callable[[], Any]
    ) -> None:
        super().__init__(context, name, managed)
        self._action: Callable[[], Any] | None = action
        self.running = threading.Lock()

    def run(self, grant: Grant) -> None:
        assert self._action is not None
        self.value = self._action()

    def drop_references(self) -> None:
        super().drop_references()
        self._action = None
