"""Checking a launch's global size, local size and offset, and choosing a local size."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from hetsched.errors import ArgumentError
from hetsched.memory.scalars import shown
from hetsched.opencl.advice import advice

Sizes = tuple[int, ...]
_ENOUGH_SLABS = 32
"""A dimension with so many groups along it can be cut finely enough."""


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


def fixed_local_size(global_size: Sizes, limit: int) -> Sizes:
    """For a kernel that can see its groups. A small launch is one group, as drivers make it."""
    is_small = math.prod(global_size) <= limit and max(global_size[2:], default=1) <= 64
    return global_size if is_small else usual_local_size(global_size, limit)


@functools.lru_cache(1024)
def usual_local_size(global_size: Sizes, limit: int = 256) -> Sizes:
    """As large as leaves some 64 groups, and not much longer than it is wide."""
    # A smaller group would leave vector lanes to a scalar path, which rounds differently.
    items, sizes = math.prod(global_size), []
    room = max(min(limit, max(items // 64, min(64, items // 2))), 1)
    for d, size in enumerate(global_size):
        is_last = math.prod(global_size[d + 1 :]) == 1
        # GPUs take no more than 64 in the third dimension.
        sizes.append(largest_divisor(size, room if is_last and d < 2 else min(room, 64)))
        room //= sizes[-1]
    return tuple(sizes)


@functools.lru_cache(1024)
def largest_divisor(size: int, limit: int) -> int:
    """One that fills vector units, if there is any."""
    divisors = (n for n in range(1, min(size, limit) + 1) if not size % n)
    return max(divisors, key=lambda n: (not n % 16, n), default=1)


def cut_order(counts: Sequence[int]) -> list[int]:
    """The dimensions in which a launch with so many groups along each is worth cutting."""
    # Of equal ones the last comes first, which is usually the rows.
    order = sorted(range(len(counts)), key=lambda d: (-min(counts[d], _ENOUGH_SLABS), -d))
    fine = [d for d in order if counts[d] >= min(counts[order[0]], _ENOUGH_SLABS) / 4 > 0.25]
    return fine or order[:1]


def row_of(global_size: Sizes, local_size: Sizes) -> Sizes:
    """A group of about that size in a single row, unless it would be no wider."""
    width = largest_divisor(global_size[0], math.prod(local_size))
    return (width, *[1] * (len(local_size) - 1)) if width > local_size[0] else local_size
