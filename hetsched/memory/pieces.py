"""One array of a launch that runs in pieces on several devices at once.

A device gets only the bytes that its piece can touch, and then holds those that it can have
written. That needs proof that no two pieces write in the same range. Without it, a device that has
its own memory works on a copy, and what it has changed is merged in at the end.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hetsched.core.values import Work
from hetsched.memory.device import OpenDevice, Replica
from hetsched.memory.operands import Borrowed, Managed, Operand, aligned_copy
from hetsched.memory.storage import Storage
from hetsched.memory.transfers import Transfers
from hetsched.opencl.alignment import aligned_bytes
from hetsched.opencl.driver import Event

MERGE_SECONDS_PER_BYTE = 1e-9
"""Keeping the original, comparing with it, and writing what differs, on one core of the host."""


class Reach(Protocol):
    unit: int
    is_separate: bool

    def touched(self, groups: range, nbytes: int) -> tuple[int, int]: ...

    def written(self, groups: range, nbytes: int) -> tuple[int, int]: ...


class SharedArray:
    """Each device's own thread calls it, for that device."""

    def __init__(self, use: Operand, reach: Reach, targets: Sequence[OpenDevice]) -> None:
        self._use, self._reach = use, reach
        if isinstance(use, Managed) and not use.private:
            self._storage, self._region = use.storage, use.region
            self._is_needed = use.needed[0] < use.needed[1]
            use.discard_if_unneeded()
        else:
            if isinstance(use, Borrowed):
                self._storage = Storage(use.shared_bytes(any(t.in_place for t in targets)))
            else:
                self._storage = Storage(aligned_copy(use.contents()))
            self._region, self._is_needed = self._storage.whole, bool(use.needed)
            if self._is_needed:
                self._storage.written_on_host(self._region)
        self._nbytes = self._region.hi - self._region.lo
        self._merged = {
            target.id
            for target in targets
            if not reach.is_separate and not target.works_in_place(self._region.address, None)
        }
        self._original = self._region.host
        self._own: dict[str, tuple[Replica, np.ndarray]] = {}
        self._results: list[np.ndarray] = []
        if self._merged:
            self._storage.on_host(self._region)
            self._original = aligned_copy(self._region.host)

    def is_merged(self, target: OpenDevice) -> bool:
        return target.id in self._merged

    def prefetch(self, target: OpenDevice, groups: range, transfers: Transfers) -> None:
        """Bring to the host what those groups will need. Later it would wait for a kernel."""
        transfers.now(lambda: self._storage.prefetch(self._region, target, *self._needed(groups)))

    def on_device(self, transfers: Transfers, groups: range) -> Replica:
        target = transfers.target
        if target.id not in self._merged:
            lo, hi = self._needed(groups)
            return self._storage.on_device(self._region, self._use.layout, transfers, lo, hi)
        if target.id not in self._own:
            result = aligned_bytes(self._nbytes)
            replica = target.new_replica(result, None)
            if replica.nbytes:
                transfers.upload(replica, self._original)
            else:
                result[:] = self._original
            self._own[target.id] = replica, result
        return self._own[target.id][0]

    def ran(self, replica: Replica, groups: range, event: Event) -> None:
        """Only once the piece has ended: until then, others may fetch what it leaves unchanged."""
        if self._use.written and replica.target.id not in self._merged:
            lo, hi = self._reach.written(groups, self._nbytes)
            start = self._region.lo
            self._storage.written_on_device(self._region, replica, event, start + lo, start + hi)

    def leave(self, transfers: Transfers, has_run: bool) -> None:
        """The device does no more for now. Fetch what must not stay there."""
        target = transfers.target
        if (own := self._own.pop(target.id, None)) is not None and has_run:
            replica, result = own
            if replica.nbytes:
                transfers.now(lambda: _download(replica, result))
            self._results.append(result)
        elif self._use.written and isinstance(self._use, Borrowed):
            transfers.now(lambda: self._storage.fetch_from(target))

    def join(self, work: Work) -> None:
        """All pieces have ended."""
        use = self._use
        if self._results:
            # Bits are compared, so that a NaN equals itself and a zero's sign counts.
            unit = self._reach.unit
            dtype, end = (
                np.dtype(f"{'u' if unit in (1, 2, 4, 8) else 'V'}{unit}"),
                self._nbytes // unit * unit,
            )
            host, original = self._region.host[:end].view(dtype), self._original[:end].view(dtype)
            for result in (result[:end].view(dtype) for result in self._results):
                np.copyto(host, result, where=result != original)
            self._storage.written_on_host(self._region)
        if isinstance(use, Borrowed):
            use.take_back_shared()
        elif use.written:
            self._storage.recent_work.append(work)

    def _needed(self, groups: range) -> tuple[int, int]:
        lo, hi = self._reach.touched(groups, self._nbytes) if self._is_needed else (0, 0)
        return self._region.lo + lo, self._region.lo + hi


def _download(replica: Replica, to: np.ndarray) -> int:
    replica.target.driver.download(to, replica.memory, None)
    return to.nbytes
