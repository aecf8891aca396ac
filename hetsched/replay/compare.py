"""The same jobs under several policies."""

import contextlib
import gc
import math
import os
from collections.abc import Iterator, Mapping, Sequence

from hetsched.core.policies import BUILT_IN, find_policy
from hetsched.core.policy import Policy
from hetsched.core.values import Pricer
from hetsched.errors import UsageError
from hetsched.home import Home
from hetsched.predict.predictor import Predictor
from hetsched.replay import sources
from hetsched.replay.from_trace import workload_of
from hetsched.replay.logs.compare import LogResult, compare_log
from hetsched.replay.logs.log import JobLog
from hetsched.replay.pricers import Blurred, Oracle
from hetsched.replay.results import ReplayResult, summarise
from hetsched.replay.scenario import bound_of, draw, with_deadlines
from hetsched.replay.simulator import Simulator
from hetsched.replay.workload import Workload, choose_machines

BASELINE = "fastest-only"
"""The best single device, against which `replay` and `report` both state a gain."""
DEFAULT_POLICIES = ("throughput", "turnaround", "dmda", "earliest-finish", "preferred")
_STATIC = ("gpu-only", "cpu-only", "fastest-only", "preferred")
"""These never try another device, so with nothing to go on they would be straw men."""
MAX_NOISE = 5.0
MIN_RATE = 1e-3
_PolicyName = str | type[Policy]


def replay(
    source: str | os.PathLike[str] | JobLog | None = None,
    *,
    policies: _PolicyName | Sequence[_PolicyName] | None = None,
    devices: str | Sequence[str] | None = None,
    oracle: bool = False,
    batch: int | None = None,
    batches: int = 1,
    seed: int = 0,
    rate: float | None = None,
    noise: float = 0.0,
    run: str | None = None,
    home: Home = None,
    split: bool = False,
    deadlines: float | None = None,
    watts: Mapping[str, float] | None = None,
) -> ReplayResult | LogResult:
    """Simulate the same jobs under several policies. Equal arguments give equal results.

    Args:
        source: A trace, a runtime table or a job log. The default is your history, or while
            that is empty the example trace.
        policies: Names, `module:Class`, `Policy` subclasses, or `"all"`.
        devices: Names or kinds. A repeat adds another such device, and `card@2x` is twice as fast.
        oracle: Policies know each job's median time. Otherwise they learn from nothing,
            except `preferred` and the single-device baselines, which always know.
        batch: Draw this many jobs with replacement, in place of the jobs as given.
        batches: Run so many batches, one after another.
        rate: Jobs arrive at random, this many a second on average.
        noise: The sigma of a log-normal error put on each prediction.
        run: One run of the history, by its id or `"last"`.
        split: Every job can be split, and its time divides evenly. Otherwise only those can
            that were split when they were recorded.
        deadlines: Give each job one at random, up to so many times its batch's lower bound.
        watts: What devices draw while busy, by name or kind. Others get a usual figure.
    """
    for name, count in (("batch", 1 if batch is None else batch), ("batches", batches)):
        if not isinstance(count, int) or count < 1:
            raise UsageError(f"{name} must be a whole number of at least 1, not {count!r}.")
    if rate is not None and not MIN_RATE <= rate < math.inf:
        raise UsageError(f"rate must be at least {MIN_RATE} jobs a second, not {rate!r}.")
    if not 0 <= noise <= MAX_NOISE:
        raise UsageError(f"noise must be from 0 to {MAX_NOISE:g}, not {noise!r}. 0.3 is about 30%.")
    if deadlines is not None and not 0 < deadlines < math.inf:
        raise UsageError(f"deadlines must be above zero, not {deadlines!r}. 1 is the lower bound.")
    if source is not None and run is not None:
        raise UsageError("Give a file or a run of the history, not both.")
    workload: Workload | JobLog
    if isinstance(source, JobLog):
        workload = source
    elif source is None and (trace := sources.history_trace(run, home)) is not None:
        workload = workload_of(trace, "your history")
    else:
        with _without_collection():
            workload = sources.load_file(sources.EXAMPLE if source is None else source)
    if isinstance(workload, JobLog):
        given = {"batch": batch, "batches": batches - 1, "rate": rate, "noise": noise}
        given |= {"split": split, "deadlines": deadlines, "watts": bool(watts)}
        if unfit := [name for name, value in given.items() if value]:
            raise UsageError(f"A job log is replayed as it came, so leave out --{unfit[0]}.")
        names = list(map(str, _split(devices, set())))
        with _without_collection():
            return compare_log(workload, _split(policies, set()), names, oracle)
    workload = (workload.dividing() if split else workload).drawing(watts or {})
    return compare(
        workload, policies, devices, oracle, batch, batches, seed, rate, noise, deadlines
    )


