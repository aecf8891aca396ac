"""The one loop through which `run`, `batch` and the queue get commands started."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hetsched import titles
from hetsched.commands import per_launch
from hetsched.commands.confinement import confined
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.setting import Setting

if TYPE_CHECKING:
    from hetsched.commands.broker import CommandBroker

PLANNED_JOBS = 256
"""The scheduler sees so many of a kind at once, as many as its policy does."""
_MOST_ASKING = 2048
"""Of all kinds together. With the running jobs they must stay within the daemon's limit."""

_Urgency = tuple[int, float, int]


class Admission:
    """Jobs are added when they are ready to run. The most urgent ask for places.

    `launch` is given a job that has its place, and what makes its setting in a scratch folder.
    `refuse` is given one that cannot run. Both must in the end lead to `conclude` or `remove`.
    """

    def __init__(
        self,
        member: Membership,
        wake: Callable[[], None],
        launch: Callable[[CommandJob, Callable[[Path], Setting]], None],
        refuse: Callable[[CommandJob, Exception], None],
        platform_settings: Mapping[str, str] | None = None,
    ) -> None:
        self._member, self._wake, self._launch, self._refuse = member, wake, launch, refuse
        self.platform = per_launch.Platform(member, platform_settings or {})
        self.running: dict[CommandJob, None] = {}
        self.asking: dict[CommandJob, None] = {}
        self._ready: dict[Hashable, list[tuple[_Urgency, CommandJob]]] = {}
        """By kind, so that a crowd of one hides no other. The most urgent is last."""
        self._has_changed = False
        self._broker: CommandBroker | None = None

    @property
    def broker(self) -> "CommandBroker":
        """Made on demand: it takes long to import, and `run --per-launch` needs none."""
        if self._broker is None:
            from hetsched.commands.broker import CommandBroker

            self._broker = CommandBroker(self._member, self._wake)
        return self._broker

    def close(self) -> None:
        if self._broker is not None:
            self._broker.close()

    def add(self, jobs: list[CommandJob]) -> None:
        for kind, alike in itertools.groupby(jobs, lambda job: job.kind):
            ready, new = self._ready.setdefault(kind, []), [(_key(job), job) for job in alike]
            if len(new) == 1:
                bisect.insort(ready, new[0])
            else:
                ready += new
                ready.sort()
            self._has_changed = True

    def adopt(self, job: CommandJob) -> None:
        """For one that another process has started."""
        self.running[job] = None
        if not job.request.per_launch:
            self.broker.adopt(job)

    def remove(self, job: CommandJob) -> None:
        """Nothing is learned from it."""
        self._unlist(job)
        self.running.pop(job, None)
        if self._broker is not None:
            self._broker.withdraw(job)

    def conclude(self, job: CommandJob, was_interrupted: bool, lingers: bool = False) -> None:
        try:
            if not job.request.per_launch:
                self.broker.conclude(job, was_interrupted, lingers)
            elif self._broker is not None:
                self._broker.study(job)
                self._broker.learning.learn(job, was_interrupted)
        finally:
            self.remove(job)

    def next_in_line(self, count: int) -> list[CommandJob]:
        """Of each kind."""
        return [job for ready in self._ready.values() for _, job in ready[: -count - 1 : -1]]

    def step(self) -> float:
        """Starts what can start. Returns the seconds until it must be called again."""
        while True:
            if self._has_changed:
                self._has_changed = False
                self._ask()
            for job in self._broker.grants() if self._broker else ():
                with self._alone(job):
                    if self.broker.still_suits(job):
                        self._start(job, partial(confined, job, self._member.machine))
                    else:
                        self.remove(job)
                        self.add([job])
            if not self._has_changed:
                return self._broker.patience if self._broker else math.inf

    def _ask(self) -> None:
        count = max(min(PLANNED_JOBS, _MOST_ASKING // (len(self._ready) or 1)), 1)
        wanted = sorted(self.next_in_line(count), key=lambda job: job.urgency)[:_MOST_ASKING]
        for job in self.asking.keys() - set(wanted):
            del self.asking[job]
            self.broker.withdraw(job)
        room = self.platform.programs_at_once - sum(j.request.per_launch for j in self.running)
        new = [job for job in wanted if job not in self.asking]
        on_platform = [job for job in new if job.request.per_launch and self.platform.is_open(job)]
        new = [job for job in new if not job.request.per_launch] + on_platform[: max(room, 0)]
        if new:
            titles.keep(self._member.address.host_folder, (job.text for job in new))
        for job in new:
            if job.request.per_launch:
                job.reason = "Each launch is placed."
                self._start(job, partial(self.platform.setting, job))
                continue
            with self._alone(job):
                self.broker.ask(job)
                self.asking[job] = None

    def look_again(self) -> None:
        """A drained device may have been resumed, of which nobody tells a job on the platform."""
        self._has_changed |= True in self._ready

    def _start(self, job: CommandJob, setting_in: Callable[[Path], Setting]) -> None:
        self._unlist(job)
        self.running[job] = None
        with self._alone(job):
            self._launch(job, setting_in)

    @contextlib.contextmanager
    def _alone(self, job: CommandJob) -> Iterator[None]:
        """Whatever goes wrong with one job fails that job, and no other."""
        try:
            yield
        except ImportError:  # hetsched is being upgraded, which is not the job's fault
            raise
        except Exception as error:
            self.remove(job)
            self._refuse(job, error)

    def _unlist(self, job: CommandJob) -> None:
        self.asking.pop(job, None)
        self._has_changed, ready = True, self._ready.get(kind := job.kind, [])
        at = bisect.bisect_left(ready, (_key(job),))
        if at < len(ready) and ready[at][1] is job:
            del ready[at]
            if not ready:
                del self._ready[kind]


def _key(job: CommandJob) -> _Urgency:
    priority, deadline, id = job.urgency
    return -priority, -deadline, -id
