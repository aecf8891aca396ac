"""Threads, the daemon and tuning at once, with every result checked: soak.py [SECONDS]"""

import itertools
import resource
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hetsched
from benchmarks.common import PAIR, daemon, report, scratch_home

SOURCE = "kernel void add(global int *a, int k) { a[get_global_id(0)] += k; }"
SUM = "int sum(int n, int *a) { int s = 0; for (int i = 0; i < n; i++) s += a[i]; return s; }"
SECONDS = float(sys.argv[1]) if sys.argv[1:] else 600.0


def launches(rt, rng):
    n, add = 64 << int(rng.integers(10)), rt.program(SOURCE).add
    a = rt.zeros(n, np.int32)
    for k in range(20):
        add((n,), None, a, k)
    assert (a.get() == 190).all()


def generated(rt, rng):
    a = rng.integers(9, size=int(rng.integers(1, 5000)), dtype=np.int32)
    jobs = rt.loops(SUM)(len(a), a), rt.stream().reduce("a + b", 0)(a)
    rt.stencil("u[i] = u[i-1]", "periodic")(u := a.astype(float), steps=5).result()
    assert {job.result() for job in jobs} == {a.sum()} and np.array_equal(u, np.roll(a, 5))


def tuning(rt, rng):
    n = 64 << int(rng.integers(10))
    rt.program(SOURCE).add.tune((n,), None, np.zeros(n, np.int32), 1, budget_seconds=2)
    rt.stencil("u[i] = u[i-1]", "periodic").tune(rng.random(n), steps=5, budget_seconds=2)


def repeat(rt, action, seed, deadline):
    rng = np.random.default_rng(seed)
    for rounds in itertools.count():
        if time.monotonic() > deadline:
            return rounds
        action(rt, rng)


warnings.simplefilter("error", hetsched.HetschedWarning)
with (
    scratch_home() as home,
    daemon(home),
    hetsched.Runtime(PAIR, home=home) as one,
    hetsched.Runtime(PAIR, home=home) as other,
    ThreadPoolExecutor(5) as pool,
):
    parts = [(one, launches), (one, launches), (other, launches), (one, generated), (one, tuning)]
    end = time.monotonic() + SECONDS
    threads = [pool.submit(repeat, *part, seed, end) for seed, part in enumerate(parts)]
    time.sleep(SECONDS / 2)
    half = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for (_, action), thread in zip(parts, threads, strict=True):
        print(f"{action.__name__}: {thread.result(SECONDS):,} rounds, all correct")
    report(
        "peak memory, at the end over half way",
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / half,
    )
