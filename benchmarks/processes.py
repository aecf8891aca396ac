"""Eight processes with different mixes: under the daemon, and each choosing its own best device."""

import json
import os
import statistics
import subprocess
import sys
from time import perf_counter

from common import BED, REPEATS, daemon, report, scratch_home
from mixed import make_cases
from mixed_batch import compile_everywhere, run_batch

import hetsched
from hetsched.core.bound import lp_bound

PROCESSES = 8
cases = make_cases()


def mix(number):
    """Thirty launches of three kernels."""
    names = sorted({case.kernel for case in cases})
    own = {names[(number * 3 + k) % len(names)] for k in range(3)}
    return [case for case in cases if case.kernel in own] * 5


def client(number):
    """For each line read: get ready, wait for the start, run the mix, and print when it ended."""
    runtimes = {
        "daemon": hetsched.Runtime(BED),
        "alone": hetsched.Runtime(BED, "preferred", daemon=False),
    }
    batch = mix(number)
    for rt in runtimes.values():
        compile_everywhere(rt, batch[:6])

    def ready():
        print(flush=True)
        input()

    def done():
        print(perf_counter(), flush=True)
        input()

    print(flush=True)
    for line in sys.stdin:
        assert not run_batch(runtimes[line.strip()], batch, before=ready, after=done).wrong


def round_of(clients, mode):
    def tell(text):
        for process in clients:
            print(text, file=process.stdin, flush=True)

    tell(mode)
    for process in clients:
        process.stdout.readline()
    start = perf_counter()
    tell("")
    ends = [float(process.stdout.readline()) - start for process in clients]
    tell("")
    return ends


def solo_bound(rt):
    runs = {d.id: [run_batch(rt, cases, d.id).jobs for _ in range(3)] for d in rt.devices}
    times = {
        id(case): {d: statistics.median(jobs[i].seconds for jobs in runs[d]) for d in runs}
        for i, case in enumerate(cases)
    }
    return lp_bound([times[id(case)] for n in range(PROCESSES) for case in mix(n)], rt.devices)


def main(home):
    with hetsched.Runtime(BED, home=home) as rt:
        for _ in range(3):
            compile_everywhere(rt, cases)
    with daemon(home), hetsched.Runtime(BED, home=home, daemon=False) as rt:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | {"HETSCHED_HOME": home}
        clients = [
            subprocess.Popen([sys.executable, __file__, str(n)], env=env, **pipes)
            for n in range(PROCESSES)
        ]
        for process in clients:
            process.stdout.readline()
        rounds = {"daemon": [], "alone": []}
        bounds = []
        for _ in range(REPEATS):
            for mode, results in rounds.items():
                results.append(round_of(clients, mode))
            bounds.append(solo_bound(rt))
        for process in clients:
            process.communicate()
    totals = {mode: statistics.median(map(max, results)) for mode, results in rounds.items()}
    bound = statistics.median(bounds)
    report(f"under the daemon / bound ({bound:.2f} s)", totals["daemon"] / bound, 1.2)
    report("under the daemon / each on its own best devices", totals["daemon"] / totals["alone"], 1)
    for mode, results in rounds.items():
        each = [round(statistics.median(ends) / bound, 2) for ends in zip(*results, strict=True)]
        print(f"each one's turnaround / bound, {mode}: {json.dumps(each)}")


if sys.argv[1:]:
    client(int(sys.argv[1]))
else:
    with scratch_home() as home:
        main(home)
