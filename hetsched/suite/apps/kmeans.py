"""k-means clustering, by Lloyd's algorithm."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "dense linear algebra"
SIZES = (1 << 10, 1 << 17, 1 << 19)
FEATURES, CLUSTERS, ROUNDS, CHUNKS = 16, 12, 4, 64


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    blobs = rng.uniform(-10, 10, (CLUSTERS, FEATURES))
    points = blobs[rng.integers(CLUSTERS, size=n)] + rng.standard_normal((n, FEATURES))
    start = blobs + rng.normal(0, 2, blobs.shape)
    return points.T.astype(np.float32, order="C"), start.astype(np.float32)


def run(rt: Runtime, features: np.ndarray, centres: np.ndarray) -> np.ndarray:
    program = rt.program(
        Path(__file__).with_suffix(".cl"), f"-DFEATURES={FEATURES} -DCLUSTERS={CLUSTERS}"
    )
    n = features.shape[1]
    points, current, nearest = rt.array(features), rt.array(centres), rt.empty(n, np.int32)
    sums = rt.empty((CHUNKS, CLUSTERS, FEATURES + 1), np.float32)
    for _ in range(ROUNDS):
        program.assign((n,), (64,), nearest, points, current, n)
        program.accumulate((FEATURES + 1, CHUNKS), None, sums, points, nearest, n)
        totals = sums.get().sum(axis=0)
        centres = totals[:, :-1] / np.maximum(totals[:, -1:], 1)
        current.set(centres)
    return centres


def reference(features: np.ndarray, centres: np.ndarray) -> np.ndarray:
    from scipy.cluster.vq import kmeans2

    return np.asarray(
        kmeans2(features.T.astype(float), centres.astype(float), ROUNDS, minit="matrix")[0]
    )
