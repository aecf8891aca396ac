"""Charts that several pages draw."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from hetsched.core.values import format_seconds
from hetsched.report import html
from hetsched.report.plot import Axis, Plot

MAX_POINTS = 1500
_STEPS = 100
"""Of a curve over time. Each is the mean of its stretch."""
_MOST_LANES = 8
_OVERLAP = 0.2
"""Of a job. Clocks differ a little, so one that overlaps the last by less still follows it."""


class _Span(Protocol):
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...


_S = TypeVar("_S", bound=_Span)


def clumps(jobs: Sequence[_S], seconds: float) -> list[list[_S]]:
    """Neighbours that together take less than so long."""
    found: list[list[_S]] = []
    for job in jobs:
        if found and job.end - found[-1][0].start < seconds:
            found[-1].append(job)
        else:
            found.append([job])
    return found


def lanes(jobs: Sequence[_S]) -> list[list[_S]]:
    """Programs share a device side by side. `jobs` are in the order of their starts."""
    found: list[list[_S]] = [[]]
    for job in jobs:
        at = job.start + _OVERLAP * (job.end - job.start)
        free = [lane for lane in found if not lane or lane[-1].end <= at]
        if not free and len(found) < _MOST_LANES:
            found.append([])
        (free or found[-1:])[0].append(job)
    return found


def time_axis(seconds: float, title: str) -> tuple[Axis, float]:
    """And its unit."""
    units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
    unit, name = next((own for own in units if seconds >= 2 * own[0]), (1, "seconds"))
    return Axis(0, (seconds or 1) / unit, f"{title}, in {name}"), unit


def curves(
    spans: Mapping[str, list[tuple[float, float, int]]], seconds: float, colours: Mapping[str, str]
) -> html.Markup:
    """For each name, the sum of the weights of the spans that are open at each time."""
    x, unit = time_axis(seconds, "time")
    edges, means = np.linspace(0, x.high * unit, _STEPS + 1), {}
    for name, own in ((name, own) for name, own in spans.items() if own):
        starts, ends, weights = np.array(own, float).T
        order = np.argsort(moments := np.r_[starts, ends])
        levels = np.cumsum(np.r_[weights, -weights][order])
        areas = np.r_[0, np.cumsum(levels[:-1] * np.diff(moments[order]))]
        means[name] = np.diff(np.interp(edges, moments[order], areas)) / edges[1]
    plot = Plot(x, Axis(0, 1.05 * max([1, *(own.max() for own in means.values())])), 180)
    for name, own in reversed(means.items()):
        points = zip((edges[1:] - edges[1] / 2) / unit, own, strict=True)
        plot.line(list(points), colours.get(name, html.OTHER))
    return plot.chart()


def scatter(points: Sequence[tuple[float, float, str, str]]) -> html.Markup:
    """Each has its measured and its predicted seconds, a colour and a tip."""
    points = points[:: 1 + len(points) // MAX_POINTS]
    times = [seconds for point in points for seconds in point[:2]]
    low, high = min(times) / 3.2, max(times) * 3.2  # so that two powers of ten get a tick
    x, y = (Axis(low, high, name, True, format_seconds) for name in ("measured", "predicted"))
    plot = Plot(x, y)
    plot.line([(low, low), (high, high)], "#000", dashed=True)
    for point in points:
        plot.point(*point)
    return plot.chart()
