"""Loads that the rounds of unrolled loops share, and the registers that they take."""

import math
from typing import NamedTuple

import numpy as np

from hetsched.kernel.counts import Access

_MOST_ROUNDS = 1 << 16
"""No compiler unrolls more."""
_LLVM_ROUNDS = 3000
"""LLVM stops unrolling at a size of 16,384, and a round that loads and adds has a size of five."""


class Reuse(NamedTuple):
    kept: float = 1.0
    """The share of the loads that are of a new address."""
    later_words: int = 0
    """The distinct ones that any result but the first needs."""
    waiting_words: int = 0
    """The most that have been loaded, and are yet to be used again, in the source's order."""


def reuse_of(access: Access, depth: int, results: int) -> Reuse:
    """Over the `depth` innermost loops, whose rounds add to so many results in turn."""
    loops = [(stride, round(trips)) for stride, trips in access.loops[:depth]]
    rounds = math.prod(trips for _, trips in loops)
    if not 1 < rounds <= _MOST_ROUNDS or any(stride is None for stride, _ in loops):
        return Reuse()
    kept = len(np.unique(_offsets(loops))) / rounds
    offsets = _offsets(loops[:-1] if rounds > _LLVM_ROUNDS else loops)
    firsts, lasts = (np.unique(order, return_index=True)[1] for order in (offsets, offsets[::-1]))
    changes = np.bincount(firsts, None, len(offsets)) - np.bincount(lasts, None, len(offsets))[::-1]
    words = -(-access.width // 4)
    later = np.unique(np.delete(offsets, np.s_[::results]) if results > 1 else offsets)
    return Reuse(kept, len(later) * words, int(changes.cumsum().max()) * words)


def _offsets(loops: list[tuple[int | None, int]]) -> np.ndarray:
    """In the order of execution."""
    offsets = np.zeros(1, np.int64)
    for stride, trips in loops:
        offsets = np.add.outer(np.arange(trips) * (stride or 0), offsets).ravel()
    return offsets
