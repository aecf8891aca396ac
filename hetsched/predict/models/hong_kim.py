"""Hong and Kim's model (2009) of memory and computation warp parallelism, as published."""

import math
from typing import NamedTuple

from hetsched.kernel.counts import WARP, Counts
from hetsched.predict.models.gpu import issue_slots
from hetsched.predict.occupancy import resident_groups
from hetsched.predict.profiles import GpuProfile


class Machine(NamedTuple):
    ghz: float
    bandwidth_gbs: float
    sms: int
    """Those in use."""
    latency: float
    departure_uncoalesced: float
    departure_coalesced: float
    issue_cycles: float = 4


class Launch(NamedTuple):
    """Instructions are per thread."""

    blocks: int
    threads_per_block: int
    resident_blocks: int
    compute: float
    coalesced: float
    uncoalesced: float
    barriers: float = 0
    transactions: float = 32
    """Per uncoalesced access of a warp."""
    bytes_per_warp: float = 128


class Result(NamedTuple):
    cycles: float
    mwp: float
    cwp: float
    case: int
    """1: too few warps. 2: bound by memory. 3: bound by computation."""


def hong_kim(m: Machine, k: Launch) -> Result:
    """The paper's equations, with guards against no memory accesses and an MWP below 1."""
    warps = k.resident_blocks * math.ceil(k.threads_per_block / WARP)
    repeats = k.blocks / (k.resident_blocks * m.sms)
    accesses = k.coalesced + k.uncoalesced
    computing = m.issue_cycles * (k.compute + accesses)
    if not accesses:
        return Result(computing * warps * repeats, warps, 1, 3)
    uncoalesced_latency = m.latency + (k.transactions - 1) * m.departure_uncoalesced
    waiting = k.uncoalesced * uncoalesced_latency + k.coalesced * m.latency
    latency = waiting / accesses
    departure = (
        k.uncoalesced * k.transactions * m.departure_uncoalesced
        + k.coalesced * m.departure_coalesced
    ) / accesses
    by_bandwidth = m.bandwidth_gbs / (m.ghz * k.bytes_per_warp / latency * m.sms)
    mwp = max(min(latency / departure, by_bandwidth, warps), 1)
    cwp = min((waiting + computing) / computing, warps)
    tail = computing / accesses * (mwp - 1)
    if mwp == warps and cwp == warps:
        case, cycles = 1, waiting + computing + tail
    elif cwp >= mwp or computing > waiting:
        case, cycles = 2, waiting * warps / mwp + tail
    else:
        case, cycles = 3, latency + computing * warps
    synchronising = departure * (mwp - 1) * k.barriers * k.resident_blocks
    return Result((cycles + synchronising) * repeats, mwp, cwp, case)


def on_counts(counts: Counts, gpu: GpuProfile) -> Result:
    far, warps = counts.far, counts.warps
    scattered = [access for access in far if access.lines > math.ceil(access.width / 4) + 0.5]
    requests = sum(access.tally.warps for access in far)
    uncoalesced = sum(access.tally.warps for access in scattered)
    machine = Machine(
        *(gpu.clock_mhz / 1e3, gpu.bandwidth_gbs, min(gpu.sms, counts.groups), gpu.dram_latency),
        *(gpu.departure_uncoalesced, gpu.departure_coalesced, WARP / gpu.lanes_per_sm),
    )
    launch = Launch(
        counts.groups,
        counts.group_size,
        resident_groups(counts, gpu),
        compute=(issue_slots(counts) - requests) / warps,
        coalesced=max(requests - uncoalesced, 0.0) / warps,
        uncoalesced=uncoalesced / warps,
        barriers=counts.operations["barrier"].warps / warps,
        transactions=sum(a.tally.warps * a.lines for a in scattered) / (uncoalesced or 1),
        bytes_per_warp=WARP * sum(a.tally.warps * a.width for a in far) / (requests or 1),
    )
    return hong_kim(machine, launch)
