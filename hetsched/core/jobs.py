"""Jobs as the scheduler sees them, groups of equal jobs, and grants."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hetsched.core.values import Cost, Demand, Device, Work, format_seconds


class Job:
    """A unit of work. Drivers subclass it and answer `demand`."""

    __slots__ = (
        "blockers",
        "cancelled",
        "done",
        "followers",
        "grant",
        "group",
        "id",
        "inside",
        "memory",
        "near",
        "owner",
        "priority",
        "token",
        "turn",
        "work",
    )

    work: Work
    """Set before the job asks for a device."""

    def __init__(self, id: int, priority: int = 0, owner: str = "") -> None:
        self.id = id
        self.priority = priority
        """Higher goes first."""
        self.owner = owner
        self.memory = 0
        """Bytes to book on its device."""
        self.inside = ""
        """A device that its submitter holds already, through another scheduler."""
        self.token = ""
        """Marks the processes that inherit its grant."""
        self.near: Sequence[str] = ()
        """Members of a pool that it prefers, since its data is there."""
        # The rest is the scheduler's to change.
        self.blockers = 0
        """Unfinished jobs that this one comes after."""
        self.followers: list[Job] = []
        self.group: Group | None = None
        """Set while the job waits for a device."""
        self.turn = 0
        """How many grants had been made when the job became ready."""
        self.grant: Grant | None = None
        """Set while the job runs."""
        self.cancelled = False
        self.done = False

    def demand(self) -> Demand | None:
        """Say what the job needs, once all that it comes after has ended.

        None means that it needs no device and is granted at once. A demand without
        options parks the job until `Scheduler.refresh`.
        """
        raise NotImplementedError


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
    """A decision: `job` holds `device` from `time` until it is finished or handed back."""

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
