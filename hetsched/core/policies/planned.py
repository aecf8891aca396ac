"""Base of policies that plan over everything that waits, and commit one job at a time."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hetsched.core.deadlines import Plan, meet_deadlines
from hetsched.core.jobs import Group, Job
from hetsched.core.policies.trials import Trials, expected_seconds
from hetsched.core.policy import BUDGET_SECONDS, Choice, Policy, View
from hetsched.core.values import Device

REPLAN_SHARE = 8
"""A plan for n jobs lasts n / REPLAN_SHARE events, so planning costs a constant per job."""
GROUPS_PER_EVENT = 32
"""A plan for g groups outlives news for g / GROUPS_PER_EVENT events, for the same reason."""
MEMBERS_PER_EVENT = 4
"""A plan for pools of m devices, which is costly, lasts m / MEMBERS_PER_EVENT events at least."""
PASSING = 4.0
"""More shortens the mean wait only a little further, and lengthens the longest ones."""
END_WEIGHT = 10.0
"""So the mean end chooses only among plans that end about as soon."""


@dataclass(slots=True, eq=False)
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
    unused: bool = False
    """The plan gave it nothing, as opposed to its having run dry."""
    size: int = 1
    """Members, if it is a pool."""

    def has_work(self) -> bool:
        """A pool's plan outlives the loss of jobs, so its next group may be empty."""
        while self.shares and not self.shares[0].group.active:
            gone = self.shares.popleft()
            self.seconds -= gone.seconds * gone.count
        return bool(self.shares)

    def next_share(self, turn_of: Callable[[Group], float]) -> _Share:
        first = self.shares[0].group.first
        if first.in_order and first.deadline == math.inf:
            active = (share for share in self.shares if share.group.active)
            due = min(active, key=lambda share: (turn_of(share.group), share.group.first.id))
            self.shares.remove(due)
            self.shares.appendleft(due)
        return self.shares[0]

    def worth(self) -> float:
        """The least share of its speed elsewhere that a planned job keeps here."""
        kept = (s.group.seconds[s.group.best] / s.seconds for s in self.shares if s.seconds)
        return min(kept, default=1.0)

    def offer(self, group: Group) -> tuple[float, Device]:
        """The group's least expected time in this lane, and the device that gives it."""
        least, best = math.inf, self.devices[0]
        for device in self.devices:
            cost = group.costs.get(device.id)
            if cost is not None and (seconds := expected_seconds(cost)) < least:
                least, best = seconds, device
        return least, best


