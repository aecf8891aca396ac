"""Deadlines, energy and fair shares."""

import itertools
import math
import random

import pytest
from support import TableJob, TablePricer, device

from hetsched import UsageError
from hetsched.core import shares
from hetsched.core.deadlines import meet_deadlines
from hetsched.core.policies import find_policy
from hetsched.core.scheduler import Scheduler
from hetsched.core.splitting import HELPING


def run(jobs, policy="throughput", watts=None):
    """Each job's device and end."""
    devices = [device(id) for id in jobs[0].times]
    scheduler, now, running, ends = (
        Scheduler(devices, find_policy(policy, devices), TablePricer()),
        0.0,
        {},
        {},
    )
    scheduler.view.watts = watts
    for job in jobs:
        scheduler.submit(job, (), now)
    while len(ends) < len(jobs):
        running |= {
            g.job: (g.device.id, now + g.job.times[g.device.id]) for g in scheduler.decide(now)
        }
        job = min(running, key=lambda job: running[job][1])
        _, now = ends[job] = running.pop(job)
        scheduler.finish(job, now)
    return [ends[job] for job in jobs]


@pytest.mark.parametrize("seed", range(20))
def test_on_one_device_no_order_meets_more_deadlines(seed):
    rng = random.Random(seed)
    seconds, deadlines = (
        [[rng.uniform(1, 9)] for _ in range(6)],
        [rng.choice([math.inf, *range(3, 25, 4)]) for _ in range(6)],
    )

    def met(order):
        return sum(
            end <= deadlines[g]
            for g, end in zip(
                order, itertools.accumulate(seconds[g][0] for g in order), strict=True
            )
        )

    (lane,) = meet_deadlines([[(g, 1) for g in range(6)]], seconds, deadlines, [0.0])
    assert sorted(g for g, _ in lane) == list(range(6))
    assert met([g for g, _ in lane]) == max(map(met, itertools.permutations(range(6))))


def test_a_job_leaves_the_device_that_suits_the_batch_to_meet_its_deadline():
    jobs = [*(TableJob(i, {"a": 1, "b": 9}) for i in range(9)), TableJob(9, {"a": 2, "b": 3})]
    assert run(jobs)[-1] == ("b", 3)
    jobs = [TableJob(job.id, job.times) for job in jobs]
    jobs[-1].deadline = 2.5
    assert run(jobs)[-1] == ("a", 2)


def test_more_weight_on_energy_buys_joules_with_time():
    watts, curve = {"a": 300, "b": 30}, []
    for weight in (0, 0.5, 0.8, 1):
        jobs = [TableJob(i, {"a": 1, "b": 1.5 + i % 8}) for i in range(24)]
        ends = run(jobs, f"energy={weight}", watts)
        curve.append(
            (
                sum(j.times[id] * watts[id] for j, (id, _) in zip(jobs, ends, strict=True)),
                max(e for _, e in ends),
            )
        )
    joules, seconds = map(list, zip(*curve, strict=True))
    assert joules == sorted(joules, reverse=True) and seconds == sorted(seconds)
    assert joules[-1] == sum(30 * (1.5 + i % 8) for i in range(24)) < joules[0]
    with pytest.raises(UsageError, match="from 0"):
        find_policy("energy=2", [])


def test_a_priority_orders_only_its_owners_work():
    rank, urgent = shares.ranking([2, 0, 1], 2**63), 2**63
    order = [
        (1, urgent),
        (2, 2**63 - 1),
        (2, 1 - 2**63),
        (0, 5),
        (0, 0),
        (1, 2**63 - 1),
        (2, HELPING),
    ]
    assert sorted(set(order), key=lambda pair: -rank(shares.shared_priority(*pair))) == order


def test_absence_earns_little_credit_and_time_alone_is_little_debt():
    assert shares.on_return(None, [50.0, 70.0]) == 50.0
    assert [shares.on_return(own, [50.0]) for own in (0.0, 50.5, 900.0)] == [49.0, 50.5, 51.0]
