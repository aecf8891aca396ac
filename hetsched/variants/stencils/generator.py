"""The forms of one stencil on one grid: which there are, what they cost, and their launches."""

import itertools
import math
from collections.abc import Iterator, Sequence

from hetsched.predict.profiles import CpuProfile, GpuProfile
from hetsched.variants.forms import Shape
from hetsched.variants.plans import (
    Choice,
    Plan,
    Step,
    Target,
    check_launches,
    covering,
    ints,
    longs,
    pieces,
)
from hetsched.variants.printing import tidy
from hetsched.variants.stencils import core_kernel, group_kernels
from hetsched.variants.stencils.buffers import Buffers, Place
from hetsched.variants.stencils.cells import Cells, arithmetic_type
from hetsched.variants.stencils.core_kernel import Tiling
from hetsched.variants.stencils.models import GhostZones, redundancy
from hetsched.variants.stencils.pipeline import Pipeline, name_and_age

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_GROUPS: dict[int, list[tuple[int, ...]]] = {
    1: [(64,), (256,), (1024,)],
    2: [(4, 16), (8, 32), (4, 64), (1, 256)],
    3: [(2, 2, 16), (2, 4, 32), (1, 4, 64), (1, 1, 128)],
}
_GHOST_TILES: dict[int, list[tuple[int, ...]]] = {
    1: [(256,), (1024,)],
    2: [(16, 32), (32, 32), (32, 64)],
    3: [(4, 4, 16), (8, 8, 16), (8, 8, 32)],
}
_MARCH_TILES = [(4, 16), (8, 32), (4, 64), (16, 32)]
_CORE_WIDTHS = {
    1: (1024, 2048, 8192, 32768),
    2: (256, 512, 1024, 2048, 4096, 8192),
    3: (128, 512, 2048),
}
_CORE_HEIGHTS = (8, 16, 32, 64, 128)
_OUTER_TILES: dict[int, list[tuple[int, ...]]] = {
    1: [(32768,), (1 << 18,)],
    2: [(128, 1024), (512, 2048)],
    3: [(32, 64, 512), (96, 96, 512)],
}
_MOST_REDUNDANCY = 3.0
_MOST_SCRATCH = 64 << 20
"""Bytes for one work-item."""
_ITEMS_PER_CORE = 4
# What a core needs, in nanoseconds. The caches' costs come from the device's profile.
_VECTOR_LOAD_NS = 0.28
_VECTOR_STORE_NS = 0.35
_ROW_NS = 35.0
_ROW_POINTER_NS = 3.0
_PREFETCH_START_BYTES = 1024
"""What it costs, in bytes' worth of time, to begin a row in main memory."""
_EXPOSED = 0.15
"""The share of a cache's time that the arithmetic does not hide."""
_GROUP_FORM_PENALTY = {"plain": 8.0, "march": 12.0, "ghost": 12.0}
"""On a CPU, over the same loads in explicit vectors."""