def compare(
    workload: Workload,
    policies: _PolicyName | Sequence[_PolicyName] | None = None,
    devices: str | Sequence[str] | None = None,
    oracle: bool = False,
    batch: int | None = None,
    batches: int = 1,
    seed: int = 0,
    rate: float | None = None,
    noise: float = 0.0,
    deadlines: float | None = None,
) -> ReplayResult:
    known = {machine.device.id for machine in workload.machines}
    wanted = [str(name) for name in _split(devices, known)]
    machines = choose_machines(workload := workload.with_speeds(wanted), wanted)
    chosen = [machine.device for machine in machines]
    kinds = {"", *(device.kind for device in chosen)}
    single = "gpu-only" if "gpu" in kinds else BASELINE
    names = _split(policies, set()) or [*DEFAULT_POLICIES, *dict.fromkeys([single, BASELINE])]
    if "all" in names:
        every = [name for name, policy in BUILT_IN.items() if policy.needs_kind in kinds]
        names = [*every, *(name for name in names if name != "all")]
    asked = {
        p if isinstance(p, str) else getattr(p, "__name__", ""): find_policy(p, chosen)
        for p in names
    }
    baselines = {name: BUILT_IN[name] for name in (single, BASELINE, "preferred")}

    with _without_collection():
        scenario = draw(
            workload, machines, batch=batch, batches=batches, rate=rate, exact=oracle, seed=seed
        )
        bounds = [bound_of(phases, machines) for phases in scenario]
        if deadlines is not None:
            scenario = with_deadlines(scenario, bounds, deadlines, seed)
        jobs = [
            pair
            for ps in scenario
            for p in ps
            for pair in zip(p.phase.jobs, p.seconds, strict=True)
        ]
        timings = {job.timing.work: job.timing for job, _ in jobs}
        schedules, makespans, missed = {}, {}, {}
        for name, policy in (baselines | asked).items():
            learner = None if oracle or name in _STATIC else Predictor(chosen)
            pricer: Pricer = learner or Oracle(timings, machines)
            simulator = Simulator(
                machines, policy, Blurred(pricer, noise, seed) if noise else pricer, learner
            )
            makespans[name] = [simulator.run_batch(phases) for phases in scenario]
            missed[name] = simulator.missed_deadlines
            schedules[name] = simulator.schedule if name in asked else []
    ids = [device.id for device in chosen]
    usual = {m.device.key: m for m in machines}
    usual_watts = {key: machine.busy_watts for key, machine in usual.items()}
    watts = {device.id: usual_watts[device.key] for device in chosen}
    guessed = sum(len(job.timing.predicted.intersection(seconds)) for job, seconds in jobs)
    as_recorded = batch is None and batches == 1 and rate is None
    return ReplayResult(
        workload.source,
        ids,
        len(jobs),
        oracle,
        seed,
        bound=sum(bounds),
        batch_bounds=bounds,
        predicted_share=guessed / sum(len(seconds) for _, seconds in jobs),
        recorded_makespan=workload.recorded_makespan if as_recorded else None,
        recorded_policies=list(workload.recorded_policies),
        policies=[
            summarise(name, schedules[name], makespans, bounds, watts, missed[name])
            for name in asked
        ],
        deadlines=sum(job.deadline < math.inf for job, _ in jobs),
    )


def _split(given: _PolicyName | Sequence[_PolicyName] | None, whole: set[str]) -> list[_PolicyName]:
    """Open up comma-separated texts, except those that are one of the `whole` names."""
    items = [given] if isinstance(given, str | type) else given or []
    result: list[_PolicyName] = []
    for item in items:
        splits = isinstance(item, str) and item not in whole
        result += filter(None, map(str.strip, str(item).split(","))) if splits else [item]
    return result


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would scan every waiting job again and again, and find almost nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
