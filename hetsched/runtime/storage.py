"""Keeping host memory and its copies on devices coherent.

Each range that was ever passed to a job is a `Region` with its own replica per device,
so slices need no aligned sub-buffers and disjoint ones can be on different devices.
At most one replica of any byte is newer than the host: its region's `dirty`.

The engine orders jobs whose ranges overlap. The lock covers what that leaves open:
two readers that both need a dirty range, and eviction.
"""

import functools
import itertools
import threading
import weakref
from typing import Any

import numpy as np

from hetsched.core.values import Work
from hetsched.opencl.alignment import address_of
from hetsched.opencl.values import ImageLayout
from hetsched.runtime.spans import Marks, SpanIndex
from hetsched.runtime.station import Replica, Station

_serial = itertools.count(1)


class Region:
    __slots__ = (
        "__weakref__",
        "address",
        "dirty",
        "hi",
        "host",
        "id",
        "lo",
        "readers",
        "replicas",
        "users",
        "writer",
    )

    def __init__(self, host: np.ndarray, lo: int, hi: int) -> None:
        self.id = next(_serial)
        self.lo, self.hi = lo, hi
        self.host = host[lo:hi]
        self.address = address_of(self.host)
        self.replicas: dict[tuple[Station, ImageLayout | None], Replica] = {}
        self.dirty: Replica | None = None
        self.users: weakref.WeakValueDictionary[int, Any] | None = None
        """The arrays that are this slice. Without any, the region can be forgotten."""
        # The engine's, under its lock: the last pending writer, and the readers since.
        self.writer: Any = None
        self.readers: dict[Any, None] = {}


class Storage:
    def __init__(self, host: np.ndarray, initialised: bool) -> None:
        self.whole = Region(host, 0, host.nbytes)
        self.spoiled: Marks[Any] = Marks()
        """Ranges whose writer failed, with the failure."""
        self.recent_work: list[Work] = []
        """The last launches that wrote it."""
        self._initialised: Marks[bool] = Marks()
        if initialised:
            self._initialised.put(0, host.nbytes, True)
        self._lock = threading.RLock()
        self._slices: SpanIndex[Region] | None = None
        self._slices_until_sweep = 64
        self._sole: Replica | None = None
        """The last replica written, while nothing else has happened since."""

    def region(self, lo: int, hi: int, user: object) -> Region:
        """The region for a range, kept for as long as `user` lives."""
        if (lo, hi) == (0, self.whole.hi):
            return self.whole
        with _SLICING:
            if self._slices is None:
                self._slices = SpanIndex()
            same = (r for r in self._slices.overlapping(lo, lo + 1) if (r.lo, r.hi) == (lo, hi))
            region = next(same, None)
            if region is None:
                self._sweep(self._slices)
                region = Region(self.whole.host, lo, hi)
                region.users = weakref.WeakValueDictionary()
                if lo < hi:
                    self._slices.add(lo, hi, region)
            assert region.users is not None
            region.users[id(user)] = user
            return region

    def _sweep(self, slices: SpanIndex[Region]) -> None:
        self._slices_until_sweep -= 1
        if not self._slices_until_sweep:
            for region in [r for r in slices if not r.users and r.dirty is None]:
                slices.discard(region.lo, region.hi, region)
            self._slices_until_sweep = 64 + sum(1 for _ in slices)

    def overlapping(self, region: Region) -> list[Region]:
        """The regions that share a byte with this one, itself included."""
        if self._slices is None:
            return [region]
        with _SLICING:
            return [self.whole, *self._slices.overlapping(region.lo, region.hi)]

    def bytes_to_move(self, region: Region, station: Station, layout: ImageLayout | None) -> int:
        """What `on_device` would have to copy now."""
        replica = region.replicas.get((station, layout))
        if replica is not None and replica.valid:
            return 0
        down = sum(other.hi - other.lo for other in self.overlapping(region) if other.dirty)
        in_place = station.works_in_place(region.address, layout)
        return down if in_place or self.is_blank(region) else down + region.hi - region.lo

    def is_blank(self, region: Region) -> bool:
        """Whether nothing has ever been put there."""
        return not self._initialised.find(region.lo, region.hi)

    def on_device(self, region: Region, station: Station, layout: ImageLayout | None) -> Replica:
        """An up-to-date replica."""
        replica = region.replicas.get((station, layout))
        if replica is None:
            replica = station.new_replica(region.host, layout)
            replica.evict = functools.partial(_evict, weakref.ref(self), weakref.ref(region))
        if replica.last_used < station.clock:
            replica.last_used = station.clock
        if not replica.valid:
            with self._lock:
                self._sole = None
                region.replicas[station, layout] = replica
                for other in self.overlapping(region):
                    station.moved += self._flush(other)
                if replica.nbytes and self._initialised.find(region.lo, region.hi):
                    station.driver.upload(replica.memory, region.host, layout)
                    station.moved += replica.nbytes
                replica.valid = True
        return replica

    def written_on_device(self, region: Region, replica: Replica) -> None:
        if self._sole is not replica:
            with self._lock:
                self._outdate(region)
                replica.valid = True
                region.dirty = replica if replica.nbytes else None
                self._sole = replica

    def on_host(self, region: Region, to_change: bool = False) -> int:
        """Bring `region.host` up to date. Return the bytes copied."""
        moved = 0
        with self._lock:
            for other in self.overlapping(region):
                dirty = other.dirty
                part = other is not region and _covers(other, region) and not to_change
                if dirty and part and not dirty.layout:
                    # Reading one flag must not fetch the whole array.
                    offset = region.lo - other.lo
                    dirty.station.driver.download_part(region.host, dirty.memory, offset)
                    moved += region.host.nbytes
                else:
                    moved += self._flush(other)
        return moved

    def before_host_write(self, region: Region) -> None:
        """All of `region.host` is about to be replaced."""
        with self._lock:
            for other in self.overlapping(region):
                if not _covers(region, other):
                    self._flush(other)
            self._outdate(region)

    def mark(self, region: Region, failure: object | None) -> None:
        """Note that the region's writer failed, or with None that it is sound again."""
        if failure is not None or self.spoiled.ranges:
            with _SLICING:
                self.spoiled.put(region.lo, region.hi, failure)

    def _outdate(self, region: Region) -> None:
        self._sole = None
        self._initialised.put(region.lo, region.hi, True)
        for other in self.overlapping(region):
            other.dirty = None
            for replica in other.replicas.values():
                replica.valid = False

    def _flush(self, region: Region) -> int:
        dirty = region.dirty
        if dirty is None:
            return 0
        dirty.station.driver.download(region.host, dirty.memory, dirty.layout)
        region.dirty = self._sole = None
        return dirty.nbytes


_SLICING = threading.Lock()
"""Guards every storage's index of slices. Unlike a storage's lock, it is never held for long."""


def _covers(outer: Region, inner: Region) -> bool:
    return outer.lo <= inner.lo and inner.hi <= outer.hi


def _evict(
    storage_ref: "weakref.ref[Storage]", region_ref: "weakref.ref[Region]", replica: Replica
) -> None:
    storage, region = storage_ref(), region_ref()
    if storage is not None and region is not None:
        with storage._lock:
            if region.dirty is replica:
                storage._flush(region)
            storage._sole = None
            region.replicas.pop((replica.station, replica.layout), None)
