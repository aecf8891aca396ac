"""The model against search spaces timed on recent GPUs: recent_gpus.py BENCHMARK_HUB [--fit]

--fit prints each architecture's constants, for models/architectures. It draws other configurations
than those that are judged.
"""

import functools
import math
import sys
from time import perf_counter
from typing import NamedTuple

import numpy as np
from common import report
from scipy.stats import spearmanr
from tuning_spaces import spaces

from hetsched.core.values import Z90
from hetsched.predict import models
from hetsched.predict.catalogue import revised, shipped
from hetsched.predict.fitting import Case, case_of, fit_cases
from hetsched.runtime.ranking import explain_all

# What holds before any of these timings is seen. The rest of a profile's constants, such as those
# of DRAM and of a launch, hardly show in these kernels, and are not fitted.
GUESSES = {
    "sharpness": 4.0,
    "issue_cost": 1.0,
    "other_cost": 0.7,
    "local_pass_cycles": 1.0,
    "line_cycles": 1.0,
    "l2_sector_cycles": 0.9,
    "l1_miss": 0.1,
    "barrier_cycles": 2.0,
    "latency_scale": 1.0,
    "request_cycles": 1.0,
    "word_cycles": 0.5,
    "warp_cycles": 1.0,
    "unaligned_cycles": 1.0,
    "warps_to_fill": 1.0,
    "spill_cycles": 8.0,
}
PULL = 0.1
"""Towards the guesses. Less fits a card's own kernels better, and kernels left out worse."""
NONE = ()


class Timings(NamedTuple):
    card: str
    kernel: str
    case: Case

    @property
    def lineage(self):
        """All cards, those with its kind of compiler, and those of its architecture."""
        return (
            (),
            (self.case.profile.keeps_order,),
            (self.case.profile.keeps_order, self.case.profile.architecture),
        )


@functools.cache
def constants(lineage, left_out):
    """Each level starts from the one above, and keeps that where it has no timings."""
    start = constants(lineage[:-1], left_out) if lineage else GUESSES
    cases = [
        t.case for t in table if lineage in t.lineage and not {t.card, t.kernel} & set(left_out)
    ]
    return fit_cases(cases, start, PULL) if cases else start


def predicted(t, left_out):
    profile = revised(t.case.profile, "fitted", **constants(t.lineage[-1], left_out))
    return np.log(models.seconds_for(t.case.demands, profile))


def sigma(timings, left_out):
    """That of a normal distribution with the same 90% interval."""
    errors = [predicted(t, left_out(t)) - t.case.log_seconds for t in timings]
    return np.percentile(abs(np.concatenate(errors)), 90) / Z90


def peers(t):
    return [other for other in table if other.lineage[1] == t.lineage[1] and other.card != t.card]


def show(title, left_out, factor, rank):
    """An interval's width comes from the other cards of its maker, under the same protocol."""
    print(f"{title}: typical factor off; rank correlation; best of ten; inside the interval")
    rows = []
    for t in table:
        real, ours = t.case.log_seconds, predicted(t, left_out(t))
        best = math.exp(real[np.argsort(ours)[:10]].min() - real.min())
        inside = np.mean(abs(ours - real) <= Z90 * sigma(peers(t), left_out))
        rows.append((math.exp(abs(ours - real).mean()), spearmanr(ours, real)[0], best, inside))
        print(f"  {t.card:<16} {t.kernel:<12}", *(f"{value:6.2f}" for value in rows[-1]))
    factors, ranks, bests, insides = np.array(rows).T
    report("  the worst typical factor", factors.max(), factor)
    report("  the worst rank correlation", ranks.min(), rank, "", at_least=True)
    report("  the worst best of ten", bests.max(), 1.15)
    report("  inside the interval, over all", 100 * insides.mean(), unit="%")


def timings(space, counted):
    for card, seconds in space.seconds.items():
        timed = [(each.counts, time) for each, time in zip(counted, seconds, strict=True)]
        case = case_of(shipped(card), timed)
        case.demands["unaligned"] *= case.profile.keeps_order  # only AMD's compiler merges those
        yield Timings(card, space.kernel, case)


def print_constants():
    for lineage in sorted({t.lineage[-1] for t in table} | {t.lineage[1] for t in table}):
        alike = [t for t in table if t.lineage[1] == lineage[:1]]
        error = max(sigma(alike, lambda t, by=by: (getattr(t, by),)) for by in ("card", "kernel"))
        figures = constants(lineage, NONE) | {"log_error": error}
        figures["unaligned_cycles"] *= lineage[0]
        print(f"# {lineage}", *(f"{k} = {v:.3g}" for k, v in figures.items()), sep="\n")


table = []
if __name__ == "__main__":
    for space in spaces(sys.argv[1], seed=int("--fit" in sys.argv)):
        began = perf_counter()
        counted = explain_all(space.launches, [shipped(next(iter(space.seconds)))])
        each = (perf_counter() - began) / len(counted)
        report(f"{space.kernel}: explaining a configuration", each, unit=" s")
        table += timings(space, counted)
    if "--fit" in sys.argv:
        print_constants()
    else:
        show("Each card left out", lambda t: (t.card,), 1.25, 0.8)
        show("Each kernel left out", lambda t: (t.kernel,), 1.5, 0.6)
