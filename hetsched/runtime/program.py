"""A program and its kernels, as the caller sees them."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hetsched.core.values import Prediction
from hetsched.errors import ArgumentError, BuildError, UnknownKernelError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.jobs.placement import Placement
from hetsched.execution.launches.builds import Builds
from hetsched.history.store import Store
from hetsched.kernel.info import KernelInfo, ProgramInfo, kernel_key
from hetsched.opencl.advice import instead_of, missing_attribute
from hetsched.opencl.selectors import Selection
from hetsched.profiling.analyst import Analyst, KernelAnalysis
from hetsched.runtime.future import JobFuture
from hetsched.runtime.launcher import Launcher

if TYPE_CHECKING:
    from hetsched.routines.tuning import LaunchTuner, Tuning
    from hetsched.runtime.tuned import Tuned


class Program:
    """Made by `Runtime.program`. Its kernels are its attributes; `program["name"]` works too."""

    def __init__(
        self,
        analyst: Analyst,
        placement: Placement,
        info: ProgramInfo,
        cache: Path,
        verify: bool,
        split: bool,
    ) -> None:
        engine = analyst.engine
        builds = Builds(engine, info.source, info.kernels, cache)
        if info.errors or not info.kernels:
            _ask_the_drivers(engine, builds, info)
        self._kernels = {
            name: Kernel(
                KernelAnalysis(analyst, info, kernel, builds),
                placement,
                builds,
                kernel,
                verify,
                split,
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


def _ask_the_drivers(engine: Engine, builds: Builds, info: ProgramInfo) -> None:
    """Our parser rejects the source, but a vendor's compiler may know better."""
    builds.start(ids := [id for id in engine.devices if id not in engine.set_aside])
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
        split: bool,
    ) -> None:
        self.name = info.name
        self._key = kernel_key(analysis.program.digest, info.name)
        self._launcher = Launcher(analysis, placement, builds, info, self._key, verify, split)
        self._submit = self._launcher.submit
        self._engine, self._analysis = self._launcher.engine, analysis
        self._builds, self._info = builds, info

    def __call__(
        self,
        global_size: Any,
        local_size: Any,
        *args: Any,
        device: Selection = None,
        priority: int = 0,
        global_offset: Any = None,
        key: object = None,
        split: bool | None = None,
        deadline: float | timedelta | datetime | None = None,
        **unknown: Any,
    ) -> JobFuture:
        """Submit a launch and return at once.

        `local_size` is None, a tuple, or a function from a `Device` to either. `key` labels
        the input where the time depends on its contents. Higher `priority` goes first.
        A launch is split between devices when that pays; `split` forces or forbids it.
        `deadline` is when it should have ended: seconds from now, or a `datetime`.
        """
        if unknown:
            raise self._unknown_keywords(unknown)
        return self._submit(
            global_size, local_size, global_offset, args, device, priority, key, split, deadline
        )

    def predict(
        self,
        global_size: Any,
        local_size: Any,
        *args: Any,
        global_offset: Any = None,
        key: object = None,
    ) -> dict[str, Prediction]:
        """For each device that can take it, this launch's time with its data where it is now."""
        task = self._launcher.launch(global_size, local_size, global_offset, args, None, key)
        if self._analysis.wanted:
            self._analysis.consider(task, asked=True)
        engine = self._engine
        with engine.lock:
            able = [
                id for id in task.allowed if id not in task.left_out and id not in engine.set_aside
            ]
            return {
                id: engine.broker.price(
                    task.work, engine.devices[id].device, task.option(id)
                ).prediction
                for id in able
                if id not in task.variants.get(id, task).builds.results or task.fits(id)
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
        from hetsched.routines import tuning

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
        from hetsched.routines import tuning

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

        if self._launcher.tuned is None:
            self._launcher.tuned = Tuned(
                self._engine, self._analysis.program, self.name, self._builds, self._builds.cache
            )
        return self._launcher.tuned

    def _tuner(
        self, call: Sequence[Any], device: Selection, key: object, space: dict[str, Any]
    ) -> "LaunchTuner":
        from hetsched.runtime.kernel_tuning import checked_request, kernel_tuner

        global_size, local_size, *args = call
        launch = self._launcher.launch(global_size, local_size, None, tuple(args), device, key)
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

    def _unknown_keywords(self, unknown: dict[str, Any]) -> ArgumentError:
        name = next(iter(unknown))
        advice = {
            "wait_for": "Leave it out: launches that share memory are ordered for you.",
            "g_times_l": "Multiply the global size by the local size instead.",
            "allow_empty_ndrange": "Leave it out: empty ranges are always allowed.",
        }.get(name, "Pass the kernel's arguments by position.")
        return ArgumentError(
            f"A launch of {self.name} takes device=, priority=, global_offset=, key=, "
            f"split= and deadline=, not {name}=. {advice}"
        )
