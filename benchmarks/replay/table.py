"""The policies in simulation, on a runtime table: table.py exact|learning TABLE.csv

Batches of 64 are drawn with replacement, and ratios are geometric means over batches.
"""

import itertools
import sys
from statistics import geometric_mean, median

from benchmarks.common import report
from hetsched.core.policies import BUILT_IN
from hetsched.predict.predictor import Predictor
from hetsched.replay.compare import compare
from hetsched.replay.scenario import bound_of, draw
from hetsched.replay.simulator import Simulator
from hetsched.replay.sources import load_file
from hetsched.replay.workload import choose_machines

SEEDS = range(5)
table = load_file(sys.argv[2])
pair = ["i7-6700k", "gtx1080"]
cpus, gpus = ([m.device.id for m in table.machines if m.device.kind == k] for k in ("cpu", "gpu"))
pairs = list(itertools.product(cpus, gpus))


def pooled(workload, policies, machines):
    results = [compare(workload, policies, ids, True, 64, 8, i) for i, ids in enumerate(machines)]
    names = [result.policy for result in results[0].policies]
    ratios = {name: geometric_mean(r[name].ratio_to_bound for r in results) for name in names}
    return ratios, results


def exact():
    ratios, results = pooled(table, "all", pairs)
    for name in sorted(ratios, key=ratios.get):
        report(f"`{name}`", ratios[name], column="Makespan over the bound")
        report(f"`{name}`", max(r[name].ratio_to_bound for r in results), column="The worst pair")


def learn(ids, policy, seed, batches=32, disturb=None):
    """Each batch's makespan over its bound, from an empty history."""
    machines = choose_machines(table, ids)
    scenario = draw(table, machines, batch=64, batches=batches, rate=None, exact=False, seed=seed)
    predictor = Predictor([machine.device for machine in machines])
    if disturb:
        disturb(scenario, predictor)
    simulator = Simulator(machines, BUILT_IN[policy], predictor, predictor)
    return [simulator.run_batch(phases) / bound_of(phases, machines) for phases in scenario]


def learning():
    for policy in ("throughput", "earliest-finish"):
        runs = [learn(ids, policy, seed) for seed, ids in enumerate(pairs)]
        for part, batches in (("the first 512", slice(8)), ("the second half", slice(16, 32))):
            ratio = geometric_mean(ratio for run in runs for ratio in run[batches])
            report(f"`{policy}`, {part} of 2,048 jobs: over the bound", ratio)
    recovery()


def slow_down(scenario, _):
    for (drawn,) in scenario[24:]:
        for seconds in drawn.seconds:
            seconds[pair[1]] *= 5


def mislead(_, predictor):
    """The first timing of every job on the GPU is 400 times too high."""
    observe, seen = predictor.observe, set()

    def spiked(work, key, variant, seconds):
        first = key == pair[1] and work not in seen
        seen.update([work] if first else [])
        return observe(work, key, variant, seconds * 400 if first else seconds)

    predictor.observe = spiked


def mislead_at_first(_, predictor):
    """The GPU's first ten timings are 400 times too high."""
    observe, count = predictor.observe, itertools.count()
    predictor.observe = lambda work, key, variant, seconds: observe(
        work, key, variant, seconds * 400 if key == pair[1] and next(count) < 10 else seconds
    )


def spell(count):
    """After 24 batches, so many of the GPU's timings in a row are 400 times too high."""

    def disturb(_, predictor):
        observe, runs, spoiled = predictor.observe, itertools.count(), itertools.count()

        def spiked(work, key, variant, seconds):
            bad = next(runs) >= 24 * 64 and key == pair[1] and next(spoiled) < count
            return observe(work, key, variant, seconds * 400 if bad else seconds)

        predictor.observe = spiked

    return disturb


def recovery():
    """Recovered: from there on, the median of any five batches is within 10% of the bound."""
    for title, disturb, start, batches in (
        ("an empty history", None, 0, 48),
        ("the GPU turns 5x slower", slow_down, 24, 48),
        ("forty of its timings in a row are 400x too high", spell(40), 24, 48),
        ("its first ten timings are", mislead_at_first, 0, 48),
        ("its first timing of every job is", mislead, 0, 96),
    ):
        counts = []
        for seed in SEEDS:
            ratios = learn(pair, "throughput", seed, batches, disturb)[start:]
            late = [i + 1 for i in range(len(ratios) - 4) if median(ratios[i : i + 5]) > 1.1]
            counts.append(64 * (max(late) + 2 if late else int(ratios[0] > 1.1)))
        what = f"Jobs until batches stay within 10% of the bound, after {title}"
        report(what, median(counts), "")


if __name__ == "__main__":
    {"exact": exact, "learning": learning}[sys.argv[1]]()
