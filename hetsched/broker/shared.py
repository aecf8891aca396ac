"""The broker of a process that shares the machine through the daemon.

Dependencies stay here. Only jobs that are ready go to the daemon, so that when it is lost
the local scheduler takes over with nothing lost and nothing run twice.

A grant from the daemon is a lease of time on a device. While it lasts, the local scheduler keeps
that device's queue as it would alone, and no message is sent.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from hetsched.broker import protocol
from hetsched.broker.connection import Connection
from hetsched.broker.link import Link
from hetsched.broker.local import LocalBroker
from hetsched.core.jobs import Grant, Job
from hetsched.core.policy import Policy
from hetsched.core.records import MAX_NOTE_CHARACTERS, Run
from hetsched.core.values import Cost, Demand, Device, Work
from hetsched.errors import DaemonError

SHORT_SECONDS = 1e-3
"""A longer job is worth the round trip, which lets the daemon weigh it against others' work."""
IDLE_SECONDS = 3e-3
"""An unused lease is given back after this. Longer would bridge more of the host's pauses, and
keep others from a device that does nothing."""
WINDOW = 1024
"""Requests open at once. Further ready jobs wait here."""
_RUNS_PER_MESSAGE = 1000
"""They must fit the daemon's limit on a message."""


@dataclass(slots=True)
class _Lease:
    """A grant from the daemon, from its arrival until it is released."""

    request: int
    until: float
    used: float
    runs: list[Run] = field(default_factory=list)


