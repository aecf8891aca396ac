"""Programs on cores and cards, through the real scheduler on a simulated clock."""

import heapq
import random

import pytest

from hetsched.core import sharing
from hetsched.core.jobs import Job
from hetsched.core.policies import BUILT_IN
from hetsched.core.scheduler import Scheduler
from hetsched.core.values import Demand, Device, Needs, Option, Work
from hetsched.predict.predictor import Predictor

CORES = tuple(range(4))
CPU = Device("cpu", "cpu", "cpu", frozenset(f"core {n}" for n in CORES), "cpu", cores=CORES)
CARDS = [
    Device(id, id, "gpu", frozenset([id]), id, model="card", global_mem_size=10) for id in "abc"
]


class Program(Job):
    in_order = True

    def __init__(self, id, seconds, on=CARDS, priority=0, name=None, **needs):
        super().__init__(id, priority)
        self.work, self.takes = Work(name or str(id), "program", 1), seconds
        needs = Needs(**{"among": CORES, "estimate": seconds} | needs)
        self.options = tuple(Option(device.id, needs=needs) for device in on)

    def demand(self):
        return Demand(self.work, self.options)


def run(jobs, arrivals=None, policy="throughput", predictor=None, clash=1.0):
    """Each job's start and place. No unit is ever given twice, and no card's memory."""
    predictor = predictor or Predictor([CPU, *CARDS])
    scheduler = Scheduler([CPU, *CARDS], BUILT_IN[policy], predictor)
    events = [((arrivals or {}).get(job.id, 0.0), True, job.id, job) for job in jobs]
    heapq.heapify(events)
    bookings, started = scheduler.packer.bookings, {}
    while events:
        now = events[0][0]
        while events and events[0][0] == now:
            _, arrives, _, job = heapq.heappop(events)
            if arrives:
                scheduler.submit(job, (), now)
                continue
            bookings.count_sharing(now)
            booking, seconds = bookings.of[job], now - started[job.id][0]
            predictor.observe(
                job.work, booking.device.key, *sharing.as_filed(booking, "", seconds, now)
            )
            scheduler.finish(job, now)
        for grant in (grants := scheduler.decide(now)):
            started[grant.job.id] = now, bookings.of[grant.job].place
        for grant in grants:
            factor = clash if len(bookings.on(grant.device)) > 1 else 1
            heapq.heappush(events, (now + grant.job.takes * factor, False, grant.job.id, grant.job))
        users = {}
        for booking in bookings.of.values():
            for unit in booking.place.units(scheduler.view.devices):
                users.setdefault(unit, []).append(booking.needs)
        for unit, needs in users.items():
            fits = all(own.shares for own in needs) and sum(own.memory for own in needs) <= 10
            assert len(needs) == 1 or (fits and "core" not in unit)
    assert len(started) == len(jobs) and not bookings.of and not bookings.holders
    return started


def test_single_core_programs_fill_the_cores():
    started = run([Program(id, 2, [CPU], cores=1) for id in range(8)])
    assert [started[id][0] for id in range(8)] == [0] * 4 + [2] * 4


@pytest.mark.parametrize("policy", ["throughput", "earliest-finish"])
def test_a_wide_job_has_a_reservation_and_only_short_ones_fill_in(policy):
    first, wide = Program(1, 10), Program(2, 5, cards=3)
    long, short = Program(3, 20), Program(4, 3)
    started = run([first, wide, long, short], {2: 1, 3: 2, 4: 2}, policy)
    assert [started[id][0] for id in (1, 2, 3, 4)] == [0, 10, 15, 2]
    assert sorted(started[2][1].cards) == ["a", "b", "c"]


def test_a_stream_of_small_programs_cannot_starve_one_that_needs_every_core():
    small = [Program(id, 3, [CPU], cores=1) for id in range(40) if id != 6]
    for whole in (Program(6, 1, [CPU]), Program(6, 1, [CPU], cores=4)):
        jobs = [Program(job.id, 3, [CPU], cores=1) for job in small]
        assert run([*jobs, whole], {id: id * 0.7 for id in range(40)})[6][0] < 8


