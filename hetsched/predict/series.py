"""The recent run times of one piece of work on one device."""

import math
from collections.abc import Iterable

from hetsched.predict.calibration import Margins

WINDOW = 9
"""Samples kept."""
_DRIFT = 1.15
_SUDDEN_DROP = 4.0


class Series:
    """A median that ignores spikes but follows a lasting change."""

    __slots__ = ("count", "recent", "seconds")

    def __init__(self, samples: Iterable[float] = (), count: int = 0) -> None:
        self.recent = list(samples)[-WINDOW:]
        self.count = max(count, len(self.recent))
        self.seconds = self._estimate() if self.recent else 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.recent = [*self.recent[1 - WINDOW :], seconds]
        self.seconds = self._estimate()

    def rescale(self, factor: float) -> None:
        """The device's speed has changed. Samples that show it already are left as they are."""
        older = sorted(self.recent[: (len(self.recent) + 1) // 2])
        between = older[(len(older) - 1) // 2] * math.sqrt(factor)
        self.recent = [
            own if (own > between) == (factor > 1) else own * factor for own in self.recent
        ]
        self.seconds = self._estimate()

    def interval(self, margins: Margins) -> tuple[float, float]:
        margin = margins.by_samples[len(self.recent)]
        return min(self.recent) / margin, max(self.recent) * margin

    def _estimate(self) -> float:
        recent = self.recent
        # The lower median, because disturbances only ever add time.
        median = sorted(recent)[(len(recent) - 1) // 2]
        # For the same reason, one far quicker run outweighs many slow ones.
        if recent[-1] * _SUDDEN_DROP < median:
            return recent[-1]
        if len(recent) > 3:
            low, middle, high = sorted(recent[-3:])
            if low > median * _DRIFT or high * _DRIFT < median:
                return middle
        return median
