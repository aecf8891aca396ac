"""The forms of one function of loops at one set of sizes, and their launches."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hetsched.errors import VariantError
from hetsched.kernel import ir
from hetsched.variants.forms import SPREAD, Form, Shape
from hetsched.variants.loops import core_kernel, group_kernels, options
from hetsched.variants.loops.core_kernel import Tile
from hetsched.variants.loops.function import CFunction
from hetsched.variants.loops.reading import Reading
from hetsched.variants.loops.schedule import Host, Nest, hosts_in, nests_in, schedule
from hetsched.variants.loops.tree import Loop, ranges_of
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


class LoopsGenerator:
    def __init__(self, function: CFunction, values: Mapping[ir.Variable, int]) -> None:
        self.reading = Reading(function, values)
        self._parts = schedule(self.reading, self.reading.body)
        self.nests = list(nests_in(self._parts))
        self._scratch = [
            *self.reading.own,
            *(v for loop in hosts_in(self._parts) for v in loop.own),
        ]
        self._scratch = list(dict.fromkeys(self._scratch))
        self._writer = Writer(self.reading, [*filter(None, [function.result]), *self._scratch])
        self.work = sum(map(options.touches, self.nests))
        self._kinds = {nest: options.kind_of(nest) for nest in self.nests}
        self._costs: dict[object, float] = {}
        self._header = preamble(function.doubles) + self._writer.helpers()

    def describe(self) -> list[dict[str, object]]:
        """What the analysis found of each nest."""
        return [
            {
                "line": self.reading.function.line_number((nest.grid or nest.body)[0].line),
                "host": [loop.counter.name for loop in nest.hosts],
                "parallel": [loop.counter.name for loop in nest.dims],
                "reductions": [total.access.variable.name for total in nest.totals],
            }
            for nest in self.nests
        ]

    # Nests of one kind share a form. The heaviest of them says which there are.

    def choices(self, target: Target) -> list[Choice]:
        heaviest = {self._kinds[nest]: nest for nest in sorted(self.nests, key=options.touches)}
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
        return option["form"], option.get("vector", option.get("sums")) == 1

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
        rounds = (
            math.prod(last + 1 for _, last in ranges_of(n.hosts).values()) for n in self.nests
        )
        check_launches(name, sum(rounds))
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

        text = group_kernels.tiled(self._writer, nest, name, self._header, form)
        return _Kernels(f"{text}\n{group_kernels.plain(self._writer, nest, edge)}", launches)

    def _blocked(
        self, nest: Nest, name: str, option: Choice, target: Target, scratch: list[int]
    ) -> _Kernels:
        if not nest.is_box:
            raise NotVector
        tile = Tile(*(int(option.get(key, 1)) for key in ("rows", "columns", "vector", "sums")))
        packed = core_kernel.packable(nest) if self._kinds[nest] == "product" else []
        panel, most = tile.columns * tile.width, ranges_of([*nest.hosts, *nest.grid])
        texts = [core_kernel.blocked(self._writer, nest, name, tile, packed)]
        texts += [
            core_kernel.pack(self._writer, nest, f"{name}_pack{i}", a, panel)
            for i, a in enumerate(packed)
        ]
        inner = [nest.inner(access)[0] for access in packed]
        slots = [
            self._slot(scratch, options.counts_of(nest)[0] * k.most_rounds(most) * a.node.type.size)
            for a, k in zip(packed, inner, strict=True)
        ]
        each = max(
            options.touches(nest) / max(math.prod(last + 1 for _, last in most.values()), 1) / 2, 1
        )

        def launches(n: list[int], ranges: Ranges) -> list[Launch]:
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
                        tuple(more[-2:]),
                    )
                )
            blocks = [*map(pieces, n, (span, height)), *n[2:]]
            return [*found, (name, _shape(blocks, 1, 1), (*longs(*n, span, height), *more))]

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