def test_a_job_that_waits_for_a_card_leaves_the_cores_to_later_ones_and_priorities_hold():
    jobs = [*(Program(id, 5) for id in range(5)), Program(5, 50, [CPU], cores=2)]
    started = run([*jobs, Program(6, 5, cards=2, priority=1)])
    assert started[5][0] == started[6][0] == 0
    assert sorted(started[id][0] for id in range(5)) == [0, 5, 5, 5, 10]


def test_a_cards_job_keeps_others_off_its_busy_cores_and_never_waits_for_them():
    jobs = [Program(id, 5, busy_cores=2) for id in range(3)]
    started = run([*jobs, Program(3, 1, [CPU], cores=1)], {3: 1})
    assert [started[id][0] for id in range(4)] == [0, 0, 0, 5]


@pytest.mark.parametrize(("clash", "goes_on"), [(1.2, True), (2.5, False)])
def test_sharing_goes_on_only_where_it_has_paid(clash, goes_on):
    predictor, together = Predictor([CPU, *CARDS]), []
    for _ in range(4):
        pair = [Program(id, 4, CARDS[:1], name="p", shares=True, memory=5) for id in range(2)]
        together.append(run(pair, predictor=predictor, clash=clash)[1][0] == 0)
    assert together == [True, False, goes_on, goes_on]


def test_a_card_is_shared_only_while_the_memory_fits():
    jobs = [Program(id, 4, CARDS[:1], shares=True, memory=4) for id in range(3)]
    assert [start for start, _ in run(jobs).values()] == [0, 0, 4]


@pytest.mark.parametrize("seed", range(30))
def test_any_mixture_ends_and_nothing_is_held_twice(seed):
    rng = random.Random(seed)
    kinds = [
        {},
        {"on": [CPU]},
        {"on": [CPU, *CARDS]},
        {"cards": 2},
        {"cards": 3, "cores": 2},
        {"on": [CPU], "cores": 1},
        {"on": [CPU], "cores": 3},
        {"shares": True, "memory": 4},
        {"shares": True, "memory": 7, "cores": 1},
        {"busy_cores": 2},
    ]
    jobs = [
        Program(
            id,
            rng.uniform(1, 20),
            priority=rng.choice([0, 0, 0, 1]),
            name=str(rng.randrange(8)),
            **rng.choice(kinds) | {"estimate": rng.choice([0, 2, 30])},
        )
        for id in range(60)
    ]
    started = run(
        jobs, {id: rng.uniform(0, 100) for id in range(60)}, rng.choice(["throughput", "dmda"])
    )
    for job in jobs:
        needs, place = job.options[0].needs, started[job.id][1]
        assert not needs.cores or len(place.cores) == needs.cores
        assert len(set(place.cards)) in (0, needs.cards)


def test_a_job_that_is_owed_its_turn_goes_before_earlier_ones():
    scheduler = Scheduler([CPU], BUILT_IN["throughput"], Predictor([CPU]))
    jobs = [Program(id, 1, [CPU], name="same", cores=4) for id in range(5)]
    for job in jobs:
        scheduler.submit(job, (), 0.0)
    scheduler.favoured = jobs[3]
    assert [grant.job for grant in scheduler.decide(0.0)] == [jobs[3]]


@pytest.mark.parametrize("needs", [{"on": CARDS[:1]}, {"on": [CPU], "cores": 4}, {"cards": 3}])
def test_short_programs_pass_a_long_one_except_under_fifo(needs):
    arrivals = {1: 1, 2: 1, 3: 1}
    for policy, order in (("throughput", [0, 2, 3, 1]), ("fifo", [0, 1, 2, 3])):
        jobs = [Program(id, seconds, **needs) for id, seconds in enumerate([4, 50, 5, 5])]
        assert list(run(jobs, arrivals, policy)) == order


def test_a_batch_on_cores_starts_its_longest_program_at_once():
    jobs = [Program(id, 1 if id < 30 else 10, [CPU], cores=1) for id in range(31)]
    assert run(jobs)[30][0] == 0
