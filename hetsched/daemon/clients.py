"""The daemon's clients and their requests."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from cachetools import FIFOCache, LRUCache

from hetsched.broker import protocol, records
from hetsched.broker.local import LocalBroker
from hetsched.core import shares
from hetsched.core.bookings import Booking
from hetsched.core.jobs import Grant, Job
from hetsched.core.values import Demand, Option

_REMEMBERED_JOBS = 4096
"""A job that follows an older one than these is recorded as following nothing."""
RUNNING_PRIORITY = 2**63
"""Above any that a client can ask for: its job is running already."""
LEASE_SECONDS = 0.02
"""A client may fill a grant with short jobs for so long. Longer saves round trips, and makes every
other client wait as long."""


@dataclass(eq=False)
class User:
    """Each has a predictor and a history of their own, so none can spoil another's."""

    uid: int
    account: int
    broker: LocalBroker
    """Only the first user's scheduler is used."""
    arities: dict[str, tuple[int, int]] = field(default_factory=dict)
    """How many trips and scalars each kernel has."""
    descriptions: LRUCache[str, protocol.Described] = field(
        default_factory=lambda: LRUCache(_REMEMBERED_JOBS)
    )
    """Of programs on the platform, by digest."""
    device_seconds: float = 0.0
    credit: float | None = None
    """What is added to `device_seconds` when users are ranked."""


@dataclass(eq=False)
class Client:
    number: int
    pid: int
    user: User
    send: Callable[[protocol.Message | records.Record], None]
    name: str = ""
    devices: dict[str, str] = field(default_factory=dict)
    """The daemon's id for each of the client's."""
    tickets: dict[int, "Ticket"] = field(default_factory=dict)
    waiting: dict["Ticket", None] = field(default_factory=dict)
    resident: dict[str, int] = field(default_factory=dict)
    """By the daemon's ids: the bytes that it keeps on each device between jobs."""
    served: float = 0.0
    """Device seconds, on a scale shared by all that compete."""
    suspended: bool = False
    """A grant of its expired, and it has not spoken since."""
    recorded: FIFOCache[int, int] = field(default_factory=lambda: FIFOCache(_REMEMBERED_JOBS))
    """The history's ids for its latest jobs."""

    def __str__(self) -> str:
        return f"{self.name or 'client'}[{self.pid}]"


class Ticket(Job):
    """One request, until it is released."""

    def __init__(self, id: int, client: Client, request: protocol.Request, now: float) -> None:
        priority = RUNNING_PRIORITY if request.running else request.priority
        super().__init__(id, shares.shared_priority(client.user.account, priority))
        self.title, self.in_order = request.title, request.in_order
        self.owner = str(client)
        if request.deadline_seconds is not None:
            self.deadline = now + request.deadline_seconds
        self.client, self.request, self.arrival = client, request, now
        self.work = request.work.as_work()
        self.memory, self.token = request.memory, request.token
        self.options: tuple[Option, ...] = ()
        self.names: dict[str, str] = {}
        """The client's id for each of the daemon's."""
        self.device = ""
        self.predicted = self.started = 0.0
        self.variant = self.reason = ""
        self.stopped_since: float | None = None
        self.orphaned = False
        """Its client is gone, but processes that inherited the grant may live."""
        self.is_program = any(option.needs for option in request.options)
        self.barred: Collection[str] = ()
        self.booking: Booking | None = None

    @property
    def expected_seconds(self) -> float:
        """For how long it will surely hold its device."""
        known = self.grant is not None and self.grant.costs[self.device].kernel_samples
        return self.predicted if known else 0.0

    @property
    def devices(self) -> Sequence[str]:
        """All that it was granted."""
        return (self.booking and self.booking.place.cards) or [self.device]

    @property
    def weight(self) -> float:
        """How many devices' time it takes."""
        if (booking := self.booking) is None or booking.device.kind != "cpu":
            return len(self.devices)
        return len(booking.place.cores) / len(booking.device.cores) if booking.device.cores else 1

    def take(self, grant: Grant, device: str) -> None:
        cost = grant.costs[device]
        self.device, self.started, self.reason = device, grant.time, grant.why
        self.predicted, self.variant = cost.prediction.seconds, cost.option.variant

    def answer(self, grant: Grant, contended: bool) -> protocol.Message | records.Record:
        predictions = {self.names[id]: cost.prediction for id, cost in grant.costs.items()}
        device, place = self.names[self.device], None
        if self.booking is not None:
            cards, cores = self.booking.place
            place = protocol.PlaceSpec(tuple(self.names[id] for id in cards), cores)
        return protocol.Grant(
            self.request.id, device, self.variant, grant.why, predictions, LEASE_SECONDS, place
        )

    def demand(self) -> Demand:
        is_out = self.client.suspended and not self.request.running
        options, account = () if is_out else self.options, self.client.user.account
        if self.barred:
            options = tuple(option for option in options if option.device not in self.barred)
        return Demand(
            self.work, tuple(o._replace(account=account) for o in options) if account else options
        )
