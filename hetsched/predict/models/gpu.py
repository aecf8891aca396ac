"""The default model of a GPU: limits of issue, caches, bandwidth and latency.

The latency limit is Little's law, after Volkov (2016): groups run in waves, and a wave
lasts as long as the dependent chain of one group.
"""

import math
from typing import Any

import numpy as np

from hetsched.kernel.counts import INDEX_SLOTS, LINE, SECTOR, WARP, Access, Counts
from hetsched.kernel.footprint import Scope, footprint, leading, traffic, whole_launch
from hetsched.predict.occupancy import registers_of, resident_groups
from hetsched.predict.profiles import GpuProfile

FITTED = (
    *("launch_us", "sharpness", "dram_efficiency", "dram_scatter", "issue_cost"),
    *("local_pass_cycles", "line_cycles", "l2_sector_cycles", "l2_write_cycles", "l1_miss"),
    *("group_cycles", "barrier_cycles", "latency_scale", "request_cycles"),
    *("word_cycles", "unaligned_cycles", "warp_cycles", "warps_to_fill", "spill_cycles"),
    *("free_sharpness", "quad_cycles"),
)
_SLOTS = {"index": INDEX_SLOTS, "divide": 8, "special": 2, "transcendental": 14}
"""Issue slots per operation, where it is not one."""
_STARTUP_SLOTS = 6
_SAME_ADDRESS_CYCLES = 2


