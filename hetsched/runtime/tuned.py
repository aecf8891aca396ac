"""A kernel's tuned forms, and giving each launch the one that suits its shape."""

import contextlib
import struct
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache, cachedmethod

from hetsched.errors import HetschedError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.launches.builds import Builds
from hetsched.execution.launches.grid import Grid
from hetsched.execution.launches.launch import Launch, Variant
from hetsched.execution.launches.sizes import checked_global, checked_local
from hetsched.history.tunings import Trial
from hetsched.kernel.info import ProgramInfo
from hetsched.kernel.types import Scalar
from hetsched.memory.scalars import struct_code
from hetsched.routines.trials import Trials
from hetsched.runtime.form_checks import FormChecks
from hetsched.tuning.space import Candidate
from hetsched.variants.forms import Form, Shape
from hetsched.variants.making import program_of

_REMEMBERED = 256
_Way = tuple[Form, Candidate, Variant]


class Alternative(NamedTuple):
    program: ProgramInfo
    kernel: str
    shape: Callable[..., Any] | None

    def candidate(self, launch: Shape) -> Candidate | None:
        answer = (
            launch
            if self.shape is None
            else self.shape(launch.global_size, launch.local_size or None)
        )
        if answer is None:
            return None
        global_size = checked_global(self.kernel, answer[0], least=1)
        local_size = checked_local(self.kernel, answer[1] or None, global_size) or ()
        return Candidate(self.program, self.kernel, Shape(global_size, local_size))


def scalars_of(launch: Launch) -> dict[str, float]:
    pairs = zip(launch.info.params, launch.bound.values, strict=True)
    return {
        p.name: struct.unpack(struct_code(p.type), value)[0]
        for p, value in pairs
        if isinstance(p.type, Scalar)
    }


class Tuned(Trials):
    def __init__(
        self, engine: Engine, program: ProgramInfo, name: str, builds: Builds, cache: Path
    ) -> None:
        super().__init__()
        self._engine, self._program, self._name, self._cache = engine, program, name, cache
        self.alternatives: dict[str, Alternative] = {}
        self._builds: dict[str, Builds] = {program.digest: builds}
        self.checks = FormChecks(engine, program, program.kernels[name], cache)
        self._variants: LRUCache[object, dict[str, _Way]] = LRUCache(_REMEMBERED)
        self._lock = threading.Lock()
        self._has_constraints = False

    def learn(self, trials: Iterable[Trial]) -> None:
        super().learn(trials := list(trials))
        self._has_constraints |= any(trial.constraints for trial in trials)
        self._variants = LRUCache(_REMEMBERED)

    def variants_for(self, launch: Launch) -> dict[str, Variant]:
        """By device id, where that is not the kernel as written."""
        if launch.grid.offset is not None:
            return {}
        scalars = scalars_of(launch) if self._has_constraints else {}
        found = {}
        for id, (form, candidate, variant) in self._all_variants(launch, scalars).items():
            if (check := self.checks.of(launch, id, form, candidate)) is not None:
                found[id] = variant if check.verdict else variant._replace(check=check)
        return found

    @cachedmethod(
        lambda self: self._variants,
        lambda _, launch, scalars: (launch.work, launch.grid, *scalars.values()),
        lambda self: self._lock,
    )
    def _all_variants(self, launch: Launch, scalars: dict[str, float]) -> dict[str, _Way]:
        found = {id: self._way(launch, id, scalars) for id in self._engine.devices}
        return {id: way for id, way in found.items() if way is not None}

    def _way(self, launch: Launch, id: str, scalars: dict[str, float]) -> _Way | None:
        target, minds = self._engine.devices[id], launch.info.sees_groups
        shape = Shape(launch.grid.global_size, launch.grid.local_sizes[id] or ())

        def usable(form: Form) -> bool:
            if form.alternative:
                return form.alternative in self.alternatives and bool(
                    self.alternatives[form.alternative].candidate(shape)
                )
            return form.shape(shape, minds) is not None

        form = self.selector(target.device.key).choose(launch.work, scalars, usable)
        if form == Form() or id in launch.left_out:
            return None
        with contextlib.suppress(HetschedError):
            if form.alternative:
                candidate = self.alternatives[form.alternative].candidate(shape)
                assert candidate is not None
            else:
                candidate = Candidate(
                    program_of(form, self._program, self._name),
                    self._name,
                    form.shape(shape, minds) or shape,
                )
            program, kernel, (global_size, local_size) = candidate
            if program.digest not in self._builds:
                self._builds[program.digest] = Builds(
                    self._engine, program.source, program.kernels, self._cache
                )
            grid = Grid(program.kernels[kernel], [target], global_size, local_size or None, None)
            variant = Variant(str(form)[:250], kernel, self._builds[program.digest], grid)
            return None if grid.left_out else (form, candidate, variant)
        return None
