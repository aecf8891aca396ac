"""Five shuffled queues of 48 whole applications under each policy: [PICTURE.svg]

Each queue is an experiment of its own, so that its bound comes from times taken just before it.
"""

import sys
from pathlib import Path
from statistics import median

from common import BED, REPEATS, report
from picture import picture

from hetsched.suite.cases import make_cases
from hetsched.suite.experiment import BASELINES, run_experiment

runs = [("throughput", "warm"), ("throughput", "cold"), *((policy, "warm") for policy in BASELINES)]
cases = make_cases()
results = [run_experiment(BED, cases, runs, str, length=48, seed=i) for i in range(REPEATS)]
for result in results:
    assert not result.wrong, result.wrong
warm, cold = 0, 1
results.sort(key=lambda result: result.ratio(result.trials[warm]))
middle = results[REPEATS // 2]


def saving(trial, baseline):
    return median(result.saving(result.trials[trial], baseline) for result in results)


print("each queue / its bound:", [round(r.ratio(r.trials[warm]), 2) for r in results])
report(f"warm / bound ({middle.bounds[0]:.2f} s)", middle.ratio(middle.trials[warm]), 1.12)
busy = (
    sum(job.end - job.start for job in r.trials[warm].first) / r.trials[warm].makespans[0]
    for r in results
)
report("  the devices are busy for", 100 * median(busy) / len(middle.devices), unit="%")
for baseline in BASELINES:
    report(f"  saving against {baseline}", 100 * saving(warm, baseline), unit="%")
report("cold / bound", median(result.ratio(result.trials[cold]) for result in results))
report("cold / fastest-only", 1 - saving(cold, "fastest-only"), 1.05)
for path in sys.argv[1:]:
    Path(path).write_text(picture(results, [*BASELINES, "throughput"]))
