"""Many clients at once, while some of them and the daemon are killed.

Each client is a process with the real broker. Its jobs only sleep, so that hundreds fit.
"""

import contextlib
import multiprocessing
import os
import queue
import signal
import sqlite3
import threading
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from daemon_support import until

from hetsched.broker.connection import Connection
from hetsched.broker.link import Link
from hetsched.broker.shared import SharedBroker
from hetsched.core.jobs import Job
from hetsched.core.records import Run
from hetsched.core.values import Demand, Option, Work


class Outcome(NamedTuple):
    killed: int
    survivors: int
    lost: int
    repeated: int
    leaked: int
    history: str


class Nap(Job):
    def demand(self):
        return Demand(self.work, self.options)


def client(folder, devices, count, log):
    warnings.simplefilter("ignore")
    lock, grants = threading.RLock(), queue.SimpleQueue()
    broker = SharedBroker(devices, "throughput", folder, [], Link(folder))

    def tell(granted):
        for grant in granted:
            grants.put(grant)

    broker.start(lock, lambda: tell(broker.wake()))
    while not (folder / "go").exists():
        time.sleep(0.1)
    jobs = [Nap(i) for i in range(count)]
    with lock:
        for job in jobs:
            job.work, job.options = (
                Work("nap", "nap", 1 + job.id % 3),
                tuple(Option(d.id) for d in devices),
            )
            tell(broker.request(job, jobs[job.id - 1 : job.id] * (job.id % 2), time.perf_counter()))
    with log.open("w", buffering=1) as out:
        for _ in jobs:
            grant = grants.get()
            time.sleep(seconds := 0.004 * grant.job.work.items)
            print(grant.job.id, file=out)
            start, now = grant.time - broker.epoch, time.perf_counter()
            times = (start, start, now - broker.epoch, seconds, 0.0, 0.0)
            run = Run(
                grant.job.id, grant.job.work, grant.device.key, "", *times, 0, 0.0, 0, (), (), ()
            )
            with lock:
                tell(broker.release(grant.job, now, run))
    broker.close()


def run(daemon, clients, jobs, restarts, rng):
    if daemon.process is None:
        daemon.start()
    folder = daemon.address.host_folder
    with contextlib.closing(Connection(daemon.address, "", 10)) as connection:
        devices = connection.welcome.devices
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hetsched.broker.shared", "pytest"])
    logs = [Path(folder, f"client-{i}.log") for i in range(clients)]
    processes = [
        context.Process(target=client, args=(folder, devices, jobs, log), daemon=True)
        for log in logs
    ]
    (folder / "go").unlink(missing_ok=True)
    for process in processes:
        process.start()
    until(lambda: len(daemon.status()["clients"]) == clients)
    (folder / "go").touch()
    victims = rng.sample(processes, clients // 4)
    events = [*victims, *[None] * restarts]
    rng.shuffle(events)
    for process in events:
        time.sleep(rng.uniform(0, 0.1))
        if process is None:
            daemon.stop(signal.SIGKILL)
            daemon.start()
        elif process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
    for process in processes:
        process.join(300)
    ran = [
        log.read_text().split() for log, p in zip(logs, processes, strict=True) if p not in victims
    ]
    until(lambda: not daemon.status()["clients"])
    with contextlib.closing(sqlite3.connect(folder / "history.sqlite", timeout=30)) as db:
        (history,) = db.execute("PRAGMA integrity_check").fetchone()
    return Outcome(
        killed=sum(process.exitcode == -signal.SIGKILL for process in victims),
        survivors=len(ran),
        lost=sum(jobs - len(set(ids)) for ids in ran),
        repeated=sum(len(ids) - len(set(ids)) for ids in ran),
        leaked=len(daemon.running()) + daemon.status()["waiting_jobs"],
        history=history,
    )
