"""What loops, streams and stencils share: a call becomes one job, in the form that suits it."""

import hashlib
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from hetsched.core.values import Work
from hetsched.errors import ArgumentError, UsageError, VariantError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.jobs.placement import Placement, checked_priority
from hetsched.execution.jobs.tasks import HostTask, Task
from hetsched.execution.launches.bound import Bound
from hetsched.execution.launches.builds import Builds
from hetsched.execution.launches.grid import Grid, arguments_misfit
from hetsched.execution.launches.launch import Variant
from hetsched.execution.launches.planned import PlannedLaunch, Scratch
from hetsched.history.store import Store
from hetsched.kernel.info import KernelInfo, Param
from hetsched.kernel.source import load_source
from hetsched.kernel.types import holds_double
from hetsched.memory.array import Array
from hetsched.memory.scalars import shown
from hetsched.opencl.selectors import Selection
from hetsched.predict import catalogue
from hetsched.predict.priors import Prior
from hetsched.predict.profiles import Profile
from hetsched.routines import tuning
from hetsched.routines.trials import Trials
from hetsched.tuning.generated_space import GeneratedSpace
from hetsched.variants.forms import Form
from hetsched.variants.plans import Generator, Plan, Target

_REMEMBERED = 64
_REACH = 4.0
"""Further than this factor from any tuned shape, the model knows better."""
_MODEL_SIGMA = 0.8
_FORMS_FOR_CUDA = 32
"""A grid that is too tall for CUDA in one form may fit in another. Each try takes a parse."""


class Problem(NamedTuple):
    """One call, checked."""

    params: Sequence[Param]
    args: Sequence[Any]
    identity: str
    """With the sizes, all that the generated code depends on."""
    sizes: tuple[int, ...]
    items: float
    """Useful work. With none, nothing runs."""
    generator: Callable[[], Generator]
    outcome: Callable[[], Any] | None = None
    doubles: bool = False
    """It needs them whatever its parameters are."""
    fixed: tuple[str, ...] = ()
    """The parameters whose values are the `sizes`."""


@dataclass(frozen=True)
class Generated:
    """The code that a call would run on one device."""

    device: str
    variant: str
    predicted_seconds: float
    """By the model alone."""
    redundancy: float
    """Work done over useful work."""
    launches: list[dict[str, Any]] = field(repr=False)
    source: str = field(repr=False)
    notes: tuple[str, ...] = ()
    """What must run in order on one work-item, and why."""


class Launcher(NamedTuple):
    """What a routine needs of its runtime."""

    engine: Engine
    placement: Placement
    cache: Path
    profile: Callable[[str], Profile]
    bind: Callable[[KernelInfo, Sequence[Any]], Bound]
    submit: Callable[[Task], Future[Any]]


