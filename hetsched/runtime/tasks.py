"""A job as the runtime holds it: what it touches, what it follows, and how it ends."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from hetsched.core.jobs import Grant, Job
from hetsched.core.records import Run, Use
from hetsched.core.values import Demand, Work
from hetsched.errors import DependencyError, DeviceError, DriverError
from hetsched.runtime.future import JobFuture
from hetsched.runtime.operands import Borrowed, Managed

if TYPE_CHECKING:
    from hetsched.runtime.engine import Engine


class Retry(Exception):
    """The task has not touched its data and wants to be placed again."""

    def __init__(self, cause: DriverError | None = None) -> None:
        self.cause = cause


class Failure:
    """One job's error. Two jobs that raise the same exception object have one each."""

    def __init__(self, error: BaseException, job: int, cause: "Failure | None" = None) -> None:
        self.error, self.job = error, job
        self.cause = cause
        """For a job that could not run: the failure that began it."""
        self.unread = True


class Pin:
    """One `pinned()` block. The first of its jobs to start fixes the device."""

    def __init__(self, allowed: tuple[str, ...]) -> None:
        self.allowed = allowed
        self.undecided: dict[Task, None] = {}
        """Jobs that were offered to several devices."""


class Task(Job):
    """Fields are the engine's, under its lock, except while the task is being run."""

    # Defaults live on the class, which makes a launch cheaper.
    borrowed: Sequence[Borrowed] = ()
    needs_snapshots = True
    snapshot_bytes = 0
    overwrites = False
    """It replaces its outputs whole, so it does not matter what became of them before."""
    upstream: Sequence["Task"] = ()
    """Earlier writers of its NumPy arrays."""
    after: tuple[int, ...] = ()
    pin: Pin | None = None
    arrival = 0.0
    tiny = False
    """The last launch like it took microseconds."""
    started = False
    in_caller = False
    """The submitting thread, not a worker, is running it."""
    settled = False
    failure: BaseException | None = None
    report: Failure | None = None
    """Set, at the latest, when a task that has failed ends."""
    buffers: Mapping[int, bool] = {}
    """PyOpenCL buffers among its arguments, by handle: whether it may write them."""
    value: Any = None
    run_record: Run | None = None
    allowed: tuple[str, ...] = ()
    left_out: dict[str, str] = {}  # noqa: RUF012 (shared between tasks; replaced, never changed)

    def __init__(
        self, engine: "Engine", name: str, managed: Sequence[Managed], priority: int
    ) -> None:
        super().__init__(0, priority)
        self.engine = engine
        self.name = name
        self.managed = managed
        self.future = JobFuture(engine, name)
        self.future._task = self

    @property
    def unread(self) -> bool:
        return self.report is not None and self.report.unread

    def run(self, grant: Grant) -> None:
        """Do the work, and set `value` and `run_record`."""
        raise NotImplementedError

    def run_inside(self, grant: Grant) -> None:
        """Run on the device that an enclosing function holds."""
        self.run(grant)

    def start_in_caller(self, grant: Grant) -> bool:
        """Whether handing the task to a worker would cost more than running it."""
        return False

    def run_in_caller(self, grant: Grant) -> bool:
        """Run the task if that is quick. If not, return False; `run` goes on from there."""
        self.run(grant)
        return True

    def demand(self) -> Demand | None:
        self.check_inputs()
        return None

    def check_inputs(self) -> bool:
        """Fail, and return False, if a job that was to write its data did not."""
        if self.failure is not None:
            return False
        for use in self.managed:
            if use.storage.spoiled.ranges and not (self.overwrites and use.written):
                cause = use.storage.spoiled.find(use.region.lo, use.region.hi)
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
        for id, why in self.engine.set_aside.items():
            self.leave_out(id, why)
        return [id for id in ids if id not in self.left_out] if self.left_out else ids

    def accepts(self, device: str) -> bool:
        """Whether a grant of this device still stands, now that the task is to start."""
        return self.pin is None or device in self.pin.allowed

    def recorded_as(self) -> tuple[int, ...]:
        """What the history notes as coming before a job that follows this one."""
        return (self.id,)

    def why_not(self, grant: Grant) -> dict[str, str]:
        """The reason for each device that was not considered for this grant."""
        return self.left_out

    def no_device(self) -> DeviceError:
        reasons = [f"{id}: {why}" for id, why in self.left_out.items()]
        if self.pin is not None:
            reasons.append(f"its pinned() block is on {' or '.join(self.pin.allowed)}")
        return DeviceError(f"No device can run {self.name}. " + "; ".join(reasons) + ".")

    def note_run(
        self, grant: Grant, work: Work, end: float, times: tuple[float, float, float], moved: int
    ) -> None:
        """Record the kernel, transfer and build times of a run on a device."""
        future, device = self.future, grant.device
        assert device is not None
        future.kernel_seconds, future.transfer_seconds, future.build_seconds = times
        future.ended = end
        if not grant.costs:
            return  # nested work is part of the enclosing job's time
        cost, epoch = grant.costs[device.id], self.engine.broker.epoch
        uses = [Use(m.region.id, m.region.hi - m.region.lo, m.written) for m in self.managed]
        for use in self.borrowed:
            uses.append(Use(0, use.array.nbytes, use.written))
        self.run_record = Run(
            self.id,
            work,
            device.key,
            cost.option.variant,
            self.arrival - epoch,
            grant.time - epoch,
            end - epoch,
            *times,
            moved,
            cost.prediction.seconds,
            self.priority,
            self.after,
            tuple(uses),
            tuple(self.candidates()) if self.pin or self.left_out else self.allowed,
        )

    def drop_references(self) -> None:
        """Let go of the arrays, which the caller may keep its Future far longer than."""
        self.managed = self.borrowed = self.upstream = ()
        self.value = self.run_record = None


class HostTask(Task):
    """Work on the host that is ordered like a launch: `get`, `set` and `fill`."""

    overwrites = True

    def __init__(
        self, engine: "Engine", name: str, managed: Sequence[Managed], action: Callable[[], Any]
    ) -> None:
        super().__init__(engine, name, managed, 0)
        self._action: Callable[[], Any] | None = action

    def recorded_as(self) -> tuple[int, ...]:
        return self.after  # it is not recorded itself

    def start_in_caller(self, grant: Grant) -> bool:
        return True

    def run(self, grant: Grant) -> None:
        assert self._action is not None
        self.value = self._action()

    def drop_references(self) -> None:
        super().drop_references()
        self._action = None
