import pytest
from support import device

from hetsched.core import holding
from hetsched.core.jobs import Job
from hetsched.core.policies import BUILT_IN
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Cost, Demand, Prediction, Work

TIMES = {
    "likes a": {"a": 0.01, "b": 0.03},
    "likes b": {"a": 0.05, "b": 0.01},
    "tiny": {"a": 2e-5, "b": 1e-5},
}
BYTES_PER_SECOND = 1e9


class Pricer:
    revision = 0

    def price(self, work, device, option):
        copies = option.move_bytes / BYTES_PER_SECOND
        seconds = TIMES[work.name][option.device] + copies
        total = seconds + option.later_seconds + option.more_seconds
        return Cost(
            option, total, Prediction(seconds, seconds, seconds, "table"), 10**9, 10**9, copies
        )


def launches(name, repeats=1):
    return holding.Launches(list(TIMES).index(name), Work(name, name, 1), repeats, ("a", "b"))


class Queue(Job):
    preemptible = True

    def __init__(self, waiting, missing=None, tenancy=None):
        super().__init__(0)
        self.waiting = waiting
        self.outlook = holding.Outlook(
            waiting,
            missing or {},
            tenancy or holding.Tenancy(),
            lambda work, option: Pricer().price(work, None, option),
        )

    def demand(self):
        return Demand(self.waiting[0].work, self.outlook.options)


def scheduler():
    return Scheduler([device("a"), device("b")], BUILT_IN["throughput"], Pricer())


def placed(queue, contended=False):
    (core := scheduler()).submit(queue, (), 0.0)
    (grant,) = core.decide(0.0)
    return grant.device.id, queue.outlook.terms(grant, grant.device.id, contended)


def test_a_lease_covers_the_kernels_that_would_not_gain_by_leaving():
    id, terms = placed(Queue([launches("likes a", 9), launches("likes b", 9), launches("tiny", 9)]))
    assert id == "a" and [list(TIMES)[k] for k in terms.covered] == ["likes a", "tiny"]


def test_data_moves_only_when_the_work_ahead_or_the_steady_past_pays_for_it():
    missing, past = {"b": 10**9}, [launches("likes b", 4)]
    assert placed(Queue([launches("likes b", 5)], missing))[0] == "a"
    assert placed(Queue([launches("likes b", 50)], missing))[0] == "b"
    for steady, id in ((0.2, "a"), (2.0, "b")):
        tenancy = holding.Tenancy("a", recent=past, steady_seconds=steady)
        assert placed(Queue([launches("likes b")], missing, tenancy))[0] == id


def test_leases_grow_while_nothing_changes_and_nobody_waits():
    tenancy = holding.Tenancy()
    lengths = [placed(Queue([launches("likes a")], tenancy=tenancy))[1].seconds for _ in range(6)]
    assert lengths == sorted(lengths) and (lengths[0], lengths[-1]) == (
        holding.SHARED_SECONDS,
        holding.LONGEST_SECONDS,
    )
    assert (
        placed(Queue([launches("likes a")], tenancy=tenancy), True)[1].seconds
        == holding.SHARED_SECONDS
    )


@pytest.mark.parametrize(
    ("counts", "bound"),
    [
        ([("likes a", 100)] * 4, 3.0),
        ([("likes a", 100)] * 2, 5 / 3),
        ([("likes a", 300), *[("likes a", 30)] * 3], 3.0),
        ([("likes a", 100), ("likes b", 100)] * 2, 2.0),
    ],
)
def test_simulated_queues_end_near_the_bound(counts, bound):
    core, now, ends = scheduler(), 0.0, {}
    for name, count in counts:
        core.submit(Queue([launches(name, count)]), (), now)
    while True:
        for grant in core.decide(now):
            (first,) = grant.job.waiting
            each = TIMES[first.work.name][grant.device.id]
            done = min(first.repeats, max(int(holding.SHARED_SECONDS / each), 1))
            ends[grant.job] = now + done * each, first._replace(repeats=first.repeats - done)
        if not ends:
            break
        now, left = ends.pop(job := min(ends, key=lambda job: ends[job][0]))
        core.finish(job, now)
        if left.repeats:
            core.submit(Queue([left]), (), now)
    assert bound <= now + 1e-9 <= 1.1 * bound