class Routine:
    def __init__(self, launcher: Launcher, name: str) -> None:
        self.name = name
        self._launcher = launcher
        self._engine, self._placement, self._cache = launcher[:3]
        self._scratch = Scratch()
        self._trials: dict[str, Trials] = {}
        self._remembered: LRUCache[Hashable, Any] = LRUCache(_REMEMBERED)
        self._lock = threading.RLock()

    def _problem(self, args: Sequence[Any], named: dict[str, Any]) -> Problem:
        raise NotImplementedError

    def __call__(
        self,
        /,
        *args: Any,
        device: Selection = None,
        priority: int = 0,
        variant: str | None = None,
        **named: Any,
    ) -> Future[Any]:
        """Submit the call as one job, and return at once. `variant` forces a form."""
        problem = self._checked(args, named)
        if not problem.items:
            self._launcher.bind(self._info(problem), problem.args)
            nothing = problem.outcome or (lambda: None)
            task: Task = HostTask(self._engine, self.name, [], nothing)
        else:
            task = self._launch(problem, device, priority, variant)
        return self._launcher.submit(task)

    def tune(
        self, /, *args: Any, budget_seconds: float = 30.0, device: Selection = None, **named: Any
    ) -> tuning.Tuning:
        """Search this call's forms, on copies of its arrays. Later calls like it use the winner."""
        with tuning.timed_progress(budget_seconds) as step:
            return self._tuner(args, named, device).tune(budget_seconds, step)

    def tune_range(
        self,
        call: Callable[[int], Sequence[Any]],
        low: int,
        high: int,
        *,
        budget_seconds: float = 60.0,
        device: Selection = None,
        **named: Any,
    ) -> dict[str, list[tuple[int, str]]]:
        """As `Kernel.tune_range`. `call(n)` gives the arguments."""
        with tuning.timed_progress(budget_seconds) as step:
            return tuning.tune_range(
                lambda n: self._tuner(call(n), named, device), low, high, budget_seconds, step
            )

    def variants(self, /, *args: Any, device: Selection = None, **named: Any) -> list[str]:
        """The names of this call's forms on one device, the model's favourite first."""
        problem = self._workable(args, named)
        return list(map(str, self._space(problem, self._one(device)).forms))

    def generate(
        self,
        /,
        *args: Any,
        device: Selection = None,
        variant: str | None = None,
        language: str = "opencl",
        **named: Any,
    ) -> Generated:
        """The code for this call on one device, or on a shipped profile such as `"gtx-980"`.

        With `language="cuda"`, for a GPU, its `source` also has a host function that launches it.
        """
        if language not in ("opencl", "cuda"):
            raise UsageError(f"The language is 'opencl' or 'cuda', not {shown(language)}.")
        problem, id = self._workable(args, named), self._one(device)
        space, form = self._space(problem, id), self._form(problem, id, variant)
        source = space.candidate(form).text
        if language == "cuda":
            if self._target(id).is_cpu:
                raise UsageError(f"CUDA is for a card, and {id} is a CPU. Name one, such as h100.")
            others = space.forms if variant is None else []
            form, source = self._in_cuda(problem, space, [form, *others])
        plan, names = space.candidate(form), [param.name for param in problem.params]
        names += [f"scratch{i}[{nbytes} bytes]" for i, nbytes in enumerate(plan.scratch)]
        launches = [
            {
                "kernel": kernel,
                "global_size": shape.global_size,
                "local_size": shape.local_size or None,
                "args": [
                    names[a] if isinstance(a, int) else int(np.frombuffer(a, f"i{len(a)}")[0])
                    for a in values
                ],
            }
            for kernel, shape, values in plan.steps
        ]
        seconds = space.predicted_seconds(form)
        return Generated(id, str(form), seconds, plan.redundancy, launches, source, plan.notes)

    def _in_cuda(
        self, problem: Problem, space: GeneratedSpace, forms: list[Form]
    ) -> tuple[Form, str]:
        """The first of these that is within CUDA's limits."""
        from hetsched.variants.cuda_host import cuda_file  # loads libclang

        pairs = zip(problem.params, problem.args, strict=True)
        sizes = {p.name: arg.shape for p, arg in pairs if p.is_memory}
        sizes |= dict(zip(problem.fixed, problem.sizes, strict=False))
        errors = []
        for form in forms[:_FORMS_FOR_CUDA]:
            try:
                return form, cuda_file(space.candidate(form), self.name, problem.params, sizes)
            except VariantError as error:
                errors.append(error)
        raise errors[0]

    def __repr__(self) -> str:
        return f"<hetsched.{type(self).__name__} {self.name}>"

    # From a call to a job

    def _checked(self, args: Sequence[Any], named: Mapping[str, Any]) -> Problem:
        if self._engine.refusal:
            raise UsageError(self._engine.refusal)
        problem = self._problem(args, dict(named))
        arrays = [(p, a) for p, a in zip(problem.params, problem.args, strict=True) if p.is_memory]
        for (p, a), (q, b) in itertools.combinations(arrays, 2):
            if (p.written or q.written) and _overlap(a, b):
                raise ArgumentError(
                    f"'{p.name}' and '{q.name}' alias: they share memory, and {self.name} writes "
                    "one of them. Pass a copy."
                )
        return problem

    def _workable(self, args: Sequence[Any], named: Mapping[str, Any]) -> Problem:
        if not (problem := self._checked(args, named)).items:
            raise UsageError(f"This call of {self.name} has nothing to do, so it has no variants.")
        return problem

    def _info(self, problem: Problem) -> KernelInfo:
        doubles = problem.doubles or any(holds_double(param.type) for param in problem.params)
        return KernelInfo(self.name, tuple(problem.params), doubles, False, lambda: 0)

    def _work(self, problem: Problem) -> Work:
        kernel = hashlib.sha256(problem.identity.encode()).hexdigest()[:16]
        nbytes = sum(a.nbytes for a in problem.args if isinstance(a, Array | np.ndarray))
        return Work(kernel, self.name, float(problem.items), nbytes, global_size=problem.sizes)

    def _launch(
        self, problem: Problem, device: Selection, priority: int, variant: str | None
    ) -> PlannedLaunch:
        engine, info, work = self._engine, self._info(problem), self._work(problem)
        bound = self._launcher.bind(info, problem.args)
        allowed = self._placement.select(device)
        planned = {id: self._planned(problem, info, id, variant) for id in allowed}
        first = planned[allowed[0]][1]
        task = PlannedLaunch(engine, info, first.builds, first.grid, bound, work)
        task.pipelined = task.eager = False  # enqueueing thousands would hold up the caller
        task.priority = checked_priority(priority)
        task.plans = {id: plan for id, (plan, _) in planned.items()}
        task.variants = {id: own for id, (_, own) in planned.items()}
        task.scratch, task.outcome = self._scratch, problem.outcome
        self._placement.restrict(task, allowed)
        for id, (plan, own) in planned.items():
            target = engine.devices[id]
            why = own.grid.left_out.get(id) or arguments_misfit(target, bound, plan.scratch)
            if why:
                task.leave_out(id, why)
        if all(id in task.left_out for id in allowed):
            raise task.no_device()
        return task

    def _tuner(
        self, args: Sequence[Any], named: Mapping[str, Any], device: Selection
    ) -> tuning.LaunchTuner:
        problem = self._workable(args, named)
        launch = self._launch(problem, device, 0, None)
        return tuning.LaunchTuner(
            launch,
            lambda id, _: self._space(problem, id),
            self._known(launch.work.kernel),
            Store(self._cache.parent),
        )

    def _one(self, device: Selection) -> str:
        if isinstance(device, str) and device in catalogue.shipped_names():
            return device
        return self._placement.select(device)[0]

    def _target(self, id: str) -> Target:
        if (target := self._engine.devices.get(id)) is None:
            return Target.of_profile(catalogue.shipped(id))
        facts, width = target.driver.facts, target.driver.vector_bytes()
        max_group = min(facts.max_group, target.driver.max_group)
        return Target(self._launcher.profile(id), max_group, facts.local_memory, width)

    def _space(self, problem: Problem, id: str) -> GeneratedSpace:
        generator = self._cached((problem.identity, problem.sizes), problem.generator)
        space: GeneratedSpace = self._cached(
            (generator, id), lambda: GeneratedSpace(generator, self._target(id))
        )
        return space

    def _form(self, problem: Problem, id: str, variant: str | None) -> Form:
        space, work = self._space(problem, id), self._work(problem)
        if variant is not None:
            return space.named(variant)
        if id not in self._engine.devices:
            return space.forms[0]
        selector = self._known(work.kernel).selector(self._engine.devices[id].device.key)
        form: Form = self._cached(
            (selector, space, work),
            lambda: selector.choose(work, {}, space.__contains__, space.forms[0], _REACH),
        )
        return form

    def _planned(
        self, problem: Problem, info: KernelInfo, id: str, variant: str | None
    ) -> tuple[Plan, Variant]:
        engine, target, work = self._engine, self._engine.devices[id], self._work(problem)
        space, form = self._space(problem, id), self._form(problem, id, variant)

        def make() -> tuple[Plan, Variant]:
            plan = space.candidate(form)
            builds = self._cached(
                (plan.text, *plan.kernels),
                lambda: Builds(engine, load_source(plan.text), plan.kernels, self._cache),
            )
            self._known(work.kernel)
            prior = Prior(space.predicted_seconds(form), _MODEL_SIGMA, "model")
            with engine.lock:
                engine.broker.expect(work, target.device.key, prior)
            return plan, Variant(
                str(form)[:250], self.name, builds, Grid(info, [target], (1,), None, None)
            )

        planned: tuple[Plan, Variant] = self._cached((space, form), make)
        return planned

    def _known(self, kernel: str) -> Trials:
        """The first time, this takes up what earlier processes measured."""
        with self._lock:
            if kernel not in self._trials:
                broker, trials = self._engine.broker, Trials()
                trials.learn(broker.recorder.trials([kernel]))
                shapes = broker.read_history([kernel])
                with self._engine.lock:
                    broker.restore(shapes)
                self._trials[kernel] = trials
            return self._trials[kernel]

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key not in self._remembered:
                self._remembered[key] = make()
            return self._remembered[key]


