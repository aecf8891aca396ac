"""What tuning gains: tuning.py matmul | suite | shapes

Tuned and untuned launches are timed afresh, in turns, so the tuner's own luck does not count.
"""

import statistics
import sys
from functools import partial

import numpy as np
from common import BED, CLOSE_REPEATS, interleaved, report, scratch_home

import hetsched
from hetsched.suite.cases import make_cases
from hetsched.suite.watching import Watcher

MATMUL = """kernel void mm(global float *c, global const float *a, global const float *b, int n) {
    int x = get_global_id(0), y = get_global_id(1);
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[y * n + k] * b[k * n + x];
    c[y * n + x] = sum;
}"""
ROW_SUMS = """kernel void sums(global float *out, global const float *a, int width) {
    float sum = 0;
    for (int k = 0; k < width; k++) sum += a[get_global_id(0) * width + k];
    out[get_global_id(0)] = sum;
}
kernel void wide(global float *out, global const float *a, int width) {
    global const float *row = a + get_global_id(0) * width;
    float16 part = 0;
    int k = 0;
    for (; k + 16 <= width; k += 16) part += vload16(0, row + k);
    float8 h = part.lo + part.hi;
    float sum = dot(h.lo + h.hi, (float4)(1));
    for (; k < width; k++) sum += row[k];
    out[get_global_id(0)] = sum;
}"""
rng = np.random.default_rng(0)


def seconds(kernel, call, device):
    job = kernel(*(x.copy() if isinstance(x, np.ndarray) else x for x in call), device=device)
    job.result()
    return job.kernel_seconds


def gain(runtimes, program, name, call, device, budget, repeats=CLOSE_REPEATS):
    tuned, untuned = (rt.program(*program)[name] for rt in runtimes)
    result = tuned.tune(*call, device=device, budget_seconds=budget).best
    if not result.variant:
        return 1.0, "as written"
    times = interleaved({k: partial(seconds, k, call, device) for k in (tuned, untuned)}, repeats)
    return times[untuned] / times[tuned], result.variant


def matmul(*runtimes):
    n = 1024
    call = ((n, n), None, *rng.random((3, n, n), np.float32), n)
    for device in runtimes[0].devices:
        ratio, variant = gain(runtimes, [MATMUL], "mm", call, device, 30, repeats=3)
        report(
            f"{device.id}: {variant}",
            ratio,
            {"intel": 8, "pocl": 4}.get(device.vendor),
            at_least=True,
        )


def suite(*runtimes):
    """Each kernel's first launch, on the device where its application is faster.

    The budget is one device's share of the default.
    """
    gains = []
    for case in make_cases():
        firsts = {}

        def note(launch, firsts=firsts):
            if launch.kernel not in firsts:
                args = [np.asarray(a) if isinstance(a, hetsched.Array) else a for a in launch.args]
                firsts[launch.kernel] = (launch[:2], (launch.global_size, launch.local_size, *args))

        totals = {}
        for device in runtimes[1].devices:
            with runtimes[1].pinned(device):
                case.run(watcher := Watcher(runtimes[1], note))
            totals[device] = sum(job.kernel_seconds for job in watcher.jobs)
        device = min(totals, key=totals.get)
        for name, (program, call) in firsts.items():
            ratio, variant = gain(runtimes, program, name, call, device, 15)
            gains.append(ratio)
            report(f"{case.name} {name} on {device.id}: {variant}"[:66], ratio)
    report(
        f"geometric mean of {len(gains)} kernels",
        statistics.geometric_mean(gains),
        1.4,
        at_least=True,
    )
    report("the least", min(gains), 0.95, at_least=True)


def shapes(rt, untuned):
    """Row sums of 2^22 elements, with a hand-written alternative that suits long rows."""
    a, device = rng.random(1 << 22, np.float32), rt.devices[0]

    def call(width):
        rows = len(a) // width // 16 * 16
        return (rows,), None, np.zeros(rows, np.float32), a, width

    kernel, plain = rt.program(ROW_SUMS).sums, untuned.program(ROW_SUMS)
    kernel.add_alternative(rt.program(ROW_SUMS).wide)
    print(kernel.tune_range(call, 2, 8192, budget_seconds=25, device=device, search=()))
    ratios = []
    for width in (3, 6, 12, 24, 48, 200, 1000, 5000):
        times = interleaved(
            {k: partial(seconds, k, call(width), device) for k in (kernel, plain.sums, plain.wide)},
            101,
        )
        ratios.append(times[kernel] / min(times[plain.sums], times[plain.wide]))
        report(
            f"width {width}: selected / best (wide takes "
            f"{times[plain.wide] / times[plain.sums]:.2f}x)",
            ratios[-1],
        )
    report("the worst", max(ratios), 1.1)


with (
    scratch_home() as one,
    scratch_home() as other,
    hetsched.Runtime(BED, home=one) as first,
    hetsched.Runtime(BED, home=other) as second,
):
    {"matmul": matmul, "suite": suite, "shapes": shapes}[sys.argv[1]](first, second)
