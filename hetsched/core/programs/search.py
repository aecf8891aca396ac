"""Simulated annealing over which pool each program takes, and in what order."""

import math
import random
from bisect import insort
from collections.abc import Sequence
from heapq import heappop, heappush

Row = Sequence[tuple[int, int, float]]
"""A program's ways: each a pool, a width and seconds."""
Releases = list[tuple[float, int]]
"""Sorted: in how many seconds so many of a pool's units are free."""

MOVE_STEPS = 12
"""What a move costs beside the programs that it lays out, each of which is one step."""
_POWER = 24
"""The last end is taken as this norm of all ends, so that moving any late program counts."""
_HEAT = 0.03
"""At first, a move is likely taken even if it loses this share of the mean program's time."""


def _lay_out(
    releases: Releases, line: Sequence[tuple[int, float]], scale: float
) -> tuple[float, float]:
    """The sum of the ends, and that of their powers in units of `scale`."""
    heap, spare = releases[:], 0
    start, total, powers = 0.0, 0.0, (releases[-1][0] / scale) ** _POWER
    for width, seconds in line:
        while spare < width:
            start, count = heappop(heap)
            spare += count
        spare -= width
        heappush(heap, (end := start + seconds, width))
        total += end
        powers += (end / scale) ** _POWER
    return total, powers


def search(
    rows: Sequence[Row],
    first_ways: Sequence[int],
    releases: Sequence[Releases],
    end_weight: float | None,
    moves: int,
    rng: random.Random,
) -> list[tuple[int, int]]:
    """Improves on `rows` in their order and ways. Gives the positions and ways in a new order.

    It lessens the mean end plus `end_weight` times the last. With None it keeps the order.
    """
    ways, count, weight = list(first_ways), len(rows), (end_weight or 0.0) * len(rows)
    lines: list[list[int]] = [[] for _ in releases]
    for i, way in enumerate(ways):
        lines[rows[i][way][0]].append(i)
    sizes = [row[way][1:] for row, way in zip(rows, ways, strict=True)]
    scale = sum(max(way[2] for way in row) for row in rows) + max(own[-1][0] for own in releases)

    def outcome(pool: int, line: list[int]) -> tuple[float, float]:
        return _lay_out(releases[pool], [sizes[i] for i in line], scale)

    def cost_of(outcomes: list[tuple[float, float]]) -> float:
        totals, powers = map(sum, zip(*outcomes, strict=True))
        return totals + weight * scale * math.pow(powers, 1 / _POWER)

    def take(i: int, way: int) -> None:
        ways[i], sizes[i] = way, rows[i][way][1:]

    def insert(line: list[int], i: int, at: int) -> None:
        if end_weight is None:
            insort(line, i)
        else:
            line.insert(at, i)

    outcomes = [outcome(pool, line) for pool, line in enumerate(lines)]
    best = (cost := cost_of(outcomes)), lines[:], ways[:]
    heat = _HEAT * (1 + (end_weight or 0.0)) * sum(seconds for _, seconds in sizes) / count
    for left in range(moves, 0, -1):
        i = rng.randrange(count)
        before, way = {i: ways[i]}, rng.randrange(len(rows[i]))
        here, there = rows[i][ways[i]][0], rows[i][way][0]
        if here == there and end_weight is None:
            continue
        changed = {pool: lines[pool][:] for pool in (here, there)}
        changed[here].pop(was := changed[here].index(i))
        at = rng.randrange(len(changed[there]) + 1)
        if at < len(changed[there]) and rng.random() < 0.5:  # the one in its place changes with it
            other = changed[there][at]
            if back := [own for own, each in enumerate(rows[other]) if each[0] == here]:
                before[other] = ways[other]
                take(changed[there].pop(at), back[0])
                insert(changed[here], other, was)
        take(i, way)
        insert(changed[there], i, at)
        tried = outcomes[:]
        for pool, line in changed.items():
            tried[pool] = outcome(pool, line)
        if (new := cost_of(tried)) <= cost - heat * (left / moves) ** 2 * math.log(
            1 - rng.random()
        ):
            cost, outcomes = new, tried
            lines = [changed.get(pool, line) for pool, line in enumerate(lines)]
            if cost < best[0]:
                best = cost, lines, ways[:]
        else:
            for own in before.items():
                take(*own)
    _, lines, ways = best
    places = {i: at / len(line) for line in lines for at, i in enumerate(line)}
    return [(i, ways[i]) for i in sorted(places, key=places.__getitem__)]
