"""A job that has been handed to Slurm, and how it has ended there."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from hetsched.commands.queue.listing import CUT_SHORT
from hetsched.commands.queue.slurm import client
from hetsched.commands.queue.slurm.client import Record
from hetsched.commands.queue.slurm.tickets import REFUSED, Note, Ticket
from hetsched.core.values import Device, Work, format_seconds
from hetsched.history.jobs import CANCELLED, DONE, FAILED, WAITING, Entry

_SLACK_SECONDS = 5.0
"""Slurm's clock runs from before the job's script does, and may differ from the files'."""


class Handed(msgspec.Struct):
    """As it is stored with the job, before sbatch is called."""

    name: str
    """In Slurm. Unlike its id, this is known beforehand and never used again."""
    when: float
    device: Device
    cards: int
    cores: int
    work: Work
    predicted_seconds: float
    limit: float | None
    is_guess: bool
    """It could have had a longer limit."""
    slurm_id: int | None = None

    def text(self) -> str:
        return msgspec.json.encode(self).decode()


@dataclass
class Flight:
    entry: Entry
    handed: Handed
    ticket: Ticket
    record: Record | None = None
    """From the last poll."""
    note: Note | None = None
    is_told_to_end: bool = False

    @property
    def is_pending(self) -> bool:
        return self.entry.state == WAITING

    @property
    def must_end(self) -> bool:
        """Slurm's own limit is in whole minutes."""
        entry = self.entry
        due = (entry.started or math.inf) + (entry.request.timeout or math.inf)
        is_over = self.is_pending or self.note or self.is_told_to_end
        return not is_over and (bool(entry.cancelling) or time.time() > due)


class Ending(NamedTuple):
    state: str
    """`WAITING` for one that is to run again."""
    reason: str = ""


def is_of_another_run(flight: Flight, record: Record) -> bool:
    """A controller that has crashed may start a job again, or take another's end for its own.

    It may also miss the end, and later stop a job that has long ended by itself.
    """
    if record.state == client.PENDING:
        return flight.note is not None
    if record.state == client.COMPLETED:
        return bool((note := flight.ticket.note()) and note.status)
    if record.state in (client.TIMEOUT, client.CANCELLED, *client.NODE_FAULTS):
        note = flight.ticket.note()
        if note and not note.was_signalled and note.ended + _SLACK_SECONDS < (record.end or 0.0):
            return True
    return record.status == REFUSED and flight.ticket.began() is not None


def from_note(flight: Flight) -> Record:
    """For a job that has begun, and of whose run Slurm has no record."""
    id, limit = flight.handed.slurm_id or 0, flight.handed.limit or math.inf
    if (note := flight.ticket.note()) is None:
        return Record(id, "", flight.ticket.began(), None, 0.0, None, "", "")
    seconds = max(note.ended - note.began, 0.0)
    state = "FAILED" if note.status else client.COMPLETED
    if note.was_signalled:
        state = client.TIMEOUT if seconds + _SLACK_SECONDS >= limit else client.CANCELLED
    return Record(id, state, note.began, note.ended, seconds, note.status, "", "")


def ending(flight: Flight, record: Record, has_begun: bool) -> Ending:
    entry, state = flight.entry, record.state
    limit, timeout = format_seconds(flight.handed.limit or 0.0), entry.request.timeout or math.inf
    if state == client.COMPLETED:
        return Ending(DONE)
    if entry.cancelling:
        return Ending(CANCELLED, "It was cancelled.")
    if state in (client.CANCELLED, client.TIMEOUT) and record.seconds + 1 >= timeout:
        return Ending(FAILED, f"It was ended at its timeout of {timeout:g} s.")
    if state == client.CANCELLED:
        return Ending(CANCELLED, "It was cancelled in Slurm.")
    if state == client.TIMEOUT and flight.handed.is_guess:
        return Ending(
            WAITING,
            f"{CUT_SHORT}, {limit}, has cut short Slurm's job {record.id}. "
            "It runs again from its beginning, with the full limit.",
        )
    if state == client.TIMEOUT:
        return Ending(FAILED, f"It reached the longest time that Slurm allows it, {limit}.")
    if not state:
        return Ending(FAILED, "It left no exit status, and Slurm no longer knows how it ended.")
    if state != "FAILED":
        return Ending(FAILED, f"It was ended by Slurm, as {state}.")
    if not has_begun:
        return Ending(
            FAILED,
            f"It could not be started on {record.nodes} (Slurm's reason: {record.reason}). "
            f"The nodes must be able to write to {flight.ticket.folder.parent.parent}.",
        )
    return Ending(FAILED, "" if record.status else f"It failed in Slurm: {record.reason}.")
