"""Five shuffled queues of 48 whole applications under each policy: [PICTURE.svg]"""

import sys
from pathlib import Path

from common import BED, REPEATS, report
from picture import picture

from hetsched.suite.cases import make_cases
from hetsched.suite.experiment import BASELINES, run_experiment

runs = [("throughput", "warm"), ("throughput", "cold"), *((policy, "warm") for policy in BASELINES)]
result = run_experiment(BED, make_cases(), runs, str, length=48, queues=REPEATS)
assert not result.wrong, result.wrong
warm, cold = result.trials[:2]
report(f"warm / bound ({result.bounds[0]:.2f} s)", result.ratio(warm), 1.12)
for baseline in BASELINES:
    report(f"  saving against {baseline}", 100 * result.saving(warm, baseline), unit="%")
report("cold / bound", result.ratio(cold))
report("cold / fastest-only", 1 - result.saving(cold, "fastest-only"), 1.05)
for path in sys.argv[1:]:
    Path(path).write_text(picture(result, [*BASELINES, "throughput"]))
