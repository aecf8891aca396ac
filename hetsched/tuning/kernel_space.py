"""The forms of one OpenCL kernel on one device: macros, coarsening, staging and local sizes."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from hetsched.core.values import Device
from hetsched.errors import HetschedError, UsageError, VariantError
from hetsched.kernel.counting import Subject, count_launch
from hetsched.kernel.registers import array_words, carried_words
from hetsched.predict import models
from hetsched.predict.occupancy import occupancy
from hetsched.predict.profiles import GpuProfile, Profile
from hetsched.tuning.space import MAX_FORMS, Candidate
from hetsched.variants import formulas
from hetsched.variants.forms import SPREAD, Form, Shape, Sizes
from hetsched.variants.making import program_of

KINDS = ("local", "coarsen", "stage")
MAX_COMBINATIONS = 100_000
_FACTORS = (1, 2, 4, 8, 16, 32)
_MOST_NODES = 4000
"""Of a coarsened kernel, whose build would otherwise take much of the budget."""
_CPU_WORDS = 256
_TILES = (16, 32, 64)
_LOCAL_SIZES: dict[int, tuple[Sizes, ...]] = {
    1: ((16,), (64,), (128,), (256,), (1024,)),
    2: ((4, 4), (8, 8), (8, 32), (16, 4), (16, 16), (32, 8), (64, 1), (64, 4), (256, 1)),
    3: ((4, 4, 4), (8, 8, 4), (16, 4, 4), (32, 4, 2), (64, 1, 1), (64, 4, 1)),
}


@dataclass(frozen=True)
class Request:
    """What the user asked to have searched."""

    params: Mapping[str, Sequence[object]] = field(default_factory=dict)
    constraints: Sequence[str] = ()
    shape: Callable[[dict[str, object]], Shape] | None = None
    kinds: Sequence[str] = KINDS
    scalars: Mapping[str, float] = field(default_factory=dict)
    """The launch's, by name, which constraints may use."""
    alternatives: Mapping[str, Candidate] = field(default_factory=dict)

    def settings(self) -> list[dict[str, object]]:
        """The combinations of the parameters that meet the constraints."""
        if unknown := [kind for kind in self.kinds if kind not in KINDS]:
            raise UsageError(f"Cannot search over {unknown[0]!r}. Choose from {', '.join(KINDS)}.")
        for name, values in self.params.items():
            if not name.isidentifier() or isinstance(values, str) or not len(values):
                raise UsageError(
                    f"The parameter {name!r} needs a macro's name and a list of values."
                )
        if (count := math.prod(map(len, self.params.values()))) > MAX_COMBINATIONS:
            raise UsageError(
                f"{count:,} combinations are over the limit of {MAX_COMBINATIONS:,}. Give fewer "
                "values."
            )
        settings = [
            dict(zip(self.params, chosen, strict=True))
            for chosen in itertools.product(*self.params.values())
        ]
        for constraint in self.constraints:
            settings = [
                s
                for s in settings
                if formulas.evaluate(constraint, {**self.scalars, **formulas.numbers(s)})
            ]
            if not settings:
                raise UsageError(
                    f"No combination of the parameters is left by the constraint {constraint!r}."
                )
        return settings


