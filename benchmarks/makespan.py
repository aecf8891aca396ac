"""A mixed batch under each policy, against the LP lower bound from each device's own times.

With --unpinned: the same batch on CPU runtimes that share their cores, against each alone.
"""

import math
import shutil
import statistics
import sys
from functools import partial
from itertools import permutations
from pathlib import Path

from common import BED, interleaved, report, scratch_home
from mixed import make_cases, shuffled_batch
from mixed_batch import compile_everywhere, run_batch

import hetsched
from hetsched.core.bound import lp_bound

cases = make_cases()
batch = shuffled_batch(cases, 120)
outcomes, alone = {}, {}


def seconds(rt, device=None):
    outcome = run_batch(rt, batch, device)
    assert not outcome.wrong, outcome.wrong
    outcomes.setdefault(rt, []).append(outcome)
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


def idle_share(outcome, rt):
    """Of the time from the first launch's start to the last one's end."""
    span = max(job.ended for job in outcome.jobs) - min(job.started for job in outcome.jobs)
    busy = sum(part.seconds for job in outcome.jobs for part in job.parts)
    return 1 - busy / span / len(rt.devices)


def cold(home):
    """No timings and a new runtime, so loading the compiled binaries is included."""
    with scratch_home() as scratch:
        fresh = Path(scratch, "home")
        shutil.copytree(home, fresh, ignore=shutil.ignore_patterns("history.*"))
        with hetsched.Runtime(BED, home=fresh) as rt:
            return seconds(rt)


def pinned(home):
    with hetsched.Runtime(BED, home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    policies = ("throughput", "earliest-finish", "preferred", "fastest-only")
    runtimes = {policy: hetsched.Runtime(BED, policy, home) for policy in policies}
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
    print(f"{len(batch)} launches on {BED}; the bound is {times['busy']:.3f} s with both busy")
    for name, limit in {"throughput": 1.08, "cold": 1.3, **dict.fromkeys(policies[1:])}.items():
        report(f"{name} / the bound with both busy", times[name] / times["busy"], limit)
        report("  the same / the plain bound", times[name] / times["plain"])
    ours = runtimes["throughput"]
    idle = statistics.median(idle_share(outcome, ours) for outcome in outcomes[ours])
    report("under throughput, the devices are idle for", 100 * idle, 2, unit="%")


def unpinned(home):
    with hetsched.Runtime("cpu", home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
        alone = {device.id: partial(seconds, rt, device.id) for device in rt.devices}
        times = interleaved({"all": partial(seconds, rt), **alone})
    report(
        "unpinned: all runtimes / the better one alone",
        times.pop("all") / min(times.values()),
        1.05,
    )


with scratch_home() as home:
    (unpinned if "--unpinned" in sys.argv else pinned)(home)
