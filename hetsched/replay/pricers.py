"""What a replayed policy is told: the truth, or the live predictor's view, perhaps blurred."""

import math
import random
from collections.abc import Mapping, Sequence

from hetsched.core.values import Cost, Device, Option, Prediction, Pricer, Work
from hetsched.replay.workload import Machine, Timing

_EVER = 10**9


class Oracle:
    """Knows each job's median time, and each device's copies and overhead."""

    revision = 0

    def __init__(self, timings: Mapping[Work, Timing], machines: Sequence[Machine]) -> None:
        self._timings = timings
        self._machines = {machine.device.id: machine for machine in machines}

    def price(self, work: Work, device: Device, option: Option) -> Cost:
        machine = self._machines[device.id]
        copies = machine.transfer_seconds(option.move_bytes)
        seconds = self._timings[work].median[device.key] + copies
        prediction = Prediction(seconds, seconds, seconds, "oracle")
        return Cost(
            option,
            seconds + machine.overhead + option.later_seconds,
            prediction,
            _EVER,
            _EVER,
            copies,
        )


class Blurred:
    """Multiplies each (work, device)'s price by a log-normal factor of its own."""

    def __init__(self, inner: Pricer, sigma: float, seed: int) -> None:
        self._inner = inner
        self._sigma = sigma
        self._seed = seed
        self._factors: dict[tuple[Work, str], float] = {}

    @property
    def revision(self) -> int:
        return self._inner.revision

    def price(self, work: Work, device: Device, option: Option) -> Cost:
        if (work, device.key) not in self._factors:
            rng = random.Random(repr((self._seed, work, device.key)))
            self._factors[work, device.key] = math.exp(rng.gauss(0.0, self._sigma))
        factor = self._factors[work, device.key]
        cost = self._inner.price(work, device, option)
        seconds, low, high, basis = cost.prediction
        prediction = Prediction(seconds * factor, low * factor, high * factor, basis)
        return cost._replace(seconds=cost.seconds * factor, prediction=prediction)
