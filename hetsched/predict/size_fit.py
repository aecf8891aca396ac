"""Time as a function of size, for one kernel on one device.

Several power laws and piecewise-linear curves are fitted to the sizes seen so far, and
the one that best predicts each size from the others is used.
"""

import bisect
import math
from collections.abc import Callable, Sequence

import numpy as np

from hetsched.core.values import Work

MAX_POINTS = 48
_LAUNCH_FLOOR = 15e-6
"""Below about this, a time is mostly fixed cost and says little about growth."""
_RIDGE = 1e-3
_SIMPLER_WINS = 0.8
"""A later candidate must have less than this share of an earlier one's error."""
_BEYOND_NOISE = 1.5
"""Runs of one program differ by up to this factor on a busy machine, whatever their numbers."""
_CLEARLY_BETTER = 0.6
"""A fit to a number must leave less than this share of a constant's error, to count as a size."""

_Point = tuple[Work, float]
_Curve = Callable[[Work], float]


def effort(work: Work) -> float:
    """The first guess at what time is proportional to: work-items times loop bounds."""
    trips = [max(abs(trip), 1.0) for trip in work.trips]
    return min(math.prod(trips, start=max(work.items, 1e-9)), 1e100)


def _logs(work: Work) -> list[float]:
    values = (work.items, *work.trips, work.nbytes, *work.scalars)
    return [math.log(abs(value)) if value else 0.0 for value in values]


def distance(a: Work, b: Work) -> float:
    """How far apart two sizes are, as the log of the largest ratio between their features."""
    return max(abs(x - y) for x, y in zip(_logs(a), _logs(b), strict=False))


def scaled(seconds: float, ratio: float) -> float:
    """`seconds` for `ratio` times the effort, leaving a launch's fixed cost alone."""
    fixed = min(0.9 * seconds, _LAUNCH_FLOOR)
    return fixed + (seconds - fixed) * ratio


class SizeFit:
    """`estimate` gives the seconds for a new size, and the log-normal sigma of that guess."""

    def __init__(self, points: Sequence[_Point]) -> None:
        self.size = len(points)
        points = sorted(points, key=lambda point: effort(point[0]))
        if len(points) > MAX_POINTS:
            points = [points[i] for i in np.linspace(0, len(points) - 1, MAX_POINTS).astype(int)]
        features = np.array([_logs(work) for work, _ in points])
        self._low, self._high = features.min(axis=0).tolist(), features.max(axis=0).tolist()
        self._shortest = min(seconds for _, seconds in points)
        self._anchor = points[-1][0]
        # Loop bounds that never varied: assume that time is proportional to them.
        self._steady = [
            i for i in range(len(self._anchor.trips)) if self._low[i + 1] == self._high[i + 1]
        ]
        self.name, self._curve, self._error = self._select(points, features)

    def estimate(self, work: Work) -> tuple[float, float]:
        ratio, doubt = 1.0, 0.0
        for value, low, high in zip(_logs(work), self._low, self._high, strict=False):
            doubt = max(doubt, low - value, value - high)
        if self._steady and work.trips != self._anchor.trips:
            trips = list(work.trips)
            for i in self._steady:
                ratio *= max(abs(trips[i]), 1.0) / max(abs(self._anchor.trips[i]), 1.0)
                trips[i] = self._anchor.trips[i]
            work = work._replace(trips=tuple(trips))
        seconds = max(scaled(self._curve(work), ratio), min(self._shortest / 2, 1e-6))
        per_step = 0.4 if self.size == 1 or ratio != 1.0 else 0.2
        return seconds, min(math.hypot(self._error, per_step * doubt), 1.5)

    def _select(self, points: Sequence[_Point], features: np.ndarray) -> tuple[str, _Curve, float]:
        axes: list[tuple[str, _Curve]] = [
            ("effort", effort),
            ("work-items", lambda work: work.items),
            ("bytes", lambda work: work.nbytes),
        ]
        for i in range(len(self._anchor.trips)):
            axes += _loop_axes(i)
        if all(work.size_is_guessed for work, _ in points) and not _grows(points):
            logs = np.log([seconds for _, seconds in points])
            usual = math.exp(np.median(logs))
            return "its runs with other numbers", lambda _: usual, max(float(logs.std()), 0.15)
        if len(points) < 3:
            # Too few to hold one out: take the axis on which growth is nearest to linear.
            _, axis = min(axes, key=lambda named: _bend(named[1], points))
            return "scaled from another size", _Polyline(axis, points), 0.25
        candidates: list[tuple[str, _Curve, float]] = []
        for name, axis in axes:
            line = _Polyline(axis, points)
            candidates.append((f"piecewise-linear fit over {name}", line, line.held_out_error()))
        candidates.insert(1, ("power-law fit", *_power_law(points, features)))
        best = candidates[0]
        for candidate in candidates[1:]:
            if candidate[2] < best[2] * _SIMPLER_WINS - 0.002:
                best = candidate
        return best[0], best[1], max(1.25 * best[2], 0.06)


