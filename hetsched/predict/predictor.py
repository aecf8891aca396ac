"""One price for every (work, device, variant), from the best evidence there is."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import median

import numpy as np

from hetsched.core.values import PIECES, PLAIN, Z90, Cost, Device, Option, Prediction, Work
from hetsched.predict.calibration import Margins
from hetsched.predict.link import Link, Overhead
from hetsched.predict.priors import Prior, Priors, of_program
from hetsched.predict.series import Series
from hetsched.predict.size_fit import SizeFit, distance, scaled
from hetsched.predict.speed_ratio import SpeedRatio

MAX_SHAPES = 256
"""Sizes remembered per kernel and device. The least recently run go first."""
MAX_CURVES = 4096

_NEWS = 1.1
_NEWS_SECONDS = 5e-6
"""A price is worth telling the scheduler once it has moved by both that factor and this time."""
_KERNELS_COMPARED = 128
_TWIN_DOUBT = 8.0
_SURPRISE = 2.0
_SPIKE = 4.0
_MODEL_RATIO_SIGMA = 0.7
_LABEL_SIGMA = 0.5
_UNKNOWN_SIGMA = 2.0
_SHORTEST, _LONGEST = 1e-12, 1e9
_UNKNOWN_SECONDS_PER_ITEM = 5e-9
_Estimate = tuple[float, float, str]
"""Seconds, the sigma of their logarithm, and the basis."""


class _Curve:
    """All that was measured of one kernel variant on one device."""

    __slots__ = ("fit", "runs", "series", "told", "unfitted")

    def __init__(self) -> None:
        self.series: OrderedDict[Work, Series] = OrderedDict()
        self.told: dict[Work, float] = {}
        """Each size's estimate as of the last revision that it caused."""
        self.fit: SizeFit | None = None
        self.unfitted = 0
        self.runs = 0

    def estimate(self, work: Work) -> _Estimate:
        if (series := self.series.get(work)) is not None:
            return series.seconds, 0.15, "history"
        try:
            if self.fit is None or self.unfitted > self.fit.size // 8:
                points = [(seen, series.seconds) for seen, series in self.series.items()]
                with np.errstate(all="raise", under="ignore"):
                    self.fit, self.unfitted = SizeFit(points), 0
            seconds, sigma = self.fit.estimate(work)
        except (ArithmeticError, ValueError):
            seconds = sigma = math.nan
        if self.fit is None or not (_SHORTEST < seconds < _LONGEST and sigma < math.inf):
            # No curve goes through sizes or times that are this far apart.
            return next(reversed(self.series.values())).seconds, _UNKNOWN_SIGMA, "another size"
        # A new label may mean any amount of work at the same size.
        return seconds, math.hypot(sigma, 1.3) if work.label else sigma, self.fit.name


