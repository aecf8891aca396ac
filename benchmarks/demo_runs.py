"""Ten runs of `hetsched demo`: is any under its bound, and is the default policy always ahead?"""

import json
import subprocess
import sys
from statistics import median
from time import perf_counter

from common import report

rows = []
for _ in range(10):
    began = perf_counter()
    command = [sys.executable, "-m", "hetsched", "demo", "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    seconds, runs = perf_counter() - began, {run["policy"]: run for run in result["policies"]}
    least = min(
        makespan / bound
        for run in runs.values()
        for makespan, bound in zip(run["batch_makespans"], result["batch_bounds"], strict=True)
    )
    ours = runs["throughput"]
    gains = [
        min(result[p]["alone_seconds"].values()) / result[p]["seconds"] for p in ("script", "split")
    ]
    rows.append(
        (seconds, least, ours["saving_vs_fastest_only"], ours["saving_vs_preferred"], *gains)
    )
    print(*(f"{value:7.2f}" for value in rows[-1]), flush=True)
seconds, least, fastest, preferred, script, split = zip(*rows, strict=True)
report("the demo's median time", median(seconds), 30, " s")
report("the least of any queue over its bound", min(least), 1, at_least=True)
for name, savings in (("fastest-only", fastest), ("preferred", preferred)):
    report(
        f"the least saving against {name} (median {median(savings):.0%})",
        100 * min(savings),
        0,
        "%",
        at_least=True,
    )
for name, gains in (("the script", script), ("the split launch", split)):
    report(
        f"{name}: the least speed over the better device (median {median(gains):.2f})", min(gains)
    )
