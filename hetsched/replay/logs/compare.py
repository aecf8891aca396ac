"""A log's jobs under several policies, beside the schedule that it records."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from hetsched.core.policies import BUILT_IN, find_policy
from hetsched.core.policy import Policy
from hetsched.core.programs.scheduler import Way
from hetsched.replay.logs import machine
from hetsched.replay.logs.log import JobLog, LoggedJob
from hetsched.replay.logs.simulator import Ran, seconds_on, simulate
from hetsched.replay.results import figures_of

POLICIES = ("throughput", "turnaround", "easy", "fifo")
RECORDED = "recorded"


@dataclass(frozen=True)
class LogPolicyResult:
    policy: str
    makespan: float
    ratio_to_bound: float | None
    """None for the recorded schedule, which may have had another machine."""
    mean_turnaround: float
    p95_turnaround: float
    mean_wait: float
    longest_wait: float
    utilisation: dict[str, float]
    prediction_error: float | None
    schedule: list[Ran] = field(repr=False)


@dataclass(frozen=True)
class LogResult:
    source: str
    devices: dict[str, int]
    """The cards or cores in each pool."""
    recorded_devices: dict[str, int]
    jobs: int
    users: int
    oracle: bool
    bound: float
    notes: list[str]
    """What was skipped or assumed."""
    recorded: LogPolicyResult | None
    """None unless the log has every job's start."""
    policies: list[LogPolicyResult]

    @property
    def rows(self) -> list[LogPolicyResult]:
        return [*filter(None, [self.recorded]), *self.policies]

    def __getitem__(self, policy: str) -> LogPolicyResult:
        return {result.policy: result for result in self.rows}[policy]

    def to_json(self) -> dict[str, Any]:
        """Everything but the schedules."""
        return figures_of(self) | {
            "recorded": self.recorded and figures_of(self.recorded),
            "recorded_makespan": self.recorded and self.recorded.makespan,
            "policies": list(map(figures_of, self.policies)),
        }


def compare_log(
    log: JobLog, policies: Sequence[str | type[Policy]], devices: Sequence[str], oracle: bool
) -> LogResult:
    notes = list(log.notes())
    sizes, guesses = machine.inferred(log)
    pools, changes = machine.choose_pools(log.source, sizes, devices)
    jobs = sorted(log.jobs, key=lambda job: (job.arrival, job.start or 0.0))
    known: dict[object, tuple[Way, ...]] = {}
    ways = [
        known.get(key := (job.cards, job.card, job.cores, *(job.elsewhere or ())))
        or known.setdefault(key, machine.ways_of(job, pools, log.source))
        for job in jobs
    ]
    names = [n for own in policies or ["all"] for n in (POLICIES if own == "all" else [own])]
    asked = {
        p if isinstance(p, str) else p.__name__: find_policy(p, [pool.device for pool in pools])
        for p in names
    }
    if plain := [
        name
        for name, own in asked.items()
        if not own.passing and own not in map(BUILT_IN.get, POLICIES)
    ]:
        notes.append(
            f"Under {', '.join(plain)}, jobs go in order of arrival to where they end soonest."
        )
    bound, chosen = _bound(jobs, ways, pools), {pool.device.id: pool.size for pool in pools}
    return LogResult(
        log.source,
        chosen,
        sizes,
        len(jobs),
        len({job.user for job in jobs}),
        oracle,
        bound,
        [*notes, *guesses, *changes],
        _recorded(jobs, sizes),
        [
            _summary(name, simulate(jobs, ways, pools, policy, oracle), chosen, bound)
            for name, policy in asked.items()
        ],
    )


def _recorded(jobs: Sequence[LoggedJob], sizes: Mapping[str, int]) -> LogPolicyResult | None:
    began = jobs[0].arrival
    schedule = [
        Ran(job, tuple(job.needs), job.arrival - began, start, start + job.seconds, None)
        for job in jobs
        if job.start is not None
        for start in [job.start - began]
    ]
    return _summary(RECORDED, schedule, sizes, None) if len(schedule) == len(jobs) else None


def _bound(
    jobs: Sequence[LoggedJob], ways: Sequence[Sequence[Way]], pools: Sequence[machine.Pool]
) -> float:
    """No job can end sooner, and no set of pools can do its work sooner."""
    end, work = 0.0, Counter[frozenset[int]]()
    for job, own in zip(jobs, ways, strict=True):
        seconds = min(seconds_on(job, pools[way.units[0][0]]) for way in own)
        end = max(end, job.arrival - jobs[0].arrival + seconds)
        work[
            frozenset(
                at
                for way in own
                for at, _ in way.units
                if (pools[at].device.kind == "cpu") != bool(job.cards)
            )
        ] += seconds * job.needs[0][1]  # type: ignore[assignment]
    return max(end, *(total / sum(pools[at].size for at in own) for own, total in work.items()))


def _summary(
    policy: str, schedule: list[Ran], sizes: Mapping[str, int], bound: float | None
) -> LogPolicyResult:
    makespan, busy = max(ran.end for ran in schedule), dict.fromkeys(sizes, 0.0)
    for ran in schedule:
        for pool, count in ran.held:
            busy[pool] += count * (ran.end - ran.start)
    turnarounds = sorted(ran.end - ran.arrival for ran in schedule)
    waits = [ran.start - ran.arrival for ran in schedule]
    errors = [
        abs(ran.predicted_seconds / (ran.end - ran.start) - 1)
        for ran in schedule
        if ran.predicted_seconds and ran.end > ran.start
    ]
    return LogPolicyResult(
        policy,
        makespan,
        bound and makespan / bound,
        fmean(turnarounds),
        turnarounds[math.ceil(0.95 * len(turnarounds)) - 1],
        fmean(waits),
        max(waits),
        {pool: seconds / sizes[pool] / (makespan or 1) for pool, seconds in busy.items()},
        median(errors) if errors else None,
        schedule,
    )
