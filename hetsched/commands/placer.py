"""Asking for devices on behalf of commands, running each on its grant, and reporting back."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from queue import Empty
from time import perf_counter

from hetsched.broker import processes
from hetsched.broker.shared import SharedBroker
from hetsched.commands import blame
from hetsched.commands.confinement import Confinement
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.starter import Starter
from hetsched.core.jobs import Grant
from hetsched.core.records import Run
from hetsched.core.values import Device
from hetsched.errors import DeviceError, HetschedError, HetschedWarning
from hetsched.history.outcomes import Outcome
from hetsched.history.store import Store
from hetsched.opencl.libraries import LAYER
from hetsched.predict.priors import UNTIMED

_NO_LAYER = (
    "hetsched was installed without a C compiler, so it lacks its OpenCL layer. A program that "
    "asks for a GPU by type fails on a CPU, a platform's other devices may stay visible, and a "
    "run that launches nothing counts as a real one. Install a compiler, then hetsched again."
)


class Placer(Starter):
    """Joins the daemon, starting it if need be. While there is none, it schedules by itself."""

    def __init__(self, name: str, selection: str | None, pretend: str | None) -> None:
        super().__init__()
        member = Membership(name)
        folder, link = member.address.host_folder, member.link
        self.callback(link.close)
        self._access, self._ids = member.access, {d.key: d.id for d in member.devices}
        self._devices = {d.id: d for d in member.select(selection)}
        if not LAYER.exists():
            warnings.warn(_NO_LAYER, HetschedWarning, stacklevel=2)
        self._pretend = pretend
        self._store = Store(folder, timeout=2.0)
        self._lock = threading.RLock()
        self._broker = SharedBroker(list(self._devices.values()), "throughput", folder, [], link)
        self.callback(self._broker.close)
        self._broker.start(self._lock, lambda: self._events.put(None))

    def run(self, jobs: Sequence[CommandJob]) -> Iterator[CommandJob]:
        """Give each job as it ends. Call from the main thread."""
        self._jobs = list(jobs)
        for id, job in enumerate(jobs, 1):
            self._prepare(id, job)
        with self._lock:
            grants = self._broker.request_all(jobs)
        running = 0
        for _ in jobs:
            ended = None
            while ended is None:
                for grant in () if self._stopping else grants:
                    running += 1
                    self._start(grant)
                if self._stopping and not running:
                    return
                wake_at = self._broker.wake_at
                with contextlib.suppress(Empty):
                    ended = self._events.get(timeout=wake_at and max(wake_at - perf_counter(), 0))
                with self._lock:
                    grants = self._broker.wake() if ended is None else self._finish(ended)
            running -= 1
            yield ended

    def _prepare(self, id: int, job: CommandJob) -> None:
        job.id, job.arrival = id, perf_counter()
        job.allowed = [d.id for d in self._devices.values() if job.memory <= d.global_mem_size]
        if not job.allowed:
            raise DeviceError(f"No device has {job.memory:,} bytes of memory.")
        with contextlib.suppress(HetschedError):
            job.outcomes = self._by_id(self._store.outcomes(job.command.kernel))
        job.work = job.command.work(job.outputs)
        self._broker.restore(self._broker.read_history([job.command.kernel]))
        for device in self._devices.values():
            self._broker.expect(job.work, device.key, UNTIMED)

    def _by_id(self, outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
        return {id: outcomes[key] for key, id in self._ids.items() if key in outcomes}

    def _start(self, grant: Grant) -> None:
        job, device = grant.job, grant.device
        assert isinstance(job, CommandJob) and device is not None
        job.device, job.reason = device.id, grant.reason(job.left_out())
        access = self._access[device.id]
        self._start_program(
            job, lambda folder: Confinement(device, access, folder, job.token, self._pretend)
        )

    def _finish(self, job: CommandJob) -> list[Grant]:
        grant, now, epoch = job.grant, perf_counter(), self._broker.epoch
        assert grant is not None and grant.device is not None
        if self._stopping and job.token in processes.inherited_tokens():
            # Its children live on. Left unreleased, the grant lasts as long as they do.
            self._broker.leave_held(job.device)
        worked = job.status == 0 and job.launches != 0 and not self._stopping
        outputs = job.command.written() | job.outputs
        # Being killed or interrupted says nothing about the device.
        ended_by = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE)
        if not job.error and not self._stopping and -(job.status or 0) not in ended_by:
            self._note_outcome(job, grant.device, worked, outputs)
        times = (
            job.arrival - epoch,
            grant.time - epoch,
            now - epoch,
            job.seconds * worked,
            0.0,
            0.0,
        )
        predicted = grant.costs[job.device].prediction.seconds
        rest = (0, predicted, job.priority, (), (), tuple(job.allowed))
        run = Run(job.id, job.command.work(outputs), grant.device.key, "", *times, *rest)
        return self._broker.release(job, now, run)

    def _note_outcome(
        self, job: CommandJob, device: Device, worked: bool, outputs: set[int]
    ) -> None:
        exactly = job.command.exactly(outputs)
        failed, succeeded = ((), (exactly,)) if worked else (((exactly, time.time()),), ())
        outcome, before = Outcome(worked, sorted(outputs), failed, succeeded), job.outcomes
        outcomes = before | {device.id: outcome.after(before.get(device.id))}
        with contextlib.suppress(HetschedError):
            outcomes = self._by_id(self._store.add_outcome(job.command.kernel, device.key, outcome))
        blamed = blame.blamed(outcomes)
        for id in blamed.keys() - blame.blamed(before).keys():
            message = (
                f"{job.command.name} keeps off {id} for a day: {blamed[id]}. "
                f"`hetsched history prune --kernel {job.command.kernel}` forgets this."
            )
            warnings.warn(message, HetschedWarning, stacklevel=1)
        # A success with no failure on record changes no waiting job's devices.
        matters = any(known.failed for known in (*before.values(), *outcomes.values()))
        for other in self._jobs:
            if other.command.kernel == job.command.kernel and other.status is None:
                left_out = matters and other.left_out()
                other.outcomes = outcomes
                if matters and other.left_out() != left_out:
                    self._broker.scheduler.refresh(other, perf_counter())
