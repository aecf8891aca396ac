"""Where each byte of an array is valid. The runtime and replay both keep it with this."""

import bisect
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

_Holder = TypeVar("_Holder", bound=Hashable)


class Residence(Generic[_Holder]):
    """Bytes that nobody holds have never been written, so there is nothing to copy."""

    def __init__(self, nbytes: int) -> None:
        # Replaced together and never changed, so that an estimate can read them without a lock.
        self._runs: tuple[list[int], list[frozenset[_Holder]]] = [0, nbytes], [frozenset()]

    def runs(self, lo: int, hi: int) -> Iterator[tuple[int, int, frozenset[_Holder]]]:
        """The range in parts, each with those that hold it."""
        edges, holders = self._runs
        at = bisect.bisect(edges, lo) - 1
        while lo < hi:
            end = min(edges[at + 1], hi)
            yield lo, end, holders[at]
            lo, at = end, at + 1

    def missing(
        self, holder: _Holder, lo: int, hi: int
    ) -> list[tuple[int, int, frozenset[_Holder]]]:
        """The parts that others hold and `holder` does not."""
        return [run for run in self.runs(lo, hi) if run[2] and holder not in run[2]]

    def write(self, holder: _Holder, lo: int, hi: int) -> None:
        self._replace(lo, hi, [(lo, frozenset([holder]))])

    def copy(self, holder: _Holder, lo: int, hi: int) -> None:
        """The holder has received the range as it is."""
        self._replace(lo, hi, [(at, held and held | {holder}) for at, _, held in self.runs(lo, hi)])

    def drop(self, holder: _Holder, lo: int, hi: int) -> None:
        self._replace(lo, hi, [(at, held - {holder}) for at, _, held in self.runs(lo, hi)])

    def _replace(self, lo: int, hi: int, runs: list[tuple[int, frozenset[_Holder]]]) -> None:
        if lo >= hi:
            return
        edges, holders = self._runs
        first, last = bisect.bisect_left(edges, lo), bisect.bisect(edges, hi)
        if last < len(edges):
            runs.append((hi, holders[last - 1]))
        else:
            last -= 1
        starts, held = edges[:first], holders[:first]
        for start, these in runs:
            if not held or held[-1] != these:
                starts.append(start)
                held.append(these)
        self._runs = starts + edges[last:], held + holders[last:]
