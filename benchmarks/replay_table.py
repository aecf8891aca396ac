"""The policies in simulation, on a runtime table: replay_table.py TABLE.csv [CPU GPU]

Batches of 64 are drawn with replacement, and ratios are geometric means over batches.
CPU and GPU name the pair that is reported on its own.
"""

import itertools
import sys
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, median

from common import interleaved, report, timed

from hetsched.core.policies import BUILT_IN
from hetsched.predict.predictor import Predictor
from hetsched.replay.compare import compare
from hetsched.replay.pricers import Oracle
from hetsched.replay.scenario import bound_of, draw, with_deadlines
from hetsched.replay.simulator import Simulator
from hetsched.replay.sources import load_file
from hetsched.replay.workload import Phase, choose_machines

SEEDS = range(5)
table = load_file(sys.argv[1])
pair = sys.argv[2:] or ["i7-6700k", "gtx1080"]
cpus, gpus = ([m.device.id for m in table.machines if m.device.kind == k] for k in ("cpu", "gpu"))
pairs = list(itertools.product(cpus, gpus))


def pooled(workload, policies, machines):
    results = [compare(workload, policies, ids, True, 64, 8, i) for i, ids in enumerate(machines)]
    names = [result.policy for result in results[0].policies]
    ratios = {name: geometric_mean(r[name].ratio_to_bound for r in results) for name in names}
    return ratios, results


def savings(title, ratios):
    for base in ("gpu-only", "preferred"):
        report(
            f"{title}: saving against {base}",
            100 * (1 - ratios["throughput"] / ratios[base]),
            unit="%",
        )
        report("  what the bound allows", 100 * (1 - 1 / ratios[base]), unit="%")


def exact():
    ratios, results = pooled(table, "all", pairs)
    for name, ratio in ratios.items():
        report(
            f"{len(pairs)} pairs, exact: {name} / bound",
            ratio,
            1.04 if name == "throughput" else None,
        )
    split = pooled(table.dividing(), "throughput", pairs)[0]["throughput"]
    report(f"{len(pairs)} pairs, exact, with --split: throughput / bound", split, 1.01)
    savings("all jobs", ratios)
    jobs = [job for job in table.batches[0][0].jobs if not job.timing.work.name.startswith("crc")]
    savings(
        "without crc",
        pooled(replace(table, batches=[[Phase(jobs)]]), "throughput,gpu-only,preferred", pairs)[0],
    )
    means = (
        r["turnaround"].mean_turnaround / r["earliest-finish"].mean_turnaround for r in results
    )
    report("mean turnaround: turnaround / earliest-finish", geometric_mean(means), 0.3)
    fours = [(cpus[i % len(cpus)], *(gpus * 2)[i : i + 7 : 3]) for i in range(len(gpus))]
    ratios, _ = pooled(table, "all", fours)
    ours = ratios.pop("throughput")
    report("one CPU and three GPUs: throughput / bound", ours)
    report(
        f"  against the best other policy, {min(ratios, key=ratios.get)}",
        ours / min(ratios.values()),
        1,
    )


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
    for title, cases in (
        (" + ".join(pair), [(pair, seed) for seed in SEEDS]),
        ("all pairs", [(ids, seed) for seed, ids in enumerate(pairs)]),
    ):
        for policy in ("throughput", "earliest-finish", "dmda"):
            runs = [learn(ids, policy, seed) for ids, seed in cases]
            judged = policy == "throughput" and title != "all pairs"
            for part, batches, limit in (
                ("first 512", slice(8), 1.5),
                ("second half", slice(16, 32), 1.08),
            ):
                ratio = geometric_mean(ratio for run in runs for ratio in run[batches])
                report(f"learning, {title}: {policy}, {part}", ratio, limit if judged else None)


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


def outside_load(scenario, _):
    for (drawn,) in scenario[24:28]:
        for seconds in drawn.seconds:
            seconds[pair[1]] *= 400


def deadlines():
    """Each job is due at a random moment up to so many times its batch's bound."""
    for reach in (1.0, 1.5):
        missed, spans = [0, 0], [[], []]
        for seed, ids in enumerate(pairs):
            machines = choose_machines(table, ids)
            drawn = draw(table, machines, batch=64, batches=8, rate=None, exact=True, seed=seed)
            drawn = with_deadlines(drawn, [bound_of(b, machines) for b in drawn], reach, seed)
            oracle = Oracle(
                {job.timing.work: job.timing for job in table.batches[0][0].jobs}, machines
            )
            for heeds in (0, 1):
                simulator = Simulator(machines, BUILT_IN["throughput"], oracle, None)
                simulator.heeds_deadlines = heeds
                spans[heeds] += map(simulator.run_batch, drawn)
                missed[heeds] += simulator.missed_deadlines
        report(
            f"deadlines up to {reach}x: missed / when ignored ({missed[0]:,})",
            missed[1] / missed[0],
            0.5,
        )
        report(
            "  makespan / when ignored", geometric_mean(spans[1]) / geometric_mean(spans[0]), 1.05
        )


def energy():
    """The watts are the makers' ratings for the default pair: 91 and 180."""
    policies = ["throughput", *(f"energy={weight}" for weight in (0.25, 0.5, 0.75, 0.9, 1))]
    base, *others = compare(
        table.drawing({"cpu": 91, "gpu": 180}), policies, pair, True, 64, 32
    ).policies
    for result in others:
        report(f"{result.policy}: joules / throughput's", result.joules / base.joules)
        report("  makespan / throughput's", result.makespan / base.makespan)


def recovery():
    """Recovered: from there on, the median of any five batches is within 10% of the bound."""
    for title, disturb, start, batches in (
        ("undisturbed, from an empty history", None, 0, 48),
        ("the GPU turns 5x slower", slow_down, 24, 48),
        ("ten of its timings in a row are 400x too high", spell(10), 24, 48),
        ("forty are", spell(40), 24, 48),
        ("it was really 400x slower for 256 jobs", outside_load, 28, 52),
        ("its first ten timings are 400x too high", mislead_at_first, 0, 48),
        ("its first timing of every job is", mislead, 0, 96),
    ):
        counts = []
        for seed in SEEDS:
            ratios = learn(pair, "throughput", seed, batches, disturb)[start:]
            late = [i + 1 for i in range(len(ratios) - 4) if median(ratios[i : i + 5]) > 1.1]
            counts.append(64 * (max(late) + 2 if late else int(ratios[0] > 1.1)))
        report(f"recovery, of {64 * (batches - start)}: {title}", median(counts), unit=" jobs")


def scaling():
    run = partial(compare, table, "throughput", pair, False)
    times = interleaved({n: partial(timed, partial(run, n)) for n in (1000, 10_000, 100_000)})
    report("time to replay 10,000 jobs / 1,000", times[10_000] / times[1000], 12)
    report("time to replay 100,000 jobs / 10,000", times[100_000] / times[10_000], 12)


if __name__ == "__main__":
    exact()
    learning()
    recovery()
    deadlines()
    energy()
    scaling()
