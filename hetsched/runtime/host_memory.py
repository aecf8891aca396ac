"""Order and ownership for the caller's NumPy arrays.

An output belongs to its job until the job ends. An input is snapshotted at submission;
where a pending job will write part of it, that job patches the snapshot as it ends,
before its Future resolves. So no job ever waits for a reader of NumPy memory.
"""

import threading
from typing import TYPE_CHECKING

import numpy as np

from hetsched.runtime.operands import Borrowed, aligned_copy, element_bytes, is_native
from hetsched.runtime.spans import SpanIndex

if TYPE_CHECKING:
    from hetsched.runtime.tasks import Task


class HostMemory:
    """Call every method with `lock` held. Take it before the engine's lock, never after."""

    def __init__(self, snapshot_limit: int) -> None:
        self.lock = threading.Condition()
        self.snapshot_limit = snapshot_limit
        self.snapshot_bytes = 0
        self._writes: SpanIndex[Borrowed] = SpanIndex()

    def has_writes(self) -> bool:
        """Whether any NumPy output is pending or failed. This one needs no lock."""
        return bool(self._writes)

    def wait_for_room(self, task: "Task") -> None:
        """Block while the snapshots are over the limit. One job is always let in."""
        needed = sum(b.array.nbytes for b in task.borrowed if not b.written)
        while needed and self.snapshot_bytes and self.snapshot_bytes + needed > self.snapshot_limit:
            self.lock.wait()

    def writers(self, use: Borrowed) -> list[Borrowed]:
        """The unfinished writes, and unread failed ones, that `use` comes after."""
        found: list[Borrowed] = []
        candidates = self._writes.overlapping(use.lo, use.hi) if self._writes else []
        while candidates:
            write = candidates.pop()
            task = write.task
            if task is None or write in found or not write.overlaps(use):
                continue
            if task.cancelled:
                candidates += write.earlier
            elif not task.settled or task.unread:
                found.append(write)
            else:
                self._forget(write)
        return found

    def enter(self, task: "Task", skip: tuple[Borrowed, ...] = ()) -> list["Task"]:
        """Take the task's snapshots and note its outputs. Return the tasks it comes after."""
        earlier = {use: [] if use in skip else self.writers(use) for use in task.borrowed}
        for use, writes in earlier.items():
            if not use.written and (writes or task.needs_snapshots):
                use.take_snapshot()
                task.snapshot_bytes += use.array.nbytes
                self.snapshot_bytes += use.array.nbytes
        for use, writes in earlier.items():
            use.task = task
            if not use.written:
                for write in writes:
                    write.readers.append(use)
            elif use not in skip:
                use.earlier = writes
                for write in writes:
                    if use.covers(write):
                        self._writes.discard(write.lo, write.hi, write)
                self._writes.add(use.lo, use.hi, use)
        return [write.task for writes in earlier.values() for write in writes if write.task]

    def leave(self, task: "Task") -> None:
        """The task has ended. Its failed writes stay on record until the failure is read."""
        for use in task.borrowed:
            if task.failure is None:
                for reader in use.readers:
                    _patch(reader, use)
            if task.cancelled:
                for write in use.earlier:
                    if write.task is not None and use.covers(write):
                        self._writes.add(write.lo, write.hi, write)
            use.snapshot = use.staged = None
            use.readers, use.earlier = [], []
            if not use.written or task.failure is None or task.cancelled:
                self._forget(use)
        if task.snapshot_bytes:
            self.snapshot_bytes -= task.snapshot_bytes
            task.snapshot_bytes = 0
            self.lock.notify_all()

    def forget_failures(self) -> None:
        for write in list(self._writes):
            if write.task is None or (write.task.settled and not write.task.unread):
                self._forget(write)

    def _forget(self, use: Borrowed) -> None:
        use.task = None
        if use.written:
            self._writes.discard(use.lo, use.hi, use)


def _patch(reader: Borrowed, write: Borrowed) -> None:
    """Copy into a snapshot exactly the bytes that `write` covers."""
    if reader.snapshot is None:
        return
    if write.covers(reader):
        reader.snapshot[...] = reader.array
        return
    lo = min(reader.lo, write.lo)
    written = np.zeros(max(reader.hi, write.hi) - lo, np.uint8)
    element_bytes(write.array, written, lo)[...] = 1
    mask = element_bytes(reader.array, written, lo).astype(bool)
    if not is_native(reader.array.dtype):
        mask[...] = mask.any(axis=-1, keepdims=True)
    fresh = aligned_copy(reader.array).reshape(-1).view(np.uint8)
    np.copyto(reader.snapshot.reshape(-1).view(np.uint8), fresh, where=mask.reshape(-1))
