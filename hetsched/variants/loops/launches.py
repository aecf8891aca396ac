"""The forms of one schedule of a function's nests, and their launches."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hetsched.errors import VariantError
from hetsched.kernel.affine import combined, constant, may_hold
from hetsched.variants.forms import SPREAD, Form, Shape
from hetsched.variants.loops import core_kernel, group_kernels, options, ordered_kernels
from hetsched.variants.loops.core_kernel import Tile
from hetsched.variants.loops.reading import Reading
from hetsched.variants.loops.schedule import Host, Nest, hosts_in, nests_in
from hetsched.variants.loops.tree import Loop, domain_of, extreme, ranges_of
from hetsched.variants.loops.writing import Writer
from hetsched.variants.plans import (
    Choice,
    Plan,
    Step,
    Target,
    check_launches,
    covering,
    longs,
    loose_vectors,
    pieces,
    preamble,
)
from hetsched.variants.printing import tidy
from hetsched.variants.vectors import NotVector

_MOST_CHOICES = 1500
_BLOCK_POINTS = 16384
"""What a CPU's work-item does at a time, where the form does not say."""
_ONE = Shape((1,), (1,))

Ranges = dict[object, tuple[int, int]]
Launch = tuple[str, Shape, tuple[int | bytes, ...]]


class _Kernels(NamedTuple):
    text: str
    launches: Callable[[list[int], Ranges], list[Launch]]
    """From the rounds of the grid's loops, and of all loops, at one round of the host loops."""