class SharedBroker(LocalBroker):
    def __init__(
        self,
        devices: Sequence[Device],
        policy: str | type[Policy],
        folder: Path,
        in_place: Sequence[str],
        link: Link | None,
    ) -> None:
        super().__init__(devices, policy, folder, in_place)
        self.resident: Callable[[], dict[str, int]] = dict
        """The bytes that this process keeps on each device between jobs."""
        self._link = link
        self._lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._in_place = list(in_place)
        self._connection: Connection | None = None
        self._ids = itertools.count(1)
        self._unsent: dict[Job, Demand] = {}
        self._inside: dict[Job, Demand] = {}
        self._sent: dict[Job, tuple[int, Demand]] = {}
        self._asked: dict[int, Job] = {}
        self._granted: dict[int, protocol.Grant] = {}
        self._leases: dict[str, _Lease] = {}
        self._open: set[int] = set()
        """Requests whose release has not been sent. Ctrl-C may lose one from the tables above."""
        self._outbox: list[protocol.Message] = []
        self._reported: dict[str, int] = {}

    def start(self, lock: contextlib.AbstractContextManager[Any], wake: Callable[[], None]) -> None:
        """`wake` is called under `lock`, which guards all calls, when grants may have come."""
        self._lock = lock

        def on_change(connection: Connection | None) -> None:
            with lock:
                self._switch(connection)
                wake()

        def on_message(message: protocol.Message) -> None:
            with lock:
                if isinstance(message, protocol.Grant) and message.id in self._asked:
                    self._granted[message.id] = message
                    wake()
                elif isinstance(message, protocol.Ping | protocol.Expired):
                    # Any word from us also lifts the suspension that follows an expiry.
                    self._outbox.append(protocol.Ping(self._resident()))
                    self._flush()
                elif isinstance(message, protocol.Refused) and self._connection is not None:
                    self._connection.hang_up()

        if self._link is not None:
            self._link.start(on_change, on_message)

    def close(self) -> None:
        with self._lock:
            self._release_all()
        if self._link is not None:
            self._link.close()
        self._switch(None)
        super().close()

    def _release_all(self) -> None:
        for id in list(self._leases):
            self._release(id)
        self._flush()

    # Events

    def hand_back(self, job: Job) -> list[Grant]:
        if job.grant and job.grant.device and job.grant.device.id in self._leases:
            self._expire(job.grant.device.id)
        return super().hand_back(job)

    def record(self, runs: Sequence[Run], device: str) -> None:
        self.recent += runs
        if (lease := self._leases.get(device)) is None:
            self.recorder.record(*runs)
            return
        if self._connection is not None and self._connection.is_foreign:
            self.recorder.record(*runs)
        lease.runs += runs
        lease.used = self.scheduler.view.now
        if not all(0 < run.kernel_seconds + run.transfer_seconds < SHORT_SECONDS for run in runs):
            self._expire(device)

    def add_device(self, device: Device) -> None:
        super().add_device(device)
        if self._connection is not None:
            self._outbox.append(protocol.Devices([device]))

    def give_up(self) -> None:
        self._outbox += [protocol.Release(id) for id in self._asked]
        self._asked, self._sent, self._granted = {}, {}, {}
        for id in [id for id in self._leases if not self.scheduler.queues[id].grants]:
            self._release(id)
        self._flush()

    def forget_jobs(self) -> None:
        super().forget_jobs()
        if self._connection is not None:
            self._release_all()
            self._outbox += [protocol.Release(id) for id in self._open]
            self._flush()
            self._forget()
            self.scheduler.divert(True)

    # Deciding

    def _decide(self, now: float) -> list[Grant]:
        scheduler = self.scheduler
        for id, lease in self._leases.items():
            if lease.until and (now >= lease.until or len(lease.runs) >= _RUNS_PER_MESSAGE):
                self._expire(id)
        grants = scheduler.decide(now)
        self.wake_at = scheduler.wake_at
        if self._connection is None:
            return grants
        if scheduler.changes:
            self._take_changes()
        for job, demand in list(self._inside.items()) if self._inside else ():
            # The daemon would make it wait for the very grant that is waiting for it.
            if not scheduler.queues[job.inside].grants and scheduler.can_start(
                job, job.inside, now
            ):
                self._release(job.inside)
                del self._inside[job]
                why = "its caller holds it"
                grants.append(
                    scheduler.assign(job, job.inside, why, scheduler.prices(demand), 0.0, now)
                )
        for id in list(self._leases):
            self._use_or_release(id, now, grants)
        if self._granted or self._unsent or scheduler.changes:
            self._accept_and_ask(now, grants)
        if self._outbox:
            self._flush()
        return grants

    def _take_changes(self) -> None:
        changes, self.scheduler.changes = self.scheduler.changes, {}
        for job, demand in changes.items():
            self._withdraw(job)
            if demand is not None:
                inherits = any(option.device == job.inside for option in demand.options)
                (self._inside if inherits else self._unsent)[job] = demand

    def _accept_and_ask(self, now: float, grants: list[Grant]) -> None:
        for message in list(self._granted.values()):
            # After an expiry the daemon may grant what we are still using.
            if self.scheduler.can_start(self._asked[message.id], message.device, now):
                grants.append(self._accept(message, now))
        self._take_changes()  # the helpers of those that were split
        while self._unsent and len(self._sent) < WINDOW:
            job, demand = next(iter(self._unsent.items()))
            if any(lease.until and self._suits(demand, id) for id, lease in self._leases.items()):
                break
            del self._unsent[job]
            request = self._ask(job, demand)
            self._sent[job], self._asked[request] = (request, demand), job

    def _use_or_release(self, device: str, now: float, grants: list[Grant]) -> None:
        lease, scheduler = self._leases[device], self.scheduler
        while lease.until and (job := next(iter(self._sent or self._unsent), None)) is not None:
            demand = self._sent[job][1] if self._sent else self._unsent[job]
            if not scheduler.can_start(job, device, now) or not (
                costs := self._suits(demand, device)
            ):
                break
            self._withdraw(job)
            why = "it is short, and shares the last grant"
            grants.append(scheduler.assign(job, device, why, costs, lease.until - now, now))
        if scheduler.queues[device].grants:
            return
        if lease.until and not (self._sent or self._unsent) and now < lease.used + IDLE_SECONDS:
            self.wake_at = min(lease.used + IDLE_SECONDS, self.wake_at or lease.until)
        else:
            self._release(device)

    def _suits(self, demand: Demand, device: str) -> dict[str, Cost] | None:
        """The job's prices, if it is known to be short there and no round trip would pay."""
        costs = self.scheduler.prices(demand)
        here = costs.get(device)
        if here is None or not here.kernel_samples or here.prediction.seconds > SHORT_SECONDS:
            return None
        least = min(cost.prediction.seconds for cost in costs.values())
        return costs if here.prediction.seconds < least + SHORT_SECONDS / 4 else None

    def _accept(self, message: protocol.Grant, now: float) -> Grant:
        job = self._asked.pop(message.id)
        del self._granted[message.id]
        _, demand = self._sent.pop(job)
        options = sorted(demand.options, key=lambda option: option.variant == message.variant)
        costs = {
            o.device: Cost(o, prediction.seconds + o.later_seconds, prediction, 0)
            for o in options
            if (prediction := message.predictions.get(o.device))
        }
        self._release(message.device)
        self._leases[message.device] = _Lease(message.id, now + message.seconds, now)
        why = f"{message.why}, says the daemon"
        return self.scheduler.assign(job, message.device, why, costs, message.seconds, now)

    def _expire(self, device: str) -> None:
        """Nothing more joins the lease. It is released when its queue is empty."""
        if self._leases[device].until:
            self._leases[device].until = 0.0
            self.scheduler.decisions.revoke(device)

    # Talking

    def _ask(self, job: Job, demand: Demand, running: bool = False) -> int:
        id, devices, work = next(self._ids), self.scheduler.view.devices, demand.work
        fresh = not self.has_run(work.kernel)
        specs = [
            protocol.OptionSpec(
                *option[:4],
                self.predictor.priors.get(work, devices[option.device].key) if fresh else None,
            )
            for option in demand.options
            if option.device in devices
        ]
        # An array that is passed twice counts twice, and must not rule a device out.
        memory = min(job.memory, *(devices[spec.device].global_mem_size for spec in specs))
        due = None if job.deadline == math.inf else job.deadline - perf_counter()
        more = job.token, job.lent_since, job.title, due, job.in_order
        self._open.add(id)
        self._outbox.append(
            protocol.Request(
                id, protocol.WorkSpec.of(work), specs, job.priority, memory, running, *more
            )
        )
        return id

    def _withdraw(self, job: Job) -> None:
        self._unsent.pop(job, None)
        self._inside.pop(job, None)
        if (sent := self._sent.pop(job, None)) is not None:
            del self._asked[sent[0]]
            self._granted.pop(sent[0], None)
            self._outbox.append(protocol.Release(sent[0]))

    def _release(self, device: str) -> None:
        if (lease := self._leases.pop(device, None)) is not None:
            reports = _reports(lease.runs, perf_counter() - self.epoch)
            self._outbox.append(protocol.Release(lease.request, list(reports), self._resident()))
            self.scheduler.decisions.revoke(device)

    def _resident(self) -> dict[str, int] | None:
        """None if the daemon knows already."""
        known, self._reported = self._reported, self.resident()
        return None if known == self._reported else self._reported

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self._connection is not None:
            try:
                self._connection.send(*messages)
                self._open -= {m.id for m in messages if isinstance(m, protocol.Release)}
            except DaemonError:
                self._connection.hang_up()  # the link's thread then sees it, and switches

    def _switch(self, connection: Connection | None) -> None:
        for lease in self._leases.values():
            self.recorder.record(*lease.runs)
        self._forget()
        self._connection, self._outbox = connection, []
        self.scheduler.divert(connection is not None)
        if connection is not None:
            devices, now = self.scheduler.view.devices, perf_counter()
            self._outbox.append(protocol.Devices(list(devices.values()), self._in_place))
            for id, grant in self.scheduler.running.items():
                if id in devices:
                    demand = Demand(grant.job.work, (grant.costs[id].option,))
                    self._leases[id] = _Lease(self._ask(grant.job, demand, running=True), 0.0, now)
            self._flush()

    def _forget(self) -> None:
        self._inside, self._reported, self._open = {}, {}, set()
        self._unsent, self._sent, self._asked, self._granted, self._leases = {}, {}, {}, {}, {}


def _reports(runs: Iterable[Run], now: float) -> Iterable[protocol.Report]:
    last: Work | None = None
    for run in runs:
        times = (
            run.kernel_seconds,
            run.end - run.start,
            max(run.start - run.arrival, 0.0),
            max(now - run.end, 0.0),
        )
        work = None if run.work is last else protocol.WorkSpec.of(run.work)
        costs = (run.transfer_seconds, run.build_seconds, run.predicted_seconds, run.moved_bytes)
        yield protocol.Report(
            *times,
            run.job,
            work,
            run.variant,
            *costs,
            run.after[-64:],
            run.uses[:16],
            run.repeats,
            run.error[:MAX_NOTE_CHARACTERS],
        )
        last = run.work
