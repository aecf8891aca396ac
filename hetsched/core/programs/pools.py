"""How many of each pool's units are free, and when the others should be."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence

from hetsched.core.policy import remaining
from hetsched.core.programs.search import Releases

Units = tuple[tuple[int, int], ...]
"""Pools by their positions, each with a count. A program is planned on the first."""


class Pools:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.free = sizes, list(sizes)
        self._ends: list[list[tuple[float, int, int]]] = [[] for _ in sizes]
        """For each pool, sorted: a running program's expected end, its id, and what it holds."""
        self.running: dict[int, tuple[float, float, Units]] = {}
        """By id: its start, its expected end and its units."""

    def take(self, id: int, start: float, end: float, units: Units) -> None:
        self.running[id] = start, end, units
        for pool, count in units:
            self.free[pool] -= count
            insort(self._ends[pool], (end, id, count))

    def give_back(self, id: int) -> tuple[float, float, Units]:
        _, end, units = held = self.running.pop(id)
        for pool, count in units:
            self.free[pool] += count
            del self._ends[pool][bisect_left(self._ends[pool], (end, id, count))]
        return held

    def put_off_overdue(self, now: float) -> None:
        for ends in self._ends:
            while ends and ends[0][0] < now:
                start, end, units = self.give_back(id := ends[0][1])
                self.take(id, start, now + remaining(start, end, now), units)

    def ready_at(self, pool: int, count: int) -> float:
        """When so many should be free. Minus infinity if they are."""
        moment, count = -math.inf, count - self.free[pool]
        for end, _, held in self._ends[pool]:
            if count <= 0:
                break
            moment, count = end, count - held
        return moment

    def free_at(self, pool: int, moment: float) -> int:
        count = self.free[pool]
        for end, _, held in self._ends[pool]:
            if end > moment:
                break
            count += held
        return count

    def releases(self, now: float) -> list[Releases]:
        return [
            [(0.0, free), *((end - now, count) for end, _, count in ends)]
            for free, ends in zip(self.free, self._ends, strict=True)
        ]
