"""Gavel's own simulator, for gavel.py. It runs in Gavel's `scheduler` folder, and needs cvxpy.

Each line of standard input is a trace, a cluster and a policy, and gets a line with the makespan
and the mean completion time. With the argument `generate`, it runs Gavel's generator.
"""

import contextlib
import json
import logging
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

sys.path[0] = str(Path.cwd())
sys.modules |= {name: mock.Mock() for name in ("matrix_completion", "runtime", "runtime.rpc")}
logging.disable()
warnings.simplefilter("ignore")


def simulate(trace, cluster, policy):
    import scheduler
    import utils

    jobs, arrivals = utils.parse_trace(trace)
    chosen = utils.get_policy(policy, solver="ECOS", seed=0)
    own = scheduler.Scheduler(
        chosen, throughputs_file="simulation_throughputs.json", simulate=True, seed=0
    )
    # One server for each kind, so that no job is slowed by being spread.
    own.simulate(cluster, arrivals, jobs, num_gpus_per_server=cluster)
    times = [own._job_completion_times[id] for id in sorted(own._job_completion_times)]
    assert len(times) == len(jobs) and None not in times
    ends = [arrival + seconds for arrival, seconds in zip(arrivals, times, strict=True)]
    return max(ends) - min(arrivals), sum(times) / len(times)


if sys.argv[1:2] == ["generate"]:
    del sys.argv[1]
    runpy.run_path("scripts/utils/generate_trace.py", run_name="__main__")
else:
    for line in sys.stdin:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                found = simulate(*json.loads(line))
        except Exception:  # AlloX takes only jobs of one card, and the simulator drops some jobs
            found = None
        print(json.dumps(found), flush=True)
