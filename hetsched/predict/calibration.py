"""Widths of 90% intervals, from the errors that earlier predictions made (conformal prediction)."""

import math
from collections import deque
from collections.abc import Iterable, Sequence

_LEAST_MARGINS = (1.0, 1.6, 1.3, 1.2, 1.15, 1.1, 1.08, 1.06, 1.05, 1.04)
"""By sample count. They suit a quiet machine."""
_WIDEST_MARGIN = 4.0
"""A run that is further off is a spike or a change of pace, which have rules of their own."""
_ERRORS_KEPT = 64
_UPDATE_EVERY = 8
"""Sorting at each run would add a tenth to the cost of learning from it."""


def nine_in_ten(errors: Iterable[float], usual: float) -> float:
    """What the next error stays within nine times in ten. Under nine can only raise `usual`."""
    ordered = sorted(errors)
    rank = math.ceil(0.9 * (len(ordered) + 1))
    return ordered[rank - 1] if rank <= len(ordered) else max([usual, *ordered])


class Margins:
    """By what factor a device's next run may lie beyond the earlier ones of the same work."""

    def __init__(self) -> None:
        self.by_samples = list(_LEAST_MARGINS)
        self._errors = [deque[float](maxlen=_ERRORS_KEPT) for _ in _LEAST_MARGINS]
        self._added = [0] * len(_LEAST_MARGINS)

    def add(self, earlier: Sequence[float], seconds: float) -> None:
        count, error = len(earlier), max(min(earlier) / seconds, seconds / max(earlier))
        if error > _WIDEST_MARGIN:
            return
        self._errors[count].append(error)
        self._added[count] += 1
        if self._added[count] > _UPDATE_EVERY and self._added[count] % _UPDATE_EVERY == 1:
            least = _LEAST_MARGINS[count]
            self.by_samples[count] = max(nine_in_ten(self._errors[count], least), least)

    def add_recorded(self, runs: Sequence[float]) -> None:
        """Runs from the history, oldest first, each as predicted from those before it."""
        for count in range(1, len(runs)):
            if self._added[count] < _ERRORS_KEPT:  # more would only slow a program's start
                self.add(runs[:count], runs[count])
