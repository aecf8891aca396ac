"""The queue over a real Slurm with simulated cards, as root:

.ci/apart python -m benchmarks.queue.slurm

The jobs sleep for as long as their program takes on the card that they get.
"""

import contextlib
import os
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from queue_support import Queue
from slurm_support import Cluster, eventually

from benchmarks.common import REPEATS, report, scratch_home
from hetsched.commands import batch_file
from hetsched.commands.queue import jobs
from hetsched.commands.queue.slurm.files import SlurmFiles
from hetsched.commands.queue.slurm.timing import guessed_limit
from hetsched.core.values import Device, Needs, Option, Work
from hetsched.predict.predictor import Predictor

PROGRAMS = {
    "train": (6, 24),
    "infer": (6, 15),
    "render": (9, 12),
    "solve": (12, 15),
    "scan": (12, 6),
}
"""Seconds on the two big cards, and on the three small ones. Most gain from the newer card, by
different factors, and one suits the older."""


class SlurmQueue(Queue, SlurmFiles):
    def add(self, commands):
        given = {"slurm": True}
        return jobs.submit(self, [r for c in commands for r in batch_file.of_command(c, given)])


@contextlib.contextmanager
def cluster_and_queue():
    with Cluster() as cluster, scratch_home() as home, contextlib.chdir(home):
        os.environ.update(cluster.environment, HETSCHED_HOME=home)
        (queue := SlurmQueue(Path(home, "slurm@test"))).prepare()
        with contextlib.closing(queue):
            yield cluster, queue


def script(name, text):
    (path := Path(name).absolute()).write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def one_side(side, seed):
    """In a cluster of its own. Until the last job has ended, by that job's own word."""
    with cluster_and_queue() as (cluster, queue):
        paths = {
            name: script(
                name,
                f"[ $SLURMD_NODENAME = n1 ] && sleep {a} || sleep {b}; echo >> {Path.cwd()}/ends",
            )
            for name, (a, b) in PROGRAMS.items()
        }
        names, times = random.Random(seed).sample(list(PROGRAMS) * 12, 60), []
        for _ in range(2 if side == "hetsched" else 1):
            began = time.time()
            if side == "hetsched":
                queue.outputs(queue.add([paths[name]] for name in names))
            for name in names if side != "hetsched" else ():
                big, small = PROGRAMS[name]
                where = "new,old" if side == "all" else "new" if big <= small else "old"
                cluster.run("sbatch", "-p", where, "--gres=gpu:1", "-o/dev/null", paths[name])
            while cluster.jobs(states="pending,running"):
                time.sleep(2)
            assert len(Path("ends").read_text()) == 60 * (len(times) + 1)
            times.append(Path("ends").stat().st_mtime - began)
        return times


def makespan(rounds=REPEATS):
    """All sides and rounds run at once, since they only sleep."""
    sides, seeds = ("hetsched", "fastest", "all"), range(int(rounds))
    with ProcessPoolExecutor(len(sides) * len(seeds)) as pool:
        runs = {side: [pool.submit(one_side, side, seed) for seed in seeds] for side in sides}
        ours, fastest, every = ([run.result() for run in runs[side]] for side in sides)
    for what, theirs in (("each job's fastest kind", fastest), ("all partitions", every)):
        for at, which in enumerate(("First", "Second")):
            ratios = [own[at] / other[0] for own, other in zip(ours, theirs, strict=True)]
            report(f"{which} round over `sbatch` to {what}", median(ratios))
            report(f"{which} round over `sbatch` to {what}", max(ratios), column="The worst")


def kills(count=200):
    rng = random.Random(0)
    with cluster_and_queue() as (cluster, queue):
        program = script("job", "echo $HETSCHED_JOB >> ran; sleep 0.3")
        ids, killed, restarts = queue.add([[program]] * count), 0, 0
        while left := queue.store.unfinished():
            jobs.resume(queue)
            time.sleep(rng.uniform(0.5, 8))
            if queue.runner():
                queue.kill_runner()
                killed += 1
            if left < count * (2 - restarts) / 3:
                cluster.stop_controller(kill=bool(restarts))
                jobs.resume(queue)
                time.sleep(6)
                cluster.start_controller()
                restarts += 1
        ran = Counter(map(int, Path("ran").read_text().split()))
        states = Counter(entry.state for entry in queue.store.entries())
        print(
            f"{killed} kills of the runner, {restarts} restarts of the controller: {dict(states)}"
        )
        print("By their number of runs:", dict(Counter(ran[id] for id in ids)))
        what = f"Of {count} jobs, while the runner and the controller were killed: those that"
        report(f"{what} ran exactly once", sum(ran[id] == 1 for id in ids), "")
        report(f"{what} are listed as done", states["done"], "")


def limits(count=200):
    """Jobs of seconds cannot miss a limit of whole minutes, so long ones are simulated too."""
    rng, device = random.Random(0), Device("d", "d", "gpu", frozenset(), "d")
    for sigma in (0.05, 0.15, 0.3, 0.6):
        predictor, ratios, cut = Predictor([device]), [], 0
        usual = [600 * 6 ** rng.uniform(0, 2) for _ in range(10)]
        for n in range(count):
            work, seconds = Work(str(n % 10), "", 1), usual[n % 10] * rng.lognormvariate(0, sigma)
            if limit := guessed_limit(predictor.price(work, device, Option("d", needs=Needs()))):
                ratios.append(limit / seconds)
                cut += seconds > limit
            predictor.observe(work, device.key, "", seconds)
        what = f"{count} simulated jobs of hours whose times vary with a sigma of {sigma}"
        report(f"{what}: cut short", cut, "")
        report(f"{what}: median limit over the time used", median(ratios) if ratios else "no guess")
    with cluster_and_queue() as (_, queue):
        program = script("job", "sleep $(sed -n ${HETSCHED_JOB#1000}p times)")
        Path("times").write_text(
            "".join(f"{3 * rng.lognormvariate(0, 0.3):.1f}\n" for _ in range(count))
        )
        entries = jobs.wait(queue, queue.add([[program]] * count))
        cut = sum(entry.attempt > 1 or entry.state != "done" for entry in entries)
        report(f"{count} jobs of seconds in Slurm: cut short", cut, "")


def calls():
    for seconds in (600, 5):
        with cluster_and_queue() as (cluster, queue):
            queue.add([["sleep", str(seconds)]] * 1100)
            eventually(lambda: len(cluster.jobs(states="running")) >= 5)
            time.sleep(15)
            since = time.time()
            time.sleep(60)
            made = Counter(cluster.calls(since))
            report(f"Calls in a minute, with 1,000 jobs of {seconds} s waiting", made.total(), "")


def apart(part, file):
    os.environ["BENCHMARK_FIGURES"] = str(file)
    part()


if __name__ == "__main__":
    # They mostly sleep, so all run at once. Each keeps its figures, so that their order is fixed.
    figures, parts = os.environ.get("BENCHMARK_FIGURES"), (makespan, kills, limits, calls)
    with scratch_home() as folder, ProcessPoolExecutor(len(parts)) as pool:
        files = [Path(folder, part.__name__) for part in parts]
        list(pool.map(apart, parts, files))
        if figures:
            Path(figures).write_text("".join(file.read_text() for file in files))
