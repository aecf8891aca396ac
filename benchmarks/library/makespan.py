"""A mixed batch under each policy, against the LP lower bound from each device's own times."""

import math
import shutil
import statistics
from functools import partial
from itertools import permutations
from pathlib import Path

import hetsched
from benchmarks.common import PAIR, interleaved, report, scratch_home
from benchmarks.library.mixed import make_cases, shuffled_batch
from benchmarks.library.mixed_batch import compile_everywhere, run_batch
from hetsched.core.bound import lp_bound

cases = make_cases()
batch = shuffled_batch(cases, 120)
alone = {}


def seconds(rt, device=None):
    outcome = run_batch(rt, batch, device)
    assert not outcome.wrong, outcome.wrong
    return outcome.seconds


def solo_bound(rt):
    """Each device runs the batch alone; a case's time there is the median of its launches."""
    times = {id(case): {} for case in cases}
    for device in rt.devices:
        for case, job in zip(batch, run_batch(rt, batch, device.id).jobs, strict=True):
            times[id(case)].setdefault(device.id, []).append(job.seconds)
    medians = {key: {d: statistics.median(t) for d, t in by.items()} for key, by in times.items()}
    alone.update({d.id: sum(medians[id(c)][d.id] for c in batch) for d in rt.devices})
    return lp_bound([medians[id(case)] for case in batch], rt.devices)


def busy_bound(rt):
    """The same, while the other device runs the batch too. It repeats it, so as to end last."""
    times = {id(case): {} for case in cases}
    for device, other in permutations(rt.devices):
        rounds = math.ceil(alone[device.id] / alone[other.id] * 1.3)
        places = [device.id, *[other.id] * rounds]
        jobs = run_batch(rt, [case for case in batch for _ in places], places * len(batch)).jobs
        for case, job in zip(batch, jobs[:: len(places)], strict=True):
            times[id(case)].setdefault(device.id, []).append(job.seconds)
    medians = {key: {d: statistics.median(t) for d, t in by.items()} for key, by in times.items()}
    return lp_bound([medians[id(case)] for case in batch], rt.devices)


def cold(home):
    """No timings and a new runtime, so loading the compiled binaries is included."""
    with scratch_home() as scratch:
        fresh = Path(scratch, "home")
        shutil.copytree(home, fresh, ignore=shutil.ignore_patterns("history.*"))
        with hetsched.Runtime(PAIR, home=fresh) as rt:
            return seconds(rt)


def pinned(home):
    with hetsched.Runtime(PAIR, home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    policies = ("throughput", "earliest-finish", "preferred", "fastest-only")
    runtimes = {policy: hetsched.Runtime(PAIR, policy, home) for policy in policies}
    for rt in runtimes.values():
        compile_everywhere(rt, cases)
    solo_bound(runtimes["preferred"])
    bounds = {"plain": solo_bound, "busy": busy_bound}
    times = interleaved(
        {policy: partial(seconds, rt) for policy, rt in runtimes.items()}
        | {name: partial(bound, runtimes["preferred"]) for name, bound in bounds.items()}
        | {"cold": partial(cold, home)}
    )
    for rt in runtimes.values():
        rt.close()
    names = {policy: f"`{policy}`" for policy in policies} | {
        "cold": "`throughput` with no history"
    }
    for key, name in names.items():
        report(name, times[key] / times["busy"], column="Over the bound with both devices busy")
        report(name, times[key] / times["plain"], column="Over the bound")


with scratch_home() as home:
    pinned(home)
