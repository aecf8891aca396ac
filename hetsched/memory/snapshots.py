"""Order and ownership for the caller's NumPy arrays.

An output belongs to its job until the job ends. An input is snapshotted at submission;
where a pending job will write part of it, that job patches the snapshot as it ends,
before its Future resolves. So no job ever waits for a reader of NumPy memory.
"""

import threading
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from hetsched.core.spans import SpanIndex
from hetsched.memory.operands import Borrowed, aligned_copy, element_bytes, is_native


class Borrower(Protocol):
    """What this needs to know of a job."""

    borrowed: Sequence[Borrowed]
    failure: BaseException | None
    cancelled: bool
    done: bool

    @property
    def unread(self) -> bool: ...


class Snapshots:
    """Copies are made outside `lock`, which completions need."""

    def __init__(self, limit: int) -> None:
        self.submitting = threading.RLock()
        """Held from `enter` until the job is ordered. Only submitters take it."""
        self._limit, self._taken = limit, 0
        self._lock = threading.Lock()
        self._writes: SpanIndex[Borrowed] = SpanIndex()

    def has_writes(self) -> bool:
        """Whether any NumPy output is pending or failed."""
        return bool(self._writes)

    def has_room(self, job: Borrower) -> bool:
        """One job is always let in."""
        needed = sum(use.array.nbytes for use in job.borrowed if not use.written)
        return not needed or not self._taken or self._taken + needed <= self._limit

    def writers(self, use: Borrowed) -> list[Any]:
        """The jobs that `use` would come after."""
        with self._lock:
            return [write.task for write in self._earlier(use)]

    def enter(self, job: Borrower, skip: Collection[Borrowed] = ()) -> list[Any]:
        """Take the job's snapshots and note its outputs. Return the jobs that it comes after."""
        seen = None
        while True:
            with self._lock:
                earlier = {use: [] if use in skip else self._earlier(use) for use in job.borrowed}
                # A write that has ended since the copy began will not patch it.
                inputs = {use: writes for use, writes in earlier.items() if not use.written}
                if inputs == seen or not inputs:
                    return self._register(job, earlier, skip)
            seen = inputs
            for use in inputs:
                use.snapshot = aligned_copy(use.array)

    def leave(self, job: Borrower) -> None:
        """The job has ended. Its failed writes stay on record until the failure is read."""
        for use in job.borrowed if job.failure is None else ():
            with self._lock:
                use.complete = True
            for reader in use.readers:
                _patch(reader, use)
        with self._lock:
            for use in job.borrowed:
                for write in use.earlier if job.cancelled else ():
                    if write.task is not None and use.covers(write):
                        self._writes.add(write.lo, write.hi, write)
                if use.task is not None and not use.written:
                    self._taken -= use.array.nbytes
                use.snapshot, use.readers, use.earlier = None, [], []
                if not use.written or job.failure is None or job.cancelled:
                    self._forget(use)

    def forget_failures(self) -> None:
        with self._lock:
            for write in list(self._writes):
                if write.task is None or (write.task.done and not write.task.unread):
                    self._forget(write)

    def _earlier(self, use: Borrowed) -> list[Borrowed]:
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
            elif task.done and not task.unread:
                self._forget(write)
            elif use.written or not write.complete:
                found.append(write)
        return found

    def _register(
        self, job: Borrower, earlier: dict[Borrowed, list[Borrowed]], skip: Collection[Borrowed]
    ) -> list[Any]:
        for use, writes in earlier.items():
            use.task = job
            if not use.written:
                self._taken += use.array.nbytes
                for write in writes:
                    write.readers.append(use)
            elif use not in skip:
                use.earlier = writes
                self._writes.add(use.lo, use.hi, use)  # first, since `has_writes` takes no lock
                for write in writes:
                    if use.covers(write):
                        self._writes.discard(write.lo, write.hi, write)
        return [write.task for writes in earlier.values() for write in writes if write.task]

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