def _grows(points: Sequence[_Point]) -> bool:
    """Whether the times show that some number is a size."""
    times = np.log([seconds for _, seconds in points])
    if len(points) < 3 or np.ptp(times) < math.log(_BEYOND_NOISE):
        return False
    _, error = _power_law(points, np.array([_logs(work) for work, _ in points]))
    without_each = (times.sum() - times) / (len(times) - 1)
    return error < _CLEARLY_BETTER * float(np.abs(times - without_each).mean())


def _loop_axes(i: int) -> list[tuple[str, _Curve]]:
    return [
        ("work-items times a loop bound", lambda work: work.items * abs(work.trips[i])),
        ("a loop bound", lambda work: abs(work.trips[i])),
    ]


def _bend(axis: _Curve, points: Sequence[_Point]) -> float:
    (first, t0), (last, t1) = points[0], points[-1]
    if first is last or not axis(first) or not axis(last):
        return 0.0 if axis is effort else math.inf
    miss = abs(math.log(scaled(t0, axis(last) / axis(first)) / t1))
    return miss if axis is effort else miss + 0.3


class _Polyline:
    """Straight lines between the points along one axis, continued past the ends."""

    def __init__(self, axis: _Curve, points: Sequence[_Point]) -> None:
        self._axis = axis
        self._pairs = sorted((float(axis(work)), seconds) for work, seconds in points)
        self._xs, self._ys = _knots(self._pairs)

    def __call__(self, work: Work) -> float:
        return _interpolate(self._xs, self._ys, self._axis(work))

    def held_out_error(self) -> float:
        """The mean absolute log error with each point left out in turn."""
        pairs, total = self._pairs, 0.0
        for i, (x, y) in enumerate(pairs):
            near = pairs[max(0, i - 4) : i] + pairs[i + 1 : i + 5]
            total += abs(math.log(_interpolate(*_knots(near), x) / y))
        return total / len(pairs)


def _knots(pairs: Sequence[tuple[float, float]]) -> tuple[list[float], list[float]]:
    """Merge points within a few percent of each other, whose slope would be noise."""
    clusters: list[list[tuple[float, float]]] = []
    for pair in pairs:
        if clusters and pair[0] <= clusters[-1][0][0] * 1.05:
            clusters[-1].append(pair)
        else:
            clusters.append([pair])
    xs = [sum(x for x, _ in cluster) / len(cluster) for cluster in clusters]
    return xs, [sorted(y for _, y in cluster)[(len(cluster) - 1) // 2] for cluster in clusters]


def _interpolate(xs: list[float], ys: list[float], x: float) -> float:
    if x <= xs[0] or len(xs) == 1:
        if len(xs) > 1 and ys[1] <= ys[0] * 1.1 and xs[1] > 1.5 * xs[0]:
            return ys[0]
        return scaled(ys[0], x / xs[0]) if xs[0] else ys[0]
    i = bisect.bisect_left(xs, x)
    if i < len(xs):
        return ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) / (xs[i] - xs[i - 1])
    # Past the end, take the slope over a span long enough to outweigh the noise.
    i = max(bisect.bisect_right(xs, xs[-1] / 1.5) - 1, 0)
    if xs[-1] < 1.5 * xs[i]:
        return scaled(ys[-1], x / xs[-1])
    return ys[-1] + max(ys[-1] - ys[i], 0.0) / (xs[-1] - xs[i]) * (x - xs[-1])


def _power_law(points: Sequence[_Point], features: np.ndarray) -> tuple[_Curve, float]:
    """Least squares in log space, with the exponents drawn weakly towards `effort`'s."""
    prior = np.zeros(features.shape[1])
    prior[: 1 + len(points[0][0].trips)] = 1.0
    centre = features.mean(axis=0)
    design = np.column_stack([np.ones(len(points)), features - centre])
    target = np.log([seconds for _, seconds in points]) - (features - centre) @ prior
    penalty = np.diag([1e-9] + [_RIDGE] * len(prior))
    solve = np.linalg.solve(design.T @ design + penalty, design.T)
    weights = solve @ target
    leverage = np.einsum("ij,ji->i", design, solve)
    held_out = (target - design @ weights) / np.maximum(1 - leverage, 1e-6)
    exponents = (prior + weights[1:]).tolist()
    offset = float(weights[0] - centre @ (prior + weights[1:]))

    def curve(work: Work) -> float:
        terms = zip(exponents, _logs(work), strict=False)
        return math.exp(max(-30.0, min(offset + sum(e * x for e, x in terms), 30.0)))

    return curve, float(np.abs(held_out).mean())
