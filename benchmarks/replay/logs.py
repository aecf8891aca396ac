"""The default policy on job logs, with learned times, in simulation: logs.py FOLDER

It takes generated months of a lab's jobs, and each real log in the folder.
"""

import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common import report
from benchmarks.replay.months import as_sacct, month
from hetsched.replay import replay

FIGURES = {
    "mean_turnaround": "Mean turnaround",
    "p95_turnaround": "95% turnaround",
    "makespan": "Makespan",
}


def judge(title, logs):
    results = [replay(log, policies="throughput,easy,fifo") for log in logs]
    for figure, base in [*((figure, "fifo") for figure in FIGURES), ("mean_turnaround", "easy")]:
        own = [getattr(r["throughput"], figure) / getattr(r[base], figure) for r in results]
        report(title, geometric_mean(own), column=f"{FIGURES[figure]} over `{base}`")


def written(folder, jobs, cards):
    (path := Path(folder, "month.txt")).write_text(as_sacct(jobs, cards))
    return path


with tempfile.TemporaryDirectory() as scratch:
    for cards in (8, 32):
        for load in (0.6, 0.8, 0.95):
            months = (written(scratch, month(seed, load, cards), cards) for seed in range(5))
            judge(f"Five generated months on {cards} cards, {load:.0%} full", months)
for path in sorted(Path(sys.argv[1]).iterdir()):
    judge(path.stem, [path])
