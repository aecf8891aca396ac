"""One search of one space on one device, within a budget."""

import math
import operator
import statistics
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter

from hetsched.errors import HetschedError, VariantError
from hetsched.tuning.orders import Measurement
from hetsched.tuning.search import Search
from hetsched.tuning.space import Candidate, Space
from hetsched.variants.forms import Form
from hetsched.variants.plans import Plan

MARGIN = 1.04
"""A variant must beat the original by this much, or the difference may be noise."""
_MODEL_SHARE = 0.12
_SEARCH_SHARE = 0.9
_FINALISTS = 3
_FINAL_ROUNDS = 11
_CHEAP_SHARE = 0.05
"""Of the time for the final rounds. An original that takes less is always in them."""
_COMPILE_SECONDS = 3.0
"""PoCL compiles again at a launch with a new local size."""
_LEAST_PATIENCE = 10.0
_QUICK_SECONDS = 0.2

Measure = Callable[[Candidate | Plan, float, float], Measurement]


class Tuner:
    """`earlier` holds what an interrupted or finished search found. `keep` stores each result.

    `check` tries a form on other data than the caller's, with so many seconds for a run. Only one
    that passes can be the best.
    """

    def __init__(
        self,
        space: Space,
        measure: Measure,
        earlier: Mapping[Form, Measurement],
        keep: Callable[[Form, Measurement], None],
        check: Callable[[Form, float], Measurement],
    ) -> None:
        self._check, self._passed = check, {space.forms[0]}
        self._space, self._measure, self._keep = space, measure, keep
        self.results = dict(earlier)
        self._original = space.forms[0]

    @property
    def best(self) -> Form:
        def seconds(form: Form) -> float:
            return self.results[form].seconds / (MARGIN if form == self._original else 1)

        forms = set(self._space.forms)
        return min(
            (f for f, m in self.results.items() if m.status == "ok" and f in forms), key=seconds
        )

    def run(self, budget: float, first: Iterable[Form] = (), seed: int = 0) -> None:
        """`first` are measured before any others, whatever the budget."""
        began, forms = perf_counter(), self._space.forms
        self._try_original(max(budget, _LEAST_PATIENCE))
        self._check_the_best()
        for form in first:
            if form in forms and form not in self.results:
                self._try(form)
        priors = self._priors(perf_counter() + _MODEL_SHARE * budget)
        search = Search([self._space.coordinates(form) for form in forms], priors, seed)
        for point, form in enumerate(forms):
            if form in self.results:
                search.tell(point, self.results[form].seconds)
        # However slow the original was, a few others get their chance.
        while perf_counter() < began + _SEARCH_SHARE * budget or (budget and len(self.results) < 3):
            if (chosen := search.next()) is None:
                break
            search.tell(chosen, self._try(forms[chosen]).seconds)
        self._confirm(max(began + budget - perf_counter(), (1 - _SEARCH_SHARE) * budget))
        self._check_the_best()

    def _try_original(self, patience: float) -> None:
        """It always runs, since its output is the reference."""
        candidate = self._space.candidate(self._original)
        result = self._measure(candidate, patience, math.inf)
        if result.status == "ok" and result.seconds < _QUICK_SECONDS:
            result = self._measure(candidate, patience, math.inf)
        if result.status == "wrong":
            raise VariantError(
                f"{candidate.name} gives another result at each run ({result.note}), so no "
                "variant can be checked against it."
            )
        if result.status != "ok":
            raise VariantError(
                f"{candidate.name} itself {result.status}, so it cannot be tuned: "
                f"{result.note}. Check its arguments, or tune with more time or at a smaller size."
            )
        self._note(self._original, result)

    def _try(self, form: Form) -> Measurement:
        best = self.results[self.best].seconds
        try:
            candidate = self._space.candidate(form)
        except HetschedError as error:
            return self._note(form, Measurement("failed", note=str(error)[:500]))
        patience = _COMPILE_SECONDS + min(12 * best, 1 + 1.5 * best)
        self._note(form, self._measure(candidate, patience, best))
        self._check_the_best()  # or a wrong form would set the pace for the rest
        return self.results[form]

    def _check_the_best(self) -> None:
        while (form := self.best) not in self._passed:
            result = self._check(form, patience_for(self.results[self._original].seconds))
            if result.status == "ok":
                self._passed.add(form)
            else:
                self._note(form, result)

    def _note(self, form: Form, result: Measurement) -> Measurement:
        self.results[form] = result
        self._keep(form, result)
        return result

    def _priors(self, deadline: float) -> list[float | None]:
        """One form of each source, then the other local sizes of the best, while time lasts."""
        forms, predict = self._space.forms, self._space.predicted_seconds
        by_code: dict[Form, float | None] = {}
        own: dict[Form, float | None] = {}
        for form in forms:
            if form.code not in by_code and (form.choices or perf_counter() < deadline):
                by_code[form.code] = own[form] = predict(form)
        for form in sorted(forms, key=lambda form: by_code.get(form.code) or math.inf):
            if form not in own and by_code.get(form.code) and perf_counter() < deadline:
                own[form] = predict(form)
        return [own.get(form) or by_code.get(form.code) for form in forms]

    def _confirm(self, seconds: float) -> None:
        """The best of many is partly luck, so the close ones are timed again, in turns."""
        least, forms = self.results[self.best].seconds, set(self._space.forms)
        close = [f for f, m in self.results.items() if f in forms and 0 < m.seconds < 1.6 * least]
        close.sort(key=lambda form: self.results[form].seconds)
        # The original was timed first, in a cold process, and may only seem to be far behind.
        cheap = self.results[self._original].seconds < _CHEAP_SHARE * seconds
        again = [self._original] if cheap or self._original in close else []
        finalists = list(dict.fromkeys(close[:_FINALISTS] + again))
        times: dict[Form, list[float]] = {form: [] for form in finalists}
        deadline = perf_counter() + seconds
        for round in range(_FINAL_ROUNDS if len(finalists) > 1 else 0):
            if round and perf_counter() > deadline:
                break
            for form in list(times):
                patience = _LEAST_PATIENCE + 3 * self.results[form].seconds
                result = self._measure(self._space.candidate(form), patience, math.inf)
                times[form].append(result.seconds)
                if result.status != "ok" and form != self._original:
                    self._note(form, result)
                    del times[form]
        medians = _paired_medians({form: own for form, own in times.items() if own and all(own)})
        # The others' times are from another moment, and must not win by it.
        shift = max(min(medians.values(), default=least) / least, 1.0)
        for form in (f for f in close if f not in finalists):
            self._note(
                form,
                self.results[form]._replace(seconds=self.results[form].seconds * shift * MARGIN),
            )
        for form, median in medians.items():
            self._note(form, Measurement("ok", median))


def patience_for(seconds: float) -> float:
    """For one run of a kernel that takes so long on other data."""
    return _COMPILE_SECONDS + 4 * seconds


def _paired_medians(times: Mapping[Form, list[float]]) -> dict[Form, float]:
    """Each round's own pace is divided out, since a machine's speed drifts between rounds."""
    paces = [statistics.geometric_mean(round) for round in zip(*times.values(), strict=True)]
    return {
        form: statistics.median(paces) * statistics.median(map(operator.truediv, own, paces))
        for form, own in times.items()
    }
