"""Repeated products of a vector with a sparse matrix whose rows differ greatly in length."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "sparse linear algebra"
SIZES = (1 << 8, 1 << 17, 1 << 19)
PRODUCTS = 12


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Compressed rows, each of which sums to about one."""
    lengths = np.minimum(8 * (1 + rng.pareto(1.5, n)), n // 4).astype(int)
    rows = np.repeat(np.arange(n), lengths)
    columns = (rows + rng.integers(-4000, 4000, len(rows))) % n
    values = rng.uniform(0.5, 1.5, len(rows)) / lengths[rows]
    starts = np.concatenate([[0], np.cumsum(lengths)])
    return (
        values.astype(np.float32),
        columns.astype(np.int32),
        starts.astype(np.int32),
        rng.random(n, np.float32),
    )


def run(
    rt: Runtime, values: np.ndarray, columns: np.ndarray, starts: np.ndarray, vector: np.ndarray
) -> np.ndarray:
    program = rt.program(Path(__file__).with_suffix(".cl"))
    matrix = rt.array(values), rt.array(columns), rt.array(starts)
    x, y = rt.array(vector), rt.empty(vector.shape, np.float32)
    for _ in range(PRODUCTS):
        program.multiply(vector.shape, None, y, *matrix, x)
        x, y = y, x
    return x.get()


def reference(
    values: np.ndarray, columns: np.ndarray, starts: np.ndarray, vector: np.ndarray
) -> np.ndarray:
    from scipy.sparse import csr_array

    matrix = csr_array((values.astype(float), columns, starts), (len(vector),) * 2)
    for _ in range(PRODUCTS):
        vector = matrix @ vector
    return vector
