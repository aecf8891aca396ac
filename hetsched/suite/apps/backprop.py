"""Back-propagation with momentum, through a network with one wide input layer."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "unstructured grid"
SIZES = (1 << 8, 1 << 16, 1 << 18)
HIDDEN, SAMPLES, RATE, MOMENTUM, TARGET = 16, 8, 0.3, 0.3, 0.1


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    samples = rng.standard_normal((SAMPLES, n), np.float32) / np.float32(n**0.5)
    return (
        samples,
        rng.standard_normal((n, HIDDEN), np.float32),
        rng.standard_normal(HIDDEN, np.float32),
    )


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x)))


def run(rt: Runtime, samples: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the last change in the first layer's weights, in units of its largest."""
    program = rt.program(Path(__file__).with_suffix(".cl"), f"-DHIDDEN={HIDDEN}")
    n = len(first)
    data, weights, change = rt.array(samples), rt.array(first), rt.zeros(first.shape, np.float32)
    sums, blame = rt.empty((n // HIDDEN, HIDDEN), np.float32), rt.empty(HIDDEN, np.float32)
    for sample in range(SAMPLES):
        program.forward((HIDDEN, n), (HIDDEN, HIDDEN), sums, data, weights, sample * n)
        hidden = _sigmoid(sums.get().sum(axis=0))
        output = _sigmoid(hidden @ second)
        error = output * (1 - output) * (TARGET - output)
        blame.set((hidden * (1 - hidden) * second * error).astype(np.float32))
        program.adjust((HIDDEN, n), None, weights, change, data, blame, sample * n, RATE, MOMENTUM)
    last = change.get()
    return np.asarray(last / np.abs(last).max())


def reference(samples: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    from scipy.special import expit

    weights, change = first.astype(float), np.zeros(first.shape)
    for x in samples:
        hidden = expit(x @ weights)
        output = expit(hidden @ second)
        slope = (TARGET - output) * output * (1 - output) * second * hidden * (1 - hidden)
        change = RATE * np.outer(x, slope) + MOMENTUM * change
        weights += change
    return np.asarray(change / np.abs(change).max())
