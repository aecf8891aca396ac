"""How two devices compare on a kernel that only one of them has run."""

import math
from collections.abc import Sequence

from hetsched.core.values import Work

_SERIAL_PENALTY = 16.0
_BEST_GAIN = 8.0
"""A GPU is taken to be so much slower than a CPU on one work-item, and faster on millions."""
_TYPICAL_LOG_ITEMS = 8.0
_PRIOR_KERNELS = 2.0
"""The first guess weighs as much as this many kernels."""


def usual_log_time(kind: str, work: Work) -> float:
    """The log of a device's time relative to a CPU's, from the launch's parallelism alone."""
    if kind == "cpu" or not work.global_size:
        return 0.0
    return max(
        math.log(_SERIAL_PENALTY) - math.log(max(work.items, 1.0)) / 3, -math.log(_BEST_GAIN)
    )


def _position(work: Work) -> float:
    if not work.global_size:
        return 0.0
    return min(math.log(max(work.items, 1.0)), 2 * _TYPICAL_LOG_ITEMS) / _TYPICAL_LOG_ITEMS - 1


class SpeedRatio:
    """A line over the log of the work-items, fitted to how other kernels missed the first guess."""

    def __init__(
        self, kinds: tuple[str, str], kernels: Sequence[Sequence[tuple[Work, float]]]
    ) -> None:
        """Each kernel gives its sizes with the log of the ratio measured, and has one vote."""
        self._kinds = kinds
        points = [
            (1 / len(sizes), _position(work), log_ratio - self._guess(work))
            for sizes in kernels
            for work, log_ratio in sizes
        ]
        n, xx = (
            len(kernels) + _PRIOR_KERNELS,
            sum(w * x * x for w, x, _ in points) + _PRIOR_KERNELS / 2,
        )
        x1, y1 = sum(w * x for w, x, _ in points), sum(w * y for w, _, y in points)
        xy = sum(w * x * y for w, x, y in points)
        self._slope = (n * xy - x1 * y1) / (n * xx - x1 * x1)
        self._offset = (y1 - self._slope * x1) / n
        misses = sum(w * (y - self._offset - self._slope * x) ** 2 for w, x, y in points)
        self.sigma = max(math.sqrt((_PRIOR_KERNELS + misses) / n), 0.7)

    def __call__(self, work: Work) -> float:
        return math.exp(self._guess(work) + self._offset + self._slope * _position(work))

    def _guess(self, work: Work) -> float:
        return usual_log_time(self._kinds[0], work) - usual_log_time(self._kinds[1], work)
