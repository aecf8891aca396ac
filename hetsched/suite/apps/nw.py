"""Needleman-Wunsch alignment of two sequences, in a wavefront of tiles."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "dynamic programming"
SIZES = (128, 3072, 6144)
TILE, LETTERS, GAP = 64, 24, 4


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    first, second = rng.integers(LETTERS, size=(2, n), dtype=np.int32)
    scores = rng.integers(-3, 2, (LETTERS, LETTERS)) + 8 * np.eye(LETTERS, dtype=int)
    return first, second, scores.astype(np.int32)


def run(rt: Runtime, first: np.ndarray, second: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns the last row of the table."""
    program = rt.program(
        Path(__file__).with_suffix(".cl"), f"-DT={TILE} -DLETTERS={LETTERS} -DGAP={GAP}"
    )
    n, tiles = len(first), len(first) // TILE
    # Only the tiles' last rows and columns are kept.
    edges = np.zeros((tiles + 1, n + 1), np.int32)
    edges[0], edges[:, 0] = -GAP * np.arange(n + 1), -GAP * TILE * np.arange(tiles + 1)
    rows, columns = rt.array(edges), rt.array(edges)
    given = rt.array(first), rt.array(second), rt.array(scores)
    for diagonal in range(2 * tiles - 1):
        top = max(diagonal - tiles + 1, 0)
        count = min(diagonal, tiles - 1) - top + 1
        program.align((count * TILE,), (TILE,), rows, columns, *given, n, diagonal, top)
    return np.asarray(rows.get()[-1])


def reference(first: np.ndarray, second: np.ndarray, scores: np.ndarray) -> np.ndarray:
    slope = GAP * np.arange(len(second) + 1)
    row = -slope
    for letter in first:
        best = row - GAP
        best[1:] = np.maximum(best[1:], row[:-1] + scores[letter, second])
        row = np.maximum.accumulate(best + slope) - slope
    return row
