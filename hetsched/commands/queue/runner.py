"""The runner: a process of the user's own that gets the queue's jobs their devices.

All that matters is in the queue's file, so a new runner takes up where the last one was killed.
"""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import ChainMap
from functools import lru_cache
from pathlib import Path
from time import perf_counter

from hetsched import titles
from hetsched.broker.address import Address
from hetsched.child import module_command
from hetsched.commands import per_launch
from hetsched.commands.broker import CommandBroker
from hetsched.commands.confinement import confined
from hetsched.commands.identity import Command
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.platform_setup import platform_variables
from hetsched.commands.queue import jobs
from hetsched.commands.queue.files import QueueFiles, living_pid
from hetsched.commands.queue.forecast import Pending, forecast, pinned
from hetsched.commands.queue.keeper import Order
from hetsched.core.jobs import Grant
from hetsched.core.policies import BUILT_IN
from hetsched.core.values import Demand
from hetsched.daemon import control
from hetsched.errors import HetschedError
from hetsched.history.jobs import DONE, FAILED, RUNNING, UNFINISHED, WAITING, Entry
from hetsched.home import host_folder, write_atomically

PLANNED_JOBS = 256
"""The scheduler sees so many at once, as many as its policy does. The most urgent come first."""
IDLE_SECONDS = 30.0
"""Then it ends. The next command starts another, which takes a second or two."""
_PATROL_SECONDS = 1.0
_FORECAST_SHARE = 0.05
"""Of its time, at most."""


class _Job(CommandJob):
    in_order = True
    entry: Entry
    keeper: str | None = None
    """The mark of the process that this runner started for it."""
    submitted = False

    def demand(self) -> Demand:
        return pinned(super().demand(), self.device) if self.device else super().demand()


