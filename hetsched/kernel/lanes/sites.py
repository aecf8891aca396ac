"""What is seen at one memory access: its coalescing, its bank conflicts and its strides."""

import math
from collections.abc import Sequence

import numpy as np

from hetsched.kernel.counts import BANKS, LINE, SECTOR, WARP, Access, Stride, Tally
from hetsched.kernel.lanes.arithmetic import Value
from hetsched.kernel.lanes.memory import Block
from hetsched.kernel.lanes.sample import Mask, Sample

_ALWAYS_MEASURED = 3
_MOST_MEASURED = 12
_MOST_KEPT = 24
_AGREEMENT = 0.7
_IDLE = 1 << 60

Round = tuple[int, float]
"""A loop's present round, and its mean trip count."""


class Site:
    def __init__(self, block: Block, kind: str, line: int, width: int) -> None:
        self.block, self.kind, self.line, self.width = block, kind, line, width
        self.highest = 0
        self._lowest = _IDLE
        self._tally = np.zeros(4)
        self._sums = np.zeros(5)
        self._means = np.ones(5)
        self._measured = 0
        self._last: tuple[int, float] = (0, 0.0)
        self._seen: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._trips: list[float] = []

    def note(self, offset: Value, mask: Mask, rounds: Sequence[Round]) -> None:
        tally = mask.tally
        if not offset.ndim:
            offset = np.full(len(mask.on), offset)
        # Measuring is the costly part, so the last result stands while the lanes stay the same.
        changed = mask.count != self._last[0] or tally[2] > 4 * self._last[1]
        if tally[2] and self._measured < (_MOST_MEASURED if changed else _ALWAYS_MEASURED):
            self._measured += 1
            self._last = (mask.count, tally[2])
            self._means = self._measure(offset, mask) @ mask.warp_weights / tally[2]
        if self.block.space == "local" and not self.block.size:
            self.highest = max(self.highest, int(offset[mask.on].max()))
        self._tally += tally
        self._sums += self._means * tally[2]
        if len(self._seen) < _MOST_KEPT:
            self._seen.setdefault(tuple(index for index, _ in rounds), (offset, mask.on))
            trips = [count for _, count in rounds]
            self._trips = list(map(max, self._trips or trips, trips))

    def _measure(self, offset: np.ndarray, mask: Mask) -> np.ndarray:
        """For each warp: sectors, lines, passes, distinct bytes and `Access.quad_words`."""
        rows = np.where(mask.on, offset, _IDLE).reshape(-1, WARP)
        quads = np.sort(rows.reshape(-1, 4) // 4, axis=1)
        steps = np.where(quads[:, 1:] == _IDLE // 4, 0, np.diff(quads))
        in_a_row = (self.width >= 4) & (steps <= self.width // 4).all(axis=1)
        words = (quads[:, 0] != _IDLE // 4) + np.count_nonzero(steps, axis=1) * ~in_a_row
        rows.sort(axis=1)
        live = rows != _IDLE
        self._lowest = min(self._lowest, int(rows[:, 0].min()))
        self.highest = max(self.highest, int(rows[live].max()))

        def firsts(unit: int) -> Value:
            """Marks one lane for each distinct unit of memory."""
            units, marks = rows // unit, live.copy()
            marks[:, 1:] &= units[:, 1:] != units[:, :-1]
            return marks

        def distinct(unit: int) -> Value:
            return np.count_nonzero(firsts(unit), axis=1) * -(-self.width // unit)

        sectors = lines = passes = np.ones(len(rows), int)
        warps = np.arange(len(rows))[:, None] * BANKS
        if self.block.space == "local":
            word = min(max(self.width, 4), 16)
            banks = (rows // word) % (4 * BANKS // word) + warps
            loads = np.bincount(
                banks[live if self.kind == "atomic" else firsts(word)], None, rows.size
            )
            passes = loads.reshape(-1, BANKS).max(axis=1) * -(-self.width // word)
        else:
            sectors, lines = distinct(SECTOR), distinct(LINE)
            if self.kind == "atomic":
                same = np.bincount((firsts(1).cumsum(axis=1) - 1 + warps)[live], None, rows.size)
                passes = same.reshape(-1, WARP).max(axis=1)
        quad_words = words.reshape(-1, WARP // 4).sum(axis=1)
        return np.array([sectors, lines, passes, distinct(self.width) * self.width, quad_words])

    def summary(self, sample: Sample, looped: bool) -> Access | None:
        if not self._tally[0]:
            return None
        index, (offset, on) = max(self._seen.items(), key=lambda seen: np.count_nonzero(seen[1][1]))
        offsets, ons = (a.reshape(-1, sample.pitch)[:, : sample.group_size] for a in (offset, on))
        items = _item_strides(offsets, ons, sample)
        groups = _group_strides(offsets, ons, sample, items)
        loops = [(self._loop_stride(depth), trips) for depth, trips in enumerate(self._trips)]
        # Where the first work-item would point in the first round, so that sites can be compared.
        strides = np.array([stride or 0 for stride in (*items, *groups)])
        ids = np.concatenate([sample.local_ids[:, on], sample.group_ids[:, on]]).astype(np.int64)
        origins = offset[on] - strides @ ids
        origin = _middle(origins)
        regular = None not in (*items, *groups, *(stride for stride, _ in loops))
        regular = regular and np.mean(np.abs(origins - origin) <= LINE) > _AGREEMENT
        origin -= sum(i * (stride or 0) for i, (stride, _) in zip(index, loops, strict=True))
        span = math.inf if regular else 1.25 * (self.highest - self._lowest) + self.width
        sectors, lines, passes, distinct, quad_words = (self._sums / self._tally[2]).tolist()
        return Access(
            *(self.block.name, self.block.space, self.kind, self.line, self.width),
            float(self._tally[0]),
            Tally(*self._tally.tolist()),
            looped,
            *(sectors, lines, passes, distinct),
            offset=origin,
            span=min(span, self.block.size or math.inf),
            item_strides=items,
            group_strides=groups,
            loops=tuple(loops[::-1]),
            quad_words=quad_words,
            group_sectors=self._group_sectors(sample) if None in items else math.inf,
        )

    def _group_sectors(self, sample: Sample) -> float:
        """The mean of a group's distinct sectors in one execution."""
        counts = []
        for offset, on in list(self._seen.values())[-_MOST_MEASURED:]:
            rows = np.sort(np.where(on, offset // SECTOR, _IDLE).reshape(-1, sample.pitch), axis=1)
            distinct = np.count_nonzero(np.diff(rows), axis=1) + (rows[:, -1] != _IDLE)
            counts += distinct[distinct > 0].tolist()
        return float(np.mean(counts)) * -(-self.width // SECTOR)

    def _loop_stride(self, depth: int) -> Stride:
        """From two executions that differ in that loop's round alone, or else in it first."""
        for strict in (True, False):
            earlier: dict[tuple[int, ...], tuple[int, np.ndarray, np.ndarray]] = {}
            for index, (offset, on) in self._seen.items():
                others = index[:depth] + (index[depth + 1 :] if strict else ())
                round, before, was_on = earlier.setdefault(others, (index[depth], offset, on))
                if round != index[depth] and (both := on & was_on).any():
                    return _stride((offset - before)[both] // (index[depth] - round))
        return 0 if self._trips[depth] <= 1 else None


def _item_strides(offsets: np.ndarray, on: np.ndarray, sample: Sample) -> tuple[Stride, ...]:
    strides = []
    shape = (len(offsets), *sample.local_size[::-1])
    for axis in (3, 2, 1):
        where, live = (np.moveaxis(a.reshape(shape), axis, 0) for a in (offsets, on))
        steps = (where[1:] - where[:-1])[live[1:] & live[:-1]]
        strides.append(_stride(steps))
    return tuple(strides)


def _group_strides(
    offsets: np.ndarray, on: np.ndarray, sample: Sample, items: tuple[Stride, ...]
) -> tuple[Stride, ...]:
    here, strides = sample.centre, []
    for (there, sign), item, size in zip(sample.probes, items, sample.local_size, strict=True):
        if (both := on[there] & on[here]).any() or not sign:
            strides.append(_stride((offsets[there] - offsets[here])[both] * sign))
        else:
            # The probes never got here. Groups mostly go on where their work-items leave off.
            strides.append(item * size if item else None if not any(items) else item)
    return tuple(strides)


def _stride(steps: np.ndarray) -> Stride:
    if not len(steps):
        return 0
    usual = _middle(steps)
    return usual if np.count_nonzero(steps == usual) > _AGREEMENT * len(steps) else None


def _middle(values: np.ndarray) -> int:
    return int(np.partition(values, len(values) // 2)[len(values) // 2])
