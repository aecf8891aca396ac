import heapq
import itertools
import random

import pytest
from support import TableJob, TablePricer, device

from hetsched import Choice, Policy, UsageError
from hetsched.core import backlog
from hetsched.core.bound import lower_bound, lp_bound
from hetsched.core.policies import BUILT_IN, find_policy
from hetsched.core.scheduler import Scheduler

PAIR = [device("cpu"), device("gpu", "gpu")]


def scheduler(policy="throughput", devices=PAIR):
    return Scheduler(devices, find_policy(policy, devices), TablePricer())


def makespan(policy, times, devices=PAIR):
    core = scheduler(policy, devices)
    for id, job in enumerate(times):
        core.submit(TableJob(id, job), [], 0.0)
    now, running, ended = 0.0, [], 0
    while ended < len(times):
        for grant in core.decide(now):
            heapq.heappush(
                running, (now + grant.job.times[grant.device.id], grant.job.id, grant.job)
            )
        now, _, job = heapq.heappop(running)
        core.finish(job, now)
        ended += 1
    return now


def optimum(times, devices):
    def span(places):
        return max(
            sum(t[p] for t, p in zip(times, places, strict=True) if p == d.id) for d in devices
        )

    return min(map(span, itertools.product(*times)))


VECTOR = [{"cpu": c, "gpu": g} for c, g in [(4, 3), (4, 3), (20, 2), (20, 2), (9, 3)]]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        *{"gpu-only": 13, "cpu-only": 57, "fastest-only": 13, "preferred": 13}.items(),
        *{"earliest-finish": 10, "throughput": 8}.items(),
    ],
)
def test_worked_example(policy, expected):
    assert makespan(policy, VECTOR) == expected


def test_bound_of_the_worked_example():
    assert lp_bound(VECTOR, PAIR) == pytest.approx(52 / 7)


@pytest.mark.parametrize("seed", range(30))
def test_bound_is_below_the_optimum_and_no_policy_beats_either(seed):
    rng = random.Random(seed)
    devices = [*PAIR, device("gpu2", "gpu")][: rng.choice([2, 3])]
    times = [{d.id: 10 ** rng.uniform(-5, -3) for d in devices} for _ in range(rng.randint(1, 7))]
    best = optimum(times, devices)
    assert lower_bound(times, devices) <= best * (1 + 1e-6)
    assert all(makespan(policy, times, devices) >= best * (1 - 1e-9) for policy in BUILT_IN)
    assert makespan("throughput", times, devices) <= best * 1.3


@pytest.mark.parametrize("count", [2, 3, 6])
def test_throughput_is_near_the_bound_on_a_large_batch(count):
    rng = random.Random(count)
    devices = [device(f"d{i}") for i in range(count)]
    kinds = [{d.id: 10 ** rng.uniform(0, 1.2) for d in devices} for _ in range(25)]
    times = rng.choices(kinds, k=60 * count)
    assert 1 - 1e-6 <= makespan("throughput", times, devices) / lp_bound(times, devices) < 1.06


def test_a_slow_device_stays_idle_rather_than_end_last():
    assert makespan("throughput", [{"cpu": 100, "gpu": 1}] * 20) == 20


def test_shared_hardware_runs_one_job_at_a_time_on_its_better_device():
    devices = [device("a", resources=["core"]), device("b", resources=["core"])]
    times = [{"a": 1, "b": 5}, {"a": 5, "b": 2}] * 5
    assert makespan("throughput", times, devices) == 15 == pytest.approx(lp_bound(times, devices))


def test_an_overrun_wakes_the_scheduler_and_frees_the_waiting_job():
    core = scheduler()
    for id in range(2):
        core.submit(TableJob(id, {"cpu": 10, "gpu": 1}), [], 0.0)
    assert [grant.device.id for grant in core.decide(0.0)] == ["gpu"]
    grants = []
    while not grants:
        assert core.wake_at < 100
        grants = core.decide(core.wake_at)
    assert grants[0].device.id == "cpu"
    assert "gpu would take 1 s" in grants[0].reason()