class KernelSpace:
    def __init__(
        self, subject: Subject, request: Request, device: Device, profile: Profile
    ) -> None:
        self._subject, self._request, self._device, self._profile = (
            subject,
            request,
            device,
            profile,
        )
        self._launch = Shape(subject.global_size, subject.local_size)
        module = subject.program.module
        self._kernel = module.kernels[subject.kernel]
        self.minds_group = subject.program.kernels[subject.kernel].sees_groups
        self.refusals: list[str] = []
        generated = list(self._generated())
        settings = [self._with_setting(setting) for setting in request.settings()]
        # Each setting as it is, and then as many of its other forms as there is room for.
        rng, count = random.Random(0), len(settings)
        plain, others = range(count), range(count, count * len(generated))
        picks = [i for part in (plain, others) for i in rng.sample(part, min(len(part), MAX_FORMS))]
        forms = (generated[i // count].over(settings[i % count]) for i in picks[:MAX_FORMS])
        alternatives = (Form(alternative=name) for name in request.alternatives)
        self.forms = list(dict.fromkeys([Form(), *alternatives, *filter(self._fits, forms)]))

    def coordinates(self, form: Form) -> list[float]:
        dims, macros = len(self._launch.global_size), dict(form.macros)
        chosen = [
            [*map(str, values), None].index(macros.get(name))
            for name, values in self._request.params.items()
        ]
        local = form.local or self._launch.local_size
        sizes = (*(form.factors or (1,) * dims), *(local or (32, 4, 1)[:dims]), form.tile or 4)
        return [
            *chosen,
            *map(math.log2, sizes),
            form.stride == 1,
            not local,
            bool(form.alternative),
        ]

    def candidate(self, form: Form) -> Candidate:
        if form.alternative:
            return self._request.alternatives[form.alternative]
        shape, subject = form.shape(self._launch, self.minds_group), self._subject
        if shape is None:
            raise VariantError(f"The variant {form} does not divide this launch.")
        program = program_of(form, subject.program, subject.kernel)
        theirs, ours = (p.kernels.get(subject.kernel) for p in (program, subject.program))
        if not program.errors and (
            theirs is None or ours is None or not theirs.takes_the_arguments_of(ours)
        ):
            raise VariantError(f"With {form}, the kernel takes other arguments.")
        if theirs is not None and ours is not None and theirs.why_fixed and not ours.why_fixed:
            raise VariantError(f"With {form}, {theirs.why_fixed}.")
        plain = program_of(Form(form.macros), subject.program, subject.kernel).kernels.get(
            subject.kernel
        )
        reshaped = form.factors or (form.local is not None and self._request.shape is None)
        if reshaped and plain is not None and plain.sees_groups != self.minds_group:
            raise VariantError(f"With {form}, the kernel uses its work-group differently.")
        return Candidate(program, subject.kernel, shape)

    def predicted_seconds(self, form: Form) -> float | None:
        with contextlib.suppress(HetschedError):
            program, kernel, (global_size, local_size) = self.candidate(form)
            subject = replace(
                self._subject,
                program=program,
                kernel=kernel,
                global_size=global_size,
                local_size=local_size,
            )
            return models.seconds(count_launch(subject), self._profile)
        return None

    def _with_setting(self, setting: dict[str, object]) -> Form:
        macros = tuple((name, str(value)) for name, value in setting.items())
        if self._request.shape is None or not macros:
            return Form(macros)
        global_size, local_size = self._request.shape(setting)
        if len(global_size) != len(self._launch.global_size):
            raise UsageError(f"The shape for {setting} needs as many dimensions as the launch.")
        ratios = map(Fraction, global_size, self._launch.global_size)
        return Form(macros, tuple((r.numerator, r.denominator) for r in ratios), local=local_size)

    def _generated(self) -> Iterator[Form]:
        kinds, dims = self._request.kinds, len(self._launch.global_size)
        free = "local" in kinds and not self.minds_group and self._request.shape is None
        sizes = _LOCAL_SIZES[dims] if free else ()
        locals_: list[Sizes | None] = [
            None,
            *([()] if free and self._launch.local_size else []),
            *sizes,
        ]
        staging = [size for size in sizes if min(size[:2]) >= 8 and "stage" in kinds]
        if staging and not self._possible(Form(tile=_TILES[0], local=staging[0])):
            staging = []
        for factors in self._factors() if "coarsen" in kinds else [()]:
            for stride in (1, SPREAD) if factors and factors[0] > 1 else (1,):
                yield from (Form(factors=factors, stride=stride, local=local) for local in locals_)
                for local, tile in itertools.product(
                    staging if math.prod(factors) <= 16 else (), _TILES
                ):
                    yield Form(factors=factors, stride=stride, tile=tile, local=local)

    def _factors(self) -> Iterator[Sizes]:
        dims, module = len(self._launch.global_size), self._subject.program.module
        yield ()
        options = [
            _FACTORS
            if self._possible(Form(factors=tuple(1 + (e == d) for e in range(dims))))
            else (1,)
            for d in range(dims)
        ]
        nodes = sum(1 for _ in self._kernel.body.walk())
        carried = carried_words(module, self._kernel) + array_words(module, self._kernel)
        for factors in itertools.product(*options):
            merged = math.prod(factors)
            if (
                1 < merged <= 64
                and merged * nodes <= _MOST_NODES
                and self._has_room(merged, carried)
            ):
                yield factors

    def _has_room(self, merged: int, carried: int) -> bool:
        """Whether the merged work-items' registers neither spill nor leave too few warps."""
        if not isinstance(gpu := self._profile, GpuProfile):
            return merged * carried <= _CPU_WORDS
        registers = self._subject.program.kernels[self._subject.kernel].registers + (merged - 1) * (
            carried + 1
        )
        return registers <= gpu.max_registers and occupancy(gpu, 128, registers, 0).share >= 0.2

    def _possible(self, form: Form) -> bool:
        try:
            program_of(form, self._subject.program, self._subject.kernel)
        except VariantError as error:
            self.refusals = list(dict.fromkeys([*self.refusals, str(error)]))
            return False
        return True

    def _fits(self, form: Form) -> bool:
        shape = form.shape(self._launch, self.minds_group)
        return shape is not None and math.prod(shape.local_size) <= self._device.max_work_group_size
