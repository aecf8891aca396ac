"""Pieces and the choice to split, on a simulated clock."""

import heapq
import random

import pytest
from support import TableJob, TablePricer, device

from hetsched.core.division import Division, Terms
from hetsched.core.splitting import Splitter
from hetsched.replay import replay

GROUPS = 1000


def play(speeds, cost, believed=None, slows_at=None, untried=()):
    """Return the end, the ideal one, and each device's pieces. `cost(g)` is a group's work."""
    total = sum(map(cost, range(GROUPS)))
    terms = Terms(GROUPS, dict.fromkeys(speeds, 1), dict.fromkeys(speeds, 0.0))
    shares = dict.fromkeys(speeds, GROUPS // len(speeds))
    shares["a"] += GROUPS % len(speeds)
    seconds = {id: total / speed for id, speed in (believed or speeds).items()}
    division = Division(terms, shares, seconds, 1e-5)
    division.untried = set(untried)
    events, pieces, end = [(0.0, id, None, 0.0) for id in speeds], {id: [] for id in speeds}, 0.0
    while events:
        now, id, piece, took = heapq.heappop(events)
        if piece:
            division.done(id, piece, took)
            end = now
        if (piece := division.take(id, now)) is not None:
            is_slow = id == "a" and slows_at is not None and now >= slows_at
            took = sum(map(cost, piece)) / speeds[id] * (5 if is_slow else 1)
            pieces[id].append(piece)
            heapq.heappush(events, (now + took, id, piece, took))
    assert sorted(g for own in pieces.values() for piece in own for g in piece) == [*range(GROUPS)]
    return end, total / sum(speeds.values()), pieces


SHAPES = {
    "even": lambda g: 1.0,
    "triangle": lambda g: g / 500 + 0.01,
    "hill": lambda g: 0.02 + 3 * (250 < g < 550),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_devices_end_together_whatever_was_predicted(shape, seed):
    rng = random.Random(seed)
    for _ in range(30):
        speeds = {id: 3000 * rng.uniform(1, 3) for id in "abcd"[: rng.randint(2, 4)]}
        believed = {id: speed * rng.uniform(0.3, 3) for id, speed in speeds.items()}
        end, ideal, _ = play(speeds, SHAPES[shape], believed)
        assert ideal <= end * 1.0001 and end < (1.6 if shape == "hill" else 1.15) * ideal


def test_a_device_that_slows_down_is_relieved():
    end, _, _ = play({"a": 5000, "b": 5000}, SHAPES["even"], slows_at=0.03)
    assert end < 1.1 * (0.03 + 700 / 6000)


def test_an_untried_device_gets_a_small_piece_first():
    end, ideal, pieces = play(
        {"a": 50, "b": 1000}, SHAPES["even"], {"a": 1000, "b": 1000}, None, "a"
    )
    assert len(pieces["a"][0]) <= GROUPS / 128 and end < 1.1 * ideal


def test_two_devices_each_work_on_one_run_of_groups():
    pieces = play({"a": 1000, "b": 3000}, SHAPES["triangle"])[2]
    assert max(piece.stop for piece in pieces["a"]) == min(piece.start for piece in pieces["b"])


@pytest.fixture
def table(tmp_path):
    def write(*jobs):
        rows = [
            f"{name},{i + 1},{device},{device},{seconds}"
            for i, (name, *times) in enumerate(jobs)
            for device, seconds in zip(("cpu", "gpu"), times, strict=True)
        ]
        (path := tmp_path / "times.csv").write_text(
            "\n".join(["kernel,size,device,device_kind,seconds", *rows])
        )
        return path

    return write


def test_a_table_stays_whole_unless_it_is_said_to_divide(table):
    path = table(("k", 2.0, 1.0))
    whole, split = (replay(path, oracle=True, split=split) for split in (False, True))
    assert whole["throughput"].makespan == whole.bound == 1.0
    assert (
        split.bound == pytest.approx(2 / 3) == pytest.approx(split["throughput"].makespan, rel=0.01)
    )
    assert split["preferred"].makespan == 1.0
    assert sum(entry.share for entry in split["throughput"].schedule) == 1.0
    assert split["throughput"].mean_turnaround == split["throughput"].makespan


def test_in_a_full_queue_only_the_last_job_is_divided(table):
    path = table(*[("a", 1.0, 3.0)] * 4, *[("b", 3.0, 1.0)] * 4, ("c", 1.0, 1.0))
    result = replay(path, oracle=True, split=True)["throughput"]
    assert len({entry.work for entry in result.schedule if entry.share < 1}) == 1
    assert result.makespan < 4.8


def test_learning_from_nothing_with_pieces_runs_every_job_once(table, seed):
    rng = random.Random(seed)
    path = table(*[(f"k{i % 5}", rng.uniform(0.01, 2), rng.uniform(0.01, 2)) for i in range(12)])
    for rate in (None, 2.0):
        how = {"batch": 40, "rate": rate, "seed": seed, "devices": "cpu,gpu,gpu", "split": True}
        for result in replay(path, policies="throughput,turnaround", **how).policies:
            assert sum(entry.share for entry in result.schedule) == pytest.approx(40)
            assert sum(entry.is_last for entry in result.schedule) == 40
            assert result.ratio_to_bound >= 1


def test_splits_that_do_not_pay_are_given_up_and_tried_again_later():
    devices, job = {id: device(id) for id in "ab"}, TableJob(1, {"a": 1.0, "b": 1.0})
    demand = job.demand()
    job.work, job.piece_seconds, job.piece_options = demand.work, 1e-4, lambda: demand.options
    job.terms = lambda ids, _: Terms(GROUPS, dict.fromkeys(ids, 1), dict.fromkeys(ids, 0.0))
    costs = {o.device: TablePricer().price(job.work, devices[o.device], o) for o in demand.options}

    def splits(seconds):
        splitter, made = Splitter(devices, lambda _: costs), []
        for launch in range(300):
            if (split := splitter.plan(job, "a", 0.0, lambda _: 0.0)) is not None:
                splitter.learn(job, split, seconds(launch))
                made.append(launch)
        return made

    assert len(splits(lambda launch: 3.0 if launch % 10 > 7 else 0.6)) == 300
    assert 8 < len(splits(lambda launch: 1.5)) < 12
