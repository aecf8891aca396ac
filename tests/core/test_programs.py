"""Whole programs on pools, through the replay of logs."""

import random
from collections import Counter

import pytest

from hetsched.core.policies.planned import PASSING
from hetsched.replay import replay
from hetsched.replay.logs.log import JobLog, LoggedJob


def job(id, arrival, seconds, cards=1, **more):
    return LoggedJob(str(id), str(id), "", arrival, seconds, cards=cards, **more)


def starts(jobs, policy="throughput", **sizes):
    result = replay(JobLog("test", jobs, sizes), policies=policy, oracle=True)
    return {int(ran.job.id): ran.start for ran in result[policy].schedule}


def test_only_easy_fills_in_and_only_where_the_wide_job_is_not_delayed():
    jobs = [job(1, 0, 10), job(2, 1, 5, 2), job(3, 2, 20), job(4, 2, 3)]
    assert starts(jobs, "fifo", gpu=2) == {1: 0, 2: 10, 3: 15, 4: 15}
    assert starts(jobs, "easy", gpu=2) == {1: 0, 2: 10, 3: 15, 4: 2}


def test_a_long_job_is_passed_by_short_ones_but_only_for_so_long():
    stream = [job(id, (id - 1) * 0.99, 1) for id in range(1, 200)]
    began = starts([*stream, job(0, 0.5, 10)], gpu=1)[0]
    assert 10 < began <= PASSING * 10


def test_a_batch_starts_the_job_that_would_end_last_at_once():
    jobs = [*(job(id, 0, 1) for id in range(20)), job(20, 0, 20)]
    assert starts(jobs, gpu=2)[20] == 0 and starts(jobs, "turnaround", gpu=2)[20] == 10


def test_the_slow_card_gets_the_jobs_that_lose_least_there():
    jobs = [job(id, 0, 10, card="fast", elsewhere={"slow": 11 + id % 2 * 80}) for id in range(8)]
    result = replay(JobLog("test", jobs, {"fast": 1, "slow": 1}), oracle=True)
    assert result["throughput"].makespan == 44 and result["fifo"].makespan > 90


@pytest.mark.parametrize("seed", range(12))
def test_each_job_runs_once_and_no_pool_is_overdrawn(seed, monkeypatch):
    monkeypatch.setattr("hetsched.core.programs.scheduler._FIRST_STEPS", 100_000)
    rng, jobs = random.Random(seed), []
    for id in range(rng.choice([5, 40, 300])):
        arrival, cards = rng.choice([0, rng.uniform(0, 500)]), rng.choice([0, 1, 1, 2, 5])
        jobs.append(job(id, arrival, rng.choice([0, rng.expovariate(0.1)]), cards))
        jobs[-1].cores, jobs[-1].name = rng.randint(1, 6), str(rng.randrange(5))
    devices = rng.choice(["gpu*5", "gpu*3,gpu@2x*2", "gpu*5,gpu@0.5x*6,cpu*4,cpu@2x*4"])
    log = JobLog("test", jobs, {"gpu": 5, "cpu": 8})
    result = replay(log, devices=devices, oracle=seed % 2)
    for policy in result.policies:
        assert sorted(int(ran.job.id) for ran in policy.schedule) == list(range(len(jobs)))
        assert policy.ratio_to_bound >= 1 - 1e-9
        events = [(ran.start, 1, ran.held) for ran in policy.schedule]
        events += [(ran.end, -1, ran.held) for ran in policy.schedule]
        used = Counter()
        for _, sign, held in sorted(events):
            used.update({pool: sign * count for pool, count in held})
            assert all(used[pool] <= size for pool, size in result.devices.items())
        for ran in policy.schedule:
            assert ran.start >= ran.arrival
            assert sum(count for _, count in ran.held) == ran.job.cards + ran.job.cores
