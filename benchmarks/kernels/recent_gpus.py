"""The model against search spaces timed on recent GPUs: recent_gpus.py HUB plain|compiled|fit

`plain` judges 200 configurations of each kernel from their source. `compiled` judges the first 64,
with and without the compilers, whose answers are kept in HETSCHED_HOME. `fit` prints each
architecture's constants, for models/architectures.
"""

import functools
import math
import sys
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from benchmarks.common import report
from benchmarks.kernels.tuning_spaces import spaces
from hetsched.core.values import Z90
from hetsched.predict import measured, models
from hetsched.predict.catalogue import revised, shipped
from hetsched.predict.fitting import Case, case_of, fit_cases
from hetsched.runtime.ranking import explain_all

# What holds before any of these timings is seen. The rest of a profile's constants, such as those
# of DRAM and of a launch, hardly show in these kernels, and are not fitted.
GUESSES = {
    "sharpness": 1.5,
    "free_sharpness": 6.0,
    "quad_cycles": 0.5,
    "issue_cost": 1.0,
    "other_cost": 0.5,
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
    macros: list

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


def quality(ours, real):
    return math.exp(abs(ours - real).mean()), spearmanr(ours, real)[0]


def with_ten(t, seed):
    """Of the other configurations, once ten random ones have been measured."""
    profile = revised(t.case.profile, "fitted", **constants(t.lineage[-1], (t.kernel,)))
    real, limits = t.case.log_seconds, models.limits(t.case.demands, profile)
    known = np.random.default_rng(seed).choice(len(real), 10, replace=False).tolist()
    ours, _ = measured.corrected(
        np.exp(predicted(t, (t.kernel,))),
        measured.features(limits, t.macros),
        {at: math.exp(real[at]) for at in known},
    )
    return quality(np.delete(np.log(ours), known), np.delete(real, known))


def show(column, judge):
    """For each kernel and maker, the range over the cards."""
    for maker, kernel in sorted({(t.lineage[1], t.kernel) for t in table}):
        own = [t for t in table if (t.lineage[1], t.kernel) == (maker, kernel)]
        factors, ranks = np.array([judge(t) for t in own]).T
        text = (
            f"{factors.min():.2f}x to {factors.max():.2f}x; {ranks.min():.2f} to {ranks.max():.2f}"
        )
        report(
            f"{kernel.title()} on {len(own)} {'AMD' if maker[0] else 'NVIDIA'} cards",
            text,
            column=column,
        )


def kernel_left_out(t):
    return quality(predicted(t, (t.kernel,)), t.case.log_seconds)


def load(count, compiler):
    table.clear()
    constants.cache_clear()
    for space in spaces(sys.argv[1]):
        launches, cards = space.launches[:count], list(space.seconds)
        asked = cards if compiler else cards[:1]
        results = explain_all(launches, [shipped(card) for card in asked], compiler=compiler)
        macros = [[int(word.partition("=")[2]) for word in launch[5]] for launch in launches]
        for i, card in enumerate(cards):
            counts = [e.counts for e in results[i % len(asked) :: len(asked)]]
            assert not compiler or all(own.compiled for own in counts)
            case = case_of(shipped(card), list(zip(counts, space.seconds[card], strict=False)))
            case.demands["unaligned"] *= (
                case.profile.keeps_order
            )  # only AMD's compiler merges those
            case.demands["quads"] *= case.profile.warp_size == 64  # RDNA has another load unit
            table.append(Timings(card, space.kernel, case, macros))


def plain():
    load(200, compiler=False)
    show("Card left out", lambda t: quality(predicted(t, (t.card,)), t.case.log_seconds))
    show("Kernel left out", kernel_left_out)
    show("With ten measured", lambda t: np.median([with_ten(t, seed) for seed in range(5)], axis=0))
    for column, by in (("Card left out", "card"), ("Kernel left out", "kernel")):

        def left_out(t, by=by):
            return (getattr(t, by),)

        errors = [
            abs(predicted(t, left_out(t)) - t.case.log_seconds) / sigma(peers(t), left_out)
            for t in table
        ]
        report("Inside the 90% interval", 100 * np.mean(np.array(errors) <= Z90), "%", column)


def compiled():
    for column, compiler in (("From the source", False), ("With the compiler", True)):
        load(64, compiler)
        show(column, kernel_left_out)


def fit():
    load(200, compiler=False)
    for lineage in sorted({t.lineage[-1] for t in table} | {t.lineage[1] for t in table}):
        alike = [t for t in table if t.lineage[1] == lineage[:1]]
        error = max(sigma(alike, lambda t, by=by: (getattr(t, by),)) for by in ("card", "kernel"))
        figures = constants(lineage, NONE) | {"log_error": error}
        figures["unaligned_cycles"] *= lineage[0]
        figures["quad_cycles"] *= lineage[-1] in ("vega", "cdna2")
        print(f"# {lineage}", *(f"{k} = {v:.3g}" for k, v in figures.items() if v), sep="\n")


table = []
if __name__ == "__main__":
    {"plain": plain, "compiled": compiled, "fit": fit}[sys.argv[2]]()
