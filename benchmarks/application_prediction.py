"""Prediction error over the suite's launches: with the application left out, and later."""

import shutil
import statistics
from collections import defaultdict
from pathlib import Path

from common import BED, report, scratch_home

import hetsched
from hetsched.history.store import Store
from hetsched.home import host_folder
from hetsched.suite.cases import make_cases
from hetsched.suite.watching import Watcher

cases = make_cases()
seen, names = defaultdict(list), {}


def run(rt, case, device):
    with rt.pinned(device):
        case.run(watcher := Watcher(rt))
    return watcher.jobs


def note(title, jobs):
    """Each kernel has one vote on each device, however often it was launched."""
    kernels = defaultdict(list)
    for job in jobs:
        kernels[job.name, job.device].append(job)
    for own in kernels.values():
        error = statistics.median(abs(job.predicted_seconds / job.seconds - 1) for job in own)
        inside = statistics.mean(
            job.prediction.low <= job.seconds <= job.prediction.high for job in own
        )
        seen[title].append((error, inside))


with scratch_home() as home:
    with hetsched.Runtime(BED, home=Path(home, "all")) as rt:
        for case in cases:
            for count in range(11):
                jobs = [job for device in rt.devices for job in run(rt, case, device)]
                names[case] = {job.name for job in jobs}
                if count in (1, 3, 10):
                    note(f"after {count} runs", jobs)
    for case in cases:
        for device in rt.devices:
            others = shutil.copytree(
                Path(home, "all"), Path(home, "others"), ignore=shutil.ignore_patterns("*.*.json")
            )
            store = Store(host_folder(others))
            own = names[case]
            store.prune(
                None,
                None,
                {shape.work.kernel for shape in store.shapes() if shape.work.name in own},
            )
            with hetsched.Runtime(BED, home=others) as fresh:
                firsts = {job.name: job for job in reversed(run(fresh, case, device))}
            note("left out: each kernel's first launch", firsts.values())
            shutil.rmtree(others)
for title, pairs in seen.items():
    report(f"{title}: median error", 100 * statistics.median(error for error, _ in pairs), unit="%")
    report(
        "  within the 90% interval", 100 * statistics.mean(inside for _, inside in pairs), unit="%"
    )
report(
    "all together: within the 90% interval",
    100 * statistics.mean(i for p in seen.values() for _, i in p),
    unit="%",
)