class Predictor:
    """Learns from finished runs and answers from memory. Not thread-safe."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.revision = 0
        self.rejected = 0
        """Samples left out because they were not positive, finite times."""
        self.links: defaultdict[str, Link] = defaultdict(Link)
        self.overheads: defaultdict[str, Overhead] = defaultdict(Overhead)
        self.priors = Priors()
        self._models = {device.key: device.model for device in devices}
        self._kinds = {device.key: device.kind for device in devices}
        self._reference = min(self._kinds, key=lambda key: self._kinds[key] != "cpu", default="")
        """The device from which the others' times are guessed when nothing is known."""
        self._curves: OrderedDict[tuple[str, str], dict[str, _Curve]] = OrderedDict()
        """By kernel and variant, then by device key."""
        self._ratios: dict[tuple[str, str], tuple[int, SpeedRatio | None]] = {}
        self._surprises: dict[str, list[tuple[Series, float]]] = {}
        self._second_runs: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        self._first_run_factors: dict[str, float] = {}
        self._slowdowns: dict[str, float] = {}
        self._margins: defaultdict[str, Margins] = defaultdict(Margins)

    def add_device(self, device: Device) -> None:
        self._models[device.key], self._kinds[device.key] = device.model, device.kind

    # Learning

    def restore(
        self, work: Work, key: str, variant: str, samples: Iterable[float], count: int
    ) -> None:
        """Take up what an earlier process measured, unless this one has measured it too."""
        curve = self._curve(work, key := _filed_under(key, variant), variant)
        if work not in curve.series:
            self._file(work, key, variant, curve, series := Series(samples, count))
            self._margins[key].add_recorded(series.recent)
            curve.runs += count
            self.revision += 1

    def expect(self, work: Work, key: str, prior: Prior) -> None:
        """Take the analytic model's word, which counts for less as runs come in."""
        self.priors.put(work, key, prior)
        self.revision += 1

    def has_run(self, kernel: str) -> bool:
        return (kernel, "") in self._curves or (kernel, PIECES) in self._curves

    def slowdown(self, key: str) -> float:
        """By what factor all work on the device is slower than usual, as under outside load."""
        return self._slowdowns.get(key, 1.0)

    def observe(self, work: Work, key: str, variant: str, seconds: float) -> bool:
        """Learn from one run's kernel time. Return whether the sample was usable."""
        if not 0.0 < seconds < math.inf:
            self.rejected += 1
            return False
        seconds = _bounded(seconds)
        curve = self._curve(work, key := _filed_under(key, variant), variant)
        series = curve.series.get(work)
        if series is None:
            # Among many sizes, one more that falls on the curve changes nothing.
            if len(curve.series) > 16:
                curve.told[work] = curve.estimate(work)[0]
            series = Series([seconds])
            series.seconds *= self._first_run_factors.get(key, 1.0)
            self._file(work, key, variant, curve, series)
            if len(curve.series) > MAX_SHAPES:
                curve.told.pop(curve.series.popitem(last=False)[0], None)
        else:
            curve.series.move_to_end(work)
            self._margins[key].add(series.recent, seconds)
            spike = series.count == 1 and self._doubt_first_runs(key, seconds / series.recent[0])
            usual = 1 / _SURPRISE < seconds / series.seconds < _SURPRISE
            if not spike and (key in self._surprises or not usual):
                self._follow_pace(key, series, seconds)
            series.add(seconds)
        curve.runs += 1
        told = curve.told.get(work, 0.0)
        moved = abs(series.seconds - told) > _NEWS_SECONDS and not (
            told / _NEWS < series.seconds < told * _NEWS
        )
        if moved or (series.count <= 4 and len(curve.series) <= 16):
            curve.told[work] = series.seconds
            curve.unfitted += 1
            self.revision += 1
        return True

    def observe_costs(self, key: str, moved_bytes: int, transfer: float, overhead: float) -> None:
        """Learn what a run took besides its kernel."""
        if moved_bytes:
            self.links[key].add(moved_bytes, transfer)
        self.overheads[key].add(overhead)

    def _curve(self, work: Work, key: str, variant: str) -> _Curve:
        return self._curves.get((work.kernel, variant), {}).get(key) or _Curve()

    def _file(self, work: Work, key: str, variant: str, curve: _Curve, series: Series) -> None:
        """From the inside out, so that Ctrl-C leaves nothing empty for a price to meet."""
        curve.series[work] = series
        curve.unfitted += 1
        self._curves.setdefault((work.kernel, variant), {key: curve})[key] = curve
        if len(self._curves) > MAX_CURVES:
            self._curves.popitem(last=False)

    def _doubt_first_runs(self, key: str, ratio: float) -> bool:
        """Note a second run's ratio to the first, and say whether the first was a spike.

        While most are, the device's other lone timings are taken to be spikes too.
        """
        ratios = self._second_runs[key]
        ratios.append(ratio)
        usual = median(ratios) if len(ratios) >= 3 else 1.0
        factor = usual if usual * _SPIKE < 1 else 1.0
        if not 1 / _SURPRISE < factor / self._first_run_factors.get(key, 1.0) < _SURPRISE:
            self._first_run_factors[key] = factor
            for curves in self._curves.values():
                if (curve := curves.get(key)) is not None:
                    curve.fit = None
                    for series in curve.series.values():
                        if series.count == 1:
                            series.seconds = series.recent[0] * factor
            self.revision += 1
        return ratio * _SPIKE < 1

    def _follow_pace(self, key: str, series: Series, seconds: float) -> None:
        """When unrelated work changes speed together, the device has changed: rescale it all."""
        ratio = seconds / series.seconds
        if abs(seconds - series.seconds) < 10 * _NEWS_SECONDS and series.seconds < 1e-4:
            return
        if ratio * _SPIKE < 1 < self.slowdown(key) < _SURPRISE / ratio:
            # Only the end of the load brings a run back to its old time, so one is proof enough.
            # A smaller drop may be the work's own scatter.
            self._surprises.pop(key, None)
            return self._rescale(key, 1 / self.slowdown(key))
        run = self._surprises.setdefault(key, [])
        if 1 / _SURPRISE < ratio < _SURPRISE:
            del self._surprises[key]
            return
        if run and not 1 / _SURPRISE < ratio / run[-1][1] < _SURPRISE:
            run.clear()
        run.append((series, ratio))
        del run[:-8]
        if len({id(surprised) for surprised, _ in run}) < 4:
            return
        factor = median(ratio for _, ratio in run)
        del self._surprises[key]
        self._rescale(key, factor)

    def _rescale(self, key: str, factor: float) -> None:
        slowdown = self.slowdown(key) * factor
        self._slowdowns[key] = slowdown if slowdown > _SURPRISE else 1.0
        for curves in self._curves.values():
            if (curve := curves.get(key)) is not None:
                curve.fit = None
                for other in curve.series.values():
                    other.rescale(factor)
        self.revision += 1

    # Predicting

    def price(self, work: Work, device: Device, option: Option) -> Cost:
        """Kernel and copies, with an interval, and how long the device would be held."""
        key = _filed_under(device.key, option.variant) if option.needs else device.key
        variant, source = "" if option.variant == PIECES else option.variant, "history"
        curves = self._curves.get((work.kernel, variant), {})
        series = curves[key].series.get(work) if key in curves else None
        # Pieces may not be typical of their launch, so they count only where no whole one has run.
        if series is None and not variant and (pieces := self._curves.get((work.kernel, PIECES))):
            curves = pieces | curves
            if key in pieces and (series := pieces[key].series.get(work)) is not None:
                curves[key], source = pieces[key], "pieces of it"
        if series is None:
            seconds, sigma, basis = (
                of_program(option.needs.estimate)
                if option.needs and not curves
                else self._estimate(work, key, curves)
            )
            seconds, spread = _bounded(seconds), math.exp(Z90 * sigma)
            low, high, samples = seconds / spread, seconds * spread, 0
        else:
            seconds, (low, high), basis = (
                series.seconds,
                series.interval(self._margins[key]),
                source,
            )
            samples, low = series.count, min(low, seconds)
            twin = self._twin_seconds(work, key, curves) if samples <= 5 else 0.0
            if twin and seconds > twin * _TWIN_DOUBT:
                seconds, low, basis = twin, twin / 1.5, "an identical device"
        copies = self.links[key].seconds(option.move_bytes)
        prediction = Prediction(seconds + copies, low + copies / 2, high + copies * 2, basis)
        held = prediction.seconds + self.overheads[key].seconds
        held += option.later_seconds + option.more_seconds
        runs = curves[key].runs if key in curves else 0
        return Cost(option, held, prediction, samples, runs, copies, self._slowdowns.get(key, 1.0))

    def _twin_seconds(self, work: Work, key: str, curves: dict[str, _Curve]) -> float:
        times = [
            curve.series[work].seconds
            for other, curve in curves.items()
            if other != key and work in curve.series and self._twins(key, other)
        ]
        return min(times, default=0.0)

    def _twins(self, key: str, other: str) -> bool:
        return bool(model := self._models.get(key)) and model == self._models.get(other)

    def _estimate(self, work: Work, key: str, curves: dict[str, _Curve]) -> _Estimate:
        """From this device's size fit, and from what the other devices suggest."""
        own = curves.get(key)
        estimates = [own.estimate(work)] if own else []
        if estimates and estimates[0][1] < 0.2:
            return estimates[0]
        prior = self.priors.get(work, key)
        if prior is not None:
            estimates.append(prior)
        for other, curve in curves.items():
            if other == key:
                continue
            seconds, sigma, _ = curve.estimate(work)
            if self._twins(key, other):
                estimates.append((seconds, math.hypot(sigma, 0.1), "an identical device"))
                continue
            usual = self._speed_ratio(key, other)
            if prior is not None and (theirs := self.priors.get(work, other)) is not None:
                # What the counts got wrong is wrong on both devices, and cancels.
                doubt = math.hypot(sigma, min(prior.sigma, _MODEL_RATIO_SIGMA))
                guess = (seconds * prior.seconds / theirs.seconds, doubt, "the model's speed ratio")
            else:
                guess = (seconds * usual(work), math.hypot(sigma, usual.sigma), "other kernels")
            estimates.append(guess)
            if own:
                near = min(list(own.series)[-16:], key=lambda seen: distance(seen, work))
                there, sigma_there, _ = curve.estimate(near)
                sigma = math.hypot(sigma, sigma_there, 0.2 + 0.12 * distance(near, work))
                if work.label != near.label and work.items == near.items:
                    sigma = math.hypot(sigma, _ratio_spread(own, curve, usual))
                ratio = own.series[near].seconds / there * usual(work) / usual(near)
                estimates.append((seconds * ratio, sigma, "its speed ratio at another size"))
        if estimates:
            return _pooled(estimates)
        return self._unseen_kernel(work, key)

    def _speed_ratio(self, key: str, other: str) -> SpeedRatio:
        """How much longer other kernels took on `key` than on `other`."""
        revision, ratio = self._ratios.get((key, other), (0, None))
        if ratio is None or self.revision - revision > len(self._curves) // 4:
            kernels = []
            for curves in list(self._curves.values())[-_KERNELS_COMPARED:]:
                if key in curves and other in curves:
                    here, there = curves[key].series, curves[other].series
                    shared = [work for work in here if work in there][-4:]
                    if shared:
                        kernels.append(
                            [(w, math.log(here[w].seconds / there[w].seconds)) for w in shared]
                        )
            ratio = SpeedRatio(
                (self._kinds.get(key, "cpu"), self._kinds.get(other, "cpu")), kernels
            )
            self._ratios[key, other] = (self.revision, ratio)
        return ratio

    def _unseen_kernel(self, work: Work, key: str) -> _Estimate:
        seconds = scaled(1e-4, work.items * _UNKNOWN_SECONDS_PER_ITEM / 1e-4)
        if key != self._reference:
            seconds *= self._speed_ratio(key, self._reference or key)(work)
        return _bounded(seconds), _UNKNOWN_SIGMA, "no history"


