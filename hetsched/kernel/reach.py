"""The bytes that a launch's work-groups may touch, and the outputs that it overwrites whole."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hetsched.kernel.intervals import Bounds, Formula, between, exactly
from hetsched.kernel.ir import Module
from hetsched.kernel.ranges import ANY_BUFFER, ANYWHERE, Access, Outcome, follow

Sizes = tuple[int, ...]
ANYTHING = frozenset([Access(ANY_BUFFER, True, ANYWHERE, 1, (0, 1 << 63), 0)])


class Call(NamedTuple):
    """A launch, but for the contents of its buffers."""

    name: str
    global_size: Sizes
    local_size: Sizes | None
    offset: Sizes | None
    integers: tuple[tuple[int, int], ...]
    """The integer arguments, each after its position."""


class Reach:
    """Of one buffer, for ranges of work-groups along one dimension."""

    def __init__(self, accesses: Iterable[Access], positions: Sequence[int], written: bool) -> None:
        """It is passed at each of `positions`, and `written` says whether it may be at all."""
        own = [a for a in accesses if a.position == ANY_BUFFER or a.position in positions]
        self._all = own
        self._writes = [access for access in own if access.written and written]
        units = {access.unit for access in self._writes}
        self.unit = units.pop() if len(units) == 1 else 0
        """The bytes of every element that is stored. Results can be merged only in those: parts
        of two would make a value that nobody wrote. 0 if they are unknown, or differ."""
        stride = next((a.offset.stride for a in self._writes if a.offset.stride), 0)
        slabs = [(a.offset.with_stride(stride, a.span), a.size) for a in self._writes]
        self.is_separate = not slabs or (
            max(s.hi + size for s, size in slabs) - min(s.lo for s, _ in slabs)
            <= max(stride, -stride)
        )
        """No two ranges of groups have written ranges that overlap."""

    def touched(self, groups: range, nbytes: int) -> tuple[int, int]:
        return _hull(self._all, groups, nbytes)

    def written(self, groups: range, nbytes: int) -> tuple[int, int]:
        return _hull(self._writes, groups, nbytes)


def accesses_along(module: Module | None, call: Call, dimension: int) -> frozenset[Access]:
    """Without a module that every device agrees on, anything may be touched."""
    assert call.local_size is not None
    span = 0, call.global_size[dimension] // call.local_size[dimension] - 1
    if module is None:
        return ANYTHING
    ids, width = _ids(call, call.global_size), call.local_size[dimension]
    origin = call.offset[dimension] if call.offset else 0
    ids["get_global_id"][dimension] = Bounds(width, origin, origin + width - 1)
    ids["get_group_id"][dimension] = Bounds(1, 0, 0)
    return follow(module, module.kernels[call.name], dict(call.integers), ids, span).accesses


def overwritten(module: Module, call: Call, nbytes: Mapping[int, int]) -> frozenset[int]:
    """Those of the buffers, given by position with their sizes, of which every byte is stored."""

    def within(box: Sizes) -> Outcome:
        kernel = module.kernels[call.name]
        return follow(module, kernel, dict(call.integers), _ids(call, box), (0, 0))

    if any(call.offset or ()):
        return frozenset()
    everywhere, found = within(call.global_size), set[int]()
    for position, written, offset, size, *_ in everywhere.accesses:
        if written and offset.formula and position in nbytes.keys() - found:
            box = _filling_box(offset.formula, size, nbytes[position], call.global_size)
            outcome = everywhere if box in (None, call.global_size) else within(box or ())
            if box and (position, offset.formula, size) in outcome.stored:
                found.add(position)
    return frozenset(found)


def _filling_box(formula: Formula, size: int, nbytes: int, global_size: Sizes) -> Sizes | None:
    """The first so many ids in each dimension, whose stores lie side by side and fill a buffer."""
    *factors, start = formula
    used = sorted((factor, d) for d, factor in enumerate(factors[: len(global_size)]) if factor)
    if start or not used or used[0][0] != size:
        return None
    box = [1] * len(global_size)
    for (factor, d), outer in zip(used, [*(f for f, _ in used[1:]), nbytes], strict=True):
        box[d], gap = divmod(outer, factor)
        if gap or not 0 < box[d] <= global_size[d]:
            return None
    return tuple(box)


def _ids(call: Call, box: Sizes) -> dict[str, list[Bounds]]:
    """The answers to a work-item's questions, for those with the first `box` global ids."""
    ids: dict[str, list[Bounds]] = {}
    for d in range(3):
        size, limit, origin, width = (
            sizes[d] if sizes and d < len(sizes) else default
            for sizes, default in (
                (call.global_size, 1),
                (box, 1),
                (call.offset, 0),
                (call.local_size, 1),
            )
        )
        least, most = (width, width) if call.local_size else (1, size)
        formula = (*(int(d == other) for other in range(3)), 0)
        answers = {
            "get_global_id": Bounds(0, origin, origin + limit - 1, formula),
            "get_global_size": exactly(size),
            "get_global_offset": exactly(origin),
            "get_local_size": between(least, most),
            "get_local_id": between(0, most - 1),
            "get_num_groups": between(size // most, size // least),
            "get_group_id": between(0, size // least - 1),
        }
        for name, answer in answers.items():
            ids.setdefault(name, []).append(answer)
    return ids


def _hull(accesses: Iterable[Access], groups: range, nbytes: int) -> tuple[int, int]:
    start, end = nbytes, 0
    for _, _, offset, size, (first, last), _ in accesses:
        span = max(first, groups.start), min(last, groups.stop - 1)
        if span[0] <= span[1]:
            lo, hi = offset.extremes(span)
            start, end = min(start, lo), max(end, hi + size)
    start, end = max(start, 0), min(end, nbytes)
    return (start, end) if start < end else (0, 0)
