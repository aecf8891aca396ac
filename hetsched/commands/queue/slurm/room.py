"""How much of each kind of node our jobs can count on, and from when."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hetsched.commands.queue.slurm.flights import Flight
from hetsched.commands.queue.slurm.kinds import Kind
from hetsched.core.policy import remaining
from hetsched.core.programs.search import Releases

Pool = tuple[str, bool]
"""A kind's cards, or else its cores."""
_STARTING_SECONDS = 15.0
"""Slurm starts a job on free nodes within a few seconds. One that is pending for longer shows that
they are not free for us: reserved, short of memory, or beyond a limit."""
_FIRST_WAIT = 60.0
"""Expected of a busy kind on which nothing has waited yet. It is short, so that long jobs try."""
_PLACES_IN_LINE = 16
"""On a busy kind so many jobs may wait side by side, since Slurm's priority grows with age."""
_NEVER = 1e8


class Room(NamedTuple):
    releases: Releases
    spare: int
    """The units for which more jobs may be handed over."""
    wait: float
    """For the units that others have."""


def pool_of(flight: Flight) -> Pool:
    return flight.handed.device.id, bool(flight.handed.cards)


def _width(flight: Flight) -> int:
    return flight.handed.cards or flight.handed.cores


class Rooms:
    def __init__(self) -> None:
        self._sizes: dict[Pool, tuple[int, int]] = {}
        """Its units, and how many of them others have."""
        self._waits: dict[Pool, float] = {}
        self._doubted_until: dict[Pool, float] = {}
        self._stirred: dict[Pool, float] = {}
        """When one of ours last began or ended there."""

    def survey(self, kinds: Sequence[Kind], flights: Collection[Flight], now: float) -> None:
        self._sizes = {}
        for kind in kinds:
            counts = (kind.cores, kind.free_cores), (kind.cards, kind.free_cards)
            for of_cards, (size, free) in zip((False, True), counts, strict=True):
                ours = sum(  # one that has only just been handed over may have begun unseen
                    _width(flight)
                    for flight in flights
                    if pool_of(flight) == (kind.id, of_cards)
                    if not flight.is_pending or now < flight.handed.when + _STARTING_SECONDS
                )
                self._sizes[kind.id, of_cards] = size, max(size - free - ours, 0)

    def stir(self, flight: Flight, now: float) -> None:
        self._stirred[pool_of(flight)] = now

    def began(self, flight: Flight, now: float) -> None:
        if self._doubted_until.pop(pool := pool_of(flight), None) or any(
            self._sizes.get(pool, (0, 0))[1:]
        ):
            waited = now - flight.handed.when
            self._waits[pool] = (self._waits.get(pool, waited) + waited) / 2
        self.stir(flight, now)

    def gave_up(self, flight: Flight, now: float) -> None:
        """It would have waited longer still."""
        waited = 2 * (now - flight.handed.when)
        self._waits[pool_of(flight)] = max(self._waits.get(pool_of(flight), _FIRST_WAIT), waited)

    def of(self, pool: Pool, flights: Collection[Flight], widest: int, now: float) -> Room:
        size, others = self._sizes.get(pool, (0, 0))
        own = [flight for flight in flights if pool_of(flight) == pool and not flight.note]
        pending = sorted((f for f in own if f.is_pending), key=lambda flight: flight.handed.when)
        releases = [
            (remaining(start, start + flight.handed.predicted_seconds, now), _width(flight))
            for flight in own
            if (start := flight.entry.started)
        ]
        held = sum(count for _, count in releases)
        free, wait = max(size - others - held, 0), self._waits.get(pool, _FIRST_WAIT)
        if pending:
            first = pending[0]
            wait = max(wait, now - first.handed.when)
            if first.record and first.record.start and (said := first.record.start - now) > 0:
                # Slurm takes every job to run to its limit, so its word is late.
                wait = min(said, math.sqrt(said * wait))
            quiet = now - max(first.handed.when, self._stirred.get(pool, 0.0))
            if free >= _width(first) and quiet > _STARTING_SECONDS:
                self._doubted_until[pool] = now + max(wait, _FIRST_WAIT)
        if now < self._doubted_until.get(pool, 0.0):
            free = 0
        later = max(min(size - held - free, _PLACES_IN_LINE * widest), 0)
        releases += [(0.0, free), (wait, later), (_NEVER, max(widest - held - free - later, 0))]
        ahead = max((held + free) // 2, widest)  # so that Slurm always has the next at hand
        spare = free + later + ahead - sum(map(_width, pending))
        return Room([own for own in releases if own[1]], spare, wait)
