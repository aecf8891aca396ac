"""Gives the predictor the analytic model's view of kernels that have never run.

Counting takes milliseconds of the submitting thread, while the devices build the program.
It happens only while the history has no time for the kernel on any device.
"""

import logging
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from hetsched.core.values import Work
from hetsched.execution.engine.engine import Engine
from hetsched.execution.launches.builds import Builds
from hetsched.execution.launches.grid import Grid
from hetsched.execution.launches.launch import Launch
from hetsched.history.records import Sketched
from hetsched.kernel.counts import Counts
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.kernel.types import Image, Pointer
from hetsched.memory.operands import Borrowed, Operand, as_bytes, is_native
from hetsched.predict.correction import sketch_of
from hetsched.predict.profiles import Profile
from hetsched.predict.size_fit import distance
from hetsched.profiling.learning import CLOSING_SECONDS, Learner
from hetsched.profiling.profiles import profile_of

if TYPE_CHECKING:
    from hetsched.kernel.counting import Memory

MAX_SIZES_COUNTED = 4
"""Of one kernel's launches. The others are scaled from the nearest of these."""
_SIMILAR_SIZE = 0.7
_MAX_COPIED_BYTES = 8 << 20

log = logging.getLogger("hetsched")


class Analyst:
    """One for a runtime."""

    def __init__(self, engine: Engine, folder: Path) -> None:
        self.engine = engine
        self._folder = folder
        self._learners: dict[str, Learner] = {}
        self._lock = threading.Lock()

    def profile(self, id: str) -> Profile:
        return self._learner(id).profile

    def restore(self, kernels: Iterable[str]) -> None:
        """Take up what earlier processes counted of these kernels."""
        ids = {target.device.key: id for id, target in self.engine.devices.items()}
        for sketched in self.engine.broker.recorder.sketches(kernels):
            if sketched.device in ids:
                self._expect(ids[sketched.device], sketched)

    def teach(self, work: Work, counts: dict[str, Counts]) -> None:
        """`counts` is by device id."""
        for id, own in counts.items():
            learner = self._learner(id)
            learner.refresh()
            sketched = Sketched(work, learner.key, sketch_of(own, learner.profile))
            self.engine.broker.recorder.record_sketch(sketched)
            self._expect(id, sketched)

    def close(self) -> None:
        """Call once the history has been written."""
        patient = [learner for learner in self._learners.values() if learner.is_worth_waiting_for]
        for learner in patient:
            learner.hurry()
        deadline = monotonic() + CLOSING_SECONDS * bool(patient)
        for learner in self._learners.values():
            learner.stop(deadline)

    def _expect(self, id: str, sketched: Sketched) -> None:
        prior = self._learner(id).prior(sketched.sketch)
        with self.engine.lock:
            self.engine.broker.expect(sketched.work, sketched.device, prior)

    def _learner(self, id: str) -> Learner:
        with self._lock:
            if id not in self._learners:
                driver, recorder = self.engine.devices[id].driver, self.engine.broker.recorder
                profile = profile_of(driver, self._folder)
                self._learners[id] = Learner(driver.device, profile, self._folder, recorder)
            return self._learners[id]


class KernelAnalysis:
    """One for a kernel."""

    def __init__(
        self, analyst: Analyst, program: ProgramInfo, info: KernelInfo, builds: Builds
    ) -> None:
        self.analyst, self.program, self._info, self._builds = analyst, program, info, builds
        self.wanted = not program.errors
        """False once the kernel has run, or has proved impossible to count."""
        self._counted: dict[Work, dict[str, Counts]] = {}

    def consider(self, launch: Launch, asked: bool) -> None:
        """`asked`: the caller wants a prediction for this very size."""
        engine, work = self.analyst.engine, launch.work
        with engine.lock:
            self.wanted = not engine.broker.has_run(work.kernel)
            modelled = engine.broker.modelled(work.kernel) if self.wanted else []
        near = any(distance(work, other) < _SIMILAR_SIZE for other in modelled)
        enough = not asked and (near or len(modelled) >= MAX_SIZES_COUNTED)
        if not self.wanted or not work.items or work in modelled or enough:
            return
        if not asked:
            self._builds.start(id for id in launch.allowed if id not in launch.left_out)
        try:
            ids = [id for id in engine.devices if id not in launch.left_out]
            counts = self._count(launch.grid, _arguments(launch), ids)
            self.analyst.teach(work, counts)
        except Exception as error:  # whatever stops the analysis must not stop the launch
            log.info("%s could not be counted: %r", self._info.name, error)
            self.wanted = False
        else:
            if len(self._counted) < MAX_SIZES_COUNTED:
                self._counted[work] = counts

    def counts_of_finished(self, grid: Grid, work: Work, values: list[bytes], id: str) -> Counts:
        """Its buffers may have changed since, so only counts made at the launch can know them."""
        from hetsched.kernel.counting import Memory

        earlier = self._counted.get(work, {}).get(id)
        if earlier is not None and earlier.data_dependent:
            return earlier
        passed = iter(values)
        args = [
            Memory()
            if isinstance(p.type, Pointer | Image)
            else None
            if str(p.type) == "sampler_t"
            else next(passed)
            for p in self._info.params
        ]
        return self._count(grid, args, [id])[id]

    def _count(
        self, grid: Grid, args: list["bytes | Memory | None"], ids: list[str]
    ) -> dict[str, Counts]:
        from hetsched.kernel.counting import Subject, count_launch

        by_size, result = {}, {}
        for id in ids:
            if (local := grid.local_sizes[id] or ()) not in by_size:
                sizes = (grid.global_size, local)
                by_size[local] = count_launch(
                    Subject(self.program, self._info.name, *sizes, tuple(args), grid.offset or ())
                )
            built = self._builds.results.get(id)
            kernel = built.get(self._info.name) if isinstance(built, dict) else None
            known = kernel.registers if kernel else None
            result[id] = replace(by_size[local], registers=known) if known else by_size[local]
        return result


def _arguments(launch: Launch) -> list["bytes | Memory | None"]:
    from hetsched.kernel.counting import Memory

    operands = dict(launch.bound.operands)
    args: list[bytes | Memory | None] = []
    for i, (param, value) in enumerate(zip(launch.info.params, launch.bound.values, strict=True)):
        if (use := operands.get(i)) is not None:
            args.append(
                Memory(
                    launch.bound.args[i].nbytes,
                    _present_bytes(use),
                    use.layout.shape if use.layout else (),
                )
            )
        elif isinstance(param.type, Pointer) and value is not None:
            args.append(Memory(getattr(value, "size", 0)))
        else:
            args.append(value if isinstance(value, bytes) else None)
    return args


def _present_bytes(use: Operand) -> np.ndarray | None:
    """Only what is at hand: nothing is waited for or fetched from a device."""
    if not isinstance(use, Borrowed):
        pending = any(region.writer for region in use.storage.overlapping(use.region))
        return use.region.host if use.storage.is_on_host(use.region) and not pending else None
    if use.array.flags.c_contiguous and is_native(use.array.dtype):
        return as_bytes(use.array)
    return use.contents() if use.array.nbytes <= _MAX_COPIED_BYTES else None
