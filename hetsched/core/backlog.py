"""The ready jobs of one priority level, and the policy that places them."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable

from hetsched.core.jobs import Group, Job
from hetsched.core.policy import Policy
from hetsched.core.values import Demand

HORIZON = 256
"""Groups that the policy sees at once, which bounds the cost of a decision.

It is counted per set of usable devices, so that a crowd of jobs tied to one device
cannot hide the work that another could do.
"""

_SPARE_GROUPS = 1024


class Backlog:
    """Sorts jobs into groups and shows the policy the oldest of them."""

    def __init__(self, policy: Policy, price: Callable[[Group], None]) -> None:
        self.policy = policy
        self.size = 0
        self._price = price
        self._groups: dict[Demand, Group] = {}
        self._spare: OrderedDict[Group, None] = OrderedDict()
        """Emptied groups, kept for their prices."""
        self._crowd: dict[Group, _Crowd] = {}
        self._crowds: defaultdict[frozenset[str], _Crowd] = defaultdict(_Crowd)

    def add(self, job: Job, demand: Demand) -> None:
        group = self._groups.get(demand)
        if group is None:
            group = self._groups[demand] = Group(demand)
            self._crowd[group] = self._crowds[frozenset(o.device for o in demand.options)]
        job.group = group
        group.jobs[job] = None
        self.size += 1
        if group.active:
            self.policy.arrive(job, group)
        elif len(group.jobs) == 1:
            self._spare.pop(group, None)
            crowd = self._crowd[group]
            if crowd.active < HORIZON:
                self._activate(group, crowd)
            else:
                crowd.hidden[group] = None

    def remove(self, job: Job, group: Group, chosen: bool) -> None:
        """Take a job out; `chosen` says that the policy itself picked it."""
        del group.jobs[job]
        job.group = None
        self.size -= 1
        if group.active and not chosen:
            self.policy.leave(job, group)
        if group.jobs:
            return
        crowd = self._crowd[group]
        if group.active:
            group.active = False
            crowd.active -= 1
            del self.policy.groups[group]
            if crowd.hidden:
                self._activate(crowd.hidden.popitem(last=False)[0], crowd)
        else:
            del crowd.hidden[group]
        self._spare[group] = None
        if len(self._spare) > _SPARE_GROUPS:
            oldest = self._spare.popitem(last=False)[0]
            del self._groups[oldest.demand], self._crowd[oldest]

    def _activate(self, group: Group, crowd: "_Crowd") -> None:
        self._price(group)
        group.active = True
        crowd.active += 1
        self.policy.groups[group] = None
        for job in group.jobs:
            self.policy.arrive(job, group)


class _Crowd:
    """The groups that can use one particular set of devices."""

    def __init__(self) -> None:
        self.active = 0
        self.hidden: OrderedDict[Group, None] = OrderedDict()
