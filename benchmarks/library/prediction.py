"""Prediction error at seen and new sizes, over the demo's kernels on each device."""

import statistics

import hetsched
from benchmarks.common import PAIR, REPEATS, report, scratch_home
from benchmarks.library.mixed import make_cases
from benchmarks.library.mixed_batch import compile_everywhere, run_batch


def errors(rt, cases):
    jobs = [job for device in rt.devices for job in run_batch(rt, cases, device.id).jobs]
    return [abs(job.predicted_seconds / job.seconds - 1) for job in jobs if job.seconds > 1e-3]


seen = make_cases((0.5, 1.0, 2.0))
with scratch_home() as home, hetsched.Runtime(PAIR, home=home) as rt:
    for _ in range(3):
        compile_everywhere(rt, seen)
    at_seen = [error for _ in range(REPEATS) for error in errors(rt, seen)]
    # One size at a time and outwards, so that each is predicted once, before it has ever run.
    between = [error for scale in (0.7, 1.4) for error in errors(rt, make_cases((scale,)))]
    beyond = [error for scale in (0.25, 4.0) for error in errors(rt, make_cases((scale,)))]
for what, values in (
    ("A size that has run", at_seen),
    ("A new size between two that have", between),
    ("A new size a factor of 2 beyond them", beyond),
):
    report(what, 100 * statistics.median(values), "%", "Median error")
    report(what, 100 * statistics.quantiles(values, n=10)[-1], "%", "90th percentile")
