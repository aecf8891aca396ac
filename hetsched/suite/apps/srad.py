"""Speckle-reducing anisotropic diffusion of an ultrasound image (Yu and Acton, 2002)."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "structured grid"
SIZES = (32, 768, 1536)
STEPS, RATE = 6, 0.125


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    return (rng.random((n, n), np.float32),)


def run(rt: Runtime, picture: np.ndarray) -> np.ndarray:
    program = rt.program(Path(__file__).with_suffix(".cl"))
    n = len(picture)
    now, later, flow = rt.array(picture), rt.empty((n, n), np.float32), rt.empty((n, n), np.float32)
    sums = rt.empty((2, n), np.float32)
    program.brighten((n * n,), None, now)
    for _ in range(STEPS):
        program.moments((n,), None, sums, now, n)
        mean, square = sums.get().sum(axis=1, dtype=float) / n**2
        program.coefficient((n, n), None, flow, now, n, square / mean**2 - 1)
        program.diffuse((n, n), None, later, now, flow, n, RATE)
        now, later = later, now
    program.darken((n * n,), None, now)
    return now.get()


def reference(picture: np.ndarray) -> np.ndarray:
    image = np.exp(picture.astype(float))
    for _ in range(STEPS):
        speckle, p = image.var() / image.mean() ** 2, np.pad(image, 1, "edge")
        steps = np.array([p[:-2, 1:-1], p[1:-1, :-2], p[2:, 1:-1], p[1:-1, 2:]]) - image
        gradient, curve = (steps**2).sum(axis=0) / image**2, steps.sum(axis=0) / image
        local = (gradient / 2 - curve**2 / 16) / (1 + curve / 4) ** 2
        flow = np.clip(1 / (1 + (local - speckle) / (speckle * (1 + speckle))), 0, 1)
        f = np.pad(flow, 1, "edge")
        image = image + RATE * (np.array([flow, flow, f[2:, 1:-1], f[1:-1, 2:]]) * steps).sum(
            axis=0
        )
    return np.asarray(np.log(image))