def by_name(
    what: str,
    names: Sequence[str],
    args: Sequence[Any],
    named: Mapping[str, Any],
    optional: Sequence[str] = (),
) -> dict[str, Any]:
    """Arguments by position or by name, as Python would take them."""
    takes = f"{what} takes {', '.join(names)}"
    if len(args) > len(names):
        raise ArgumentError(f"{takes}, but {len(args)} arguments were given.")
    given = dict(zip(names, args, strict=False))
    for name, value in named.items():
        if name in given or name not in (*names, *optional):
            raise ArgumentError(
                f"{takes}; '{name}' is {'given twice' if name in given else 'an unknown name'}."
            )
        given[name] = value
    if missing := [name for name in names if name not in given]:
        raise ArgumentError(f"{takes}; the name '{missing[0]}' has no value. Pass {missing[0]}=.")
    return given


def checked_array(name: str, value: Any) -> Array | np.ndarray:
    if not isinstance(value, Array | np.ndarray) or np.ma.isMaskedArray(value):
        raise ArgumentError(f"'{name}' needs a plain NumPy or managed array, not {shown(value)}.")
    return value


def _overlap(a: Array | np.ndarray, b: Array | np.ndarray) -> bool:
    if isinstance(a, Array) and isinstance(b, Array):
        p, q = a._region, b._region
        return a._storage is b._storage and p.lo < q.hi and q.lo < p.hi
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
