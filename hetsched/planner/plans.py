"""The plan for one shape of launch: its form on each device, its cut, and what it reaches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from hetsched.broker import records
from hetsched.execution.launches.sizes import (
    Sizes,
    cut_order,
    fixed_local_size,
    row_of,
    usual_local_size,
)
from hetsched.kernel import reach
from hetsched.kernel.info import KernelInfo, ProgramInfo
from hetsched.kernel.ranges import ANY_BUFFER, Access
from hetsched.kernel.source import Source
from hetsched.kernel.splitting import piece_source, why_whole
from hetsched.kernel.types import Image, Pointer, Scalar
from hetsched.planner.analysis import Analysed
from hetsched.planner.folder import Folder, number_for
from hetsched.planner.messages import Shape

_COMMON_GROUP = 256
"""Every GPU takes groups of so many work-items."""
_PROBED_SHARE = 32
"""A probe is this part of a launch. A device that is 20 times slower ends it within the launch."""
_LARGE_GRID = 1 << 16
"""PoCL compiles apart for grids that are narrower than this, so a probe must be as wide."""
_GROUPS_A_CORE, _GROUPS_A_CARD = 4, 512
"""A piece with fewer would leave part of its device idle."""
_FAR = 1 << 62
_AS_WRITTEN = (0,) * 8


class Tuned(NamedTuple):
    """A form that has passed its check for a launch, on one device."""

    program: ProgramInfo
    global_size: Sizes
    local_size: Sizes
    saved_seconds: float
    is_spread: bool
    """Its work-items each do the work of some that lie far apart in dimension 0."""


class _Form(NamedTuple):
    program: ProgramInfo
    global_size: Sizes
    local_size: Sizes
    saved_ns: int = 0


def local_size_of(folder: Folder, info: KernelInfo, launch: Shape) -> Sizes:
    """As the platform launches it; empty where that is left to the driver."""
    if launch.local_size or any(launch.required_size):
        return launch.local_size or launch.required_size[: len(launch.global_size)]
    is_fixed = info.sees_groups and len(folder.drivers) > 1
    return fixed_local_size(launch.global_size, _group_limit(folder, launch)) if is_fixed else ()


def _group_limit(folder: Folder, launch: Shape) -> int:
    limits = (driver.largest_group for driver in folder.drivers)
    return min(filter(None, (_COMMON_GROUP, launch.largest_group, *limits)))


def plan_for(
    folder: Folder, program: Analysed, launch: Shape, tuned: Mapping[int, Tuned] | None
) -> records.Plan:
    """`tuned` is by device. It is None while some form awaits its check."""
    planning = _Planning(folder, program, launch, tuned or {})
    sizes = (launch.global_size, launch.local_size, launch.offset)
    shape = [len(launch.global_size), *(size for own in sizes for size in _padded(own))]
    whole, cut = planning.whole(), planning.cut()
    if tuned is None or tuned:
        planning.depends |= shaping(planning.info)
    depends = [
        n for position in sorted(planning.depends) for n in (position, launch.values[position])
    ]
    id = number_for(repr((launch.kernel, shape, depends)).encode())
    return records.Plan(launch.kernel, id, shape, depends, tuned is None, whole, *cut)


def shaping(info: KernelInfo) -> set[int]:
    """A form is checked for the sizes of the buffers, and the integers that it may depend on."""
    return {
        i
        for i, p in enumerate(info.params)
        if isinstance(p.type, Pointer)
        or (
            (p.steers or p.indexes)
            and getattr(getattr(p.type, "element", p.type), "kind", "") != "f"
        )
    }


_Cut = tuple[list[int], int, int, int, list[int], list[int], str]
"""The fields of a plan from `pieces` on."""


class _Planning:
    def __init__(
        self, folder: Folder, program: Analysed, launch: Shape, tuned: Mapping[int, Tuned]
    ) -> None:
        assert program.info is not None
        self._folder, self._program, self._launch = folder, program, launch
        self._own, self.info = program.info, program.info.kernels[launch.kernel]
        self._local = local_size_of(folder, self.info, launch)
        self._tuned = {
            at: _Form(*form[:3], max(round(form.saved_seconds * 1e9), 1))
            for at, form in tuned.items()
        }
        self._is_spread = any(form.is_spread for form in tuned.values())
        self.depends: set[int] = set()

    def whole(self) -> list[int]:
        forms = (self._tuned.get(at) for at in range(len(self._folder.drivers)))
        return [n for form in forms for n in (self._way(form, None) if form else _AS_WRITTEN)]

    def cut(self) -> _Cut:
        drivers, sizes = self._folder.drivers, self._launch.global_size
        local = self._local or usual_local_size(sizes, _group_limit(self._folder, self._launch))
        written = _Form(self._own, sizes, local)
        forms = [self._tuned.get(at, written) for at in range(len(drivers))]
        forms = [
            f._replace(local_size=f.local_size or usual_local_size(f.global_size)) for f in forms
        ]
        counts = [
            math.gcd(*(form.global_size[d] // form.local_size[d] for form in (written, *forms)))
            for d in range(len(sizes))
        ]
        counts[0] = 1 if self._is_spread else counts[0]
        why = self._program.function(self._launch.kernel).why_whole or self._why_not(forms)
        if why or len(drivers) < 2 or max(counts) < 2:
            why = why or "it has a single work-group"
            return [*_AS_WRITTEN * len(drivers)], 0, 0, 0, [0] * len(drivers), [], why
        dimension, accesses = self._dimension(written, counts)
        slabs = counts[dimension]
        if not self._local and dimension:
            forms = [
                f if f.saved_ns else f._replace(local_size=row_of(sizes, local)) for f in forms
            ]
        least = []
        for driver, form in zip(drivers, forms, strict=True):
            groups = math.prod(form.global_size) // math.prod(form.local_size) // slabs
            wanted = _GROUPS_A_CORE * (len(driver.cores) - 1) if driver.cores else _GROUPS_A_CARD
            least.append(min(max(-(-wanted // groups), 1), slabs))
        width = sizes[dimension] // slabs
        wide = -(-_LARGE_GRID // width) if sizes[dimension] >= 4 * _LARGE_GRID else 1
        probe = min(max(slabs // _PROBED_SHARE, wide, min(least)), slabs)
        ways = [n for form in forms for n in self._way(form, dimension)]
        return ways, dimension, slabs, probe, least, accesses, ""

    def _why_not(self, forms: Iterable[_Form]) -> str:
        for form in (form for form in forms if form.saved_ns):
            module, info = form.program.module, form.program.kernels[self.info.name]
            kernel = module.kernels[info.name]
            if not info.is_one_tree or why_whole(module, kernel, merges=False):
                return "its tuned variant cannot be split"
        return ""

    def _way(self, form: _Form, dimension: int | None) -> tuple[int, ...]:
        """Its source, which is 0 for the program's own, its sizes, and what it saves."""
        recipe, is_own = self._program.recipe, form.program.digest == self._own.digest
        text, options = recipe.parts[0], recipe.options
        if not is_own:
            text, options = form.program.source.for_driver(), " ".join(form.program.source.options)
        queries = form.program.kernels[self.info.name].queries if dimension is not None else None
        if queries and dimension is not None:
            head = piece_source(
                Source((), (), ()), queries, form.global_size, self._launch.offset, dimension
            )
            text = "\n".join([*head.lines, "#line 1", text.removeprefix("\ufeff")])
        source = self._folder.add_source(text, options) if queries or not is_own else 0
        return source, *_padded(form.global_size), *_padded(form.local_size), form.saved_ns

    def _dimension(self, written: _Form, counts: list[int]) -> tuple[int, list[int]]:
        """Addresses matter only where some device copies its data."""
        order = cut_order(counts)
        anything = [-1, True, 0, _FAR, 0, 0, _FAR, 1, 0]
        copies = any(not driver.in_place_alignment for driver in self._folder.drivers)
        if not copies or self._tuned:
            return order[0], anything
        found = {dimension: self._accesses(written, dimension) for dimension in order}
        outputs = [i for i, p in enumerate(self.info.params) if p.written]
        separate = (
            d
            for d in order
            if all(reach.Reach(found[d][0], [i], True).is_separate for i in outputs)
        )
        dimension = next(separate, order[0])
        accesses, call = found[dimension]
        self.depends |= {position for position, _ in call.integers}
        only_written = {
            i: self._launch.values[i]
            for i, p in enumerate(self.info.params)
            if isinstance(p.type, Pointer) and p.written and not p.read
        }
        filled = reach.overwritten(self._own.module, call, only_written) if only_written else ()
        # A piece's hull may have gaps that another piece fills, unless the hulls are apart.
        fills = {i: only_written[i] for i in filled if reach.Reach(accesses, [i], True).is_separate}
        rows = [_row(access, fills.get(access.position, 0)) for access in accesses]
        images = (i for i, p in enumerate(self.info.params) if isinstance(p.type, Image))
        rows += [[i, *anything[1:]] for i in images]
        return dimension, [number for row in sorted(rows) for number in row]

    def _accesses(self, form: _Form, dimension: int) -> tuple[frozenset[Access], reach.Call]:
        """An integer that changes no bound is left out, since it may be a count of steps."""

        def with_only(integers: list[tuple[int, int]]) -> tuple[frozenset[Access], reach.Call]:
            offset = self._launch.offset if any(self._launch.offset) else None
            call = reach.Call(
                self.info.name, form.global_size, form.local_size, offset, tuple(integers)
            )
            return reach.accesses_along(self._own.module, call, dimension), call

        best = with_only(list(self._integers()))
        for position, _ in best[1].integers:
            fewer = with_only([pair for pair in best[1].integers if pair[0] != position])
            # That every work-item stores may rest on a size, even where no bound does.
            best = fewer if fewer[0] == best[0] and not self._is_a_size(position) else best
        return best

    def _is_a_size(self, position: int) -> bool:
        sizes = self._launch.global_size
        return self._launch.values[position] in (*sizes, math.prod(sizes))

    def _integers(self) -> Iterator[tuple[int, int]]:
        for i, p in enumerate(self.info.params):
            if isinstance(p.type, Scalar) and p.type.kind != "f" and (p.steers or p.indexes):
                bits = self._launch.values[i].to_bytes(8, "little")[: p.type.size]
                yield i, int.from_bytes(bits, "little", signed=p.type.kind == "i")


def _padded(sizes: Sizes) -> Sizes:
    return (*sizes, 0, 0, 0)[:3]


def _row(access: Access, fills: int) -> list[int]:
    """As `struct access` has it."""
    bounds = [Fraction(number) for number in access.offset[:3]]
    scale = math.lcm(*(number.denominator for number in bounds))
    stride, low, high = (int(number * scale) for number in bounds)
    numbers = [stride, low, high + (access.size - 1) * scale, scale]
    if max(map(abs, numbers)) > _FAR:
        numbers = [0, 0, _FAR, 1]
    position = -1 if access.position == ANY_BUFFER else access.position
    return [position, access.written, access.span[0], min(access.span[1], _FAR), *numbers, fills]
