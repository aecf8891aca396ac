"""One device as one runtime uses it, with a ledger and a pool of its memory."""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from hetsched.errors import DriverError
from hetsched.opencl.alignment import HOST_ALIGNMENT, address_of
from hetsched.opencl.driver import Driver, Event
from hetsched.opencl.values import ImageLayout, Memory

USABLE_SHARE = 0.9
"""Of the memory that a device reports. The driver and other programs need the rest."""
POOLED_BUFFERS, POOLED_SHARE = 32, 1 / 8
"""Freed buffers that are kept for reuse, and their most of the capacity. Allocating can take
longer than a kernel, but what is pooled is lost to other programs."""
_GIVING_BACK_SECONDS = 1.0
"""A driver may give memory back some time after its release, from a thread of its own."""


class Replica:
    """A buffer or image on one device that stands for a range of host memory."""

    __slots__ = (
        "__weakref__",
        "current",
        "error",
        "evict",
        "failed_at",
        "last_used",
        "layout",
        "lo",
        "memory",
        "nbytes",
        "reusable",
        "target",
        "written_by",
    )

    def __init__(
        self, target: "OpenDevice", memory: Memory, layout: ImageLayout | None, nbytes: int
    ) -> None:
        self.target = target
        self.memory = memory
        self.layout = layout
        self.reusable = layout is None
        """False once the user's code has seen the buffer, and may have kept it."""
        self.lo = 0
        """Where it starts in its array."""
        self.current = False
        """All of it is valid, or will be when the commands enqueued so far have run."""
        self.written_by: Event | None = None
        self.error: DriverError | None = None
        """Of a copy into it. The jobs up to the device's clock `failed_at` have read garbage."""
        self.failed_at = 0
        self.last_used: float = target.clock
        self.evict: Callable[[Replica], None] | None = None
        """Saves its contents, if need be, and makes its array forget it."""
        self.nbytes = nbytes
        """The device memory that it takes: 0 if it is the host memory itself."""

    def release(self) -> None:
        """Give the memory back now, even if a traceback still refers to this."""
        if getattr(self, "nbytes", 0):  # Ctrl-C may cut __init__ short
            self.target.free(self)

    __del__ = release


class OpenDevice:
    """One thread at a time enqueues on a device, and only that one allocates or evicts."""

    def __init__(self, driver: Driver, memory_limit: int | None, zero_copy: bool) -> None:
        self.driver = driver
        self.device = driver.device
        self.id = driver.device.id
        self.in_place = driver.in_place and zero_copy and memory_limit is None
        self.capacity = min(int(driver.facts.memory * USABLE_SHARE), memory_limit or 2**63)
        self.max_buffer = min(driver.facts.max_buffer, self.capacity)
        self.peers: Sequence[OpenDevice] = (self,)
        """All the devices of its runtime."""
        self.clock = 0
        """Counts jobs. What the present one uses is never evicted."""
        self.finished = 0
        """The clock of the last job that is known to have ended."""
        self.used = 0
        """Bytes of device memory that replicas hold."""
        self.pool_limit = POOLED_SHARE * self.capacity
        self._pool: deque[tuple[int, Memory]] = deque(maxlen=POOLED_BUFFERS)
        self._ledger = threading.RLock()  # reentrant, since the collector may free at any time
        self._replicas: weakref.WeakSet[Replica] = weakref.WeakSet()
        self._alignment = max(driver.facts.alignment, HOST_ALIGNMENT)
        self._placeholder: Memory | None = None
        self._freeing_until = 0.0

    @property
    def may_get_room(self) -> bool:
        """The driver may still be freeing what was evicted."""
        return time.monotonic() < self._freeing_until

    def works_in_place(self, address: int, layout: ImageLayout | None) -> bool:
        return self.in_place and layout is None and not address % self._alignment

    def new_replica(self, host: np.ndarray, layout: ImageLayout | None) -> Replica:
        """Call with no storage's lock held: eviction takes such locks."""
        if self.works_in_place(address_of(host), layout):
            return Replica(self, self.driver.wrap(host), None, 0)
        nbytes = host.nbytes
        if self.used + nbytes > self.capacity:
            self.evict(down_to=self.capacity - nbytes)
        if self.used + nbytes > self.capacity:
            message = f"{self.id} has no room for {nbytes:,} more bytes beside those in use"
            raise DriverError(message, self.id, job_specific=True)
        memory = self._from_pool(nbytes) if layout is None else None
        if memory is None:
            self.trim_pool(self.capacity - self.used - nbytes)
            memory = self.driver.allocate(nbytes, layout)
        replica = Replica(self, memory, layout, nbytes)
        with self._ledger:
            self.used += nbytes
        self._replicas.add(replica)
        return replica

    def free(self, replica: Replica) -> None:
        """Its finalizer and an eviction may both call this, in different threads."""
        with self._ledger:
            nbytes, replica.nbytes = replica.nbytes, 0
            if not nbytes:
                return
            self.used -= nbytes
            if replica.reusable and nbytes <= self.pool_limit:
                self._pool.append((nbytes, replica.memory))
        del replica.memory
        self.trim_pool(self.pool_limit)

    def trim_pool(self, nbytes: float) -> bool:
        """Say whether any buffer went."""
        dropped = []  # and released after the lock
        with self._ledger:
            while self._pool and sum(size for size, _ in list(self._pool)) > nbytes:
                dropped.append(self._pool.popleft())
        return bool(dropped)

    def evict(self, down_to: float = -math.inf) -> bool:
        """Move the least recently used arrays to the host. Say whether any memory was freed."""
        before = self.used
        with self._ledger:  # a replica that is being freed has left `used` by now
            idle = [r for r in self._replicas if r.nbytes and r.last_used < self.clock]
        for replica in sorted(idle, key=lambda replica: replica.last_used):
            if self.used <= down_to:
                break
            if replica.last_used > self.finished:
                self.driver.finish()
                self.finished = self.clock - 1
            if replica.evict is not None:
                replica.evict(replica)
            replica.release()
        if has_freed := self.trim_pool(down_to - self.used) or self.used < before:
            self._freeing_until = time.monotonic() + _GIVING_BACK_SECONDS
        return has_freed

    def placeholder(self) -> Memory:
        """Stands in for an empty array, since OpenCL has no empty buffers."""
        if self._placeholder is None:
            self._placeholder = self.driver.allocate(HOST_ALIGNMENT, None)
        return self._placeholder

    def _from_pool(self, nbytes: int) -> Memory | None:
        with self._ledger:
            for entry in list(self._pool):
                if entry[0] == nbytes:
                    self._pool = deque(
                        (e for e in list(self._pool) if e is not entry), POOLED_BUFFERS
                    )
                    return entry[1]
        return None
