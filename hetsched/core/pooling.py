"""Share groups of jobs among pools of equal devices, so that the last pool ends soonest."""

import math
from collections.abc import Sequence

import numpy as np

_FEW_JOBS = 64
_SLACK = 1.5
"""A job may always go where it takes at most this multiple of its least time."""


def share_out(
    seconds: Sequence[Sequence[float]],
    counts: Sequence[int],
    ready: Sequence[float],
    sizes: Sequence[int],
) -> list[list[int]]:
    """As `balance`, where a lane has `sizes[lane]` devices and `ready` is their mean."""
    times, width = np.array(seconds), np.array(sizes, float)
    shares = np.zeros(times.shape, int)
    if sum(counts) > _FEW_JOBS:
        fractions, span = _divided(times, counts, ready, width)
        # The programme would split one long job over a pool's members, which cannot be done.
        limit = np.maximum(span / 2, _SLACK * times.min(axis=1, keepdims=True))
        if (fractions[times > limit] > 0).any():
            fractions, _ = _divided(np.where(times > limit, math.inf, times), counts, ready, width)
        shares = np.floor(fractions * np.array(counts)[:, None] + 1e-6).astype(int)
        for g, left in enumerate(np.array(counts) - shares.sum(axis=1)):
            shares[g, np.argsort(shares[g] - fractions[g] * counts[g])[:left]] += 1
        return [list(map(int, row)) for row in shares]
    ends = np.array(ready, float)
    for g in np.argsort(-times.min(axis=1)):
        for _ in range(counts[g]):
            lane = np.argmin(ends + times[g])
            shares[g, lane] += 1
            ends[lane] += times[g, lane] / width[lane]
    return [list(map(int, row)) for row in shares]


def _divided(
    times: np.ndarray, counts: Sequence[int], ready: Sequence[float], width: np.ndarray
) -> tuple[np.ndarray, float]:
    """Each group's share of each lane if jobs could be split at will, and when all then ends."""
    from scipy.optimize import linprog
    from scipy.sparse import coo_array

    loads = times * np.array(counts)[:, None] / width
    scale = float(loads.min(axis=1).sum()) + max(ready)
    groups, lanes = np.nonzero(loads <= 1e6 * scale)
    columns, every = np.arange(1, len(groups) + 1), np.arange(len(width))
    result = linprog(
        # Of plans that end together, the one with less work leaves more room for errors.
        [1.0, *(1e-3 * loads[groups, lanes] * width[lanes] / width.sum() / scale)],
        A_ub=coo_array(
            (
                np.r_[loads[groups, lanes] / scale, -np.ones(len(width))],
                (np.r_[lanes, every], np.r_[columns, 0 * every]),
            )
        ),
        b_ub=-np.array(ready) / scale,
        A_eq=coo_array((np.ones(len(groups)), (groups, columns))),
        b_eq=np.ones(len(counts)),
    )
    fractions = np.zeros(times.shape)
    if not result.success:
        fractions[np.arange(len(counts)), times.argmin(axis=1)] = 1
        return fractions, scale
    fractions[groups, lanes] = np.maximum(result.x[1:], 0)
    return fractions / fractions.sum(axis=1, keepdims=True), float(result.x[0]) * scale
