"""Choosing among tuned forms for a launch, which may have a shape that was never tuned."""

import math
from collections.abc import Callable, Iterable, Mapping

from hetsched.core.values import Work
from hetsched.history.tunings import Trial
from hetsched.tuning.tuner import MARGIN
from hetsched.variants import formulas
from hetsched.variants.forms import Form

REACH = 64.0
"""Results say nothing of a launch whose sizes are more than this factor away."""
_UNMEASURED = math.log(1.5)
_NEIGHBOURS = 2
_AS_WRITTEN = Form()


def _sizes(work: Work) -> tuple[float, ...]:
    return (*work.global_size, *work.trips, *work.scalars)


def _distance(a: Work, b: Work) -> float:
    if len(_sizes(a)) != len(_sizes(b)):
        return math.inf
    pairs = zip((*a.global_size, *a.trips), (*b.global_size, *b.trips), strict=True)
    apart = max(abs(math.log((abs(x) or 1) / (abs(y) or 1))) for x, y in pairs)
    return apart + 0.01 * (a != b) + 0.5 * (a.label != b.label)


class Selector:
    """For one kernel on one device."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self._shapes: dict[Work, dict[Form, Trial]] = {}
        self._unsound: set[Form] = set()
        for trial in trials:
            self._shapes.setdefault(trial.work, {})[trial.form] = trial
            if trial.status in ("wrong", "crashed"):
                self._unsound.add(trial.form)

    def winners(self) -> list[Form]:
        return list(
            dict.fromkeys(
                min(losses, key=losses.__getitem__)
                for w in self._shapes
                if (losses := self._losses(w))
            )
        )

    def choose(
        self,
        work: Work,
        scalars: Mapping[str, float],
        usable: Callable[[Form], bool],
        original: Form = _AS_WRITTEN,
        reach: float = REACH,
    ) -> Form:
        """The least loss, interpolated between the nearest tuned shapes."""
        near = sorted(
            (d, w) for w in self._shapes if (d := _distance(w, work)) <= math.log(reach) + 0.1
        )[:_NEIGHBOURS]
        if len(near) > 1 and (not near[0][0] or _distance(near[0][1], near[1][1]) < near[1][0]):
            del near[1:]  # both lie on one side
        tables = [(1 / (distance or 1), self._losses(shape, original)) for distance, shape in near]
        forms = {form for _, losses in tables for form in losses} | {original}
        scores = {
            f: sum(weight * losses.get(f, _UNMEASURED) for weight, losses in tables) for f in forms
        }
        for form in sorted(forms, key=lambda f: (scores[f], str(f))):
            if form == original or (usable(form) and self._carries_over(form, work, scalars)):
                return form
        return original

    def _losses(self, shape: Work, original: Form = _AS_WRITTEN) -> dict[Form, float]:
        """The logarithm of each form's time over the best there."""
        times = {
            form: trial.seconds / (MARGIN if form == original else 1)
            if trial.status == "ok"
            else math.inf
            for form, trial in self._shapes[shape].items()
            if form not in self._unsound
        }
        least = min(times.values(), default=math.inf)
        return (
            {form: math.log(seconds / least) for form, seconds in times.items()}
            if least < math.inf
            else {}
        )

    def _carries_over(self, form: Form, work: Work, scalars: Mapping[str, float]) -> bool:
        """Nothing proves a macro's value right at a new size, so it must divide all that it did."""
        if not form.macros:
            return True
        values = formulas.numbers(dict(form.macros))
        divisors = [
            int(v) for v in (*values.values(), math.prod(values.values())) if v > 1 and v == int(v)
        ]
        for shape, trials in self._shapes.items():
            trial = trials.get(form)
            if trial is None or trial.status != "ok" or _distance(shape, work) == math.inf:
                continue
            pairs = list(zip(_sizes(shape), _sizes(work), strict=True))
            divides = all(new % d == 0 for old, new in pairs for d in divisors if old % d == 0)
            simple = all(1 in ratio for ratio in form.scale) and shape.local_size == work.local_size
            met = all(formulas.evaluate(c, {**scalars, **values}) for c in trial.constraints)
            if met and (shape == work or (divides and simple)):
                return True
        return False
