"""Runs recorded on the bed, replayed under their own policy."""

import statistics

from common import BED, REPEATS, report, scratch_home
from mixed import make_cases, shuffled_batch
from mixed_batch import compile_everywhere, run_batch

import hetsched
from hetsched.replay import replay

cases = make_cases()
errors = {"throughput": [], "earliest-finish": [], "preferred": []}
with scratch_home() as home:
    with hetsched.Runtime(BED, home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    for _ in range(REPEATS):
        for policy, values in errors.items():
            with hetsched.Runtime(BED, policy, home) as rt:
                run_batch(rt, shuffled_batch(cases, 120))
            result = replay(run="last", home=home, policies=policy, oracle=True)
            values.append(100 * abs(result[policy].makespan / result.recorded_makespan - 1))
for policy, values in errors.items():
    report(f"{policy}: replayed against real makespan", statistics.median(values), 5, "%")
