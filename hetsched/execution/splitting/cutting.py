"""Where a launch is cut: its work-groups, the dimension, and the kernel that runs the pieces."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from hetsched.execution.jobs.context import Context
from hetsched.execution.launches.bound import Bound
from hetsched.execution.launches.builds import Builds
from hetsched.execution.launches.grid import Grid
from hetsched.execution.launches.sizes import Sizes, cut_order, row_of, usual_local_size
from hetsched.execution.splitting.addresses import Addresses
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.kernel.splitting import piece_source
from hetsched.memory.operands import Operand

if TYPE_CHECKING:
    from hetsched.kernel.reach import Reach

_TOLERATED_LOSS = 1.25
"""Less may be noise, or two devices at one memory, and is not worth another build."""
_KEPT_BUILDS, _KEPT_LOSSES = 16, 256


class Cut(NamedTuple):
    local_size: Sizes
    dimension: int
    slabs: int
    """Groups along that dimension. A piece is a range of these."""
    groups_in_a_slab: int
    builds: Builds
    reaches: "list[tuple[list[int], Operand, Reach]]"
    """Each array once, after the positions at which it is passed."""


class Cutter:
    """One for a kernel."""

    def __init__(
        self,
        context: Context,
        program: ProgramInfo,
        info: KernelInfo,
        builds: Builds,
        addresses: Addresses,
    ) -> None:
        self.forgone_seconds = 0.0
        """What splits would have saved while their kernels were not built."""
        self.losses: LRUCache[tuple[str, Sizes, Sizes], float] = LRUCache(_KEPT_LOSSES)
        """By device, global size and local size: the pieces' last pace over a whole launch's."""
        self._context, self._info, self._addresses = context, info, addresses
        self._program, self._builds = program, builds
        self._rebuilt = functools.lru_cache(_KEPT_BUILDS)(
            lambda source: Builds(context, source, [info.name], builds.cache)
        )

    def cut(self, grid: Grid, bound: Bound, local_size: Sizes, copies: bool) -> Cut:
        """Addresses matter only where some device `copies` its data."""
        counts = [size // width for size, width in zip(grid.global_size, local_size, strict=True)]
        first = None
        for dimension in cut_order(counts):
            reaches = self._reaches(grid, bound, local_size, dimension if copies else None)
            first = first or (dimension, reaches)
            if not copies or all(reach.is_separate for *_, reach in reaches):
                break
        else:
            assert first is not None
            dimension, reaches = first
        slabs, builds = counts[dimension], self._builds
        if queries := self._info.queries:
            origins = grid.offset or (0,) * len(counts)
            source = piece_source(
                self._program.source, queries, grid.global_size, origins, dimension
            )
            builds = self._rebuilt(source)
        return Cut(local_size, dimension, slabs, math.prod(counts) // slabs, builds, reaches)

    def local_size_on(self, device: str, grid: Grid, cut: Cut) -> Sizes:
        """For the pieces there. It can make a kernel several times slower or faster.

        The driver's own choice cannot be read, and leaving it to PoCL would make that compile for
        each piece. So rows are tried first, and squarer groups if those are slow.
        """
        if self._info.sees_groups or grid.local_sizes[device] is not None or not cut.dimension:
            return cut.local_size
        shapes = list(dict.fromkeys([row_of(grid.global_size, cut.local_size), cut.local_size]))
        with self._context.lock:
            losses = [self.losses.get((device, grid.global_size, shape), 0.0) for shape in shapes]
        return shapes[0 if losses[0] < _TOLERATED_LOSS else losses.index(min(losses))]

    def _reaches(
        self, grid: Grid, bound: Bound, local_size: Sizes, dimension: int | None
    ) -> "list[tuple[list[int], Operand, Reach]]":
        from hetsched.kernel.reach import ANYTHING, Reach

        accesses = ANYTHING
        if dimension is not None:
            call = self._addresses.call(grid, local_size, bound.values)
            accesses = self._addresses.accesses(call, dimension)
        arrays: dict[object, list[tuple[int, Operand]]] = {}
        for position, use in bound.operands:
            is_shared = hasattr(use, "region") and not getattr(use, "private", False)
            key = (getattr(use, "region", None), use.layout) if is_shared else use
            arrays.setdefault(key, []).append((position, use))
        found = []
        for uses in arrays.values():
            positions = [position for position, _ in uses]
            use = max((use for _, use in uses), key=lambda use: use.written)
            known = ANYTHING if use.layout else accesses
            found.append((positions, use, Reach(known, positions, use.written)))
        return found


def common_local_size(grid: Grid, limits: Sequence[int]) -> Sizes | None:
    """One for all devices, within each of `limits`. None if they were given different ones."""
    given = {sizes for sizes in grid.local_sizes.values() if sizes is not None}
    if given:
        return given.pop() if len(given) == 1 else None
    return usual_local_size(grid.global_size, min(limits))
