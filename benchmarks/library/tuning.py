"""What tuning a naive matrix product gains on each device.

Tuned and untuned launches are timed afresh, in turns, so the tuner's own luck does not count.
"""

from functools import partial

import numpy as np

import hetsched
from benchmarks import ROOT
from benchmarks.common import PAIR, interleaved, kernel_seconds, report, scratch_home

N, BUDGET_SECONDS = 768, 15
call = ((N, N), None, *np.random.default_rng(0).random((3, N, N), np.float32), N)


def seconds(kernel, device):
    return kernel_seconds(kernel(*call, device=device))


with (
    scratch_home() as one,
    scratch_home() as other,
    hetsched.Runtime(PAIR, home=one) as first,
    hetsched.Runtime(PAIR, home=other) as second,
):
    tuned, untuned = (rt.program(ROOT / "demos/matmul.cl").matmul for rt in (first, second))
    for id in (device.id for device in first.devices):
        tuned.tune(*call, device=id, budget_seconds=BUDGET_SECONDS)
        times = interleaved({kernel: partial(seconds, kernel, id) for kernel in (tuned, untuned)})
        report(f"Speed over the kernel as written, on `{id}`", times[untuned] / times[tuned])
