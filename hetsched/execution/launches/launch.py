"""One kernel launch: which devices can take it, enqueueing it, and reading its outcome."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any, ClassVar, NamedTuple, Protocol

from hetsched.core import chains
from hetsched.core.jobs import Grant
from hetsched.core.queues import GRAIN_SECONDS
from hetsched.core.values import Demand, Option, Work
from hetsched.errors import BuildError, DriverError
from hetsched.execution.jobs.context import Context
from hetsched.execution.jobs.tasks import Retry, Task
from hetsched.execution.launches.batch import CLOCK_SLACK, is_sound
from hetsched.execution.launches.bound import EMPTY, Bound
from hetsched.execution.launches.builds import Builds
from hetsched.execution.launches.grid import Grid
from hetsched.kernel.info import KernelInfo
from hetsched.memory.device import OpenDevice, Replica
from hetsched.memory.operands import Operand
from hetsched.memory.transfers import Transfers
from hetsched.opencl.driver import Event
from hetsched.opencl.values import Sampler

FIRST_BUILD_SECONDS = 1.0
CACHED_BUILD_SECONDS = 0.05
"""What a build is taken to cost where the kernel has never run, and where it has."""
COMPILE_SPIKE_SECONDS = 0.02
"""A first launch that takes this much longer than its kernel was being compiled. It must be well
above the time for which an end can go unnoticed."""
_PAUSES = (0.0, *(0.001 * 2**n for n in range(9)))
"""Before each new try, while a driver may be freeing memory: half a second in all."""
_LIGHT_BYTES = 1 << 16
"""Copying more takes longer than handing the launch to the device's own thread."""


class Check(Protocol):
    verdict: bool | None
    """Whether a form gives the original's results for some arguments. None until it has run."""

    def run(self, launch: "Launch", id: str) -> None: ...


class Variant(NamedTuple):
    """A tuned form on one device. A `Launch` has the same fields, for the kernel as written."""

    label: str
    name: str
    builds: Builds
    grid: Grid
    check: Check | None = None
    """If it has yet to pass."""


