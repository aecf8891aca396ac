"""Asking for devices on behalf of commands, running each on its grant, and reporting back."""

import contextlib
import os
import secrets
import signal
import subprocess
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from time import perf_counter

from hetsched.broker import processes
from hetsched.broker.address import Address
from hetsched.broker.link import Link
from hetsched.broker.protocol import Access, Welcome
from hetsched.broker.shared import SharedBroker
from hetsched.commands import blame
from hetsched.commands.confinement import Confinement
from hetsched.commands.identity import Command
from hetsched.core.jobs import Grant, Job
from hetsched.core.records import Run
from hetsched.core.values import Demand, Device, Option
from hetsched.daemon import control
from hetsched.daemon.main import survey
from hetsched.errors import CommandError, DaemonError, DeviceError, HetschedError, HetschedWarning
from hetsched.history.outcomes import Outcome
from hetsched.history.store import Store
from hetsched.home import host_folder
from hetsched.opencl.libraries import LAYER
from hetsched.opencl.selectors import format_cores, parse_selectors
from hetsched.predict.priors import UNTIMED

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
        """By device id."""
        self.process: subprocess.Popen[bytes] | None = None
        self.arrival = self.seconds = 0.0
        self.device = self.reason = self.error = ""
        self.status: int | None = None
        """Negative for a signal."""
        self.launches: int | None = None

    @property
    def outputs(self) -> set[int]:
        """The positions of the arguments that name files which the program is known to write."""
        return {at for outcome in self.outcomes.values() for at in outcome.outputs}

    def left_out(self) -> dict[str, str]:
        """The devices to keep off, with the reasons. None are, if that would leave none."""
        avoided = blame.avoided(self.outcomes, self.command.exactly(self.outputs))
        return avoided if set(self.allowed) - avoided.keys() else {}

    def demand(self) -> Demand:
        left_out = self.left_out()
        return Demand(self.work, tuple(Option(id) for id in self.allowed if id not in left_out))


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
        link, own_selection = Link(folder, name), os.environ.get("HETSCHED_DEVICES", "")
        self.callback(link.close)
        listing = _listing(
            address, link.connection.welcome if link.connection else None, own_selection
        )
        devices, self._access = [d for d, _ in listing], {d.id: access for d, access in listing}
        selectors = parse_selectors(selection or own_selection)
        devices = [d for d in devices if not d.cores or os.sched_getaffinity(0) & set(d.cores)]
        for selector in selectors:
            if not any(selector.matches(d) and selector.cores in ((), d.cores) for d in devices):
                raise DeviceError(
                    f"No device matches '{selector}'. The daemon has, on the cores that this "
                    f"process may use: {', '.join(d.id for d in devices)}."
                )
        self._ids = {d.key: d.id for d in devices}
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


def _listing(
    address: Address, welcome: Welcome | None, selection: str
) -> list[tuple[Device, Access]]:
    """The daemon's devices, as this process sees and numbers them."""
    if welcome is None:
        return survey(address, selection)
    if welcome.visibility == processes.visibility():
        if welcome.complete:
            return [(device, welcome.access[device.id]) for device in welcome.devices]
        return survey(address, welcome.selection)
    cores = [f"{d.id}@{format_cores(d.cores)}" for d in welcome.devices if d.cores]
    served = {(device.model, device.chip) for device in welcome.devices}
    ids = {device.id for device in welcome.devices if device.cores}
    return [
        (device, access)
        for device, access in survey(address, ",".join([*cores, "all"]))
        if not welcome.selection or device.id in ids or (device.model, device.chip) in served
    ]


def _signal(job: CommandJob, number: int) -> None:
    """A signal that ends a program goes to all of its processes, and any other to the first."""
    assert job.process is not None
    if number in (signal.SIGUSR1, signal.SIGUSR2) and not job.log:
        job.process.send_signal(number)
    elif number:
        processes.signal_tree(job.process.pid, job.token, number)
