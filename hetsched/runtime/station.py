"""One device as one runtime uses it, with a ledger of its memory."""

import math
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from hetsched.errors import DriverError
from hetsched.opencl.alignment import HOST_ALIGNMENT, address_of
from hetsched.opencl.driver import Driver
from hetsched.opencl.values import ImageLayout, Memory

USABLE_SHARE = 0.9
"""Of the memory that a device reports. The driver and other programs need the rest."""


class Replica:
    """A buffer or image on one device that stands for a range of host memory."""

    __slots__ = (
        "__weakref__",
        "evict",
        "last_used",
        "layout",
        "memory",
        "nbytes",
        "station",
        "valid",
    )

    def __init__(
        self, station: "Station", memory: Memory, layout: ImageLayout | None, nbytes: int
    ) -> None:
        self.station = station
        self.memory = memory
        self.layout = layout
        self.nbytes = nbytes
        """The device memory that it takes: 0 if it is the host memory itself."""
        self.valid = False
        self.last_used: float = station.clock
        self.evict: Callable[[Replica], None] | None = None
        """Saves its contents, if need be, and makes its region forget it."""

    def release(self) -> None:
        """Give the memory back now, even if a traceback still refers to this."""
        nbytes, self.nbytes = getattr(self, "nbytes", 0), 0  # Ctrl-C may cut __init__ short
        if nbytes:
            del self.memory
            self.station.freed.append(nbytes)

    __del__ = release


class Station:
    """Only the thread that holds the device's grant allocates on it or evicts from it."""

    def __init__(self, driver: Driver, memory_limit: int | None, zero_copy: bool) -> None:
        self.driver = driver
        self.device = driver.device
        self.id = driver.device.id
        self.in_place = driver.in_place and zero_copy and memory_limit is None
        self.capacity = min(int(driver.facts.memory * USABLE_SHARE), memory_limit or 2**63)
        self.max_buffer = min(driver.facts.max_buffer, self.capacity)
        self.clock = 0
        """Counts jobs. What the present one uses is never evicted."""
        self.moved = 0
        """Bytes copied so far for the present job."""
        self.freed: deque[int] = deque()
        """Sizes of dropped replicas. Any thread appends; `used` takes them off."""
        self._booked = 0
        self._replicas: weakref.WeakSet[Replica] = weakref.WeakSet()
        self._alignment = max(driver.facts.alignment, HOST_ALIGNMENT)
        self._placeholder: Memory | None = None

    @property
    def used(self) -> int:
        """Bytes of device memory that replicas hold."""
        while self.freed:
            self._booked -= self.freed.popleft()
        return self._booked

    def works_in_place(self, address: int, layout: ImageLayout | None) -> bool:
        return self.in_place and layout is None and not address % self._alignment

    def new_replica(self, host: np.ndarray, layout: ImageLayout | None) -> Replica:
        """Call with no storage's lock held: eviction takes such locks."""
        if self.works_in_place(address_of(host), layout):
            return Replica(self, self.driver.wrap(host), None, 0)
        if self.used + host.nbytes > self.capacity:
            self.evict(down_to=self.capacity - host.nbytes)
        if self.used + host.nbytes > self.capacity:
            message = f"{self.id} has no room for {host.nbytes:,} more bytes beside those in use"
            raise DriverError(message, self.id, job_specific=True)
        replica = Replica(self, self.driver.allocate(host.nbytes, layout), layout, host.nbytes)
        self._booked += host.nbytes
        self._replicas.add(replica)
        return replica

    def evict(self, down_to: float = -math.inf) -> bool:
        """Move the least recently used arrays to the host. Say whether any went."""
        before = self.used
        idle = [r for r in self._replicas if r.nbytes and r.last_used < self.clock]
        for replica in sorted(idle, key=lambda replica: replica.last_used):
            if self.used <= down_to:
                break
            if replica.evict is not None:
                replica.evict(replica)
            replica.release()
        return self.used < before

    def placeholder(self) -> Memory:
        """Stands in for an empty array, since OpenCL has no empty buffers."""
        if self._placeholder is None:
            self._placeholder = self.driver.allocate(HOST_ALIGNMENT, None)
        return self._placeholder
