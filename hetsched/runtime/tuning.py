"""`Kernel.tune` and `Kernel.tune_range`: the tuner, on a launch's own arguments."""

import contextlib
import itertools
import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from hetsched.core.jobs import Grant
from hetsched.core.values import Work
from hetsched.errors import HetschedWarning, HistoryError, UsageError
from hetsched.history.records import Shape as Timing
from hetsched.history.store import Store
from hetsched.history.summary import device_label
from hetsched.history.tunings import Trial
from hetsched.kernel.counting import Memory, Subject
from hetsched.kernel.types import Pointer, Vector
from hetsched.opencl.values import LocalMemory
from hetsched.progress import Step, progress
from hetsched.runtime.analyst import KernelAnalysis
from hetsched.runtime.arguments import EMPTY
from hetsched.runtime.call import Call
from hetsched.runtime.dtypes import scalar_dtype
from hetsched.runtime.launch import Launch
from hetsched.runtime.operands import Borrowed, aligned_copy, as_bytes
from hetsched.runtime.sizes import checked_global
from hetsched.runtime.tuned import Tuned, scalars_of
from hetsched.tuning.bench import Bench, Buffer, Measurement, Setup
from hetsched.tuning.kernel_space import KINDS, KernelSpace, Request
from hetsched.tuning.space import Candidate
from hetsched.tuning.tuner import Tuner
from hetsched.variants.forms import Form, Shape
from hetsched.variants.printing import tidy

_POISON = 0x5B


@dataclass(frozen=True)
class DeviceTuning:
    """`variant` is empty where nothing beat the kernel as written."""

    device: str
    variant: str
    seconds: float
    original_seconds: float
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    options: tuple[str, ...]
    space: int
    trials: list[dict[str, Any]] = field(repr=False)
    refusals: list[str] = field(repr=False)
    source: str = field(repr=False)

    @property
    def speedup(self) -> float:
        return self.original_seconds / self.seconds


@dataclass(frozen=True)
class Tuning:
    devices: dict[str, DeviceTuning]

    @property
    def best(self) -> DeviceTuning:
        return min(self.devices.values(), key=lambda result: result.seconds)

    @property
    def speedup(self) -> float:
        """Of the best tuned time over the best untuned one."""
        return min(result.original_seconds for result in self.devices.values()) / self.best.seconds


@contextlib.contextmanager
def timed_progress(budget: Any) -> Iterator[Step]:
    if not isinstance(budget, numbers.Real) or not 0 < float(budget) < math.inf:
        raise UsageError(f"budget_seconds must be a number above zero, not {budget!r}.")
    began = time.perf_counter()
    with progress(float(budget), quiet=True, done=lambda: time.perf_counter() - began) as step:
        yield step


def checked_request(
    name: str,
    params: Mapping[str, Sequence[object]] | None = None,
    constraints: str | Sequence[str] = (),
    shape: Callable[[dict[str, object]], Any] | None = None,
    search: str | Sequence[str] = KINDS,
    **unknown: object,
) -> Request:
    if unknown:
        raise UsageError(
            "Tuning takes budget_seconds=, device=, key=, params=, constraints=, shape= and "
            f"search=, not {next(iter(unknown))}=."
        )
    conditions, kinds = ([x] if isinstance(x, str) else list(x) for x in (constraints, search))
    if not all(isinstance(condition, str) for condition in conditions):
        raise UsageError("A constraint is text, such as 'T * W <= 256', so that it can be stored.")

    def checked_shape(setting: dict[str, object]) -> Shape:
        assert shape is not None
        global_size, local_size = shape(setting)
        sizes = (
            checked_global(name, size, least=1) if size is not None else ()
            for size in (global_size, local_size)
        )
        return Shape(*sizes)

    return Request(params or {}, conditions, checked_shape if shape else None, kinds)


class _Turn(Call):
    """Holds a device for one measurement, and leaves no trace in the history."""

    def note_run(
        self, grant: Grant, work: Work, end: float, times: tuple[float, float, float], moved: int
    ) -> None:
        self.future.ended = end


