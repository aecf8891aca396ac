"""A whole plan for waiting programs, where somebody else starts them."""

import itertools
import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from hetsched.core.programs.search import Releases, Row, search

_CLEARLY, _CLEARLY_SECONDS = 0.75, 10.0
"""A committed program gives up its place in a line only to end within this share of the time, and
so much sooner. Its new place takes some seconds to get."""


class Waiting(NamedTuple):
    row: Row
    way: int
    """Where a search begins, or where it is committed."""
    is_committed: bool
    urgency: tuple[float, float]
    """The least chooses first."""
    is_due: bool
    """It may be passed no longer."""
    id: int
    """Equal programs start in this order."""


class Planned(NamedTuple):
    way: int
    start: float
    end: float


def _take(releases: Releases, width: int, seconds: float) -> float:
    """From a heap. Gives the start."""
    start, spare = 0.0, -width
    while spare < 0:
        start, count = heappop(releases)
        spare += count
    heappush(releases, (start, spare))
    heappush(releases, (start + seconds, width))
    return start


def plan(
    programs: Sequence[Waiting], releases: Sequence[Releases], end_weight: float, moves: int
) -> list[Planned]:
    """Committed programs keep their order. One is given another way if it should be moved.

    `moves` are of the search, for each program. Each pool must hold the widest of its ways.
    """
    pools, found, rng = [sorted(own) for own in releases], dict[int, Planned](), random.Random(0)

    def place(i: int, way: int, among: Sequence[Releases]) -> Planned:
        pool, width, seconds = programs[i].row[way]
        return Planned(way, start := _take(among[pool], width, seconds), start + seconds)

    for i, program in enumerate(programs):
        if program.is_committed:
            found[i] = place(i, program.way, pools)
    in_turn = sorted(range(len(programs)), key=lambda i: programs[i].urgency)
    for _, group in itertools.groupby(in_turn, lambda i: programs[i].urgency):
        members = list(group)
        if free := [i for i in members if i not in found]:
            rows, ways = [programs[i].row for i in free], [programs[i].way for i in free]
            tidy = [sorted(own for own in pool if own[1]) or [(0.0, 0)] for pool in pools]
            order = search(rows, ways, tidy, end_weight, moves * len(free), rng)
            for at, way in sorted(order, key=lambda pair: not programs[free[pair[0]]].is_due):
                found[free[at]] = place(free[at], way, pools)
        equals = defaultdict[Hashable, list[int]](list)
        for i in sorted(free, key=lambda i: programs[i].id):
            equals[tuple(programs[i].row)].append(i)
        for own in equals.values():
            places = sorted((found[i] for i in own), key=lambda planned: planned.start)
            found.update(zip(own, places, strict=True))
        for i in reversed([i for i in members if programs[i].is_committed]):
            tried = (
                place(i, way, [pool[:] for pool in pools]) for way in range(len(programs[i].row))
            )
            best, end = min(tried, key=lambda planned: planned.end), found[i].end
            if best.end < min(_CLEARLY * end, end - _CLEARLY_SECONDS):
                found[i] = place(i, best.way, pools)
    return [found[i] for i in range(len(programs))]
