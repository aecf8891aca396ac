import asyncio
import concurrent.futures
import contextlib
import random
import sys
import threading
import time
from queue import SimpleQueue
from unittest import mock

import numpy as np
import pytest
from support import KERNELS, PATIENCE, blocked, python

import hetsched
from hetsched.execution.jobs.states import DONE
from hetsched.execution.jobs.tasks import Task
from hetsched.runtime.future import JobFuture


def zeros(n=4):
    return np.zeros(n, np.uint32)


def fail(queue, *arrays):
    raise ZeroDivisionError("on purpose")


def test_a_failure_reaches_its_dependants_and_nothing_else(rt, prog):
    a, b, c = (rt.zeros(4, np.uint32) for _ in range(3))
    failed = rt.submit(fail, a, c, readonly=[c])
    dependant, bystander = prog.copy((4,), None, b, a), prog.bump((4,), None, c)
    with pytest.raises(hetsched.DependencyError, match="on purpose") as caught:
        dependant.result()
    assert caught.value.__cause__ is failed.exception() and bystander.result() is None
    with pytest.raises(hetsched.DependencyError, match="Set or fill"):
        b.get()
    a.fill(3)
    assert a.get()[0] == 3 and c.get()[0] == 1


def test_a_numpy_output_stays_failed_until_the_failure_is_read(rt, prog):
    y = zeros()
    failed = rt.submit(fail, y[:2])
    concurrent.futures.wait([failed])
    prog.bump((2,), None, y[2:]).result()
    with pytest.raises(hetsched.DependencyError):
        prog.bump((4,), None, y).result()
    prog.bump((4,), None, y).result()
    assert y.tolist() == [1, 1, 2, 2]


def test_wait_and_close_raise_unread_failures_once(open_runtime):
    rt = open_runtime()
    rt.submit(fail).exception()
    rt.wait()
    for end in (rt.wait, rt.close):
        rt.submit(fail)
        with pytest.raises(ZeroDivisionError):
            end()
        end()


def test_cancelling_fails_dependants_and_keeps_the_order(rt, prog):
    a, y = rt.zeros(4, np.uint32), zeros()
    with blocked(rt):
        prog.bump((4,), None, y)
        assert prog.bump((4,), None, y).cancel()
        again = prog.bump((4,), None, y)
        cancelled, dependant = prog.bump((4,), None, a), prog.bump((4,), None, a)
        assert cancelled.cancel() and concurrent.futures.wait([cancelled], 0).done
        with pytest.raises(hetsched.DependencyError, match="was cancelled"):
            dependant.result(PATIENCE)
    again.result()
    assert y[0] == 2 and not again.cancel()


def test_callbacks_run_off_the_workers_and_may_submit_and_wait(open_runtime):
    rt, y, threads = open_runtime(), zeros(), []

    def follow_up(job):
        threads.append(threading.current_thread())
        rt.program(KERNELS).bump((4,), None, y, device=job.device).result()

    with blocked(rt):
        job = rt.submit(lambda queue: threading.current_thread())
        job.add_done_callback(lambda job: 1 / 0)
        job.add_done_callback(follow_up)
    rt.close()
    assert y[0] == 1 and threads[0] is not job.result()


def test_many_threads_submit_at_once(rt, prog):
    shared, own = rt.zeros(4, np.uint32), np.zeros((8, 4), np.uint32)

    def client(row):
        for _ in range(100):
            prog.bump((4,), None, shared)
            prog.bump((4,), None, row)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(client, own))
    rt.wait()
    assert shared.get()[0] == 800 and (own == 100).all()


def test_asyncio(prog):
    async def main(y):
        await asyncio.gather(*(asyncio.wrap_future(prog.bump((4,), None, y)) for _ in range(5)))
        return y[0]

    assert asyncio.run(main(zeros())) == 5


def test_use_after_close_is_an_error_and_the_threads_are_gone(open_runtime):
    before = set(threading.enumerate())
    with open_runtime() as rt:
        prog, a = rt.program(KERNELS), rt.zeros(4, np.uint32)
    assert set(threading.enumerate()) <= before
    for use in (
        a.get,
        rt.wait,
        lambda: prog.bump((4,), None, a),
        lambda: rt.empty(1),
        lambda: rt.submit(fail),
    ):
        with pytest.raises(hetsched.UsageError, match="closed"):
            use()


