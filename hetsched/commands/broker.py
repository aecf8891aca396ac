"""Asking for devices on behalf of commands, and learning from how they end."""

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Sequence
from time import perf_counter

from hetsched.broker.shared import SharedBroker
from hetsched.commands import blame
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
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
_OUTSIDE_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP, signal.SIGPIPE)
"""Being ended by one of these says nothing about the device."""


class CommandBroker(SharedBroker):
    """While there is no daemon, it schedules by itself. Hold `lock` for every call."""

    def __init__(self, member: Membership, devices: Sequence[Device]) -> None:
        if not LAYER.exists():
            warnings.warn(_NO_LAYER, HetschedWarning, stacklevel=2)
        super().__init__(devices, "throughput", member.address.host_folder, [], member.link)
        self.lock = threading.RLock()
        self._ids_by_key = {d.key: d.id for d in member.devices}
        self._store = Store(member.address.host_folder, timeout=2.0)
        self._alike: dict[str, dict[CommandJob, None]] = {}
        """The prepared jobs that have not ended, by program."""

    def prepare(self, job: CommandJob, devices: Sequence[Device]) -> None:
        job.arrival = perf_counter()
        job.allowed = [d.id for d in devices if job.memory <= d.global_mem_size]
        if not job.allowed:
            raise DeviceError(f"No device has {job.memory:,} bytes of memory.")
        if alike := self._alike.setdefault(job.command.kernel, {}):
            job.outcomes = next(iter(alike)).outcomes
        else:
            with contextlib.suppress(HetschedError):
                job.outcomes = self._by_id(self._store.outcomes(job.command.kernel))
        alike[job] = None
        job.work = job.command.work(job.outputs)
        self.restore(self.read_history([job.command.kernel]))
        for device in devices:
            self.expect(job.work, device.key, UNTIMED)

    def withdraw(self, job: CommandJob) -> None:
        """For one that will not run, or has ended without a grant."""
        self._forget_job(job)
        if job.grant is not None:
            self.finish(job, perf_counter(), [])
        else:
            self.scheduler.cancel(job, perf_counter())

    def conclude(self, job: CommandJob, interrupted: bool) -> list[Grant]:
        grant, now, epoch = job.grant, perf_counter(), self.epoch
        assert grant is not None and grant.device is not None
        self._forget_job(job)
        worked = job.status == 0 and job.launches != 0 and not interrupted
        outputs = job.command.written() | job.outputs
        if not job.error and not interrupted and -(job.status or 0) not in _OUTSIDE_SIGNALS:
            self._note_outcome(job, grant.device, worked, outputs)
        times = job.arrival - epoch, grant.time - epoch, now - epoch, job.seconds * worked, 0.0, 0.0
        predicted = grant.costs[grant.device.id].prediction.seconds
        error = job.error or (f"it exited with {job.status}" if job.status else "")
        rest = (0, predicted, job.priority, (), (), tuple(job.allowed))
        run = Run(
            job.id,
            job.command.work(outputs),
            grant.device.key,
            "",
            *times,
            *rest,
            why=grant.why,
            title=job.title,
            error=error,
        )
        return self.release(job, now, run)

    def _forget_job(self, job: CommandJob) -> None:
        alike = self._alike.get(job.command.kernel, {})
        alike.pop(job, None)
        if not alike:
            self._alike.pop(job.command.kernel, None)

    def _by_id(self, outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
        return {id: outcomes[key] for key, id in self._ids_by_key.items() if key in outcomes}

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
        for other in self._alike.get(job.command.kernel, ()):
            left_out = matters and other.left_out()
            other.outcomes = outcomes
            if matters and other.left_out() != left_out:
                self.scheduler.refresh(other, perf_counter())
