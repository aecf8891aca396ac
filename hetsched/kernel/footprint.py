"""How many distinct bytes a part of a launch touches, worked out from the accesses' strides."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hetsched.kernel.counts import SECTOR, Access, Counts, Stride

_Dimension = tuple[int, float]
_ALL_LOOPS = 99


class Scope(NamedTuple):
    """A box of work-items within a group, in a box of groups, through their innermost loops."""

    items: Sequence[float]
    groups: Sequence[float] = ()
    loops: int = _ALL_LOOPS


def whole_launch(counts: Counts) -> Scope:
    return Scope(counts.local_size, counts.grid)


def leading(count: float, extents: Sequence[int]) -> list[float]:
    """The box that the first `count` of a grid's cells fill, in order of dimension."""
    box = []
    for extent in extents:
        box.append(min(max(count, 1.0), extent))
        count /= extent
    return box


def families(accesses: Iterable[Access]) -> list[list[Access]]:
    """Accesses that walk one array in the same way, and so may share its lines."""
    found: dict[object, list[Access]] = {}
    for a in accesses:
        key = (a.array, a.item_strides, a.group_strides, tuple(stride for stride, _ in a.loops))
        found.setdefault(key, []).append(a)
    return list(found.values())


def footprint(accesses: Iterable[Access], scope: Scope, line: int) -> float:
    """Bytes, in whole lines."""
    arrays: dict[str, tuple[float, float]] = {}
    for family in families(accesses):
        total, span = arrays.get(family[0].array, (0.0, 0.0))
        reach = max(access.span for access in family) + line
        arrays[family[0].array] = (total + family_footprint(family, scope, line), max(span, reach))
    return sum(min(pair) for pair in arrays.values())


def family_footprint(family: Sequence[Access], scope: Scope, line: int) -> float:
    first = max(family, key=lambda access: access.as_written)
    walks: list[tuple[Stride, float]] = [
        *zip(first.item_strides, scope.items, strict=False),
        *zip(first.group_strides, scope.groups, strict=False),
        *first.loops[: scope.loops],
    ]
    scattered = math.prod(count for stride, count in walks if stride is None)
    extent, dimensions = _merged(first.width, [(abs(s), n) for s, n in walks if s and n > 1], line)
    if first.group_sectors < math.inf:  # addresses without a stride may still lie close together
        spread = math.prod(
            n for s, n in zip(first.item_strides, scope.items, strict=False) if s is None
        )
        scattered *= min(max(first.group_sectors * min(SECTOR / line, 1), 1.0) / spread, 1.0)
    pieces = math.prod(count for _, count in dimensions) * scattered
    lines = math.ceil(extent / line)
    total = float(lines)
    offsets = sorted({access.offset for access in family})
    for i, offset in enumerate(offsets[1:], 1):
        shared = max(
            _overlap(offset - other, lines * line, dimensions)
            for other in offsets[max(i - 8, 0) : i]
        )
        total += lines * (1 - shared)
    touched = total * line * pieces
    if (span := max(access.span for access in family) + line) == math.inf:
        return touched
    # Scattered accesses fall on the same line more often as they fill the array.
    return span * -math.expm1(-touched / span) if scattered > 1 else min(touched, span)


def _merged(width: int, walks: list[_Dimension], line: int) -> tuple[float, list[_Dimension]]:
    """One unbroken extent, and the dimensions along which it is repeated without overlap."""
    extent = float(width)
    dimensions: list[_Dimension] = []
    for stride, count in sorted(walks):
        if not dimensions and stride <= max(extent, line):
            extent += stride * (count - 1)
        elif dimensions and stride <= dimensions[-1][0] * dimensions[-1][1]:
            last, steps = dimensions[-1]
            dimensions[-1] = (last, steps + (count - 1) * stride / last)
        else:
            dimensions.append((stride, count))
    return extent, dimensions


def _overlap(shift: float, extent: float, dimensions: Sequence[_Dimension]) -> float:
    """The share of a pattern that its shifted copy covers."""
    share = 1.0
    for stride, count in reversed(dimensions):
        steps = round(shift / stride)
        share *= max(1 - abs(steps) / count, 0.0)
        shift -= steps * stride
    return share * max(1 - abs(shift) / extent, 0.0)


def traffic(
    counts: Counts,
    accesses: Sequence[Access],
    scopes: Sequence[Scope],
    capacity: float,
    line: int,
    way: int = 0,
) -> dict[str, float]:
    """Bytes that pass a cache, by array, when the launch runs as these nested scopes.

    Reuse between the parts of a scope is kept as far as one part fits in the cache. With `way`,
    addresses so many bytes apart compete for the same few lines.
    """
    groups = families(access for access in accesses if access.tally.items)
    result: list[float] = []
    kept = 1.0
    for scope in scopes:
        sizes = [family_footprint(family, scope, line) for family in groups]
        moved = [
            _moved(counts, f, scope, size, line) for f, size in zip(groups, sizes, strict=True)
        ]
        result = [r - max(r - m, 0.0) * kept for r, m in zip(result or moved, moved, strict=True)]
        held = sum(
            size * _crowding(f[0], scope, line, way) for f, size in zip(groups, sizes, strict=True)
        )
        kept = min(kept, 1 / (1 + min(held / capacity, 1e9) ** 3)) if capacity else 0.0
    arrays: dict[str, float] = {}
    for family, nbytes in zip(groups, result, strict=True):
        arrays[family[0].array] = arrays.get(family[0].array, 0.0) + nbytes
    return arrays


def _moved(counts: Counts, family: Sequence[Access], scope: Scope, size: float, line: int) -> float:
    """If each repetition of the scope fetched its footprint afresh."""
    first = max(family, key=lambda access: access.as_written)
    trips = [count for _, count in first.loops]
    groups_at_work = first.tally.groups * first.as_written / first.tally.items / math.prod(trips)
    repeats = counts.items / math.prod(scope.items) / math.prod(scope.groups)
    repeats *= math.prod(trips[scope.loops :]) * min(groups_at_work / counts.groups, 1.0)
    return min(size * repeats, sum(a.tally.items * max(a.width, line) for a in family))


def _crowding(access: Access, scope: Scope, line: int, way: int) -> float:
    walks = [*zip(access.item_strides, scope.items, strict=False), *access.loops[: scope.loops]]
    extent, dimensions = _merged(access.width, [(abs(s), n) for s, n in walks if s and n > 1], line)
    if not way or not dimensions:
        return 1.0
    return max(math.gcd(dimensions[0][0], way) / max(extent, line), 1.0)
