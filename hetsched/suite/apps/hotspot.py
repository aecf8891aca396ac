"""HotSpot: the temperature of a chip, stepped through time."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "structured grid"
SIZES = (32, 1024, 2048)
STEPS, CONDUCTION, COOLING, AMBIENT = 16, 0.2, 0.01, 45.0


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return 60 + 20 * rng.random((n, n), np.float32), rng.random((n, n), np.float32) ** 4


def run(rt: Runtime, temperature: np.ndarray, power: np.ndarray) -> np.ndarray:
    program = rt.program(Path(__file__).with_suffix(".cl"))
    n = len(power)
    now, later, heat = rt.array(temperature), rt.empty((n, n), np.float32), rt.array(power)
    for _ in range(STEPS):
        program.conduct((n, n), None, later, now, heat, n, CONDUCTION, COOLING, AMBIENT)
        now, later = later, now
    return now.get()


def reference(temperature: np.ndarray, power: np.ndarray) -> np.ndarray:
    from scipy.ndimage import laplace

    t = temperature.astype(float)
    for _ in range(STEPS):
        t = t + CONDUCTION * laplace(t, mode="nearest") + power + COOLING * (AMBIENT - t)
    return t