def test_a_policy_that_raises_fails_the_jobs_rather_than_hang(open_runtime):
    class Broken(hetsched.Policy):
        def choose(self, free):
            raise KeyError("policy bug")

    with pytest.raises(KeyError, match="policy bug"):
        open_runtime(policy=Broken).submit(lambda queue: 1).result(PATIENCE)


def test_a_copy_behind_a_long_kernel_does_not_stall_the_other_device(rt, prog):
    second, first = rt.devices  # llvmpipe cuts long loops short
    y, quick = rt.zeros(2, np.uint32), zeros()
    for device in rt.devices:
        prog.bump((4,), None, quick, device=device).result()
    long = prog.spin((1,), None, y, np.uint32([1_000_000_000]), device=first)
    prog.copy((2,), None, zeros(2), y, device=first)
    prog.bump((4,), None, quick, device=second).result()
    assert not long.done()


def test_waiting_does_not_burn_a_core(open_runtime):
    """The waiting caller must sleep: its CPU time is compared with the kernel's own."""
    import time

    rt = open_runtime()
    spin, device = rt.program(KERNELS).spin, rt.devices[1]  # llvmpipe cuts long loops short
    job = spin((1,), None, zeros(2), np.uint32([300_000_000]), device=device)
    before = time.thread_time()
    job.result()
    assert time.thread_time() - before < job.seconds / 4


PRELUDE = """
    import atexit, os, signal, sys, threading, time, numpy as np, pytest, hetsched, support
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be inherited as ignored
    atexit.register(lambda: print("at exit:", y[0], sum(job.cancelled() for job in jobs)))
    rt, y, jobs = hetsched.Runtime(), np.zeros(2, np.uint32), []
    prog = rt.program(support.KERNELS)
"""


def test_exit_finishes_pending_jobs_and_reports_unread_failures():
    result = python(
        PRELUDE
        + """
    rt.submit(lambda queue: time.sleep(0.3) or 1 / 0)
    jobs += [prog.bump((2,), None, y) for _ in range(50)]
    """
    )
    assert "at exit: 50 0" in result.stdout and "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("waiting", ["rt.wait()", "jobs[-1].result()", "time.sleep(60)"])
def test_ctrl_c_cancels_the_jobs_that_have_not_started(waiting):
    script = (
        PRELUDE
        + f"""
    def slow(queue, y):
        while len(jobs) < 10:
            time.sleep(0.01)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGINT)
        while not jobs[-1].cancelled():
            time.sleep(0.01)
        y[0] += 1
    jobs += [rt.submit(slow, y) for _ in range(10)]
    {waiting}
    """
    )
    result = python(script, check=False)
    assert "at exit: 1 9" in result.stdout and result.stderr.count("Traceback") == 1


@pytest.mark.parametrize("pause", [0, 0.012], ids=["at once", "after other threads had a turn"])
@pytest.mark.parametrize("managed", [True, False])
def test_ctrl_c_at_any_point_of_a_submission_leaves_a_working_runtime(open_runtime, managed, pause):
    rt, rng = open_runtime(), random.Random(0)
    recover = rt._engine.interrupt
    rt._engine.interrupt = lambda *task: time.sleep(pause) or recover(*task)
    bump = rt.program(KERNELS).bump
    bump((4,), None, zeros()).result()
    for _ in range(150):
        a, countdown = rt.zeros(4, np.uint32) if managed else zeros(), [rng.randrange(500)]

        def interrupt(frame, event, arg, countdown=countdown):
            # The interpreter takes a signal on entering a function, among other places.
            if "hetsched" in frame.f_code.co_filename and frame.f_code.co_name != "__del__":
                countdown[0] -= 1
                if countdown[0] == -1:
                    raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            for _ in range(8):
                bump((4,), None, a)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        bump((4,), None, y := zeros()).result(PATIENCE)
        assert y[0] == 1
        rt.wait()


