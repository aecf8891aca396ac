"""Checking a launch's arguments against the kernel's signature."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetsched.errors import ArgumentError
from hetsched.execution.launches.bound import EMPTY, Bound
from hetsched.kernel.info import KernelInfo, Param
from hetsched.kernel.types import Image, Opaque, Pointer, Scalar, Vector
from hetsched.memory import dtypes, scalars
from hetsched.memory.array import Array, Owner, to_numpy
from hetsched.memory.operands import Borrowed, Managed, Operand, as_bytes
from hetsched.memory.scalars import shown
from hetsched.opencl.advice import advice
from hetsched.opencl.values import (
    ImageLayout,
    LocalMemory,
    as_sampler,
    extent_of,
    is_pyopencl_array,
)
from hetsched.runtime import images


class Signature:
    """Binds arguments for one kernel. What can be worked out once is done here."""

    def __init__(self, owner: Owner, info: KernelInfo) -> None:
        self._owner = owner
        self._info = info
        self._where = [
            f"{info.name}'s argument {i + 1}, '{param.type} {param.name}',"
            for i, param in enumerate(info.params)
        ]
        params = list(enumerate(info.params))
        self.memory = [(i, p.written, set[object]()) for i, p in params if p.is_memory]
        """With each, the kinds of managed array that have passed the checks."""
        self.special = [
            (i, p)
            for i, p in params
            if not p.is_memory and (isinstance(p.type, Pointer) or p.type == Opaque("sampler_t"))
        ]
        taken = {entry[0] for entry in (*self.memory, *self.special)}
        self.packers = [
            (i, scalars.packer(p.type, self._where[i])) for i, p in params if i not in taken
        ]
        self._arity = -1 if info.varying else len(params)

    def bind(self, args: Sequence[Any]) -> Bound:
        if len(args) != self._arity:
            raise self._wrong_signature(args)
        bound = Bound(args)
        values, may_alias = bound.values, False
        for i, pack in self.packers:
            values[i] = pack(args[i])
        for i, written, passed in self.memory:
            value = args[i]
            if type(value) is Array and value._kind in passed:
                use = value._written if written else value._read
                bound.managed.append(use)
                bound.operands.append((i, use))
                bound.nbytes += use.nbytes
                values[i] = None
                may_alias = may_alias or use.storage.slices is not None
            elif value is not None or isinstance(self._info.params[i].type, Image):
                self._bind_memory(bound, i, self._info.params[i], passed)
                bound.nbytes += value.nbytes
                may_alias = True
        for i, param in self.special:
            self._bind_special(bound, i, param)
        if may_alias and len(bound.operands) > 1:
            self._check_aliases(bound)
        return bound

    def _wrong_signature(self, args: Sequence[Any]) -> ArgumentError:
        info = self._info
        if info.varying:
            return ArgumentError(
                f"{info.name}'s argument {info.varying}, so no value fits all. Choose its "
                "type with -D."
            )
        names = ", ".join(param.name for param in info.params)
        return ArgumentError(
            f"{info.name} takes {len(info.params)} arguments ({names}) after the global and "
            f"local sizes, but {len(args)} were given."
        )

    def _bind_memory(self, bound: Bound, i: int, param: Param, passed: set[object]) -> None:
        where, given = self._where[i], bound.values[i]
        if not isinstance(given, Array | np.ndarray) and not is_pyopencl_array(given):
            raise ArgumentError(
                f"{where} needs a NumPy or managed array, "
                f"not {shown(given)}. {advice(given)}".strip()
            )
        value = given if isinstance(given, Array) else self._as_numpy(bound, given, param)
        layout: ImageLayout | None = None
        if isinstance(param.type, Pointer):
            self._check_elements(value, param.type, where)
        else:
            order = value._channel_order if isinstance(value, Array) else None
            layout = images.layout_for(value.shape, value.dtype, order, param, where)
            bound.plain = False
        use: Operand
        if not value.size:
            bound.values[i], bound.plain = EMPTY, False
            return
        if isinstance(value, Array):
            if value._owner is not self._owner:
                raise ArgumentError(
                    f"{where} was given an array of another Runtime. Pass its get()."
                )
            use = Managed(value._storage, value._region, param.written, layout)
            bound.managed.append(use)
            target = param.type.target if isinstance(param.type, Pointer) else None
            if target and (isinstance(target, Scalar) or value.dtype.itemsize == target.size):
                passed.add(value._kind)
        elif param.written and not value.flags.writeable:
            raise ArgumentError(
                f"{where} may be written by the kernel, but the array is read-only. Pass a copy."
            )
        else:
            use = Borrowed(param.name, value, param.written, layout)
            bound.borrowed = [*bound.borrowed, use]
        bound.operands.append((i, use))
        bound.values[i] = None

    def _as_numpy(self, bound: Bound, given: Any, param: Param) -> np.ndarray:
        if not is_pyopencl_array(given):
            return to_numpy(given)
        if given.queue is None or not given.flags.forc:
            raise ArgumentError(
                f"The PyOpenCL array for '{param.name}' must be contiguous and have a queue."
            )
        # As in PyOpenCL, a pointer sees the memory in its own order, and views share it.
        turned = isinstance(param.type, Pointer) and not given.flags.c_contiguous
        given = given.T if turned else given
        root, lo, hi = extent = extent_of(given)
        copy = None
        for other, earlier, is_written in bound.foreign:
            if (theirs := extent_of(other)) == extent and earlier.flags.c_contiguous:
                copy = as_bytes(earlier).view(given.dtype).reshape(given.shape)
            elif (
                is_written
                and param.written
                and root == theirs[0]
                and lo < theirs[2]
                and theirs[1] < hi
            ):
                raise ArgumentError(
                    f"{self._info.name} may write '{param.name}' and another PyOpenCL array that "
                    "overlaps it without being the same view. Pass one array and an offset."
                )
        copy = to_numpy(given) if copy is None else copy
        bound.foreign = [*bound.foreign, (given, copy, param.written)]
        return copy

    def _check_elements(self, value: Array | np.ndarray, pointer: Pointer, where: str) -> None:
        target = pointer.target
        if not dtypes.fits(value.dtype, target):
            raise ArgumentError(
                f"{where} needs {dtypes.describe(target)}, not {value.dtype}. Convert the array "
                "with astype, or use view to pass its bytes as they are."
            )
        if (
            isinstance(target, Vector)
            and target.count == 3
            and value.shape[-1:] == (3,)
            and not value.dtype.names
        ):
            raise ArgumentError(
                f"{where} takes four elements of room per {target}. Pad the last axis to 4."
            )
        if target.size and not isinstance(target, Opaque) and value.nbytes % target.size:
            raise ArgumentError(f"{where} needs a whole number of {target}, not {shown(value)}.")

    def _bind_special(self, bound: Bound, i: int, param: Param) -> None:
        value = bound.values[i]
        if isinstance(param.type, Pointer):
            if not isinstance(value, LocalMemory) or value.size <= 0:
                raise ArgumentError(
                    f"{self._where[i]} needs pyopencl.LocalMemory(nbytes) with nbytes above zero, "
                    f"not {shown(value)}."
                )
            bound.local_bytes += value.size
        elif (sampler := as_sampler(value)) is None:
            raise ArgumentError(f"{self._where[i]} needs a hetsched.Sampler, not {shown(value)}.")
        else:
            bound.values[i], bound.plain = sampler, False

    def _check_aliases(self, bound: Bound) -> None:
        """The same view twice is one buffer. An input that overlaps an output is copied."""
        if not bound.borrowed and len({use.storage for use in bound.managed}) == len(bound.managed):
            return
        params = self._info.params
        for at, (position, second) in enumerate(bound.operands):
            for earlier, (other, first) in enumerate(bound.operands[:at]):
                if isinstance(first, Managed) and isinstance(second, Managed):
                    a, b = first.region, second.region
                    same = a is b and first.layout == second.layout
                    overlap = first.storage is second.storage and a.lo < b.hi and b.lo < a.hi
                    if overlap and not same and first.written != second.written:
                        i, read = (at, second) if first.written else (earlier, first)
                        copy = Managed(read.storage, read.region, False, read.layout, private=True)
                        bound.operands[i] = (bound.operands[i][0], copy)
                        bound.copies_an_input = True
                elif isinstance(first, Borrowed) and isinstance(second, Borrowed):
                    overlap = first.overlaps(second)
                    same = overlap and first.same_view(second) and first.layout == second.layout
                    if same:
                        if second.written:
                            first.written, first.array = True, second.array
                        bound.operands[at] = (position, first)
                        bound.borrowed = [use for use in bound.borrowed if use is not second]
                        break
                else:
                    continue
                if overlap and not same and first.written and second.written:
                    raise ArgumentError(
                        f"{self._info.name} may write both '{params[other].name}' and "
                        f"'{params[position].name}', which "
                        "overlap without being the same view. Pass one array and an offset."
                    )
