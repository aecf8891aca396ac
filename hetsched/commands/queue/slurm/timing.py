"""How long jobs take on each kind of node, and how long a limit they are given."""

import contextlib
import math
import time
import uuid
import warnings
from pathlib import Path

from hetsched.broker.protocol import named_kernel
from hetsched.commands.alternatives import variant
from hetsched.commands.job import CommandJob
from hetsched.commands.queue.slurm.client import Record
from hetsched.commands.queue.slurm.flights import Flight
from hetsched.core.records import MAX_NOTE_CHARACTERS, Run
from hetsched.core.values import Cost, Device, Needs, Option, Work
from hetsched.errors import HistoryError
from hetsched.history.outcomes import Outcome
from hetsched.history.records import Batch, Session
from hetsched.history.store import Store
from hetsched.predict.predictor import Predictor

_STEADY_RUNS, _STEADY_SPREAD = 5, 3.0
"""Times are steady after so many runs, if the ends of their interval are within this factor."""
_MARGIN, _START_SECONDS = 2.0, 120.0
"""A limit is at least this multiple of the interval's top, and so long more for a cold file system.
A wider interval has a longer tail, so the multiple grows to the factor between its ends."""
_LEAST_SECONDS = 0.5
"""Slurm counts whole seconds."""
_ATTEMPTS = 1000
"""A run's number in the history is its job's id times this, plus its attempt."""


def guessed_limit(cost: Cost) -> float | None:
    """In seconds, of whole minutes. None until the times of this very work are steady."""
    _, low, high, _ = cost.prediction
    if cost.samples < _STEADY_RUNS or (spread := high / max(low, 1.0)) > _STEADY_SPREAD:
        return None
    return 60.0 * math.ceil((max(_MARGIN, spread) * high + _START_SECONDS) / 60)


class Timing:
    def __init__(self, folder: Path) -> None:
        self._store, self._predictor = Store(folder), Predictor([])
        self._outputs: dict[str, set[int]] = {}
        """By each program that has been read from the history."""

    def work(self, job: CommandJob) -> Work:
        """Its own variables and options may change its time in any way."""
        request, command = job.request, job.command
        work = command.work(self._recall(command.kernel))
        own = sorted(request.variables.items()), request.sbatch
        return work._replace(label=named_kernel(repr(own))[:12]) if any(own) else work

    def price(self, job: CommandJob, device: Device) -> Cost:
        self._predictor.add_device(device)
        needs = Needs(estimate=job.request.time or 0.0)
        option = Option(device.id, variant=variant(job.request, False), needs=needs)
        return self._predictor.price(job.work, device, option)

    def learn(self, flight: Flight, job: CommandJob, record: Record, error: str) -> None:
        """Filing a run twice, as after a kill, adds it once."""
        entry, handed = flight.entry, flight.handed
        work, device, own = handed.work, handed.device, variant(entry.request, False)
        outputs = self._recall(work.kernel)
        seconds = 0.0 if error else max(record.seconds, _LEAST_SECONDS)
        try:
            if job.command.kernel == work.kernel and (written := job.command.written() - outputs):
                outputs |= written
                self._store.add_outcome(work.kernel, device.key, Outcome(True, sorted(outputs)))
                work = self.work(job)
            session = self._session(device, entry.submitted)
            start = (record.start or time.time()) - session.started
            arrival = entry.submitted if entry.attempt == 1 else handed.when
            run = Run(
                *(entry.id * _ATTEMPTS + entry.attempt, work, device.key, own),
                arrival=min(arrival - session.started, start),
                start=start,
                end=start + max(record.seconds, _LEAST_SECONDS),
                kernel_seconds=seconds,
                transfer_seconds=0.0,
                build_seconds=0.0,
                moved_bytes=0,
                predicted_seconds=handed.predicted_seconds,
                priority=entry.request.priority,
                after=(),
                uses=(),
                allowed=(device.id,),
                owner="slurm",
                why=f"Slurm's job {record.id}. {entry.reason}"[:MAX_NOTE_CHARACTERS],
                title=job.title,
                error=error[:MAX_NOTE_CHARACTERS],
            )
            if self._store.add([Batch(session, [run])]) and seconds:
                self._predictor.observe(work, device.key, own, seconds)
        except HistoryError as problem:
            warnings.warn(f"Nothing was learned from job {entry.id}: {problem}", stacklevel=1)

    def _session(self, device: Device, now: float) -> Session:
        """One for all runners, so that a new one does not begin a new batch."""
        last = (self._store.sessions() or [Session(uuid.uuid4().hex, now, "throughput", ())])[-1]
        devices = {own.key: own for own in (*last.devices, device)}
        return Session(last.uuid, last.started, last.policy, tuple(devices.values()))

    def _recall(self, kernel: str) -> set[int]:
        """Gives the positions of the arguments that name files which it writes."""
        if kernel not in self._outputs:
            outputs = self._outputs[kernel] = set()
            with contextlib.suppress(HistoryError):
                outputs.update(*(own.outputs for own in self._store.outcomes(kernel).values()))
                for work, own, key, runs, recent, _ in self._store.shapes([kernel]):
                    if recent:
                        self._predictor.restore(work, key, own, recent, runs)
        return self._outputs[kernel]
