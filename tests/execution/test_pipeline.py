"""Launches that are queued on a device behind one another, and that nobody is watching."""

import concurrent.futures
import gc
import random
import threading
from itertools import pairwise
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest
from fake_gpu import with_fake_gpus
from support import KERNELS, PATIENCE, blocked, validated

import hetsched
from hetsched.core.policies.earliest_finish import EarliestFinish
from hetsched.execution.engine.validation import validate
from hetsched.execution.jobs.states import READY
from hetsched.execution.launches.launch import Launch
from hetsched.history.summary import open_history


def warm(kernel, *args, **options):
    for _ in range(5):
        kernel(*args, **options).result()


def test_tiny_launches_are_whole_futures_and_all_are_recorded(open_runtime):
    with open_runtime() as rt:
        bump, a, jobs = rt.program(KERNELS).bump, rt.zeros(4, np.uint32), []
        for i in range(500):
            jobs.append(bump((4,), None, a, device=rt.devices[0]))
            if i < 250:
                jobs[-1].result()
        assert len(concurrent.futures.wait(jobs).done) == 500 and a.get()[0] == 500
        called = []
        jobs[0].add_done_callback(called.append)
        assert called == jobs[:1] and not jobs[0].cancel() and jobs[0].exception() is None
        assert all(job.seconds > 0 and job.reason.startswith(rt.devices[0].id) for job in jobs)
    history = open_history()
    runs = [*history.runs(*history.sessions())]
    assert [run.job for run in runs] == [*range(1, 501)]
    assert all(b.after in ((), (a.job,)) and a.end <= b.start + 1e-9 for a, b in pairwise(runs))
    assert sum(shape.runs for shape in history.shapes()) == 500


def test_unread_launches_are_ordered_with_all_that_follows(rt, prog, seed):
    rng, a, b, count = random.Random(seed), rt.zeros(4, np.uint32), rt.zeros(4, np.uint32), 0
    here, there = rt.devices
    for _ in range(40):
        jobs = [prog.bump((4,), None, a, device=here) for _ in range(rng.randint(1, 30))]
        count += len(jobs)
        if (way := rng.randrange(5)) < 2:
            prog.copy((4,), None, b, a, device=(here, there)[way])
            jobs.append(prog.bump((4,), None, a, device=there))
            assert b.get()[0] == count
            count += 1
        elif way == 2:
            a.fill(count := 7)
        elif way == 3:
            rt.wait()
            assert all(job.done() for job in jobs)
        else:
            jobs[-1].result()
        assert a.get()[0] == count


def test_a_launch_that_turns_out_long_does_not_hold_up_its_caller(rt, prog):
    y, rounds = rt.zeros(2, np.uint32), rt.array(np.uint32([1]))
    with rt.pinned(rt.devices[1]):  # llvmpipe cuts long loops short
        warm(prog.spin, (1,), None, y, rounds)
        rounds.fill(1_000_000_000)
        prog.copy((1,), None, rt.empty(1, np.uint32), rounds).result()
        job = prog.spin((1,), None, y, rounds)
        assert job.running()
    assert y.get()[1] == 6 and job.done()


def test_a_repeated_launch_is_still_checked(rt, prog):
    y, x = rt.zeros(4, np.uint32), rt.zeros(4, np.uint32)
    with rt.pinned():
        warm(prog.mix_in, (4,), None, y, x, 1)
        for args in ((y, x, -1), (y, x, 1.0), (y, x.view(np.float32), 1), (y, x)):
            with pytest.raises(hetsched.ArgumentError):
                prog.mix_in((4,), None, *args)
        rt.submit(lambda queue, x: 1 / 0, x).exception()
        with pytest.raises(hetsched.DependencyError):
            prog.mix_in((4,), None, y, x, 1).result()


def test_a_repeated_launch_sees_a_scalar_that_was_changed_in_place(rt, prog):
    y, x, c, expected = rt.zeros(4, np.uint32), rt.zeros(4, np.uint32), np.zeros((), np.uint32), 0
    for c[...] in range(12):
        prog.mix_in((4,), None, y, x, c)
        expected = 3 * expected + int(c)
    assert y.get()[0] == expected


def test_unread_launches_leave_nothing_behind(open_runtime):
    rt = open_runtime()
    bump, a = rt.program(KERNELS).bump, rt.zeros(4, np.uint32)
    for _ in range(10_000):
        bump((4,), None, a)
    assert a.get()[0] == 10_000
    gc.collect()
    kinds = (Launch, hetsched.JobFuture, cl.Event, threading.Condition)
    assert sum(type(thing) in kinds for thing in gc.get_objects()) < 500


