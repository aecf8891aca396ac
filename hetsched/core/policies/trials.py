"""When to run a job on a device that is not predicted to be its best, in order to learn.

A device wrongly thought slow would otherwise never be used, and the error never found.
A kernel cannot be aborted, so a trial is made only when its expected loss is small
against the time that the kernel has taken, or is about to take, elsewhere.
"""

import math
from collections.abc import Mapping, Sequence

from cachetools import FIFOCache

from hetsched.core.jobs import Group
from hetsched.core.policy import Choice, Trial, View
from hetsched.core.values import Z90, Cost, Device

_MAX_PATIENCE = 50.0
"""A kernel has run for so many times a trial's loss before it is made: 2% goes to learning."""
_LOADED_PATIENCE = 20.0
"""The same for a device under outside load, where far more is to be won."""
_LEAST_PRICE = 1e-3
"""However short a chain's kernel, a check elsewhere drains a queue and takes two decisions."""
_RUNS_OF_OTHER_SIZES = 4
"""In a chain, so many confirm a time as one of its own size does. Else each size is tried anew."""
_LEASES_BEFORE = 4
"""A queue has been timed so often before one of its launches tries a device that others use."""
_REMEMBERED_KERNELS = 4096
TRIAL = "a trial, since too little is known about it here"


def expected_seconds(cost: Cost) -> float:
    """The mean of a log-normal time with the cost's median and interval.

    Planning by the mean keeps long jobs off devices where they might be far slower.
    """
    if cost.samples:
        return cost.seconds
    sigma = math.log(cost.prediction.high / cost.prediction.seconds) / Z90
    return cost.seconds * math.exp(sigma * sigma / 2)


def _usual(group: Group) -> str:
    """Where its jobs go without a trial. That is not `best` if the least time is a wide guess."""
    if group.costs[group.best].samples:
        return group.best
    return min(group.costs, key=lambda id: expected_seconds(group.costs[id]))


def _labelled_alike(groups: Sequence[Group]) -> list[Group]:
    """Those that only a label or an integer tells from another, so each may be quite other work."""
    sizes: dict[tuple[str, float], list[Group]] = {}
    for group in groups:
        if (work := group.demand.work).label or (work.scalars and not work.global_size):
            sizes.setdefault((work.kernel, work.items), []).append(group)
    return [group for alike in sizes.values() if len(alike) > 1 for group in alike]


class Trials:
    """Keeps the accounts that pay for trials."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._spent: FIFOCache[str, dict[str, float]] = FIFOCache(_REMEMBERED_KERNELS)
        """By kernel and device: seconds given to other devices since this one last ran it."""
        self._candidates: dict[str, list[Group]] = {}

    def charge(self, group: Group, device: str, seconds: float) -> None:
        """Note that work of the group's kernel has been started."""
        spent = self._spent.setdefault(group.demand.work.kernel, {})
        for id in group.seconds:
            spent[id] = spent.get(id, 0.0) + seconds
        spent[device] = 0.0

    def alone(self, group: Group, best: str, end: float, free: Sequence[Device]) -> Choice | None:
        """A trial for a lone job that would otherwise end on `best` in `end` seconds."""
        for device in free:
            if device.id != best and device.id in group.costs:
                if self._view.sizes and group.costs[device.id].samples:
                    continue
                start = self._view.start(group.first, device.id)
                loss = start + expected_seconds(group.costs[device.id]) - end
                if self._affordable(group, device.id, loss, 0.0, alone=True):
                    return Trial(group.first, device, TRIAL)
        return None

    def survey(self, groups: Sequence[Group], span: float, worth: Mapping[str, float]) -> None:
        """List the trials worth making among `groups`, which are planned to take `span`.

        A second of a device does `worth[id]` seconds of the planned work that suits it least.
        """
        ahead: dict[str, float] = {}
        cheapest: dict[tuple[str, str], Group] = {}
        for group in groups:
            kernel, usual = group.demand.work.kernel, _usual(group)
            ahead[kernel] = ahead.get(kernel, 0.0) + len(group.jobs) * group.seconds[usual]
            for id, seconds in group.seconds.items():
                rival = cheapest.get((kernel, id))
                if id != usual and (rival is None or seconds < rival.seconds[id]):
                    cheapest[kernel, id] = group
        self._candidates = {}
        for (kernel, id), group in cheapest.items():
            cost, instead = group.costs[id], group.seconds[_usual(group)]
            loss, others = expected_seconds(cost) - instead, ahead[kernel] - instead
            # Pools earn trials far faster than the clock runs, so one must not outlast the plan.
            in_time = not self._view.sizes or cost.seconds < span / 2 or not cost.kernel_samples
            if in_time and self._affordable(group, id, loss, others):
                self._candidates.setdefault(id, []).append(group)
        for group in _labelled_alike(groups):
            for id in group.costs:
                if self._label_affordable(group, id, span, worth[id]):
                    self._candidates.setdefault(id, []).append(group)

    def next(self, free: Sequence[Device]) -> Choice | None:
        """The next of the listed trials that a free device can make."""
        for device in free:
            candidates = self._candidates.get(device.id)
            while candidates:
                group = candidates.pop()
                if group.active:
                    return Trial(group.first, device, TRIAL)
        return None

    def _affordable(
        self, group: Group, device: str, loss: float, ahead: float, alone: bool = False
    ) -> bool:
        devices, usual = self._view.devices, _usual(group)
        cost, best = group.costs[device], group.costs[usual]
        if group.demand.deadline < math.inf and best.samples and loss > 0:
            return False
        if group.first.preemptible and not devices[device].resources & devices[usual].resources:
            # A probe beside its queue costs it nothing, but needs a device that nobody waits for.
            return not alone and not cost.kernel_samples and best.kernel_samples >= _LEASES_BEFORE
        spent = self._spent.get(group.demand.work.kernel)
        stake = spent.get(device, 0.0) if spent else 0.0
        if alone and cost.seconds < cost.slowdown * best.seconds and cost.slowdown > 1:
            # It would be the best but for outside load. In a batch, some job goes there anyway.
            return stake > _LOADED_PATIENCE * loss
        if cost.samples:
            # A measured time is checked ever more rarely as it is confirmed.
            runs = max(cost.samples, alone * cost.kernel_samples // _RUNS_OF_OTHER_SIZES)
            price = max(loss, cost.seconds, _LEAST_PRICE if alone and runs > 2 else 0.0)
            return stake > min(4.0 * runs**2, _MAX_PATIENCE) * price
        if cost.prediction.low > best.seconds:
            return stake > _MAX_PATIENCE * loss
        if not cost.kernel_samples:
            stake = max(stake, best.samples * best.seconds) + ahead
        patience = min(2.0 * (1 + cost.kernel_samples) ** 2, _MAX_PATIENCE)
        return bool(best.kernel_samples) and stake > patience * max(loss, 0.1 * cost.seconds)

    def _label_affordable(self, group: Group, device: str, span: float, worth: float) -> bool:
        """A label pays for its own first run on a device that has run the kernel's others."""
        cost, best = group.costs[device], group.costs[_usual(group)]
        fits = cost.prediction.high < span
        if cost.samples or not (cost.kernel_samples and best.samples):
            return False
        # A trial that surely fits in the plan displaces only the least suited work.
        loss = expected_seconds(cost) * (worth if fits else 1.0) - best.seconds
        stake = (best.samples + len(group.jobs) - 1) * best.seconds
        return (fits or not self._view.sizes) and stake > 2.0 * loss
