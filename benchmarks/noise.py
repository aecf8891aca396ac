"""How steady the machine is, without hetsched: one NumPy product, timed on each of two cores."""

import os
import statistics
from concurrent.futures import ProcessPoolExecutor

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from common import report, timed

ROUNDS = 20


def seconds(core):
    os.sched_setaffinity(0, [core])
    a = np.ones((512, 512), np.float32)
    return timed(lambda: [(a @ a)[0, 0] for _ in range(150)])


if __name__ == "__main__":
    cores, alone, together = sorted(os.sched_getaffinity(0))[:2], [], []
    with ProcessPoolExecutor(2) as pool:
        for _ in range(ROUNDS):
            alone += [pool.submit(seconds, core).result() for core in cores]
            together += pool.map(seconds, cores)
    low, *_, high = statistics.quantiles(alone, n=10)
    report("alone: 90th percentile / 10th", high / low)
    report("both cores at once / alone", statistics.median(together) / statistics.median(alone))
