import asyncio
import concurrent.futures
import os
import queue
import sys
import threading
import time
from collections import Counter

import cloudpickle
import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from loopback import loopback_client
from support import KERNELS, PATIENCE, python

import hetsched
from hetsched.cluster import Executor

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.xdist_group("cluster")


def doubled(queue, x, pause=0.0):
    time.sleep(pause)
    return cl.array.to_device(queue, x).get() * 2


def by_worker(queue, slow_pid):
    time.sleep(0.2 if os.getpid() == slow_pid else 0.01)


def wait_for(queue, path):
    while not path.exists():
        time.sleep(0.01)


@pytest.fixture(scope="module")
def client(machine):
    ids = [device["id"] for device in machine[0]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HETSCHED_HOME", str(machine[1].parent))
        with loopback_client([ids[0], ids[-1]]) as (client, _):
            yield client


@pytest.fixture
def executor(client):
    with Executor(client) as executor:
        yield executor


def test_submit_and_map_return_values_and_errors(executor):
    x = np.arange(4, dtype=np.float32)
    job = executor.submit(doubled, x, pause=0.05)
    x[:] = -1
    assert list(job.result(PATIENCE)) == [0, 2, 4, 6]
    assert job.device_id and job.seconds >= 0.05 and job.worker in job.reason
    assert [y[0] for y in executor.map(doubled, (np.full(3, i) for i in range(30)))] == [
        *range(0, 60, 2)
    ]
    mixed = [executor.submit(lambda queue, n: 60 // n, n) for n in [*range(1, 99), 0, 1]]
    assert [job.result(PATIENCE) for job in mixed[:3] + mixed[-1:]] == [60, 30, 20, 60]
    failing = mixed[-2]
    assert isinstance(failing.exception(PATIENCE), ZeroDivisionError)
    with pytest.raises(hetsched.DependencyError, match="ZeroDivisionError"):
        executor.submit(doubled, failing).result(PATIENCE)
    with pytest.raises(hetsched.ArgumentError, match="cannot be sent"):
        executor.submit(doubled, threading.Lock())


def test_launches_return_new_arrays_and_chain(executor, client):
    program, y = executor.program(KERNELS), np.ones(64, np.float32)
    x = client.scatter(np.arange(64, dtype=np.float32), hash=False)
    first = program.saxpy((64,), None, y, x, 2.0)
    second = program.saxpy((64,), None, first, x, 1.0)
    assert np.array_equal(second.result(PATIENCE), 1 + 3 * np.arange(64))
    assert np.array_equal(first.result(), 1 + 2 * np.arange(64)) and (y == 1).all()
    local = executor.program("kernel void k(global int *a, local int *s) { *s = 7; *a = *s; }").k
    assert local((1,), None, np.zeros(1, np.int32), cl.LocalMemory(4)).result(PATIENCE) == [7]
    with pytest.raises(hetsched.ArgumentError, match="HETSCHED_DEVICES"):
        program.saxpy((64,), None, y, x, 2.0, device="pocl")
    with pytest.raises(hetsched.ArgumentError, match="float32"):
        program.saxpy((64,), None, y.astype(int), x, 2.0).result(PATIENCE)


def test_data_is_used_where_it_lies_and_is_left_unchanged(executor, client):
    def spoil(queue, x):
        x += 1
        return x

    for address in client.nthreads():
        data = client.scatter(np.zeros(1 << 21), workers=[address], hash=False)
        first = executor.submit(spoil, data)
        second = executor.submit(spoil, first)
        assert second.result(PATIENCE)[0] == 2 and first.worker == second.worker == address
        assert not data.result().any()


def test_a_job_cannot_change_the_parts_of_an_earlier_result(executor):
    def bump(queue, pair):
        pair[0][:] += 1
        return pair[0][0]

    pair = executor.submit(lambda queue: (np.zeros(4), np.zeros(4)))
    assert [executor.submit(bump, pair).result(PATIENCE) for _ in range(4)] == [1] * 4


@pytest.mark.parametrize("kind", [SystemExit, StopIteration, asyncio.CancelledError])
def test_any_exception_is_the_job_s_own(executor, client, kind):
    def fail(queue):
        raise kind

    workers = set(client.nthreads())
    assert type(executor.submit(fail).exception(PATIENCE)) is kind
    assert set(client.nthreads()) == workers


def test_a_callback_may_wait_for_another_job_or_exit(executor, tmp_path):
    got, gate = queue.SimpleQueue(), tmp_path / "gate"
    job = executor.submit(lambda q: wait_for(q, gate))
    job.add_done_callback(lambda _: sys.exit())
    job.add_done_callback(lambda _: got.put(executor.submit(lambda q: 7).result(PATIENCE)))
    gate.touch()
    assert got.get(timeout=PATIENCE) == 7


def test_the_faster_worker_gets_more_and_a_later_executor_knows_at_once(client, machine):
    (slow, pid), _ = client.run(os.getpid).items()
    with Executor(client) as executor:
        jobs = [executor.submit(by_worker, pid) for _ in range(40)]
    assert 0 < Counter(job.worker for job in jobs)[slow] <= 8
    client.run(
        lambda dask_worker: dask_worker.plugins["hetsched"].runtime._engine.broker.recorder._flush()
    )
    with Executor(client) as executor:
        job = executor.submit(by_worker, pid)
    assert "(history)" in job.reason and (job.worker != slow or len(machine[0]) == 1)


def test_cancelling_and_shutting_down(client, tmp_path):
    executor, gate = Executor(client), tmp_path / "gate"
    jobs = [executor.submit(wait_for, gate) for _ in range(6)]
    while sum(job.running() for job in jobs) < 1:
        time.sleep(0.01)
    executor.shutdown(wait=False, cancel_futures=True)
    gate.touch()
    assert not concurrent.futures.wait(jobs, PATIENCE).not_done
    assert 4 <= sum(job.cancelled() for job in jobs) <= 5
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(print)


def test_a_worker_of_another_version_is_skipped_and_with_none_jobs_fail(client):
    def claim(version):
        hetsched.__version__ = version

    client.run(claim, "0.0.0")
    try:
        with pytest.warns(hetsched.HetschedWarning, match="has hetsched 0.0.0"):
            executor = Executor(client, wait_seconds=0.2)
        with executor, pytest.raises(hetsched.DeviceError, match=r"no usable worker for 0\.2 s"):
            executor.submit(print).result(PATIENCE)
    finally:
        client.run(claim, hetsched.__version__)


def test_a_worker_without_a_device_is_skipped_and_closing_the_client_ends_its_jobs():
    with loopback_client(["nonesuch"]) as (client, _):
        with pytest.warns(hetsched.HetschedWarning, match="skipped.*nonesuch"):
            job = Executor(client).submit(print)
        client.close()
        assert "client was closed" in str(job.exception(PATIENCE))


def test_without_dask_the_error_says_how_to_install_it():
    code = "import sys, hetsched; sys.modules['distributed'] = None; hetsched.cluster.Executor(1)"
    assert "pip install 'hetsched[cluster]'" in python(code, check=False).stderr


def test_jobs_run_over_tls(machine):
    with (
        loopback_client([machine[0][0]["id"]], tls=True) as (client, (address,)),
        hetsched.cluster.Executor(client) as executor,
    ):
        job = executor.submit(lambda queue, x: x + 1, 1)
        assert job.result() == 2 and job.worker == address and address.startswith("tls://127.0.0.1")
