"""Predictions for kernels that have never run, and what they do for a cold batch."""

import math
import shutil
import statistics
from pathlib import Path
from unittest import mock

import numpy as np
from common import BED, CLOSE_REPEATS, interleaved, report, scratch_home, timed
from mixed import SOURCE, make_cases, shuffled_batch
from mixed_batch import compile_everywhere, run_batch

import hetsched
from hetsched.profiling.analyst import KernelAnalysis
from hetsched.profiling.calibration import Calibrator

cases = make_cases()
names = sorted({case.kernel for case in cases})


def without_history(home, scratch):
    return shutil.copytree(
        home, Path(scratch, "home"), ignore=shutil.ignore_patterns("history.*", "*.*.json")
    )


def left_out(home, name, others):
    """For each size of the kernel: its prediction and its measured time, by device."""
    own = [case for case in cases if case.kernel == name]
    with scratch_home() as scratch:
        fresh = without_history(home, scratch)
        if others:
            # As after a program that ran for long enough to train the correction.
            with (
                mock.patch("hetsched.profiling.learning.WORTH_WAITING_AFTER", 0),
                hetsched.Runtime(BED, home=fresh) as rt,
            ):
                compile_everywhere(rt, [case for case in cases if case.kernel != name])
        with hetsched.Runtime(BED, home=fresh) as rt:
            predicted = []
            for case in own:
                inputs = [rt.array(x) if isinstance(x, np.ndarray) else x for x in case.inputs]
                out = rt.zeros(case.expected.shape, case.expected.dtype)
                predicted.append(
                    rt.program(SOURCE)[name].predict(
                        case.global_size, case.local_size, out, *inputs
                    )
                )
            runs = {d.id: [run_batch(rt, own, d.id).jobs for _ in range(3)] for d in rt.devices}
    return [
        {
            id: (by_device[id], statistics.median(jobs[i].seconds for jobs in runs[id]))
            for id in runs
        }
        for i, by_device in enumerate(predicted)
    ]


def accuracy(title, home, others):
    launches = [launch for name in names for launch in left_out(home, name, others)]
    pairs = [pair for launch in launches for pair in launch.values()]
    factor = math.exp(statistics.median(abs(math.log(p.seconds / real)) for p, real in pairs))
    right = [
        min(x, key=lambda d: x[d][0].seconds) == min(x, key=lambda d: x[d][1]) for x in launches
    ]
    report(f"{title}: median error, as a factor", factor, 2)
    report("  names the faster device", 100 * statistics.mean(right), unit="%")
    report(
        "  within its interval",
        100 * statistics.mean(p.low <= t <= p.high for p, t in pairs),
        unit="%",
    )


def cold(home, seed):
    with (
        scratch_home() as scratch,
        hetsched.Runtime(BED, home=without_history(home, scratch)) as rt,
    ):
        return run_batch(rt, shuffled_batch(cases, 120, seed)).seconds


def cold_without_model(home, seed):
    with mock.patch.object(KernelAnalysis, "consider"):
        return cold(home, seed)


with scratch_home() as home:
    with hetsched.Runtime(BED, home=home) as rt:
        compile_everywhere(rt, cases)
    accuracy("the shipped profiles alone", home, others=False)
    accuracy("the other kernels in the history", home, others=True)
    seeds = [iter(range(CLOSE_REPEATS)), iter(range(CLOSE_REPEATS))]
    times = interleaved(
        {
            "with": lambda: cold(home, next(seeds[0])),
            "without": lambda: cold_without_model(home, next(seeds[1])),
        },
        CLOSE_REPEATS,
    )
    report(
        f"cold batch: with the model / without ({times['without']:.2f} s)",
        times["with"] / times["without"],
        1,
    )
    with Calibrator(hetsched.Runtime, BED, home) as calibrator:
        seconds = [timed(lambda d=d: calibrator.calibrate(d, str)) for d in calibrator.devices]
    report("calibrating one device", max(seconds), 60, " s")
    accuracy("calibrated, the other kernels in the history", home, others=True)
