"""`throughput`: plan over everything that waits, and commit one job at a time."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from hetsched.core.balance import balance
from hetsched.core.jobs import Group, Job
from hetsched.core.policies.trials import Trials, expected_seconds
from hetsched.core.policy import Choice, Policy, View
from hetsched.core.values import Device

REPLAN_SHARE = 8
"""A plan for n jobs lasts n / REPLAN_SHARE events, so planning costs a constant per job."""
GROUPS_PER_EVENT = 32
"""A plan for g groups outlives news for g / GROUPS_PER_EVENT events, for the same reason."""


@dataclass(slots=True)
class _Share:
    """Some jobs of a group, planned for one device."""

    group: Group
    device: Device
    seconds: float
    count: int


@dataclass(slots=True)
class _Lane:
    """Devices on the very same hardware. A job there uses whichever of them suits it."""

    devices: list[Device]
    shares: deque[_Share] = field(default_factory=deque)
    seconds: float = 0.0

    def offer(self, group: Group) -> tuple[float, Device]:
        """The group's least expected time in this lane, and the device that gives it."""
        least, best = math.inf, self.devices[0]
        for device in self.devices:
            cost = group.costs.get(device.id)
            if cost is not None and (seconds := expected_seconds(cost)) < least:
                least, best = seconds, device
        return least, best


class Throughput(Policy):
    """Least makespan for the waiting jobs; see `balance` for the plan itself."""

    ages = True

    def __init__(self, view: View) -> None:
        super().__init__(view)
        lanes: dict[frozenset[str], _Lane] = {}
        for device in view.devices.values():
            lanes.setdefault(device.resources, _Lane([])).devices.append(device)
        self._lanes = list(lanes.values())
        self._lane_of = {d.id: lane for lane in self._lanes for d in lane.devices}
        self._trials = Trials(view)
        self._waiting = 0
        self._unplanned: list[Group] = []
        """One entry per job that has arrived since the plan was made."""
        self._age = 0
        """Events since the plan was made."""
        self._lifetime = 0
        self._revision = -1
        self._unused: set[str] = set()
        """Devices to which the plan gave nothing."""

    def arrive(self, job: Job, group: Group) -> None:
        self._waiting += 1
        self._age += 1
        if self._age < self._lifetime:
            self._unplanned.append(group)

    def leave(self, job: Job, group: Group) -> None:
        self._waiting -= 1
        self._lifetime = 0

    def choose(self, free: Sequence[Device]) -> Choice | None:
        if self._waiting == 1:
            choice = self._choose_alone(next(iter(self.groups)), free)
        else:
            choice = self._choose_among_many(free)
        if choice is not None:
            self._waiting -= 1
            self._age += 1
            self._trials.charge(choice)
        return choice

    def _choose_alone(self, group: Group, free: Sequence[Device]) -> Choice | None:
        """With one job there is nothing to plan: it goes where it ends soonest."""
        self._lifetime = 0
        wait = self.view.wait
        end, best = math.inf, ""
        for id, cost in group.costs.items():
            if (finish := wait(id) + expected_seconds(cost)) < end:
                end, best = finish, id
        if len(group.costs) > 1 and (trial := self._trials.alone(group, best, end, free)):
            return trial
        for device in free:
            if device.id == best:
                return Choice(group.first, device, "it ends soonest here")
        return None

    def _choose_among_many(self, free: Sequence[Device]) -> Choice | None:
        news = self._revision != self.view.revision
        if self._age >= self._lifetime or (
            news and self._age >= len(self.groups) // GROUPS_PER_EVENT
        ):
            self._plan()
        elif self._unplanned:
            self._extend_plan()
        if trial := self._trials.next(free):
            self._lifetime = 0
            return trial
        choice = self._follow_plan(free)
        if choice is None and self._age and not self._idle_by_plan(free):
            self._plan()
            choice = self._follow_plan(free)
        return choice

    def _idle_by_plan(self, free: Sequence[Device]) -> bool:
        """Whether the plan meant these devices to be idle, rather than their having run dry."""
        return all(device.id in self._unused for device in free)

    def _follow_plan(self, free: Sequence[Device]) -> Choice | None:
        for device in free:
            lane = self._lane_of[device.id]
            if lane.shares and (share := lane.shares[0]).device is device:
                share.count -= 1
                lane.seconds -= share.seconds
                if not share.count:
                    lane.shares.popleft()
                if share.group.best == device.id:
                    why = "its fastest device"
                else:
                    why = "the waiting jobs end sooner with this one off its fastest device"
                return Choice(share.group.first, device, why)
        return None

    def _plan(self) -> None:
        groups = list(self.groups)
        offers = [[lane.offer(group) for lane in self._lanes] for group in groups]
        seconds = [[offer[0] for offer in row] for row in offers]
        ready = [self.view.wait(lane.devices[0].id) for lane in self._lanes]
        counts, ends = balance(seconds, [len(group.jobs) for group in groups], ready)
        for i, lane in enumerate(self._lanes):
            mine = [g for g in range(len(groups)) if counts[g][i]]
            mine.sort(key=lambda g: _urgency(seconds[g], i), reverse=True)
            lane.shares = deque(
                _Share(groups[g], offers[g][i][1], seconds[g][i], counts[g][i]) for g in mine
            )
            lane.seconds = ends[i] - ready[i]
        self._unused = {id for id, lane in self._lane_of.items() if not lane.shares}
        self._trials.survey(groups, max(ends))
        self._unplanned.clear()
        self._age = 0
        self._lifetime = 1 + self._waiting // REPLAN_SHARE
        self._revision = self.view.revision

    def _extend_plan(self) -> None:
        """Put each new arrival at the back of the lane where it ends soonest."""
        for group in self._unplanned:
            _, lane = min(
                ((self._end(lane) + lane.offer(group)[0], lane) for lane in self._lanes),
                key=lambda pair: pair[0],
            )
            seconds, device = lane.offer(group)
            lane.shares.append(_Share(group, device, seconds, 1))
            lane.seconds += seconds
        self._unplanned.clear()

    def _end(self, lane: _Lane) -> float:
        return self.view.wait(lane.devices[0].id) + lane.seconds


def _urgency(seconds: Sequence[float], lane: int) -> float:
    """Order within a lane: first the jobs that would take longest anywhere else.

    That keeps the short and the indifferent for last, where a later plan can use them
    to make up for wrong predictions.
    """
    return min((s for i, s in enumerate(seconds) if i != lane), default=math.inf)
