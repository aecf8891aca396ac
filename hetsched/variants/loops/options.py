"""The forms that suit each kind of nest, and what the model expects of them."""

import functools
import itertools
import math
from collections.abc import Iterator

from hetsched.predict.occupancy import occupancy
from hetsched.predict.profiles import GpuProfile
from hetsched.variants.loops import core_kernel, group_kernels
from hetsched.variants.loops.dependence import vector_sums
from hetsched.variants.loops.ordered_kernels import wave_loops
from hetsched.variants.loops.schedule import Nest, nests_in
from hetsched.variants.loops.tree import loops_in, ranges_of
from hetsched.variants.plans import Choice, Target, pieces

_GROUPS = [(32, 8), (64, 4), (16, 16), (256, 1), (64, 1)]
_SCALAR_NS = 0.6
"""A CPU's time for one access with its arithmetic, one element at a time."""
_VECTOR_NS = 0.15
_LATENCY_REGISTERS = 8
"""Sums that a core must have under way to hide the latency of its arithmetic."""
_HOST_US = 8.0
"""To set a launch's arguments and enqueue it."""
_LOADS_IN_FLIGHT = 4
"""Of one work-item of a GPU."""
_CHAIN_NS = 0.4
"""More for an access in a loop whose rounds wait for each other's floats."""
_MISS_NS = 1.5
"""More for an access whose next one lies in another cache line, while several are under way."""
_SECTOR = 8
"""Elements fetched for one that is wanted, when neighbours do not read neighbours."""


@functools.lru_cache(maxsize=256)
def kind_of(nest: Nest) -> str:
    inner = list(loops_in(nest.body))
    if not nest.grid:
        serial = "serial" if inner else "single"
        return "total" if nest.totals else serial if nest.is_serial else "wave"
    if (
        inner
        and nest.has_unit_steps
        and all(map(nest.is_uniform, inner))
        and core_kernel.packable(nest)
    ):
        return "product"
    if sums := group_kernels.row_sums(nest):
        x, k = nest.dims[0], sums[0]
        if any(a.stride(k) == 1 and abs(a.stride(x)) > 1 for a in k.accesses):
            return "rows"
    return "turn" if group_kernels.crosswise(nest) else "each"


def counts_of(nest: Nest) -> list[int]:
    ranges = ranges_of([*nest.hosts, *nest.grid])
    return [ranges[loop.node][1] + 1 for loop in nest.dims]


def _itemsize(nest: Nest) -> int:
    return max((access.node.type.size for access in nest.arrays), default=4)


def options(nest: Nest, target: Target) -> list[Choice]:
    """The first needs nothing of the nest but its kind."""
    kind, found = kind_of(nest), list[Choice]()
    groups = [(x, y) for x, y in _GROUPS if x * y <= target.max_group] or [(1, 1)]
    if kind == "single":
        return [{"form": "plain"}]
    if kind == "serial":
        found.append({"form": "in order"})
        found += [{"form": "in order", "sums": w} for w in _widths(nest, target) if target.is_cpu]
        lanes = (x for x in (64, 256, 1024) if nest.inside and x <= target.max_group)
        return found + [{"form": "group", "x": x} for x in lanes if not target.is_cpu or x == 64]
    if kind == "wave":
        spans = (16, 64, 256, 1024)
        found += [{"form": "wavefront", "rows": r, "span": s} for r in (4, 8, 16) for s in spans]
        lanes = (x for x in (32, 128) if x <= target.max_group)
        return found + [{"form": "wavefront", "x": x, "span": s} for x in lanes for s in spans[:3]]
    if kind == "total":
        found += [{"form": "tree", "x": x} for x in sorted({x * y for x, y in groups})]
    else:
        sizes = groups if len(nest.dims) > 1 else sorted({(x * y, 1) for x, y in groups})
        found += [{"form": "plain", "x": x, "y": y} for x, y in sizes]
    found += [
        o
        for o in _shared(kind)
        if _group(o) <= target.max_group and _local_bytes(o, nest) <= target.local_bytes
    ]
    return found + list(
        _vectors(kind, nest, target) if target.is_cpu and nest.has_unit_steps else ()
    )


def _shared(kind: str) -> Iterator[Choice]:
    if kind == "product":
        for (x, y), (columns, rows), depth in itertools.product(
            [(32, 4), (32, 8)], [(1, 1), (1, 4), (2, 4), (4, 4), (4, 8)], (32,)
        ):
            yield {
                "form": "tiled",
                "x": x,
                "y": y,
                "rows": rows,
                "columns": columns,
                "depth": depth,
            }
    elif kind == "rows":
        for x, y in (8, 16), (32, 4), (32, 8), (256, 1):
            yield {"form": "shared", "x": x, "y": y}
    elif kind == "turn":
        for x, y in (16, 4), (32, 4), (32, 8), (64, 4):
            yield {"form": "transposed", "x": x, "y": y}


