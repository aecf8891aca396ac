import concurrent.futures
import gc
import random
import threading

import numpy as np
import pytest
from support import KERNELS

import hetsched
from hetsched.errors import DriverError
from hetsched.history.summary import open_history
from hetsched.opencl.driver import Driver
from hetsched.runtime import convoy, express, launch, program


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Make "tiny" generous, so that a busy machine cannot send launches the ordinary way."""
    for module in (express, launch):
        monkeypatch.setattr(module, "TINY_SECONDS", 0.05)
        monkeypatch.setattr(module, "WATCH_SECONDS", 0.05)


def warm(kernel, *args, **options):
    for _ in range(4):
        kernel(*args, **options).result()


def test_tiny_launches_are_whole_futures_and_all_are_recorded(open_runtime):
    with open_runtime() as rt:
        bump, a = rt.program(KERNELS).bump, rt.zeros(4, np.uint32)
        warm(bump, (4,), None, a, device=rt.devices[0])
        jobs = []
        for i in range(500):
            jobs.append(bump((4,), None, a, device=rt.devices[0]))
            if i < 250:
                jobs[-1].result()
        assert sum("_condition" not in vars(job) for job in jobs[:250]) > 200
        assert len(concurrent.futures.wait(jobs).done) == 500 and a.get()[0] == 504
        called = []
        jobs[0].add_done_callback(called.append)
        assert called == jobs[:1] and not jobs[0].cancel() and jobs[0].exception() is None
        assert all(job.seconds > 0 and job.reason.startswith(rt.devices[0].id) for job in jobs)
    assert sum(shape.runs for shape in open_history().shapes()) == 504


def in_convoy(rt, launch):
    """Launch until three have joined one convoy, and return all the jobs."""
    jobs = []
    while rt._engine.convoy is None or len(rt._engine.convoy.members) < 3:
        jobs.append(launch())
        assert len(jobs) < 5000
    return jobs


def test_unread_launches_are_ordered_with_all_that_follows(rt, prog, monkeypatch, seed):
    monkeypatch.setattr(convoy, "GATHER_SECONDS", 1000)
    monkeypatch.setattr(convoy, "_PAUSE_LAUNCHES", 0)
    rng, a, b, count = random.Random(seed), rt.zeros(4, np.uint32), rt.zeros(4, np.uint32), 0
    here, there = rt.devices
    for _ in range(40):
        jobs = in_convoy(rt, lambda: prog.bump((4,), None, a, device=here))
        count += len(jobs)
        assert jobs[-1].running() and not jobs[-1].cancel()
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


def test_a_failure_among_unread_launches_reaches_the_later_ones(rt, prog, monkeypatch):
    def fail(driver, events, times):
        driver.finish()
        times.append(1e-6)
        raise DriverError("it broke", driver.device.id, job_specific=True)

    monkeypatch.setattr(convoy, "GATHER_SECONDS", 1000)
    a = rt.zeros(4, np.uint32)
    *_, first, second, third = in_convoy(rt, lambda: prog.bump((4,), None, a, device=rt.devices[0]))
    monkeypatch.setattr(Driver, "wait_for_all", fail)
    assert first.exception() is None and "it broke" in str(second.exception())
    assert third.exception() is second.exception()
    with pytest.raises(hetsched.DependencyError, match="it broke"):
        a.get()


def test_a_launch_that_turns_out_long_is_left_to_a_worker(rt, prog):
    y, rounds = rt.zeros(2, np.uint32), rt.array(np.uint32([1]))
    with rt.pinned():
        warm(prog.spin, (1,), None, y, rounds)
        rounds.fill(500_000_000)
        prog.bump((0,), None, rounds)
        prog.copy((1,), None, rt.empty(1, np.uint32), rounds).result()
        job = prog.spin((1,), None, y, rounds)
        assert job.running()
    assert y.get()[1] == 5 and job.done()


def test_checks_are_not_skipped(rt, prog):
    y, x = rt.zeros(4, np.uint32), rt.zeros(4, np.uint32)
    with rt.pinned():
        warm(prog.mix_in, (4,), None, y, x, 1)
        for args in ((y, x, -1), (y, x.view(np.float32), 1), (y, x)):
            with pytest.raises(hetsched.ArgumentError):
                prog.mix_in((4,), None, *args)
        rt.submit(lambda queue, x: 1 / 0, x).exception()
        with pytest.raises(hetsched.DependencyError):
            prog.mix_in((4,), None, y, x, 1).result()


def test_unread_launches_leave_nothing_behind(open_runtime):
    rt = open_runtime()
    bump, a = rt.program(KERNELS).bump, rt.zeros(4, np.uint32)
    for _ in range(100_000):
        bump((4,), None, a)
    assert a.get()[0] == 100_000
    gc.collect()
    kinds = (launch.Launch, program.JobFuture, launch.Event, threading.Condition)
    assert sum(type(thing) in kinds for thing in gc.get_objects()) < 500