class Schedule:
    def __init__(self, reading: Reading, parts: Sequence[Host | Nest]) -> None:
        self.reading, self._parts, function = reading, parts, reading.function
        self.nests = list(nests_in(self._parts))
        self._scratch = [
            *self.reading.own,
            *(v for loop in hosts_in(self._parts) for v in loop.own),
        ]
        self._scratch = list(dict.fromkeys(self._scratch))
        self._writer = Writer(self.reading, [*filter(None, [function.result]), *self._scratch])
        self.launches = sum(nest.launches for nest in self.nests)
        self._kinds = {nest: options.kind_of(nest) for nest in self.nests}
        self._costs: dict[object, float] = {}
        self._header = preamble(function.doubles) + self._writer.helpers()

    # Nests of one kind share a form. The heaviest of them says which there are.

    def choices(self, target: Target) -> list[Choice]:
        heaviest = {
            self._kinds[nest]: nest for nest in sorted(self.nests, key=lambda nest: nest.work)
        }
        if len(heaviest) > 1:
            heaviest.pop("single", None)
        columns = []
        for kind, nest in sorted(heaviest.items()):
            own = options.options(nest, target)
            sample = {self._family(option): option for option in reversed(own)}
            able = {family for family, option in sample.items() if self._can(nest, option, target)}
            own = [option for option in own if self._family(option) in able]
            own.sort(key=lambda option: self._cost(nest, option, target))
            prefix = f"{kind} " * (len(heaviest) > 1)
            columns.append(
                [{prefix + key: value for key, value in option.items()} for option in own]
            )
        while math.prod(map(len, columns)) > _MOST_CHOICES:
            max(columns, key=len).pop()
        return [
            dict(pair for part in parts for pair in part.items())
            for parts in itertools.product(*columns)
        ]

    @staticmethod
    def _family(option: Choice) -> tuple[object, ...]:
        wide = (
            int(option.get("columns", 1))
            * int(option.get("vector", 1))
            * int(option.get("rows", 1))
        )
        return (
            option["form"],
            option.get("vector", option.get("sums")) == 1,
            "sums" in option,
            wide > 32,
        )

    def _can(self, nest: Nest, option: Choice, target: Target) -> bool:
        try:
            self._kernels(nest, "nest", option, target, [])
        except (NotVector, VariantError):
            return False
        return True

    def _option(self, nest: Nest, choice: Choice) -> Choice:
        prefix = f"{self._kinds[nest]} "
        own = {
            key.removeprefix(prefix): value
            for key, value in choice.items()
            if key.startswith(prefix)
        }
        return {"form": "plain"} if self._kinds[nest] == "single" else own or choice

    def _cost(self, nest: Nest, option: Choice, target: Target) -> float:
        if (key := (nest, target.profile.name, *option.items())) not in self._costs:
            self._costs[key] = options.seconds(nest, option, target)
        return self._costs[key]

    def seconds(self, choice: Choice, target: Target) -> float:
        return sum(self._cost(nest, self._option(nest, choice), target) for nest in self.nests)

    # Plans

    def plan(self, choice: Choice, target: Target) -> Plan:
        scratch, made = [variable.type.size for variable in self._scratch], {}
        for i, nest in enumerate(self.nests):
            try:
                made[nest] = self._kernels(
                    nest, f"nest{i}", self._option(nest, choice), target, scratch
                )
            except (NotVector, VariantError):
                made[nest] = self._kernels(
                    nest, f"nest{i}", options.options(nest, target)[0], target, scratch
                )
        name, steps = self.reading.function.name, list[Step]()
        common = tuple(range(len(self.reading.function.params) + len(self._writer.stored)))
        check_launches(name, round(self.launches))
        for nest, fixed in _visits(self._parts, {}):
            ranges = ranges_of(nest.grid, fixed)
            counts = [ranges[loop.node][1] + 1 for loop in nest.dims]
            hosts = longs(*(fixed[loop.node][0] for loop in nest.hosts))
            for kernel, shape, args in (
                made[nest].launches(counts, ranges) if min(counts, default=1) > 0 else ()
            ):
                if all(shape.global_size):
                    steps.append(Step(kernel, shape, (*common, *hosts, *args)))
        text = "\n".join(kernels.text for kernels in made.values())
        return Plan(
            name, tidy(f"{self._header}{loose_vectors(text)}\n{text}"), steps, tuple(scratch)
        )

    def _slot(self, scratch: list[int], nbytes: int) -> int:
        scratch.append(nbytes)
        function = self.reading.function
        return len(function.params) + bool(function.result) + len(scratch) - 1

    def _kernels(
        self, nest: Nest, name: str, option: Choice, target: Target, scratch: list[int]
    ) -> _Kernels:
        writer, form = self._writer, option["form"]
        x, y = int(option.get("x", 1)), int(option.get("y", 1))
        if nest.totals:
            return self._totals(nest, name, option, target, scratch)
        if nest.skew is not None:
            return self._wavefront(nest, name, option)
        if form == "group":
            text = ordered_kernels.one_group(writer, nest, name, x)
            return _Kernels(text, lambda *_: [(name, Shape((x,), (x,)), ())])
        if "sums" in option and nest.is_serial:
            text = core_kernel.in_order(writer, nest, name, int(option["sums"]))
            return _Kernels(text, lambda *_: [(name, _ONE, ())])
        if form == "vectors":
            return self._blocked(nest, name, option, target, scratch)
        if form == "shared":
            return _Kernels(
                group_kernels.shared_rows(writer, nest, name, x, y),
                lambda n, _: [(name, Shape((pieces(math.prod(n), y) * x, y), (x, y)), longs(*n))],
            )
        if form == "transposed":
            return _Kernels(
                group_kernels.transposed(writer, nest, name, x, y),
                lambda n, _: [(name, _shape([n[0], pieces(n[1], x) * y, *n[2:]], x, y), longs(*n))],
            )
        if form == "tiled":
            return self._tiled(nest, name, option)
        if len(nest.dims) < 2:
            x, y = x * y, 1
        return _Kernels(
            group_kernels.plain(writer, nest, name),
            lambda n, _: [(name, _shape(n, x, y) if n else _ONE, longs(*n, 0, 0))],
        )

    def _wavefront(self, nest: Nest, name: str, option: Choice) -> _Kernels:
        lanes, span, skew = int(option.get("x", 1)), int(option["span"]), nest.skew or 0
        height, loops = int(option.get("rows", lanes)), ordered_kernels.wave_loops(nest)

        def launches(_: list[int], fixed: Ranges) -> list[Launch]:
            ranges = ranges_of(loops, fixed)
            rows, columns = (ranges[loop.node][1] + 1 for loop in loops)
            tiles = range(pieces(rows, height) if columns else 0)
            # The first and the last diagonal on which each row of tiles has work.
            firsts = [i + i * height * skew // span for i in tiles]
            lasts = [i + (columns - 1 + ((i + 1) * height - 1) * skew) // span for i in tiles]
            found = list[Launch]()
            for diagonal in range(max(lasts, default=-1) + 1):
                top, end = (
                    bisect.bisect_left(lasts, diagonal),
                    bisect.bisect_right(firsts, diagonal),
                )
                found.append(
                    (name, Shape(((end - top) * lanes,), (lanes,)), longs(rows, top, diagonal))
                )
            return found

        return _Kernels(
            ordered_kernels.wavefront(self._writer, nest, name, height, span, "x" in option),
            launches,
        )

    def _tiled(self, nest: Nest, name: str, option: Choice) -> _Kernels:
        x, y, rows, columns, depth = (
            int(option[key]) for key in ("x", "y", "rows", "columns", "depth")
        )
        more = (1,) * (len(nest.dims) > 2)
        form = Form(factors=(columns, rows, *more), stride=SPREAD, tile=depth, local=(x, y, *more))
        edge = f"{name}_edge"

        def launches(n: list[int], _: Ranges) -> list[Launch]:
            wide, high = n[0] - n[0] % (x * columns), n[1] - n[1] % (y * rows)
            return [
                (name, _shape([wide // columns, high // rows, *n[2:]], x, y), longs(*n)),
                (edge, _shape([n[0] - wide, *n[1:]], x, y), longs(*n, wide, 0)),
                (edge, _shape([wide, n[1] - high, *n[2:]], x, y), longs(*n, 0, high)),
            ]

        def in_the_box(_: list[int], ranges: Ranges) -> list[Launch]:
            n, lows = _box(nest, ranges)
            whole = [n[0] // tile[0] * x, n[1] // tile[1] * y, *n[2:]]
            return [
                (name, _shape(whole, x, y), longs(*n, *lows)),
                (edge, _shape(n, x, y), longs(*n, *lows)),
            ]

        tile = x * columns, y * rows
        text = group_kernels.tiled(self._writer, nest, name, self._header, form, tile)
        if not nest.is_box:
            return _Kernels(
                f"{text}\n{group_kernels.partial_tiles(self._writer, nest, edge, tile)}", in_the_box
            )
        return _Kernels(f"{text}\n{group_kernels.plain(self._writer, nest, edge)}", launches)

    def _blocked(
        self, nest: Nest, name: str, option: Choice, target: Target, scratch: list[int]
    ) -> _Kernels:
        if not nest.has_unit_steps:
            raise NotVector
        tile = Tile(*(int(option.get(key, 1)) for key in ("rows", "columns", "vector", "sums")))
        panel, most = tile.columns * tile.width, ranges_of([*nest.hosts, *nest.grid])
        packs = self._kinds[nest] == "product" and _fills_its_box(nest)
        packed = core_kernel.packable(nest) if packs else []
        texts = [core_kernel.blocked(self._writer, nest, name, tile, packed)]
        texts += [
            core_kernel.pack(self._writer, nest, f"{name}_pack{i}", a, panel)
            for i, a in enumerate(packed)
        ]
        inner = [nest.inner(access)[0] for access in packed]
        slots = [
            self._slot(scratch, _box(nest, most)[0][0] * k.most_rounds(most) * a.node.type.size)
            for a, k in zip(packed, inner, strict=True)
        ]
        each = max(nest.work / max(math.prod(last + 1 for _, last in most.values()), 1) / 2, 1)

        def launches(_: list[int], ranges: Ranges) -> list[Launch]:
            n, lows = _box(nest, ranges)
            points = int(min(_BLOCK_POINTS / each, math.prod(n) / (4 * target.units))) + 1
            span = (
                pieces(panel if packed else int(option.get("span", min(points, n[0]))), panel)
                * panel
            )
            height = int(option.get("height", pieces(points, span)))
            found, more = [], list[int | bytes]()
            for i, (slot, k) in enumerate(zip(slots, inner, strict=True)):
                more += [slot, *longs(depth := k.most_rounds(ranges))]
                found.append(
                    (
                        f"{name}_pack{i}",
                        _shape([n[0] // panel, pieces(depth, core_kernel.PACKED_ROUNDS)], 1, 1),
                        (*longs(*lows), *more[-2:]),
                    )
                )
            flat = min(sum(not loop.is_condition for loop in nest.dims), 2)
            blocks = [*map(pieces, n[:flat], (span, height)), *[1] * (2 - flat), *n[flat:]]
            return [*found, (name, _shape(blocks, 1, 1), (*longs(*n, span, height, *lows), *more))]

        return _Kernels("\n".join(texts), launches)

    def _totals(
        self, nest: Nest, name: str, option: Choice, target: Target, scratch: list[int]
    ) -> _Kernels:
        (loop,), lanes, most = nest.body, int(option.get("x", 1)), 8 * target.units
        assert isinstance(loop, Loop)
        if option["form"] == "vectors":
            text = core_kernel.chunked_totals(self._writer, nest, name, int(option["sums"]))
        else:
            text = group_kernels.partial_totals(self._writer, nest, name, lanes)
        slots = [self._slot(scratch, most * total.access.node.type.size) for total in nest.totals]

        def launches(_: list[int], ranges: Ranges) -> list[Launch]:
            rounds = loop.most_rounds(ranges)
            groups = min(most, pieces(rounds, lanes))
            return [
                (name, Shape((groups * lanes,), (lanes,)), (*longs(rounds), *slots)),
                (f"{name}_merge", Shape((min(groups, 1),), (1,)), (*longs(groups), *slots)),
            ]

        return _Kernels(
            f"{text}\n{group_kernels.merged_totals(self._writer, nest, f'{name}_merge')}", launches
        )


def _box(nest: Nest, ranges: Ranges) -> tuple[list[int], list[int]]:
    """The sizes of the box around the grid, and where it begins along each ragged loop."""
    counts, lows = [], []
    for loop in nest.dims:
        if nest.is_uniform(loop):
            counts.append(ranges[loop.node][1] + 1)
            continue
        lows.append(extreme(loop.first, ranges, min))
        high = extreme(loop.first, ranges, max) + ranges[loop.node][1]
        for limit in (limit for limit in loop.limits if limit[loop.node] == -1):
            last = combined(combined(limit, {loop.node: 1}), loop.first)
            high = min(high, extreme(last, ranges, max))
        counts.append(max(high - lows[-1] + 1, 0))
    return counts, lows


def _fills_its_box(nest: Nest) -> bool:
    """Whether both ends of the box's rows hold a point, so that whole rows may be read."""
    if nest.is_box:
        return True
    x, ranges = nest.dims[0], ranges_of([*nest.hosts, *nest.grid])
    if any(loop.depends_on(host) for loop in nest.grid for host in nest.hosts):
        return False
    counts, lows = _box(nest, ranges)
    low, value = (0, constant(0)) if nest.is_uniform(x) else (lows[0], x.first)
    value = combined(value, {x.node: 1})
    domain = domain_of([*nest.hosts, *nest.grid])
    return all(
        may_hold(domain, [combined(value, constant(end), -1)]) for end in (low, low + counts[0] - 1)
    )


def _shape(counts: Sequence[int], x: int, y: int) -> Shape:
    sizes = [*counts[:2], *[math.prod(counts[2:])] * (len(counts) > 2)]
    return covering(sizes, (x, y, 1)[: len(sizes)])


def _visits(parts: Sequence[Host | Nest], fixed: Ranges) -> Iterator[tuple[Nest, Ranges]]:
    """Each nest, each time that the host reaches it."""
    for part in parts:
        if isinstance(part, Nest):
            yield part, fixed
        else:
            for round in range(part.loop.most_rounds(fixed)):
                yield from _visits(part.parts, fixed | {part.loop.node: (round, round)})
