"""Asking for places on behalf of commands, and reporting how they end.

A coordinator of this process's own follows every running job. While there is no daemon, it is
asked in the daemon's stead, with the same messages.
"""

import itertools
import math
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter

from msgspec.structs import replace

from hetsched.broker import protocol
from hetsched.broker.connection import Connection
from hetsched.commands.alternatives import alternatives, variant
from hetsched.commands.job import CommandJob
from hetsched.commands.learning import Learning
from hetsched.commands.membership import Membership
from hetsched.core.jobs import Grant, Job
from hetsched.core.packing import whole
from hetsched.core.records import MAX_NOTE_CHARACTERS
from hetsched.core.values import Cost, Option
from hetsched.daemon.bars import LOOK_SECONDS
from hetsched.daemon.clients import Client
from hetsched.daemon.coordinator import Coordinator
from hetsched.errors import DaemonError, HetschedWarning
from hetsched.opencl.libraries import LAYER

_NO_LAYER = (
    "hetsched was installed without a C compiler, so it lacks its OpenCL layer. A program that "
    "asks for a GPU by type fails on a CPU, a platform's other devices may stay visible, and "
    "launches are not counted. Install a compiler, then hetsched again."
)


class CommandBroker:
    """For one thread. `wake` is called from another, when grants may have come."""

    def __init__(self, member: Membership, wake: Callable[[], None]) -> None:
        if not LAYER.exists():
            warnings.warn(_NO_LAYER, HetschedWarning, stacklevel=2)
        self._machine, self._link, self._wake = member.machine, member.link, wake
        folder, devices = member.address.host_folder, member.machine.devices
        self.learning = Learning(folder, devices)
        self.own = Coordinator(devices, "throughput", folder, math.inf)
        self._news: deque[protocol.Message | Connection | None] = deque()
        """Messages, and changes of the connection."""
        self._client = Client(0, os.getpid(), self.own.users.all[0], self._news.append)  # type: ignore[arg-type]
        self.own.join(self._client)
        self._connection: Connection | None = None
        self._sending = threading.Lock()
        self._ids = itertools.count(1)
        self._waiting: dict[int, CommandJob] = {}
        self._running: dict[int, CommandJob] = {}
        self._id_of: dict[CommandJob, int] = {}
        self._alike: dict[str, dict[CommandJob, None]] = {}
        """Those that wait, by program."""
        self._link.start(self._hear, self._hear)

    def close(self) -> None:
        self._link.close()
        self.own.close()

    @property
    def policy(self) -> str:
        return self._connection.welcome.policy if self._connection else "throughput"

    @property
    def patience(self) -> float:
        """Seconds until `grants` must be called, if nothing happens."""
        if self._connection or not self._waiting:
            return math.inf
        return min((self.own.scheduler.wake_at or math.inf) - perf_counter(), LOOK_SECONDS)

    def study(self, job: CommandJob) -> None:
        """Raises a `HetschedError` if it cannot run."""
        known, command = self.learning.known(job), job.command
        if job in self._id_of:  # another's success elsewhere does not make a suspect device safe
            known = known._replace(avoided=tuple(dict(job.known.avoided + known.avoided).items()))
        job.known = known
        job.work = command.work(self.learning.program(job).outputs)
        if not job.request.per_launch:
            self.own.check(self._client.user, job.work)
            about = job.environment, job.cores, job.known, command.mentions
            job.alternatives = alternatives(self._machine, job.request, *about)

    def ask(self, job: CommandJob) -> None:
        self.study(job)
        job.arrival = perf_counter()
        self._alike.setdefault(job.work.kernel, {})[job] = None
        self._request(job)

    def still_suits(self, job: CommandJob) -> bool:
        """Whether its place does, now that its program and its files are as it will find them."""
        outputs = self.learning.program(job).outputs
        before, options = (job.command.kernel, job.exactly(outputs)), job.alternatives.options
        job.read_again()
        if before == (job.command.kernel, job.exactly(outputs)):
            return True
        self.study(job)
        return options == job.alternatives.options

    def adopt(self, job: CommandJob) -> None:
        """For one that was started by another process, and has its `option` and `place`."""
        id = self._id_of[job] = next(self._ids)
        self._running[id] = job
        self.own.handle(self._client, request := self._message(id, job, is_running=True))
        self._send(request)

    def withdraw(self, job: CommandJob) -> None:
        """For one that waits, or that will not use its place."""
        self._release(job, [], False)

    def conclude(self, job: CommandJob, was_interrupted: bool, lingers: bool = False) -> None:
        before = self.learning.gist(job)
        lesson = self.learning.learn(job, was_interrupted)
        alike = self._alike.get(job.command.kernel, ()) if self.learning.gist(job) != before else ()
        status = job.status or 0
        ending = f"it got signal {-status}" if status < 0 else f"it exited with {status}"
        error = job.error or ending * bool(status)
        report = protocol.Report(
            job.seconds * lesson.is_timed,
            job.seconds,
            max(job.started - job.arrival, 0.0),
            job=job.id,
            work=protocol.WorkSpec.of(job.command.work(lesson.outputs)),
            variant=variant(job.request, lesson.is_plain),
            predicted_seconds=job.predicted or None,
            error=error.encode(errors="replace").decode()[:MAX_NOTE_CHARACTERS],
        )
        # The daemon must hear of other needs first, or it would give the place away by the old.
        for other in list(alike):
            work = other.command.work(lesson.outputs)
            if (self.learning.known(other), work) != (other.known, other.work):
                before = other.work, other.alternatives.options
                self.study(other)
                if before != (other.work, other.alternatives.options):
                    self._request(other)
        self._release(job, [report], lingers)

    def grants(self) -> Iterator[CommandJob]:
        """The jobs that have been given a place."""
        while True:
            if not self._news and self._connection is None:
                self.own.decide()
            if not self._news:
                return
            news = self._news.popleft()
            if news is None or isinstance(news, Connection):
                self._switch(news)
            elif isinstance(news, protocol.Grant) and (job := self._waiting.get(news.id)):
                self._accept(job, news)
                yield job
            elif isinstance(news, protocol.Refused) and self._connection is not None:
                self._connection.hang_up()

    def _accept(self, job: CommandJob, grant: protocol.Grant) -> None:
        self._forget(job)
        options = {option.device: option for option in job.alternatives.options}
        device = self.own.scheduler.view.devices[grant.device]
        job.option, job.started = options[grant.device], perf_counter()
        job.place = grant.place or protocol.PlaceSpec(*whole(device))  # a lent device has none
        job.device = ",".join(job.place.cards or [grant.device])
        job.predicted = grant.predictions[grant.device].seconds
        costs = {id: Cost(options[id], p.seconds, p, 0) for id, p in grant.predictions.items()}
        why = grant.why + ", says the daemon" * bool(self._connection)
        reasons = {id: why for id, why in job.known.avoided if id not in options}
        job.reason = Grant(Job(0), device, 0.0, why, costs).reason(reasons)
        self._id_of[job], self._running[grant.id] = grant.id, job
        if self._connection is not None:
            self.own.handle(self._client, self._message(grant.id, job, is_running=True))
            self._client.tickets[grant.id].reason = grant.why

    def _request(self, job: CommandJob) -> None:
        earlier, id = self._id_of.get(job), next(self._ids)
        self._waiting.pop(earlier or 0, None)
        self._id_of[job], self._waiting[id] = id, job
        request = replace(self._message(id, job, is_running=False), replaces=earlier)
        if self._connection is None:
            self.own.handle(self._client, request)
        self._send(request)

    def _message(self, id: int, job: CommandJob, is_running: bool) -> protocol.Request:
        options = [job.option] if is_running and job.option else job.alternatives.options
        deadline = job.request.deadline
        return protocol.Request(
            id,
            protocol.WorkSpec.of(job.work),
            list(map(_spec, options)),
            job.request.priority,
            job.request.memory,
            is_running,
            job.token,
            title=job.title,
            deadline_seconds=None if deadline is None else deadline - time.time(),
            in_order=True,
            place=job.place if is_running else None,
            elapsed_seconds=max(perf_counter() - job.started, 0.0) * is_running,
        )

    def _release(self, job: CommandJob, reports: list[protocol.Report], lingers: bool) -> None:
        if (id := self._id_of.get(job)) is not None:
            self._forget(job)
            self.own.keeps_history = self._connection is None or self._connection.is_foreign
            self.own.handle(self._client, protocol.Release(id, reports))
            self._send(protocol.Release(id, reports, lingers=lingers))

    def _forget(self, job: CommandJob) -> None:
        id = self._id_of.pop(job)
        self._waiting.pop(id, None)
        self._running.pop(id, None)
        (alike := self._alike.get(job.work.kernel, {})).pop(job, None)
        if not alike:
            self._alike.pop(job.work.kernel, None)

    def _switch(self, connection: Connection | None) -> None:
        """Every waiting job gets a new id, so that a grant from before is void."""
        waiting = sorted(self._waiting.values(), key=lambda job: job.id)
        for id in self._waiting:
            self.own.handle(self._client, protocol.Release(id))
        self._connection = connection if connection and connection.welcome.places_programs else None
        self._send(protocol.Devices(self._machine.devices))
        self._send(*(self._message(id, job, is_running=True) for id, job in self._running.items()))
        for job in waiting:
            self._request(job)

    def _hear(self, news: protocol.Message | Connection | None) -> None:
        if isinstance(news, protocol.Ping | protocol.Expired):
            self._send(protocol.Ping())  # which also ends a suspension
        elif not isinstance(news, protocol.Pong):
            self._news.append(news)
            self._wake()

    def _send(self, *messages: protocol.Message) -> None:
        if (connection := self._connection) is not None:
            with self._sending:
                try:
                    connection.send(*messages)
                except DaemonError:
                    connection.hang_up()  # the link's thread then sees it


def _spec(option: Option) -> protocol.OptionSpec:
    needs = option.needs and protocol.NeedsSpec(*option.needs)
    return protocol.OptionSpec(option.device, variant=option.variant, needs=needs)
