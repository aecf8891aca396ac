"""Share groups of jobs among lanes so that the last lane ends as early as possible.

This is makespan minimisation on unrelated machines, which is NP-hard. Between two lanes
the fractional optimum is simple: sort by speed ratio and cut where the loads balance.
We do that for pairs of lanes, and repair the rounding by moving single jobs.
"""

import math
from collections.abc import Sequence

_BIG_JOBS = 6
"""How many of a pair's longest jobs are tried on the other side."""
FEW_LANES = 8
_MAX_SWEEPS = 6
_MIN_GAIN = 1e-4


def balance(
    seconds: Sequence[Sequence[float]], counts: Sequence[int], ready: Sequence[float]
) -> tuple[list[list[int]], list[float]]:
    """Return how many jobs of each group go to each lane, and when each lane then ends.

    `seconds[group][lane]` is infinite where the group cannot run. `ready[lane]` is when
    the lane can start.
    """
    lanes = range(len(ready))
    shares = [[0] * len(ready) for _ in counts]
    ends = list(ready)
    if len(ready) > FEW_LANES:
        _fill(seconds, counts, shares, ends)
        _lower_the_last(seconds, shares, ends)
        return shares, ends
    for row, count, share in zip(seconds, counts, shares, strict=True):
        best = min(lanes, key=row.__getitem__)
        share[best] = count
        ends[best] += count * row[best]
    for _ in range(_MAX_SWEEPS if len(ready) > 2 else 1):
        improved = False
        order = sorted(lanes, key=ends.__getitem__, reverse=True)
        for position, a in enumerate(order):
            for b in order[:position:-1]:
                improved |= _recut(seconds, shares, ends, a, b)
        if not improved:
            break
    return shares, ends


def _fill(
    seconds: Sequence[Sequence[float]],
    counts: Sequence[int],
    shares: list[list[int]],
    ends: list[float],
) -> None:
    """Longest jobs first, each where it ends soonest. Numerous ones go several at a time."""
    for g in sorted(range(len(counts)), key=lambda g: -min(seconds[g])):
        row, left = seconds[g], counts[g]
        while left:
            jobs = min(left, 1 + counts[g] // (4 * len(ends)))
            finish = [end + jobs * time for end, time in zip(ends, row, strict=True)]
            lane = finish.index(min(finish))
            shares[g][lane] += jobs
            ends[lane] = finish[lane]
            left -= jobs


def _lower_the_last(
    seconds: Sequence[Sequence[float]], shares: list[list[int]], ends: list[float]
) -> None:
    """Trying every pair would take too long, so only the lane that ends last is cut again."""
    for _ in range(_MAX_SWEEPS):
        *others, last = sorted(range(len(ends)), key=ends.__getitem__)
        if not any(_recut(seconds, shares, ends, last, other) for other in others[:FEW_LANES]):
            return


def _recut(
    seconds: Sequence[Sequence[float]], shares: list[list[int]], ends: list[float], a: int, b: int
) -> bool:
    """Share out afresh all that lanes `a` and `b` hold. Say whether that helped."""
    groups = [
        g
        for g, share in enumerate(shares)
        if (share[a] or share[b]) and seconds[g][a] + seconds[g][b] < math.inf
    ]
    groups.sort(key=lambda g: seconds[g][a] / seconds[g][b])
    pair = _Pair(
        [seconds[g][a] for g in groups],
        [seconds[g][b] for g in groups],
        [shares[g][a] + shares[g][b] for g in groups],
    )
    current = ([shares[g][a] for g in groups], ends[a], ends[b])
    on_a, end_a, end_b = pair.solve(current)
    if max(end_a, end_b) >= max(ends[a], ends[b]) * (1 - _MIN_GAIN):
        return False
    for g, here, total in zip(groups, on_a, pair.counts, strict=True):
        shares[g][a], shares[g][b] = here, total - here
    ends[a], ends[b] = end_a, end_b
    return True


_Split = tuple[list[int], float, float]
"""Jobs of each group on the first lane, and the two lanes' ends."""


def _span(split: _Split) -> float:
    return max(split[1], split[2])


class _Pair:
    """Two lanes, and groups sorted from those that suit the first to those that suit the second."""

    def __init__(self, a: list[float], b: list[float], counts: list[int]) -> None:
        self.a, self.b, self.counts = a, b, counts

    def solve(self, current: _Split) -> _Split:
        on_a, end_a, end_b = current
        all_on_b = (
            [0] * len(on_a),
            end_a - sum(n * t for n, t in zip(on_a, self.a, strict=True)),
            end_b + sum(n * t for n, t in zip(on_a, self.b, strict=True)),
        )
        best = min(self._level(current), self._level(all_on_b), key=_span)
        longest = sorted(range(len(on_a)), key=lambda g: -min(self.a[g], self.b[g]))[:_BIG_JOBS]
        for _ in range(_BIG_JOBS):
            tries = [t for g in longest for t in self._flips(best, g)]
            challenger = min(tries, key=_span, default=best)
            if _span(challenger) >= _span(best) * (1 - _MIN_GAIN):
                break
            best = challenger
        return best

    def _flips(self, split: _Split, g: int) -> list[_Split]:
        """Move one job of group `g` across, and let the others make room for it."""
        results = []
        for step in (1, -1):
            fits = (self.a[g] if step > 0 else self.b[g]) < _span(split)
            if fits and 0 <= split[0][g] + step <= self.counts[g]:
                on_a = list(split[0])
                on_a[g] += step
                flipped = (on_a, split[1] + step * self.a[g], split[2] - step * self.b[g])
                results.append(self._level(flipped, fixed=g))
        return results

    def _level(self, split: _Split, fixed: int = -1) -> _Split:
        """Move jobs off the later lane, best ratio first, for as long as that helps."""
        on_a, end_a, end_b = list(split[0]), split[1], split[2]
        a, b, counts = self.a, self.b, self.counts
        step = 1 if end_b > end_a else -1
        overshoot, overshoot_span = -1, math.inf
        order = range(len(a))[::step]
        for g in order:
            movable = counts[g] - on_a[g] if step > 0 else on_a[g]
            if movable and g != fixed:
                moved = step * min(movable, int(abs(end_b - end_a) / (a[g] + b[g])))
                on_a[g] += moved
                end_a += moved * a[g]
                end_b -= moved * b[g]
        # A last move may tip the balance and still shorten the longer lane.
        for g in order:
            if g != fixed and 0 <= on_a[g] + step <= counts[g]:
                span = max(end_a + step * a[g], end_b - step * b[g])
                if span < overshoot_span:
                    overshoot, overshoot_span = g, span
        if overshoot_span < max(end_a, end_b):
            on_a[overshoot] += step
            end_a += step * a[overshoot]
            end_b -= step * b[overshoot]
        return on_a, end_a, end_b
