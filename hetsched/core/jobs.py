"""Jobs as the scheduler sees them, groups of equal jobs, and grants."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.core.division import Division, Terms
from hetsched.core.values import Cost, Demand, Device, Option, Work, format_seconds

SEVERAL = "*"


class _Defaults:
    """The fields of a job that few launches touch."""

    owner = ""
    title = ""
    """What tells it from other runs of the same work."""
    deadline = math.inf
    """When it should have ended, on the scheduler's clock."""
    in_order = False
    """People wait for it, so jobs on its device go by their turns."""
    ready_at: float | None = None
    """When it first asked for a device."""
    memory = 0
    """Bytes to book on its device."""
    token = ""
    """Marks the processes that inherit its grant."""
    lent_since = 0.0
    """If set, so do the children that its process starts after this moment of the boot clock."""
    preemptible = False
    """It is a queue of launches, which gives its device back after a lease and asks again."""
    divides = False
    """Such a queue's launches can be split, so it can use every device once it is the last."""
    near: Sequence[str] = ()
    """Members of a pool that it prefers, since its data is there."""
    slack = 0.0
    """Seconds of its predecessors' queue that come after the last of them."""
    group: "Group | None" = None
    """Set while the job waits for a device."""
    turn = 0
    """How many grants had been made when the job became ready."""
    piece_seconds = math.inf
    """What each piece would cost beyond its work. Infinite for a job that stays whole."""
    must_split = is_helper = False
    split: "Split | None" = None
    """Set on a job that is split, and on its helpers."""


@dataclass(slots=True, init=False, eq=False, repr=False)
class Job(_Defaults):
    """A unit of work. Drivers subclass it and answer `demand`."""

    # What every launch reads has a slot, which is several times quicker than a class's default.
    id: int
    priority: int
    """Higher goes first."""
    work: Work
    """Set before the job asks for a device."""
    allowed: Sequence[str]
    """Ids of the devices that its submitter allows."""
    likeness: Hashable
    """Equal for pipelined jobs with equal work and allowed devices, which share their prices."""
    pipelined: bool
    """It can share its device's queue. Any other job has the device to itself."""
    eager: bool
    """It can be put in a queue behind its predecessors, before they have ended."""
    inside: str
    """A device that its submitter holds already, through another scheduler."""

    # The rest is the scheduler's to change.
    blockers: int
    """Unfinished jobs that this one comes after."""
    unqueued: int
    """Those of them that are not enqueued yet."""
    behind: str
    """The device on which the others are enqueued; `SEVERAL` if there is more than one."""
    mark: float
    """That queue's `total` at the last of them; once granted, its own queue's at itself."""
    released: bool
    """It no longer waits for its predecessors to let it ask for a device."""
    enqueued_on: str
    seconds: float
    """What it counts for in its device's queue."""
    followers: list["Job"]
    grant: "Grant | None"
    """Set while the job has its place."""
    cancelled: bool
    done: bool

    def __init__(self, id: int, priority: int = 0) -> None:
        self.id = id
        self.priority = priority
        self.allowed = ()
        self.blockers = self.unqueued = 0
        self.mark = self.seconds = 0.0
        self.inside = self.behind = self.enqueued_on = ""
        self.pipelined = self.eager = self.released = self.cancelled = self.done = False
        self.followers = []
        self.grant = None

    def present_options(self) -> tuple[Option, ...]:
        """For a job that is at home somewhere: its demand's options, without looking ahead."""
        raise NotImplementedError

    def is_at_home(self, device: str) -> bool:
        """Whether a pipelined job can start on the device as things are, with nothing to copy."""
        return False

    def demand(self) -> Demand | None:
        """Say what the job needs, once all that it comes after has ended or is enqueued.

        None means that it needs no device and is granted at once. A demand without
        options parks the job until `Scheduler.refresh`.
        """
        raise NotImplementedError

    def piece_options(self) -> tuple[Option, ...]:
        """The devices that could take pieces, each with what the whole job would copy there."""
        raise NotImplementedError

    def terms(self, devices: Sequence[str], at_stake: float) -> Terms | None:
        """How it can be split between these, which may save so many seconds; None for not now."""
        raise NotImplementedError

    def helper(self, device: str, priority: int) -> "Job":
        """A new job that runs pieces of this one on that device."""
        raise NotImplementedError


@dataclass(slots=True, eq=False)
class Split:
    """A job that runs in pieces."""

    division: Division
    costs: dict[str, Cost]
    """Of the whole job."""
    wanted: list[str]
    """The devices that get a helper when the job is next granted one."""
    whole_seconds: float = 0.0
    """The time that it must beat, if the comparison is a fair one."""
    began: float = 0.0
    jobs: list[Job] = field(default_factory=list)
    """The job itself, and then its helpers."""


class Group:
    """Ready jobs with equal demands. They are priced and planned together."""

    __slots__ = ("active", "best", "costs", "demand", "jobs", "revision", "seconds")

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.jobs: OrderedDict[Job, None] = OrderedDict()
        """Oldest first."""
        self.costs: dict[str, Cost] = {}
        """The cheapest option on each device that can run these jobs. Replaced, never changed."""
        self.seconds: dict[str, float] = {}
        """The same, as bare times."""
        self.best = ""
        """The device with the least time."""
        self.revision = -1
        """The pricer's revision that the prices date from."""
        self.active = False
        """Whether the policy can see it; see `Backlog`."""

    @property
    def first(self) -> Job:
        """The job that has waited longest."""
        return next(iter(self.jobs))


class Grant(NamedTuple):
    """A decision: `job` has a place in the queue of `device` until it ends or is handed back."""

    job: Job
    device: Device | None
    time: float
    why: str
    costs: dict[str, Cost]

    def reason(self, left_out: Mapping[str, str] | None = None) -> str:
        """Why this device, what the others would have cost, and why any was left out."""
        excluded = (f"; {id} was left out: {why}" for id, why in (left_out or {}).items())
        return self._choice() + "".join(excluded)

    def _choice(self) -> str:
        if self.device is None:
            return self.why
        here = self.device.id
        if not self.costs:
            return f"{here}: {self.why}"
        prices = {
            id: f"{format_seconds(cost.prediction.seconds)} ({cost.prediction.basis})"
            for id, cost in self.costs.items()
        }
        others = "".join(f"; {id} would take {price}" for id, price in prices.items() if id != here)
        form = f", as {variant}" if (variant := self.costs[here].option.variant) else ""
        return f"{here}{form}: {self.why}. Predicted {prices[here]}{others}"
