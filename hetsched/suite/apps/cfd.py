"""The Euler equations on an unstructured mesh: Rusanov's flux, and a two-stage time step."""

from pathlib import Path

import numpy as np

from hetsched import Runtime

DWARF = "unstructured grid"
SIZES = (1 << 8, 1 << 16, 1 << 18)
FACES, STEPS, GAMMA, COURANT = 4, 4, 1.4, 0.05


def inputs(n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each face pairs a cell with a nearby one. The state is density, momentum and energy."""
    neighbours, normals = np.empty((FACES, n), np.int32), np.empty((FACES, 3, n), np.float32)
    for face in range(FACES):
        a, b = np.argsort(np.arange(n) + rng.uniform(0, 500, n)).reshape(-1, 2).T
        neighbours[face, a], neighbours[face, b] = b, a
        outwards = rng.standard_normal((3, n // 2)) / 2
        normals[face][:, a], normals[face][:, b] = outwards, -outwards
    state = np.array([[1.0], [0.3], [0], [0], [2.5]]) + rng.uniform(-0.05, 0.05, (5, n))
    return state.astype(np.float32), neighbours, normals


def run(rt: Runtime, start: np.ndarray, neighbours: np.ndarray, normals: np.ndarray) -> np.ndarray:
    program = rt.program(Path(__file__).with_suffix(".cl"), f"-DFACES={FACES} -DGAMMA={GAMMA}f")
    n = start.shape[1]
    state, mesh = rt.array(start), (rt.array(neighbours), rt.array(normals))
    midway, outflow = rt.empty(start.shape, np.float32), rt.empty(start.shape, np.float32)
    for _ in range(STEPS):
        program.flux((n,), None, outflow, state, *mesh, n)
        program.advance((5 * n,), None, midway, state, outflow, COURANT / 2)
        program.flux((n,), None, outflow, midway, *mesh, n)
        program.advance((5 * n,), None, state, state, outflow, COURANT)
    return state.get()


def reference(start: np.ndarray, neighbours: np.ndarray, normals: np.ndarray) -> np.ndarray:
    def through(u: np.ndarray, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pressure = (GAMMA - 1) * (u[4] - (u[1:4] ** 2).sum(axis=0) / (2 * u[0]))
        speed = (u[1:4] * normal).sum(axis=0) / u[0]
        flux = u * speed + pressure * np.vstack([0 * speed, normal, speed])
        return flux, np.abs(speed) + np.sqrt(GAMMA * pressure / u[0]) * np.linalg.norm(
            normal, axis=0
        )

    def outflow(u: np.ndarray) -> np.ndarray:
        total = np.zeros_like(u)
        for other, normal in zip(neighbours, normals, strict=True):
            (own, wave), (theirs, their_wave) = through(u, normal), through(u[:, other], normal)
            total += (own + theirs - np.maximum(wave, their_wave) * (u[:, other] - u)) / 2
        return total

    state = start.astype(float)
    for _ in range(STEPS):
        state = state - COURANT * outflow(state - COURANT / 2 * outflow(state))
    return state
