"""Checking a launch's global size, local size and offset."""

import math
import operator
from typing import Any

from hetsched.errors import ArgumentError
from hetsched.memory.scalars import shown
from hetsched.opencl.advice import advice

Sizes = tuple[int, ...]


def checked_global(name: str, value: Any, least: int = 0) -> Sizes:
    sizes = _sizes(value, f"{name}'s global size", least)
    if math.prod(sizes) >= 2**63:
        raise ArgumentError(f"{name}'s global size {sizes} is too large to index.")
    return sizes


def checked_offset(name: str, value: Any, global_size: Sizes) -> Sizes | None:
    return None if value is None else _like(global_size, value, f"{name}'s global offset", 0)


def checked_local(name: str, value: Any, global_size: Sizes) -> Sizes | None:
    if value is None:
        return None
    local = _like(global_size, value, f"{name}'s local size", 1)
    if any(g % n for g, n in zip(global_size, local, strict=True)):
        rounded = tuple(-(-g // n) * n for g, n in zip(global_size, local, strict=True))
        raise ArgumentError(
            f"{name}'s local size {local} does not divide the global size {global_size}. "
            f"Pass None, or round the global size up to {rounded} and check bounds in the kernel."
        )
    return local


def _like(global_size: Sizes, value: Any, what: str, least: int) -> Sizes:
    sizes = _sizes(value, what, least)
    if len(sizes) != len(global_size):
        raise ArgumentError(
            f"{what} {sizes} needs as many dimensions as the global size {global_size}."
        )
    return sizes


def _sizes(value: Any, what: str, least: int) -> Sizes:
    try:
        sizes = tuple(map(operator.index, value if hasattr(value, "__iter__") else (value,)))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3 or not least <= min(sizes) <= max(sizes) < 2**63:
        raise ArgumentError(
            f"{what} must be one to three integers of at least {least}, "
            f"not {shown(value)}. {advice(value)}".strip()
        )
    return sizes
