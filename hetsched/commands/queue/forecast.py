"""When the queue's jobs are expected to start and end, from the real scheduler in simulation."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from hetsched.core.bookings import Place
from hetsched.core.jobs import Grant, Job
from hetsched.core.policy import Policy, remaining
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Demand, Device, Pricer


class Pending(NamedTuple):
    """Moments are seconds from now."""

    id: int
    demand: Demand | float
    """For a job on the platform, just its time."""
    priority: int = 0
    deadline: float = math.inf
    after: Sequence[int] = ()
    at: float = 0.0
    started: float | None = None
    place: Place | None = None
    """These two are for one that is running."""
    submitted: float = 0.0


class Expected(NamedTuple):
    start: float
    end: float
    device: str | None
    reason: str


class _Job(Job):
    in_order = True

    def __init__(self, pending: Pending) -> None:
        super().__init__(pending.id, pending.priority)
        self.pending, self.deadline = pending, pending.deadline
        if not pending.after and pending.at <= 0:
            self.ready_at = pending.submitted
        if isinstance(pending.demand, Demand):
            self.work = pending.demand.work

    def demand(self) -> Demand | None:
        return demand if isinstance(demand := self.pending.demand, Demand) else None


def forecast(
    jobs: Sequence[Pending],
    devices: Sequence[Device],
    policy: type[Policy],
    pricer: Pricer,
    platform_places: int,
) -> dict[int, Expected]:
    """`jobs` has the running ones first, and each after those that it follows."""
    expected: dict[int, Expected] = {}
    scheduler, simulated = Scheduler(devices, policy, pricer), {job.id: _Job(job) for job in jobs}
    events: list[tuple[float, int, bool]] = []
    """Ends, and the moments of --at."""
    platform = [-math.inf] * platform_places

    def start(grant: Grant, now: float) -> None:
        job = simulated[grant.job.id]
        if isinstance(seconds := job.pending.demand, float):
            now = max(now, heapq.heappop(platform)) if job.pending.started is None else now
            end, device, reason = now + seconds, None, "Each launch is placed."
            heapq.heappush(platform, end)
        else:
            booking = scheduler.packer.bookings.of[job]
            end, reason = booking.end, grant.reason()
            device = ",".join(booking.place.cards or [booking.device.id])
        end = end if end > 0 else remaining(now, end, 0.0)
        expected[job.id] = Expected(now, end, device, reason)
        heapq.heappush(events, (end, job.id, True))

    gates = {job.id: Job(-job.id) for job in jobs if job.at > 0}
    for job in simulated.values():
        pending = job.pending
        if pending.started is None:
            before = [simulated[id] for id in pending.after if id in simulated]
            scheduler.submit(job, [*before, *filter(None, [gates.get(job.id)])], 0.0)
            if job.id in gates:
                heapq.heappush(events, (pending.at, job.id, False))
        elif job.demand() is None:
            heapq.heappop(platform)
            start(Grant(job, None, 0.0, "", {}), pending.started)
        else:
            start(
                scheduler.seat(job, "it is running", pending.started, pending.place),
                pending.started,
            )
    now = 0.0
    while True:
        for grant in scheduler.decide(now):
            start(grant, now)
        if not events:
            return expected
        now, id, is_end = heapq.heappop(events)
        scheduler.finish(simulated[id] if is_end else gates[id], now)
