"""How soon the search comes within 5% of the best, on spaces that were measured exhaustively.

With Kernel Tuner installed, its Bayesian and genetic strategies run on the same measurements.
search.py [FILE] keeps the measurements in FILE, and reuses them.
"""

import contextlib
import io
import itertools
import json
import math
import random
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from common import BED, report, scratch_home

import hetsched
from hetsched.tuning.search import Search

SEEDS = range(20)
SOURCE = """
#define EACH(i, n) for (int i = 0; i < n; i++)
#define ITEM(name) kernel void name(global float *out, global const float *a, int n)
ITEM(product) {
    int x = get_global_id(0), y = get_global_id(1) * W;
    float sum[W];
    EACH(w, W) sum[w] = 0;
    EACH(k, n) EACH(w, W) sum[w] += a[(y + w) * n + k] * a[k * n + x];
    EACH(w, W) out[(y + w) * n + x] = sum[w];
}
ITEM(turn) {
    int x = get_global_id(0), y = get_global_id(1) * W;
    EACH(w, W) out[x * n + y + w] = a[(y + w) * n + x];
}
ITEM(smooth) {
    int x = get_global_id(0), y = get_global_id(1) * W;
    EACH(w, W) {
        float sum = 0;
        EACH(d, 7) sum += a[min(y + w + d, n - 1) * n + x];
        out[(y + w) * n + x] = sum;
    }
}"""
AXES = {"W": [1, 2, 4, 8, 16], "X": [1, 2, 4, 8, 16, 32, 64, 128], "Y": [1, 2, 4, 8, 16]}
POINTS = list(itertools.product(*AXES.values()))


def measure(rt, name, n):
    """Each point's seconds, and the analytic model's."""
    device, a = rt.devices[0], np.random.default_rng(0).random((n, n), np.float32)
    arrays, times = (rt.zeros(a.shape, a.dtype), rt.array(a)), {point: [] for point in POINTS}
    kernels = {w: rt.program(SOURCE, f"-DW={w}")[name] for w in AXES["W"]}
    for _, (w, x, y) in itertools.product(range(5), POINTS):
        job = kernels[w]((n, n // w), (x, y), *arrays, n, device=device)
        job.result()
        times[w, x, y].append(job.kernel_seconds)
    model = {
        w: hetsched.explain(SOURCE, name, (n, n // w), (16, 4), {"n": n}, device, f"-DW={w}")
        for w in kernels
    }
    return [statistics.median(times[p]) for p in POINTS], [model[w].seconds for w, _, _ in POINTS]


def needed(tried, best):
    return next((i for i, seconds in enumerate(tried, 1) if seconds <= 1.05 * best), len(POINTS))


def ours(times, priors, seed):
    search = Search(np.log2(POINTS), priors, seed)

    def tried():
        while (point := search.next()) is not None:
            search.tell(point, times[point])
            yield times[point]

    return needed(tried(), min(times))


def kernel_tuners(times, strategy, seed):
    import kernel_tuner

    cache = {
        ",".join(map(str, point)): dict(zip(AXES, point, strict=True))
        | {
            "time": 1e3 * seconds,
            "times": [1e3 * seconds],
            "compile_time": 0,
            "verification_time": 0,
            "benchmark_time": 0,
        }
        for point, seconds in zip(POINTS, times, strict=True)
    }
    about = {"device_name": "recorded", "kernel_name": "k", "problem_size": 1, "objective": "time"}
    random.seed(seed)
    np.random.seed(seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        path = Path(folder, "cache.json")
        path.write_text(
            json.dumps(
                about | {"tune_params_keys": list(AXES), "tune_params": AXES, "cache": cache}
            )
        )
        options = {
            "strategy": strategy,
            "strategy_options": {"max_fevals": len(POINTS) // 2},
            "quiet": True,
        }
        results, _ = kernel_tuner.tune_kernel(
            "k",
            "__kernel void k() {}",
            1,
            [],
            AXES,
            cache=str(path),
            simulation_mode=True,
            **options,
        )
    distinct = {tuple(result[axis] for axis in AXES): result["time"] / 1e3 for result in results}
    return needed(distinct.values(), min(times))


kept = Path(sys.argv[1]) if sys.argv[1:] else None
if kept and kept.exists():
    spaces = json.loads(kept.read_text())
else:
    with scratch_home() as home, hetsched.Runtime(BED, home=home) as rt:
        spaces = {
            name: measure(rt, name, n)
            for name, n in (("product", 256), ("turn", 1024), ("smooth", 1024))
        }
    if kept:
        kept.write_text(json.dumps(spaces))
for name, (times, priors) in spaces.items():
    good = sum(seconds <= 1.05 * min(times) for seconds in times)
    own = statistics.median(ours(times, priors, seed) for seed in SEEDS)
    report(
        f"{name}: points tried, of {len(POINTS)} with {good} good",
        own,
        math.floor(0.2 * len(POINTS)),
        "",
    )
    with contextlib.suppress(ModuleNotFoundError):
        for strategy in ("bayes_opt", "genetic_algorithm"):
            theirs = statistics.median(kernel_tuners(times, strategy, seed) for seed in SEEDS)
            report(f"  Kernel Tuner's {strategy}", theirs, own, "", at_least=True)
