"""A mixed batch under each policy, against the LP lower bound from solo times.

With --unpinned: the same batch on CPU runtimes that share their cores, against each alone.
"""

import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

from common import BED, interleaved, report, scratch_home
from mixed import make_cases, shuffled_batch
from mixed_batch import compile_everywhere, run_batch

import hetsched
from hetsched.core.bound import lp_bound

cases = make_cases()
batch = shuffled_batch(cases, 120)
busy = {}


def seconds(rt, device=None):
    outcome = run_batch(rt, batch, device)
    assert not outcome.wrong, outcome.wrong
    busy.setdefault(rt, []).append(sum(job.seconds for job in outcome.jobs) / outcome.seconds)
    return outcome.seconds


def solo_bound(rt):
    """Each device runs the batch alone; a case's time there is the median of its launches."""
    times = {id(case): {} for case in cases}
    for device in rt.devices:
        for case, job in zip(batch, run_batch(rt, batch, device.id).jobs, strict=True):
            times[id(case)].setdefault(device.id, []).append(job.seconds)
    medians = {key: {d: statistics.median(t) for d, t in by.items()} for key, by in times.items()}
    return lp_bound([medians[id(case)] for case in batch], rt.devices)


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
    times = interleaved(
        {policy: partial(seconds, rt) for policy, rt in runtimes.items()}
        | {"bound": partial(solo_bound, runtimes["preferred"]), "cold": partial(cold, home)}
    )
    for rt in runtimes.values():
        rt.close()
    print(f"{len(batch)} launches on {BED}; the bound is {times['bound']:.3f} s")
    report("throughput, warm / bound", times["throughput"] / times["bound"], 1.15)
    share = statistics.median(busy[runtimes["throughput"]]) / len(rt.devices)
    report("  the devices are in launches for", 100 * share, unit="%")
    report("throughput, cold / bound", times["cold"] / times["bound"])
    for policy in policies[1:]:
        report(f"{policy}, warm / bound", times[policy] / times["bound"])
        report(f"throughput / {policy}", times["throughput"] / times[policy], 1)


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
