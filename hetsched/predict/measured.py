"""Correcting the model's ranking of one kernel's configurations by a few measured ones.

The model's log error is a Gaussian process over what it knows of each configuration: its
macros, and which resources limit it. Its two scales are those that fit the measurements best.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

_COMMON = 1.0
"""The variance of a factor that all configurations share, as from a card's clock."""
_SLOPE = 0.3
"""The sigma of how much more or less the times spread than the model has them do."""
_SCALES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)
_USUAL_SCALE = 0.2
"""Few points say little about a scale, so it is drawn towards the model's usual error."""
_NOISE = 0.25
"""Of the scale: what no neighbour can tell."""


def features(
    limits: Mapping[str, np.ndarray], macros: Sequence[Sequence[float]]
) -> list[np.ndarray]:
    """Two views of the configurations, a row for each. `limits` has each resource's seconds."""
    times = np.array(list(limits.values())).T
    shares = np.sqrt(times / times.sum(axis=1, keepdims=True))
    logs = np.log1p(np.abs(np.array(macros, float).reshape(len(times), -1)))
    spread = logs.std(axis=0)
    return [
        shares - shares.mean(axis=0),
        (logs - logs.mean(axis=0)) / np.where(spread > 1e-9, spread, 1),
    ]


def corrected(
    predicted: np.ndarray, views: Sequence[np.ndarray], measured: Mapping[int, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Each configuration's seconds, and the sigma of their log. `measured` is by position."""
    known, logs = list(measured), np.log(predicted)
    errors = np.log(list(measured.values())) - logs[known]
    fixed = _COMMON + _SLOPE**2 * np.outer(logs - logs.mean(), logs - logs.mean())
    likeness = [_likeness(view) for view in views]
    means, variances, scores = [], [], []
    for scales in itertools.product(_SCALES, repeat=len(views)):
        prior = fixed + sum(scale**2 * own for scale, own in zip(scales, likeness, strict=True))
        prior += _NOISE**2 * sum(scale**2 for scale in scales) * np.eye(len(logs))
        inverse = np.linalg.inv(seen := prior[np.ix_(known, known)])
        gains = prior[:, known] @ inverse
        means.append(gains @ errors)
        variances.append(prior.diagonal() - (gains * prior[:, known]).sum(axis=1))
        unusual = sum(np.log(scale / _USUAL_SCALE) ** 2 for scale in scales)
        scores.append(-(errors @ inverse @ errors + np.linalg.slogdet(seen)[1] + unusual) / 2)
    weights = np.exp(np.array(scores) - max(scores))
    mean = np.average(means, axis=0, weights=weights)
    variance = np.average(np.add(variances, (np.array(means) - mean) ** 2), axis=0, weights=weights)
    return np.exp(logs + mean), np.sqrt(np.maximum(variance, 0))


def _likeness(view: np.ndarray) -> np.ndarray:
    """A trend, and a smooth rest. Distances count against the mean one."""
    products = view @ view.T
    usual = products.diagonal().mean() or 1.0
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    likeness: np.ndarray = (products / usual + np.exp(-squares / usual)) / 2
    return likeness
