"""Managed arrays: they stay on the devices between launches and move only when needed."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import numpy as np
import numpy.typing as npt

from hetsched.errors import ArgumentError, HetschedError, UsageError
from hetsched.memory.operands import Managed
from hetsched.memory.scalars import shown
from hetsched.memory.storage import Storage
from hetsched.opencl.advice import advice, missing_attribute
from hetsched.opencl.alignment import address_of, aligned_bytes
from hetsched.opencl.values import is_pyopencl_array


class Owner(Protocol):
    """The runtime's part: it orders what the host does among the jobs."""

    def check_open(self) -> None: ...
    def has_writes(self) -> bool: ...
    def read(self, use: Managed, out: np.ndarray | None, action: Callable[[], None]) -> None: ...
    def write(
        self,
        use: Managed,
        values: np.ndarray,
        action: Callable[[np.ndarray], None],
        whole: bool = True,
    ) -> None: ...
    def copy(self, source: Managed, to: Managed, action: Callable[[], None]) -> None: ...


class Array:
    """Made by `Runtime.array`, `empty`, `zeros` and `image`. Always contiguous, in C order.

    `get`, `set` and `fill` take effect in the order in which they and launches were
    submitted. The memory is released when the last reference goes.
    """

    def __init__(self, owner: Owner, storage: Storage, view: np.ndarray, lo: int) -> None:
        self._owner = owner
        self._storage = storage
        self._view = view
        """Its part of the host copy, which may be out of date."""
        self._region = storage.region(lo, lo + view.nbytes, self)
        self._read = Managed(storage, self._region, written=False)
        self._written = Managed(storage, self._region, written=True)
        self._kind = owner, view.dtype, bool(view.size)
        """What decides whether a kernel can take it."""
        self._channel_order: str | None = None
        self.shape: tuple[int, ...] = view.shape
        self.dtype: np.dtype = view.dtype
        self.ndim: int = view.ndim
        self.size: int = view.size
        self.nbytes: int = view.nbytes

    def get(self, out: np.ndarray | None = None) -> np.ndarray:
        """Wait for the jobs that write this array, and return a copy of its contents."""
        return self._get(self._view, out)

    def _get(self, view: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        if out is not None:
            _check_like(view, out, "get(out=)")
            if not out.flags.writeable:
                raise ArgumentError("get(out=) was given a read-only array. Pass a writable one.")
        result = np.empty(view.shape, view.dtype) if out is None else out

        def read() -> None:
            self._storage.on_host(self._region)
            result[...] = view

        self._owner.read(self._read, out, read)
        return result

    def set(self, values: npt.ArrayLike) -> None:
        """Replace the contents. `values` may be refilled as soon as this returns."""
        source = to_numpy(values, self.dtype)
        _check_like(self._view, source, "set")
        self._owner.write(self._written, source, self._overwrite)

    def fill(self, value: Any) -> None:
        """Set every element to `value`."""
        self._owner.write(self._written, _one(value, self.dtype), self._overwrite)

    def copy(self) -> "Array":
        """A new managed array with these contents, once the jobs that write them have ended."""
        twin = new_array(self._owner, self.shape, self.dtype)
        twin._channel_order = self._channel_order

        def copy() -> None:
            self._storage.on_host(self._region)
            twin._overwrite(self._view)

        if self.size:
            self._owner.copy(self._read, twin._written, copy)
        return twin

    def reshape(self, *shape: Any) -> "Array":
        """The same memory with another shape."""
        return self._derive(lambda view: view.reshape(*shape))

    def view(self, dtype: npt.DTypeLike) -> "Array":
        """The same memory read as another dtype."""
        return self._derive(lambda view: view.view(_plain_dtype(dtype)))

    def __getitem__(self, index: Any) -> Any:
        """A part that shares this array's memory. Kernels take only contiguous ones."""
        parts = index if isinstance(index, tuple) else (index,)
        basic = (int, np.integer, slice, type(None), type(...))
        if all(isinstance(part, basic) and not isinstance(part, bool) for part in parts):
            view = self._view[parts if any(part is ... for part in parts) else (*parts, ...)]
            if view.flags.c_contiguous:
                return self._derive(lambda _: view)
            return StridedSlice(self, view)
        raise ArgumentError(
            f"A managed array takes whole numbers and slices as indices, not [{index!r}]. "
            "Index the result of get()."
        )

    def __setitem__(self, index: Any, values: npt.ArrayLike) -> None:
        part = self[index]
        if np.ndim(values):
            part.set(values)
        else:
            part.fill(values)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise UsageError("A managed array can be read only by copying it.")
        return self.get() if dtype is None else self.get().astype(dtype, copy=False)

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get().item())

    def __float__(self) -> float:
        return float(self.get().item())

    def __eq__(self, other: object) -> Any:
        """Compares the contents, as NumPy does, so that `flag[0] == 0` means what it says."""
        return self.get() == other

    def __ne__(self, other: object) -> Any:
        return self.get() != other

    __hash__ = object.__hash__

    def _arithmetic(self, *others: object) -> Any:
        if others and isinstance(others[0], np.ndarray | np.generic):
            return NotImplemented  # NumPy then reads this array, and does it on the host
        raise ArgumentError(
            "A managed array has no arithmetic. Compute on its get(), launch a kernel, or pass it "
            "to Runtime.submit, where it arrives as a PyOpenCL array."
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _arithmetic
    __rpow__ = __matmul__ = __rmatmul__ = __neg__ = __pos__ = __abs__ = __invert__ = _arithmetic
    __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = _arithmetic
    __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _arithmetic

    @property
    def data(self) -> NoReturn:
        raise missing_attribute("A managed array", "data")

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        return f"<hetsched.Array shape={self.shape} dtype={self.dtype}>"

    def __reduce__(self) -> Any:
        raise UsageError("A managed array cannot be pickled or copied. Use its get() instead.")

    def _derive(self, change: Callable[[np.ndarray], np.ndarray]) -> "Array":
        try:
            view = change(self._view)
        except ValueError as error:
            raise ArgumentError(f"{self!r}: {error}.") from None
        lo = address_of(view) - self._storage.whole.address if view.size else 0
        derived = Array(self._owner, self._storage, view, lo)
        derived._channel_order = self._channel_order
        return derived

    def _overwrite(self, values: np.ndarray) -> None:
        self._storage.written_on_host(self._region)  # first, so that no eviction writes over it
        self._view[...] = values
        self._storage.mark(self._region, None)


class StridedSlice:
    """Such as `a[::2]` or `m[:, 3:5]`. The host can read and write it, but a kernel cannot."""

    def __init__(self, parent: Array, view: np.ndarray) -> None:
        self._view = view
        self.shape, self.dtype, self.ndim, self.size = view.shape, view.dtype, view.ndim, view.size
        start = address_of(parent._view)
        low, high = ((end - start) // view.itemsize for end in np.lib.array_utils.byte_bounds(view))
        self._span: Array = parent.reshape(-1)[low:high]
        """From its first element to its last."""

    def get(self, out: np.ndarray | None = None) -> np.ndarray:
        return self._span._get(self._view, out)

    def set(self, values: npt.ArrayLike) -> None:
        _check_like(self._view, source := to_numpy(values, self.dtype), "set")
        self._write(source)

    def fill(self, value: Any) -> None:
        self._write(_one(value, self.dtype))

    def _write(self, values: np.ndarray) -> None:
        span = self._span

        def write(values: np.ndarray) -> None:
            span._storage.on_host(span._region)
            span._storage.written_on_host(span._region)
            self._view[...] = values

        span._owner.write(span._written, values, write, whole=False)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.get(), dtype, copy=None)

    def __repr__(self) -> str:
        return f"<strided slice of a hetsched.Array, shape={self.shape} dtype={self.dtype}>"


def new_array(owner: Owner, shape: Any, dtype: npt.DTypeLike) -> Array:
    owner.check_open()
    dtype = _plain_dtype(dtype)
    try:
        like = np.broadcast_to(np.empty((), dtype.base), shape)
        host = aligned_bytes(like.size * dtype.itemsize)
    except (TypeError, ValueError, MemoryError) as error:
        raise ArgumentError(f"Cannot make a {dtype} array of shape {shape!r}: {error}.") from None
    view = host.view(dtype.base).reshape(like.shape + dtype.shape)
    return Array(owner, Storage(host), view, 0)


def zeros(owner: Owner, shape: Any, dtype: npt.DTypeLike) -> Array:
    array = new_array(owner, shape, dtype)
    array._overwrite(np.zeros((), array.dtype))
    return array


def array_of(owner: Owner, values: Any, dtype: npt.DTypeLike | None) -> Array:
    wanted = None if dtype is None else _plain_dtype(dtype)
    source = to_numpy(values, wanted)
    array = new_array(owner, source.shape, source.dtype if wanted is None else wanted)
    if not np.can_cast(source.dtype, array.dtype, "same_kind") and array.dtype.kind not in "iub":
        raise ArgumentError(
            f"A {source.dtype} array does not convert to {array.dtype}. Use astype."
        )
    if owner.has_writes():
        owner.write(array._written, source, array._overwrite)
    else:
        array._overwrite(source)  # no job knows of it yet
    return array


def to_numpy(values: Any, dtype: np.dtype | None = None) -> np.ndarray:
    """Any kind of array as NumPy's. Lists and numbers, which have no dtype, get `dtype`."""
    if type(values) is np.ndarray:
        return values  # and `np.ma` stays unloaded, which takes longer than most launches
    if isinstance(values, np.ma.MaskedArray):
        raise ArgumentError("A masked array would lose its mask. Pass its filled() or its data.")
    if is_pyopencl_array(values):
        values = values.get()
    if dtype is not None and not hasattr(values, "dtype"):
        return _exact(values, dtype, "A managed array")
    try:
        return np.asarray(values)
    except HetschedError:
        raise
    except ValueError as error:
        raise ArgumentError(f"Cannot make an array of {shown(values)}: {error}") from None


def _check_like(view: np.ndarray, other: object, call: str) -> None:
    if not (
        isinstance(other, np.ndarray)
        and other.shape == view.shape
        and other.dtype.newbyteorder("=") == view.dtype
    ):
        raise ArgumentError(
            f"{call} needs a {view.dtype} array of shape {view.shape}, not {shown(other)}. "
            f"{advice(other) or 'Convert it with astype or reshape.'}"
        )


def _one(value: Any, dtype: np.dtype) -> np.ndarray:
    if (element := _exact(value, dtype, "fill")).shape:
        raise ArgumentError(f"fill takes one value, not {shown(element)}. Use set.")
    return element


def _exact(value: Any, dtype: np.dtype, call: str) -> np.ndarray:
    """`value` as `dtype`, refusing what would be cut off, wrap around or overflow."""
    try:
        with np.errstate(all="raise", under="ignore"):
            converted = np.array(value, dtype)
        if dtype.kind in "iub" and not np.array_equal(converted, value):
            raise ValueError("it would change")
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ArgumentError(f"{call}: {shown(value)} does not fit {dtype} ({error}).") from None
    return converted


def _plain_dtype(dtype: npt.DTypeLike) -> np.dtype:
    try:
        result = np.dtype(dtype)
    except TypeError as error:
        raise ArgumentError(f"{error}.") from None
    if result.hasobject or not result.itemsize or result.kind in "UT":
        raise ArgumentError(f"A device cannot hold the dtype {result}. Use a numeric one.")
    return result.newbyteorder("=")
