"""Feeding one of a worker's slots, so that it neither idles nor hoards jobs.

A slot is given back to the scheduler one round trip before its work should run out. Short jobs
with small results travel several to a task, since Dask's own work for a task takes milliseconds.
"""

import asyncio
import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from hetsched.cluster.jobs import ClusterFuture, ClusterJob
from hetsched.cluster.remote import Description
from hetsched.core.values import Device

SMALL_BYTES = 1 << 16
_PARCEL_JOBS = 256
_PARCEL_SECONDS = 0.5
_PARCEL_SHARE = 3
"""A parcel takes at most this fraction of a slot's share of what waits, so the last are single."""


@dataclass(eq=False)
class Parcel:
    """One task of Dask's."""

    jobs: list[ClusterJob] = field(default_factory=list)
    seconds: float = 0.0
    """Infinite if there is no measurement to go by."""
    remote: Any = None
    follower: "asyncio.Task[None] | None" = None

    def has_room(self, waiting_each: float, lead: float) -> bool:
        """`waiting_each` is the jobs that wait, for each slot."""
        count = len(self.jobs) + 1
        fair = count <= waiting_each / _PARCEL_SHARE or self.seconds < lead / 2
        return fair and count <= _PARCEL_JOBS and self.seconds < _PARCEL_SECONDS


@dataclass(eq=False)
class Slot:
    """A worker has one for each job that it can run at once."""

    device: Device
    worker: "Member"
    packing: Parcel = field(default_factory=Parcel)
    sent: list[Parcel] = field(default_factory=list)
    started: float = 0.0
    """When the first of `sent` is thought to have begun."""
    fetching: list[Parcel] = field(default_factory=list)
    """They have ended, and their results are on the way."""
    held_back: list[Parcel] = field(default_factory=list)
    """Jobs that were running when a worker died. Each waits to have the slot to itself."""
    timer: asyncio.TimerHandle | None = None

    def left(self, now: float) -> float:
        """Seconds until it has done all that it was sent."""
        first, *rest = [parcel.seconds for parcel in self.sent] or [0.0]
        return max(self.started + first - now, 0.0) + sum(rest)

    def wants_more_in(self, now: float, lead: float) -> float:
        """Infinite if that takes the end of a parcel."""
        queued = sum(max(parcel.seconds, lead / 2) for parcel in self.sent[1:])
        return math.inf if self.held_back or queued >= lead else self.left(now) - lead


@dataclass(eq=False)
class Member:
    address: str
    description: Description
    slots: list[Slot] = field(default_factory=list)
    taught: set[str] = field(default_factory=set)
    results: weakref.WeakSet[ClusterFuture] = field(default_factory=weakref.WeakSet)
