"""The order in which waiting jobs get their turn, so that people wait little.

A job's turn is its arrival plus a multiple of its size. So a short job passes a long one, but only
if it came less than that multiple of their difference later.
"""

import math
from collections.abc import Sequence

_HEAD_START = 2.0
"""A job that would end last starts so many of its lengths before the end, since it must also wait
for its hardware."""


def delay(passing: float, seconds: float, width: int = 1) -> float:
    """From a job's arrival to its turn. A wide job holds up more others, but also suffers more from
    being passed, since its hardware is then taken piece by piece.
    """
    return passing * seconds * math.sqrt(width)


def for_early_end(jobs: Sequence[tuple[float, float]], busy: float, last: float) -> list[int]:
    """The positions of jobs that are in turn, with those moved up that would end after the rest.

    Each is its seconds and its share of the machine, which has `busy` seconds of work under way.
    The last of that ends in `last` seconds.
    """
    spread = busy + sum(seconds * share for seconds, share in jobs)
    end, starts = max(spread, last, *(seconds for seconds, _ in jobs)), []
    for seconds, share in jobs:
        starts.append(min(busy, end - _HEAD_START * seconds * max(1 - share, 0)))
        busy += seconds * share
    return sorted(range(len(jobs)), key=starts.__getitem__)


class Arrivals:
    """Whether more jobs are to be expected. If so, the end of those that wait means nothing."""

    def __init__(self) -> None:
        self._last: float | None = None
        self._longest_gap = 0.0

    def add(self, now: float, is_idle: bool) -> None:
        """What comes to an idle machine may be a batch, whatever came before."""
        is_first = is_idle or self._last is None
        self._longest_gap = 0.0 if is_first else max(self._longest_gap, now - (self._last or 0.0))
        self._last = now

    def go_on(self, now: float) -> bool:
        return self._last is not None and now - self._last < self._longest_gap
