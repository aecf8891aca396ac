"""Workers that are killed. Each test has its own cluster, and need not wait for Dask's restarts."""

import asyncio
import concurrent.futures
import os
import signal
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
from support import PATIENCE

import hetsched
from hetsched.cluster import Executor

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def doubled(queue, x, pause=0.0):
    time.sleep(pause)
    return cl.array.to_device(queue, x).get() * 2


@pytest.fixture
def client(machine, monkeypatch):
    """Workers that replace these choose their devices themselves."""
    monkeypatch.setenv("HETSCHED_HOME", str(machine[1].parent))
    with loopback_client([machine[0][0]["id"], machine[0][-1]["id"]]) as (client, _):
        yield client


@pytest.fixture
def executor(client):
    with Executor(client) as executor:
        yield executor


def test_killing_a_worker_loses_no_result(executor, client):
    pids, ends = client.run(os.getpid), Counter()
    earlier = executor.submit(doubled, np.ones(2))
    earlier.result(PATIENCE)
    lost = client.scatter(np.ones(2), workers=[earlier.worker], hash=False)
    jobs = [executor.submit(doubled, np.full(2, i), 0.03) for i in range(30)]
    jobs += [executor.submit(doubled, earlier, 0.03) for _ in range(5)]
    for job in jobs:
        job.add_done_callback(lambda job: ends.update([job]))
    next(concurrent.futures.as_completed(jobs))
    os.kill(pids[earlier.worker], signal.SIGKILL)
    assert [job.result(PATIENCE)[0] for job in jobs] == [*range(0, 60, 2), *[4] * 5]
    with pytest.raises(hetsched.DependencyError, match="scatter"):
        executor.submit(doubled, lost).result(PATIENCE)
    executor.shutdown()
    assert ends == Counter(jobs)


def test_a_death_among_short_and_urgent_jobs_loses_none(executor, client):
    def short(queue, i):
        time.sleep(0.002)
        return i

    with Executor(client) as earlier:
        kept = earlier.submit(short, -1)
    assert list(executor.map(short, range(40))) == list(range(40))
    pid, jobs = client.run(os.getpid)[kept.worker], [executor.submit(short, i) for i in range(900)]
    jobs[20].result(PATIENCE)
    os.kill(pid, signal.SIGKILL)
    for i in range(900, 1400):
        jobs.append(executor.submit(short, i, priority=1))
        time.sleep(0.004)
    assert [job.result(PATIENCE) for job in jobs] == list(range(1400))
    assert executor.submit(short, kept).result(PATIENCE) == -1


def test_a_death_while_results_are_fetched_together_loses_none(executor, client, monkeypatch):
    """Dask joins the fetches that are made at one time, so giving one up must spare the rest."""
    gather, began, has_died = client._gather_remote, threading.Event(), threading.Event()

    async def gather_late(*args):
        began.set()
        while not has_died.is_set():
            await asyncio.sleep(0.05)
        return await gather(*args)

    pids = client.run(os.getpid)
    monkeypatch.setattr(client, "_gather_remote", gather_late)
    jobs = [executor.submit(doubled, np.full(2, i), 0.05) for i in range(8)]
    try:
        assert began.wait(PATIENCE)
        time.sleep(0.5)
        os.kill(pids[jobs[0].worker], signal.SIGKILL)
        time.sleep(1)
    finally:
        has_died.set()
    assert [job.result(PATIENCE)[0] for job in jobs] == [*range(0, 16, 2)]


def test_a_job_that_keeps_killing_workers_fails_alone(executor):
    killer = executor.submit(lambda queue: os._exit(1))
    others = [executor.submit(doubled, np.full(2, i), 0.02) for i in range(10)]
    with pytest.raises(hetsched.DeviceError, match="each time that a worker died"):
        killer.result(2 * PATIENCE)
    assert [job.result(PATIENCE)[0] for job in others] == [*range(0, 20, 2)]
