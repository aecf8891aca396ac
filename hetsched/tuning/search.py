"""Which point of a space to measure next: the model's favourites, then a learned surrogate's."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

_OPENING = 5
_MOST_REMEMBERED = 150


class Search:
    """Bayesian optimisation over fixed points. `priors` are predicted seconds, where known."""

    def __init__(
        self, coordinates: Sequence[Sequence[float]], priors: Sequence[float | None], seed: int = 0
    ) -> None:
        logs = np.array([math.log(p) if p else np.nan for p in priors])
        known = logs[~np.isnan(logs)]
        self._prior = np.nan_to_num(logs, nan=np.median(known) if len(known) else 0.0)
        columns = np.column_stack(
            [np.array(coordinates, float).reshape(len(priors), -1), self._prior]
        )
        spans = np.ptp(columns, axis=0)
        self._points = ((columns - columns.min(axis=0)) / np.where(spans, spans, 1))[:, spans > 0]
        self._random = np.random.default_rng(seed)
        self._seen: dict[int, float] = {}
        self._kernel: Any = None

    def tell(self, point: int, seconds: float | None) -> None:
        """None for one that failed."""
        self._seen[point] = math.log(seconds) if seconds else math.inf

    def next(self) -> int | None:
        left = np.setdiff1d(np.arange(len(self._points)), list(self._seen))
        if len(left) <= 1 or not self._points.size:
            return int(left[0]) if len(left) else None
        learned = sum(map(math.isfinite, self._seen.values())) >= _OPENING
        merit = self._improvement(left) if learned else self._opening(left)
        return int(left[np.argmax(merit + 1e-9 * self._random.random(len(left)))])

    def _opening(self, left: np.ndarray) -> Any:
        """The model's favourite, then what it likes and is unlike what has been tried."""
        if self._prior[left].min() < self._prior[list(self._seen)].min(initial=self._prior.max()):
            return -self._prior[left]
        tried = self._points[list(self._seen)]
        apart = np.linalg.norm(self._points[left, None] - tried, axis=2).min(axis=1, initial=1.0)
        edge = np.abs(self._points[left] - 0.5).mean(axis=1)
        return apart - self._prior[left] - edge + 0.3 * self._random.random(len(left))

    def _improvement(self, left: np.ndarray) -> Any:
        from scipy.special import ndtr
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

        tried = list(self._seen)[-_MOST_REMEMBERED:]
        tried = list(dict.fromkeys([min(self._seen, key=self._seen.__getitem__), *tried]))
        logs = np.array([self._seen[point] for point in tried])
        logs = np.minimum(logs, logs[np.isfinite(logs)].max() + 0.2)
        # How slow the slow ones are matters little, and would drown the differences near the best.
        target = np.log1p((logs - logs.min()) / 0.5)
        refit = self._kernel is None or len(self._seen) % 4 == 0
        shape = ConstantKernel(1.0, (0.3, 5)) * Matern(
            [0.8] * self._points.shape[1], (0.25, 5), nu=2.5
        )
        kernel = shape + WhiteKernel(0.02, (3e-3, 0.3)) if refit else self._kernel
        process = GaussianProcessRegressor(
            kernel, normalize_y=True, optimizer="fmin_l_bfgs_b" if refit else None
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            process.fit(self._points[tried], target)
        self._kernel = process.kernel_
        mean, sigma = process.predict(self._points[left], return_std=True)
        z = -mean / np.maximum(sigma, 1e-9)
        return sigma * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