@dataclass(slots=True, init=False, eq=False, repr=False)
class Launch(Task):
    label: ClassVar = ""

    info: KernelInfo
    builds: Builds
    grid: Grid
    bound: Bound
    values: list[Any]
    variants: dict[str, Variant]
    """Shared between launches; replaced, never changed."""
    # While it is in flight:
    event: Event
    """Its kernel's."""
    last_event: Event
    """Its kernel's, or that of the last copy after it."""
    transfers: Transfers | None
    enqueued_at: float
    clock: int
    failures_seen: int
    replicas: Sequence[tuple[Operand, Replica]]
    was_open: bool
    """Later launches were allowed to join it."""

    def __init__(
        self,
        context: Context,
        info: KernelInfo,
        builds: Builds,
        grid: Grid,
        bound: Bound,
        work: Work,
    ) -> None:
        Task.__init__(self, context, info.name, bound.managed)
        self.pipelined, self.eager = True, not bound.copies_an_input
        self.info = info
        self.builds = builds
        self.grid = grid
        self.bound = bound
        self.values = bound.values
        self.work = work
        self.borrowed = bound.borrowed
        self.variants = _NO_VARIANTS
        self.likeness = self.transfers = None
        self.was_open = False

    @property
    def memory(self) -> int:  # type: ignore[override]
        return self.work.nbytes

    # Where it can run

    def candidates(self) -> Sequence[str]:
        if not (why := self.info.why_fixed):
            return Task.candidates(self)
        self.left_out = {id: own for id, own in self.left_out.items() if not own.endswith(why)}
        # Only what holds for all such launches of the kernel may decide, and no passing failure.
        devices, able = self.context.devices, Task.candidates(self)
        ids = (id for id in self.allowed if self.accepts(id) and id not in self.grid.left_out)
        built = [id for id in ids if not self._can_never_run(id)]
        if not built:
            return able
        home = min(built, key=lambda id: devices[id].device.kind != "gpu")
        for id in set(built) - {home}:
            self.leave_out(id, f"the kernel stays on {home}, since {why}")
        return [home] if home in able else []

    def _can_never_run(self, id: str) -> bool:
        result = self.builds.results.get(id)
        if isinstance(result, dict) and (kernel := result.get(self.name)):
            return bool(self.grid.kernel_misfit(self.context.devices[id], kernel))
        return isinstance(result, BuildError)

    def needs(self) -> Demand | None:
        options, building = self.present_options(), []
        for id in self.candidates():
            if id not in (builds := self.variants.get(id, self).builds).results:
                building.append(id)
                builds.start([id])
                builds.waiting[self] = None
        if building:
            if options and self._worth_waiting(options, building):
                options = ()
        elif not options:
            self.failure = self.builds.failure(self.allowed) or self.no_device()
            return None
        return Demand(self.work, self._with_lookahead(options) if len(options) > 1 else options)

    def present_options(self) -> tuple[Option, ...]:
        return tuple([self.option(id) for id in self.candidates() if self._can_run(id)])

    def is_at_home(self, id: str) -> bool:
        is_plain = not (self.pin or self.left_out or self.variants or self.info.why_fixed)
        if not is_plain or id not in self.grid.fitting:
            if id not in self.candidates() or not self._can_run(id):
                return False
        elif id not in self.allowed:
            return False
        for use in self.managed:
            replica = use.replicas.get(id)
            if replica is None or not replica.current:
                return not self.option(id).move_bytes
        return not (self.borrowed and self.option(id).move_bytes)

    def _can_run(self, id: str) -> bool:
        variant = self.variants.get(id, self)
        return id in variant.grid.fitting or (id in variant.builds.results and self.fits(id))

    def _with_lookahead(self, options: tuple[Option, ...]) -> tuple[Option, ...]:
        """Weigh what waits for this launch. If little does, the data's past stands in."""
        written = [use for use in self.managed if use.written]
        if not written:
            return options
        devices, broker = self.context.devices, self.context.broker
        past = max(written, key=lambda use: use.nbytes).storage.recent_work
        later = list(chains.following(self))
        later += list(past)[len(later) :]
        if not later:
            return options
        nbytes, links = sum(use.nbytes for use in written), broker.predictor.links
        return chains.with_lookahead(
            options,
            later,
            lambda work, id: broker.price(work, devices[id].device, Option(id)).seconds,
            {
                id: links[d.device.key].seconds(nbytes * (not d.in_place))
                for id, d in devices.items()
            },
        )

    def fits(self, id: str) -> bool:
        """Whether the device's finished build can run this launch. If not, the reason is kept."""
        variant = self.variants.get(id, self)
        result = variant.builds.results[id]
        if isinstance(result, BuildError):
            why = f"the build failed there: {result}"
        elif not isinstance(result, dict):
            why = str(result)
        elif (kernel := result.get(variant.name)) is None:
            why = "its build has no such kernel"
        elif kernel.arity != len(self.info.params):
            why = (
                f"the kernel takes {kernel.arity} arguments there; fix the macros that "
                "decide this with -D"
            )
        elif not (why := variant.grid.kernel_misfit(self.context.devices[id], kernel)):
            variant.grid.fitting[id] = kernel
            return True
        if variant is not self:
            self.variants = {other: own for other, own in self.variants.items() if other != id}
            return id in self.builds.results and self.fits(id)
        self.leave_out(id, why)
        return False

    def option(self, id: str) -> Option:
        target, nbytes = self.context.devices[id], 0
        for use in dict.fromkeys(use for _, use in self.bound.operands):
            nbytes += use.bytes_to_move(target)
        return Option(id, nbytes, self.variants.get(id, self).label)

    def _worth_waiting(self, ready: Sequence[Option], building: Sequence[str]) -> bool:
        """Whether a device that is still building is so much faster that the job should wait."""
        price, devices = self.context.broker.price, self.context.devices
        here, there = (
            min(
                (price(self.work, devices[o.device].device, o) for o in options),
                key=lambda cost: cost.seconds,
            )
            for options in (ready, map(self.option, building))
        )
        build = CACHED_BUILD_SECONDS if there.kernel_samples else FIRST_BUILD_SECONDS
        return here.seconds > there.seconds + build

    def why_not(self) -> dict[str, str]:
        costs = self.placed.costs if self.placed else {}
        if self.pin or not costs:
            return self.left_out
        missing = (id for id in self.allowed if id not in costs)
        return dict.fromkeys(missing, "it was still building the program") | self.left_out

    # Running

    def is_light(self, target: OpenDevice, grant: Grant) -> bool:
        """Whether any thread can enqueue it without being held up."""
        if not (target.in_place or target.used + self.work.nbytes <= target.capacity):
            return False
        if self.variants and (check := self._check_on(target.id)) and check.verdict is None:
            return False
        nbytes = grant.costs[target.id].option.move_bytes
        return not nbytes or (nbytes <= _LIGHT_BYTES and not self.blockers)

    def enqueue(self, target: OpenDevice) -> None:
        """Start its copies and its kernel. Raises `Retry` if the kernel could not be started."""
        if self.variants and not self._form_holds(target):
            raise Retry
        self.clock = target.clock = target.clock + 1
        try:
            event = self._start(target)
        except DriverError as error:
            event = self._start_again(target, error)
        self.event = self.last_event = event
        try:
            for use, replica in self.replicas:
                if use.written:
                    use.wrote(replica, event, self.transfers, self.work)
        except DriverError as error:
            self.failure = error
        if self.transfers is not None and self.transfers.downloads:
            self.last_event = self.transfers.downloads[-1]

    def _check_on(self, id: str) -> Check | None:
        return self.variants[id].check if id in self.variants else None

    def _form_holds(self, target: OpenDevice) -> bool:
        """If not, the launch is now one of the kernel as written."""
        if (check := self._check_on(target.id)) is None:
            return True
        if check.verdict is None:
            with contextlib.suppress(DriverError):  # the launches before it report that
                target.driver.finish()
            check.run(self, target.id)
        if not check.verdict:
            self.variants = {id: own for id, own in self.variants.items() if id != target.id}
            self.likeness = copy.copy(self.likeness)  # it has other prices
        return bool(check.verdict)

    def _start_again(self, target: OpenDevice, error: DriverError) -> Event:
        """Drivers report a lack of memory late, and under several names."""
        self._take_back(target)
        for pause in _PAUSES:
            try:
                if error.job_specific or not (target.evict() or target.may_get_room):
                    break
                sleep(pause)
                return self._start(target)
            except DriverError as again:
                self._take_back(target)
                error = again
        raise Retry(error) from None

    def _start(self, target: OpenDevice) -> Event:
        id, clock, values = target.id, self.clock, self.values.copy()
        replicas = self.replicas = []
        for position, use in self.bound.operands:
            replica = use.replicas.get(id)
            if replica is None or not replica.current:
                self.transfers = self.transfers or Transfers(target)
                replica = use.on_device(self.transfers)
            elif replica.last_used < clock:
                replica.last_used = clock
            replicas.append((use, replica))
            values[position] = replica.memory
        self.enqueued_at = perf_counter()
        return self.start_kernel(target, values, self.transfers.uploads if self.transfers else None)

    def start_kernel(
        self, target: OpenDevice, values: list[Any], after: list[Event] | None
    ) -> Event:
        if not self.bound.plain:
            values = self.driver_values(target, values)
        id = target.id
        grid = self.variants[id].grid if id in self.variants else self.grid
        return target.driver.launch(
            grid.fitting[id], values, grid.global_size, grid.local_sizes[id], grid.offset, after
        )

    def driver_values(self, target: OpenDevice, values: list[Any]) -> list[Any]:
        """A copy with the device's own samplers and placeholders."""
        return [self._special(target, value) for value in values]

    @staticmethod
    def _special(target: OpenDevice, value: Any) -> Any:
        if value is EMPTY:
            return target.placeholder()
        return target.driver.sampler(value) if isinstance(value, Sampler) else value

    def _take_back(self, target: OpenDevice) -> None:
        self._let_copies_end(target)
        self._let_go()

    def _let_copies_end(self, target: OpenDevice) -> None:
        """They may still be at work on memory that is about to be freed."""
        with contextlib.suppress(DriverError):  # the job has its error already
            try:
                target.driver.finish()
            finally:
                if self.transfers is not None:
                    self.transfers.check()

    def takes_company(self, target: OpenDevice) -> bool:
        """Whether, now that it is enqueued, short launches may join its task."""
        # Without a clock on the device, a launch is timed by the moment that it is seen to end.
        simple = self.transfers is None and self.failure is None and target.driver.timer_scale
        return (
            bool(simple)
            and self.seconds < GRAIN_SECONDS
            and self.failures_seen == self.context.failures
        )

    def event_of(self, number: int) -> Event:
        """The last event of its launch of that number, or of the last that there is."""
        events = self.batch.events if number and self.batch else ()
        return events[min(number, len(events)) - 1] if events else self.last_event

    def fail(self, target: OpenDevice, error: DriverError) -> None:
        """One of its commands failed after the driver had taken it."""
        self.failure = self.failure or error
        self._let_copies_end(target)

    def complete(
        self, target: OpenDevice, grant: Grant, seconds: float, start: float, now: float, seen: bool
    ) -> float:
        """All of its commands have ended. Return when it is taken to have done so.

        It could begin at `start`. `seen` says that it ended just `now`, and not some time ago.
        """
        transfer, moved, build = 0.0, 0, 0.0
        if not 0.0 < seconds <= 1.1 * (now - self.enqueued_at) + CLOCK_SLACK:
            seconds, seen = 0.0, True
        if (transfers := self.transfers) is not None:
            for use in self.borrowed:
                use.copy_back(transfers)
            transfer, moved = transfers.seconds(), transfers.nbytes
        if self.variants or target.id not in self.grid.launched_on:
            build = self._first_use(target.id, now - start - seconds - transfer if seconds else 0.0)
        if seen or build or (end := start + seconds + transfer) > now:
            end = now
        self.note_run(grant, start, end, (seconds, transfer, build), moved)
        if not seconds:
            self.times = (end - start, transfer, build)
        return end

    def _first_use(self, id: str, unexplained: float) -> float:
        """The seconds of compiling that this launch is the first to benefit from."""
        variant = self.variants.get(id, self)
        if id in variant.grid.launched_on:
            return 0.0
        variant.grid.launched_on.add(id)
        # PoCL compiles again for each new local size, before the kernel's clock starts.
        spike = unexplained if unexplained > COMPILE_SPIKE_SECONDS else 0.0
        return variant.builds.unreported_seconds.pop(id, 0.0) + spike

    def check_again(self) -> bool:
        """A job has failed since this one was enqueued. Fail too if it prepared this one's data."""
        return is_sound(self, (replica for _, replica in self.replicas), self.clock)

    def run(self, grant: Grant) -> None:
        assert grant.device is not None
        target, began = self.context.devices[grant.device.id], perf_counter()
        self.enqueue(target)
        try:
            seconds = self.kernel_seconds(target)
            target.driver.wait(self.last_event)
            if self.transfers is not None:
                self.transfers.check()
        except DriverError as error:
            self.fail(target, error)
        if self.failure is not None:
            raise self.failure
        self.complete(target, grant, seconds, began, perf_counter(), True)

    def kernel_seconds(self, target: OpenDevice) -> float:
        """Waits for what `start_kernel` began."""
        target.driver.wait(self.event)
        return (
            target.driver.duration(self.event)
            if target.driver.timer_scale
            else perf_counter() - self.enqueued_at
        )

    def run_inside(self, grant: Grant) -> None:
        assert grant.device is not None
        id = grant.device.id
        if (variant := self.variants.get(id)) is not None:
            variant.builds.wait(id)
            if self.fits(id) and self._form_holds(self.context.devices[id]):
                return self.run(grant)
        if id not in self.grid.fitting and id not in self.left_out:
            self.builds.wait(id)
        if id in self.left_out or not self._can_run(id):
            raise self.builds.failure([id]) or self.no_device()
        self.run(grant)

    def _let_go(self) -> None:
        self.replicas, self.transfers = (), None
        for use in self.borrowed:
            use.let_go()

    def drop_references(self) -> None:
        for use in self.borrowed:
            use.let_go()
        self.managed = self.borrowed = self.upstream = self.replicas = self.runs = ()
        self.bound, self.transfers = _NOTHING, None
        if self.batch is not None:
            self.batch.drop_references()
        self.event = self.last_event = _NO_EVENT


_NOTHING = Bound(())
_NO_VARIANTS: dict[str, Variant] = {}
_NO_EVENT: Any = None
