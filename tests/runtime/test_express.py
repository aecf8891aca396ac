import concurrent.futures
import gc
import threading

import numpy as np
import pytest
from support import KERNELS

import hetsched
from hetsched.history.summary import open_history
from hetsched.runtime import express, launch, program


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
        jobs = [bump((4,), None, a, device=rt.devices[0]) for _ in range(500)]
        assert sum("_condition" not in vars(job) for job in jobs) > 400
        assert len(concurrent.futures.wait(jobs).done) == 500 and a.get()[0] == 504
        called = []
        jobs[0].add_done_callback(called.append)
        assert called == jobs[:1] and not jobs[0].cancel() and jobs[0].exception() is None
        assert jobs[0].seconds > 0 and jobs[0].reason.startswith(rt.devices[0].id)
    assert sum(shape.runs for shape in open_history().shapes()) == 504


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
