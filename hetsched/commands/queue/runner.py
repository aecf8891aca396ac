"""The runner: a process of the user's own that gets the queue's jobs their places.

All that matters is in the queue's file, so a new runner takes up where the last one was killed.
"""

import contextlib
import errno
import json
import math
import os
import shutil
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter

import msgspec

from hetsched.broker import processes
from hetsched.broker.protocol import PlaceSpec
from hetsched.commands.admission import Admission
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.queue import forkers, notices, orphans, serving, standing
from hetsched.commands.queue.backlog import Backlog
from hetsched.commands.queue.files import QueueFiles, process_mark, tell
from hetsched.commands.queue.keeper import Order
from hetsched.commands.queue.listing import label
from hetsched.commands.queue.outlook import outlook
from hetsched.commands.setting import Setting
from hetsched.core.packing import whole
from hetsched.core.values import Needs, Option, Work
from hetsched.errors import HetschedError, HistoryError
from hetsched.history.jobs import FAILED, RUNNING, WAITING, Entry, LaterQueueError
from hetsched.history.outcomes import Usage
from hetsched.home import write_atomically
from hetsched.opencl import visibility

_PATROL_SECONDS = 1.0
_FORECAST_SHARE = 0.03
"""Of its time, at most."""
_CREDIT_SECONDS = 30.0
"""Forecasts may use the share of so long at once, since the first imports much."""
_CLAIM_SECONDS, _MOST_ORDERS = 5.0, 6
"""An order that no keeper has claimed by then is called off. After so many the job fails."""


class _Job(CommandJob):
    entry: Entry
    ordered = math.inf
    """When a keeper was told to start it, until one has claimed it."""

    @property
    def title(self) -> str:
        with contextlib.suppress(HetschedError, OSError):  # a running job's program may be gone
            return super().title
        return self.label


class _Holding(msgspec.Struct):
    """As it is stored, for the next runner."""

    option: Option
    place: PlaceSpec


