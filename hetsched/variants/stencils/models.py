"""What ghost zones and overlapped tiles cost, before anything is timed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_MEMORY_LATENCY = 300
_GROUPS_PER_UNIT = 8


def redundancy(tile: Sequence[float], radius: Sequence[int], depth: int) -> float:
    """Work done over useful work, for a tile that advances `depth` steps by itself."""
    return (
        sum(
            math.prod(1 + 2 * r * k / size for size, r in zip(tile, radius, strict=True))
            for k in range(depth)
        )
        / depth
    )


class GhostZones(NamedTuple):
    """Meng and Skadron's model (2009). Instructions are per element; the defaults are a GTX 280."""

    setup_instructions: float
    step_instructions: float
    arrays_loaded: float = 1
    loads_per_step: float = 0
    cycles_per_instruction: float = 2
    units: int = 30
    bytes_per_cycle: float = 109
    sync_cycles: float = 3670
    scatter: float = 5
    """What each dimension beyond the first multiplies memory time by, without a cache."""
    itemsize: int = 4

    def cycles_per_step(
        self, grid: Sequence[int], tile: Sequence[int], radius: Sequence[int], depth: int
    ) -> float:
        """`tile` includes the ghost zone."""

        def volume(steps: int) -> int:
            return math.prod(max(n - 2 * steps * r, 0) for n, r in zip(tile, radius, strict=True))

        def memory(elements: float) -> float:
            moved = together * elements * self.itemsize * self.scatter ** (len(grid) - 1)
            return _MEMORY_LATENCY + moved / self.bytes_per_cycle

        if not volume(depth):
            return math.inf
        groups, together = math.prod(grid) / volume(depth), _GROUPS_PER_UNIT * self.units
        traffic = (
            self.arrays_loaded * memory(volume(0))
            + memory(volume(depth))
            + self.loads_per_step * depth * memory(volume(1))
        )
        compute = self.cycles_per_instruction * (
            self.setup_instructions * volume(0) + depth * self.step_instructions * volume(1)
        )
        return (
            self.sync_cycles + groups / together * traffic + groups / self.units * compute
        ) / depth
