"""What each device has lately done, for the live page."""

from collections import deque
from dataclasses import dataclass

from hetsched.daemon.clients import Ticket

_SPELLS = 200
"""For each device. A picture can show no more."""
_GAP_SECONDS = 0.05
"""Grants of the same job are one spell if they lie closer than this."""


@dataclass(slots=True)
class Spell:
    uid: int
    name: str
    title: str
    start: float
    end: float


class Timeline:
    def __init__(self) -> None:
        self.spells: dict[str, deque[Spell]] = {}
        self.busy_seconds: dict[str, float] = {}

    def add(self, ticket: Ticket, now: float) -> None:
        for device in ticket.devices:
            self._add(ticket, device, now)

    def _add(self, ticket: Ticket, device: str, now: float) -> None:
        spells = self.spells.setdefault(device, deque(maxlen=_SPELLS))
        new = Spell(
            ticket.client.user.uid,
            ticket.work.name,
            ticket.title or ticket.owner,
            ticket.started,
            now,
        )
        last = spells[-1] if spells else None
        since = max(new.start, last.end) if last else new.start  # programs may run side by side
        self.busy_seconds[device] = self.busy_seconds.get(device, 0.0) + now - since
        if (
            last
            and (last.uid, last.name, last.title) == (new.uid, new.name, new.title)
            and new.start - last.end < _GAP_SECONDS
        ):
            last.start, last.end = min(last.start, new.start), now
        else:
            spells.append(new)