def _widths(nest: Nest, target: Target) -> list[int]:
    lanes = target.lanes(_itemsize(nest))
    return list(dict.fromkeys([lanes, min(2 * lanes, 16)]))


def _vectors(kind: str, nest: Nest, target: Target) -> Iterator[Choice]:
    lanes = target.lanes(_itemsize(nest))
    widths = _widths(nest, target)
    base: Choice = {"form": "vectors"}
    if kind == "product":
        tiles = [(4, 2), (6, 2), (4, 3), (8, 1), (4, 1), (8, 2), (6, 4)]
        for (rows, columns), height in itertools.product(tiles, (24, 48, 96, 192)):
            yield base | {"rows": rows, "columns": columns, "vector": lanes, "height": height}
    elif kind == "turn":
        for rows, width, span, height in itertools.product(
            (4, 8, 16), widths, (16, 64, 256), (16, 64, 256, 1024)
        ):
            yield base | {"rows": rows, "vector": width, "span": span, "height": height}
    elif kind == "rows":
        yield from (base | {"columns": c, "sums": w} for c in (4, 1, 2, 8) for w in widths)
    elif kind == "total":
        yield from (base | {"sums": width} for width in [*widths[::-1], 1])
    else:
        for columns in (1, 2, 4, 8) if any(loops_in(nest.body)) else (1, 2):
            yield from (base | {"columns": columns, "vector": width} for width in widths)
        yield base | {"columns": 1, "vector": 1}
        if any(loops_in(nest.body)):
            yield from (base | {"columns": c, "sums": lanes} for c in (1, 4))


def _group(option: Choice) -> int:
    return int(option.get("x", 1)) * int(option.get("y", 1))


def _local_bytes(option: Choice, nest: Nest) -> int:
    x, y, size = int(option.get("x", 0)), int(option.get("y", 1)), _itemsize(nest)
    if option["form"] == "tiled":
        across = (x + 1) * int(option["columns"]) + y * int(option["rows"])
        return size * (int(option["depth"]) + 1) * across * len(core_kernel.packable(nest))
    if option["form"] == "transposed":
        return size * x * (x + 1) * len(group_kernels.crosswise(nest))
    return size * x * y * (option["form"] != "plain")


def seconds(nest: Nest, option: Choice, target: Target) -> float:
    kind, work, size = kind_of(nest), nest.work, _itemsize(nest)
    launches = nest.launches * (2 if kind == "total" else 1)
    distinct: dict[object, float] = {}
    for a, runs in nest.weights:
        ranges = ranges_of(a.loops)
        box = math.prod(ranges[loop.node][1] + 1.0 for loop in a.loops if a.stride(loop))
        distinct[a.variable] = max(distinct.get(a.variable, 0.0), min(box, runs))
    memory = size * sum(distinct.values()) / target.bytes_per_second
    busy = 1.0 if nest.is_serial else math.inf
    """How many work-groups have work at once."""
    if kind == "wave":
        rows, columns = (
            loop.most_rounds(ranges_of([*nest.hosts, *wave_loops(nest)]))
            for loop in wave_loops(nest)
        )
        height, span, skew = (
            int(option.get("rows", option.get("x", 1))),
            int(option["span"]),
            nest.skew or 0,
        )
        diagonals = pieces(rows, height) + pieces(columns + skew * rows, span)
        launches *= diagonals
        busy = max(
            pieces(rows, height) * pieces(columns + skew * height, span) / max(diagonals, 1), 1
        )
    if not isinstance(target.profile, GpuProfile):
        cores = target.units / (1 + (target.units - 1) / busy)
        compute = 1e-9 * work * _cpu_ns(nest, kind, option, target) / cores
    elif nest.is_serial or kind == "wave":
        barriers = sum(part.launches for part in nests_in(nest.inside)) * ("x" in option)
        waits = work / (_group(option) * min(busy, target.units)) / _LOADS_IN_FLIGHT + 2 * barriers
        compute = waits * target.profile.l2_latency / (1e6 * target.profile.clock_mhz)
    else:
        cycles = _gpu_cycles(nest, kind, option, target.profile)
        compute = work * cycles / (1e6 * target.profile.clock_mhz)
        memory *= _SECTOR if option["form"] == "plain" and kind in ("rows", "turn") else 1
    return compute + memory + 1e-6 * (target.profile.launch_us + _HOST_US) * launches


