"""`tune` and `tune_range`: the tuner, on a launch's own arguments."""

import contextlib
import itertools
import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hetsched.child import Child
from hetsched.core.jobs import Grant
from hetsched.errors import HetschedWarning, HistoryError, UsageError
from hetsched.execution.engine.engine import Engine
from hetsched.execution.functions.call import Call
from hetsched.execution.launches.launch import Launch
from hetsched.history.records import Shape as Timing
from hetsched.history.store import Store
from hetsched.history.summary import device_label
from hetsched.history.tunings import Trial
from hetsched.progress import Step, progress
from hetsched.routines.copies import copies_of
from hetsched.routines.trials import Trials
from hetsched.tuning.bench import Bench
from hetsched.tuning.orders import Measurement, Setup
from hetsched.tuning.space import Candidate, Space
from hetsched.tuning.tuner import Tuner
from hetsched.variants.forms import Form
from hetsched.variants.plans import Plan
from hetsched.variants.printing import tidy

_FINEST = 1.2
"""Sizes that are closer than this are not bisected."""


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


class _Turn(Call):
    """Holds a device for one measurement, and leaves no trace in the history."""

    def note_run(
        self, grant: Grant, start: float, end: float, times: tuple[float, float, float], moved: int
    ) -> None:
        self.ended = end


class LaunchTuner:
    """Its copies of the arguments are those at the moment that it is made."""

    def __init__(
        self,
        launch: Launch,
        space_on: Callable[[str, Sequence[Any]], Space],
        tuned: Trials,
        store: Store,
        constraints: tuple[str, ...] = (),
        passed: Callable[[str, Form], None] = lambda *_: None,
    ) -> None:
        if not launch.work.items:
            raise UsageError(f"A launch of {launch.name} without work-items cannot be tuned.")
        self._launch, self._space_on, self._tuned, self._store = launch, space_on, tuned, store
        self._constraints, self._passed = constraints, passed
        engine = launch.context
        assert isinstance(engine, Engine)
        self._engine = engine
        if engine.thread.outer is None:
            engine.wait()
        self._args = copies_of(launch, lambda at, use: np.asarray(launch.bound.array(at, use)))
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
        launch, tuned, device = self._launch, self._tuned, self._engine.devices[id].device
        space = self._space_on(id, self._args)
        original = space.forms[0]
        earlier = {
            t.form: Measurement(*t[3:6])
            for t in tuned.trials.values()
            if (t.work, t.device) == (launch.work, device.key)
        }

        def keep(form: Form, result: Measurement) -> None:
            constraints = self._constraints if form.macros else ()
            tuned.learn(trials := [Trial(launch.work, device.key, form, *result, constraints)])
            self._save(partial(self._store.add_trials, trials))
            gain = tuner.results[original].seconds / tuner.results[tuner.best].seconds
            step(f"{id}: {len(tuner.results)} of {len(space.forms)} tried, {gain:.2f}x so far")

        def measure(candidate: Candidate | Plan, patience: float, best: float) -> Measurement:
            return self._in_turn(id, lambda: bench.measure(candidate, patience, best))

        def check(form: Form, patience: float) -> Measurement:
            pair = space.candidate(original), space.candidate(form)
            result = self._in_turn(id, lambda: bench.on_random_data(*pair, patience))
            if result.status == "ok" and form not in earlier:  # else it ran on other arguments
                self._passed(id, form)
            return result

        with Child() as child:
            setup = Setup(device_label(device.key), str(self._store.path.parent), self._args)
            bench, tuner = Bench(setup, child), Tuner(space, measure, earlier, keep, check)
            tuner.run(
                budget,
                [
                    *tuned.selector(device.key).winners(),
                    *(form for form in space.forms if form.alternative),
                ],
            )
        self._remember(
            device.key, {form: tuner.results[form].seconds for form in (original, tuner.best)}
        )
        return _summary(id, space, tuner)

    def _in_turn(self, id: str, action: Callable[[], Measurement]) -> Measurement:
        engine = self._engine
        turn = _Turn(engine, lambda _: action(), None, (), {}, (), 0)
        turn.describe(None, "")
        turn.name = f"tuning {self._launch.name}"
        turn.work, turn.allowed = turn.work._replace(name=turn.name), (id,)
        result: Measurement = engine.complete(turn)
        return result

    def _remember(self, key: str, times: dict[Form, float]) -> None:
        """So that the first launch after tuning is predicted from a measurement."""
        engine, work = self._engine, self._launch.work
        timings = [
            Timing(work, str(form)[:250], key, 1, [seconds], time.time())
            for form, seconds in times.items()
        ]
        self._save(partial(self._store.merge, timings))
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
            if b >= max(_FINEST * a, a + 2 * low) and _variants(found[a]) != _variants(found[b])
        ]
        if not gaps:
            break
        ratio, start = max(gaps)
        if ratio >= 4:
            middle = start << int(math.log2(ratio)) // 2
        else:  # a multiple of as large a power of two as possible, so that forms stay legal
            unit = low << int(math.log2(max(start * (ratio - 1) / 2 / low, 1)))
            middle = (start // unit + 1) * unit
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


def _summary(id: str, space: Space, tuner: Tuner) -> DeviceTuning:
    candidate = space.candidate(best := tuner.best)
    if isinstance(candidate, Plan):
        (kernel, shape, _), text, flags = candidate.steps[0], candidate.text, list[str]()
    else:
        program, kernel, shape = candidate
        text, flags = tidy(program.text.decode()), list(program.source.options)
    return DeviceTuning(
        id,
        str(best),
        tuner.results[best].seconds,
        tuner.results[space.forms[0]].seconds,
        kernel,
        shape.global_size,
        shape.local_size or None,
        tuple(word for word in flags if not word.startswith(("-D", "-I", "-U"))),
        len(space.forms),
        [{"variant": str(form)} | result._asdict() for form, result in tuner.results.items()],
        space.refusals,
        text,
    )
