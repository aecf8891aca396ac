"""When the queue's jobs are expected to start and end."""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hetsched.core.jobs import Job
from hetsched.core.policy import OVERRUN_SHARE, Policy
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Demand, Device, Option, Pricer, format_seconds

SIMULATED_JOBS = 128
"""The real scheduler is run on so many. Later ones go, in order, wherever they end soonest."""


class Pending(NamedTuple):
    """Moments are seconds from now."""

    id: int
    demand: Demand
    priority: int = 0
    deadline: float = math.inf
    after: Sequence[int] = ()
    started: float | None = None
    """For one that is running, on its demand's only device."""


class Expected(NamedTuple):
    start: float
    end: float
    device: str
    reason: str


class _Job(Job):
    in_order = True

    def __init__(self, pending: Pending) -> None:
        super().__init__(pending.id, pending.priority)
        self.pending, self.deadline = pending, pending.deadline

    def demand(self) -> Demand:
        return self.pending.demand


def forecast(
    jobs: Sequence[Pending], devices: Sequence[Device], policy: type[Policy], pricer: Pricer
) -> dict[int, Expected]:
    """`jobs` has the running ones first, and then the rest in their order."""
    expected: dict[int, Expected] = {}
    scheduler, simulated = Scheduler(devices, policy, pricer), dict[int, _Job]()
    ends: list[tuple[float, int]] = []
    known, rest = {job.id for job in jobs}, []

    def start(now: float) -> None:
        for grant in scheduler.decide(now):
            assert grant.device is not None
            end = now + grant.costs[grant.device.id].prediction.seconds
            end = end if end > 0 else -now * OVERRUN_SHARE
            expected[grant.job.id] = Expected(now, end, grant.device.id, grant.reason())
            heapq.heappush(ends, (end, grant.job.id))

    for job in jobs:
        after = [id for id in job.after if id in known]
        if len(simulated) >= SIMULATED_JOBS or any(id not in simulated for id in after):
            rest.append(job)
            continue
        simulated[job.id] = _Job(job)
        scheduler.submit(simulated[job.id], [simulated[id] for id in after], job.started or 0.0)
        if job.started is not None:
            start(job.started)
    start(0.0)
    while ends:
        now, id = heapq.heappop(ends)
        scheduler.finish(simulated[id], now)
        start(now)
    _extend(rest, {device.id: device for device in devices}, scheduler, expected)
    return expected


def _extend(
    jobs: Sequence[Pending],
    devices: Mapping[str, Device],
    scheduler: Scheduler,
    expected: dict[int, Expected],
) -> None:
    rivals = {
        id: [o for o, other in devices.items() if other.resources & d.resources]
        for id, d in devices.items()
    }
    free_at = {
        id: max((e.end for e in expected.values() if e.device in rivals[id]), default=0.0)
        for id in devices
    }
    for demand, alike in itertools.groupby(jobs, lambda job: job.demand):
        seconds = {id: cost.prediction.seconds for id, cost in scheduler.prices(demand).items()}
        reasons = {
            id: f"{id}: it is far back in the queue. Predicted {format_seconds(s)}"
            for id, s in seconds.items()
        }
        for job in alike:
            ready = max((expected[id].end for id in job.after if id in expected), default=0.0)
            end, id = min((max(free_at[id], ready) + own, id) for id, own in seconds.items())
            expected[job.id] = Expected(end - seconds[id], end, id, reasons[id])
            free_at |= dict.fromkeys(rivals[id], end)


def pinned(demand: Demand, device: str) -> Demand:
    return Demand(demand.work, (Option(device),))