def _gpu_cycles(nest: Nest, kind: str, option: Choice, gpu: GpuProfile) -> float:
    """For one access, after Al-Mouhamed and Khan: fill the lanes, and load the units evenly."""
    rows, columns, group = int(option.get("rows", 1)), int(option.get("columns", 1)), _group(option)
    resident = occupancy(gpu, group, 24 + 2 * rows * columns, _local_bytes(option, nest)).groups
    if not resident:
        return math.inf
    counts = [*counts_of(nest), 1, 1]
    x, y = int(option.get("x", 1)) * columns, int(option.get("y", 1)) * rows
    shape = {"shared": (y, 1), "transposed": (x, x)}.get(str(option["form"]), (x, y))
    groups = pieces(counts[0], shape[0]) * pieces(counts[1], shape[1]) * math.prod(counts[2:])
    per_unit = max(groups / gpu.sms, 1.0 * (kind == "total"))
    per_lane = min(resident, math.ceil(per_unit)) * group / gpu.lanes_per_sm
    cycles = 4.0 * (1 + (x < gpu.warp_size))
    if option["form"] == "tiled":
        whole = math.prod(n // t * t / n for n, t in zip(counts, shape, strict=False))
        cycles = whole * (0.3 + (rows + columns) / (rows * columns)) + (1 - whole) * cycles
    elif option["form"] == "shared":
        (k,) = itertools.islice(loops_in(nest.body), 1)
        rounds = max(k.most_rounds(ranges_of([*nest.hosts, *nest.grid])), 1)
        cycles *= (pieces(rounds, x) + math.log2(x)) * x / rounds
    uneven = math.ceil(per_unit) / per_unit
    return cycles * uneven / min(per_lane / 4, 1) / (gpu.sms * gpu.lanes_per_sm)


def _by_strides(nest: Nest, option: Choice, lanes: int) -> float:
    """The mean time of an access, by whether it shares a vector and whether it walks in order."""
    width, total = int(option.get("vector", 1)), 0.0
    for access, runs in nest.weights:
        innermost = next((loop for loop in nest.inner(access)[::-1] if not loop.is_condition), None)
        own = next(
            (loop for loop in loops_in(nest.body) if innermost and loop.node is innermost.node),
            None,
        )
        if own and width == 1:
            along, count = (
                own,
                1 if vector_sums(own) is None else int(option.get("sums", 1)),
            )
        elif nest.grid:
            along, count = nest.dims[0], width
        else:
            total += runs * _SCALAR_NS
            continue
        jumps = abs(access.stride(along)) > 1
        is_float = getattr(access.node.type, "kind", "") == "f"
        if along is own and count == 1 and is_float and vector_sums(own) != []:
            total += runs * _CHAIN_NS / int(option.get("columns", 1))
        total += runs * (
            _VECTOR_NS / min(count, lanes) if count > 1 and not jumps else _SCALAR_NS * 0.6
        )
        total += runs * _MISS_NS * (jumps and (not own or abs(access.stride(own)) > 1))
    return total / max(nest.work, 1)


def _cpu_ns(nest: Nest, kind: str, option: Choice, target: Target) -> float:
    if kind == "wave":
        # With more rows than a cache set has ways, they evict each other.
        return _SCALAR_NS * (
            3 if "x" in option else 0.3 + abs(math.log2(int(option["rows"]) / 8)) / 10
        )
    if nest.is_serial:
        barriers = 2 if option["form"] == "group" else 1
        return barriers * _by_strides(nest, option, target.lanes(_itemsize(nest)))
    if option["form"] != "vectors":
        scalar = _by_strides(nest, {}, 1) if nest.grid else 0.0
        return max(
            scalar,
            _SCALAR_NS * {"plain": 1.0 if kind != "each" else 0.5}.get(str(option["form"]), 2.0),
        )
    lanes = target.lanes(_itemsize(nest))
    width = int(option.get("vector", option.get("sums", 1)))
    rows, columns = int(option.get("rows", 1)), int(option.get("columns", 1))
    registers, room = rows * columns * pieces(width, lanes), 32 if target.vector_bytes > 32 else 16
    cost = _VECTOR_NS / min(width, lanes) if width > 1 else _SCALAR_NS * 0.6
    cost = _by_strides(nest, option, lanes) if kind == "each" else cost
    if kind == "product":
        cost *= (
            0.25 * (1 + (rows + columns) / registers * 0.5) * max(_LATENCY_REGISTERS / registers, 1)
        )
        cost *= (1 + 4 / int(option["height"]) + int(option["height"]) / 2000) * (
            3 if registers + columns + 2 > room else 1
        )
    elif kind == "turn":
        # Whole cache lines are written, in no more rows at once than a cache set has ways.
        cost *= (
            16
            + abs(rows - 8) / 8
            + 16 / width
            + abs(math.log2(int(option["span"]) / 64))
            + abs(math.log2(int(option["height"]) / 256))
        )
    elif any(loops_in(nest.body)):
        cost *= 1 + abs(math.log2(registers / _LATENCY_REGISTERS)) / 4
    wide = columns * int(option.get("vector", 1))
    count = max((counts_of(nest) or [wide])[0], 1)
    return cost * (1 + 3 * (count % wide) / count)