class PlannedPolicy(Policy):
    """Keeps a plan, renews it as jobs come, end or overrun, and makes trials on the side."""

    ages = splits = True
    budget_seconds = BUDGET_SECONDS
    passing, end_weight = PASSING, END_WEIGHT
    off_fastest = ""
    """The reason given when a job is planned for another device than its fastest."""
    when_alone = "it ends soonest here"
    arrivals_are_news = False
    """Whether a new job may need to overtake the planned ones."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        lanes: dict[frozenset[str], _Lane] = {}
        for device in view.devices.values():
            lanes.setdefault(device.resources, _Lane([])).devices.append(device)
        self.lanes = list(lanes.values())
        for lane in self.lanes:
            lane.size = view.sizes.get(lane.devices[0].id, 1)
        self.sizes = [lane.size for lane in self.lanes]
        self._least_lifetime = sum(view.sizes.values()) // MEMBERS_PER_EVENT
        self._lane_of = {d.id: lane for lane in self.lanes for d in lane.devices}
        self._trials = Trials(view)
        self._waiting = 0
        self._unplanned: list[Group] = []
        """One entry per job that has arrived since the plan was made."""
        self._age = 0
        """Events since the plan was made."""
        self._lifetime = 0
        self._revision = -1

    def plan(self, seconds: list[list[float]], counts: list[int], ready: list[float]) -> Plan:
        """Share out `counts[group]` jobs of `seconds[group][lane]`, from `ready[lane]` on."""
        raise NotImplementedError

    def place_alone(self, group: Group) -> tuple[str, float]:
        """The device for the only waiting job, and the seconds until it would end there."""
        end, best, job = math.inf, "", group.first
        for id, cost in group.costs.items():
            if (finish := self.view.start(job, id) + expected_seconds(cost)) < end:
                end, best = finish, id
        return best, end

    def arrive(self, job: Job, group: Group) -> None:
        self._waiting += 1
        self._age += 1
        if self._age < self._lifetime:
            self._unplanned.append(group)
        if self.arrivals_are_news or job.deadline < math.inf:
            self._revision = -1

    def leave(self, job: Job, group: Group) -> None:
        self._waiting -= 1
        if not self.view.sizes:
            self._lifetime = 0

    def reused(self, group: Group, device: str, seconds: float) -> None:
        self._trials.charge(group, device, seconds)

    def planned_seconds(self, device: str) -> float:
        if self._age > self._lifetime or not self._waiting:
            return super().planned_seconds(device)
        return self._lane_of[device].seconds

    def choose(self, free: Sequence[Device]) -> Choice | None:
        if self._waiting == 1:
            choice = self._choose_alone(next(iter(self.groups)), free)
        else:
            choice = self._choose_among_many(free)
        if choice := choice or self._meanwhile(free):
            self._waiting -= 1
            self._age += 1
            group, id = choice.job.group, choice.device.id
            assert group is not None
            self._trials.charge(group, id, group.costs[id].busy_seconds)
        return choice

    def _choose_alone(self, group: Group, free: Sequence[Device]) -> Choice | None:
        self._lifetime = 0
        best, end = self.place_alone(group)
        if len(group.costs) > 1 and (trial := self._trials.alone(group, best, end, free)):
            return trial
        for device in free:
            if device.id == best:
                return Choice(group.first, device, self.when_alone)
        return None

    def _meanwhile(self, free: Sequence[Device]) -> Choice | None:
        """A queue that waits for a better device can get on here, and move when that is free."""
        offers = []
        for group in self.groups:
            if group.first.preemptible and self.splits:
                wait = self.view.wait(group.best)
                for device in free:
                    cost = group.costs.get(device.id)
                    if cost and cost.prediction.high + cost.transfer_seconds < wait:
                        offers.append((cost.seconds / group.seconds[group.best], group, device))
        if not offers:
            return None
        _, group, device = min(offers, key=lambda offer: offer[0])
        self._lifetime = 0
        return Choice(group.first, device, "its fastest device is busy, and it can move later")

    def _choose_among_many(self, free: Sequence[Device]) -> Choice | None:
        news = self._revision != self.view.revision
        patience = max(len(self.groups) // GROUPS_PER_EVENT, self._least_lifetime)
        if self._age >= self._lifetime or (news and self._age >= patience):
            self._renew_plan()
        elif self._unplanned:
            self._extend_plan()
        if trial := self._trials.next(free):
            self._lifetime *= bool(self.view.sizes)
            return trial
        choice = self._follow_plan(free)
        if choice is None and self._age < self._least_lifetime:
            return self._steal(free)
        if choice is None and self._age and not all(self._lane_of[d.id].unused for d in free):
            self._renew_plan()
            choice = self._follow_plan(free)
        return choice

    def _follow_plan(self, free: Sequence[Device]) -> Choice | None:
        for device in free:
            lane = self._lane_of[device.id]
            if lane.has_work() and lane.next_share(self.turn_of).device is device:
                return self._take(lane, device)
        return None

    def _take(self, lane: _Lane, device: Device) -> Choice:
        share = lane.shares[0]
        share.count -= 1
        lane.seconds -= share.seconds
        if not share.count:
            lane.shares.popleft()
        why = "its fastest device" if share.group.best == device.id else self.off_fastest
        return Choice(share.group.first, device, why)

    def _steal(self, free: Sequence[Device]) -> Choice | None:
        """A pool that has run dry takes the next job of the last one, if it ends sooner so."""
        last = max((lane for lane in self.lanes if lane.has_work()), key=self._end, default=None)
        if last is None:
            return None
        seconds = last.shares[0].group.seconds
        device = min(free, key=lambda device: seconds.get(device.id, math.inf))
        end = max(self._end(last), self.view.wait(last.devices[0].id) + last.shares[0].seconds)
        return self._take(last, device) if seconds.get(device.id, math.inf) < end else None

    def _renew_plan(self) -> None:
        groups = list(self.groups)
        offers = [[lane.offer(group) for lane in self.lanes] for group in groups]
        seconds = [[offer[0] for offer in row] for row in offers]
        ready = [self.view.load(lane.devices[0].id) for lane in self.lanes]
        plan = self.plan(seconds, [len(group.jobs) for group in groups], ready)
        if any(group.demand.deadline < math.inf for group in groups):
            deadlines = [group.demand.deadline - self.view.now for group in groups]
            plan = meet_deadlines(plan, seconds, deadlines, ready)
        for i, (lane, entries) in enumerate(zip(self.lanes, plan, strict=True)):
            lane.shares = deque(
                _Share(
                    groups[g], device := offers[g][i][1], _busy(groups[g], device, seconds[g][i]), n
                )
                for g, n in entries
            )
            lane.seconds = sum(share.seconds * share.count for share in lane.shares)
            lane.unused = not entries
        worth = {device.id: lane.worth() for lane in self.lanes for device in lane.devices}
        self._trials.survey(groups, max(map(self._end, self.lanes)), worth)
        self._unplanned.clear()
        self._age = 0
        self._lifetime = 1 + max(self._waiting // REPLAN_SHARE, self._least_lifetime)
        self._revision = self.view.revision

    def _extend_plan(self) -> None:
        """Put each new arrival at the back of the lane where it ends soonest."""
        for group in self._unplanned:
            ends = [self._end(lane) + lane.offer(group)[0] for lane in self.lanes]
            lane = self.lanes[ends.index(min(ends))]
            seconds, device = lane.offer(group)
            seconds = _busy(group, device, seconds)
            lane.shares.append(_Share(group, device, seconds, 1))
            lane.seconds += seconds
        self._unplanned.clear()

    def _end(self, lane: _Lane) -> float:
        return self.view.load(lane.devices[0].id) + lane.seconds / lane.size


def _busy(group: Group, device: Device, seconds: float) -> float:
    """A planned time without what it is charged for the work that follows."""
    return seconds - group.costs[device.id].option.later_seconds
