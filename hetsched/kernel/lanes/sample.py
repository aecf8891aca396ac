"""Which work-groups are run, and how many of the launch's each stands for."""

import copy
import functools
import itertools
import math
from typing import Any

import numpy as np

from hetsched.kernel.counts import VECTOR, WARP

_LANES = 1024
_FINE_LANES = 12288
_FEWEST_GROUPS = 4
_SPREAD = (1.0, 0.6180339887, 0.4142135624)


class Sample:
    """Each group takes whole warps. The first, the last and some in between are run.

    The `probes` are one group and its neighbour in each dimension, from which strides are
    read. The neighbours stand for nothing.
    """

    def __init__(
        self,
        global_size: tuple[int, ...],
        local_size: tuple[int, ...],
        offset: tuple[int, ...],
        fine: bool = False,
    ) -> None:
        self.offset = (*offset, 0, 0, 0)[:3]
        self.dimensions = len(global_size)
        self.local_size = (*local_size, 1, 1)[:3]
        self.global_size = (*global_size, 1, 1)[:3]
        self.grid = tuple(g // n for g, n in zip(self.global_size, self.local_size, strict=True))
        self.group_size = math.prod(local_size)
        self.pitch = -(-self.group_size // WARP) * WARP
        weights = self._choose(max((_FINE_LANES if fine else _LANES) // self.pitch, _FEWEST_GROUPS))
        inner = [
            g for g in weights if all(i < max(n - 1, 1) for i, n in zip(g, self.grid, strict=True))
        ]
        centre = inner[len(inner) // 2]
        neighbours = [self._beside(centre, d) for d in range(3)]
        for group in neighbours:
            weights.setdefault(group, 0.0)
        groups = list(weights)
        self.centre = groups.index(centre)
        self.probes = [(groups.index(g), g[d] - centre[d]) for d, g in enumerate(neighbours)]
        self.weights = np.array([*weights.values()])
        self.groups = np.array(groups, np.int64)
        self.typical = (self.weights > 1) & [group in inner for group in groups]
        """The groups that stand for others, away from the edges."""
        self.size = len(groups) * self.pitch
        self.lane = np.arange(self.size)
        self.slot, within = np.divmod(self.lane, self.pitch)
        x, y, _ = self.local_size
        self.local_ids = np.array([within % x, within // x % y, within // (x * y)], np.uint64)
        self.group_ids = self.groups[self.slot].T.astype(np.uint64)
        self.everyone = Mask(self, within < self.group_size, self.weights[self.slot])

        self.as_launched = self
        """What the kernel's queries are answered from."""

    def in_rows(self, length: int, fine: bool) -> "Sample | None":
        """This 1-D launch as rows of that length, in which a kernel's strides are steady again.

        None unless its groups tile the rows.
        """
        (total, *_), group = self.global_size, self.group_size
        if total % length or total == length or (length % group and group % length):
            return None
        local = (min(length, group), max(group // length, 1))
        rows = Sample((length, total // length), local, self.offset, fine)
        flat = rows.as_launched = copy.copy(self)
        flat.local_ids, flat.group_ids = np.zeros((2, *rows.local_ids.shape), np.uint64)
        flat.local_ids[0] = rows.local_ids[0] + rows.local_ids[1] * local[0]
        flat.group_ids[0] = rows.group_ids[0] + rows.group_ids[1] * rows.grid[0]
        return rows

    def _choose(self, count: int) -> dict[tuple[int, ...], float]:
        total = math.prod(self.grid)
        if total <= count + 2:
            return {index[::-1]: 1.0 for index in np.ndindex(self.grid[::-1])}
        weights: dict[tuple[int, ...], float] = {(0, 0, 0): 1.0}
        # Bounds checks cut the last groups of each dimension short, so each edge is sampled apart.
        sides = [[range(n - 1), range(n - 1, n)] if n > 1 else [range(1)] for n in self.grid]
        for box in itertools.product(*sides):
            size = math.prod(map(len, box))
            stands_for = size - all(0 in side for side in box)
            taken = min(max(round(count * size / total), 1), stands_for)
            axes = sorted(range(3), key=lambda d: -len(box[d]))
            for i in range(taken):
                shares = [(i + 0.5) / taken, *((0.3 + i * step) % 1 for step in _SPREAD[1:])]
                group = tuple(s[int(shares[axes.index(d)] * len(s))] for d, s in enumerate(box))
                if group[0] + 1 in box[0]:
                    # Or every sample could be the first of a row.
                    group = (group[0] + i % 2, *group[1:])
                weights[group] = weights.get(group, 0.0) + stands_for / taken
        return weights

    def _beside(self, group: tuple[int, ...], d: int) -> tuple[int, ...]:
        step = 1 if group[d] + 1 < self.grid[d] else -1 if group[d] else 0
        return (*group[:d], group[d] + step, *group[d + 1 :])


class Mask:
    """The lanes that are running, and how many executions each stands for."""

    def __init__(self, sample: Sample, on: np.ndarray, weight: np.ndarray) -> None:
        self.sample, self.on, self.weight = sample, on, weight

    def only(self, lanes: Any) -> "Mask | None":
        """This very mask if none of its lanes is dropped, and None if all are."""
        if not np.ndim(lanes):
            return self if lanes else None
        on = self.on & lanes
        count = np.count_nonzero(on)
        return (
            self if count == self.count else Mask(self.sample, on, self.weight) if count else None
        )

    def times(self, factor: Any) -> "Mask":
        return Mask(self.sample, self.on, self.weight * factor)

    @functools.cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.on))

    @functools.cached_property
    def first(self) -> int:
        return int(self.on.argmax())

    @functools.cached_property
    def _weights(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        items = self.weight * self.on
        vectors = _largest_of_each(items, VECTOR)
        return items, vectors, _largest_of_each(vectors, WARP // VECTOR)

    @property
    def warp_weights(self) -> np.ndarray:
        return self._weights[2]

    @functools.cached_property
    def group_work(self) -> Any:
        """Each group's running warps, times their weights."""
        return self.warp_weights.reshape(len(self.sample.groups), -1).sum(axis=1)

    @functools.cached_property
    def tally(self) -> np.ndarray:
        """In the order of `Tally`'s fields."""
        groups = self.warp_weights.reshape(len(self.sample.groups), -1).max(axis=1)
        return np.array([part.sum() for part in (*self._weights, groups)])


def _largest_of_each(values: np.ndarray, count: int) -> np.ndarray:
    """By halving, which is several times quicker than a reduction over short rows."""
    while count > 1:
        values, count = np.maximum(values[::2], values[1::2]), count // 2
    return values
