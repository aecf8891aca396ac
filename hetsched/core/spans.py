"""Bookkeeping for byte ranges `[lo, hi)`."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class SpanIndex(Generic[_T]):
    """Finds the items whose ranges overlap a given one, without looking at the rest.

    Items are filed by the power of two above their length, which bounds how far before
    the given range an overlapping one can start.
    """

    def __init__(self) -> None:
        self._shelves: dict[int, list[tuple[int, int, int, _T]]] = {}
        self._serial = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._shelves)

    def __iter__(self) -> Iterator[_T]:
        return (entry[3] for shelf in self._shelves.values() for entry in shelf)

    def add(self, lo: int, hi: int, item: _T) -> None:
        shelf = self._shelves.setdefault((hi - lo).bit_length(), [])
        bisect.insort(shelf, (lo, hi, next(self._serial), item))

    def discard(self, lo: int, hi: int, item: _T) -> None:
        shelf = self._shelves.get((hi - lo).bit_length(), [])
        for at in range(
            bisect.bisect_left(shelf, (lo, hi)), bisect.bisect_left(shelf, (lo, hi + 1))
        ):
            if shelf[at][3] is item:
                del shelf[at]
                if not shelf:
                    del self._shelves[(hi - lo).bit_length()]
                return

    def overlapping(self, lo: int, hi: int) -> list[_T]:
        found: list[_T] = []
        for bits, shelf in self._shelves.items():
            near = shelf[bisect.bisect(shelf, (lo - (1 << bits),)) : bisect.bisect(shelf, (hi,))]
            found += [item for _, end, _, item in near if end > lo]
        return found


class Marks(Generic[_T]):
    """Disjoint ranges that each carry a value."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int, _T]] = []
        """Replaced, never changed, so that it can be read without a lock."""

    def find(self, lo: int, hi: int) -> _T | None:
        """The value of the first marked range that overlaps."""
        ranges = self.ranges
        at = bisect.bisect(ranges, lo, key=lambda marked: marked[1])
        return ranges[at][2] if at < len(ranges) and ranges[at][0] < hi else None

    def put(self, lo: int, hi: int, value: _T | None) -> None:
        """Mark a range, or with None clear it."""
        ranges = self.ranges
        first = bisect.bisect_left(ranges, lo, key=lambda marked: marked[1])
        last = bisect.bisect(ranges, hi, key=lambda marked: marked[0])
        rest = []
        for start, end, old in ranges[first:last]:
            if old is value:
                lo, hi = min(lo, start), max(hi, end)
                continue
            rest += [(start, min(end, lo), old)] if start < lo else []
            rest += [(max(start, hi), end, old)] if end > hi else []
        rest += [] if value is None else [(lo, hi, value)]
        self.ranges = [*ranges[:first], *sorted(rest, key=lambda r: r[0]), *ranges[last:]]