class Runner:
    def __init__(self, files: QueueFiles) -> None:
        self._files, self._store = files, files.store
        self._member = Membership("runner")
        self._broker = CommandBroker(self._member, self._member.select("all"))
        self._environment = lru_cache(64)(self._store.environment)
        self._entries: dict[int, Entry] = {}
        """The unfinished ones."""
        self._failed: set[int] = set()
        self._revision = 0
        self._jobs: dict[int, _Job] = {}
        """Those whose commands have been read."""
        self._forker = _start_forker()
        self._news = threading.Event()
        self._forecast_at = 0.0
        self._forecast_pause = 0.0

    def run(self, idle_seconds: float) -> None:
        broker, patrol_at, busy_at = self._broker, 0.0, perf_counter()
        self._files.bell.unlink(missing_ok=True)
        os.mkfifo(self._files.bell, 0o600)
        threading.Thread(
            target=self._listen, args=[os.open(self._files.bell, os.O_RDWR)], daemon=True
        ).start()
        jobs.fail_orphans(self._files)
        self._read_changes()
        self._admit(RUNNING)  # before the daemon is joined, so that it is told of them
        broker.wake()
        broker.start(broker.lock, self._news.set)
        file = self._file_identity()
        with contextlib.closing(broker):
            while (
                now := perf_counter()
            ) < busy_at + idle_seconds and self._file_identity() == file:
                self._news.clear()
                if now >= patrol_at:
                    jobs.fail_orphans(self._files)
                with broker.lock:
                    self._step(now >= patrol_at)
                patrol_at = now + _PATROL_SECONDS if now >= patrol_at else patrol_at
                busy_at = now if self._entries else busy_at
                wake_at = min(patrol_at, broker.wake_at or math.inf, self._forecast_at)
                self._news.wait(wake_at - perf_counter())
        self._forker.communicate()

    def _file_identity(self) -> int | None:
        """Changes when the queue is removed or moved aside."""
        with contextlib.suppress(OSError):
            return self._store.path.stat().st_ino
        return None

    def _listen(self, bell: int) -> None:
        while os.read(bell, 4096):
            self._news.set()

    def _step(self, patrolling: bool) -> None:
        ended = [
            job
            for job in self._jobs.values()
            if patrolling and job.keeper is not None and not (job.keeper and living_pid(job.keeper))
        ]
        grants = self._read_changes()
        for job in ended:
            if job.id in self._jobs and job.entry.state == WAITING:
                self._fail(
                    job.entry, f"Its keeper ended before it began. See {self._files.runner_log}."
                )
        self._start_all(grants)
        self._admit(RUNNING)
        self._admit(WAITING)
        self._start_all(self._broker.wake())
        if perf_counter() >= self._forecast_at:
            began = perf_counter()
            holds = self._write_forecast()
            self._forecast_pause = began + (perf_counter() - began) / _FORECAST_SHARE
            self._forecast_at = max(self._forecast_pause, began + max(holds, _PATROL_SECONDS))

    # The queue's file

    def _read_changes(self) -> list[Grant]:
        grants = []
        for entry in self._store.entries(since=self._revision):
            self._revision = max(self._revision, entry.revision)
            self._forecast_at = max(self._forecast_pause, perf_counter())
            self._entries.pop(entry.id, None)
            self._failed.discard(entry.id)
            if entry.state in UNFINISHED:
                self._entries[entry.id] = entry
            elif entry.state != DONE:
                self._failed.add(entry.id)
            if (job := self._jobs.get(entry.id)) is None:
                continue
            if entry.state not in UNFINISHED or entry.attempt != job.entry.attempt:
                grants += self._conclude(job, entry)
            elif entry.state == RUNNING and job.keeper is None and job.grant is None:
                self._conclude(job, entry)  # an earlier runner's keeper has only now claimed it
            job.entry = entry
        return grants

    def _conclude(self, job: _Job, entry: Entry) -> list[Grant]:
        del self._jobs[job.id]
        job.cancelled = job.grant is None or entry.exit_status is None or entry.device != job.device
        if job.cancelled:
            self._broker.withdraw(job)
            return []
        job.status, job.seconds = entry.exit_status, (entry.ended or 0.0) - (entry.started or 0.0)
        job.launches_by_device = None if entry.launches is None else {job.device: entry.launches}
        timed_out = job.seconds >= (entry.request.timeout or math.inf)
        return self._broker.conclude(job, bool(entry.cancelling) or timed_out)

    def _fail(self, entry: Entry, reason: str, status: int | None = None) -> None:
        ending = {"ended": time.time(), "reason": reason, "exit_status": status}
        self._store.change([(entry.id, entry.attempt)], [WAITING], state=FAILED, **ending)
        self._failed.add(entry.id)
        self._entries.pop(entry.id, None)
        self._news.set()

    # Getting devices

    def _in_order(self, state: str) -> list[Entry]:
        entries = (entry for entry in self._entries.values() if entry.state == state)
        return sorted(
            entries, key=lambda e: (-e.request.priority, e.request.deadline or math.inf, e.id)
        )

    def _read(self, entry: Entry) -> _Job:
        request = entry.request
        environment = ChainMap(dict(request.variables), self._environment(entry.environment))
        job = _Job(
            Command(request.argv, request.size, environment, Path(request.folder)),
            request.priority,
            request.memory,
        )
        job.id, job.entry, job.label, job.text = (
            entry.id,
            entry,
            f"#{entry.id}: ",
            jobs.title(entry),
        )
        titles.keep(self._files.host_folder, [job.text])
        if request.deadline is not None:
            job.deadline = request.deadline - time.time() + perf_counter()
        if entry.state == RUNNING:
            job.token, job.device = entry.token, entry.device or ""
        self._broker.prepare(job, self._member.select(request.devices or "all"))
        return job

    def _admit(self, state: str) -> None:
        room = per_launch.programs_at_once(self._member.devices)
        room -= sum(job.submitted and job.entry.request.per_launch for job in self._jobs.values())
        planned = 0
        for entry in self._in_order(state):
            request, job = entry.request, self._jobs.get(entry.id)
            if state == WAITING and (failed := self._failed.intersection(request.after)):
                self._fail(entry, f"Job {min(failed)}, which it comes after, did not succeed.")
                continue
            if state == WAITING and any(id in self._entries for id in request.after):
                continue
            planned += not request.per_launch
            full = room <= 0 if request.per_launch else planned > PLANNED_JOBS
            if (job and job.submitted) or (full and state == WAITING):
                continue
            if job is not None:  # it was read for the forecast, before its inputs were made
                self._broker.withdraw(self._jobs.pop(entry.id))
            try:
                job = self._jobs[entry.id] = self._read(entry)
            except HetschedError as error:
                if state == WAITING:
                    self._fail(entry, str(error), getattr(error, "status", None))
                continue
            job.submitted = True
            if not request.per_launch:
                self._broker.scheduler.submit(job, (), perf_counter())
            elif state == WAITING:
                room -= 1
                self._start(job, None)

    def _start_all(self, grants: list[Grant]) -> None:
        for grant in grants:
            job = grant.job
            assert isinstance(job, _Job)
            if grant.device is None:
                self._broker.finish(job, perf_counter(), [])
            elif job.id in self._jobs and job.entry.state == WAITING:
                self._start(job, grant)

    def _start(self, job: _Job, grant: Grant | None) -> None:
        request, member = job.entry.request, self._member
        try:
            self._files.scratch.mkdir(exist_ok=True)
            scratch = Path(tempfile.mkdtemp(dir=self._files.scratch))
            if grant is not None and grant.device is not None:
                job.device, job.reason = grant.device.id, grant.reason(job.left_out())
                setting = confined(
                    job, grant.device, member.access[job.device], request.pretend, scratch
                )
            else:
                devices = per_launch.platform_devices(member, request.devices or "all")
                variables = platform_variables(
                    member.address, devices, member.access, request.pretend
                )
                setting, job.reason = (
                    per_launch.on_platform(job, variables, devices, scratch),
                    "Each launch is placed.",
                )
            where = str(self._files.host_folder), job.id, job.entry.attempt, job.token
            order = Order(*where, job.device or None, job.reason, str(scratch), setting)
            job.keeper = self._fork_keeper(order)
        except (HetschedError, OSError) as error:
            self._fail(job.entry, f"It could not be started: {error}", 126)

    def _fork_keeper(self, order: Order) -> str:
        """Its mark, which is empty if it has ended already."""
        if self._forker.poll() is not None:
            self._forker = _start_forker()
        assert self._forker.stdin and self._forker.stdout
        print(json.dumps(order), file=self._forker.stdin, flush=True)
        return self._forker.stdout.readline().strip()

    # The forecast

    def _write_forecast(self) -> float:
        """Returns for how many seconds it holds: until a job should have ended."""
        now, pending, usual = time.time(), list[Pending](), None
        running = sorted(self._in_order(RUNNING), key=lambda entry: entry.started or 0.0)
        for entry in (e for e in (*running, *self._in_order(WAITING)) if not e.request.per_launch):
            if entry.id not in self._jobs and len(pending) < PLANNED_JOBS:
                with contextlib.suppress(HetschedError):  # an earlier job may yet make its program
                    self._jobs[entry.id] = self._read(entry)
            job, request = self._jobs.get(entry.id), entry.request
            # Jobs that have not been read are taken to be like the last that was.
            usual = usual if job is None else CommandJob.demand(job)
            if usual is not None:
                started = None if entry.started is None else entry.started - now
                deadline = (request.deadline or math.inf) - now
                demand = usual if job is None else job.demand()
                pending.append(
                    Pending(entry.id, demand, request.priority, deadline, request.after, started)
                )
        connection = self._member.link.connection
        policy = BUILT_IN.get(
            connection.welcome.policy if connection else "", BUILT_IN["throughput"]
        )
        expected = forecast(pending, self._member.devices, policy, self._broker.predictor)
        # Time is shared evenly, so each other user with work stretches every wait once more.
        others = self._other_users()
        rows = {
            id: [now + e.start + delay, now + e.end + delay, e.device, e.reason]
            for id, e in expected.items()
            for delay in [max(e.start, 0.0) * others]
        }
        write_atomically(
            self._files.forecast, json.dumps({"revision": self._revision, "jobs": rows}).encode()
        )
        return min((e.end for e in expected.values()), default=math.inf)

    def _other_users(self) -> int:
        with contextlib.suppress(HetschedError):
            address = Address.in_use(self._files.host_folder)
            if address.shared and (state := control.status(address)) is not None:
                return sum(u["uid"] != os.getuid() and bool(u["waiting"]) for u in state["users"])
        return 0


def _start_forker() -> "subprocess.Popen[str]":
    command = module_command("hetsched.commands.queue.keeper")
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )


def serve(files: QueueFiles, lock: int, idle_seconds: float) -> None:
    """The caller has taken `lock`."""
    os.set_inheritable(lock, False)
    os.pwrite(lock, f"{os.getpid():<20}\n".encode(), 0)
    try:
        Runner(files).run(idle_seconds)
    except HetschedError as error:
        write_atomically(files.forecast, json.dumps({"error": str(error)}).encode())
        raise
    os.close(lock)
    # A command that added a job just now found the lock taken, and started no runner.
    if files.store.unfinished():
        files.wake_runner()


if __name__ == "__main__":
    warnings.showwarning = lambda message, *_, **__: print(time.ctime(), message, flush=True)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))  # whatever the command that started it had
    serve(QueueFiles(host_folder()), int(sys.argv[1]), IDLE_SECONDS)
