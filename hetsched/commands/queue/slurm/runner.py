"""The runner of a cluster's queue. All that matters is in the queue's file and in the tickets, so
a new one, on any login node, takes up where the last was killed.
"""

import contextlib
import heapq
import json
import math
import os
import re
import secrets
import select
import time
import warnings
from functools import lru_cache
from pathlib import Path

from hetsched import titles
from hetsched.commands.queue import listing, notices, serving, standing
from hetsched.commands.queue.backlog import Backlog
from hetsched.commands.queue.slurm import kinds, sbatch, survey
from hetsched.commands.queue.slurm.client import RejectedError, Slurm, UnreachableError
from hetsched.commands.queue.slurm.files import SlurmFiles
from hetsched.commands.queue.slurm.flights import Handed
from hetsched.commands.queue.slurm.follower import Follower
from hetsched.commands.queue.slurm.planner import Choice, Job, Plan, Planner
from hetsched.commands.queue.slurm.rules import TOO_LONG, Rules
from hetsched.commands.queue.slurm.timing import Timing
from hetsched.errors import DeviceError, HistoryError
from hetsched.history.jobs import FAILED, WAITING, Entry, LaterQueueError
from hetsched.home import write_atomically

_LOOK_SECONDS, _LOOKS_PER_SECOND = 0.25, 100
"""At the queue's file, which another login node may change; and at tickets, on a shared disk."""
_SURVEY_SECONDS = 30.0
"""Between two listings of the nodes, while jobs wait."""
_RETRY_SECONDS = 10.0
_PLAN_SECONDS, _PLANNING_SHARE = 5.0, 0.2
"""A plan is renewed so often without news. Planning takes at most this share of a core."""
_STUDIED = 1024
"""The most urgent jobs, whose programs and files are read."""


