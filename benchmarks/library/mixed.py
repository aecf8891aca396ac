"""Inputs and independent references for the kernels in `mixed.cl`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

SOURCE = Path(__file__).with_name("mixed.cl")
_F32 = np.float32


@dataclass(frozen=True)
class Case:
    """One kernel at one size. Its first argument, the output, starts as zeros."""

    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    inputs: tuple[Any, ...]
    expected: np.ndarray

    def matches(self, result: np.ndarray) -> bool:
        if self.expected.dtype.kind != "f":
            return np.array_equal(result, self.expected)
        return np.allclose(result, self.expected, rtol=2e-3, atol=2e-4)


def _edge(base: int, scale: float, power: int) -> int:
    return max(16, round(base * scale ** (1 / power) / 16) * 16)


def _count(base: int, scale: float) -> int:
    return max(256, round(base * scale / 256) * 256)


def _matmul(rng: np.random.Generator, scale: float) -> Case:
    n = _edge(320, scale, 3)
    a, b = rng.random((2, n, n), _F32)
    return Case("matmul", (n, n), None, (a, b, n), a @ b)


def _option_price(rng: np.random.Generator, scale: float) -> Case:
    spots = np.linspace(20, 80, 997)
    normal = np.vectorize(lambda x: 0.5 * (1 + math.erf(x / math.sqrt(2))))
    d = (np.log(spots / 50) + 0.02 + 0.045) / 0.3
    prices = spots * normal(d) - 50 * math.exp(-0.02) * normal(d - 0.3)
    picks = rng.integers(len(spots), size=_count(1 << 19, scale))
    inputs = (spots[picks].astype(_F32), 50.0)
    return Case("option_price", picks.shape, None, inputs, prices[picks].astype(_F32))


def _group_sums(rng: np.random.Generator, scale: float) -> Case:
    x = rng.random(_count(1 << 21, scale), _F32)
    return Case("group_sums", x.shape, (64,), (x,), x.reshape(-1, 64).sum(axis=1))


def _blur(rng: np.random.Generator, scale: float) -> Case:
    n = _edge(1024, scale, 2)
    image = rng.random((n, n), _F32)
    padded = np.pad(image, 1, mode="edge")
    mean = np.mean([padded[y : y + n, x : x + n] for y in range(3) for x in range(3)], axis=0)
    return Case("blur", (n, n), None, (image, n), mean)


def _transpose(rng: np.random.Generator, scale: float) -> Case:
    n = _edge(1520, scale, 2)
    matrix = rng.random((n, n), _F32)
    return Case("transpose", (n, n), (16, 16), (matrix, n), matrix.T.copy())


def _sparse_product(rng: np.random.Generator, scale: float) -> Case:
    rows, per_row = _count(1 << 16, scale), 48
    values, x = rng.random((rows, per_row), _F32), rng.random(rows, _F32)
    columns = rng.integers(rows, size=(rows, per_row), dtype=np.int32)
    inputs = (values, columns, x, per_row)
    return Case("sparse_product", (rows,), None, inputs, (values * x[columns]).sum(axis=1))


def _histogram(rng: np.random.Generator, scale: float) -> Case:
    values = rng.integers(4096, size=_count(1 << 21, scale), dtype=np.int32)
    counts = np.bincount(values, minlength=4096).astype(np.int32)
    return Case("histogram", values.shape, None, (values,), counts)


def _scramble(h: np.ndarray, rounds: int) -> np.ndarray:
    for _ in range(rounds):
        h = (h ^ (h >> 15)) * np.uint32(2246822519) + 1
    return h


def _hash(rng: np.random.Generator, scale: float) -> Case:
    ids = np.arange(_count(1 << 18, scale), dtype=np.uint32)
    return Case("hash", ids.shape, None, (64,), _scramble(ids, 64))


def _rare_loop(rng: np.random.Generator, scale: float) -> Case:
    ids = np.arange(_count(1 << 18, scale), dtype=np.uint32)
    ids[::64] = _scramble(ids[::64], 1500)
    return Case("rare_loop", ids.shape, None, (1500,), ids)


def _gravity(rng: np.random.Generator, scale: float) -> Case:
    n = _edge(2560, scale, 2)
    bodies = rng.random((n, 4), _F32)
    squares = sum((bodies[:, None, i] - bodies[None, :, i]) ** 2 for i in range(3))
    return Case(
        "gravity", (n,), None, (bodies, n), (1 / np.sqrt(squares + _F32(0.01))) @ bodies[:, 3]
    )


MAKERS: tuple[Callable[[np.random.Generator, float], Case], ...] = (
    *(_matmul, _option_price, _group_sums, _blur, _transpose),
    *(_sparse_product, _histogram, _hash, _rare_loop, _gravity),
)


def make_cases(scales: tuple[float, ...] = (1.0, 2.0), seed: int = 0) -> list[Case]:
    """Every kernel at each scale. The work is roughly proportional to the scale."""
    rng = np.random.default_rng(seed)
    return [make(rng, scale) for make in MAKERS for scale in scales]


def shuffled_batch(cases: list[Case], launches: int, seed: int = 0) -> list[Case]:
    """The cases, about equally often each, in random order."""
    order = np.random.default_rng(seed).permutation(max(launches, len(cases)))[:launches]
    return [cases[i % len(cases)] for i in order]