class StencilGenerator:
    def __init__(self, pipeline: Pipeline, shape: tuple[int, ...], steps: int) -> None:
        self._p, self._shape, self._steps = pipeline, shape, steps
        self._reads = [read for f in pipeline.each for read in pipeline.reads(f)]
        self._cells = Cells(pipeline)

    # Choices

    def choices(self, target: Target) -> list[Choice]:
        p, rank = self._p, len(self._shape)
        groups = [g for g in _GROUPS[rank] if math.prod(g) <= target.max_group] or [(1,) * rank]
        found = [{"form": "plain"} | self._named(group) for group in groups]
        found += [
            {"form": "march", "y": y, "x": x}
            for y, x in _MARCH_TILES * (rank == 3)
            if x * y <= target.max_group
            and group_kernels.march_bytes(p, y, x) <= target.local_bytes
        ]
        # Launches come in pairs, so that the result ends where it began.
        depths = [d for d in _DEPTHS if d <= pieces(self._steps, 2)] or [1]
        found += [
            {"form": "ghost"} | self._named(tile) | {"depth": depth}
            for tile in _GHOST_TILES[rank]
            for depth in depths
            if group_kernels.ghost_bytes(p, tile, depth) <= target.local_bytes
            and redundancy(tile, p.radius, depth) <= _MOST_REDUNDANCY
        ]
        for choice in self._core_choices(target, depths) if target.is_cpu else ():
            tiling = self._tiling(choice, target)
            scratch = p.itemsize * core_kernel.room(p, tiling, self._shape).total
            if scratch <= _MOST_SCRATCH and self._redundancy(tiling) <= _MOST_REDUNDANCY:
                found.append(choice)
        return found

    def _core_choices(self, target: Target, depths: Sequence[int]) -> Iterator[Choice]:
        rank, lanes = (
            len(self._shape),
            target.lanes(arithmetic_type(self._p.type, self._p.formulas).size),
        )
        widths = _up_to(_CORE_WIDTHS[rank], self._shape[-1])
        heights = _up_to(_CORE_HEIGHTS, self._shape[1]) if rank == 3 else [0]
        for vector in dict.fromkeys([lanes, min(2 * lanes, 16)]):
            for x, y, depth in itertools.product(widths, heights, depths):
                form = "overlapped" if depth > 1 else "tiles"
                tile = self._named((y, x) if y else (x,))
                yield {"form": form} | tile | {"depth": depth, "vector": vector}
            for outer, x, y, depth in itertools.product(
                _OUTER_TILES[rank] * (max(self._p.levels.values()) == 1),
                widths[:2],
                heights[1:3] or heights,
                depths,
            ):
                for inner in (d for d in (2, 4, 8) if depth in (2 * d, 4 * d) and x <= outer[-1]):
                    tile = self._named((y, x) if y else (x,), "inner_")
                    more: Choice = {"depth": depth, "inner_depth": inner, "vector": vector}
                    yield {"form": "hierarchical"} | self._named(outer) | tile | more

    def _named(self, sizes: Sequence[int], prefix: str = "") -> Choice:
        return {prefix + a: n for a, n in zip("zyx"[-len(sizes) :], sizes, strict=True)}

    def _tile(self, choice: Choice, prefix: str = "") -> tuple[int, ...]:
        """An axis that the choice leaves out is taken whole."""
        sizes = zip(self._p.axes, self._shape, strict=True)
        return tuple(int(choice.get(prefix + axis, n)) for axis, n in sizes)

    def _tiling(self, choice: Choice, target: Target) -> Tiling:
        shape, radius, depth = self._shape, self._p.radius, int(choice["depth"])
        outer = list(map(min, self._tile(choice), shape))
        if choice["form"] == "hierarchical":
            inner_depth = int(choice["inner_depth"])
            room = (n + 2 * (depth - inner_depth) * r for n, r in zip(outer, radius, strict=True))
            inner = [
                size if f"inner_{axis}" not in choice else pieces(size, max(size // wanted, 1))
                for axis, size, wanted in zip(
                    self._p.axes, room, self._tile(choice, "inner_"), strict=True
                )
            ]
            return Tiling(tuple(outer), depth, tuple(inner), inner_depth)
        if len(shape) > 1 and target.units > 1:
            # The slowest axis is cut only as far as it takes to load the cores evenly.
            across = math.prod(map(pieces, shape, outer))
            even = across % target.units == 0 or across >= _ITEMS_PER_CORE * target.units
            cuts = 1 if even else target.units // math.gcd(across, target.units)
            outer[0] = min(max(pieces(shape[0], cuts), 4 * depth * radius[0]), shape[0])
        return Tiling(tuple(outer), depth, tuple(outer), depth)

    def _cut(self, tile: Sequence[int]) -> list[float]:
        """As if each edge had a halo: a tile that spans an axis has none there."""
        return [
            t if kind == "periodic" else n / (pieces(n, t) - 1) if t < n else math.inf
            for t, n, kind in zip(tile, self._shape, self._p.boundary.values(), strict=True)
        ]

    def _redundancy(self, tiling: Tiling) -> float:
        radius = self._p.radius
        outer = redundancy(self._cut(tiling.outer), radius, tiling.depth)
        inner = [t if t < o else math.inf for t, o in zip(tiling.inner, tiling.outer, strict=True)]
        return outer * redundancy(inner, radius, tiling.inner_depth)

    def _depths(self, depth: int) -> list[int]:
        """The steps of each launch: as even as can be, and an even number if possible."""
        count = self._launches(depth)
        check_launches("the stencil", count)
        return [self._steps // count + (i < self._steps % count) for i in range(count)]

    def _launches(self, depth: int) -> int:
        count = pieces(self._steps, depth)
        return count + (count % 2 and count < self._steps)

    # Models

    def seconds(self, choice: Choice, target: Target) -> float:
        launches = self._launches(int(choice.get("depth", 1)))
        depth = pieces(self._steps, launches)
        if isinstance(target.profile, GpuProfile):
            return self._steps * self._gpu_step(choice, depth, target.profile)
        p, cpu, cells = self._p, target.profile, math.prod(self._shape)
        read = sum(p.history.values()) + len(p.coefficients)
        stored = sum(min(p.levels[name], depth) for name in p.fields)
        arrays = read + stored
        cached = cells * arrays * p.itemsize <= cpu.l3_mb * 2**19
        byte = 1e-9 * cpu.l3_byte_ns / cpu.cores if cached else 1 / target.bytes_per_second
        lanes = target.lanes(arithmetic_type(p.type, p.formulas).size)
        work = (len(self._reads) * _VECTOR_LOAD_NS + len(p.stages) * _VECTOR_STORE_NS) / lanes
        if "vector" in choice:
            tiling = self._tiling(choice, target)
            tiling = tiling._replace(depth=depth, inner_depth=min(tiling.inner_depth, depth))
            work = (work + self._core_overheads(tiling, cpu)) * self._redundancy(tiling)
            work *= 1.02 if choice["vector"] == lanes else 1
            tile, tiles = self._cut(tiling.outer), math.prod(map(pieces, self._shape, tiling.outer))
        else:
            tile = list(self._tile(choice)) if "depth" in choice else [math.inf] * len(p.axes)
            work *= _GROUP_FORM_PENALTY[str(choice["form"])] * redundancy(tile, p.radius, depth)
            launches *= 1 if "depth" in choice else len(p.stages)
            tiles = cpu.cores
        loaded = math.prod(1 + 2 * depth * r / n for n, r in zip(tile, p.radius, strict=True))
        loaded *= 1 + _PREFETCH_START_BYTES / (tile[-1] * p.itemsize)
        # A line is read before it is written.
        memory = cells * p.itemsize * byte * (read * loaded + 2 * stored)
        compute = 1e-9 * work * cells * self._steps * pieces(tiles, cpu.cores) / tiles
        return compute + launches * (memory + 1e-6 * cpu.launch_us)

    def _core_overheads(self, tiling: Tiling, cpu: CpuProfile) -> float:
        """Nanoseconds for a cell: starting rows, and fetching what the first cache cannot hold."""
        p, room = self._p, core_kernel.room(self._p, tiling, self._shape)
        rows = len({(read.array, read.offsets[:-1]) for read in self._reads})
        starts = (len(p.stages) * _ROW_NS + rows * _ROW_POINTER_NS) / tiling.inner[-1]
        planes = len({(read.array, read.offsets[: len(p.axes) > 1]) for read in self._reads})
        held = room.rings + len(p.coefficients) * room.ring_plane * tiling.inner_depth * max(
            p.radius[0], 1
        )

        def byte_ns(elements: int) -> float:
            def missed(size: float) -> float:
                return min(max(elements * p.itemsize / size - 0.5, 0.0), 1.0)

            return (
                missed(cpu.l1_kb * 2**10) * cpu.l2_byte_ns * _EXPOSED
                + missed(cpu.l2_kb * 2**10) * cpu.l3_byte_ns * _EXPOSED
                + missed(cpu.l3_mb * 2**19 / cpu.cores) / cpu.core_bandwidth_gbs
            )

        phases = 2 * len(p.fields) * byte_ns(room.total) / tiling.inner_depth * bool(room.tile)
        return starts + p.itemsize * ((planes + len(p.stages)) * byte_ns(held) + phases)

    def _gpu_step(self, choice: Choice, depth: int, gpu: GpuProfile) -> float:
        p, hertz = self._p, 1e6 * gpu.clock_mhz
        core = list(map(min, self._tile(choice), self._shape))
        fused = choice["form"] == "ghost"
        # Reads that miss local memory cost an address and a pass through the cache.
        per_read = 4 if choice["form"] == "plain" else 2
        model = GhostZones(
            setup_instructions=10 * len(p.axes) / gpu.warp_size,
            step_instructions=(per_read * len(self._reads) + 8 * len(p.stages)) / gpu.warp_size,
            arrays_loaded=sum(p.history.values()) if fused else len(p.stages),
            loads_per_step=len(p.coefficients),
            cycles_per_instruction=gpu.warp_size / gpu.lanes_per_sm,
            units=gpu.sms,
            bytes_per_cycle=1e9 * gpu.bandwidth_gbs / hertz,
            sync_cycles=1e-6 * gpu.launch_us * hertz,
            scatter=1 if gpu.l2_mb else 5,
            itemsize=p.itemsize,
        )
        tile = group_kernels.ghost_extents(p, core, depth)
        if not fused and gpu.l2_mb:  # the cache serves a neighbour's halo
            return model.cycles_per_step(self._shape, core, p.centre, 1) / hertz
        return model.cycles_per_step(self._shape, tile, p.radius, depth) / hertz

    # Plans

    def plan(self, choice: Choice, target: Target) -> Plan:
        p, cells = self._p, math.prod(self._shape)
        buffers, room, factor = Buffers(p, cells), list[int](), 1.0
        if "depth" in choice:
            text, shape, more, room, factor = self._fused(choice, target)
            steps = list(self._fused_steps(buffers, int(choice["depth"]), shape, more))
        else:
            text, shape = self._one_by_one(choice, target)
            steps = list(self._single_steps(buffers, shape))
        whole = covering([cells], [min(256, target.max_group)])
        for to, source in buffers.homeward():
            steps.append(
                Step(
                    "copy",
                    whole,
                    (to.slot, *longs(to.offset), source.slot, *longs(source.offset, cells)),
                )
            )
        text = tidy("\n".join([self._cells.header, text, group_kernels.copy(p)]))
        scratch = (max(room, default=1), *[cells * p.itemsize] * buffers.spares)
        return Plan("the stencil", text, steps, scratch, factor)

    def _arguments(self, arrays: Sequence[str], places: Sequence[Place]) -> Iterator[int | bytes]:
        for array, place in zip(arrays, places, strict=True):
            yield place.slot
            yield from longs(place.offset) * self._cells.has_offset(array)

    def _tail(self, step: int) -> tuple[int | bytes, ...]:
        p = self._p
        scalars = range(len(p.arrays), len(p.arrays) + len(p.scalars))
        numbers = ints(*self._shape, *[step] * self._cells.has_time)
        return (*map(p.arrays.index, p.tables), *scalars, *numbers)

    def _single_steps(self, buffers: Buffers, shape: Shape) -> Iterator[Step]:
        p = self._p
        check_launches("the stencil", self._steps * len(p.stages))
        inputs = [p.inputs(f) for f in p.each]
        for step in range(self._steps):
            for f, (name, *_) in enumerate(p.stages):
                places = [buffers.take(name), *map(buffers.holding, inputs[f])]
                args = (*self._arguments([name, *inputs[f]], places), *self._tail(step))
                yield Step(f"formula{f}", shape, args)
                buffers.written(name, places[0])
            buffers.end_step()

    def _fused_steps(
        self, buffers: Buffers, most: int, shape: Shape, more: tuple[int | bytes, ...]
    ) -> Iterator[Step]:
        """A launch writes only the levels that it makes. The other outputs are never touched."""
        p, done = self._p, 0
        outputs, inputs = p.ages(p.levels), p.ages(p.history) + p.coefficients
        for depth in self._depths(most):
            new = {n: [buffers.take(n) for _ in range(min(depth, p.levels[n]))] for n in p.fields}
            places = [new[n][-min(age or 1, depth)] for n, age in map(name_and_age, outputs)]
            args = self._arguments(outputs + inputs, [*places, *map(buffers.holding, inputs)])
            yield Step("advance", shape, (*args, *ints(depth), *more, *self._tail(done)))
            for name, newer in new.items():
                buffers.advance(name, newer)
            done += depth

    def _one_by_one(self, choice: Choice, target: Target) -> tuple[str, Shape]:
        cells, tile, each = self._cells, self._tile(choice), self._p.each
        if choice["form"] == "plain":
            text = "\n".join(group_kernels.plain(cells, f) for f in each)
            return text, covering(self._shape[::-1], tile[::-1])
        (nz, ny, nx), (_, y, x) = self._shape, tile
        runs = pieces(8 * target.units, pieces(ny, y) * pieces(nx, x))
        text = "\n".join(group_kernels.march(cells, f, y, x) for f in each)
        return text, covering((nx, ny, min(runs, pieces(nz, 16))), (x, y, 1))

    def _fused(
        self, choice: Choice, target: Target
    ) -> tuple[str, Shape, tuple[int | bytes, ...], list[int], float]:
        """The text, the shape, further arguments, their scratch, and the redundancy."""
        p, depth = self._p, int(choice["depth"])
        real = pieces(self._steps, self._launches(depth))
        if choice["form"] == "ghost":
            tile = self._tile(choice)
            local, left = [], min(256, target.max_group)
            for size in reversed(tile):
                local.append(min(size, left))
                left //= local[-1]
            groups = map(pieces, self._shape[::-1], tile[::-1])
            shape = Shape(tuple(g * n for g, n in zip(groups, local, strict=True)), tuple(local))
            return (
                group_kernels.ghost(self._cells, tile, depth),
                shape,
                (),
                [],
                redundancy(self._cut(tile), p.radius, real),
            )
        tiling = self._tiling(choice, target)
        room = core_kernel.room(p, tiling, self._shape)
        tiles = math.prod(map(pieces, self._shape, tiling.outer))
        items = min(tiles, _ITEMS_PER_CORE * target.units if target.units > 1 else 1)
        more: tuple[int | bytes, ...] = (
            len(p.arrays) + len(p.scalars),
            *ints(*tiling.outer, *tiling.inner, tiling.inner_depth),
            *longs(*room),
        )
        factor = self._redundancy(
            tiling._replace(depth=real, inner_depth=min(tiling.inner_depth, real))
        )
        text = core_kernel.source(self._cells, int(choice["vector"]))
        return text, Shape((items,), (1,)), more, [items * room.total * p.itemsize], factor


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    """Those below the limit, and the first that covers it."""
    return [*(n for n in sizes if n < limit), *[n for n in sizes if n >= limit][:1]]
