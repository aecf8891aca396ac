"""PathFinder: the cheapest way down a grid, several rows a launch with ghost zones."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "dynamic programming"
SIZES = (300, 150_000, 600_000)
ROWS, GROUP, HEIGHT = 65, 128, 8


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return (rng.integers(10, size=(ROWS, n), dtype=np.uint8),)


def run(rt: Runtime, costs: np.ndarray) -> np.ndarray:
    program = rt.program(Path(__file__).with_suffix(".cl"), f"-DGROUP={GROUP} -DHEIGHT={HEIGHT}")
    n = costs.shape[1]
    grid, best, later = rt.array(costs), rt.array(costs[0].astype(np.int32)), rt.empty(n, np.int32)
    groups = -(-n // (GROUP - 2 * HEIGHT))
    for row in range(1, ROWS, HEIGHT):
        program.descend((groups * GROUP,), (GROUP,), later, best, grid, n, row)
        best, later = later, best
    return best.get()


def reference(costs: np.ndarray) -> np.ndarray:
    from scipy.ndimage import minimum_filter1d

    best = costs[0].astype(np.int32)
    for row in costs[1:]:
        best = minimum_filter1d(best, 3, mode="nearest") + row
    return np.asarray(best)