@pytest.mark.parametrize("is_posted", [False, True])
def test_ctrl_c_as_a_build_is_asked_for_leaves_a_working_program(open_runtime, is_posted):
    rt = open_runtime()
    bump, device = rt.program(KERNELS).bump, rt.devices[0]
    builder = rt._engine.builders[device.id]

    def interrupt(*call, post=builder.post):
        if is_posted:
            post(*call)
        raise KeyboardInterrupt

    with mock.patch.object(builder, "post", interrupt), pytest.raises(KeyboardInterrupt):
        bump((4,), None, zeros(), device=device)
    bump((4,), None, y := zeros(), device=device).result(PATIENCE)
    assert y[0] == 1


def test_a_second_ctrl_c_during_the_recovery_loses_no_later_job(open_runtime):
    rt, gate = open_runtime(), threading.Event()
    engine, bump = rt._engine, rt.program(KERNELS).bump
    for device in rt.devices:
        bump((4,), None, zeros(), device=device).result()
    engine._host.worker.post(gate.wait)
    engine.interrupt()
    engine.interrupt()
    jobs = [bump((4,), None, zeros(1 << 20), device=device) for device in rt.devices * 2]
    gate.set()
    assert [job.exception(PATIENCE) for job in jobs] == [None] * 4


def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    result = python(
        PRELUDE
        + """
    a = rt.zeros(2, np.uint32)
    prog.bump((2,), None, a).result()
    gate = threading.Event()
    pending = rt.submit(lambda queue: gate.wait())
    if os.fork() == 0:
        launch = lambda: prog.bump((2,), None, y)
        for use in (launch, a.get, rt.wait, pending.result, hetsched.Runtime):
            with pytest.raises(hetsched.UsageError, match="spawn"):
                use()
        rt.close()
        sys.exit(0)
    assert os.wait()[1] == 0
    gate.set()
    prog.copy((2,), None, y, a)
    """
    )
    assert result.stdout.splitlines() == ["at exit: 0 0", "at exit: 1 0"]


@contextlib.contextmanager
def about_to_end(rt):
    """Two Futures of one task, as its launches have, and a call that takes it just to its end."""
    gate, has_ended, go_on = threading.Event(), threading.Event(), threading.Event()
    first, move = rt.submit(lambda queue: gate.wait(PATIENCE)), Task.move

    def move_and_pause(task, state):
        move(task, state)
        if task is first._task and state is DONE:
            has_ended.set()
            go_on.wait(PATIENCE)

    def end():
        gate.set()
        assert has_ended.wait(PATIENCE)

    with mock.patch.object(Task, "move", move_and_pause):
        try:
            yield first, JobFuture(rt._engine, first._task), end
        finally:
            gate.set()
            go_on.set()


def test_a_future_is_resolved_though_its_sibling_is_first_used_as_they_end(open_runtime):
    with about_to_end(open_runtime()) as (first, second, end):
        concurrent.futures.wait([first], 0)
        end()
        assert concurrent.futures.wait([second], 0).done
    assert concurrent.futures.wait([first], PATIENCE).done


def test_a_callback_added_as_its_job_ends_runs_outside_the_engine(open_runtime):
    threads = SimpleQueue()
    with about_to_end(open_runtime()) as (first, _, end):
        concurrent.futures.wait([first], 0)
        end()
        first.add_done_callback(lambda _: threads.put(threading.current_thread().name))
    assert threads.get(timeout=PATIENCE) == "hetsched-callbacks"


def test_a_callback_is_posted_while_another_thread_is_in_the_engine(open_runtime):
    """`wait` resolves Futures while it holds others' locks, which the engine may be waiting for."""
    engine, called = open_runtime()._engine, threading.Event()
    with engine.lock:
        threading.Thread(target=engine.call_back, args=[called.set]).start()
        assert called.wait(PATIENCE)


def test_ctrl_c_lets_no_later_write_overtake_one_that_another_thread_is_making(open_runtime):
    rt, began, later_ended = open_runtime(), threading.Event(), threading.Event()
    a = rt.zeros(4, np.uint32)
    note = a._storage.written_on_host

    def note_and_pause(region):
        note(region)
        if not began.is_set():
            began.set()
            later_ended.wait(0.3)

    with (
        mock.patch.object(a._storage, "written_on_host", note_and_pause),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        pool.submit(a.set, np.full(4, 1, np.uint32))
        assert began.wait(PATIENCE)
        rt._engine.interrupt()
        a.set(np.full(4, 2, np.uint32))
        rt.wait()
        later_ended.set()
    assert a.get()[0] == 2
