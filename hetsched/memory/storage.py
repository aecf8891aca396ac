"""Keeping host memory and its copies on devices coherent.

Each range that was ever passed to a job is a `Region` with its own replica on each device, so
slices need no aligned sub-buffers, and an array may be larger than a device. A `Residence` says
who holds each byte. A replica is filled from another on its device if it can be, and otherwise
through the host.

Jobs whose ranges conflict are ordered: the earlier has ended, or is enqueued on the same device.
The lock covers what that leaves open: two readers that need the same bytes, and eviction.
"""

import functools
import itertools
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from hetsched.core.chains import LOOKAHEAD
from hetsched.core.residence import Residence
from hetsched.core.spans import Marks, SpanIndex
from hetsched.core.values import Work
from hetsched.memory.device import OpenDevice, Replica
from hetsched.memory.transfers import Transfers
from hetsched.opencl.alignment import address_of
from hetsched.opencl.driver import Event
from hetsched.opencl.values import ImageLayout

_serial = itertools.count(1)
_SLICES_PER_SWEEP = 64
"""Unused slices are forgotten after so many new ones, plus as many as there are."""
HOST = None
"""As a holder. A replica that is the host memory itself holds as the host."""


class Region:
    __slots__ = (
        "__weakref__",
        "address",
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
        self.replicas: dict[object, Replica] = {}
        """Buffers by device id, and images by id and layout."""
        self.users: weakref.WeakValueDictionary[int, Any] | None = None
        """The arrays that are this slice. Without any, the region can be forgotten."""
        # The engine's, under its lock: the last pending writer, and the readers since.
        self.writer: Any = None
        self.readers: dict[Any, None] = {}


class Storage:
    def __init__(self, host: np.ndarray) -> None:
        self.whole = Region(host, 0, host.nbytes)
        self.failed: Marks[Any] = Marks()
        """Ranges whose writer failed, with the failure."""
        self.recent_work: deque[Work] = deque(maxlen=LOOKAHEAD)
        """The last launches that wrote it."""
        self.slices: SpanIndex[Region] | None = None
        self.residence: Residence[Replica | None] = Residence(host.nbytes)
        self._lock = threading.RLock()
        self._slices_until_sweep = _SLICES_PER_SWEEP
        self._sole: Replica | None = None
        """The last replica written, while nothing else has happened since."""

    def region(self, lo: int, hi: int, user: object) -> Region:
        """The region for a range, kept for as long as `user` lives."""
        if (lo, hi) == (0, self.whole.hi):
            return self.whole
        with _SLICING:
            if self.slices is None:
                self.slices = SpanIndex()
            same = (r for r in self.slices.overlapping(lo, lo + 1) if (r.lo, r.hi) == (lo, hi))
            region = next(same, None)
            if region is None:
                self._sweep(self.slices)
                region = Region(self.whole.host, lo, hi)
                region.users = weakref.WeakValueDictionary()
                if lo < hi:
                    self.slices.add(lo, hi, region)
            assert region.users is not None
            region.users[id(user)] = user
            return region

    def _sweep(self, slices: SpanIndex[Region]) -> None:
        """A replica that holds some bytes lives on in the residence."""
        self._slices_until_sweep -= 1
        if not self._slices_until_sweep:
            for region in [r for r in slices if not r.users]:
                slices.discard(region.lo, region.hi, region)
            self._slices_until_sweep = _SLICES_PER_SWEEP + sum(1 for _ in slices)

    def overlapping(self, region: Region) -> list[Region]:
        """The regions that share a byte with this one, itself included."""
        return self._within(region.lo, region.hi)

    def _within(self, lo: int, hi: int) -> list[Region]:
        if self.slices is None:
            return [self.whole]
        with _SLICING:
            return [self.whole, *self.slices.overlapping(lo, hi)]

    def is_on_host(self, region: Region) -> bool:
        """Whether all of it has been written, and `region.host` has it."""
        return all(HOST in holders for *_, holders in self.residence.runs(region.lo, region.hi))

    def bytes_off_host(self, region: Region) -> int:
        return sum(hi - lo for lo, hi, _ in self.residence.missing(HOST, region.lo, region.hi))

    def bytes_to_move(
        self, region: Region, target: OpenDevice, layout: ImageLayout | None, lo: int, hi: int
    ) -> int:
        """What `on_device` would have to copy between the host and devices now."""
        replica = region.replicas.get((target.id, layout) if layout else target.id)
        if replica is not None and replica.current:
            return 0
        in_place, nbytes = target.works_in_place(region.address, layout), 0
        for start, end, holders in self.residence.runs(lo, hi):
            if in_place or not (replica in holders - {HOST} or _beside(holders, target, layout)):
                nbytes += (end - start) * bool(holders) * ((HOST not in holders) + (not in_place))
        return nbytes

    def on_device(
        self, region: Region, layout: ImageLayout | None, transfers: Transfers, lo: int, hi: int
    ) -> Replica:
        """A replica in which the array's bytes from `lo` to `hi` are valid, or on their way."""
        target = transfers.target
        key = (target.id, layout) if layout else target.id
        replica = region.replicas.get(key)
        if replica is None:
            replica = target.new_replica(region.host, layout)
            replica.lo = region.lo
            replica.evict = functools.partial(_evict, weakref.ref(self), weakref.ref(region), key)
        replica.last_used = max(replica.last_used, target.clock)
        if not replica.current:
            with self._lock:
                self._sole, region.replicas[key] = None, replica
                if replica.nbytes:
                    self._fill(region, replica, transfers, lo, hi)
                else:
                    transfers.now(lambda: self._to_host(lo, hi))
                holder = replica if replica.nbytes else HOST
                replica.current = not self.residence.missing(holder, region.lo, region.hi)
        return replica

    def _fill(
        self, region: Region, replica: Replica, transfers: Transfers, lo: int, hi: int
    ) -> None:
        missing = self.residence.missing(replica, lo, hi)
        if replica.layout and missing:
            missing = [(region.lo, region.hi, frozenset())]  # an image is copied whole
        for start, end, holders in missing:
            if source := _beside(holders, replica.target, replica.layout):
                transfers.copy(replica, source, start, end)
            else:
                transfers.now(functools.partial(self._to_host, start, end))
                transfers.upload(replica, self.whole.host[start:end], start - replica.lo)
            transfers.filled.append(replica)
            transfers.undo.append(functools.partial(self._forget, replica, start, end))
            self.residence.copy(replica, start, end)

    def written_on_device(
        self, region: Region, replica: Replica, by: Event | None, lo: int, hi: int
    ) -> None:
        replica.written_by = by
        if self._sole is not replica:
            with self._lock:
                holder = replica if replica.nbytes else HOST
                self._write(holder, lo, hi)
                replica.current = not self.residence.missing(holder, region.lo, region.hi)
                self._sole = replica if (lo, hi) == (region.lo, region.hi) else None

    def on_host(self, region: Region) -> int:
        """Bring `region.host` up to date. Return the bytes copied."""
        with self._lock:
            return self._to_host(region.lo, region.hi)

    def prefetch(self, region: Region, target: OpenDevice, lo: int, hi: int) -> int:
        """Bring to the host those bytes that the device lacks. Return how many were copied."""
        with self._lock:
            runs = self.residence.missing(HOST, lo, hi)
            in_place = target.works_in_place(region.address, None)
            lacking = (run for run in runs if in_place or not _beside(run[2], target, None))
            return sum(self._to_host(start, end) for start, end, _ in lacking)

    def fetch_from(self, target: OpenDevice) -> int:
        """Bring to the host what only that device has. Return the bytes copied."""
        with self._lock:
            runs = self.residence.missing(HOST, 0, self.whole.hi)
            return sum(self._to_host(lo, hi) for lo, hi, at in runs if _beside(at, target, None))

    def written_on_host(self, region: Region) -> None:
        with self._lock:
            self._write(HOST, region.lo, region.hi)

    def mark(self, region: Region, failure: object | None) -> None:
        """Note that the region's writer failed, or with None that it is sound again."""
        if failure is not None or self.failed.ranges:
            with _SLICING:
                self.failed.put(region.lo, region.hi, failure)

    def _write(self, holder: Replica | None, lo: int, hi: int) -> None:
        self._sole = None
        for region in self._within(lo, hi):
            for replica in region.replicas.values():
                if replica.nbytes or holder is not HOST:
                    replica.current = False
        self.residence.write(holder, lo, hi)

    def _to_host(self, lo: int, hi: int) -> int:
        moved = 0
        for start, end, holders in self.residence.missing(HOST, lo, hi):
            source = min(filter(None, holders), key=lambda replica: bool(replica.layout))
            source.target.driver.download_part(
                self.whole.host[start:end],
                source.memory,
                source.layout,
                start - source.lo,
                source.written_by,
            )
            self._sole = None
            self.residence.copy(HOST, start, end)
            moved += end - start
        return moved

    def _forget(self, replica: Replica, lo: int, hi: int) -> None:
        with self._lock:
            self._sole, replica.current = None, False
            self.residence.drop(replica, lo, hi)


_SLICING = threading.Lock()
"""Guards every storage's index of slices. Unlike a storage's lock, it is never held for long."""


def _beside(
    holders: frozenset[Replica | None], target: OpenDevice, layout: ImageLayout | None
) -> Replica | None:
    """A buffer on the same device from which a buffer can be filled."""
    near = (r for r in holders if r is not None and r.target is target and not r.layout)
    return None if layout else next(near, None)


def _evict(
    storage_ref: "weakref.ref[Storage]",
    region_ref: "weakref.ref[Region]",
    key: object,
    replica: Replica,
) -> None:
    if (storage := storage_ref()) is not None:
        with storage._lock:
            end = replica.lo + replica.nbytes
            for lo, hi, holders in storage.residence.missing(HOST, replica.lo, end):
                if replica in holders:
                    storage._to_host(lo, hi)
            storage._forget(replica, replica.lo, end)
            if (region := region_ref()) is not None:
                region.replicas.pop(key, None)
