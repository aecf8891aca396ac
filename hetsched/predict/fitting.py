"""Fitting the default model's constants to measured times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hetsched.kernel.counts import Counts
from hetsched.predict import models
from hetsched.predict.catalogue import revised
from hetsched.predict.profiles import GpuProfile, Profile

_PULL = 0.03
"""How strongly each launch holds a constant to its first value. A few kernels at many sizes
cannot tell all the constants apart, and those that drift would mislead on other kernels."""
_LITTLE_KNOWN, _LOOSER = ("spill_cycles", "unaligned_cycles"), 0.1
"""No document gives these. Held as firmly as the rest, they would push those off their values."""
_GPU_SHARPNESS = 1.5
"""At least. With less overlap a plain copy could not near the bandwidth, as real ones do."""

Timed = Sequence[tuple[Counts, float]]


class Case(NamedTuple):
    """Launches on one device, as columns."""

    profile: Profile
    demands: dict[str, np.ndarray]
    log_seconds: np.ndarray


def case_of(profile: Profile, timed: Timed) -> Case:
    asked = [models.demands(counts, profile) for counts, _ in timed]
    columns = {key: np.array([float(row[key]) for row in asked]) for key in asked[0]}
    return Case(profile, columns, np.log([seconds for _, seconds in timed]))


def fit_constants(devices: Sequence[tuple[Profile, Timed]]) -> dict[str, float]:
    """One set of constants for all these devices. One that is zero stays switched off."""
    first = devices[0][0]
    names = models.gpu.FITTED if isinstance(first, GpuProfile) else models.cpu.FITTED
    guesses = {name: value for name in names if (value := getattr(first, name))}
    return fit_cases([case_of(*device) for device in devices], guesses)


def fit_cases(
    cases: Sequence[Case], guesses: dict[str, float], pull: float = _PULL
) -> dict[str, float]:
    """By robust least squares on log times."""
    from scipy.optimize import least_squares

    names, start = list(guesses), np.log(list(guesses.values()))
    pull *= sum(len(case.log_seconds) for case in cases) ** 0.5
    pulls = np.array([pull * (_LOOSER if name in _LITTLE_KNOWN else 1) for name in names])

    def constants(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(names, np.exp(logs).tolist(), strict=True))

    def errors(logs: np.ndarray) -> np.ndarray:
        misses = [
            np.log(models.seconds_for(columns, revised(profile, "fitted", **constants(logs))))
            - real
            for profile, columns, real in cases
        ]
        miss = np.concatenate(misses)
        # Squared, this grows only linearly in a large miss.
        return np.concatenate([miss / (1 + (miss / 0.1) ** 2) ** 0.25, pulls * (logs - start)])

    low, high = start - 5, start + 5
    for i, name in enumerate(names):
        if name.endswith("sharpness"):
            least = _GPU_SHARPNESS if isinstance(cases[0].profile, GpuProfile) else 1.0
            low[i], high[i] = min(np.log(least), start[i]), np.log(16.0)
        elif name in ("masking", "l1_miss", "dram_scatter", "dram_efficiency"):
            high[i] = max(start[i], 0.0) + 1e-9
    return constants(least_squares(errors, start, bounds=(low, high)).x)
