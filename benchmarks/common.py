"""What the benchmarks share. Each compares things within one run, by interleaved medians."""

import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.tables import shown
from hetsched.broker.address import Address
from hetsched.daemon import control
from hetsched.home import host_folder

REPEATS = 5
LONG_REPEATS = 3
"""Where one round takes a minute or so."""
PAIR = os.environ.get("HETSCHED_DEVICES") or "intel@0,pocl@1"
"""Two CPU runtimes on a core each stand in for a CPU and a GPU, unless devices are named."""
DEVICES = [word.partition("@")[0] for word in PAIR.split(",")]
HETSCHED = [sys.executable, "-m", "hetsched"]


def scratch_home():
    return tempfile.TemporaryDirectory(prefix="hetsched-bench-")


@contextlib.contextmanager
def daemon(home, policy="throughput"):
    address = Address(host_folder(home))
    control.start(address, [f"--devices={PAIR}", f"--policy={policy}"])
    try:
        yield
    finally:
        control.stop(address)


def timed(action):
    start = perf_counter()
    action()
    return perf_counter() - start


def interleaved(measurements, repeats=REPEATS):
    """Call each function once a round, in a shuffled order, and return the median of each."""
    results, rng = {name: [] for name in measurements}, random.Random(0)
    for _ in range(repeats):
        for name, measure in rng.sample(list(measurements.items()), len(measurements)):
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def report(what, value, unit="x", column=""):
    """Print a figure, and hand it to `measure.py`. Figures of one row differ in their column."""
    value = value if isinstance(value, str) else float(f"{value:.6g}")
    figure = {"what": what, "column": column, "value": value, "unit": unit}
    print(f"{' / '.join(filter(None, [what, column])):<88} {shown(figure)}", flush=True)
    if path := os.environ.get("BENCHMARK_FIGURES"):
        with Path(path).open("a") as file:
            print(json.dumps(figure), file=file)


def report_ratios(ratios, worst=max):
    """`ratios` are by row and then by column. Each column also gets its mean and its worst."""
    for what, own in ratios.items():
        for column, ratio in own.items():
            report(what, ratio, column=column)
    summarise(ratios, worst)


def summarise(ratios, worst=max):
    for what, pick in (("Geometric mean", statistics.geometric_mean), ("The worst", worst)):
        for column in next(iter(ratios.values())):
            report(what, pick(own[column] for own in ratios.values()), column=column)


def kernel_seconds(job):
    job.result()
    return job.kernel_seconds
