"""Scheduler time, memory and start-up as the numbers grow."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from common import interleaved, report, scratch_home, timed

import hetsched
from hetsched.core.jobs import Job
from hetsched.core.policies import find_policy
from hetsched.core.records import Run
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Cost, Demand, Device, Option, Prediction, Work
from hetsched.history.records import Batch, Session
from hetsched.history.store import Store
from hetsched.home import host_folder

DEVICES = [Device(id, id, id, frozenset([id]), id) for id in ("cpu", "gpu")]
SOURCE = "kernel void add(global float *a, float s) { a[get_global_id(0)] += s; }"


class Simulated(Job):
    def __init__(self, id, kind):
        super().__init__(id)
        self._demand = Demand(Work(str(kind % 50), "", kind), (Option("cpu"), Option("gpu")))

    def demand(self):
        return self._demand


class Prices:
    revision = 0

    def price(self, work, device, option):
        seconds = 10 ** (hash((work.items * 0.37, device.id == "gpu")) % 1000 / 500 - 3)
        return Cost(option, seconds, Prediction(seconds, seconds, seconds, ""), 9, 9)


def seconds_per_job(waiting, kinds, completions=5000):
    """Hold the backlog at `waiting`: each completion brings one arrival."""
    rng, core = random.Random(0), Scheduler(DEVICES, find_policy("throughput", DEVICES), Prices())
    jobs = [Simulated(id, rng.randrange(kinds)) for id in range(waiting + completions)]
    for job in jobs[:waiting]:
        core.submit(job, (), 0.0)
    now, ends, start = 0.0, {}, perf_counter()
    for arrival in jobs[waiting:]:
        for grant in core.decide(now):
            ends[grant.job] = now + grant.costs[grant.device.id].seconds
        job = min(ends, key=ends.get)
        now = ends.pop(job)
        core.finish(job, now)
        core.submit(arrival, (), now)
    return (perf_counter() - start) / completions


def scheduler():
    for kinds, label in ((100, "100 kinds of job"), (10**9, "all jobs different")):
        times = interleaved({n: partial(seconds_per_job, n, kinds) for n in (1000, 100_000)})
        detail = f"{times[100_000] * 1e6:.0f} us / {times[1000] * 1e6:.0f} us"
        report(f"100,000 / 1,000 waiting, {label} ({detail})", times[100_000] / times[1000], 2)


def memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1])

    with scratch_home() as home, hetsched.Runtime(home=home) as rt:
        add = rt.program(SOURCE).add
        for label, a in (
            ("managed", rt.zeros(64, np.float32)),
            ("NumPy", np.zeros(64, np.float32)),
        ):
            sizes = []
            for launches in (20_000, 200_000):
                for _ in range(launches):
                    add((64,), None, a, 1.0)
                rt.wait()
                sizes.append(resident())
            report(
                f"resident memory after / before 200,000 launches, {label}",
                sizes[1] / sizes[0],
                1.05,
            )


def start_up():
    script = f"""
import hetsched, numpy, sys
with hetsched.Runtime(home=sys.argv[1]) as rt:
    rt.program({SOURCE!r}).add((64,), None, numpy.zeros(64, "f"), 1.0)"""
    with scratch_home() as empty, scratch_home() as full:
        starts = {
            h: partial(subprocess.run, [sys.executable, "-c", script, h], check=True)
            for h in (empty, full)
        }
        for start in starts.values():
            start()
        store = Store(host_folder(full))
        own = store.shapes()[0]
        works = [own.work._replace(items=float(n)) for n in range(1, 1000)]
        works += [Work(f"kernel {k}", "k", float(n)) for k in range(1000) for n in range(1, 20)]
        for part in range(20):
            runs = [
                Run(
                    job,
                    works[job % len(works)],
                    own.device,
                    "",
                    0,
                    0,
                    1,
                    1e-3,
                    0,
                    0,
                    0,
                    1e-3,
                    0,
                    (),
                    (),
                    (),
                )
                for job in range(50_000)
            ]
            store.add([Batch(Session(str(part), 0.0, "", ()), runs)])
        times = interleaved({home: partial(timed, start) for home, start in starts.items()})
        size = store.path.stat().st_size / 1e6
        report(
            f"process with one launch: a million runs ({size:.0f} MB) / none",
            times[full] / times[empty],
            2,
        )


scheduler()
memory()
start_up()
