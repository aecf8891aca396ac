"""Asking for devices on behalf of commands, running each on its grant, and reporting back."""

import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from time import perf_counter

from hetsched.core.jobs import Grant, Job
from hetsched.core.records import Run
from hetsched.core.values import Demand, Option
from hetsched.daemon import control
from hetsched.daemon.address import Address
from hetsched.daemon.link import Link
from hetsched.daemon.main import survey
from hetsched.daemon.processes import inherited_tokens
from hetsched.daemon.shared import SharedBroker
from hetsched.errors import CommandError, DaemonError, DeviceError, HetschedError, HetschedWarning
from hetsched.history.outcomes import Outcome
from hetsched.history.store import Store
from hetsched.home import host_folder
from hetsched.opencl.selectors import parse_selectors
from hetsched.runtime.commands.confinement import LAYER, Confinement
from hetsched.runtime.commands.identity import Command

IDLE_EXIT_SECONDS = 600
"""A daemon that was started for a command ends after so long without clients."""
_NO_LAYER = (
    "hetsched was installed without a C compiler, so it lacks its OpenCL layer. A program that "
    "asks for a GPU by type fails on a CPU, a platform's other devices may stay visible, and a "
    "run that launches nothing counts as a real one. Install a compiler, then hetsched again."
)


class CommandJob(Job):
    def __init__(
        self, command: Command, priority: int = 0, memory: int = 0, log: Path | None = None
    ) -> None:
        super().__init__(0, priority)
        self.command, self.memory, self.log = command, memory, log
        self.token = secrets.token_hex(8)
        self.allowed: list[str] = []
        self.outcomes: dict[str, Outcome] = {}
        """By device id: how its last run there went."""
        self.process: subprocess.Popen[bytes] | None = None
        self.arrival = self.seconds = 0.0
        self.device = self.reason = self.error = ""
        self.status: int | None = None
        """Negative for a signal."""
        self.launches: int | None = None

    def demand(self) -> Demand:
        """A device where it failed is left out, unless it has failed on all."""
        ids = [id for id in self.allowed if id not in self.outcomes or self.outcomes[id].worked]
        return Demand(self.work, tuple(map(Option, ids or self.allowed)))


