import json
import random
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
from daemon_support import until
from support import KERNELS, PATIENCE, blocked, cli, python

import hetsched
from hetsched.history.store import Store
from hetsched.replay import replay


def test_a_runtime_joins_takes_the_daemons_devices_and_its_work_can_be_replayed(daemon, home):
    code = """
        import hetsched, numpy as np, support
        with hetsched.Runtime() as rt:
            a = rt.zeros(64, np.uint32)
            jobs = [rt.program(support.KERNELS).bump(64, None, a) for _ in range(1500)]
            print(a.get()[0], "daemon" in jobs[0].reason, *(d.cores for d in rt.devices))"""
    expected = " ".join(str(tuple(device["cores"])) for device in daemon.status()["devices"])
    for _ in range(2):
        assert python(code).stdout == f"1500 True {expected}\n"
    until(lambda: daemon.status()["finished_jobs"] == 3000)
    daemon.stop()
    (session,) = Store(home).sessions()
    assert len({run.owner for run in Store(home).runs(session)}) == 2
    assert replay(policies="throughput").jobs == 3000


def test_a_job_waits_for_a_device_that_another_process_holds(daemon, connect, open_runtime):
    other, rt = connect(), open_runtime()
    other.ask(1, rt.devices[0].id)
    other.read()
    job, doomed = (rt.submit(lambda queue: 7, device=rt.devices[0]) for _ in range(2))
    until(lambda: daemon.status()["waiting_jobs"] == 2)
    assert doomed.cancel() and not job.done()
    other.send("release", id=1)
    assert job.result(PATIENCE) == 7
    until(lambda: not daemon.running() and not daemon.status()["waiting_jobs"])


def test_a_stream_of_tiny_launches_lets_others_in(daemon, connect, open_runtime):
    other, rt = connect(), open_runtime()
    kernel, a = rt.program(KERNELS).bump, rt.zeros(8, np.uint32)
    for _ in range(300):
        kernel(8, None, a, device=rt.devices[0]).result()
    other.ask(1, rt.devices[0].id)

    def take_a_turn():
        other.read()
        other.send("release", id=1)

    thread = threading.Thread(target=take_a_turn)
    thread.start()
    count = 300
    while thread.is_alive():
        kernel(8, None, a, device=rt.devices[0])
        count += 1
    assert a.get()[0] == count


@pytest.mark.filterwarnings("ignore::hetsched.HetschedWarning")
def test_when_the_daemon_dies_nothing_is_lost_and_running_jobs_are_declared_again(
    daemon, open_runtime
):
    rt, ran = open_runtime(), []
    with pytest.warns(hetsched.HetschedWarning, match="Scheduling alone") as caught:
        with blocked(rt, devices=rt.devices[:1]):
            jobs = [
                rt.submit(lambda _, i: ran.append(i), i, device=rt.devices[0]) for i in range(20)
            ]
            for _ in range(2):
                daemon.stop(signal.SIGKILL)
                assert rt.submit(lambda _: 1, device=rt.devices[1]).result(PATIENCE) == 1
                daemon.start()
                until(lambda: daemon.status()["waiting_jobs"] == 20)
                assert [job["name"] for job in daemon.running()] == ["hold"]
        rt.wait()
    assert sorted(ran) == list(range(20)) and len(caught) == 1
    assert all("daemon" in job.reason or "last grant" in job.reason for job in jobs)


def test_ctrl_c_in_the_middle_of_a_release_keeps_no_device_from_others(daemon, open_runtime):
    rt = open_runtime()
    engine, device = rt._engine, rt.devices[0]
    with blocked(rt, devices=[device]), engine.lock:
        cut_short = mock.patch.object(engine.broker, "resident", side_effect=KeyboardInterrupt)
        with cut_short, pytest.raises(KeyboardInterrupt):
            engine.broker._release(device.id)
        engine.interrupt()
    until(lambda: not daemon.running())
    assert rt.submit(lambda _: 1, device=device).result(PATIENCE) == 1


def test_a_hung_daemon_is_given_up_and_joined_again(daemon, open_runtime):
    rt = open_runtime()
    with daemon.paused(), pytest.warns(hetsched.HetschedWarning, match="does not answer"):
        job = rt.submit(lambda _: 1)
        assert job.result(PATIENCE) == 1 and "daemon" not in job.reason

    def joined():
        job = rt.submit(lambda _: time.sleep(0.01))
        return job.result() or "daemon" in job.reason

    until(joined)
    until(lambda: not daemon.running())


@pytest.mark.parametrize("shared", [False, True])
def test_a_lease_places_a_block_and_learns_its_time(idle_daemon, open_runtime, shared):
    import pyopencl as cl
    import pyopencl.array

    if shared:
        idle_daemon.start()
    rt, contexts = open_runtime(), []

    @hetsched.per_context
    def bump(context):
        contexts.append(context)
        return cl.Kernel(cl.Program(context, KERNELS).build(["-w"]), "bump")

    for device in rt.devices * 2:
        with hetsched.lease("bump", size=8, device=device) as queue:
            a = cl.array.zeros(queue, 8, np.uint32)
            bump(queue)(queue, (8,), None, a.data)
            assert a.get()[0] == 1
            assert rt.submit(lambda inner: inner is queue).result()
            with hetsched.lease("inner") as inner:
                assert inner is queue
            assert not shared or [job["name"] for job in idle_daemon.running()] == ["bump"]
    with pytest.raises(ZeroDivisionError), hetsched.lease("bump", size=8):
        raise ZeroDivisionError
    assert len(contexts) == 2
    rt.close()
    idle_daemon.stop()
    assert (
        sum(s["runs"] for s in json.loads(cli("history", "show", "bump", "--json").stdout)["sizes"])
        == 4
    )


def test_a_lease_needs_no_runtime_and_one_made_inside_it_stays_on_its_device(daemon):
    code = """
        import hetsched
        with hetsched.lease("x") as queue, hetsched.Runtime() as rt:
            print(len(rt.devices), rt.submit(lambda inner: inner is queue).result())"""
    assert python(code).stdout == "1 True\n"


def test_clients_and_the_daemon_killed_at_random(idle_daemon, home):
    import chaos

    outcome = chaos.run(idle_daemon, clients=12, jobs=25, restarts=2, rng=random.Random(0))
    assert outcome.killed and outcome.survivors
    assert (outcome.lost, outcome.repeated, outcome.leaked, outcome.history) == (0, 0, 0, "ok")


def test_another_runtime_used_inside_a_lease_does_not_wait_for_it(daemon, open_runtime):
    first, _ = open_runtime(), open_runtime()
    with hetsched.lease("outer", device=first.devices[0]):
        assert first.submit(lambda _: 5, device=first.devices[0]).result(PATIENCE) == 5
