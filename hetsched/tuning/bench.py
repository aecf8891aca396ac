"""Timing and checking candidates in a child process, which is replaced when one crashes."""

import math

from hetsched.child import Child, ChildEnded
from hetsched.errors import HetschedError, VariantError
from hetsched.kernel.source import load_source
from hetsched.tuning import runner
from hetsched.tuning.orders import Measurement, Order, Setup
from hetsched.tuning.samples import LOWEST
from hetsched.tuning.space import Candidate
from hetsched.tuning.tuner import patience_for
from hetsched.variants.plans import Plan, Step

START_SECONDS = 120.0
BUILD_SECONDS = 30.0
ORIGINAL_SECONDS = 600.0
"""For a kernel as written, whose time at a new size is not known."""


class Bench:
    """The first candidate that runs gives the outputs that the later ones must match."""

    def __init__(self, setup: Setup, child: Child) -> None:
        self._setup, self._child, self._is_loaded = setup, child, False
        self._samples = list(range(len(LOWEST)))
        """Those that the original has not been seen to crash or hang on."""

    def measure(
        self,
        candidate: Candidate | Plan,
        patience: float,
        best: float = math.inf,
        timed: bool = True,
    ) -> Measurement:
        self._load()
        try:
            order = self._built(candidate)
            status, seconds, extra = self._child.call(
                runner.ask, "measure", order, best, timed, timeout=patience
            )
        except (ChildEnded, HetschedError) as error:
            return self._failure(error)
        if isinstance(extra, str):
            return Measurement(status, seconds, extra[:500])
        self._setup = self._setup._replace(expected=extra)
        return Measurement(status, seconds)

    def check(self, original: Candidate, candidate: Candidate) -> Measurement | None:
        """Whether a form matches on the given data and on random data; None if nothing runs."""
        if (first := self.measure(original, ORIGINAL_SECONDS, timed=False)).status != "ok":
            return None
        result = self.measure(candidate, patience := patience_for(first.seconds), timed=False)
        return (
            self.on_random_data(original, candidate, patience) if result.status == "ok" else result
        )

    def on_random_data(
        self, original: Candidate | Plan, candidate: Candidate | Plan, patience: float
    ) -> Measurement:
        """Whether it still matches the original. Data on which that fails tell nothing."""
        for sample in list(self._samples):
            self._load()
            try:
                reference = self._built(original)
                is_finite = self._child.call(
                    runner.ask, "expect", reference, sample, timeout=patience
                )
            except (ChildEnded, HetschedError):
                self._samples.remove(sample)
                continue
            try:
                order = self._built(candidate)
                if problem := self._child.call(
                    runner.ask, "compare", reference, order, sample, timeout=2 * patience
                ):
                    return Measurement("wrong", note=f"on random data, {problem}"[:500])
            except (ChildEnded, HetschedError) as error:
                return self._failure(error)
            if is_finite:
                break
        return Measurement("ok")

    def _built(self, candidate: Candidate | Plan) -> Order:
        if isinstance(candidate, Plan):
            text = load_source(candidate.text).for_driver()
            order = Order(text, (), candidate.steps, candidate.scratch)
        else:
            source, args = candidate.program.source, tuple(range(len(self._setup.args)))
            step = Step(candidate.kernel, candidate.shape, args)
            order = Order(source.for_driver(), source.options, [step], ())
        self._child.call(runner.build, order, timeout=BUILD_SECONDS)
        return order

    def _failure(self, error: Exception) -> Measurement:
        status = "failed"
        if isinstance(error, runner.AbandonedError):
            self._child.close()  # nothing else stops a kernel
            status = "timed out"
        elif isinstance(error, ChildEnded):
            status = "timed out" if error.status is None else "crashed"
        return Measurement(status, note=str(error)[:500])

    def _load(self) -> None:
        if not (self._is_loaded and self._child.is_running):
            try:
                self._child.call(runner.load, self._setup, timeout=START_SECONDS)
            except (ChildEnded, HetschedError) as error:
                raise VariantError(f"The tuner's process did not start: {error}") from None
            self._is_loaded = True