def _filed_under(key: str, variant: str) -> str:
    return "" if variant.startswith(PLAIN) else key


def _ratio_spread(here: _Curve, there: _Curve, usual: SpeedRatio) -> float:
    """The sigma of two devices' log speed ratio, over the work that both have run."""
    logs = [
        math.log(here.series[work].seconds / there.series[work].seconds / usual(work))
        for work in islice(reversed(here.series), 16)
        if work in there.series
    ]
    mean = sum(logs) / max(len(logs), 1)
    return math.sqrt((_LABEL_SIGMA**2 + sum((x - mean) ** 2 for x in logs)) / max(len(logs), 1))


def _bounded(seconds: float) -> float:
    return min(seconds, _LONGEST) if seconds > _SHORTEST else _SHORTEST


def _pooled(estimates: Sequence[_Estimate]) -> _Estimate:
    """A mean of logs under the surest one's name. Disagreement widens the interval.

    The estimates share their evidence, so the weights are steeper than independence calls for.
    """
    _, sigma, basis = min(estimates, key=lambda estimate: estimate[1])
    terms = [(math.log(_bounded(seconds)), max(own, 0.01) ** -4) for seconds, own, _ in estimates]
    total = sum(weight for _, weight in terms)
    centre = sum(log * weight for log, weight in terms) / total
    scatter = sum((log - centre) ** 2 * weight for log, weight in terms) / total
    return math.exp(centre), min(math.sqrt(sigma**2 + scatter), _UNKNOWN_SIGMA), basis