@pytest.mark.parametrize("budget", [0.0, 1.0])
def test_a_policy_is_asked_for_every_launch_beyond_its_budget(open_runtime, budget):
    class Counting(EarliestFinish):
        budget_seconds, choices = budget, 0

        def choose(self, free):
            choice = super().choose(free)
            Counting.choices += choice is not None
            return choice

    rt = open_runtime(policy=Counting)
    bump, a = rt.program(KERNELS).bump, rt.zeros(4, np.uint32)
    for _ in range(100):
        bump((4,), None, a, device=rt.devices[0]).result()
    assert Counting.choices < 10 if budget else Counting.choices == 100


def test_validation_notices_a_task_in_the_wrong_state(open_runtime):
    rt = open_runtime()
    with blocked(rt), rt._engine.lock:
        task = next(iter(rt._engine.pending.values()))
        state, task.state = task.state, READY
        with pytest.raises(AssertionError, match="has a place"):
            validate(rt._engine)
        task.state = state
        with pytest.raises(AssertionError, match="cannot go from ENQUEUED to READY"):
            task.move(READY)


@with_fake_gpus(launch_seconds=0.02)
def test_work_beyond_the_queues_depth_can_be_overtaken_and_cancelled(gpus):
    with validated(), hetsched.Runtime("gpu") as rt:
        bump, a, b = rt.program(KERNELS).bump, rt.zeros(4, np.uint32), rt.zeros(4, np.uint32)
        for array in (a, b):
            warm(bump, (4,), None, array)
        chain = [bump((4,), None, a) for _ in range(200)]
        urgent = bump((4,), None, b, priority=1)
        passed = sum(job.done() for job in chain)
        assert chain[-1].cancel()
        chain[-2].result(PATIENCE)
        assert urgent.ended < chain[passed + 20].started


@with_fake_gpus(launch_seconds=2e-4)
def test_a_failure_in_a_queue_reaches_the_launches_behind_it(gpus):
    with validated(), hetsched.Runtime("gpu") as rt:
        bump, a, b = rt.program(KERNELS).bump, rt.zeros(4, np.uint32), rt.zeros(4, np.uint32)
        warm(bump, (4,), None, a)
        gpus.fail_command = gpus.commands + 3
        jobs = [bump((4,), None, a) for _ in range(8)]
        errors = [job.exception(PATIENCE) for job in jobs]
        assert errors[:2] == [None, None] and isinstance(errors[2], hetsched.DeviceError)
        assert all(isinstance(error, hetsched.HetschedError) for error in errors[3:])
        with pytest.raises(hetsched.DependencyError):
            a.get()
        bump((4,), None, b)
        assert b.get()[0] == 1
    history = open_history()
    failed = [run for run in history.runs(*history.sessions()) if run.error]
    assert failed and str(errors[2]) in min(failed, key=lambda run: run.job).error


@with_fake_gpus(launch_seconds=2e-4)
def test_launches_that_join_one_while_it_is_collected_are_still_checked(gpus):
    with validated(), hetsched.Runtime("gpu") as rt:
        bump, a, engine = rt.program(KERNELS).bump, rt.zeros(4, np.uint32), rt._engine
        warm(bump, (4,), None, a)
        rt.wait()
        decide, settle, joined = Launch.takes_company, engine.settle, threading.Event()

        def decide_after_a_collection(launch, target):
            target.driver.finish()
            collector = threading.Thread(target=engine.pipelines[target.id].collect)
            collector.start()
            collector.join(0.1)
            return decide(launch, target)

        def settle_late(tasks):
            joined.wait(1)
            return settle(tasks)

        gpus.fail_command = gpus.commands + 2
        with mock.patch.object(engine, "settle", settle_late):
            with mock.patch.object(Launch, "takes_company", decide_after_a_collection):
                bump((4,), None, a)
            second = bump((4,), None, a)
            joined.set()
        assert isinstance(second.exception(PATIENCE), hetsched.DeviceError)


@with_fake_gpus()
def test_an_output_that_is_overwritten_whole_is_not_uploaded(gpus):
    card, n = gpus.cards[0], 1 << 16
    with validated(), hetsched.Runtime("gpu") as rt:
        copy, x = rt.program(KERNELS).copy, rt.array(np.arange(n, dtype=np.uint32))
        copy((n,), None, rt.empty(n, np.uint32), x).result()
        for make in (np.array, rt.array):
            for items, uploaded in ((n, 0), (n - 1, 4 * n)):
                y, before = make(np.full(n, 7, np.uint32)), card.uploaded
                copy((items,), None, y, x).result()
                assert card.uploaded - before == uploaded
                assert np.array_equal(np.asarray(y), [*range(items), 7][:n])
        before = card.uploaded
        copy((n,), None, y := np.arange(n, dtype=np.uint32), y).result()
        assert card.uploaded - before == 4 * n and y[-1] == n - 1