class Placer(contextlib.ExitStack):
    """Joins the daemon, starting it if need be. While there is none, it schedules by itself."""

    def __init__(self, name: str, selection: str | None, pretend: str | None) -> None:
        super().__init__()
        folder = host_folder()
        address = Address(folder)
        try:
            control.start(address, ["--idle-exit", str(IDLE_EXIT_SECONDS)])
            if not address.socket.exists():
                control.status(address)  # another process is starting it
        except DaemonError as error:
            warnings.warn(f"{error} Going on without it.", HetschedWarning, stacklevel=2)
        link = Link(folder, name)
        self.callback(link.close)
        if link.connection is not None:
            devices, self._access = link.connection.welcome.devices, link.connection.welcome.access
        else:
            listing = survey(address, os.environ.get("HETSCHED_DEVICES", ""))
            devices, self._access = [d for d, _ in listing], {d.id: access for d, access in listing}
        selectors = parse_selectors(selection or os.environ.get("HETSCHED_DEVICES"))
        devices = [d for d in devices if not d.cores or os.sched_getaffinity(0) & set(d.cores)]
        for selector in selectors:
            if not any(selector.matches(d) and selector.cores in ((), d.cores) for d in devices):
                raise DeviceError(
                    f"No device matches '{selector}'. The daemon has, on the cores that this "
                    f"process may use: {', '.join(d.id for d in devices)}."
                )
        self._devices = {
            d.id: d for d in devices if not selectors or any(s.matches(d) for s in selectors)
        }
        if not self._devices:
            raise DeviceError("The daemon has no device on the cores that this process may use.")
        if not LAYER.exists():
            warnings.warn(_NO_LAYER, HetschedWarning, stacklevel=2)
        self._pretend = pretend
        self._store = Store(folder, timeout=2.0)
        self._lock = threading.RLock()
        self._events: SimpleQueue[CommandJob | None] = SimpleQueue()
        self._jobs: list[CommandJob] = []
        self._stopping = False
        self._missed: list[int] | None = None
        """Signals that came while a program was being started."""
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

    def forward(self, number: int, stop: bool = True) -> bool:
        """Pass a signal to the programs that are running. Say whether there was any."""
        self._stopping |= stop
        self._events.put(None)
        if self._missed is not None:
            self._missed.append(number)
        running = [job for job in self._jobs if job.process is not None and job.status is None]
        for job in running:
            _signal(job, number)
        return bool(running)

    def _prepare(self, id: int, job: CommandJob) -> None:
        job.id, job.arrival = id, perf_counter()
        job.allowed = [d.id for d in self._devices.values() if job.memory <= d.global_mem_size]
        if not job.allowed:
            raise DeviceError(f"No device has {job.memory:,} bytes of memory.")
        with contextlib.suppress(HetschedError):
            stored = self._store.outcomes(job.command.kernel)
            job.outcomes = {id: stored[d.key] for id, d in self._devices.items() if d.key in stored}
        job.work = job.command.work(
            {at for outcome in job.outcomes.values() for at in outcome.outputs}
        )
        self._broker.restore(self._broker.read_history([job.command.kernel]))

    def _start(self, grant: Grant) -> None:
        job, device = grant.job, grant.device
        assert isinstance(job, CommandJob) and device is not None
        job.device, job.reason = device.id, grant.reason()
        resources = contextlib.ExitStack()
        began = perf_counter()
        try:
            folder = Path(
                resources.enter_context(tempfile.TemporaryDirectory(prefix="hetsched-run-"))
            )
            confinement = Confinement(
                device, self._access[device.id], folder, job.token, self._pretend
            )
            log = resources.enter_context(job.log.open("wb")) if job.log else None
            missed = self._missed = []
            try:
                job.process = process = confinement.start(job.command.argv, log)
            finally:
                self._missed = None
            for number in missed:
                _signal(job, number)
        except (CommandError, OSError) as error:
            resources.close()
            job.status, job.error = 126, str(error)
            return self._events.put(job)

        def wait() -> None:
            with resources:
                job.status = process.wait()
                job.seconds = perf_counter() - began
                with contextlib.suppress(OSError):
                    job.launches = confinement.launches()
            self._events.put(job)

        threading.Thread(target=wait, daemon=True).start()

    def _finish(self, job: CommandJob) -> list[Grant]:
        grant, now, epoch = job.grant, perf_counter(), self._broker.epoch
        assert grant is not None and grant.device is not None
        if self._stopping and job.token in inherited_tokens():
            # Its children live on. Left unreleased, the grant lasts as long as they do.
            self._broker.leave_held(job.device)
        worked = job.status == 0 and job.launches != 0 and not self._stopping
        outputs = job.command.written() | {at for o in job.outcomes.values() for at in o.outputs}
        waiting = []
        # Being killed or interrupted says nothing about the device.
        ended_by = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE)
        if not job.error and not self._stopping and -(job.status or 0) not in ended_by:
            outcome = Outcome(worked, sorted(outputs))
            with contextlib.suppress(HetschedError):
                self._store.add_outcome(job.command.kernel, grant.device.key, outcome)
            for other in self._jobs:
                if other.command.kernel == job.command.kernel and not other.device:
                    changed = other.outcomes.get(job.device, Outcome(True, [])).worked != worked
                    other.outcomes[job.device] = outcome
                    waiting += [other] * changed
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
        for other in waiting:
            self._broker.scheduler.refresh(other, now)
        return self._broker.release(job, now, run)


def _signal(job: CommandJob, number: int) -> None:
    assert job.process is not None
    with contextlib.suppress(ProcessLookupError):
        (os.killpg if job.log else os.kill)(job.process.pid, number)
