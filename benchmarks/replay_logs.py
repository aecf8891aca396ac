"""The default policy on job logs, with learned times, in simulation.

replay_logs.py months        generated months, on 8 and on 32 cards
replay_logs.py FILE [DEVICES]   a real log
replay_logs.py size          the cost of 10,000 and of 100,000 jobs
"""

import resource
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from common import interleaved, report, timed
from months import as_sacct, month

from hetsched.replay import replay
from hetsched.replay.logs.compare import POLICIES

FIGURES = {"mean_turnaround": 0.85, "p95_turnaround": 1.3, "makespan": None}


def judge(title, results):
    for figure, limit in FIGURES.items():
        for base in ("fifo", "easy"):
            own = [getattr(r["throughput"], figure) / getattr(r[base], figure) for r in results]
            report(
                f"{title}: {figure} / {base}",
                geometric_mean(own),
                limit if base == "fifo" else None,
            )
            if len(own) > 1 and base == "fifo":
                report("  the worst", max(own))


def written(folder, jobs, cards):
    (path := Path(folder, f"{len(jobs)}.txt")).write_text(as_sacct(jobs, cards))
    return path


def months(folder):
    errors = []
    for cards in (8, 32):
        for load in (0.6, 0.8, 0.95):
            logs = (written(folder, month(seed, load, cards), cards) for seed in range(5))
            results = [replay(log, policies="throughput,easy,fifo") for log in logs]
            judge(f"{cards} cards at {load:.0%}", results)
            errors += [
                abs(r["fifo"].mean_turnaround / r.recorded.mean_turnaround - 1) for r in results
            ]
    report("fifo against the first-come log, at worst", 100 * max(errors), 1, "%")


def size(folder):
    jobs = month(0, 0.9, 32, 600)
    logs = {count: written(folder, jobs[:count], 32) for count in (10_000, 100_000)}
    assert len(jobs) >= max(logs)
    for policy in POLICIES:
        sides = {
            n: partial(timed, partial(replay, log, policies=policy)) for n, log in logs.items()
        }
        times = interleaved(sides, int(sys.argv[2]) if sys.argv[2:] else 5)
        report(f"{policy}: 100,000 jobs, with reading them", times[100_000], 60, " s")
        report("  over 10,000", times[100_000] / times[10_000], 12)
    report("memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1, " GiB")


if mode := {"months": months, "size": size}.get(sys.argv[1]):
    with tempfile.TemporaryDirectory() as scratch:
        mode(scratch)
else:
    judge(Path(sys.argv[1]).name, [replay(sys.argv[1], devices=sys.argv[2:])])
