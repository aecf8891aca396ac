"""One kernel launch: which devices can take it, and running it on the one granted."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

from hetsched.core import chains
from hetsched.core.jobs import Grant
from hetsched.core.values import Demand, Option, Work
from hetsched.errors import BuildError, DriverError
from hetsched.kernel.info import KernelInfo
from hetsched.opencl.driver import Event
from hetsched.opencl.values import Sampler
from hetsched.runtime.arguments import EMPTY, Bound
from hetsched.runtime.builds import Builds
from hetsched.runtime.engine import Engine
from hetsched.runtime.grid import Grid
from hetsched.runtime.operands import Borrowed, Managed, Operand
from hetsched.runtime.station import Replica, Station
from hetsched.runtime.tasks import Retry, Task

TINY_SECONDS = 50e-6
"""A job predicted to be shorter than this costs less to run than to hand to a worker."""
WATCH_SECONDS = 300e-6
"""How long the caller watches such a job before it leaves it to the worker after all."""
FIRST_BUILD_SECONDS = 1.0
CACHED_BUILD_SECONDS = 0.05
"""What a build is taken to cost where the kernel has never run, and where it has."""
_COMPILE_SPIKE_SECONDS = 5e-3


class Way(NamedTuple):
    """A tuned form on one device. A `Launch` has the same fields, for the kernel as written."""

    variant: str
    name: str
    builds: Builds
    grid: Grid


class Launch(Task):
    variant = ""
    ways: dict[str, Way] = {}  # noqa: RUF012 (shared; replaced, never changed)
    when_tiny: Callable[["Launch", Grant], None] | None = None
    """Told if the kernel turns out to be tiny."""
    _event: Event | None = None
    _replicas: dict[Operand, Replica]

    def __init__(
        self,
        engine: Engine,
        info: KernelInfo,
        builds: Builds,
        grid: Grid,
        bound: Bound,
        work: Work,
        priority: int,
    ) -> None:
        super().__init__(engine, info.name, bound.managed, priority)
        self.info = info
        self.builds = builds
        self.grid = grid
        self.bound = bound
        self.work = work
        self.borrowed = bound.borrowed
        self.memory = bound.nbytes

    # Where it can run

    def demand(self) -> Demand | None:
        if not self.check_inputs():
            return None
        options = []
        building = []
        for id in self.candidates():
            way = self.ways.get(id, self)
            if id in way.grid.fitting or (id in way.builds.results and self.fits(id)):
                options.append(self.option(id))
            elif id not in (builds := self.ways.get(id, self).builds).results:
                building.append(id)
                builds.start([id])
                builds.waiting[self] = None
        if building:
            if options and self._worth_waiting(options, building):
                options = []
        elif not options:
            self.failure = self.builds.failure(self.allowed) or self.no_device()
            return None
        if len(options) > 1 and self.engine.has_separate_memory:
            return Demand(self.work, self._with_sequel(options))
        return Demand(self.work, tuple(options))

    def _with_sequel(self, options: Sequence[Option]) -> tuple[Option, ...]:
        """The sequel is what waits for this launch. If little does, the data's past stands in."""
        written = [use for use in self.managed if use.written]
        if not written:
            return tuple(options)
        stations, broker = self.engine.stations, self.engine.broker
        past = max(written, key=lambda use: use.region.host.nbytes).storage.recent_work
        sequel = list(chains.following(self))
        sequel += past[len(sequel) :]
        past.append(self.work)
        del past[: -chains.LOOKAHEAD]
        nbytes = sum(use.region.host.nbytes for use in written)
        copying = {
            o.device: broker.predictor.links[stations[o.device].device.key].seconds(
                nbytes * (not stations[o.device].in_place)
            )
            for o in options
        }
        return chains.with_sequel(
            options,
            sequel,
            lambda work, id: broker.price(work, stations[id].device, Option(id)).seconds,
            lambda source, target: (copying[source] + copying[target]) * (source != target),
        )

    def fits(self, id: str) -> bool:
        """Whether the device's finished build can run this launch. If not, the reason is kept."""
        way = self.ways.get(id, self)
        result = way.builds.results[id]
        if isinstance(result, BuildError):
            why = f"the build failed there: {result}"
        elif not isinstance(result, dict):
            why = str(result)
        elif (kernel := result.get(way.name)) is None:
            why = "its build has no such kernel"
        elif kernel.arity != len(self.info.params):
            why = (
                f"the kernel takes {kernel.arity} arguments there; fix the macros that "
                "decide this with -D"
            )
        elif not (why := way.grid.kernel_misfit(self.engine.stations[id], kernel)):
            way.grid.fitting[id] = kernel
            return True
        if way is not self:
            self.ways = {other: way for other, way in self.ways.items() if other != id}
            return id in self.builds.results and self.fits(id)
        self.leave_out(id, why)
        return False

    def option(self, id: str) -> Option:
        station = self.engine.stations[id]
        nbytes = 0
        for use in self.managed:
            nbytes += use.storage.bytes_to_move(use.region, station, use.layout)
        for borrowed in self.borrowed:
            nbytes += borrowed.bytes_to_move(station)
        return Option(id, nbytes, self.ways.get(id, self).variant)

    def _worth_waiting(self, ready: Sequence[Option], building: Sequence[str]) -> bool:
        """Whether a device that is still building is so much faster that the job should wait."""
        engine = self.engine
        here, there = (
            min(
                (
                    engine.broker.price(self.work, engine.stations[o.device].device, o)
                    for o in options
                ),
                key=lambda cost: cost.seconds,
            )
            for options in (ready, map(self.option, building))
        )
        build = CACHED_BUILD_SECONDS if there.kernel_samples else FIRST_BUILD_SECONDS
        return here.seconds > there.seconds + build

    def why_not(self, grant: Grant) -> dict[str, str]:
        if (
            len(grant.costs) + len(self.left_out) >= len(self.allowed)
            or self.pin
            or not grant.costs
        ):
            return self.left_out
        missing = (id for id in self.allowed if id not in grant.costs)
        return dict.fromkeys(missing, "it was still building the program") | self.left_out

    # Running

    def start_in_caller(self, grant: Grant) -> bool:
        if grant.device is None:
            return False
        cost = grant.costs[grant.device.id]
        grid = self.ways.get(grant.device.id, self).grid
        return cost.prediction.seconds < TINY_SECONDS and grant.device.id in grid.launched_on

    def run_in_caller(self, grant: Grant) -> bool:
        station, event = self._enqueue(grant)
        if station.driver.watch(event, WATCH_SECONDS) is None:
            self._event = event
            return False
        self._collect(grant, station, event)
        return True

    def already_started(self, station: Station, event: Event, start: float) -> "Launch":
        """Make this the task for a kernel that is running on resident arrays."""
        self.allowed = (station.id,)
        self.ways, self._event = {}, event
        self._began = self._enqueued = start
        station.moved = 0
        return self

    def run(self, grant: Grant) -> None:
        if self._event is None:
            self._collect(grant, *self._enqueue(grant))
        elif grant.device is not None:
            self._collect(grant, self.engine.stations[grant.device.id], self._event)

    def _enqueue(self, grant: Grant) -> tuple[Station, Event]:
        assert grant.device is not None
        station = self.engine.stations[grant.device.id]
        station.clock += 1
        station.moved = 0
        self._began = perf_counter()
        try:
            try:
                event = self._try_enqueue(station)
            except DriverError as error:
                # Drivers report a lack of memory late, and under several names.
                if error.job_specific or not station.evict():
                    raise
                event = self._try_enqueue(station)
        except DriverError as error:
            self._replicas = {}
            for borrowed in self.borrowed:
                borrowed.staged = None
            raise Retry(DriverError(str(error), error.device, error.job_specific)) from None
        for use in self.managed:
            if use.written:
                use.storage.written_on_device(use.region, self._replicas[use])
        return station, event

    def _try_enqueue(self, station: Station) -> Event:
        replicas = self._replicas = {}
        for _, use in self.bound.operands:
            if use not in replicas:
                replicas[use] = use.on_device(station)
        self._enqueued = perf_counter()
        return self.start_kernel(station, replicas)

    def start_kernel(self, station: Station, replicas: dict[Operand, Replica]) -> Event:
        values = self.bound.values.copy()
        for position, use in self.bound.operands:
            values[position] = replicas[use].memory
        if not self.bound.plain:
            for position, value in enumerate(values):
                if value is EMPTY:
                    values[position] = station.placeholder()
                elif isinstance(value, Sampler):
                    values[position] = station.driver.sampler(value)
        grid = self.ways.get(station.id, self).grid
        local = grid.local_sizes[station.id]
        return station.driver.launch(
            grid.fitting[station.id], values, grid.global_size, local, grid.offset
        )

    def kernel_seconds(self, station: Station, event: Event) -> float:
        """Waits for what `start_kernel` began."""
        return station.driver.wait(event)

    def _collect(self, grant: Grant, station: Station, event: Event) -> None:
        seconds = self.kernel_seconds(station, event)
        end = ran = perf_counter()
        if self.borrowed:
            for use in self.borrowed:
                if use.written:
                    use.copy_back(station, self._replicas[use])
            end = perf_counter()
        wall = ran - self._enqueued
        transfer = self._enqueued - self._began + end - ran if station.moved else 0.0
        sound = 0.0 < seconds <= 1.1 * wall + 1e-4
        build = 0.0
        way = self.ways.get(station.id, self)
        if station.id not in way.grid.launched_on:
            # PoCL compiles again for each new local size, before the kernel's clock starts.
            way.grid.launched_on.add(station.id)
            build = way.builds.unreported_seconds.pop(station.id, 0.0)
            if sound and wall - seconds > _COMPILE_SPIKE_SECONDS:
                build += wall - seconds
        self.note_run(
            grant, self.work, end, (seconds if sound else 0.0, transfer, build), station.moved
        )
        # One reading that a busy machine has stretched does not change it.
        self.grid.was_tiny = seconds < TINY_SECONDS * (20 if self.grid.was_tiny else 1)
        if not sound:
            self.future.kernel_seconds = wall
        elif self.when_tiny is not None and seconds < TINY_SECONDS and grant.costs and way is self:
            self.when_tiny(self, grant)

    def run_inside(self, grant: Grant) -> None:
        assert grant.device is not None
        if (way := self.ways.get(grant.device.id)) is not None:
            way.builds.wait(grant.device.id)
            if self.fits(grant.device.id):
                return self.run(grant)
        if grant.device.id not in self.left_out:
            self.builds.wait(grant.device.id)
        if grant.device.id in self.left_out or not self.fits(grant.device.id):
            raise self.builds.failure([grant.device.id]) or self.no_device()
        self.run(grant)

    def drop_references(self) -> None:
        super().drop_references()
        self.builds.waiting.pop(self, None)
        for way in self.ways.values():
            way.builds.waiting.pop(self, None)
        self._replicas = {}
        self._event = None
        self.bound = _NOTHING


_NOTHING = Bound([])


def outputs(bound: Bound) -> Sequence[Managed | Borrowed]:
    """The operands that the kernel may write, each once."""
    return list(dict.fromkeys(use for _, use in bound.operands if use.written))
