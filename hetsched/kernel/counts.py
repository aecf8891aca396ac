"""What one launch does, whichever device runs it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

WARP = 32
VECTOR = 8
SECTOR = 32
LINE = 128
BANKS = 32
MAX_UNROLLED_TRIPS = 32
"""Compilers unroll a loop of a constant length up to this."""

INDEX_SLOTS = 0.5
"""Issue slots for an operation of a loop's bookkeeping, which unrolling shares between rounds."""

OPERATIONS = (
    *("float", "double", "integer", "index", "divide", "special", "transcendental"),
    *("branch", "barrier"),
)
"""`index` is a loop's own bookkeeping, `special` one instruction such as `rsqrt`, and
`transcendental` a library routine such as `erf`. A fused multiply-add is one operation."""


class Tally(NamedTuple):
    """How often something happens in a launch, counted by units of four sizes.

    A unit counts if any of its work-items takes part, so divergence shows as a ratio.
    """

    items: float = 0.0
    vectors: float = 0.0
    warps: float = 0.0
    groups: float = 0.0

    def times(self, factor: float) -> "Tally":
        return Tally(*(count * factor for count in self))


_NEVER = Tally()
Stride = int | None
"""Bytes from one to the next. None where they are scattered."""


@dataclass(frozen=True, slots=True)
class Access:
    """One place in the source that touches one global, constant or local array."""

    array: str
    space: str
    kind: str
    """`read`, `write` or `atomic`."""
    line: int
    width: int
    """Bytes per work-item."""
    as_written: float
    """Executions by work-items, before repeated and loop-invariant loads are removed."""
    tally: Tally
    looped: bool
    """It is in a loop, which some CPU runtimes do not vectorise across work-items."""
    # Means per request of a warp:
    sectors: float
    lines: float
    passes: float
    """Through the banks of local memory, or for an atomic the updates of one address."""
    distinct_bytes: float
    # The pattern, for footprints:
    offset: int
    span: float
    """Bytes from the lowest address to the highest, where strides do not tell."""
    item_strides: tuple[Stride, ...]
    group_strides: tuple[Stride, ...]
    loops: tuple[tuple[Stride, float], ...]
    """Stride and mean trip count of each loop around it, innermost first."""
    unrolled: int = 0
    """So many of those loops are unrolled."""
    together: float = 1.0
    """With the accesses to the fields beside it, a work-item uses so many times its bytes."""
    group_sectors: float = math.inf
    """Where strides do not tell: the distinct sectors of a whole group's requests together."""
    quad_words: float = 0.0
    """Per request: the 4-byte words that each four work-items touch, unless they lie in a row."""

    @property
    def ideal_sectors(self) -> float:
        """If the same bytes lay side by side."""
        return min(max(self.together * self.distinct_bytes / SECTOR, 1.0), self.sectors)

    @property
    def ideal_passes(self) -> float:
        return min(max(self.distinct_bytes / (4 * BANKS), 1.0), self.passes)


@dataclass(frozen=True, slots=True)
class Compiled:
    """What a vendor's compiler made of a kernel."""

    compiler: str
    registers: int
    spilled: int
    """Words that a work-item keeps in memory."""
    instructions: dict[str, int]
    """In its machine code, by class."""


@dataclass(frozen=True, slots=True)
class Counts:
    """Totals for the whole launch, estimated from a few of its work-groups."""

    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    operations: dict[str, Tally]
    """By class, as a compiler would leave them."""
    looped: Tally
    """The `float`, `double` and `integer` operations that are in loops."""
    flops: float
    """Floating-point additions, multiplications and divisions as written."""
    accesses: tuple[Access, ...]
    chain: Tally
    """Operations that must wait for one another."""
    carried: Tally
    """A CPU's cycles along the dependences from one round of a loop to the next."""
    global_rounds: Tally
    local_rounds: Tally
    """Waits for memory. Loads that can be in flight together share one."""
    local_bytes: int
    registers: int
    doubts: tuple[str, ...]
    """What had to be guessed."""
    data_dependent: bool
    conversions: Tally = _NEVER
    """The operations that convert between integers and floating-point numbers."""
    uniform: Tally = _NEVER
    """The integer operations and branches that are the same for all of a group's work-items."""
    held_words: int = 0
    """Loaded words that wait in registers for their uses, if the source's order is kept."""
    promised_items: int = 0
    """By `__launch_bounds__`, so many work-items must fit on a compute unit."""
    from_cuda: bool = False
    asks_for_local: bool = False
    """CUDA's dynamic shared memory, of which a launch may ask for more than the usual limit."""
    compiled: Compiled | None = None
    """For the card that it is priced on. It replaces the estimates of registers."""
    in_rows: bool = False
    """The launch has one dimension, but the kernel divides its id, and the sizes here have two."""

    @property
    def launch_sizes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (
            ((self.items,), (self.group_size,))
            if self.in_rows
            else (self.global_size, self.local_size)
        )

    @property
    def items(self) -> int:
        return math.prod(self.global_size)

    @property
    def group_size(self) -> int:
        return math.prod(self.local_size)

    @property
    def grid(self) -> tuple[int, ...]:
        """Work-groups in each dimension."""
        return tuple(g // n for g, n in zip(self.global_size, self.local_size, strict=True))

    @property
    def groups(self) -> int:
        return self.items // self.group_size

    @property
    def warps(self) -> int:
        return self.groups * -(-self.group_size // WARP)

    @property
    def far(self) -> list[Access]:
        """The accesses to global and constant memory."""
        return [access for access in self.accesses if access.space != "local"]

    @property
    def near(self) -> list[Access]:
        return [access for access in self.accesses if access.space == "local"]

    @property
    def instructions(self) -> Tally:
        parts = [*self.operations.values(), *(access.tally for access in self.accesses)]
        return Tally(*map(sum, zip(*parts, strict=True)))

    @property
    def divergence(self) -> float:
        """The share of a running warp's work-items that sit idle."""
        lanes = self.instructions.warps * self.items / self.warps
        return max(1 - self.instructions.items / lanes, 0.0) if lanes else 0.0

    @property
    def ilp(self) -> float:
        operations = sum(tally.warps for tally in self.operations.values())
        return max(operations / self.chain.warps, 1.0) if self.chain.warps else 1.0

    @property
    def mlp(self) -> float:
        loads = sum(access.tally.warps for access in self.far if access.kind != "write")
        return max(loads / self.global_rounds.warps, 1.0) if self.global_rounds.warps else 1.0
