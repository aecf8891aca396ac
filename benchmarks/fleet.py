"""A thousand simulated devices of a runtime table's kinds: fleet.py TABLE.csv

A decision's cost is the time spent in the scheduler, over the jobs.
"""

import sys
from functools import partial
from time import perf_counter

from common import interleaved, report

from hetsched.core.policies import BUILT_IN
from hetsched.replay.pricers import Oracle
from hetsched.replay.scenario import bound_of, draw
from hetsched.replay.simulator import Simulator
from hetsched.replay.sources import load_file
from hetsched.replay.workload import choose_machines

table = load_file(sys.argv[1])
kinds = [machine.device for machine in table.machines]
timings = {job.timing.work: job.timing for job in table.batches[0][0].jobs}


def scenario(names, jobs=100_000, seed=0):
    machines = choose_machines(table, names)
    return machines, draw(table, machines, batch=jobs, batches=1, rate=None, exact=True, seed=seed)[
        0
    ]


def simulate(machines, phases):
    """The makespan, and the seconds inside the scheduler."""
    simulator, spent = (
        Simulator(machines, BUILT_IN["throughput"], Oracle(timings, machines), None),
        [0.0],
    )

    def clocked(method, *args):
        start, result = perf_counter(), method(*args)
        spent[0] += perf_counter() - start
        return result

    for name in ("submit", "decide", "finish"):
        setattr(simulator._scheduler, name, partial(clocked, getattr(simulator._scheduler, name)))
    return simulator.run_batch(phases), spent[0]


thousand = [kinds[i % len(kinds)].id for i in range(1000)]
for seed in range(3):
    machines, phases = scenario(thousand, seed=seed)
    report(
        f"1,000 devices, 100,000 jobs, seed {seed}: over the bound",
        simulate(machines, phases)[0] / bound_of(phases, machines),
        1.1,
    )
two = [next(device.id for device in kinds if device.kind == kind) for kind in ("cpu", "gpu")]
cases = {"many": (machines, phases), "two": scenario(two)}
spent = interleaved({name: lambda case=case: simulate(*case)[1] for name, case in cases.items()})
report(
    f"a decision ({10 * spent['many']:.0f} us) over one with 2 devices",
    spent["many"] / spent["two"],
    5,
)
