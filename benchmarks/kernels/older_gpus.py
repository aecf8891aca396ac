"""From OpenCL source to seconds, against published GPU timings: older_gpus.py TIMES.csv [--fit]

--fit prints each architecture's constants, for models/architectures.
"""

import csv
import functools
import math
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.common import report
from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.counting import Memory, Subject, count_launch
from hetsched.predict import models
from hetsched.predict.catalogue import revised, shipped
from hetsched.predict.fitting import fit_constants
from hetsched.predict.models import gpuperf, hong_kim

SOURCE = Path(__file__).with_name("gpu_kernels.cl")


@functools.cache
def counted(kernel, n, group):
    edge = math.isqrt(group)
    sizes = ((n,), (group,)) if kernel in ("vector_add", "dot") else ((n, n), (edge, edge))
    name = "dot_product" if kernel == "dot" else kernel
    args = (Memory(), Memory(), Memory(), np.int32(n).tobytes())
    return count_launch(Subject(read_valid_program(SOURCE, f"-DT={edge}"), name, *sizes, args))


def refitted(architecture, keep):
    """From the first guesses that an unfitted architecture has, so that nothing leaks in."""
    guesses = {name: getattr(shipped("gtx-480"), name) for name in models.gpu.FITTED}
    devices = [
        (
            revised(shipped(name), "assumed", **guesses),
            [row[1:] for row in rows if keep(name, row[0])],
        )
        for name, rows in table.items()
        if shipped(name).architecture == architecture
    ]
    return fit_constants([device for device in devices if device[1]])


def held_out(name, kernel=None):
    gpu = shipped(name)
    return revised(gpu, "fitted", **without(gpu.architecture, None if kernel else name, kernel))


@functools.cache
def without(architecture, device, kernel):
    return refitted(architecture, lambda d, k: d != device and k != kernel)


def show(title, predict):
    errors = [abs(predict(name, k, c) / t - 1) for name, rows in table.items() for k, c, t in rows]
    report(title, 100 * np.exp(np.mean(np.log(errors))), "%", "Geometric mean error")
    report(title, 100 * np.percentile(errors, 90), "%", "90th percentile")


def faithful(model):
    return lambda name, _, c: (
        model.on_counts(c, shipped(name)).cycles / shipped(name).clock_mhz / 1e6
    )


table = defaultdict(list)
with Path(sys.argv[1]).open() as file:
    for row in csv.DictReader(file):
        counts = counted(row["kernel"], int(row["size"]), int(row["local_size"]))
        table[row["device"]].append((row["kernel"], counts, float(row["seconds"])))

if __name__ == "__main__" and "--fit" in sys.argv:
    for architecture in sorted({shipped(name).architecture for name in table}):
        constants = without(architecture, None, None)
        print(f"# {architecture}", *(f"{k} = {v:.4g}" for k, v in constants.items()), sep="\n")
elif __name__ == "__main__":
    show("As shipped", lambda name, _, c: models.seconds(c, shipped(name)))
    show("Each GPU left out", lambda name, _, c: models.seconds(c, held_out(name)))
    show("Each kernel left out", lambda name, k, c: models.seconds(c, held_out(name, k)))
    show("Hong and Kim", faithful(hong_kim))
    show("GPUPerf", faithful(gpuperf))
