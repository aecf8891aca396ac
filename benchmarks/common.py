"""What the benchmarks share. Each compares things within one run, by interleaved medians."""

import contextlib
import os
import random
import statistics
import tempfile
from time import perf_counter

from hetsched.broker.address import Address
from hetsched.daemon import control
from hetsched.home import host_folder

REPEATS = 5
CLOSE_REPEATS = 15
"""Where the sides differ by less than a shared machine's noise."""
BED = os.environ.get("HETSCHED_DEVICES") or "intel@0,pocl@1"
"""Two CPU runtimes on a core each stand in for a CPU and a GPU, unless devices are named."""


def scratch_home():
    return tempfile.TemporaryDirectory(prefix="hetsched-bench-")


@contextlib.contextmanager
def daemon(home, policy="throughput"):
    address = Address(host_folder(home))
    control.start(address, [f"--devices={BED}", f"--policy={policy}"])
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


def report(what, value, limit=None, unit="x", at_least=False):
    """Print a figure, and whether it meets its target if it has one."""
    verdict = ""
    if limit is not None:
        met = value >= limit if at_least else value <= limit
        verdict = (
            f"  (target {'>=' if at_least else '<='} {limit:g}{unit}: {'met' if met else 'MISSED'})"
        )
    print(f"{what:<66} {value:9.3f}{unit}{verdict}", flush=True)


def kernel_seconds(job):
    job.result()
    return job.kernel_seconds
