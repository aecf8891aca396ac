"""Arguments passed by value, converted to the bytes of the parameter's declared type."""

import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetsched.errors import ArgumentError
from hetsched.kernel.types import Scalar, Struct, Type, Vector
from hetsched.memory import dtypes

Packer = Callable[[Any], bytes]
_REAL = (float, int, np.floating, np.integer, np.bool_)


def packer(type: Type, where: str) -> Packer:
    """A function from a caller's value to bytes. `where` names the parameter in errors."""
    if isinstance(type, Scalar):
        return _float(type, where) if type.kind == "f" else _integer(type, where)
    if isinstance(type, Vector):
        return _vector(type, where)
    if isinstance(type, Struct):
        return lambda value: _record(value, type, where)

    def refuse(value: Any) -> bytes:
        raise ArgumentError(f"{where} has a type that hetsched cannot pass.")

    return refuse


def shown(value: object) -> str:
    """A value's type, for a message."""
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic):
        return f"a {value.dtype} array of shape {value.shape}"
    text = repr(value)
    return f"a {type(value).__name__}" if len(text) > 40 or text.startswith("<") else text


def struct_code(type: Scalar) -> str:
    codes = {"f": " efd", "i": "bhiq", "u": "BHIQ", "b": "?"}[type.kind]
    return "=" + codes[type.size.bit_length() - 1]


def _integer(type: Scalar, where: str) -> Packer:
    pack = struct.Struct(struct_code(type)).pack

    def convert(value: Any) -> bytes:
        try:
            return pack(operator.index(bool(value) if isinstance(value, np.bool_) else value))
        except TypeError:
            raise ArgumentError(f"{where} needs an integer, not {shown(value)}.") from None
        except struct.error:
            limits = np.iinfo(dtypes.scalar_dtype(type))
            message = (
                f"{where} holds {limits.min} to {limits.max}, and {value} is out of that range."
            )
            raise ArgumentError(message) from None

    return convert


def _float(type: Scalar, where: str) -> Packer:
    pack = struct.Struct(struct_code(type)).pack

    def convert(value: Any) -> bytes:
        if not isinstance(value, _REAL):
            if not (
                isinstance(value, np.ndarray) and not value.shape and value.dtype.kind in "fiu"
            ):
                raise ArgumentError(f"{where} needs a real number, not {shown(value)}.")
            value = value[()]
        try:
            return pack(value)
        except (OverflowError, struct.error):
            raise ArgumentError(f"{where} cannot hold {value}: it is out of range.") from None

    return convert


def _vector(type: Vector, where: str) -> Packer:
    element = packer(type.element, where)

    def convert(value: Any) -> bytes:
        parts = value
        if isinstance(value, np.void | np.ndarray) and value.dtype.names:
            # The dtypes of `cltypes` pad three components to four.
            parts = value.item() if value.size == 1 else ()
            parts = parts[:3] if type.count == 3 and len(parts) == 4 else parts
        elif isinstance(value, complex | np.complexfloating):
            parts = (value.real, value.imag)
        elif isinstance(value, np.ndarray):
            parts = value.ravel().tolist()
        if not isinstance(parts, Sequence) or len(parts) != type.count:
            raise ArgumentError(f"{where} needs {type.count} numbers, not {shown(value)}.")
        return b"".join(map(element, parts)).ljust(type.size, b"\0")

    return convert


def _record(value: Any, type: Struct, where: str) -> bytes:
    array = np.asarray(value)
    if array.dtype.kind == "c" and type.size in (8, 16):
        array = array.astype(f"c{type.size}")
    if array.nbytes != type.size or not dtypes.fits(array.dtype, type):
        raise ArgumentError(f"{where} needs {dtypes.describe(type)}, not {shown(value)}.")
    return array.astype(array.dtype.newbyteorder("=")).tobytes()