def test_priority_goes_first_but_cannot_starve_the_rest():
    core = scheduler(devices=PAIR[:1])
    low = TableJob(0, {"cpu": 1})
    core.submit(low, [], 0.0)
    for turn in itertools.count(1):
        core.submit(TableJob(turn, {"cpu": 1}, priority=1), [], turn)
        (grant,) = core.decide(turn)
        core.finish(grant.job, turn)
        if grant.job is low or turn > 500:
            break
    assert 10 < turn < 100


def test_jobs_tied_to_one_device_do_not_hide_work_for_another():
    core = scheduler()
    for id in range(2 * backlog.HORIZON):
        core.submit(TableJob(id, {"gpu": 1 + id}), [], 0.0)
    core.submit(TableJob(-1, {"cpu": 1}), [], 0.0)
    assert {grant.device.id for grant in core.decide(0.0)} == {"cpu", "gpu"}


def test_a_policy_that_declines_everything_still_makes_progress():
    class Lazy(Policy):
        def choose(self, free):
            return None

    assert makespan(Lazy, VECTOR) == 13


def test_a_policy_that_picks_an_impossible_device_is_told_so():
    class Careless(Policy):
        def choose(self, free):
            return Choice(next(iter(self.groups)).first, PAIR[0])

    with pytest.raises(UsageError, match="free device"):
        makespan(Careless, VECTOR)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fast", "Choose from throughput"),
        ("no.such:Policy", "Cannot load"),
        ("os:sep", "subclass"),
        ("gpu-only", "needs a GPU"),
    ],
)
def test_bad_policy_names(name, message):
    with pytest.raises(UsageError, match=message):
        find_policy(name, PAIR[:1])


@pytest.mark.parametrize("policy", BUILT_IN)
@pytest.mark.parametrize("seed", range(12))
def test_contract_under_random_events(policy, seed, monkeypatch):
    """Arrivals, dependencies, cancellations, wrong times, and devices that come and go."""
    monkeypatch.setattr(backlog, "HORIZON", 4 if seed % 2 else 256)
    assert simulate(policy, seed) == simulate(policy, seed)


def simulate(policy, seed):
    rng = random.Random(seed)
    devices = [
        device("wide", resources="01"),
        device("left", resources="0"),
        device("right", resources="1"),
        device("gpu", "gpu"),
        device("same-gpu", "gpu", ["gpu"]),
    ]
    kinds = [
        {d.id: rng.uniform(0.1, 5) for d in rng.sample(devices, rng.randint(1, 5))}
        for _ in range(15)
    ]
    core, now = scheduler(policy, devices), 0.0
    jobs, after, running, away, trace = [], {}, {}, [], []
    for step in itertools.count():
        assert step < 5000
        winding_down, roll = step > 500, rng.random()
        now += rng.expovariate(3)
        if winding_down and all(job.done for job in jobs):
            break
        if away and (winding_down or roll < 0.02):
            core.add_device(away.pop(), now)
        elif roll < 0.5 and not winding_down:
            job = TableJob(len(jobs), rng.choice(kinds), rng.choice([0, 0, 0, 1, -1]))
            after[job] = rng.sample(jobs[-20:], min(len(jobs), rng.choice([0, 0, 1, 2])))
            jobs.append(job)
            core.submit(job, after[job], now)
        elif roll < 0.54 and jobs:
            core.cancel(rng.choice(jobs), now)
        elif roll < 0.55 and not away and not winding_down:
            away.append(rng.choice(devices))
            core.remove_device(away[0].id, now)
        elif running:
            job = rng.choice(list(running))
            del running[job]
            assert not job.done
            (core.hand_back if roll > 0.97 else core.finish)(job, now)
        for grant in core.decide(now):
            job = grant.job
            assert job not in running and not job.done
            assert all(earlier.done for earlier in after[job])
            assert (grant.device is None) == job.cancelled
            if grant.device is not None:
                assert grant.device.id in job.times and grant.device not in away
                assert not any(d and d.resources & grant.device.resources for d in running.values())
                trace.append((now, job.id, grant.device.id))
            running[job] = grant.device
        if not any(running.values()):
            present = {d.id for d in devices if d not in away}
            ready = [
                j for j in jobs if not j.done and j not in running and all(e.done for e in after[j])
            ]
            assert not [job for job in ready if present & job.times.keys()]
    return trace
