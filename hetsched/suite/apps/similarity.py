"""MapReduce over documents: map each pair to its cosine, and reduce to each one's nearest."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "MapReduce"
SIZES = (32, 1008, 2000)
TERMS = 128


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return (rng.poisson(0.7, (TERMS, n)).astype(np.float32),)


def run(rt: Runtime, counts: np.ndarray) -> np.ndarray:
    """Returns each document's greatest similarity to another."""
    program = rt.program(Path(__file__).with_suffix(".cl"))
    n, documents = counts.shape[1], rt.array(counts)
    scores, best = rt.empty((n, n), np.float32), rt.empty(n, np.float32)
    program.weigh((n,), None, documents, n, TERMS)
    program.map_pairs((n, n), None, scores, documents, n, TERMS)
    program.reduce_nearest((n,), None, best, scores, n)
    return best.get()


def reference(counts: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import pdist, squareform

    distances = squareform(pdist(np.log1p(counts.T), "cosine")) + np.eye(counts.shape[1])
    return np.asarray(1 - distances.min(axis=0))
