"""Runs recorded on the pair of devices, replayed under their own policy."""

import statistics

import hetsched
from benchmarks.common import PAIR, REPEATS, report, scratch_home
from benchmarks.library.mixed import make_cases, shuffled_batch
from benchmarks.library.mixed_batch import compile_everywhere, run_batch
from hetsched.replay import replay

cases = make_cases()
errors = {"throughput": [], "earliest-finish": [], "preferred": []}
with scratch_home() as home:
    with hetsched.Runtime(PAIR, home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    for _ in range(REPEATS):
        for policy, values in errors.items():
            with hetsched.Runtime(PAIR, policy, home) as rt:
                run_batch(rt, shuffled_batch(cases, 120))
            result = replay(run="last", home=home, policies=policy, oracle=True)
            values.append(100 * abs(result[policy].makespan / result.recorded_makespan - 1))
for policy, values in errors.items():
    report(f"`{policy}`", statistics.median(values), "%", "Median error")
    report(f"`{policy}`", max(values), "%", "The worst")
