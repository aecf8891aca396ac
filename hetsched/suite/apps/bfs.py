"""Breadth-first search. Each unvisited node looks for a parent, so no two writes meet."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "graph traversal"
SIZES = (1 << 9, 1 << 19, 1 << 21)


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each node's incoming edges, in compressed rows."""
    starts = np.concatenate([[0], np.cumsum(rng.integers(2, 11, n))]).astype(np.int32)
    return starts, rng.integers(n, size=starts[-1], dtype=np.int32)


def run(rt: Runtime, starts: np.ndarray, parents: np.ndarray) -> np.ndarray:
    program = rt.program(Path(__file__).with_suffix(".cl"))
    n = len(starts) - 1
    source = np.arange(n) == 0
    depth, graph = rt.array(source - np.int32(1)), (rt.array(starts), rt.array(parents))
    frontier, found, grew = rt.array(source), rt.empty(n, bool), rt.zeros(1, np.int32)
    for level in range(1, n):
        program.search((n,), None, found, depth, grew, frontier, *graph, level)
        if grew.get()[0] < level:
            break
        frontier, found = found, frontier
    return depth.get()


def reference(starts: np.ndarray, parents: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    incoming = csr_array((np.ones(len(parents)), parents, starts), (len(starts) - 1,) * 2)
    hops = dijkstra(incoming.T, indices=0, unweighted=True)
    return np.where(np.isinf(hops), -1, hops).astype(np.int32)
