"""A workload made concrete: every arrival and every time is drawn once, for all policies."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hetsched.core.bound import lower_bound, lp_bound
from hetsched.core.fleet import pools_of
from hetsched.errors import UsageError
from hetsched.replay.workload import MAX_JOBS, JobSpec, Machine, Phase, Workload, describe, is_fleet


@dataclass(frozen=True, slots=True)
class DrawnPhase:
    phase: Phase
    seconds: list[dict[str, float]]
    """Each job's kernel time, by the key of each device that can run it."""


def draw(
    workload: Workload,
    machines: Sequence[Machine],
    *,
    batch: int | None,
    batches: int,
    rate: float | None,
    exact: bool,
    seed: int,
) -> list[list[DrawnPhase]]:
    """`exact` gives each job its median time; otherwise one of its measured times, at random."""
    keys = list(dict.fromkeys(machine.device.key for machine in machines))
    pool = [job for phases in workload.batches for phase in phases for job in phase.jobs]
    if (total := (batch or len(pool)) * batches) > MAX_JOBS:
        raise UsageError(
            f"{total:,} jobs are over the limit of {MAX_JOBS:,}. Lower --batch or --batches."
        )
    stranded = {describe(job.timing.work): None for job in pool if not _usable(job, keys)}
    if stranded:
        more = f" and {len(stranded) - 3} more" if len(stranded) > 3 else ""
        raise UsageError(
            f"{workload.source} has no time on {', '.join(keys)} for "
            f"{', '.join(list(stranded)[:3])}"
            f"{more}. Add a device that can run them, or remove those jobs."
        )
    # Separate streams, so that other devices or a rate leave the choice of jobs as it was.
    picks, arrivals, noise = (
        random.Random(f"{seed} {use}") for use in ("jobs", "arrivals", "times")
    )
    chosen = workload.batches * batches
    if batch is not None:
        alone = [
            JobSpec(job.timing, allowed=job.allowed, divides=job.divides, needs=job.needs)
            for job in pool
        ]
        chosen = [[Phase(picks.choices(alone, k=batch))] for _ in range(batches)]
    if rate is not None:
        chosen = [[_poisson(phases, rate, arrivals)] for phases in chosen]

    def times(job: JobSpec) -> dict[str, float]:
        timing, usable = job.timing, _usable(job, keys)
        seconds = {
            k: timing.median[k] if exact else noise.choice(timing.samples[k]) for k in usable
        }
        if job.recorded is not None and job.recorded.key in seconds:
            seconds[job.recorded.key] = job.recorded.kernel_seconds
        return seconds

    return [[DrawnPhase(p, [times(job) for job in p.jobs]) for p in phases] for phases in chosen]


def with_deadlines(
    scenario: list[list[DrawnPhase]], bounds: Sequence[float], reach: float, seed: int
) -> list[list[DrawnPhase]]:
    """Each job gets its own least time, plus up to `reach` times its batch's bound."""
    rng = random.Random(f"{seed} deadlines")

    def dated(drawn: DrawnPhase, bound: float) -> DrawnPhase:
        jobs = [
            replace(job, deadline=min(seconds.values()) + rng.uniform(0, reach * bound))
            for job, seconds in zip(drawn.phase.jobs, drawn.seconds, strict=True)
        ]
        return replace(drawn, phase=replace(drawn.phase, jobs=jobs))

    return [
        [dated(p, bound) for p in phases] for phases, bound in zip(scenario, bounds, strict=True)
    ]


def _usable(job: JobSpec, keys: Sequence[str]) -> list[str]:
    return [k for k in keys if k in job.timing.median and (job.allowed is None or k in job.allowed)]


def _poisson(phases: Sequence[Phase], rate: float, rng: random.Random) -> Phase:
    jobs: list[JobSpec] = []
    now = 0.0
    for phase in phases:
        offset = len(jobs)
        for job in phase.jobs:
            jobs.append(replace(job, arrival=now, after=tuple(offset + i for i in job.after)))
            now += rng.expovariate(rate)
    return Phase(jobs)


def bound_of(phases: Sequence[DrawnPhase], machines: Sequence[Machine]) -> float:
    """For each phase, the larger of the LP bound and the longest chain. Copies count as free."""
    devices, sizes = [machine.device for machine in machines], {}
    if is_fleet(machines):
        sizes = {id: len(members) for id, members in pools_of(devices).items()}
        machines = [machine for machine in machines if machine.device.id in sizes]
        devices = [machine.device for machine in machines]
    total = 0.0
    for drawn in phases:
        jobs = drawn.phase.jobs
        held = [
            {
                m.device.id: seconds[m.device.key] + overhead(job, m)
                for m in machines
                if m.device.key in seconds
            }
            for job, seconds in zip(jobs, drawn.seconds, strict=True)
        ]
        ends: list[float] = []
        for job, times in zip(jobs, held, strict=True):
            least = min(times.values())
            if job.divides and not sizes:
                least = 1 / sum(1 / seconds for seconds in times.values())
            ends.append(max([job.arrival, *(ends[i] for i in job.after)]) + least)
        first = min((job.arrival for job in jobs), default=math.inf)
        divides = not sizes and any(job.divides for job in jobs)
        if partial := any(job.needs for job in jobs) and not sizes:
            held = [_as_whole(job, times, machines) for job, times in zip(jobs, held, strict=True)]
        load = lp_bound(held, devices) if divides or partial else lower_bound(held, devices, sizes)
        total += drawn.phase.pause + max(max(ends), first + load)
    return total


def _as_whole(
    job: JobSpec, times: dict[str, float], machines: Sequence[Machine]
) -> dict[str, float]:
    """The device time that a job takes up at least, if it holds more or less than one."""
    found = dict(times)
    for device in (machine.device for machine in machines if machine.device.id in times):
        if (needs := job.needs_on(device, machines)) is None:
            continue
        if device.kind == "cpu":
            found[device.id] *= needs.cores / len(device.cores) or 1
        elif needs.shares:
            found[device.id] *= min(needs.memory / (device.global_mem_size or 1), 1)
        else:
            found[device.id] *= needs.cards
    return found


def overhead(job: JobSpec, machine: Machine) -> float:
    if job.recorded is not None and job.recorded.key == machine.device.key:
        return job.recorded.overhead
    return machine.overhead
