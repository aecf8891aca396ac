"""Learning how far the analytic model is off on one device, from the kernels that ran there.

It is a Gaussian process over what the model says the time is made of, so a kernel is
corrected by those like it, and one unlike any keeps the model's time and a wide interval.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import msgspec
import numpy as np

from hetsched.core.values import Z90
from hetsched.kernel.character import totals_of
from hetsched.kernel.counts import Counts
from hetsched.predict import models
from hetsched.predict.calibration import nine_in_ten
from hetsched.predict.profiles import GpuProfile, Profile

SKETCH_METHOD = 1
"""Raise it when a model's demands change their meaning. Older sketches are then ignored."""
MIN_KERNELS = 4
MAX_EXAMPLES = 128
_SIZES_PER_KERNEL = 3
_OTHER_MODELS_SIGMA = 0.8
_DOUBT_SIGMA = 0.7


class Sketch(NamedTuple):
    """What one launch asks of one device. Unlike a time, it outlives a new calibration."""

    demands: dict[str, float]
    doubts: int
    traits: tuple[float, ...]
    totals: dict[str, float]
    """What `suite characterize` needs."""


class Estimate(NamedTuple):
    seconds: float
    features: tuple[float, ...]


class Example(NamedTuple):
    kernel: str
    estimate: Estimate
    measured_seconds: float


def sketch_of(counts: Counts, profile: Profile) -> Sketch:
    demands = {name: float(value) for name, value in models.demands(counts, profile).items()}
    looped = counts.looped.items / (counts.instructions.items or 1.0)
    traits = (counts.divergence, min(looped, 1.0), float(bool(counts.doubts)))
    return Sketch(demands, len(counts.doubts), traits, totals_of(counts))


def estimate(sketch: Sketch, profile: Profile) -> Estimate:
    limits = models.limits(asked := defaultdict(float, sketch.demands), profile)
    launch, total = profile.launch_us * 1e-6, float(sum(limits.values()))
    shares = [math.sqrt(time / (launch + total)) for time in (launch, *limits.values())]
    return Estimate(
        launch + float(models.combined(limits, asked, profile)), (*shares, *sketch.traits)
    )


def model_sigma(profile: Profile) -> float:
    """Of the model's log error on a kernel that it was not fitted to."""
    checked = profile.origins.get("launch_us") in ("fitted", "measured")
    if isinstance(profile, GpuProfile):
        return profile.log_error or (0.4 if checked else 0.6)
    return 0.6 if checked else 0.8


def with_doubts(sigma: float, doubts: int) -> float:
    return math.hypot(sigma, _DOUBT_SIGMA * math.sqrt(min(doubts, 4)))


def spread(profile: Profile, doubts: int, model: str) -> float:
    """The factor either way of an interval meant to hold nine launches in ten."""
    sigma = model_sigma(profile) if model == "default" else _OTHER_MODELS_SIGMA
    return math.exp(Z90 * with_doubts(sigma, doubts))


class Correction(msgspec.Struct, frozen=True):
    """A trained model as plain numbers, so that using it needs no scikit-learn."""

    kernels: list[str]
    points: list[tuple[float, ...]]
    weights: list[float]
    precision: list[list[float]]
    common: float
    signal: float
    length: float
    noise: float
    stretch: float = 1.0
    """By how much the process's own sigma must grow, to hold on kernels that were left out."""

    def __call__(self, features: Sequence[float]) -> tuple[float, float]:
        """The mean and sigma of the logarithm of measured over estimated time."""
        distances = ((np.array(self.points) - features) ** 2).sum(axis=1)
        likeness = self.common + self.signal * np.exp(-distances / (2 * self.length**2))
        explained = likeness @ np.array(self.precision) @ likeness
        variance = max(self.common + self.signal - explained, 0.0) + self.noise
        return float(likeness @ self.weights), self.stretch * math.sqrt(variance)


def usual_error(examples: Sequence[Example], profile: Profile) -> tuple[float, float]:
    """Until a `Correction` is trained: the median log error, drawn towards zero, and a sigma."""
    errors = [_error(own[-1]) for own in _by_kernel(examples)]
    usual = median(errors) * len(errors) / (len(errors) + 2) if errors else 0.0
    return usual, nine_in_ten((abs(e - usual) / Z90 for e in errors), model_sigma(profile))


def train(examples: Sequence[Example]) -> Correction:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

    kernels = _by_kernel(examples)
    chosen = [example for own in kernels for example in own[-_SIZES_PER_KERNEL:]][-MAX_EXAMPLES:]
    points = [example.estimate.features for example in chosen]
    # The floor on the noise keeps a kernel's other sizes from passing as independent evidence.
    shape = ConstantKernel(0.3, "fixed") + ConstantKernel(0.2, (0.05, 4)) * RBF(0.6, (0.4, 2))
    process = GaussianProcessRegressor(shape + WhiteKernel(0.1, (0.06, 4)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        process.fit(np.array(points), np.array([_error(example) for example in chosen]))
    fitted, precision = process.kernel_, np.linalg.inv(process.L_ @ process.L_.T)
    misses = _misses_left_out(precision, process.alpha_, [example.kernel for example in chosen])
    return Correction(
        [own[0].kernel for own in kernels],
        points,
        process.alpha_.tolist(),
        precision.tolist(),
        common=float(fitted.k1.k1.constant_value),
        signal=float(fitted.k1.k2.k1.constant_value),
        length=float(fitted.k1.k2.k2.length_scale),
        noise=float(fitted.k2.noise_level),
        stretch=nine_in_ten(misses, Z90) / Z90,
    )


def _misses_left_out(precision: np.ndarray, weights: np.ndarray, kernels: list[str]) -> list[float]:
    """Each kernel's error in sigmas, had it been left out. That needs no new fit."""
    misses = []
    for kernel in dict.fromkeys(kernels):
        own = np.flatnonzero(np.array(kernels) == kernel)
        covariance = np.linalg.inv(precision[np.ix_(own, own)])
        misses.append(abs(covariance[-1] @ weights[own]) / math.sqrt(covariance[-1, -1]))
    return [float(miss) for miss in misses]


def _error(example: Example) -> float:
    """Clipped, so that one kernel that the counts missed altogether cannot lead the rest."""
    return min(max(math.log(example.measured_seconds / example.estimate.seconds), -3.0), 3.0)


def _by_kernel(examples: Sequence[Example]) -> list[list[Example]]:
    kernels = defaultdict(list)
    for example in examples:
        kernels[example.kernel].append(example)
    return list(kernels.values())
