import heapq
import random

import pytest
from support import TableJob, TablePricer

from hetsched.core.bound import lower_bound
from hetsched.core.fleet import Fleet
from hetsched.core.policies import BUILT_IN
from hetsched.core.values import Demand, Device, Option


def member(kind, i):
    id = f"{kind}{i}"
    return Device(id, id, "gpu" if kind == "a" else "cpu", frozenset([id]), kind)


class KindJob(TableJob):
    """Its times are by kind, and it asks for whichever pools there are."""

    def __init__(self, id, times, fleet):
        super().__init__(id, times)
        self.fleet = fleet

    def demand(self):
        return Demand(super().demand().work, tuple(map(Option, self.fleet.pools)))


class KindPricer(TablePricer):
    def price(self, work, device, option):
        return super().price(work, member(device.key, ""), option)


def drive(policy, rng, count, churn):
    members = {
        d.id: d
        for d in (member(k, i) for k, n in zip("abc", (4, 10, 26), strict=True) for i in range(n))
    }
    fleet = Fleet(members.values(), BUILT_IN[policy], KindPricer())
    kinds = [{k: rng.uniform(1, 9) for k in "abc"} for _ in range(12)]
    jobs = [KindJob(i, rng.choice(kinds), fleet) for i in range(count)]
    for job in jobs:
        fleet.submit(job, (), 0.0)
    now, running, ran = 0.0, [], []
    while len(ran) < count:
        for job, device, *_ in fleet.decide(now):
            assert device.id in members and device.id not in [entry[3] for entry in running]
            heapq.heappush(running, (now + job.times[device.key], job.id, job, device.id))
        now, _, job, _ = heapq.heappop(running)
        fleet.finish(job, now)
        ran.append(job.id)
        if rng.random() < churn and len(members) > 1:
            fleet.remove_device(members.pop(rng.choice(list(members))).id, now)
        elif rng.random() < churn / 3:
            new = member(rng.choice("abc"), f"-{len(ran)}")
            fleet.add_device(members.setdefault(new.id, new), now)
    assert sorted(ran) == list(range(count)) and not fleet.running
    return now, jobs


@pytest.mark.parametrize(
    "policy", [name for name, policy in BUILT_IN.items() if not policy.needs_kind]
)
def test_each_job_runs_once_on_a_free_member_while_members_come_and_go(policy, seed):
    drive(policy, random.Random(seed), 300, churn=0.15)


def test_pools_come_near_their_bound(seed):
    makespan, jobs = drive("throughput", random.Random(seed), 3000, churn=0)
    sizes = {"a": 4, "b": 10, "c": 26}
    bound = lower_bound([job.times for job in jobs], [member(kind, "") for kind in sizes], sizes)
    assert bound <= makespan <= 1.1 * bound
