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
WORTH_SHARING_SECONDS = 300e-6
"""As WORTH_SHARING in native/platform/queue/queue.h."""
PATIENCE = 1.0
"""A program is built for a further device once that would have saved so many builds' time. The
build runs beside the program, but an exit must wait for it."""
FIRST_BUILD_SECONDS = 0.3
"""What a compiler takes at least. A build that came from a cache says nothing of that."""
_COPIED_BYTES_A_SECOND = 1e9
"""Into fresh pages, which is what a probe's copies cost the program."""
_PROBE_PATIENCE = 10.0
"""A shape has run for so many times that cost before it is probed."""
_WHOLE_PATIENCE = 50.0
"""The program has run for so many launches' time before one is probed whole, since an exit must
wait for that too. A time that is known is checked as rarely."""
_DARING_SECONDS = 2.0
"""A launch so long can wait while another device compiles for a real piece of it."""
_KNOWN_SPREAD = 2.0
"""A time that is fitted from other sizes counts as known if its interval is within this factor."""


class Launches(NamedTuple):
    """Some launches of one kernel."""

    kernel: int
    work: Work
    repeats: float
    devices: Sequence[str]
    """Those that can run it."""
    splits: bool = False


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

    def could_use_help(self, waiting: int) -> bool:
        """Whether a further device could take pieces of a launch, or one of several that wait."""
        return any(
            max(self._times[kernel].values(), default=0.0) >= WORTH_SHARING_SECONDS
            and (each.splits or waiting > 1 or len(self._known) > 1)
            for kernel, each in self._known.items()
        )

    def terms(self, grant: Grant, device: str, contended: bool, is_helped: bool = False) -> Terms:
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
        if is_helped and grant.why != TRIAL:
            tolerated = math.inf  # the client gives each launch to the device that ends it first
        covered = {
            kernel: times[device]
            for kernel, times in self._times.items()
            if device in times
            and times[device] <= tolerated * (min(times.values()) + 2 * self._switch)
        }
        return Terms(seconds, SHARED_IDLE_SECONDS if contended else SHARED_SECONDS, covered)

    @property
    def kernels(self) -> Sequence[int]:
        return list(self._known)


def is_known(cost: Cost) -> bool:
    low, high = cost.prediction.low, cost.prediction.high
    return bool(cost.samples or (cost.kernel_samples and high < _KNOWN_SPREAD * low))


def gain(here: float, there: float | None, shares: bool) -> float:
    """What a second device saves of a launch. One that was never timed is hoped to be as fast."""
    if shares and here >= WORTH_SHARING_SECONDS:
        return here - 1 / (1 / here + 1 / (there or here))
    return here / 2 if there is None else max(here - there, 0.0)


def is_worth_building(
    build_seconds: float,
    busy_seconds: float,
    waiting_seconds: float,
    here: Cost,
    there: Cost,
    shares: bool,
) -> bool:
    """Whether to build a program for one more device, with which it `shares` a launch or not.

    The program has run, or is about to, for `busy_seconds`, and waits for other programs for
    `waiting_seconds`.
    """
    own, other = here.prediction.seconds, there.prediction.seconds
    saved = busy_seconds * gain(own, other if there.kernel_samples else None, shares) / own
    build_seconds = max(build_seconds, FIRST_BUILD_SECONDS * (not there.kernel_samples))
    return max(saved, waiting_seconds) > PATIENCE * build_seconds


def probe(
    best: float, there: float | None, splits: bool, nbytes: int, stake: float, busy: float
) -> tuple[bool, bool] | None:
    """Whether to time a shape on an idle device: if so, whether on copies, and if need be whole.

    It takes `best` where it runs, and has run for `stake` since its last probe. Its whole program
    has run for `busy`.
    """
    if (
        best < WORTH_SHARING_SECONDS
        or (there and stake < _WHOLE_PATIENCE * there)
        or (there and splits)
    ):
        return None
    if splits and best >= _DARING_SECONDS:
        return False, False
    may_be_whole = busy >= _WHOLE_PATIENCE * best
    is_repaid = stake >= _PROBE_PATIENCE * nbytes / _COPIED_BYTES_A_SECOND
    return (True, may_be_whole) if is_repaid and (splits or may_be_whole) else None
