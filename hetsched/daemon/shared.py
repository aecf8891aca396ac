"""The broker of a process that shares the machine through the daemon.

Dependencies stay here. Only jobs that are ready go to the daemon, so that when it is lost
the local scheduler takes over with nothing lost and nothing run twice.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from hetsched.core.jobs import Grant, Job
from hetsched.core.policy import Policy
from hetsched.core.records import Run
from hetsched.core.values import Cost, Demand, Device, Work
from hetsched.daemon import protocol
from hetsched.daemon.connection import Connection
from hetsched.daemon.link import Link
from hetsched.daemon.local import LocalBroker
from hetsched.errors import DaemonError

SHORT_SECONDS = 1e-3
HOLD_SECONDS = 0.02
IDLE_SECONDS = 3e-3
"""After a short job its grant is kept for more like it: for so long in all, and so long unused."""
WINDOW = 1024
"""Requests open at once. Further ready jobs wait here."""
_RUNS_PER_MESSAGE = 1000


@dataclass(slots=True)
class _Hold:
    """A grant from the daemon, from its arrival until it is released."""

    request: int
    until: float
    used: float
    busy: bool = True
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
        self._holds: dict[str, _Hold] = {}
        self._outbox: list[protocol.Message] = []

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
                    self._outbox.append(protocol.Ping())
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

    def leave_held(self, device: str) -> None:
        self._holds.pop(device, None)

    def _release_all(self) -> None:
        for id in list(self._holds):
            self._release(id)
        self._flush()

    # Events

    def release(self, job: Job, now: float, run: Run | None) -> list[Grant]:
        if self._holds:
            self._done_with(job, now, run)
        return super().release(job, now, run)

    def hand_back(self, job: Job) -> list[Grant]:
        self._done_with(job, perf_counter(), None)
        return super().hand_back(job)

    def adopt(self, job: Job, now: float) -> Grant:
        if self._connection is None:
            return super().adopt(job, now)
        self.scheduler.submit(job, (), now)
        demand = self.scheduler.changes.pop(job)
        assert demand is not None
        return self._share(job, demand.options[0].device, self._prices(demand))

    def may_use(self, device: str) -> bool:
        if self._connection is None:
            return True
        if (hold := self._holds.get(device)) is None:
            return False
        hold.used = perf_counter()
        return hold.used < hold.until and len(hold.runs) < _RUNS_PER_MESSAGE

    def record(self, run: Run, device: str) -> None:
        if (hold := self._holds.get(device)) is None:
            self.recorder.record(run)
        else:
            hold.runs.append(run)

    def add_device(self, device: Device) -> None:
        super().add_device(device)
        if self._connection is not None:
            self._outbox.append(protocol.Devices([device]))

    def give_up(self, ended: Job | None) -> None:
        if ended is not None:
            self._done_with(ended, perf_counter(), None)
        self._outbox += [protocol.Release(id) for id in self._asked]
        self._asked, self._sent, self._granted = {}, {}, {}
        for id in [id for id, hold in self._holds.items() if not hold.busy]:
            self._release(id)
        self._flush()

    def forget_jobs(self) -> None:
        super().forget_jobs()
        if self._connection is not None:
            self._outbox += [protocol.Release(id) for id in self._asked]
            self._release_all()
            self._forget()
            self.scheduler.divert(True)

    @property
    def wake_at(self) -> float | None:
        if not self._holds:
            return self.scheduler.wake_at
        return min(
            (h.used + IDLE_SECONDS for h in self._holds.values() if not h.busy), default=None
        )

    # Deciding

    def _decide(self, now: float) -> list[Grant]:
        grants = self.scheduler.decide(now)
        if self._connection is None:
            return grants
        changes, self.scheduler.changes = self.scheduler.changes, {}
        for job, demand in changes.items():
            self._withdraw(job)
            if demand is not None:
                inherits = any(option.device == job.inside for option in demand.options)
                (self._inside if inherits else self._unsent)[job] = demand
        for job, demand in list(self._inside.items()):
            # The daemon would make it wait for the very grant that is waiting for it.
            if self.scheduler.is_free(job.inside):
                self._release(job.inside)
                del self._inside[job]
                grants.append(
                    self.scheduler.assign(
                        job, job.inside, "its caller holds it", self._prices(demand)
                    )
                )
        for id in [id for id, hold in self._holds.items() if not hold.busy]:
            grants += self._use_or_release(id, now)
        for message in list(self._granted.values()):
            # After an expiry the daemon may grant what we are still using.
            if self.scheduler.is_free(message.device):
                grants.append(self._accept(message, now))
        while self._unsent and len(self._sent) < WINDOW:
            job, demand = next(iter(self._unsent.items()))
            if any(
                now < hold.until and self._suits(demand, id) for id, hold in self._holds.items()
            ):
                break
            del self._unsent[job]
            request = self._ask(job, demand)
            self._sent[job], self._asked[request] = (request, demand), job
        self._flush()
        return grants

    def _use_or_release(self, device: str, now: float) -> list[Grant]:
        hold = self._holds[device]
        waiting = next(iter(self._sent or self._unsent), None)
        if now < hold.until and len(hold.runs) < _RUNS_PER_MESSAGE:
            if waiting is None and now < hold.used + IDLE_SECONDS:
                return []
            if waiting is not None and self.scheduler.is_free(device):
                demand = self._sent[waiting][1] if self._sent else self._unsent[waiting]
                if costs := self._suits(demand, device):
                    self._withdraw(waiting)
                    return [self._share(waiting, device, costs)]
        self._release(device)
        return []

    def _suits(self, demand: Demand, device: str) -> dict[str, Cost] | None:
        """The job's prices, if it is known to be short there and no round trip would pay."""
        costs = self._prices(demand)
        here = costs.get(device)
        if here is None or not here.kernel_samples or here.prediction.seconds > SHORT_SECONDS:
            return None
        least = min(cost.prediction.seconds for cost in costs.values())
        return costs if here.prediction.seconds < least + SHORT_SECONDS / 4 else None

    def _prices(self, demand: Demand) -> dict[str, Cost]:
        devices = self.scheduler.view.devices
        costs = [
            self.price(demand.work, devices[o.device], o)
            for o in demand.options
            if o.device in devices
        ]
        return {cost.option.device: cost for cost in sorted(costs, key=lambda cost: -cost.seconds)}

    def _share(self, job: Job, device: str, costs: dict[str, Cost]) -> Grant:
        self._holds[device].busy = True
        return self.scheduler.assign(job, device, "it is short, and shares the last grant", costs)

    def _accept(self, message: protocol.Grant, now: float) -> Grant:
        job = self._asked.pop(message.id)
        del self._granted[message.id]
        _, demand = self._sent.pop(job)
        options = sorted(demand.options, key=lambda option: option.variant == message.variant)
        costs = {
            o.device: Cost(o, prediction.seconds, prediction, 0)
            for o in options
            if (prediction := message.predictions.get(o.device))
        }
        self._release(message.device)
        self._holds[message.device] = _Hold(message.id, now + HOLD_SECONDS, now)
        return self.scheduler.assign(job, message.device, f"{message.why}, says the daemon", costs)

    def _done_with(self, job: Job, now: float, run: Run | None) -> None:
        grant = job.grant
        if (
            grant is not None
            and grant.device is not None
            and (hold := self._holds.get(grant.device.id))
        ):
            hold.busy, hold.used = False, now
            # A job without a run of its own may have recorded its parts.
            last = run or (hold.runs[-1] if hold.runs and hold.runs[-1].job > job.id else None)
            if last is None or not 0 < last.kernel_seconds + last.transfer_seconds < SHORT_SECONDS:
                hold.until = now

    # Talking

    def _ask(self, job: Job, demand: Demand, running: bool = False) -> int:
        id, devices, work = next(self._ids), self.scheduler.view.devices, demand.work
        fresh = not self.has_run(work.kernel)
        ways = [
            protocol.Way(
                *option,
                self.predictor.priors.get(work, devices[option.device].key) if fresh else None,
            )
            for option in demand.options
            if option.device in devices
        ]
        spec = protocol.WorkSpec.of(work)
        # An array that is passed twice counts twice, and must not rule a device out.
        memory = min(job.memory, *(devices[way.device].global_mem_size for way in ways))
        self._outbox.append(
            protocol.Request(id, spec, ways, job.priority, memory, running, job.token)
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
        if (hold := self._holds.pop(device, None)) is not None:
            reports = _reports(hold.runs, perf_counter() - self.epoch)
            self._outbox.append(protocol.Release(hold.request, list(reports)))

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and self._connection is not None:
            try:
                self._connection.send(*messages)
            except DaemonError:
                self._connection.hang_up()  # the link's thread then sees it, and switches

    def _switch(self, connection: Connection | None) -> None:
        for run in (run for hold in self._holds.values() for run in hold.runs):
            self.recorder.record(run)
        self._forget()
        self._connection, self._outbox = connection, []
        self.scheduler.divert(connection is not None)
        if connection is not None:
            devices, now = self.scheduler.view.devices, perf_counter()
            self._outbox.append(protocol.Devices(list(devices.values()), self._in_place))
            for id, grant in self.scheduler.running.items():
                if id in devices:
                    demand = Demand(grant.job.work, (grant.costs[id].option,))
                    self._holds[id] = _Hold(self._ask(grant.job, demand, running=True), now, now)
            self._flush()

    def _forget(self) -> None:
        self._inside = {}
        self._unsent, self._sent, self._asked, self._granted, self._holds = {}, {}, {}, {}, {}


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
            *times, run.job, work, run.variant, *costs, run.after[-64:], run.uses[:16]
        )
        last = run.work
