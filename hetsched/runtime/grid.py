"""A launch's global and local sizes, and which devices can take them."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from hetsched.errors import ArgumentError
from hetsched.kernel.info import KernelInfo
from hetsched.opencl.driver import Kernel
from hetsched.runtime.arguments import Bound
from hetsched.runtime.habits import advice
from hetsched.runtime.scalars import shown
from hetsched.runtime.station import Station

Sizes = tuple[int, ...]


class Grid:
    """Checked once, then reused by every launch of the kernel with the same sizes."""

    def __init__(
        self,
        info: KernelInfo,
        stations: Sequence[Station],
        global_size: Any,
        local_size: Any,
        offset: Any,
    ) -> None:
        name = info.name
        self.global_size = _sizes(global_size, f"{name}'s global size", 0)
        self.items = float(math.prod(self.global_size))
        if self.items >= 2.0**63:
            raise ArgumentError(f"{name}'s global size {self.global_size} is too large to index.")
        self.offset = (
            None if offset is None else self._like_global(offset, f"{name}'s global offset", 0)
        )
        fixed = None if callable(local_size) else self._local(name, local_size)
        self.shared_local: Sizes = fixed or ()
        self.local_sizes: dict[str, Sizes | None] = {}
        self.left_out: dict[str, str] = {}
        for station in stations:
            local = self._local(name, local_size(station.device)) if callable(local_size) else fixed
            self.local_sizes[station.id] = local
            if why := _misfit(info, station, local):
                self.left_out[station.id] = why
        self.express: Any = None
        """The standing decision for tiny launches, if there is one."""
        self.launched_on: set[str] = set()
        self.fitting: dict[str, Kernel] = {}
        """The built kernel on each device where it has been found to take this grid."""

    def _like_global(self, value: Any, what: str, least: int) -> Sizes:
        sizes = _sizes(value, what, least)
        if len(sizes) != len(self.global_size):
            raise ArgumentError(
                f"{what} {sizes} needs as many dimensions as the global size {self.global_size}."
            )
        return sizes

    def _local(self, name: str, value: Any) -> Sizes | None:
        if value is None:
            return None
        local = self._like_global(value, f"{name}'s local size", 1)
        if any(g % n for g, n in zip(self.global_size, local, strict=True)):
            rounded = tuple(-(-g // n) * n for g, n in zip(self.global_size, local, strict=True))
            raise ArgumentError(
                f"{name}'s local size {local} does not divide the global size {self.global_size}. "
                f"Pass None, or round the global size up to {rounded} and check bounds in "
                "the kernel."
            )
        return local

    def kernel_misfit(self, station: Station, kernel: Kernel) -> str:
        """Why the kernel, as this device built it, cannot take the grid; empty if it can."""
        local = self.local_sizes[station.id]
        if any(kernel.required_group):
            required = kernel.required_group[: len(self.global_size)]
            if local not in (None, required) or math.prod(required) != math.prod(
                kernel.required_group
            ):
                return f"the kernel requires the local size {kernel.required_group}"
            if any(g % n for g, n in zip(self.global_size, required, strict=True)):
                return (
                    f"the kernel's required local size {required} does not divide the global size"
                )
            local = self.local_sizes[station.id] = required
        if local is not None and math.prod(local) > kernel.max_group:
            return (
                f"the local size {local} is over this kernel's work-group limit of "
                f"{kernel.max_group} there"
            )
        if kernel.local_bytes > station.driver.facts.local_memory:
            return _local_memory_short(kernel.local_bytes, station)
        return ""


def arguments_misfit(station: Station, bound: Bound) -> str:
    """Why the device cannot hold these arguments; empty if it can."""
    if bound.largest > station.max_buffer:
        return (
            f"an array of {bound.largest:,} bytes is over its limit of "
            f"{station.max_buffer:,} per buffer"
        )
    if bound.nbytes > station.capacity:
        distinct = {getattr(use, "region", use): use for _, use in bound.operands}
        total = sum(use.array.nbytes for use in distinct.values())  # type: ignore[attr-defined]
        if total > station.capacity:
            return (
                f"the arrays take {total:,} bytes together, and it has room for "
                f"{station.capacity:,}"
            )
    facts = station.driver.facts
    if bound.local_bytes > facts.local_memory:
        return _local_memory_short(bound.local_bytes, station)
    for _, use in bound.operands:
        if use.layout is not None:
            limits = facts.max_image[2:] if len(use.layout.shape) == 3 else facts.max_image[:2]
            if not any(limits):
                return "it does not support images"
            if any(size > limit for size, limit in zip(use.layout.shape, limits, strict=False)):
                return (
                    f"the image '{use.name}' of {use.layout.shape} pixels is over its limit "
                    f"of {limits}"
                )
    return ""


def _local_memory_short(needed: int, station: Station) -> str:
    return (
        f"the kernel needs {needed:,} bytes of local memory, and it has "
        f"{station.driver.facts.local_memory:,}"
    )


def _misfit(info: KernelInfo, station: Station, local: Sizes | None) -> str:
    facts = station.driver.facts
    if info.needs_doubles and not facts.doubles:
        return "it has no double precision"
    if local is not None and math.prod(local) > facts.max_group:
        return f"the local size {local} is over its work-group limit of {facts.max_group}"
    if local is not None and any(n > m for n, m in zip(local, facts.max_item_sizes, strict=False)):
        return f"the local size {local} is over its limits per dimension, {facts.max_item_sizes}"
    return ""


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