class LaunchTuner:
    """Its copies of the arguments are those at the moment that it is made."""

    def __init__(
        self, launch: Launch, analysis: KernelAnalysis, tuned: Tuned, request: Request, store: Store
    ) -> None:
        if not launch.work.items:
            raise UsageError(f"A launch of {launch.name} without work-items cannot be tuned.")
        self._launch, self._analysis, self._tuned, self._store = launch, analysis, tuned, store
        self._request = replace(request, scalars=scalars_of(launch))
        self._request.settings()
        if launch.engine.thread.outer is None:
            launch.engine.wait()
        self._args = _copies(launch)
        self._warned = False
        self.devices = [
            id for id in launch.candidates() if launch.pin is None or id in launch.pin.allowed
        ]

    def tune(self, budget: float, step: Step) -> Tuning:
        """The devices share the budget. With none, only other shapes' winners are tried."""
        deadline, results = time.perf_counter() + budget, {}
        for done, id in enumerate(self.devices):
            share = max(deadline - time.perf_counter(), 0.1 * budget) / (len(self.devices) - done)
            results[id] = self._on_device(id, share if budget else 0.0, step)
        return Tuning(results)

    def _on_device(self, id: str, budget: float, step: Step) -> DeviceTuning:
        launch, tuned, device = self._launch, self._tuned, self._launch.engine.stations[id].device
        shape = Shape(launch.grid.global_size, launch.grid.local_sizes[id] or ())
        others = {
            name: c for name, other in tuned.alternatives.items() if (c := other.candidate(shape))
        }
        described = tuple(map(_described, self._args))
        subject = Subject(self._analysis.program, launch.name, *shape, described)
        space = KernelSpace(
            subject,
            replace(self._request, alternatives=others),
            device,
            self._analysis.analyst.profile(id),
        )
        if len(space.forms) < 2:
            space.refusals.append(
                f"There is nothing to search on {id}: no other form of {launch.name} divides this "
                "launch and fits the device."
            )
            if self._request.params:
                raise UsageError(space.refusals[-1])
        earlier = {
            t.form: Measurement(*t[3:6])
            for t in tuned.trials.values()
            if (t.work, t.device) == (launch.work, device.key)
        }

        def keep(form: Form, result: Measurement) -> None:
            constraints = tuple(self._request.constraints) if form.macros else ()
            tuned.learn(trials := [Trial(launch.work, device.key, form, *result, constraints)])
            self._save(partial(self._store.add_trials, trials))
            gain = tuner.results[Form()].seconds / tuner.results[tuner.best].seconds
            step(
                f"{id}: {len(tuner.results)} of {len(space.forms)} forms tried, {gain:.2f}x so far"
            )

        setup = Setup(device_label(device.key), str(self._store.path.parent), self._args)
        with contextlib.closing(Bench(setup)) as bench:
            tuner = Tuner(space, partial(self._measure, bench, id), earlier, keep)
            tuner.run(
                budget,
                [
                    *tuned.selector(device.key).winners(),
                    *(Form(alternative=name) for name in others),
                ],
            )
        self._remember(
            device.key, {form: tuner.results[form].seconds for form in (Form(), tuner.best)}
        )
        return _summary(id, space, tuner)

    def _measure(
        self, bench: Bench, id: str, candidate: Candidate, patience: float, best: float
    ) -> Measurement:
        engine = self._launch.engine
        turn = _Turn(
            engine, lambda _: bench.measure(candidate, patience, best), None, (), {}, (), 0
        )
        turn.describe(None, "")
        turn.name = f"tuning {self._launch.name}"
        turn.work, turn.allowed = turn.work._replace(name=turn.name), (id,)
        result: Measurement = engine.submit(turn).result()
        return result

    def _remember(self, key: str, times: dict[Form, float]) -> None:
        """So that the first launch after tuning is predicted from a measurement."""
        engine, work = self._launch.engine, self._launch.work
        timings = [
            Timing(work, str(form)[:250], key, 1, [seconds], time.time())
            for form, seconds in times.items()
        ]
        self._save(partial(self._store.add, (), timings))
        with engine.lock:
            engine.broker.restore(timings)

    def _save(self, write: Callable[[], object]) -> None:
        try:
            if not self._warned:
                write()
        except HistoryError as error:
            self._warned = True
            warnings.warn(
                f"{error} The results hold for this process only.", HetschedWarning, stacklevel=2
            )


