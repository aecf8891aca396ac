"""The default model of a GPU: limits of issue, caches, bandwidth and latency.

The latency limit is Little's law, after Volkov (2016): groups run in waves, and a wave
lasts as long as the dependent chain of one group.
"""

import math
from typing import Any

from hetsched.kernel.counts import LINE, MAX_UNROLLED_TRIPS, SECTOR, WARP, Access, Counts
from hetsched.kernel.footprint import Scope, footprint, leading, traffic, whole_launch
from hetsched.predict.occupancy import resident_groups
from hetsched.predict.profiles import GpuProfile

FITTED = (
    *("launch_us", "sharpness", "dram_efficiency", "dram_scatter", "issue_cost"),
    *("local_pass_cycles", "line_cycles", "l2_sector_cycles", "l2_write_cycles", "l1_miss"),
    *("group_cycles", "barrier_cycles", "latency_scale"),
)
_SLOTS = {"index": 0.5, "divide": 8, "special": 2, "transcendental": 14}
"""Issue slots per operation, where it is not one."""
_STARTUP_SLOTS = 6
_SAME_ADDRESS_CYCLES = 2


def local_requests(access: Access) -> float:
    """Reads of neighbouring, aligned words in a short loop are merged four to an instruction."""
    stride, trips = access.loops[0] if access.loops else (0, 0)
    aligned = all(step is not None and step % 16 == 0 for step in access.item_strides)
    merged = access.kind == "read" and stride == access.width == 4 and aligned
    return access.tally.warps / (4 if merged and 4 <= trips <= MAX_UNROLLED_TRIPS else 1)


def issue_slots(counts: Counts) -> float:
    """Over all warps."""
    slots = sum(tally.warps * _SLOTS.get(kind, 1) for kind, tally in counts.operations.items())
    accesses = sum(map(local_requests, counts.near)) + 2 * sum(a.tally.warps for a in counts.far)
    return slots + accesses + _STARTUP_SLOTS * counts.warps


def dram_bytes(counts: Counts, gpu: GpuProfile, line: int = SECTOR) -> float:
    """Reads plus writes. The groups of a wave run in step, and share what they fetch."""
    wave = leading(resident_groups(counts, gpu) * gpu.sms, counts.grid)
    depth = max((len(access.loops) for access in counts.far), default=0)
    scopes = [Scope(counts.local_size, wave, loops) for loops in range(depth + 1)]
    scopes += [
        Scope(counts.local_size, [*counts.grid[:d], *wave[d:]]) for d in range(1, len(wave) + 1)
    ]
    reads = [access for access in counts.far if access.kind != "write"]
    writes = [access for access in counts.far if access.kind != "read"]
    if not gpu.l2_mb:
        return sum(a.tally.warps * a.sectors for a in counts.far) * SECTOR
    parts = (traffic(counts, part, scopes, gpu.l2_mb * 2**20, line) for part in (reads, writes))
    return sum(sum(part.values()) for part in parts)


def demands(counts: Counts, gpu: GpuProfile) -> dict[str, Any]:
    operations, resident = counts.operations, resident_groups(counts, gpu)
    # The busiest unit's share of the launch, and how much of a wider warp a group fills.
    share = math.ceil(counts.groups / gpu.sms) / counts.groups
    lanes = (
        math.ceil(counts.group_size / gpu.warp_size) * gpu.warp_size * counts.groups / counts.warps
    )
    reads = [access for access in counts.far if access.kind == "read"]
    writes = [access for access in counts.far if access.kind != "read"]
    asked = sum(access.tally.warps * access.sectors for access in reads)
    depth = max((len(access.loops) for access in reads), default=0)
    scopes = [Scope(counts.local_size, (), loops) for loops in range(depth + 1)]
    through_l1 = sum(traffic(counts, reads, scopes, gpu.l1_kb * 1024 / resident, SECTOR).values())
    missed = min(through_l1 / SECTOR, asked) if gpu.l1_kb else asked
    dram = dram_bytes(counts, gpu)
    waves = math.ceil(counts.groups / (resident * gpu.sms))
    path = waves / counts.groups
    hottest = max(
        (
            a.tally.warps * a.passes * SECTOR / footprint([a], whole_launch(counts), SECTOR)
            for a in writes
            if a.kind == "atomic"
        ),
        default=0.0,
    )
    from_dram = min(dram / SECTOR / max(asked, 1.0), 1.0)
    slow = sum(operations[kind].warps for kind in ("divide", "special", "transcendental"))
    return {
        "issue": issue_slots(counts) * share * lanes / gpu.lanes_per_sm,
        "fp64": operations["double"].warps * share * lanes / gpu.fp64_lanes,
        "sfu": slow * share * lanes / gpu.sfu_lanes,
        "passes": sum(local_requests(a) * a.passes for a in counts.near) * share,
        "lines": sum(a.tally.warps * a.lines for a in counts.far) * share,
        "l2_reads": missed / gpu.sms,
        "l2_rereads": (asked - missed) / gpu.sms,
        "l2_writes": sum(a.tally.warps * max(a.sectors, a.passes) for a in writes) / gpu.sms,
        "dram": dram,
        "dram_unwanted": max(dram_bytes(counts, gpu, LINE) - dram, 0.0),
        "hottest": hottest * _SAME_ADDRESS_CYCLES,
        "waves": waves,
        "chain": path
        * (counts.chain.groups * gpu.alu_latency + counts.local_rounds.groups * gpu.local_latency),
        "waiting": path
        * counts.global_rounds.groups
        * (gpu.l2_latency + from_dram * max(gpu.dram_latency - gpu.l2_latency, 0)),
        "barriers": path * operations["barrier"].groups * math.ceil(counts.group_size / WARP),
    }


def limits(d: dict[str, Any], gpu: GpuProfile) -> dict[str, Any]:
    cycle = 1e-6 / gpu.clock_mhz
    l2_reads = d["l2_reads"] + min(gpu.l1_miss, 1.0) * d["l2_rereads"]
    dram = d["dram"] + gpu.dram_scatter * d["dram_unwanted"]
    waits = gpu.latency_scale * (d["chain"] + d["waiting"]) + d["barriers"] * gpu.barrier_cycles
    return {
        "instruction issue": d["issue"] * gpu.issue_cost * cycle,
        "double precision": d["fp64"] * cycle,
        "special functions": d["sfu"] * cycle,
        "local memory": d["passes"] * gpu.local_pass_cycles * cycle,
        "memory requests": d["lines"] * gpu.line_cycles * cycle,
        "cache bandwidth": (l2_reads * gpu.l2_sector_cycles + d["l2_writes"] * gpu.l2_write_cycles)
        * cycle,
        "memory bandwidth": dram / (gpu.bandwidth_gbs * 1e9 * gpu.dram_efficiency),
        "atomics": d["hottest"] * cycle,
        "latency": (d["waves"] * gpu.group_cycles + waits) * cycle,
    }