def _merged(access: Access) -> int:
    """Neighbouring, aligned elements in an unrolled loop go up to 16 bytes to an instruction."""
    for stride, trips in access.loops[: access.unrolled]:
        if stride == access.width and access.kind != "atomic" and None not in access.item_strides:
            others = (step or 0 for step, n in access.loops if step != stride and n > 1)
            alignment = math.gcd(16, round(trips) * stride, *access.item_strides, *others)  # type: ignore[arg-type]
            return max(alignment // stride, 1)
    return 1


def local_requests(access: Access) -> float:
    return access.tally.warps / _merged(access)


def _is_unaligned_run(access: Access) -> bool:
    runs = any(s == access.width and n > 2 for s, n in access.loops[: access.unrolled])
    return access.kind == "read" and runs and _merged(access) == 1


def _is_broadcast(access: Access, scalar_unit: bool = False) -> bool:
    """The constant cache serves it, since all work-items read one address."""
    is_scalar = (
        scalar_unit and access.kind == "read" and not any(s != 0 for s in access.item_strides)
    )
    return is_scalar or (access.space == "constant" and access.distinct_bytes <= access.width)


def issue_slots(counts: Counts, scalar_unit: bool = False) -> float:
    """Over all warps. In an unrolled loop, a constant is an operand of the arithmetic."""
    slots = sum(tally.warps * _SLOTS.get(kind, 1) for kind, tally in counts.operations.items())
    slots -= min(scalar_unit * counts.uniform.warps, slots)
    far = sum(
        a.tally.warps
        * ((not a.unrolled and not scalar_unit) if _is_broadcast(a, scalar_unit) else 2)
        for a in counts.far
    )
    return slots + sum(map(local_requests, counts.near)) + far + _STARTUP_SLOTS * counts.warps


def _spilled_words(counts: Counts, gpu: GpuProfile) -> tuple[float, int]:
    """How often a warp stores and reloads a register, over all warps; and how many are spilled."""
    spilled, held = registers_of(counts, gpu)[1], gpu.keeps_order * counts.held_words
    uses = counts.operations["float"].warps + counts.operations["double"].warps
    if compiled := counts.compiled:  # its spills are taken to run as often as its arithmetic
        runs = max(uses / max(compiled.instructions["float"], 1), counts.warps)
        return compiled.instructions["spill"] / 2 * runs, spilled
    # A loaded value is spilled once. An accumulator goes to memory and back at each use.
    again = max(spilled - held, 0) / max(counts.registers, 1) * uses
    return min(spilled, held) * counts.warps + again, spilled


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
    far = [access for access in counts.far if not _is_broadcast(access, bool(gpu.scalar_unit))]
    reads = [access for access in far if access.kind == "read"]
    writes = [access for access in far if access.kind != "read"]
    filled = share * lanes / WARP
    spills, spilled = _spilled_words(counts, gpu)
    spill_bytes = 4 * spilled * counts.group_size * resident * gpu.sms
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
    slots = issue_slots(counts, bool(gpu.scalar_unit))
    latency = gpu.l2_latency + from_dram * max(gpu.dram_latency - gpu.l2_latency, 0)
    if gpu.l1_latency and asked:
        latency -= (1 - missed / asked) * max(gpu.l2_latency - gpu.l1_latency, 0)
    converting = counts.conversions.warps / gpu.conversion_lanes if gpu.conversion_lanes else 0.0
    return {
        "issue": slots * share * lanes / gpu.lanes_per_sm,
        "dispatch": slots * share * lanes / gpu.issue_lanes if gpu.issue_lanes else 0.0,
        "float": max(operations["float"].warps - converting * gpu.conversion_lanes, 0)
        * share
        * lanes
        / gpu.lanes_per_sm,
        "own_issue": path * issue_slots(counts) / counts.warps * counts.groups,
        "scarcity": 1 / (resident * math.ceil(counts.group_size / gpu.warp_size)),
        "local_requests": sum(map(local_requests, counts.near)) * filled,
        "local_words": sum(a.tally.warps * a.width / 4 for a in counts.near) * filled,
        "unaligned": sum(a.tally.warps for a in counts.near if _is_unaligned_run(a)) * share,
        "requests": sum(a.tally.warps for a in far) * filled,
        "words": sum(a.tally.warps * a.width / 4 for a in far) * filled,
        "spills": spills * share,
        "spilled_dram": 2 * 4 * WARP * spills * spill_bytes / (spill_bytes + gpu.l2_mb * 2**20 + 1),
        "fp64": operations["double"].warps * share * lanes / gpu.fp64_lanes,
        "sfu": (slow / gpu.sfu_lanes + converting) * share * lanes,
        "quads": sum(a.tally.warps * a.quad_words for a in far) * share,
        "passes": sum(local_requests(a) * a.passes for a in counts.near) * share,
        "lines": sum(a.tally.warps * a.lines for a in far) * share,
        "l2_reads": missed / gpu.sms,
        "l2_rereads": (asked - missed) / gpu.sms,
        "l2_writes": sum(a.tally.warps * max(a.sectors, a.passes) for a in writes) / gpu.sms,
        "dram": dram,
        "dram_unwanted": max(dram_bytes(counts, gpu, LINE) - dram, 0.0),
        "hottest": hottest * _SAME_ADDRESS_CYCLES,
        "waves": waves,
        "chain": path
        * (counts.chain.groups * gpu.alu_latency + counts.local_rounds.groups * gpu.local_latency),
        "waiting": path * counts.global_rounds.groups * latency,
        "barriers": path * operations["barrier"].groups * math.ceil(counts.group_size / WARP),
    }


def limits(d: dict[str, Any], gpu: GpuProfile) -> dict[str, Any]:
    cycle = 1e-6 / gpu.clock_mhz
    l2_reads = d["l2_reads"] + min(gpu.l1_miss, 1.0) * d["l2_rereads"]
    dram = d["dram"] + gpu.dram_scatter * d["dram_unwanted"] + d["spilled_dram"]
    waits = gpu.latency_scale * (d["chain"] + d["waiting"]) + d["barriers"] * gpu.barrier_cycles
    waits += d["own_issue"] * gpu.warp_cycles
    issue = (d["float"] + gpu.other_cost * (d["issue"] - d["float"])) * gpu.issue_cost

    def pipe(banks: Any, requests: Any, words: Any) -> Any:
        return _greatest(banks, requests * gpu.request_cycles, words * gpu.word_cycles)

    near = pipe(d["passes"] * gpu.local_pass_cycles, d["local_requests"], d["local_words"])
    near += d["unaligned"] * gpu.unaligned_cycles
    far = pipe(d["lines"] * gpu.line_cycles, d["requests"], d["words"])
    far = _greatest(far, d["quads"] * gpu.quad_cycles)
    far += d["spills"] * gpu.spill_cycles
    # Where the two take turns, the one that asks for more is charged with both.
    leads, shared = near > far, min(gpu.shared_pipe, 1.0) * np.minimum(near, far)
    busy = cycle * (1 + gpu.warps_to_fill * d["scarcity"])
    return {
        "instruction issue": _greatest(issue * busy, d["dispatch"] * cycle),
        "double precision": d["fp64"] * cycle,
        "special functions": d["sfu"] * cycle,
        "local memory": (near + shared * leads - shared * (1 - leads)) * busy,
        "memory requests": (far + shared * (1 - leads) - shared * leads) * busy,
        "cache bandwidth": (l2_reads * gpu.l2_sector_cycles + d["l2_writes"] * gpu.l2_write_cycles)
        * cycle,
        "memory bandwidth": dram / (gpu.bandwidth_gbs * 1e9 * gpu.dram_efficiency),
        "atomics": d["hottest"] * cycle,
        "latency": (d["waves"] * gpu.group_cycles + waits) * cycle,
    }


def _greatest(*cycles: Any) -> Any:
    """Nearly: stages of one pipe overlap well, and a fit needs a smooth function."""
    return sum(part**4 for part in cycles) ** 0.25
