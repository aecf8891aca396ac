"""A submitted function and its arguments, as the history knows them."""

import functools
import hashlib
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hetsched.core.values import Work
from hetsched.errors import ArgumentError
from hetsched.memory.array import Array
from hetsched.opencl.values import context_of


def work_of(
    function: Any,
    args: Sequence[Any],
    elements: int,
    nbytes: int,
    size: float | None,
    label: str,
    scope: str = "",
) -> Work:
    """Without `size`, the arrays' elements and the integer arguments say how much work it is."""
    if size is not None and not (isinstance(size, numbers.Real) and 0 <= float(size) < 2**63):
        raise ArgumentError(f"size= must be a number of at least zero, not {size!r}.")
    plain = args if size is None else ()
    integers = tuple(
        float(a) for a in plain if isinstance(a, int | np.integer) and abs(int(a)) < 2**63
    )
    key = hashlib.sha256(f"{scope}{_identity(function)} {len(integers)}".encode()).hexdigest()[:16]
    items = elements or 1 if size is None else size
    return Work(key, name_of(function), float(items), nbytes, scalars=integers, label=label)


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to arrays and PyOpenCL's objects, in plain tuples, lists and dicts too."""
    if isinstance(value, Array | np.ndarray) or context_of(value) is not None:
        return change(value)
    if type(value) not in (tuple, list, dict):
        return value
    items: Iterable[Any] = value.values() if isinstance(value, Mapping) else value
    changed = [map_arrays(item, change) for item in items]
    if all(new is old for new, old in zip(changed, items, strict=True)):
        return value
    return (
        dict(zip(value, changed, strict=True)) if isinstance(value, dict) else type(value)(changed)
    )


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function if hasattr(function, "__qualname__") else type(function)


def name_of(function: Any) -> str:
    return str(_unwrapped(function).__name__)


def _identity(function: Any) -> str:
    """Changes when the function's code does, so that stale timings are left behind."""
    function = _unwrapped(function)
    code = getattr(function, "__code__", None)
    constants = [c for c in code.co_consts if isinstance(c, str | int | float)] if code else []
    body = (code.co_code, code.co_names, constants) if code else ()
    return f"{getattr(function, '__module__', '')} {function.__qualname__} {body!r}"
