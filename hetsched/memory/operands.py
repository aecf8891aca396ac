"""The memory that a job touches: part of a managed array, or a caller's NumPy array."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hetsched.core.records import Use
from hetsched.core.values import Work
from hetsched.memory.device import OpenDevice, Replica
from hetsched.memory.storage import Region, Storage
from hetsched.memory.transfers import Transfers
from hetsched.opencl.alignment import HOST_ALIGNMENT, address_of, aligned_bytes
from hetsched.opencl.driver import Event
from hetsched.opencl.values import ImageLayout

_NONE: dict[object, Replica] = {}
_OVERLAP_EFFORT = 10_000


class Managed:
    """A job's use of a managed array. It holds no state of the job's, so launches can share it."""

    __slots__ = (
        "alone",
        "layout",
        "nbytes",
        "needed",
        "private",
        "record",
        "region",
        "replicas",
        "storage",
        "written",
    )

    def __init__(
        self,
        storage: Storage,
        region: Region,
        written: bool,
        layout: ImageLayout | None = None,
        private: bool = False,
    ) -> None:
        self.storage = storage
        self.region = region
        self.written = written
        self.layout = layout
        self.private = private
        """The same job writes some of this input, so it must read a copy."""
        self.nbytes = region.hi - region.lo
        self.needed = region.lo, region.hi
        """The bytes of the array whose contents the job needs."""
        self.replicas = _NONE if layout or private else region.replicas
        """By device id, those that can be used as they are if they are current."""
        self.alone = (region,)
        self.record = Use(region.id, self.nbytes, written)

    def bytes_to_move(self, target: OpenDevice) -> int:
        if self.private:
            return self.storage.bytes_off_host(self.region) + self.nbytes
        return self.storage.bytes_to_move(self.region, target, self.layout, *self.needed)

    def is_in_place(self, target: OpenDevice) -> bool:
        return target.works_in_place(0 if self.private else self.region.address, self.layout)

    def discard_if_unneeded(self) -> None:
        """Or a device that evicts the old contents would copy them over what a CPU writes."""
        if self.needed[0] == self.needed[1]:
            self.storage.written_on_host(self.region)

    def on_device(self, transfers: Transfers) -> Replica:
        if self.private:
            copy = Borrowed("a copy", aligned_copy(self.contents()), False, self.layout)
            return copy.on_device(transfers)
        if self.is_in_place(transfers.target):
            self.discard_if_unneeded()
        return self.storage.on_device(self.region, self.layout, transfers, *self.needed)

    def wrote(
        self, replica: Replica, by: Event | None, transfers: Transfers | None, work: Work
    ) -> None:
        region = self.region
        self.storage.recent_work.append(work)
        self.storage.written_on_device(region, replica, by, region.lo, region.hi)

    def contents(self) -> np.ndarray:
        """Its present bytes."""
        self.storage.on_host(self.region)
        return self.region.host


class Borrowed:
    """A job's use of a NumPy array. The kernel sees its elements in C order."""

    replicas = _NONE
    snapshot: np.ndarray | None = None
    """An input as it was at submission, plus what pending jobs have written since."""
    staged: np.ndarray | None = None
    """The bytes that the device is given, and gives back."""
    needed = True
    """False for an output that is overwritten whole, and so is not uploaded."""
    # For `Snapshots`:
    task: Any = None
    complete = False
    """Its job has written it for good."""

    def __init__(
        self, name: str, array: np.ndarray, written: bool, layout: ImageLayout | None = None
    ) -> None:
        self.name = name
        self.array = array
        self.written = written
        self.layout = layout
        self.lo, self.hi = byte_bounds(array)
        self.earlier: list[Borrowed] = []
        """The pending writes that this one comes after."""
        self.readers: list[Borrowed] = []
        """Inputs whose snapshots await this write."""
        self._staging: tuple[Transfers, Replica] | None = None
        self._returning = False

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

    def bytes_to_move(self, target: OpenDevice) -> int:
        if self._direct(target) and target.in_place and self.layout is None:
            return 0
        return self.array.nbytes * (self.needed + self.written)

    def on_device(self, transfers: Transfers) -> Replica:
        if self._staging is not None and self._staging[0] is transfers:
            return self._staging[1]  # it is passed twice
        target, value = transfers.target, self.value
        if self._direct(target):
            self.staged = as_bytes(value)
        else:
            transfers.now(self._stage_a_copy, counted=target.in_place)
        assert self.staged is not None
        replica = target.new_replica(self.staged, self.layout)
        if replica.nbytes and self.needed:
            transfers.upload(replica, self.staged)
        self._staging, self._returning = (transfers, replica), False
        return replica

    def wrote(self, replica: Replica, by: Event, transfers: Transfers | None, work: Work) -> None:
        assert transfers is not None and self.staged is not None
        if replica.nbytes and not self._returning:
            self._returning = True
            transfers.download(self.staged, replica, by)

    def copy_back(self, transfers: Transfers) -> None:
        """After the download: put what the kernel wrote into the caller's array."""
        if self.written and not self._direct(transfers.target):
            transfers.now(self._unstage, counted=transfers.target.in_place)

    def is_in_place(self, target: OpenDevice) -> bool:
        return target.works_in_place(0, self.layout)

    def shared_bytes(self, any_in_place: bool) -> np.ndarray:
        """Its bytes for several devices, aligned if one of them works on host memory."""
        array = self.array
        is_plain = array.flags.c_contiguous and is_native(array.dtype)
        if self.snapshot is not None or (
            is_plain and not (any_in_place and self.lo % HOST_ALIGNMENT)
        ):
            return as_bytes(self.value)
        self._stage_a_copy()
        assert self.staged is not None
        return self.staged

    def take_back_shared(self) -> None:
        if self.written and self.staged is not None:
            self._unstage()

    def let_go(self) -> None:
        self.staged = self._staging = None

    def _stage_a_copy(self) -> int:
        nbytes = self.array.nbytes
        self.staged = as_bytes(aligned_copy(self.value)) if self.needed else aligned_bytes(nbytes)
        return nbytes * self.needed

    def _unstage(self) -> int:
        assert self.staged is not None
        native = self.staged.view(self.array.dtype.newbyteorder("="))
        self.array[...] = native.reshape(self.array.shape)
        return native.nbytes

    def contents(self) -> np.ndarray:
        return as_bytes(aligned_copy(self.value))

    def _direct(self, target: OpenDevice) -> bool:
        """Whether the device can be handed the memory as it is."""
        if self.snapshot is not None or not self.written:
            return True
        if not (self.array.flags.c_contiguous and is_native(self.array.dtype)):
            return False
        return not target.in_place or target.works_in_place(self.lo, self.layout)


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


def element_bytes(array: np.ndarray, canvas: np.ndarray, lo: int) -> np.ndarray:
    """A view of `canvas`, which stands for the memory from address `lo`, laid out like `array`."""
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return np.ndarray(shape, np.uint8, canvas, address_of(array) - lo, strides)
