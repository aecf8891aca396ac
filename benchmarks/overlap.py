"""Copies beside kernels on a simulated discrete GPU, the tests' fake driver."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import interleaved, report, scratch_home, timed

import hetsched

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import fake_gpu

JOBS, ITEMS, SECONDS = 200, 4096, 5e-3
"""Each job's upload, kernel and download take that long."""
SOURCE = "kernel void k(global float *a) { a[get_global_id(0)] += 1; }"


def run(rt, arrays):
    kernel = rt.program(SOURCE).k
    for array in arrays:
        kernel((ITEMS,), None, array)
    rt.wait()


with scratch_home() as home:
    fake_gpu.install(home, launch_seconds=SECONDS, byte_seconds=SECONDS / (4 * ITEMS))
    with hetsched.Runtime("gpu", home=home) as runtime:
        host = [np.zeros(ITEMS, np.float32) for _ in range(JOBS)]
        forms = {"copied": host, "resident": [runtime.array(array) for array in host]}
        for arrays in forms.values():
            run(runtime, arrays)
        times = interleaved({n: partial(timed, partial(run, runtime, a)) for n, a in forms.items()})
    report(
        f"{JOBS} jobs with copies / their kernels' time", times["copied"] / (JOBS * SECONDS), 1.15
    )
    report("  the same / a run on resident arrays", times["copied"] / times["resident"])
