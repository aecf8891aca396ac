"""What a kernel or an application is like, whichever device runs it."""

import math
from collections import defaultdict
from collections.abc import Mapping

from hetsched.kernel.counts import SECTOR, Counts
from hetsched.kernel.footprint import footprint, whole_launch

_MIX = ("float", "integer", "special", "branch", "barrier", "global", "local", "atomic")


def totals_of(counts: Counts) -> dict[str, float]:
    """Sums that can be added over launches."""
    done = {kind: tally.items for kind, tally in counts.operations.items()}
    totals: defaultdict[str, float] = defaultdict(float)
    for access in counts.accesses:
        kind = (
            "atomic"
            if access.kind == "atomic"
            else "local"
            if access.space == "local"
            else "global"
        )
        totals[kind] += access.tally.items
    sectors = sum(a.tally.warps * a.sectors for a in counts.far)
    return dict(totals) | {
        "float": done["float"] + done["double"],
        "integer": done["integer"] + done["index"],
        "special": done["divide"] + done["special"] + done["transcendental"],
        "branch": done["branch"],
        "barrier": done["barrier"],
        "requested_bytes": sum(a.tally.items * a.width for a in counts.far),
        "footprint_bytes": min(
            footprint(counts.far, whole_launch(counts), SECTOR), sectors * SECTOR
        ),
        "sectors": sectors,
        "ideal_sectors": sum(a.tally.warps * a.ideal_sectors for a in counts.far),
        "lanes": counts.instructions.items / max(1 - counts.divergence, 1e-3),
        "items": counts.items,
        "launches": 1,
    }


def features_of(totals: Mapping[str, float], copied_bytes: float) -> dict[str, float]:
    """Shares, and base-10 logarithms of what spans orders of magnitude."""
    instructions = sum(totals.get(kind, 0.0) for kind in _MIX) or 1.0
    touched = max(totals["footprint_bytes"], 1.0)
    return {f"{kind} share": totals.get(kind, 0.0) / instructions for kind in _MIX} | {
        "intensity": math.log10(0.01 + (totals["float"] + totals["integer"]) / touched),
        "reuse": math.log10(max(totals["requested_bytes"] / touched, 0.1)),
        "coalescing": totals["ideal_sectors"] / totals["sectors"] if totals["sectors"] else 1.0,
        "divergence": max(1 - instructions / max(totals["lanes"], 1.0), 0.0),
        "parallelism": math.log10(totals["items"] / totals["launches"]),
        "transfer share": copied_bytes / (copied_bytes + touched),
    }
