"""The memory that the lanes see. The caller's buffers are read, and never written."""

from collections import deque

import numpy as np

from hetsched.kernel.lanes.arithmetic import Value, dtype_of, rows_of
from hetsched.kernel.lanes.sample import Mask
from hetsched.kernel.types import Type

_ID_SHIFT = 48
_MAX_KEPT_BYTES = 8 << 20
"""A private or local array that would take more, over all lanes, has unknown contents."""


class Block:
    """One array. A pointer is its `base` plus an offset, so pointers are plain integers."""

    def __init__(self, id: int, name: str, space: str, size: int) -> None:
        self.name, self.space, self.size = name, space, size
        """A size of 0 is unknown."""
        self.base = np.int64(id << _ID_SHIFT)
        self.shape: tuple[int, ...] = ()
        """An image's width, height and depth."""
        self._data: np.ndarray | None = None
        self._unknown: np.ndarray | None = None
        self._starts: Value = 0
        """Where each lane's own copy begins, once lanes or groups have different contents."""
        self._stores: deque[tuple[Value, Value, np.ndarray, Type]] = deque(maxlen=4)

    def fill(self, data: np.ndarray | None) -> None:
        """Give every lane the same bytes, or unknown ones."""
        self._data, self._unknown, self._starts = data, None, 0

    def load(self, offset: Value, type: Type, mask: Mask) -> Value:
        value = None
        if self._data is not None and len(self._data) >= dtype_of(type).itemsize:
            index = self._index(offset, type)
            value = _viewed(self._data, dtype_of(type)).take(index, mode="clip")
            if self._unknown is not None:
                doubtful = _viewed(self._unknown, _flags(type)).take(index, mode="clip")
                if np.any(np.logical_and(doubtful, mask.on)):
                    return None
        for where, stored, on, stored_type in self._stores:
            if stored_type == type and (hit := (where == offset) & on & mask.on).any():
                if np.count_nonzero(hit) == mask.count:
                    value = stored
                elif value is not None:
                    value = None if stored is None else np.where(hit, stored, value)
        return value

    def store(self, offset: Value, value: Value, type: Type, mask: Mask) -> None:
        if value is None and self._data is None and not self._stores:
            return
        if self.space not in ("private", "local"):
            # Enough for a work-item to read back what it has just written.
            self._stores.append((offset, value, mask.on, type))
            return
        if self._unknown is None and not self._separate(mask):
            return
        assert self._data is not None and self._unknown is not None
        index = self._index(offset, type)
        if mask.count < len(mask.on):
            index = index[..., mask.on]
        flags = _flags(type)
        _viewed(self._unknown, flags).put(index, ~flags.type(0) if value is None else 0, "clip")
        if value is not None:
            every = np.broadcast_to(value, (*index.shape[:-1], len(mask.on)))
            _viewed(self._data, dtype_of(type)).put(index, every[..., mask.on], "clip")

    def _separate(self, mask: Mask) -> bool:
        """Give each lane, or each group, a copy of its own."""
        owners = mask.sample.lane if self.space == "private" else mask.sample.slot
        pitch, copies = -(-(self.size or 1 << 16) // 8) * 8, int(owners[-1]) + 1
        if pitch * copies > _MAX_KEPT_BYTES:
            self._data = None
            return False
        data = np.zeros((copies, pitch), np.uint8)
        self._unknown = np.full(pitch * copies, 255 * (self._data is None), np.uint8)
        if self._data is not None:
            data[:, : len(self._data)] = self._data
        self._data, self._starts = data.reshape(-1), owners * pitch
        return True

    def _index(self, offset: Value, type: Type) -> Value:
        index = (offset + self._starts) // dtype_of(type).itemsize
        return index + np.arange(rows)[:, None] if (rows := rows_of(type)) else index


def _flags(type: Type) -> np.dtype:
    return np.dtype(f"u{dtype_of(type).itemsize}")


def _viewed(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)


class Memory:
    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def allocate(self, name: str, space: str, size: int) -> Block:
        self.blocks.append(Block(len(self.blocks) + 1, name, space, size))
        return self.blocks[-1]

    def find(self, address: Value, mask: Mask) -> Block | None:
        """The block that the first running lane points into, or near to."""
        first = int(address[mask.first] if address.ndim else address)
        id = (first + (1 << _ID_SHIFT - 1)) >> _ID_SHIFT
        return self.blocks[id - 1] if 0 < id <= len(self.blocks) else None

    @staticmethod
    def offsets(address: Value) -> Value:
        """Within each lane's own block. Lanes that point into different ones count as in one."""
        spare = 64 - _ID_SHIFT
        return (address << spare) >> spare
