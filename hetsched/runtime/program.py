"""A program and its kernels, as the caller sees them."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from cachetools import FIFOCache

from hetsched.core.jobs import Grant
from hetsched.core.values import Prediction, Work
from hetsched.errors import ArgumentError, BuildError, UnknownKernelError, UsageError
from hetsched.history.store import Store
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.opencl.selectors import Selection
from hetsched.runtime.analyst import Analyst, KernelAnalysis
from hetsched.runtime.arguments import Signature
from hetsched.runtime.builds import Builds
from hetsched.runtime.engine import Engine
from hetsched.runtime.express import Express
from hetsched.runtime.future import JobFuture
from hetsched.runtime.grid import Grid, arguments_misfit
from hetsched.runtime.habits import instead_of, missing_attribute
from hetsched.runtime.launch import Launch
from hetsched.runtime.placement import Placement, checked_key, checked_priority
from hetsched.runtime.tasks import HostTask
from hetsched.runtime.verify import VerifiedLaunch

if TYPE_CHECKING:
    from hetsched.runtime.tuned import Tuned
    from hetsched.runtime.tuning import LaunchTuner, Tuning

_CACHED_GRIDS = 256


class Program:
    """Made by `Runtime.program`. Its kernels are its attributes; `program["name"]` works too."""

    def __init__(
        self, analyst: Analyst, placement: Placement, info: ProgramInfo, cache: Path, verify: bool
    ) -> None:
        engine = analyst.engine
        builds = Builds(engine, info.source, info.kernels, cache)
        if info.errors or not info.kernels:
            _ask_the_drivers(engine, builds, info)
        self._kernels = {
            name: Kernel(
                KernelAnalysis(analyst, info, kernel, builds), placement, builds, kernel, verify
            )
            for name, kernel in info.kernels.items()
        }
        vars(self).update({n: k for n, k in self._kernels.items() if n != "_kernels"})
        keys = [kernel._key for kernel in self._kernels.values()]
        analyst.restore(keys)
        for trial in engine.broker.recorder.trials(keys):
            if trial.work.name in self._kernels:
                self._kernels[trial.work.name]._variants().learn([trial])
        shapes = engine.broker.read_history(keys)
        with engine.lock:
            engine.broker.restore(shapes)

    def __getitem__(self, name: str) -> "Kernel":
        kernels: dict[str, Kernel] = vars(self).get("_kernels", {})
        if name not in kernels:
            raise UnknownKernelError(
                f"The program has no kernel {name!r}. "
                + (instead_of(name) or f"It has: {', '.join(kernels)}.")
            )
        return kernels[name]

    def __getattr__(self, name: str) -> "Kernel":
        return self[name]

    def __repr__(self) -> str:
        return f"<hetsched.Program {', '.join(self._kernels)}>"


def kernel_key(digest: str, name: str) -> str:
    return hashlib.sha256(f"{digest} {name}".encode()).hexdigest()[:16]


def _ask_the_drivers(engine: Engine, builds: Builds, info: ProgramInfo) -> None:
    """Our parser rejects the source, but a vendor's compiler may know better."""
    builds.start(ids := [id for id in engine.stations if id not in engine.set_aside])
    if all(isinstance(builds.wait(id), BuildError) for id in ids):
        found = "".join(f"{error}\n" for error in info.errors[:5])
        logs = str(builds.failure(ids)).removeprefix("The program does not compile. ")
        raise BuildError(f"The program does not compile.\n{found}{logs}")
    if not info.kernels:
        found = "".join(f" {error}" for error in info.errors[:5])
        raise BuildError(f"The source has no kernel that hetsched can read.{found}")


