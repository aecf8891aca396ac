"""The memory that a job touches: part of a managed array, or a caller's NumPy array."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hetsched.opencl.alignment import address_of, aligned_bytes
from hetsched.opencl.values import ImageLayout
from hetsched.runtime.station import Replica, Station
from hetsched.runtime.storage import Region, Storage

if TYPE_CHECKING:
    from hetsched.runtime.tasks import Task

_OVERLAP_EFFORT = 10_000


class Managed:
    """A job's use of a managed array."""

    __slots__ = ("array", "layout", "name", "private", "region", "storage", "written")

    def __init__(
        self,
        name: str,
        array: object,
        storage: Storage,
        region: Region,
        written: bool,
        layout: ImageLayout | None = None,
    ) -> None:
        self.name = name
        self.array = array
        """Held only to keep its region alive."""
        self.storage = storage
        self.region = region
        self.written = written
        self.layout = layout
        self.private = False
        """The same job writes some of this input, so it must read a copy."""

    def on_device(self, station: Station) -> Replica:
        if self.private:
            return scratch_replica(self.contents(), station, self.layout)[1]
        return self.storage.on_device(self.region, station, self.layout)

    def contents(self) -> np.ndarray:
        """Its present bytes."""
        self.storage.on_host(self.region)
        return self.region.host


class Borrowed:
    """A job's use of a NumPy array. The kernel sees its elements in C order."""

    __slots__ = (
        "array",
        "earlier",
        "hi",
        "layout",
        "lo",
        "name",
        "readers",
        "snapshot",
        "staged",
        "task",
        "written",
    )

    def __init__(
        self, name: str, array: np.ndarray, written: bool, layout: ImageLayout | None = None
    ) -> None:
        self.name = name
        self.array = array
        self.written = written
        self.layout = layout
        self.lo, self.hi = byte_bounds(array)
        self.snapshot: np.ndarray | None = None
        """An input as it was at submission, plus what pending jobs have written since."""
        self.staged: Storage | None = None
        # For `HostMemory`:
        self.task: Task | None = None
        self.earlier: list[Borrowed] = []
        """The pending writes that this one comes after."""
        self.readers: list[Borrowed] = []
        """Inputs whose snapshots await this write."""

    @property
    def value(self) -> np.ndarray:
        return self.array if self.snapshot is None else self.snapshot

    def overlaps(self, other: "Borrowed") -> bool:
        if self.lo >= other.hi or other.lo >= self.hi:
            return False
        try:
            return bool(np.shares_memory(self.array, other.array, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type, unused-ignore]
        except np.exceptions.TooHardError:
            return True

    def covers(self, other: "Borrowed") -> bool:
        """Whether this surely includes every byte of `other`."""
        inside = self.lo <= other.lo and other.hi <= self.hi
        return inside and (self.hi - self.lo == self.array.nbytes or self.same_view(other))

    def same_view(self, other: "Borrowed") -> bool:
        a, b = self.array, other.array
        if (self.lo, self.hi, is_native(a.dtype)) != (other.lo, other.hi, is_native(b.dtype)):
            return False
        both_plain = a.flags.c_contiguous and b.flags.c_contiguous
        return both_plain or (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)

    def take_snapshot(self) -> None:
        self.snapshot = aligned_copy(self.array)

    def bytes_to_move(self, station: Station) -> int:
        if self._direct(station) and station.in_place and self.layout is None:
            return 0
        return self.array.nbytes * (2 if self.written else 1)

    def on_device(self, station: Station) -> Replica:
        value = self.value
        if not self._direct(station):
            value = aligned_copy(value)
            station.moved += value.nbytes if station.in_place else 0
        self.staged = Storage(as_bytes(value), initialised=True)
        return self.staged.on_device(self.staged.whole, station, self.layout)

    def copy_back(self, station: Station, replica: Replica) -> None:
        """After the kernel: put what it wrote into the caller's array."""
        assert self.staged is not None
        self.staged.written_on_device(self.staged.whole, replica)
        station.moved += self.staged.on_host(self.staged.whole)
        if not self._direct(station):
            native = self.staged.whole.host.view(self.array.dtype.newbyteorder("="))
            self.array[...] = native.reshape(self.array.shape)
            station.moved += native.nbytes if station.in_place else 0

    def contents(self) -> np.ndarray:
        return as_bytes(aligned_copy(self.value))

    def _direct(self, station: Station) -> bool:
        """Whether the device can be handed the memory as it is."""
        if self.snapshot is not None or not self.written:
            return True
        if not (self.array.flags.c_contiguous and is_native(self.array.dtype)):
            return False
        return not station.in_place or station.works_in_place(self.lo, self.layout)


Operand = Managed | Borrowed


def is_native(dtype: np.dtype) -> bool:
    """Unlike `dtype.isnative`, this looks inside subarrays."""
    return dtype.isnative and (dtype.names is None or dtype == dtype.newbyteorder("="))


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A copy in C order and native byte order."""
    copy = aligned_bytes(array.nbytes).view(array.dtype.newbyteorder("=")).reshape(array.shape)
    copy[...] = array
    return copy


def scratch_replica(
    contents: np.ndarray, station: Station, layout: ImageLayout | None
) -> tuple[Storage, Replica]:
    """A copy of `contents` on the device, tied to no array."""
    storage = Storage(aligned_copy(contents), initialised=True)
    return storage, storage.on_device(storage.whole, station, layout)


def element_bytes(array: np.ndarray, canvas: np.ndarray, lo: int) -> np.ndarray:
    """A view of `canvas`, which stands for the memory from address `lo`, laid out like `array`."""
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return np.ndarray(shape, np.uint8, canvas, address_of(array) - lo, strides)
