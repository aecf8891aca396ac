"""OpenCL C's operators and conversions, on lanes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hetsched.kernel.types import ArrayOf, Pointer, Scalar, Struct, Type, Vector

Value = Any
_PLAIN: dict[str, Callable[[Value, Value], Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "%": np.fmod,
}
_TESTS: dict[str, Callable[[Value, Value], Value]] = {
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": np.logical_and,
    "||": np.logical_or,
}


@functools.cache
def _scalar_dtype(kind: str, size: int) -> np.dtype:
    return np.dtype(f"{'u' if kind == 'b' else kind}{size}")


def dtype_of(type: Type) -> np.dtype:
    """Of one component. Pointers and handles are addresses, and aggregates bytes."""
    if isinstance(type, Vector):
        type = type.element
    if isinstance(type, Scalar):
        return _scalar_dtype(type.kind, type.size)
    return _scalar_dtype("u", 1) if isinstance(type, Struct | ArrayOf) else _scalar_dtype("i", 8)


def rows_of(type: Type) -> int:
    """The length of a value's first axis; 0 for a scalar."""
    if isinstance(type, Vector):
        return type.count
    return type.size if isinstance(type, Struct | ArrayOf) else 0


def zero(type: Type) -> Value:
    dtype = dtype_of(type)
    return np.zeros((rows, 1), dtype) if (rows := rows_of(type)) else dtype.type(0)


def convert(value: Value, type: Type) -> Value:
    if value is None:
        return None
    if isinstance(type, Scalar) and type.kind == "b":
        value = value != 0
    if value.dtype != (dtype := dtype_of(type)):
        value = value.astype(dtype)
    if isinstance(type, Vector) and value.ndim < 2:
        return np.broadcast_to(value, (type.count, value.size))
    return value


def truth(test: Value, type: Type) -> Value:
    """True is 1 in a scalar, and all ones in a vector."""
    value = convert(test, type)
    return -value if isinstance(type, Vector) else value


def binary(op: str, a: Value, b: Value, type: Type) -> Value:
    if a is None or b is None:
        return None
    if op in _TESTS:
        return truth(_TESTS[op](a, b), type)
    if op in _PLAIN:
        return _PLAIN[op](a, b)
    if op == "/":
        return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    distance = (b & (8 * a.dtype.itemsize - 1)).astype(a.dtype)
    return a << distance if op == "<<" else a >> distance


def unary(op: str, value: Value, type: Type) -> Value:
    if value is None:
        return None
    return truth(value == 0, type) if op == "!" else -value if op == "-" else ~value


def step_of(type: Type) -> int:
    """What adding one adds."""
    return max(type.target.size, 1) if isinstance(type, Pointer) else 1


def stack(parts: Sequence[Value]) -> Value:
    """Scalars and vectors, one below another."""
    rows = [part if part.ndim == 2 else part.reshape(1, -1) for part in parts]
    lanes = max(row.shape[1] for row in rows)
    return np.concatenate(
        [r if r.shape[1] == lanes else np.broadcast_to(r, (len(r), lanes)) for r in rows]
    )


def to_bytes(value: Value, size: int) -> Value:
    """Padded with zeros, or cut, to `size`."""
    rows = value if value.ndim == 2 else value.reshape(1, -1)
    data = np.ascontiguousarray(rows.T).view(np.uint8).T
    return data[:size] if len(data) >= size else np.pad(data, ((0, size - len(data)), (0, 0)))


def from_bytes(data: Value, type: Type) -> Value:
    values = np.ascontiguousarray(data.T).view(dtype_of(type)).T
    if rows := rows_of(type):
        return values[:rows]
    return values[0, 0] if values.shape[1] == 1 else values[0]
