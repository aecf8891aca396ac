"""Turning what was recorded into what is replayed."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import median

from hetsched.core.records import Use
from hetsched.core.values import PIECES, PLAIN, Device, Option
from hetsched.predict.link import Link
from hetsched.predict.predictor import Predictor
from hetsched.replay.arrays import Arrays
from hetsched.replay.trace import Trace, TraceJob
from hetsched.replay.workload import (
    MIN_SECONDS,
    JobSpec,
    Machine,
    Phase,
    Recorded,
    Timing,
    Workload,
)


def workload_of(trace: Trace, source: str) -> Workload:
    """Each run becomes a batch. Of a launch's pieces, those that name its arrays stand for it."""
    jobs = [job for _, run in trace.runs for job in run]
    machines = _machines(trace, jobs)
    timings = _timings(trace, jobs, [machine.device for machine in machines.values()])
    batches = [
        _phases(sorted(whole, key=lambda job: job.id), timings, machines)
        for _, run in trace.runs
        if (whole := [job for job in run if job.arrays or job.variant != PIECES] or run)
    ]
    makespan = sum(max(j.end for j in run) - min(j.arrival for j in run) for _, run in trace.runs)
    policies = tuple(dict.fromkeys(run.policy for run, _ in trace.runs if run.policy))
    return Workload(source, list(machines.values()), batches, makespan, policies)


def _kernel_seconds(job: TraceJob) -> float:
    """Where the device's clock failed, the time that the job held it stands in."""
    return max(job.kernel_seconds or job.end - job.start - job.transfer_seconds, MIN_SECONDS)


def _overhead(job: TraceJob) -> float:
    return max(job.end - job.start - _kernel_seconds(job) - job.transfer_seconds, 0.0)


def _machines(trace: Trace, jobs: Sequence[TraceJob]) -> dict[str, Machine]:
    machines = {}
    for id, d in trace.devices.items():
        own = [job for job in jobs if job.device == id]
        link = Link((job.moved_bytes, job.transfer_seconds) for job in own if job.moved_bytes)
        units = frozenset(d.resources or [id])
        cores = sorted(int(unit[5:]) for unit in units if re.fullmatch(r"core [0-9]{1,9}", unit))
        device = Device(id, d.name or id, d.kind, units, id, vendor=d.vendor, cores=tuple(cores))
        device = replace(device, global_mem_size=d.memory)
        overhead = median([_overhead(job) for job in own or jobs if job.variant != PIECES] or [0.0])
        machines[id] = Machine(device, d.in_place, link.latency, link.seconds_per_byte, overhead)
    return machines


def _timings(
    trace: Trace, jobs: Sequence[TraceJob], devices: Sequence[Device]
) -> dict[int, Timing]:
    """From the trace's own jobs, else from what the history held, else predicted from both."""
    measured: defaultdict[int, dict[str, list[float]]] = defaultdict(dict)
    for job in jobs:
        for device in trace.devices if job.variant.startswith(PLAIN) else [job.device]:
            measured[job.work].setdefault(device, []).append(_kernel_seconds(job))
    needed = list(measured)
    predictor = Predictor(devices)
    for id, work in trace.works.items():
        for device, seconds in work.seconds.items():
            if device in trace.devices:
                measured[id].setdefault(device, [max(seconds, MIN_SECONDS)])
        for device, samples in measured[id].items():
            predictor.restore(work.as_work(), device, "", [median(samples)], len(samples))
    timings = {}
    for id in needed:
        described, known = trace.works[id].as_work(), measured[id]
        guessed = {
            d.id: [predictor.price(described, d, Option(d.id)).prediction.seconds]
            for d in devices
            if d.id not in known
        }
        every = known | guessed
        timings[id] = Timing(
            described, every, {d: median(s) for d, s in every.items()}, frozenset(guessed)
        )
    return timings


def _phases(
    jobs: Sequence[TraceJob], timings: dict[int, Timing], machines: dict[str, Machine]
) -> list[Phase]:
    """A job that arrived when all before it had ended is taken to have waited for them."""
    recorded = _recorded(jobs, machines)
    groups: list[list[TraceJob]] = []
    busy_until = -1.0
    # Through the daemon, ids do not follow the order of arrival.
    earliest = list(accumulate((job.arrival for job in reversed(jobs)), min))
    for job in jobs:
        if earliest.pop() >= busy_until:
            groups.append([])
        groups[-1].append(job)
        busy_until = max(busy_until, job.end)
    phases = []
    ended = min(job.arrival for job in jobs)
    for group in groups:
        began = min(job.arrival for job in group)
        # Until the first start, the jobs were waiting for a build or for the runtime itself.
        first_start = min(job.start for job in group)
        position = {job.id: i for i, job in enumerate(group)}
        specs = [
            JobSpec(
                timings[job.work],
                max(job.arrival, first_start) - began,
                tuple(position[id] for id in job.after if id in position),
                job.priority,
                tuple(map(Use._make, job.arrays)),
                None if job.variant == PIECES else recorded[job.id],
                frozenset([*job.allowed, job.device]) if job.allowed else None,
                job.variant == PIECES,
                math.inf if job.deadline is None else job.deadline,
                job.needs,
            )
            for job in group
        ]
        phase = Phase(specs, max(began - ended, 0.0))
        phases.append(replace(phase, late_devices=_late_devices(group, began, first_start)))
        ended = max(job.end for job in group)
    return phases


def _late_devices(group: Sequence[TraceJob], began: float, first_start: float) -> dict[str, float]:
    firsts = {job.device: job for job in sorted(group, key=lambda job: -job.start)}
    ready = {id: min(job.start - began, job.build_seconds) for id, job in firsts.items()}
    return {id: at for id, at in ready.items() if at > first_start - began}


def _recorded(jobs: Sequence[TraceJob], machines: dict[str, Machine]) -> dict[int, Recorded]:
    arrays, result = Arrays(), {}
    for job in sorted(jobs, key=lambda job: job.start):
        uses, machine = [Use._make(use) for use in job.arrays], machines[job.device]
        unexplained = job.moved_bytes - arrays.bytes_to_move(uses, machine)
        arrays.ran(uses, machine)
        times = (_kernel_seconds(job), job.transfer_seconds, _overhead(job))
        result[job.id] = Recorded(job.device, *times, job.moved_bytes, unexplained)
    return result
