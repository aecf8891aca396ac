"""Online facility location: a point becomes a centre if that saves more than it costs."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "dense linear algebra"
SIZES = (1 << 9, 1 << 17, 1 << 19)
FEATURES, CANDIDATES, GROUP, OPENING_COST_PER_POINT = 32, 16, 64, 20


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Whole coordinates keep every sum exact, so that all devices open the same centres."""
    blobs = rng.integers(0, 12, (FEATURES, 8))
    points = blobs[:, rng.integers(8, size=n)] + rng.integers(0, 3, (FEATURES, n))
    return (points.astype(np.float32, order="C"),)


def run(rt: Runtime, features: np.ndarray) -> np.ndarray:
    program = rt.program(
        Path(__file__).with_suffix(".cl"), f"-DFEATURES={FEATURES} -DGROUP={GROUP}"
    )
    n = features.shape[1]
    points, centre = rt.array(features), rt.zeros(n, np.int32)
    cost, offer = rt.array(np.full(n, 1e5, np.float32)), rt.empty(n, np.float32)
    savings = rt.empty(n // GROUP, np.float32)
    for candidate in range(CANDIDATES):
        program.gain((n,), (GROUP,), savings, offer, cost, points, candidate, n)
        if savings.get().sum(dtype=float) > OPENING_COST_PER_POINT * n:
            program.reassign((n,), None, centre, cost, offer, candidate)
    return centre.get()


def reference(features: np.ndarray) -> np.ndarray:
    n = features.shape[1]
    centre, cost = np.zeros(n, np.int32), np.full(n, 1e5)
    for candidate in range(CANDIDATES):
        offer = ((features - features[:, [candidate]]) ** 2).sum(axis=0)
        if np.maximum(cost - offer, 0).sum() > OPENING_COST_PER_POINT * n:
            centre[offer < cost] = candidate
            cost = np.minimum(cost, offer)
    return centre
