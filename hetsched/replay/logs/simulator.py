"""A log's jobs under one policy, on a simulated clock."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from hetsched.core.policy import Policy
from hetsched.core.programs.scheduler import Program, ProgramScheduler, Way
from hetsched.core.values import Device, Needs, Option, Prediction, Work
from hetsched.predict.predictor import Predictor
from hetsched.replay.logs.log import LoggedJob
from hetsched.replay.logs.machine import Pool

_SHORTEST = 1e-6
"""A job of 0 s counts as this, which a month's clock can still tell apart."""


class Ran(NamedTuple):
    """Moments are seconds since the first arrival."""

    job: LoggedJob
    held: tuple[tuple[str, int], ...]
    """By pool."""
    arrival: float
    start: float
    end: float
    predicted_seconds: float | None


def seconds_on(job: LoggedJob, pool: Pool) -> float:
    return max((job.elsewhere or {}).get(pool.type, job.seconds) / pool.speed, _SHORTEST)


class _Learner:
    """The live predictor. A new name gets its time limit, or else its user's usual time."""

    def __init__(self, pools: Sequence[Pool]) -> None:
        self._types = {pool.type: pool.device for pool in pools}
        self._predictor = Predictor(list(self._types.values()))

    def _works(self, job: LoggedJob) -> tuple[Work, Work, Work]:
        own = Work(f"{job.user}\0{job.name}\0{job.cards}", job.name, job.size)
        return own, Work(f"{job.user}\0", "", 1.0), Work("", "", 1.0)

    def predict(self, job: LoggedJob, pool: Pool) -> Prediction:
        device, (own, *others) = self._types[pool.type], self._works(job)
        known = (
            work
            for work in (own, *others * (not job.limit))
            if self._predictor.has_run(work.kernel)
        )
        option = Option(device.id, needs=Needs(estimate=job.limit))
        seconds, low, high, basis = self._predictor.price(
            next(known, own), device, option
        ).prediction
        most = job.limit or math.inf
        seconds, low, high = (min(own, most) / pool.speed for own in (seconds, low, high))
        return Prediction(seconds, low, high, basis)

    def observe(self, job: LoggedJob, pool: Pool, seconds: float) -> None:
        for work in self._works(job)[: 1 if job.limit else None]:
            self._predictor.observe(work, self._types[pool.type].key, "", seconds * pool.speed)


def simulate(
    jobs: Sequence[LoggedJob],
    ways: Sequence[tuple[Way, ...]],
    pools: Sequence[Pool],
    policy: type[Policy],
    oracle: bool,
) -> list[Ran]:
    """`jobs` are in order of arrival."""
    by_id, learner = {pool.device.id: pool for pool in pools}, _Learner(pools)

    def predict(program: Program, device: Device) -> Prediction:
        if not oracle:
            return learner.predict(jobs[program.id], by_id[device.id])
        seconds = seconds_on(jobs[program.id], by_id[device.id])
        return Prediction(seconds, seconds, seconds, "oracle")

    scheduler = ProgramScheduler([pool.size for pool in pools], policy, predict)
    running: list[tuple[float, int, Program, Device, float]] = []
    schedule: list[Ran] = []
    held: dict[Way, tuple[tuple[str, int], ...]] = {}
    began, next_job = jobs[0].arrival, 0
    while next_job < len(jobs) or running:
        arrival = jobs[next_job].arrival - began if next_job < len(jobs) else math.inf
        now = min(arrival, running[0][0]) if running else arrival
        while running and running[0][0] <= now:
            _, id, program, device, seconds = heapq.heappop(running)
            if teaches := jobs[id].worked and not oracle:
                learner.observe(jobs[id], by_id[device.id], seconds)
            scheduler.finish(program, now, teaches)
        while next_job < len(jobs) and (job := jobs[next_job]).arrival - began <= now:
            kernel = next_job if oracle else (job.user, job.name, job.cards)
            likeness = job.card, job.cores, job.limit, job.size
            scheduler.submit(Program(next_job, ways[next_job], kernel, likeness), now)
            next_job += 1
        for program, way, predicted in scheduler.decide(now):
            job = jobs[program.id]
            seconds = seconds_on(job, by_id[way.device.id])
            heapq.heappush(running, (now + seconds, program.id, program, way.device, seconds))
            if way not in held:
                held[way] = tuple((pools[at].device.id, count) for at, count in way.units)
            moments = program.arrival, now, now + seconds
            schedule.append(Ran(job, held[way], *moments, predicted.seconds))
    assert len(schedule) == len(jobs), "jobs wait, but nothing runs"
    return schedule
