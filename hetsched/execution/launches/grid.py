"""A launch's global and local sizes, and which devices can take them."""

import math
from collections.abc import Sequence
from typing import Any

from hetsched.execution.launches.bound import Bound
from hetsched.execution.launches.sizes import (
    Sizes,
    checked_global,
    checked_local,
    checked_offset,
    fixed_local_size,
)
from hetsched.kernel.info import KernelInfo
from hetsched.memory.device import OpenDevice
from hetsched.opencl.driver import Kernel

_COMMON_GROUP = 256
"""Every GPU takes groups of so many work-items."""


class Grid:
    """Checked once, then reused by every launch of the kernel with the same sizes."""

    def __init__(
        self,
        info: KernelInfo,
        targets: Sequence[OpenDevice],
        global_size: Any,
        local_size: Any,
        offset: Any,
    ) -> None:
        name = info.name
        self.global_size = checked_global(name, global_size)
        self.items = float(math.prod(self.global_size))
        self.offset = checked_offset(name, offset, self.global_size)
        fixed = None if callable(local_size) else checked_local(name, local_size, self.global_size)
        self.shared_local: Sizes = fixed or ()
        self.local_sizes: dict[str, Sizes | None] = {}
        self.left_out: dict[str, str] = {}
        self._open: set[str] = set()
        """Where the caller gave no local size, and one was fixed."""
        for target in targets:
            local = fixed
            if callable(local_size):
                local = checked_local(name, local_size(target.device), self.global_size)
            if local is None and info.sees_groups and self.items:
                # Drivers would each choose their own, and a program may count on getting one twice.
                limit = min(_COMMON_GROUP, *(t.driver.max_group for t in target.peers))
                local = fixed_local_size(self.global_size, limit)
                self._open.add(target.id)
            self.local_sizes[target.id] = local
            if why := _misfit(info, target, local):
                self.left_out[target.id] = why
        self.launched_on: set[str] = set()
        self.fitting: dict[str, Kernel] = {}
        """The built kernel on each device where it has been found to take this grid."""

    def kernel_misfit(self, target: OpenDevice, kernel: Kernel) -> str:
        """Why the kernel, as this device built it, cannot take the grid; empty if it can."""
        local = self.local_sizes[target.id]
        if any(kernel.required_group):
            required = kernel.required_group[: len(self.global_size)]
            local = None if target.id in self._open else local
            if local not in (None, required) or math.prod(required) != math.prod(
                kernel.required_group
            ):
                return f"the kernel requires the local size {kernel.required_group}"
            if any(g % n for g, n in zip(self.global_size, required, strict=True)):
                return (
                    f"the kernel's required local size {required} does not divide the global size"
                )
            local = self.local_sizes[target.id] = required
        elif why := _over_the_limits(target, local):
            return why
        # NVIDIA's kernels report less than they run, so a required size is left to the driver.
        elif local is not None and math.prod(local) > kernel.max_group:
            return (
                f"the local size {local} is over this kernel's work-group limit of "
                f"{kernel.max_group} there"
            )
        if kernel.local_bytes > target.driver.facts.local_memory:
            return _local_memory_short(kernel.local_bytes, target)
        return ""


def arguments_misfit(target: OpenDevice, bound: Bound, scratch: Sequence[int] = ()) -> str:
    """Why the device cannot hold these arguments; empty if it can."""
    sizes = {getattr(use, "region", use): bound.array(i, use).nbytes for i, use in bound.operands}
    if (largest := max([0, *sizes.values(), *scratch])) > target.max_buffer:
        return (
            f"an array of {largest:,} bytes is over its limit of {target.max_buffer:,} per buffer"
        )
    if (total := sum(sizes.values()) + sum(scratch)) > target.capacity:
        return f"the arrays take {total:,} bytes together, and it has room for {target.capacity:,}"
    facts = target.driver.facts
    if bound.local_bytes > facts.local_memory:
        return _local_memory_short(bound.local_bytes, target)
    for _, use in bound.operands:
        if use.layout is not None:
            limits = facts.max_image[2:] if len(use.layout.shape) == 3 else facts.max_image[:2]
            if not any(limits):
                return "it does not support images"
            if any(size > limit for size, limit in zip(use.layout.shape, limits, strict=False)):
                return f"an image of {use.layout.shape} pixels is over its limit of {limits}"
    return ""


def _local_memory_short(needed: int, target: OpenDevice) -> str:
    return (
        f"the kernel needs {needed:,} bytes of local memory, and it has "
        f"{target.driver.facts.local_memory:,}"
    )


def _misfit(info: KernelInfo, target: OpenDevice, local: Sizes | None) -> str:
    if info.needs_doubles and not target.driver.facts.doubles:
        return "it has no double precision"
    # On ROCm a required size raises the limit.
    return "" if info.requires_size else _over_the_limits(target, local)


def _over_the_limits(target: OpenDevice, local: Sizes | None) -> str:
    facts = target.driver.facts
    if local is not None and math.prod(local) > facts.max_group:
        return f"the local size {local} is over its work-group limit of {facts.max_group}"
    if local is not None and any(n > m for n, m in zip(local, facts.max_item_sizes, strict=False)):
        return f"the local size {local} is over its limits per dimension, {facts.max_item_sizes}"
    return ""
