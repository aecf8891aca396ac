"""How many work-groups one compute unit of a GPU holds at once."""

import math
from typing import NamedTuple

from hetsched.kernel.counts import Counts
from hetsched.predict.profiles import GpuProfile

_HIP_GROUP_SIZE = 1024
"""HIP leaves room for groups of this size, unless `__launch_bounds__` says otherwise."""


class Occupancy(NamedTuple):
    groups: int
    """0 if the launch does not fit."""
    share: float
    """Of the warps that the unit could hold."""
    limit: str


def _up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def occupancy(
    gpu: GpuProfile, group_size: int, registers: int, local_bytes: int, asks: bool = False
) -> Occupancy:
    warps = -(-group_size // gpu.warp_size)
    per_warp = gpu.warp_size * max(registers, 1)
    if gpu.register_files:
        per_file = gpu.registers_per_sm // gpu.register_files // _up(per_warp, gpu.register_unit)
        by_registers = gpu.register_files * per_file // warps
    else:
        by_registers = gpu.registers_per_sm // _up(_up(warps, 2) * per_warp, gpu.register_unit)
    local = _up(local_bytes + gpu.local_reserved, gpu.local_unit)
    allowed = local_bytes <= gpu.local_per_group or (asks and gpu.target.startswith("sm_"))
    limits = {
        "group size": gpu.max_groups * (group_size <= gpu.max_group_size),
        "warps": gpu.max_warps // warps,
        "registers": by_registers,
        "local memory": gpu.local_per_sm // max(local, 1) * allowed,
    }
    limit = min(limits, key=lambda name: (limits[name], name != "warps"))
    return Occupancy(limits[limit], limits[limit] * warps / gpu.max_warps, limit)


def registers_of(counts: Counts, gpu: GpuProfile) -> tuple[int, int]:
    """Those that a work-item gets, and those more that it would need, which are spilled."""
    if counts.compiled:
        return min(
            counts.compiled.registers, _room(counts.group_size, gpu)
        ), counts.compiled.spilled
    wanted = counts.registers + round(gpu.keeps_order * counts.held_words)
    assumed = _HIP_GROUP_SIZE if counts.from_cuda and gpu.keeps_order else 0
    items = max(counts.promised_items or assumed, counts.group_size)
    given = min(wanted, gpu.max_registers, _room(items, gpu))
    return given, wanted - given


def _room(items: int, gpu: GpuProfile) -> int:
    """The most registers with which so many work-items fit on a unit."""
    return gpu.registers_per_sm // _up(items, max(gpu.register_files, 2) * gpu.warp_size) // 8 * 8


def occupancy_of(counts: Counts, gpu: GpuProfile) -> Occupancy:
    """An estimate of the registers never rules a launch out: a compiler would spill instead."""
    return occupancy(
        gpu,
        counts.group_size,
        registers_of(counts, gpu)[0],
        counts.local_bytes,
        counts.asks_for_local,
    )


def resident_groups(counts: Counts, gpu: GpuProfile) -> int:
    """On a busy unit, given that a small launch cannot fill them."""
    return max(min(occupancy_of(counts, gpu).groups, math.ceil(counts.groups / gpu.sms)), 1)
