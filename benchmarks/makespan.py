"""A mixed batch under each policy, against the LP lower bound from solo times.

With --unpinned: the same batch on CPU runtimes that share their cores, against each alone.
"""

import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

from common import BED, CLOSE_REPEATS, interleaved, report, scratch_home
from mixed import make_cases, shuffled_batch
from mixed_batch import compile_everywhere, run_batch

import hetsched
from hetsched.core.bound import lp_bound

cases = make_cases()
batch = shuffled_batch(cases, 120)
outcomes, solos = {}, {id(case): {} for case in cases}


def seconds(rt, device=None):
    outcome = run_batch(rt, batch, device)
    assert not outcome.wrong, outcome.wrong
    launches = [(job.device.id, job.seconds) for job in outcome.jobs]
    outcomes.setdefault(rt, []).append((outcome.seconds, launches))
    return outcome.seconds


def solo_bound(rt):
    """Each device runs the batch alone; a case's time there is the median of its launches."""
    times = {id(case): {} for case in cases}
    for device in rt.devices:
        for case, job in zip(batch, run_batch(rt, batch, device.id).jobs, strict=True):
            times[id(case)].setdefault(device.id, []).append(job.seconds)
    medians = {key: {d: statistics.median(t) for d, t in by.items()} for key, by in times.items()}
    for key, by in medians.items():
        for device, median in by.items():
            solos[key].setdefault(device, []).append(median)
    return lp_bound([medians[id(case)] for case in batch], rt.devices)


def placement_alone(rt):
    """The busier device's load over the bound, both at solo times, so without any overhead."""
    usual = [{d: statistics.median(t) for d, t in solos[id(case)].items()} for case in batch]
    loads = []
    for _, launches in outcomes[rt]:
        pairs = list(zip(usual, (device for device, _ in launches), strict=True))
        loads.append(max(sum(t[d] for t, d in pairs if d == one.id) for one in rt.devices))
    return statistics.median(loads) / lp_bound(usual, rt.devices)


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
        | {"bound": partial(solo_bound, runtimes["preferred"]), "cold": partial(cold, home)},
        CLOSE_REPEATS,
    )
    for rt in runtimes.values():
        rt.close()
    print(f"{len(batch)} launches on {BED}; the bound is {times['bound']:.3f} s")
    report("throughput, warm / bound", times["throughput"] / times["bound"], 1.15)
    ours = runtimes["throughput"]
    report("  its placement alone", placement_alone(ours))
    busy = (sum(s for _, s in launches) / total for total, launches in outcomes[ours])
    share = statistics.median(busy) / len(ours.devices)
    report("  the devices are in launches for", 100 * share, unit="%")
    report("throughput, cold / bound", times["cold"] / times["bound"])
    for policy in policies[1:]:
        report(f"{policy}, warm / bound", times[policy] / times["bound"])
        report("  its placement alone", placement_alone(runtimes[policy]))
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
