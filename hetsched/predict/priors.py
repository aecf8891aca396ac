"""What the analytic model expects of kernels, at the few sizes that were counted."""

import math
from typing import NamedTuple

from cachetools import FIFOCache

from hetsched.core.values import Work
from hetsched.predict.size_fit import distance, effort, scaled

_MAX_KERNELS = 4096
_MAX_SIZES = 32


class Prior(NamedTuple):
    seconds: float
    sigma: float
    """Of their logarithm."""
    basis: str


UNTIMED = Prior(10.0, 2.0, "no history")
"""For a whole program that has never run: nine in ten take from 0.4 s to 4 minutes."""
_ESTIMATE_SIGMA = 0.15
"""Owners round up, so nine in ten of their programs end within 1.3 times their word."""


def of_program(estimate: float) -> Prior:
    return Prior(estimate, _ESTIMATE_SIGMA, "its owner's estimate") if estimate else UNTIMED


class Priors:
    def __init__(self) -> None:
        self._kernels: FIFOCache[str, FIFOCache[Work, dict[str, Prior]]] = FIFOCache(_MAX_KERNELS)

    def put(self, work: Work, key: str, prior: Prior) -> None:
        self._kernels.setdefault(work.kernel, FIFOCache(_MAX_SIZES)).setdefault(work, {})[key] = (
            prior
        )

    def sizes(self, kernel: str, key: str = "") -> list[Work]:
        """Those that were counted, for that device or for any."""
        return [
            work for work, by in (self._kernels.get(kernel) or {}).items() if not key or key in by
        ]

    def get(self, work: Work, key: str) -> Prior | None:
        sizes = self._kernels.get(work.kernel)
        if not sizes:
            return None
        near = work if work in sizes else min(sizes, key=lambda other: distance(other, work))
        if (prior := sizes[near].get(key)) is None or near is work:
            return prior
        seconds = scaled(prior.seconds, effort(work) / effort(near))
        return Prior(
            seconds, min(math.hypot(prior.sigma, 0.3 * distance(near, work)), 2.0), prior.basis
        )