class Kernel:
    """Calling it is PyOpenCL's call without the queue."""

    def __init__(
        self,
        analysis: KernelAnalysis,
        placement: Placement,
        builds: Builds,
        info: KernelInfo,
        verify: bool,
    ) -> None:
        engine, digest = analysis.analyst.engine, analysis.program.digest
        self._analysis = analysis
        self.name = info.name
        self._engine = engine
        self._placement = placement
        self._builds = builds
        self._info = info
        self._key = kernel_key(digest, info.name)
        self._signature = Signature(engine, info)
        self._verified: set[str] | None = set() if verify else None
        self._suits_express = Express.suits(self._signature) and not verify
        self._tuned: Tuned | None = None
        self._grids: FIFOCache[Any, Grid] = FIFOCache(_CACHED_GRIDS)
        self._smallest_buffer_limit = min(s.max_buffer for s in engine.stations.values())

    def __call__(
        self,
        global_size: Any,
        local_size: Any,
        *args: Any,
        device: Selection = None,
        priority: int = 0,
        global_offset: Any = None,
        key: object = None,
        **unknown: Any,
    ) -> JobFuture:
        """Submit a launch and return at once.

        `local_size` is None, a tuple, or a function from a `Device` to either. `key` labels
        the input where the time depends on its contents. Higher `priority` goes first.
        """
        if unknown:
            raise self._unknown_keywords(unknown)
        grid = self._grid(global_size, local_size, global_offset)
        express, placement = grid.express, self._placement
        if (
            express is not None
            and key is None
            and priority == 0
            and express.selected == placement.select(device)
            and placement.permits(express.device)
            and self._engine.thread.outer is None
        ):
            quick: JobFuture | None = express.launch(args, self._launch)
            if quick is not None:
                return quick
        task = self._launch(grid, args, device, priority, key)
        if not grid.items:
            return self._engine.submit(HostTask(self._engine, self.name, [], lambda: None))
        if self._analysis.wanted and self._engine.thread.outer is None:
            self._analysis.consider(task, asked=False)
        foreign = task.bound.foreign
        if self._suits_express and key is None and not task.borrowed:
            task.when_tiny, task.tiny = self._open_express, grid.was_tiny
        future = self._engine.submit(task)
        # Nothing tracks later uses of a PyOpenCL array, so it must be whole when we return.
        for array, copy in foreign:
            future.result()
            array.set(copy)
        return future

    def predict(
        self,
        global_size: Any,
        local_size: Any,
        *args: Any,
        global_offset: Any = None,
        key: object = None,
    ) -> dict[str, Prediction]:
        """For each device that can take it, this launch's time with its data where it is now."""
        task = self._launch(self._grid(global_size, local_size, global_offset), args, key=key)
        if self._analysis.wanted:
            self._analysis.consider(task, asked=True)
        engine = self._engine
        with engine.lock:
            able = [
                id for id in task.allowed if id not in task.left_out and id not in engine.set_aside
            ]
            return {
                id: engine.broker.price(
                    task.work, engine.stations[id].device, task.option(id)
                ).prediction
                for id in able
                if id not in task.ways.get(id, task).builds.results or task.fits(id)
            }

    def tune(
        self,
        global_size: Any,
        local_size: Any,
        *args: Any,
        budget_seconds: float = 30.0,
        device: Selection = None,
        key: object = None,
        **space: Any,
    ) -> "Tuning":
        """Search for a faster form of this launch. Later launches, in any process, use it.

        It runs on copies of the arrays, in a child process. Calling it again goes on from there.

        Args:
            budget_seconds: For all devices together.
            params: Macros, each with a list of values.
            constraints: Conditions on those and the scalars, such as `"T * W <= 256"`.
            shape: A function from a dict of the macros to the global and local size.
            search: What else to vary, among `"local"`, `"coarsen"` and `"stage"`.
        """
        from hetsched.runtime import tuning

        with tuning.timed_progress(budget_seconds) as step:
            tuner = self._tuner((global_size, local_size, *args), device, key, space)
            return tuner.tune(budget_seconds, step)

    def tune_range(
        self,
        launch: Callable[[int], Sequence[Any]],
        low: int,
        high: int,
        *,
        budget_seconds: float = 60.0,
        device: Selection = None,
        **space: Any,
    ) -> dict[str, list[tuple[int, str]]]:
        """Tune `launch(n)`, a tuple of sizes and arguments, for `n` from `low` to `high`.

        Returns, for each device, the variants with the `n` from which each is the best.
        """
        from hetsched.runtime import tuning

        with tuning.timed_progress(budget_seconds) as step:
            return tuning.tune_range(
                lambda n: self._tuner(launch(n), device, None, space),
                low,
                high,
                budget_seconds,
                step,
            )

    def add_alternative(self, other: "Kernel", shape: Callable[..., Any] | None = None) -> None:
        """Offer `tune` a hand-written kernel that gives the same results from the same arguments.

        `shape(global_size, local_size)` returns its own pair, or None where it is not legal.
        Add it again in each process that is to use it.
        """
        from hetsched.runtime.tuned import Alternative

        if not isinstance(other, Kernel) or not other._info.takes_the_arguments_of(self._info):
            raise ArgumentError(
                f"An alternative must take the arguments of {self!r} and write no others, unlike "
                f"{other!r}."
            )
        tuned = self._variants()
        tuned.alternatives[f"{other.name} {other._key}"] = Alternative(
            other._analysis.program, other.name, shape
        )
        tuned.learn([])

    def _variants(self) -> "Tuned":
        from hetsched.runtime.tuned import Tuned

        if self._tuned is None:
            self._tuned = Tuned(
                self._engine, self._analysis.program, self.name, self._builds, self._builds.cache
            )
        return self._tuned

    def _tuner(
        self, call: Sequence[Any], device: Selection, key: object, space: dict[str, Any]
    ) -> "LaunchTuner":
        from hetsched.runtime.kernel_tuning import checked_request, kernel_tuner

        global_size, local_size, *args = call
        self._grids.clear()  # and with them any standing decision for the old form
        launch = self._launch(self._grid(global_size, local_size, None), args, device, 0, key)
        store = Store(self._builds.cache.parent)
        return kernel_tuner(
            launch, self._analysis, self._variants(), checked_request(self.name, **space), store
        )

    def __repr__(self) -> str:
        params = ", ".join(f"{param.type} {param.name}" for param in self._info.params)
        return f"<hetsched.Kernel {self.name}({params})>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise missing_attribute("A kernel", name)

    def _open_express(self, launch: Launch, grant: Grant) -> None:
        launch.grid.express = Express(launch, grant, self._signature, self._analysis)

    def _launch(
        self,
        grid: Grid,
        args: Sequence[Any],
        device: Selection = None,
        priority: int = 0,
        key: object = None,
    ) -> Launch:
        engine = self._engine
        bound = self._signature.bind(args)
        label = "" if key is None else checked_key(key)
        work = Work(
            self._key,
            self.name,
            grid.items,
            bound.nbytes,
            bound.trips,
            bound.scalars,
            grid.global_size,
            grid.shared_local,
            label,
        )
        priority = priority if priority == 0 else checked_priority(priority)
        if self._verified is None:
            task = Launch(engine, self._info, self._builds, grid, bound, work, priority)
        else:
            task = VerifiedLaunch(engine, self._info, self._builds, grid, bound, work, priority)
            task.verified = self._verified
        task.left_out = grid.left_out
        task.future._launch = (
            self._analysis,
            grid,
            work,
            [v for v in bound.values if type(v) is bytes],
        )
        self._placement.restrict(task, self._placement.select(device))
        if bound.nbytes > self._smallest_buffer_limit or not bound.plain:
            for station in engine.stations.values():
                if why := arguments_misfit(station, bound):
                    task.leave_out(station.id, why)
        if task.left_out and all(id in task.left_out for id in task.allowed):
            raise task.no_device()
        if self._tuned is not None and self._verified is None and grid.items:
            task.ways = self._tuned.ways_for(task)
        return task

    def _grid(self, global_size: Any, local_size: Any, offset: Any) -> Grid:
        if self._engine.refusal:
            raise UsageError(self._engine.refusal)
        try:
            return self._grids[global_size, local_size, offset]
        except (KeyError, TypeError):
            pass
        stations = list(self._engine.stations.values())
        grid = Grid(self._info, stations, global_size, local_size, offset)
        # A function's answer may change, so it is asked at every launch.
        local = (
            tuple(grid.local_sizes.items()) if callable(local_size) else grid.shared_local or None
        )
        with self._engine.lock:
            return self._grids.setdefault((grid.global_size, local, grid.offset), grid)

    def _unknown_keywords(self, unknown: dict[str, Any]) -> ArgumentError:
        name = next(iter(unknown))
        advice = {
            "wait_for": "Leave it out: launches that share memory are ordered for you.",
            "g_times_l": "Multiply the global size by the local size instead.",
            "allow_empty_ndrange": "Leave it out: empty ranges are always allowed.",
        }.get(name, "Pass the kernel's arguments by position.")
        return ArgumentError(
            f"A launch of {self.name} takes device=, priority=, global_offset= and key=, "
            f"not {name}=. {advice}"
        )
