"""An application with its inputs at one size."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetsched import JobFuture, Runtime, UsageError

NAMES = (
    *("backprop", "bfs", "cfd", "hotspot", "kmeans", "lud"),
    *("nw", "pathfinder", "similarity", "spmv", "srad", "streamcluster"),
)
SIZES = ("small", "medium", "large")


class Case:
    def __init__(self, name: str, size: str, seed: int = 0) -> None:
        for what, value, known in (("application", name, NAMES), ("size", size, SIZES)):
            if value not in known:
                raise UsageError(f"Unknown {what} {value!r}. Choose from {', '.join(known)}.")
        self.name, self.size, self.seed = name, size, seed
        self.module = importlib.import_module(f"hetsched.suite.apps.{name}")
        self.devices: list[str] = []
        """Those that can run it, where some cannot."""
        self.n: int = self.module.SIZES[SIZES.index(size)]

    @functools.cached_property
    def inputs(self) -> tuple[np.ndarray, ...]:
        arrays: tuple[np.ndarray, ...] = self.module.inputs(
            self.n, np.random.default_rng(self.seed)
        )
        return arrays

    @functools.cached_property
    def expected(self) -> np.ndarray:
        return np.asarray(self.module.reference(*self.inputs))

    def run(self, rt: Any) -> np.ndarray:
        """Each launch is placed on its own."""
        return np.asarray(self.module.run(rt, *self.inputs))

    def submit(self, rt: Runtime, device: str | None = None) -> JobFuture:
        """The application is placed whole."""

        def whole(_: object) -> np.ndarray:
            return self.run(rt)

        whole.__name__ = whole.__qualname__ = self.name
        return rt.submit(whole, size=self.n, device=device or self.devices or None)

    def matches(self, result: np.ndarray) -> bool:
        if self.expected.dtype.kind != "f":
            return np.array_equal(result, self.expected)
        return result.shape == self.expected.shape and np.allclose(
            result, self.expected, rtol=1e-3, atol=2e-4
        )


def make_cases(
    names: Sequence[str] = NAMES, sizes: Sequence[str] = ("medium",), seed: int = 0
) -> list[Case]:
    return [
        Case(name, size, seed) for name in dict.fromkeys(names) for size in dict.fromkeys(sizes)
    ]


def shuffled(count: int, length: int, seed: int) -> list[int]:
    """A queue of positions below `count`, each about equally often."""
    order = np.random.default_rng(seed).permutation(max(length, count))[:length]
    return [int(i % count) for i in order]
