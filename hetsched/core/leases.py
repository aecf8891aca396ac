"""Placing a queue of launches, for a lease of time after which it may move.

The queue is one job. Its work is its first launch, and its options carry the time of the rest.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hetsched.core.jobs import Grant
from hetsched.core.policies.trials import TRIAL
from hetsched.core.values import Cost, Option, Work

SHARED_SECONDS = 0.04
"""A lease's length while others wait. Renewing one idles the device for about a millisecond."""
SHARED_IDLE_SECONDS = 2e-3
"""An unused lease then ends after this. Longer would bridge more of the host's pauses."""
LONGEST_SECONDS = 0.32
"""While nobody waits and the queue's kernels stay the same, leases double up to this."""
SPARE_SECONDS = 2e-3
"""Of a lease, for kernels that it does not name. Asking about each would cost as much."""
SWITCH_SECONDS = 1e-3
"""What a change of device costs, copies aside: the queue drains, and asks."""
_TRIAL_PATIENCE = 2.0
"""A program is built for a device that never ran it once it has taken so many builds' time."""
_PROMISING_PATIENCE = 0.25
"""The same where earlier runs gained by that device. A program that ends at once still loses."""


class Launches(NamedTuple):
    """Some launches of one kernel."""

    kernel: int
    work: Work
    repeats: float
    devices: Sequence[str]
    """Those that can run it."""


class Terms(NamedTuple):
    seconds: float
    idle_seconds: float
    covered: dict[int, float]
    """The kernels that may run under the lease, with their predicted times."""


@dataclass
class Tenancy:
    """What is remembered of a queue from one lease to the next."""

    device: str = ""
    seconds: float = 0.0
    kernels: frozenset[int] = frozenset()
    recent: Sequence[Launches] = ()
    """What ran under its last lease."""
    steady_seconds: float = 0.0
    """For so long it has run no other kernels than these."""


class Outlook:
    """The launches that wait in a queue, or else those that it has lately run, on each device."""

    def __init__(
        self,
        waiting: Sequence[Launches],
        missing_bytes: Mapping[str, int],
        tenancy: Tenancy,
        price: Callable[[Work, Option], Cost],
    ) -> None:
        self._first, self._tenancy = waiting[0], tenancy
        self._known = {each.kernel: each for each in (*tenancy.recent, *waiting)}
        self._times = {
            kernel: {id: price(each.work, Option(id)).prediction.seconds for id in each.devices}
            for kernel, each in self._known.items()
        }
        first = self._first
        copying = (
            price(first.work, Option(*pair)).transfer_seconds for pair in missing_bytes.items()
        )
        self._switch = SWITCH_SECONDS + max(copying, default=0.0)
        # A program that waits for each launch shows only one. It will likely go on as it has.
        repeats = any(each.kernel == first.kernel for each in tenancy.recent)
        ahead = [*waiting, *(tenancy.recent if repeats else ())]
        totals = {id: sum(self._seconds(each, id) for each in ahead) for id in first.devices}
        # What has been steady for long will be for about as long again, which pays for a move.
        span = min(totals.values())
        share = span / max(span, tenancy.steady_seconds * repeats)
        self.options = tuple(
            Option(
                id,
                math.ceil(missing_bytes.get(id, 0) * share),
                later_seconds=SWITCH_SECONDS * (tenancy.device not in ("", id)),
                more_seconds=max(total - self._times[first.kernel][id], 0.0),
            )
            for id, total in totals.items()
        )
        self.seconds = span

    def _seconds(self, launches: Launches, device: str) -> float:
        """Other kernels than the first may leave for a better device, and come back."""
        times = self._times[launches.kernel]
        away = min(times.values(), default=0.0) + 2 * self._switch
        if launches.kernel == self._first.kernel:
            return launches.repeats * times.get(device, away)
        return launches.repeats * min(times.get(device, away), away)

    def terms(self, grant: Grant, device: str, contended: bool) -> Terms:
        """Also notes the lease in the tenancy."""
        tenancy, first = self._tenancy, self._times[self._first.kernel]
        kernels = frozenset(self._known)
        steady = kernels <= tenancy.kernels
        seconds = SHARED_SECONDS
        if steady and device == tenancy.device and not contended:
            seconds = min(2 * tenancy.seconds, LONGEST_SECONDS)
        tenancy.steady_seconds *= steady
        tenancy.device, tenancy.seconds, tenancy.kernels = device, seconds, kernels
        # If the first launch was sent to a slow device, others that lose no more may follow it.
        tolerated = 0.0 if grant.why == TRIAL else first[device] / min(first.values())
        covered = {
            kernel: times[device]
            for kernel, times in self._times.items()
            if times.get(device, math.inf)
            <= tolerated * (min(times.values(), default=0.0) + 2 * self._switch)
        }
        return Terms(seconds, SHARED_IDLE_SECONDS if contended else SHARED_SECONDS, covered)

    @property
    def kernels(self) -> Sequence[int]:
        return list(self._known)


def is_worth_building(
    build_seconds: float,
    busy_seconds: float,
    waiting_seconds: float,
    here: Cost,
    there: Cost,
    earlier_gain: float,
) -> bool:
    """Whether to build a program for one more device.

    The program has run, or is about to, for `busy_seconds`, and waits for other programs for
    `waiting_seconds`. In the history, that device would have saved it `earlier_gain`.
    """
    if earlier_gain > build_seconds and busy_seconds > _PROMISING_PATIENCE * build_seconds:
        return True
    saved = 1 - there.prediction.seconds / here.prediction.seconds
    gain = busy_seconds * (saved if there.kernel_samples else 1 / _TRIAL_PATIENCE)
    return max(gain, waiting_seconds) > build_seconds
