"""Beside Gavel (stanford-futuredata/gavel), both in simulation, on the same jobs and throughputs.

Gavel can preempt and move a job at no cost, and hetsched cannot. Neither side shares cards.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common import report
from hetsched.replay import replay
from hetsched.replay.logs.log import JobLog, LoggedJob

POLICIES = (
    *("fifo_perf", "max_min_fairness_perf", "finish_time_fairness_perf"),
    *("min_total_duration_perf", "max_sum_throughput_perf", "allox"),
)
CLUSTERS = [dict.fromkeys(("v100", "p100", "k80"), cards) for cards in (4, 12)]
GENERATED = [(seed, 0 if seed < 5 else 1200) for seed in range(10)]
"""Seeds, with the mean seconds between arrivals: five batches and five streams, of 50 jobs each."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("gavel", type=Path, help="A checkout of Gavel.")
parser.add_argument("python", help="An interpreter that has cvxpy, ecos and psutil.")
options = parser.parse_args()
folder, side = (
    options.gavel / "scheduler",
    [options.python, Path(__file__).resolve().with_name("gavel_side.py")],
)


def generated(scratch):
    for seed, gap in GENERATED:
        words = ["--num_jobs=50", f"--seed={seed}", f"--lam={gap}", "--generate-multi-gpu-jobs"]
        path = Path(scratch, f"{'stream' if gap else 'batch'}_{seed}.trace")
        subprocess.run([*side, "generate", *words, "--output_file", path], cwd=folder, check=True)
        yield path


def gavels(cases):
    """For each case, its least makespan and its least mean completion time, under any policy."""
    file = options.gavel / "results.json"  # they take long, and do not depend on hetsched
    kept = json.loads(file.read_text()) if file.exists() else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(side, cwd=folder, text=True, **pipes) as simulator:
        for trace, cluster in cases:
            names = {policy: f"{trace.stem} {cluster} {policy}" for policy in POLICIES}
            for policy in (policy for policy in POLICIES if names[policy] not in kept):
                print(json.dumps([str(trace), cluster, policy]), file=simulator.stdin, flush=True)
                kept[names[policy]] = json.loads(simulator.stdout.readline())
                file.write_text(json.dumps(kept))
            yield [
                min(own) for own in zip(*filter(None, map(kept.get, names.values())), strict=True)
            ]


def as_log(trace, cluster):
    """A job's size is its number of steps, as on its command line."""
    log = JobLog(trace.stem, sizes=dict(cluster))
    for id, line in enumerate(trace.read_text().splitlines()):
        name, *_, steps, cards, _, _, arrival = line.split("\t")
        rates = {kind: throughputs[kind][str((name, int(cards)))]["null"] for kind in cluster}
        times = {kind: int(steps) / rate for kind, rate in rates.items() if rate}
        job = LoggedJob(str(id), name, "", float(arrival), times.pop("v100"), cards=int(cards))
        job.card, job.size, job.elsewhere = "v100", int(steps), times
        log.jobs.append(job)
    return log


throughputs = json.loads((folder / "simulation_throughputs.json").read_text())
with tempfile.TemporaryDirectory() as scratch:
    traces = [
        *sorted(folder.resolve().glob("traces/physical_cluster/*.trace")),
        *generated(scratch),
    ]
    cases = [(trace, cluster) for trace in traces for cluster in CLUSTERS]
    theirs = list(gavels(cases))
    logs = [as_log(*case) for case, best in zip(cases, theirs, strict=True) if best]
    theirs = [best for best in theirs if best]
for oracle in (True, False):
    results = [replay(log, policies="throughput,turnaround", oracle=oracle) for log in logs]
    for policy in ("throughput", "turnaround"):
        what = f"`{policy}`, times {'known' if oracle else 'learned'}, {len(logs)} cases"
        for at, figure in enumerate(("makespan", "mean_turnaround")):
            pairs, column = zip(results, theirs, strict=True), figure.replace("_", " ")
            ratios = [getattr(result[policy], figure) / best[at] for result, best in pairs]
            report(what, geometric_mean(ratios), column=column.capitalize())
            report(what, max(ratios), column=f"The worst {column}")
