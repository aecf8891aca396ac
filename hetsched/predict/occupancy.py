"""How many work-groups one compute unit of a GPU holds at once."""

import math
from typing import NamedTuple

from hetsched.kernel.counts import Counts
from hetsched.predict.profiles import GpuProfile


class Occupancy(NamedTuple):
    groups: int
    """0 if the launch does not fit."""
    share: float
    """Of the warps that the unit could hold."""
    limit: str


def _up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def occupancy(gpu: GpuProfile, group_size: int, registers: int, local_bytes: int) -> Occupancy:
    warps = -(-group_size // gpu.warp_size)
    per_warp = gpu.warp_size * max(registers, 1)
    if gpu.register_files:
        per_file = gpu.registers_per_sm // gpu.register_files // _up(per_warp, gpu.register_unit)
        by_registers = gpu.register_files * per_file // warps
    else:
        by_registers = gpu.registers_per_sm // _up(_up(warps, 2) * per_warp, gpu.register_unit)
    local = _up(local_bytes + gpu.local_reserved, gpu.local_unit)
    limits = {
        "group size": gpu.max_groups * (group_size <= gpu.max_group_size),
        "warps": gpu.max_warps // warps,
        "registers": by_registers,
        "local memory": gpu.local_per_sm // max(local, 1) * (local_bytes <= gpu.local_per_group),
    }
    limit = min(limits, key=lambda name: (limits[name], name != "warps"))
    return Occupancy(limits[limit], limits[limit] * warps / gpu.max_warps, limit)


def occupancy_of(counts: Counts, gpu: GpuProfile) -> Occupancy:
    """An estimate of the registers never rules a launch out: a compiler would spill instead."""
    files = max(gpu.register_files, 2)
    room = gpu.registers_per_sm // _up(counts.group_size, files * gpu.warp_size) // 8 * 8
    registers = min(counts.registers, gpu.max_registers, room)
    return occupancy(gpu, counts.group_size, registers, counts.local_bytes)


def resident_groups(counts: Counts, gpu: GpuProfile) -> int:
    """On a busy unit, given that a small launch cannot fill them."""
    return max(min(occupancy_of(counts, gpu).groups, math.ceil(counts.groups / gpu.sms)), 1)
