"""Following the jobs that are with Slurm: by their tickets, which is free, and by polls."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Sequence

import msgspec

from hetsched.commands.queue import listing, notices
from hetsched.commands.queue.slurm import client, flights
from hetsched.commands.queue.slurm.client import Record, Slurm
from hetsched.commands.queue.slurm.files import SlurmFiles
from hetsched.commands.queue.slurm.flights import Flight, Handed
from hetsched.commands.queue.slurm.planner import Job
from hetsched.commands.queue.slurm.room import Rooms
from hetsched.commands.queue.slurm.timing import Timing
from hetsched.history.jobs import DONE, RUNNING, UNFINISHED, WAITING, Entry

_QUIET_SECONDS = 30.0
"""Between polls while nothing is known to have happened."""
_BUSY_SECONDS, _LAST_SECONDS = 10.0, 2.0
"""Between polls while there is news, and once only those polls stand between a user and the end."""


class Follower:
    def __init__(
        self,
        files: SlurmFiles,
        slurm: Slurm,
        timing: Timing,
        rooms: Rooms,
        job_of: Callable[[Entry], Job],
    ) -> None:
        self._files, self._store, self._slurm = files, files.store, slurm
        self._timing, self._rooms, self._job_of = timing, rooms, job_of
        self.flights: dict[int, Flight] = {}
        self.active = 0
        """All of the user's jobs that had not ended at the last poll."""
        self.has_news = True
        """Slurm has something to tell, or to be told."""
        self._polled = -math.inf

    def update(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            before = self.flights.get(entry.id)
            if before and (entry.token != before.entry.token or entry.state not in UNFINISHED):
                self.has_news |= before.is_pending
                self.flights.pop(entry.id).ticket.destroy()
            if entry.token and entry.state in UNFINISHED:
                handed = msgspec.json.decode(entry.place or "", type=Handed)
                new = Flight(entry, handed, self._files.ticket(entry.token))
                flight = self.flights.setdefault(entry.id, new)
                flight.entry, flight.handed = entry, handed

    def look(self, now: float) -> bool:
        """At the tickets. Gives whether a job has ended."""
        has_ended = False
        for flight in self.flights.values():
            if flight.is_pending and (began := flight.ticket.began()):
                self._rooms.began(flight, now)
                self._change(flight, state=RUNNING, started=min(began, now))
            elif not flight.is_pending and not flight.note and (note := flight.ticket.note()):
                flight.note, has_ended = note, True
                self._rooms.stir(flight, now)
        return has_ended

    def is_poll_due(self, now: float) -> bool:
        every = self.flights.values()
        is_over = [bool(flight.note or flight.must_end) for flight in every]
        # One that a slow epilog keeps from ending is not asked about again and again.
        is_fresh = any(f.must_end or (f.note and now < f.note.ended + _BUSY_SECONDS) for f in every)
        if (is_fresh and all(is_over)) or any(flight.must_end for flight in every):
            return now > self._polled + _LAST_SECONDS
        is_unseen = any(flight.is_pending and flight.record is None for flight in every)
        if self.has_news or is_unseen or any(is_over):
            return now > self._polled + _BUSY_SECONDS
        return bool(every) and now > self._polled + _QUIET_SECONDS

    def poll(self) -> None:
        """Raises `UnreachableError`. No sbatch of an earlier runner may be under way."""
        self._polled = time.time()
        records = self._slurm.jobs()
        self.active = sum(not record.has_ended for record in records.values())
        names = {flight.handed.name: flight for flight in self.flights.values()}
        if lost := [
            f for name, f in names.items() if name not in records and not f.ticket.revoke()
        ]:
            since = min(flight.handed.when for flight in lost)
            records |= self._slurm.accounted([flight.handed.name for flight in lost], since)
        for name, flight in names.items():
            flight.record = records.get(name)
            self._follow(flight)
        ours = re.compile(rf".*\.{self._files.tag}[0-9a-f]{{16}}")
        void = [
            record.id
            for name, record in records.items()
            if record.state == client.PENDING and name not in names and ours.fullmatch(name)
        ]
        if void:
            self._slurm.cancel(void, only_pending=True)
        if ending := {f.record.id: f for f in names.values() if f.record and f.must_end}:
            self._slurm.cancel(ending, only_pending=False)
            for flight in ending.values():
                flight.is_told_to_end = True
        self.has_news = bool(ending)

    def submitted(self, id: int, slurm_id: int | None) -> None:
        if (flight := self.flights.get(id)) is None:  # a command has taken it back meanwhile
            self.has_news = True
        else:
            flight.handed.slurm_id = slurm_id
            self._change(flight, place=flight.handed.text())

    def take_back(self, flight: Flight) -> bool:
        """Unless it has begun. The next poll tells Slurm."""
        if is_back := flight.ticket.revoke():
            self._change(flight, state=WAITING, token="", place=None, device=None)
        return is_back

    def _follow(self, flight: Flight) -> None:
        record = flight.record
        if record is None and flight.ticket.is_void:  # it never reached Slurm, or was lost there
            self.take_back(flight)
        elif record is None or flights.is_of_another_run(flight, record):
            self._conclude(flight, flights.from_note(flight))
        elif record.has_ended:
            self._conclude(flight, record)
        elif flight.ticket.is_void:
            self.take_back(flight)
        elif flight.handed.slurm_id != record.id:
            flight.handed.slurm_id = record.id
            self._change(flight, place=flight.handed.text())

    def _conclude(self, flight: Flight, record: Record) -> None:
        entry, was_void = flight.entry, flight.ticket.is_void
        has_begun = not flight.ticket.revoke()
        # After a crash, the controller may call a job completed that no node has begun.
        if not has_begun and (was_void or record.state in (*client.NODE_FAULTS, client.COMPLETED)):
            self.take_back(flight)
            return
        state, reason = flights.ending(flight, record, has_begun)
        if has_begun and record.state:
            error = "" if state == DONE else reason or listing.cause("", record.status)
            self._timing.learn(flight, self._job_of(entry), record, error)
        self._rooms.stir(flight, time.time())
        if state == WAITING:
            with contextlib.suppress(OSError):
                self._files.log(entry.id, entry.attempt + 1).write_text(f"hetsched: {reason}\n")
            cleared = {"token": "", "place": None, "device": None, "started": None}
            self._change(flight, state=state, attempt=entry.attempt + 1, reason=reason, **cleared)
            return
        flight.handed.slurm_id = record.id or None
        self._change(
            flight,
            state=state,
            started=record.start if has_begun else None,
            ended=record.end or time.time(),
            exit_status=record.status if has_begun and (record.status or state == DONE) else None,
            reason=reason or entry.reason,
            place=flight.handed.text(),
        )
        notices.send(self._files, [entry])

    def _change(self, flight: Flight, **fields: object) -> None:
        """Only if a command has not taken the job back meanwhile."""
        entry = flight.entry
        with self._files.holding("handing"):
            if [own.token for own in self._store.entries([entry.id])] == [entry.token]:
                self._store.change([(entry.id, entry.attempt)], UNFINISHED, **fields)