class Runner:
    def __init__(self, files: SlurmFiles) -> None:
        self._files, self._store, self._slurm = files, files.store, Slurm()
        with files.holding("calling"):  # an earlier runner's sbatch has this until it ends
            self._number = self._store.take_over()
        timing, self._rules = Timing(files.host_folder), Rules(self._slurm.wall_limits)
        self._planner = Planner(timing, self._rules, self._job)
        self._follower = Follower(files, self._slurm, timing, self._planner.rooms, self._job)
        self._submitter = lru_cache(256)(lambda id: standing.restored(self._store.environment(id)))
        self._backlog, self._plan = Backlog(), Plan([], [], {}, {})
        self._ready: dict[int, Entry] = {}
        self._jobs: dict[int, Job] = {}
        self._revision = self._removals = 0
        self._surveyed = self._planned = self._rested = self._retry_at = -math.inf
        self._trouble = ""

    def run(self, idle_seconds: float) -> None:
        files, busy_at, identity = self._files, time.monotonic(), serving.identity(self._files)
        bell = files.open_bell()
        notices.send(files, None)
        self._read_changes()
        live = {flight.entry.token for flight in self._follower.flights.values()}
        for token in {path.name for path in files.scratch.iterdir()} - live:
            files.ticket(token).destroy()
        while time.monotonic() < busy_at + idle_seconds and serving.identity(files) == identity:
            try:
                self._step()
            except LaterQueueError:
                return
            except (HistoryError, OSError) as error:  # a full disk may get room again
                warnings.warn(str(error), stacklevel=1)
                time.sleep(1.0)
            busy_at = time.monotonic() if self._backlog.unfinished else busy_at
            pause = max(_LOOK_SECONDS, len(self._follower.flights) / _LOOKS_PER_SECOND)
            if select.select([bell], [], [], 0.0 if self._plan.due else pause)[0]:
                os.read(bell, 4096)

    def _step(self) -> None:
        self._read_changes()
        if self._follower.look(time.time()):
            self._planned = -math.inf
        self._read_changes()
        if time.time() < self._retry_at:
            return
        try:
            self._talk(time.time())
            self._trouble = ""
        except UnreachableError as error:
            self._trouble = f"It waits for Slurm to answer. {error}"
            warnings.warn(self._trouble, stacklevel=1)
            self._retry_at, self._follower.has_news = time.time() + _RETRY_SECONDS, True
            self._plan, self._planned = Plan([], [], {}, {}), -math.inf
            self._publish()

    def _talk(self, now: float) -> None:
        follower, planner = self._follower, self._planner
        if self._trouble or follower.is_poll_due(now):
            follower.poll()
            self._heed_wall_limits(now)
            self._read_changes()
            self._trouble = ""
        flights = follower.flights.values()
        is_waiting = self._ready or any(flight.is_pending for flight in flights)
        if is_waiting and now > self._surveyed + _SURVEY_SECONDS:
            planner.kinds, self._surveyed = kinds.read(self._slurm), now
            planner.rooms.survey(planner.kinds, flights, now)
            survey.keep(self._files, planner.kinds)
        if not self._plan.due and now > max(self._planned + _PLAN_SECONDS, self._rested):
            began = time.process_time()
            urgent = heapq.nsmallest(
                _STUDIED, self._ready.values(), key=lambda e: e.request.urgency(e.id)
            )
            self._plan, self._planned = planner.plan(urgent, flights, now), now
            self._rested = now + (time.process_time() - began) / _PLANNING_SHARE
            self._fail(self._plan.hopeless)
            self._publish()
        if self._plan.due:
            self._hand_over(*self._plan.due.pop(0))

    # The queue's file

    def _job(self, entry: Entry) -> Job:
        job = self._jobs.get(entry.id)
        if job is None or (job.request, job.entry.attempt) != (entry.request, entry.attempt):
            submitter = self._submitter(entry.environment)
            job = self._jobs[entry.id] = Job(entry.id, entry.request, lambda: (submitter[0], ()))
            job.label = listing.label(entry)
        job.entry = entry
        return job

    def _read_changes(self) -> None:
        entries, removals = self._store.changes(self._revision)
        self._backlog.update(entries)
        self._follower.update(entries)
        gone = [entry.id for entry in entries if entry.id not in self._backlog.unfinished]
        if removals != self._removals:  # a job may have ended unseen before that
            self._removals = removals
            gone += self._backlog.unfinished.keys() - self._store.ids()
        for id in gone:
            self._backlog.forget(id)
            for own in (self._jobs, self._ready, self._follower.flights):
                own.pop(id, None)
        for entry in entries:
            self._revision = max(self._revision, entry.revision)
            self._ready.pop(entry.id, None)
        ready, hopeless = self._backlog.take(time.time())
        for entry in (entry for entry in ready if not entry.token):
            try:
                self._submitter(entry.environment)
                self._ready[entry.id] = entry
            except HistoryError as error:
                if error.__cause__:  # the file's trouble, and not this job's
                    self._backlog.update(ready)
                    raise
                hopeless.append((entry, str(error)))
        self._fail(hopeless)
        if entries or ready:
            self._planned = -math.inf

    def _fail(self, hopeless: list[tuple[Entry, str]]) -> None:
        for reason in {reason for _, reason in hopeless}:
            entries = [entry for entry, own in hopeless if own == reason]
            ending = {"state": FAILED, "ended": time.time(), "reason": reason}
            with self._files.called_off(entries):
                self._store.change(((e.id, e.attempt) for e in entries), [WAITING], **ending)
            notices.send(self._files, entries)

    def _publish(self) -> None:
        rows = dict(self._plan.expected)
        for id, flight in self._follower.flights.items():
            if start := flight.entry.started:
                end = max(start + flight.handed.predicted_seconds, time.time())
                rows[id] = start, end, flight.handed.device.id, flight.entry.reason
        about = {
            "made": time.time(),
            "revision": self._revision,
            "is_cut_short": not self._trouble and bool(self._ready.keys() - self._plan.by_kind),
            "trouble": self._trouble,
        }
        text = json.dumps(about | {"jobs": rows, "kinds": self._plan.by_kind})
        with contextlib.suppress(OSError):
            write_atomically(self._files.forecast, text.encode())

    # Slurm

    def _heed_wall_limits(self, now: float) -> None:
        """Some sites take a job whose limit is too long, and leave it pending for ever."""
        known = {kind.id: kind for kind in self._planner.kinds}
        for flight in self._follower.flights.values():
            handed, reason = flight.handed, flight.record.reason if flight.record else ""
            kind = known.get(handed.device.id)
            if kind and TOO_LONG.search(reason) and self._follower.take_back(flight):
                limit = handed.limit or math.inf
                self._rules.learn(flight.entry, kind, limit, f"{reason}.", (0, 0), now)

    def _hand_over(self, job: Job, kind_id: str, reason: str) -> None:
        follower, now = self._follower, time.time()
        job.read_again()
        try:
            choices = self._planner.choices(job, now)[0]
        except DeviceError:  # the next plan fails it
            choices = []
        choice = next((own for own in choices if own.way.kind.id == kind_id), None)
        others = sum(not flight.note for id, flight in follower.flights.items() if id != job.id)
        if choice is None or self._rules.is_full(choice.way.kind, others, now):
            return
        if flight := follower.flights.get(job.id):
            if not follower.take_back(flight):
                return
            self._planner.rooms.gave_up(flight, now)
            self._read_changes()
        if (entry := self._ready.get(job.id)) and entry.request == job.request:
            titles.keep(self._files.host_folder, [job.text])
            self._submit(job, entry, choice, reason)

    def _submit(self, job: Job, entry: Entry, choice: Choice, reason: str) -> None:
        files, request, (way, cost, limit, is_guess) = self._files, entry.request, choice
        ticket = files.ticket(token := secrets.token_hex(8))
        name = re.sub(r"[^\w.-]", "_", request.name or job.command.name, flags=re.ASCII)[:40]
        handed = Handed(
            *(f"{name}.{files.tag}{token}", time.time(), way.kind.device, way.cards, way.cores),
            *(job.work, cost.prediction.seconds, None if limit == math.inf else limit, is_guess),
        )
        if entry.reason.startswith(listing.CUT_SHORT):
            reason = entry.reason
        fields = {"token": token, "place": handed.text(), "device": way.kind.id, "reason": reason}
        ticket.issue(entry.id, request)
        with files.holding("handing"):
            claim = {"state": WAITING, **fields}
            if self._store.claim(entry.id, entry.revision, self._number, claim) is None:
                return ticket.destroy()
        self._read_changes()
        variables, its = self._submitter(entry.environment)
        words = sbatch.words(request, way, handed.name, limit, files.log(entry.id, entry.attempt))
        try:
            with files.holding("calling") as calling:
                id = self._slurm.submit(
                    [*words, str(ticket.script), str(ticket.folder)],
                    sbatch.variables(variables),
                    cwd=request.folder if Path(request.folder).is_dir() else "/",
                    pass_fds=[calling],
                    preexec_fn=its.take,  # Slurm gives the job sbatch's own limits
                )
        except (RejectedError, OSError) as error:
            if flight := self._follower.flights.get(entry.id):
                self._follower.take_back(flight)
            ours = sum(not own.note for own in self._follower.flights.values()) - 1
            jobs = ours, max(ours, self._follower.active)
            self._rules.learn(entry, way.kind, limit, str(error), jobs, time.time())
            self._plan.due.clear()
        else:
            self._follower.submitted(entry.id, id)


if __name__ == "__main__":
    serving.main(SlurmFiles, Runner)
