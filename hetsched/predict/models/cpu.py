"""The default model of a CPU runtime: a roofline, with costs for work-groups and barriers.

A runtime gives each group to one thread, and runs its work-items as a loop that it may
vectorise along dimension 0. How well it does so shows in the calibrated costs.
"""

import math
from typing import Any

import numpy as np

from hetsched.kernel.counts import VECTOR, Access, Counts, Tally
from hetsched.kernel.footprint import Scope, traffic
from hetsched.predict.profiles import CpuProfile

_WORK = (
    *("item", "operation", "loop_operation", "chain", "branch", "divide", "special"),
    *("transcendental", "barrier", "access", "loop_access", "gather", "local", "atomic"),
)
FITTED = (
    *(f"{name}_ns" for name in (*_WORK, "group", "l2_byte", "l3_byte", "miss")),
    *("launch_us", "masking", "core_bandwidth_gbs"),
)
_LINE = 64
_PAGE = 4096


def _scopes(counts: Counts) -> list[Scope]:
    local, grid = counts.local_size, counts.grid
    depth = max((len(access.loops) for access in counts.far), default=0)
    scopes = [Scope((min(VECTOR, local[0]),), (), loops) for loops in range(depth + 1)]
    scopes += [Scope(local[:d]) for d in range(1, len(local) + 1)]
    return scopes + [Scope(local, grid[:d]) for d in range(1, len(grid) + 1)]


def _is_streamed(access: Access) -> bool:
    """Whether a prefetcher can follow it."""
    strides = [stride for stride, _ in access.loops[:1] if stride != 0] or access.item_strides[:1]
    return strides[0] is not None and abs(strides[0]) <= 4 * _LINE


def _kind(access: Access) -> str:
    if access.kind == "atomic":
        return "atomic"
    if access.space == "local":
        return "local"
    if access.item_strides[0] not in (0, access.width):
        return "gather"
    return "loop_access" if access.looped else "access"


def demands(counts: Counts, cpu: CpuProfile) -> dict[str, Any]:
    operations = counts.operations
    work: dict[str, list[Tally]] = {name: [] for name in _WORK}
    work["item"] = [Tally(counts.items, counts.items / VECTOR)]
    work["operation"] = [operations["float"], operations["double"].times(2), operations["integer"]]
    work["operation"].append(counts.looped.times(-1))
    work["loop_operation"] = [counts.looped, operations["index"].times(0.5)]
    work["chain"] = [counts.carried]
    for name in ("branch", "divide", "special", "transcendental", "barrier"):
        work[name] = [operations[name]]
    for access in counts.accesses:
        work[_kind(access)].append(access.tally.times(math.sqrt(max(access.width / 4, 1))))
    cores = min(cpu.cores, counts.groups)
    share = math.ceil(counts.groups / cores) / counts.groups
    asked: dict[str, Any] = {"group": counts.groups * share}
    for name, tallies in work.items():
        asked[name] = max(sum(tally.items for tally in tallies), 0.0) * share
        asked[f"idle_{name}"] = max(sum(t.vectors * VECTOR - t.items for t in tallies), 0.0) * share
    scopes = _scopes(counts)
    caches = (cpu.l1_kb * 1024, cpu.l2_kb * 1024, cpu.l3_mb * 2**20 / cores)
    l2, l3, dram = (traffic(counts, counts.far, scopes, size, _LINE, _PAGE) for size in caches)
    written = {access.array for access in counts.far if access.kind != "read"}
    scattered = {access.array for access in counts.far if not _is_streamed(access)}
    asked["l2_byte"], asked["l3_byte"] = sum(l2.values()) * share, sum(l3.values()) * share
    asked["miss"] = sum(dram.get(array, 0.0) for array in scattered) / _LINE * share
    # A line that is written is first read.
    asked["dram"] = sum(nbytes * (1 + (array in written)) for array, nbytes in dram.items())
    asked["share"] = share
    return asked


def limits(d: dict[str, Any], cpu: CpuProfile) -> dict[str, Any]:
    def cost(*names: str) -> Any:
        idle = min(cpu.masking, 1.0)
        return 1e-9 * sum(
            (d[n] + idle * d.get(f"idle_{n}", 0)) * getattr(cpu, f"{n}_ns") for n in names
        )

    per_byte = np.maximum(d["share"] / cpu.core_bandwidth_gbs, 1 / cpu.bandwidth_gbs)
    return {
        "instruction issue": cost("operation", "loop_operation", "branch", "access", "loop_access"),
        "latency": cost("chain", "miss"),
        "special functions": cost("divide", "special", "transcendental"),
        "work-groups": cost("group", "item"),
        "barriers": cost("barrier"),
        "local memory": cost("local"),
        "memory requests": cost("gather"),
        "atomics": cost("atomic"),
        "cache bandwidth": cost("l2_byte", "l3_byte"),
        "memory bandwidth": d["dram"] * per_byte * 1e-9,
    }
