"""Prediction error at seen and new sizes, over the demo's kernels on each device."""

import statistics

from common import BED, REPEATS, report, scratch_home
from mixed import make_cases
from mixed_batch import compile_everywhere, run_batch

import hetsched


def errors(rt, cases):
    jobs = [job for device in rt.devices for job in run_batch(rt, cases, device.id).jobs]
    return [abs(job.predicted_seconds / job.seconds - 1) for job in jobs if job.seconds > 1e-3]


seen = make_cases((0.5, 1.0, 2.0))
with scratch_home() as home, hetsched.Runtime(BED, home=home) as rt:
    for _ in range(3):
        compile_everywhere(rt, seen)
    at_seen = [error for _ in range(REPEATS) for error in errors(rt, seen)]
    # One size at a time and outwards, so that each is predicted once, before it has ever run.
    between = [error for scale in (0.7, 1.4) for error in errors(rt, make_cases((scale,)))]
    beyond = [error for scale in (0.25, 4.0) for error in errors(rt, make_cases((scale,)))]
for what, values, limit in (
    ("a seen size", at_seen, 10),
    ("a new size between seen ones", between, 20),
    ("a new size a factor of 2 beyond them", beyond, 20),
):
    report(
        f"median error at {what} ({len(values)} launches)",
        100 * statistics.median(values),
        limit,
        "%",
    )
