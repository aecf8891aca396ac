"""LU decomposition in blocks, without pivoting."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "dense linear algebra"
SIZES = (48, 768, 1280)
BLOCK = 16


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Diagonally dominant, so that no pivoting is needed."""
    return ((rng.uniform(-1, 1, (n, n)) + n * np.eye(n)).astype(np.float32),)


def run(rt: Runtime, matrix: np.ndarray) -> np.ndarray:
    program = rt.program(Path(__file__).with_suffix(".cl"), f"-DB={BLOCK}")
    n, a = len(matrix), rt.array(matrix)
    for at in range(0, n, BLOCK):
        program.diagonal((BLOCK,), (BLOCK,), a, n, at)
        if rest := n - at - BLOCK:
            program.perimeter((rest,), (BLOCK,), a, n, at)
            program.interior((rest, rest), (BLOCK, BLOCK), a, n, at)
    return a.get()


def reference(matrix: np.ndarray) -> np.ndarray:
    from scipy.linalg import lu_factor

    return np.asarray(lu_factor(matrix.astype(float))[0])
