"""GPUPerf, by Sim, Dasgupta, Kim and Vuduc (2012): its time and its four potential benefits."""

import math
from typing import NamedTuple

from hetsched.kernel.counts import LINE, SECTOR, WARP, Counts
from hetsched.kernel.footprint import footprint, whole_launch
from hetsched.predict.models.gpu import dram_bytes, issue_slots
from hetsched.predict.occupancy import resident_groups
from hetsched.predict.profiles import GpuProfile


class Machine(NamedTuple):
    ghz: float
    bandwidth_gbs: float
    sms: int
    simd_width: float
    sfu_width: float
    dram_latency: float
    delta: float
    latency: float
    """Of an arithmetic instruction."""
    gamma: float


class Launch(NamedTuple):
    """Instructions are per warp."""

    warps: int
    resident_warps: int
    instructions: float
    accesses: float
    miss_ratio: float
    hit_latency: float
    barriers: float = 0
    special: float = 0
    floating: float = 0
    transactions: float = 1
    ilp: float = 1
    mlp: float = 1
    serial_cycles: float = 0
    """Divergence and bank conflicts, on one multiprocessor."""
    compulsory_transactions: float = 0


class Result(NamedTuple):
    """In cycles."""

    cycles: float
    parallel: float
    serial: float
    memory: float
    overlap: float
    mwp: float
    cwp: float
    benefits: dict[str, float]


def gpuperf(m: Machine, k: Launch) -> Result:
    warps, resident = k.warps / m.sms, k.resident_warps
    most_itilp = m.latency / (WARP / m.simd_width)
    itilp = min(k.ilp * resident, most_itilp)
    parallel = k.instructions * warps * m.latency / itilp
    dram = m.dram_latency + (k.transactions - 1) * m.delta
    amat = dram * k.miss_ratio + k.hit_latency
    barriers = k.barriers * warps * m.gamma * dram * k.accesses / k.instructions
    contention = min(max(k.special / k.instructions - m.sfu_width / m.simd_width, 0), 1)
    serial = barriers + k.special * warps * WARP / m.sfu_width * contention + k.serial_cycles
    peak_mwp = m.bandwidth_gbs / (m.ghz * LINE / dram * m.sms)
    mwp = min(dram / m.delta, peak_mwp, resident)
    computing, waiting = parallel / warps, k.accesses * amat / k.mlp
    cwp = min((waiting + computing) / computing, resident)
    itmlp = min(k.mlp * min(max(1, cwp - 1), mwp), peak_mwp)
    memory = k.accesses * warps * amat / itmlp
    overlap = min((parallel + serial) * (resident - (cwp <= mwp)) / resident, memory)
    by_itilp = parallel - k.instructions * warps * m.latency / most_itilp
    least_memory = k.compulsory_transactions / m.sms * dram / peak_mwp
    benefits = {
        "itilp": by_itilp,
        "memlp": max(memory - overlap - least_memory, 0.0),
        "fp": max(parallel - k.floating * warps * m.latency / itilp - by_itilp, 0.0),
        "serial": serial,
    }
    return Result(
        parallel + serial + memory - overlap, parallel, serial, memory, overlap, mwp, cwp, benefits
    )


def on_counts(counts: Counts, gpu: GpuProfile) -> Result:
    far, warps, operations = counts.far, counts.warps, counts.operations
    sms = min(gpu.sms, counts.groups)
    requests = sum(access.tally.warps for access in far)
    sectors = sum(access.tally.warps * access.sectors for access in far)
    conflicts = sum(a.tally.warps * (a.passes - a.ideal_passes) for a in counts.near)
    machine = Machine(
        *(gpu.clock_mhz / 1e3, gpu.bandwidth_gbs, sms, gpu.lanes_per_sm, gpu.sfu_lanes),
        *(gpu.dram_latency, gpu.departure_uncoalesced, gpu.alu_latency, gpu.barrier_gamma),
    )
    launch = Launch(
        warps,
        resident_groups(counts, gpu) * math.ceil(counts.group_size / WARP),
        instructions=issue_slots(counts) / warps,
        accesses=requests / warps,
        miss_ratio=min(dram_bytes(counts, gpu) / SECTOR / (sectors or 1), 1.0),
        hit_latency=gpu.l2_latency if gpu.l2_mb else 0.0,
        barriers=operations["barrier"].warps / warps,
        special=sum(operations[k].warps for k in ("divide", "special", "transcendental")) / warps,
        floating=(operations["float"].warps + operations["double"].warps) / warps,
        transactions=max(sum(a.tally.warps * a.lines for a in far) / (requests or 1), 1.0),
        ilp=counts.ilp,
        mlp=counts.mlp,
        serial_cycles=conflicts / sms,
        compulsory_transactions=footprint(far, whole_launch(counts), LINE) / LINE,
    )
    return gpuperf(machine, launch)
