"""CuMAPz's memory terms, after Kim and Shrivastava (2011).

Their product only ranks forms of one kernel, and overrates local memory where there are caches.
"""

import math

from hetsched.kernel.counts import SECTOR, Counts
from hetsched.predict.occupancy import occupancy_of, resident_groups
from hetsched.predict.profiles import GpuProfile

_CHANNELS = 8
_CHANNEL_BYTES = 256


def _ratio(a: float, b: float) -> float:
    return a / b if a and b else 1.0


def memory_terms(counts: Counts, gpu: GpuProfile) -> dict[str, float]:
    far, near = counts.far, counts.near
    read, fetched = (
        sum(a.tally.items * a.width for a in near if a.kind == k) for k in ("read", "write")
    )
    buffers = len({access.array for access in near})
    hiding = (
        min(occupancy_of(counts, gpu).share, 0.5) / 0.5 * math.sqrt(buffers) if buffers else 1.0
    )
    full_warps = sum(a.tally.items for a in counts.accesses) * counts.warps / counts.items
    terms = {
        "data_reuse": _ratio(read, fetched),
        "latency_hiding": hiding,
        "bandwidth_use": _ratio(
            sum(a.tally.warps * a.distinct_bytes for a in far),
            sum(a.tally.warps * a.sectors for a in far) * SECTOR,
        ),
        "channel_skew": 1.0 if gpu.l2_mb else _channel_skew(counts, gpu),
        "branch_efficiency": min(
            _ratio(full_warps, sum(a.tally.warps for a in counts.accesses)), 1.0
        ),
        "bank_efficiency": _ratio(
            *(sum(a.tally.warps * getattr(a, n) for a in near) for n in ("ideal_passes", "passes"))
        ),
    }
    gain = terms["data_reuse"] * hiding * terms["bandwidth_use"] * terms["branch_efficiency"]
    return terms | {"estimate": gain * math.sqrt(terms["bank_efficiency"]) / terms["channel_skew"]}


def _channel_skew(counts: Counts, gpu: GpuProfile) -> float:
    """Over the first groups to start. Cards with an L2 cache hash addresses, and have none."""
    groups = range(min(resident_groups(counts, gpu) * gpu.sms, counts.groups))
    worst, row = 1.0, counts.grid[0]
    for access in counts.far:
        across, down, _ = access.group_strides
        if across and down is not None and len(groups) >= _CHANNELS:
            starts = (access.offset + g % row * across + g // row * down for g in groups)
            channels = [start // _CHANNEL_BYTES % _CHANNELS for start in starts]
            loads = [channels.count(channel) for channel in set(channels)]
            worst = max(worst, max(loads) / min(loads) if len(loads) > 1 else _CHANNELS)
    return worst