class Runner:
    def __init__(self, files: QueueFiles) -> None:
        self._files, self._store = files, files.store
        self._news = threading.Event()
        self._number, self._mark = self._store.take_over(), process_mark(os.getpid())
        self._standing = standing.Standing.own()
        forkers.own(files, self._standing)
        self._member = Membership("runner")
        self._admission = Admission(self._member, self._news.set, self._launch, self._refuse)
        self._submitter = lru_cache(256)(lambda id: standing.restored(self._store.environment(id)))
        self._backlog = Backlog()
        self._jobs: dict[int, _Job] = {}
        """Those that have been handed to the admission."""
        self._failing: list[tuple[Entry, str, int | None]] = []
        self._orders = Counter[int]()
        self._revision = self._removals = 0
        self._forecast_at = self._forecast_pause = self._paid_until = self._retry_at = 0.0

    def run(self, idle_seconds: float) -> None:
        files, patrol_at, busy_at = self._files, 0.0, perf_counter()
        threading.Thread(target=self._listen, args=[files.open_bell()], daemon=True).start()
        with contextlib.suppress(OSError):
            write_atomically(files.machine, msgspec.json.encode(self._member.machine))
        notices.send(files, None)
        self._clear_scratch()
        identity = serving.identity(files)
        with contextlib.closing(self._admission):
            while (now := perf_counter()) < busy_at + idle_seconds and serving.identity(
                files
            ) == identity:
                self._news.clear()
                wake_at = patrol_at = (
                    now + _PATROL_SECONDS if (is_due := now >= patrol_at) else patrol_at
                )
                try:
                    wake_at = min(patrol_at, self._step(is_due))
                except LaterQueueError:
                    return
                except HistoryError as error:  # a full disk may get room again
                    warnings.warn(str(error), stacklevel=1)
                busy_at = now if self._backlog.unfinished else busy_at
                self._news.wait(wake_at - perf_counter())

    def _listen(self, bell: int) -> None:
        while os.read(bell, 4096):
            self._news.set()

    def _clear_scratch(self) -> None:
        names = [path.name for path in self._files.scratch.glob("?" * forkers.ORDER_BYTES)]
        for name in set(names) - processes.in_use(names):
            shutil.rmtree(self._files.scratch / name, ignore_errors=True)

    def _step(self, is_patrol: bool) -> float:
        """Returns when the next is due."""
        if is_patrol:
            orphans.tend(self._files)
            self._call_off_unclaimed()
            self._admission.look_again()
        self._read_changes()
        ready, hopeless = self._backlog.take(time.time())
        self._failing += [(entry, reason, None) for entry, reason in hopeless]
        new = {entry.id: self._job(entry) for entry in ready if entry.id not in self._jobs}
        self._jobs |= new
        self._admission.add(list(new.values()))
        patience = self._admission.step() if perf_counter() >= self._retry_at else _PATROL_SECONDS
        self._write_failures()
        if (began := perf_counter()) >= self._forecast_at:
            worked = time.thread_time()  # a pause of this process costs no core
            rows, holds = outlook(self._member, self._admission, self._backlog, self._job)
            with contextlib.suppress(OSError):
                text = json.dumps(rows | {"revision": self._revision})
                write_atomically(self._files.forecast, text.encode())
            spent = time.thread_time() - worked
            self._paid_until = max(self._paid_until, began) + spent / _FORECAST_SHARE
            self._forecast_pause = max(self._paid_until - _CREDIT_SECONDS, began + 3 * spent)
            self._forecast_at = max(self._forecast_pause, began + max(holds, _PATROL_SECONDS))
        patience = min(patience, self._backlog.next_moment - time.time())
        return min(perf_counter() + patience, self._forecast_at)

    # The queue's file

    def _job(self, entry: Entry) -> _Job:
        job = _Job(entry.id, entry.request, partial(self._variables_and_cores, entry.environment))
        job.entry, job.label = entry, label(entry)
        return job

    def _variables_and_cores(self, id: int) -> tuple[Mapping[str, str], Collection[int]]:
        variables, its = self._submitter(id)
        return variables, its.cores

    def _read_changes(self) -> None:
        entries, removals = self._store.changes(self._revision)
        self._backlog.update(entries)
        for entry in entries:
            self._revision = max(self._revision, entry.revision)
            if (job := self._jobs.get(entry.id)) is not None:
                self._follow(job, entry)
            if entry.state == RUNNING and entry.id not in self._jobs:
                self._adopt(entry)
        if has_lost_some := removals != self._removals:  # a job may have ended unseen before that
            self._removals = removals
            for id in self._backlog.unfinished.keys() - self._store.ids():
                self._backlog.forget(id)
                if id in self._jobs:
                    self._admission.remove(self._jobs.pop(id))
        if entries or has_lost_some:
            self._forecast_at = max(self._forecast_pause, perf_counter())

    def _follow(self, job: _Job, entry: Entry) -> None:
        is_ours = job in self._admission.running and entry.token == job.token
        job.entry = entry
        if is_ours and entry.state == RUNNING:
            job.ordered = math.inf
            return
        del self._jobs[job.id]
        if not (is_ours and entry.usage and (entry.request.per_launch or hasattr(job, "known"))):
            return self._admission.remove(job)
        self._orders.pop(job.id, None)
        try:
            job.status, job.usage = entry.exit_status, msgspec.json.decode(entry.usage, type=Usage)
            job.launches_by_device = None if entry.launches is None else {"": entry.launches}
            timed_out = job.seconds >= (entry.request.timeout or math.inf)
            self._admission.conclude(job, bool(entry.cancelling) or timed_out)
        except (HetschedError, OSError, ValueError) as error:
            self._admission.remove(job)
            warnings.warn(f"Nothing was learned from job {job.id}: {error}", stacklevel=1)

    def _adopt(self, entry: Entry) -> None:
        """It keeps its place even if nothing else can be told of it."""
        job = self._jobs[entry.id] = self._job(entry)
        job.token, job.device = entry.token, entry.device or ""
        job.started = perf_counter() - (time.time() - (entry.started or time.time()))
        try:
            self._admission.broker.study(job)
        except (HetschedError, OSError, ValueError):
            job.work = getattr(job, "work", Work(f"job {entry.id}", "a job", 1))
        if not entry.request.per_launch:
            devices = {device.id: device for device in self._member.machine.devices}
            with contextlib.suppress(msgspec.DecodeError):
                holding = msgspec.json.decode(entry.place or "", type=_Holding)
                job.option, job.place = holding.option, holding.place
            if job.place is None and (device := devices.get(job.device)):
                job.option = Option(device.id, needs=Needs())
                job.place = PlaceSpec(*whole(device))
            if not (
                job.option and job.place and {job.option.device, *job.place.cards} <= devices.keys()
            ):
                return  # the daemon no longer has its device
        self._admission.adopt(job)

    def _refuse(self, job: CommandJob, error: Exception) -> None:
        assert isinstance(job, _Job)
        del self._jobs[job.id]
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            self._backlog.update([job.entry])
            self._retry_at = perf_counter() + _PATROL_SECONDS
        else:
            reason = (
                str(error)
                if isinstance(error, HetschedError)
                else f"It could not be started: {error}"
            )
            self._failing.append((job.entry, reason, getattr(error, "status", None)))

    def _write_failures(self) -> None:
        by_cause: dict[tuple[str, int | None], list[Entry]] = {}
        for entry, reason, status in self._failing:
            by_cause.setdefault((reason, status), []).append(entry)
        for (reason, status), entries in by_cause.items():
            ending = {"ended": time.time(), "reason": reason, "exit_status": status}
            self._store.change(
                ((e.id, e.attempt) for e in entries), [WAITING], state=FAILED, **ending
            )
            notices.send(self._files, entries)
            self._news.set()
        self._failing.clear()

    # Orders

    def _launch(self, job: CommandJob, setting_in: Callable[[Path], Setting]) -> None:
        assert isinstance(job, _Job)
        files, entry = self._files, job.entry
        wanted = self._submitter(entry.environment)[1]
        forker = None if self._standing.can_give(wanted) else forkers.able(files, wanted)
        if forker is None and not self._standing.can_give(wanted):
            job.reason += ". It may lack some of its submitter's limits or groups"
        (scratch := files.scratch / job.token).mkdir(parents=True)
        try:
            place = (
                job.option and job.place and msgspec.json.encode(_Holding(job.option, job.place))
            )
            marks = entry.id, entry.revision, self._number, self._mark
            about = job.device or None, place.decode() if place else None, job.reason
            (scratch / "order").write_text(
                json.dumps(Order(*marks, *about, setting_in(scratch), wanted))
            )
            tell(forker or forkers.own(files, self._standing), job.token.encode())
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        job.ordered = perf_counter()

    def _call_off_unclaimed(self) -> None:
        """The change voids the order. It is heard of like any other, and the job asks again."""
        for job in list(self._admission.running):
            if isinstance(job, _Job) and perf_counter() - job.ordered > _CLAIM_SECONDS:
                forkers.resume_all(self._files)
                if self._store.change([(job.id, job.entry.attempt)], [WAITING]):
                    shutil.rmtree(self._files.scratch / job.token, ignore_errors=True)
                    self._orders[job.id] += not processes.in_use([job.token])  # or it is only slow
                if self._orders[job.id] >= _MOST_ORDERS:
                    del self._orders[job.id]
                    reason = f"Its keeper ended before it began. See {self._files.runner_log}."
                    self._failing.append((job.entry, reason, None))
        self._write_failures()


if __name__ == "__main__":
    visibility.show_allocation()
    serving.main(QueueFiles, Runner)
