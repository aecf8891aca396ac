"""Running commands, each on the device that it is granted."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from queue import Empty
from time import perf_counter

from hetsched.broker import processes
from hetsched.commands.broker import CommandBroker
from hetsched.commands.confinement import confined
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.starter import Starter
from hetsched.core.jobs import Grant


class Placer(Starter):
    """Joins the daemon, starting it if need be."""

    def __init__(self, name: str, selection: str | None, pretend: str | None) -> None:
        super().__init__()
        member = Membership(name)
        self.callback(member.link.close)
        self._access, self._devices, self._pretend = (
            member.access,
            member.select(selection),
            pretend,
        )
        self._broker = CommandBroker(member, self._devices)
        self.callback(self._broker.close)
        self._broker.start(self._broker.lock, lambda: self._events.put(None))

    def run(self, jobs: Sequence[CommandJob]) -> Iterator[CommandJob]:
        """Give each job as it ends. Call from the main thread."""
        self._jobs = list(jobs)
        for id, job in enumerate(jobs, 1):
            job.id = id
            self._broker.prepare(job, self._devices)
        with self._broker.lock:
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
                with self._broker.lock:
                    grants = self._broker.wake() if ended is None else self._finish(ended)
            running -= 1
            yield ended

    def _start(self, grant: Grant) -> None:
        job, device = grant.job, grant.device
        assert isinstance(job, CommandJob) and device is not None
        job.device, job.reason = device.id, grant.reason(job.left_out())
        self._start_program(
            job, partial(confined, job, device, self._access[device.id], self._pretend)
        )

    def _finish(self, job: CommandJob) -> list[Grant]:
        if self._stopping and job.token in processes.inherited_tokens():
            # Its children live on. Left unreleased, the grant lasts as long as they do.
            self._broker.leave_held(job.device)
        return self._broker.conclude(job, self._stopping)