def tune_range(
    tuner_at: Callable[[int], LaunchTuner], low: int, high: int, budget: float, step: Step
) -> dict[str, list[tuple[int, str]]]:
    """Tune on a logarithmic grid, try every winner everywhere, and bisect where it changes."""
    if not (isinstance(low, int) and isinstance(high, int) and 0 < low < high):
        raise UsageError(
            f"A range needs whole numbers with 0 < low < high, not {low!r} and {high!r}."
        )
    deadline, doublings = time.perf_counter() + budget, int(math.log2(high / low))
    count = min(max(doublings // 3 + 1, 2), 5)
    sizes = sorted({low << round(doublings * i / (count - 1)) for i in range(count - 1)} | {high})
    for n in sizes:
        tuner_at(n).tune(0.55 * budget / len(sizes), step)
    found = {n: tuner_at(n).tune(0.0, step) for n in sizes}
    while time.perf_counter() < deadline:
        ordered = sorted(found)
        gaps = [
            (b / a, a)
            for a, b in itertools.pairwise(ordered)
            if b >= 4 * a and _variants(found[a]) != _variants(found[b])
        ]
        if not gaps:
            break
        ratio, start = max(gaps)
        middle = start << int(math.log2(ratio)) // 2
        found[middle] = tuner_at(middle).tune(0.0, step)
    return {
        id: _changes((n, found[n].devices[id].variant) for n in sorted(found))
        for id in found[low].devices
    }


def _variants(tuning: Tuning) -> list[str]:
    return [result.variant for result in tuning.devices.values()]


def _changes(winners: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """Each variant with the size from which it is used: midway between two that were tuned."""
    result: list[tuple[int, str]] = []
    last = 0
    for n, variant in winners:
        if not result or variant != result[-1][1]:
            result.append((math.isqrt(last * n) + 1 if last else n, variant))
        last = n
    return result


def _copies(launch: Launch) -> list[Any]:
    """An output that is never read is filled with a pattern, or doing nothing could pass."""
    operands, buffers, args = dict(launch.bound.operands), {}, []
    params: Sequence[Any] = launch.info.params
    for i, (param, value) in enumerate(zip(params, launch.bound.values, strict=True)):
        if (use := operands.get(i)) is None:
            args.append(
                value.size if isinstance(value, LocalMemory) else None if value is EMPTY else value
            )
            continue
        key = use if isinstance(use, Borrowed) else (use.region, use.layout)
        if key not in buffers:
            array: Any = use.array
            aliases = [
                params[j] for j, other in operands.items() if other.array is array or other is use
            ]
            data = as_bytes(aligned_copy(np.asarray(array)))
            if not any(alias.read for alias in aliases):
                data[:] = _POISON
            target = param.type.target if isinstance(param.type, Pointer) else None
            padded = isinstance(target, Vector) and target.count == 3
            dtype = (
                scalar_dtype(target.element)
                if isinstance(target, Vector)
                else array.dtype.newbyteorder("=")
            )
            buffers[key] = Buffer(
                param.name, data, dtype, any(alias.written for alias in aliases), use.layout, padded
            )
        args.append(buffers[key])
    return args


def _described(arg: Any) -> bytes | Memory | None:
    if isinstance(arg, Buffer):
        return Memory(arg.data.nbytes, arg.data, arg.layout.shape if arg.layout else ())
    return Memory(arg) if isinstance(arg, int) else arg if isinstance(arg, bytes) else None


def _summary(id: str, space: KernelSpace, tuner: Tuner) -> DeviceTuning:
    program, kernel, (global_size, local_size) = space.candidate(best := tuner.best)
    trials = [{"variant": str(form)} | result._asdict() for form, result in tuner.results.items()]
    options = tuple(
        word for word in program.source.options if not word.startswith(("-D", "-I", "-U"))
    )
    times = (tuner.results[best].seconds, tuner.results[Form()].seconds)
    shape = (global_size, local_size or None)
    return DeviceTuning(
        id,
        str(best),
        *times,
        kernel,
        *shape,
        options,
        len(space.forms),
        trials,
        space.refusals,
        tidy(program.text.decode()),
    )
