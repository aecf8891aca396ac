"""Nests as kernels for CPUs: a work-item walks a block of the grid in register tiles.

A tile's points are independent, so their statements are interleaved inside the loops that they
share. Points that are neighbours in dimension 0 share a vector. Where instead an inner loop
walks memory in order, its rounds share one.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.kernel.types import Scalar
from hetsched.variants.loops.dependence import carried, vector_sums
from hetsched.variants.loops.group_kernels import (
    box_params,
    count_params,
    crosswise,
    partial_params,
    spread,
)
from hetsched.variants.loops.lanes import Lanes
from hetsched.variants.loops.schedule import Nest
from hetsched.variants.loops.tree import Access, Item, Loop, Statement, loops_in
from hetsched.variants.loops.writing import Names, Writer, identity
from hetsched.variants.plans import OWN_VECTORS, vector_at
from hetsched.variants.printing import braced, branches
from hetsched.variants.vectors import NotVector, lane

PACKED_ROUNDS = 16
"""What one work-item copies of a panel."""
_MOST_RAGGED_POINTS = 32
"""Each has loops of its own for the rounds that it does not share, which slow the build."""


class Tile(NamedTuple):
    rows: int
    columns: int
    """Vectors in a row."""
    width: int
    sum_width: int = 1
    """The width of the innermost loops' own vectors, where `width` is 1."""


class _Block:
    """The text of one tile, whose first point is at the rounds `_x` and `_y`."""

    def __init__(
        self, writer: Writer, nest: Nest, tile: Tile, packed: Sequence[Access] = ()
    ) -> None:
        self._writer, self._nest, self._tile, self._depth = writer, nest, tile, 0
        self._private = [*nest.own, *(v for loop in loops_in(nest.body) for v in loop.own)]
        if not all(isinstance(variable.type, Scalar) for variable in self._private):
            raise NotVector
        self._copies: list[dict[ir.Variable | ir.Node, str]] = []
        self._registers: list[dict[ir.Variable | ir.Node, str]] = []
        self._turned = (
            crosswise(nest) if tile.rows in (4, 8, 16) and tile.width > 1 == tile.columns else []
        )
        for r in range(tile.rows):
            for c in range(tile.columns):
                self._add_copy(r, c, packed)

    def _add_copy(self, r: int, c: int, packed: Sequence[Access]) -> None:
        writer, nest, (_, columns, width, _) = self._writer, self._nest, self._tile
        offsets = zip(nest.dims, (c * width, r), strict=False)
        self._copies.append(
            {g.counter: f"({writer.name(g.counter)} + {d})" for g, d in offsets if d}
        )
        variables = [*self._private, *(a.variable for a in nest.held)]
        own: dict[ir.Variable | ir.Node, str] = {
            v: f"_v{r}_{c}_{writer.name(v)}" for v in variables
        }
        own |= {node: f"_total{i}" for i, t in enumerate(nest.totals) for node in t.mentions}
        for i, access in enumerate(packed):
            (k,), panel = nest.inner(access), columns * width
            round = f"(long)({writer.name(k.counter)} - {writer.printer({}).text(k.start, 12)})"
            address = f"_packed{i} + _x * _depth{i} + {round} * {panel} + {c * width}"
            own[access.node] = vector_at(str(access.node.type), width, address)
        for i, access in enumerate(self._turned):
            parts = ", ".join(lane(f"_turned{i}_{x}", r) for x in range(width))
            own[access.node] = f"({access.node.type}{width})({parts})"
        self._registers.append(own)

    def lines(self) -> list[str]:
        nest, lines = self._nest, []
        for i, access in enumerate(self._turned):
            (x, *_), kind, rows = nest.dims, str(access.node.type), self._tile.rows
            for d in range(self._tile.width):
                at = self._writer.printer(
                    {x.counter: f"({self._writer.name(x.counter)} + {d})"}
                ).text(access.node)
                lines.append(
                    f"const {kind}{rows} _turned{i}_{d} = {vector_at(kind, rows, f'&{at}')};"
                )
        lines += self._declared([*nest.own, *(a.variable for a in nest.held)])
        return [*lines, *self._held(load=True), *self.items(nest.body), *self._held(load=False)]

    def _declared(self, variables: Sequence[ir.Variable]) -> list[str]:
        types = {a.variable: a.node.type for a in self._nest.accesses}
        suffix = self._tile.width if self._tile.width > 1 else ""
        if suffix and any(types[v].size < 4 for v in variables if v in types):
            raise NotVector
        return [
            f"{types[v]}{suffix} {', '.join(own[v] for own in self._registers)};"
            for v in variables
            if v in types
        ]

    def _held(self, load: bool) -> list[str]:
        lines = []
        for access in (a for a in self._nest.held if not load or self._nest.must_load(a)):
            stand_in = ir.Variable("held", access.node.type)
            sides = (ir.Ref(stand_in.type, stand_in), access.node)[:: 1 if load else -1]
            for names, own in zip(self._copies, self._registers, strict=True):
                lines += self._statement(
                    ir.Assign(stand_in.type, "", sides[0], sides[1]),
                    names,
                    {stand_in: own[access.variable]},
                )
        return lines

    def _statement(self, node: ir.Node, names: Names, own: Names) -> list[str]:
        if self._tile.width == 1:
            return self._writer.printer({**names, **own}).lines(node)
        nest = self._nest
        return Lanes(
            self._writer, nest.accesses, nest.dims[0], self._tile.width, names, own
        ).statement(node)

    def items(self, items: Sequence[Item]) -> list[str]:
        lines = []
        for item in items:
            if isinstance(item, Statement):
                lines += self._for_all(item)
            elif not self._nest.is_uniform(item) and (
                len(self._copies) > 1 or self._tile.width > 1
            ):
                lines += self._ragged(item)
            else:
                printer = self._writer.printer({})
                assert item.node.condition is not None
                lines += self.loop(item, printer.text(item.start, 1), item.node.condition, "")
        return lines

    def _for_all(self, item: Statement) -> list[str]:
        """Outside the inner loops, a statement with no vector form may go point by point."""
        try:
            copies = zip(self._copies, self._registers, strict=True)
            return [
                line for names, own in copies for line in self._statement(item.node, names, own)
            ]
        except NotVector:
            if item not in self._nest.body or not any(loops_in(self._nest.body)):
                raise
        return [line for names in self._points() for line in self._writer.lines([item], names)]

    def _points(self) -> list[Names]:
        """For each point of the tile, its counters and its lane of each register."""
        x, width, points = self._nest.dims[0].counter, self._tile.width, list[Names]()
        for names, own in zip(self._copies, self._registers, strict=True):
            for i in range(width):
                lanes = {
                    key: lane(f"({text})", i) if width > 1 else text for key, text in own.items()
                }
                points.append(
                    {**names, **lanes, x: f"({names.get(x) or self._writer.name(x)} + {i})"}
                )
        return points

    def _ragged(self, loop: Loop) -> list[str]:
        """Its bounds differ between points. They share some rounds, and do the rest alone."""
        writer, points, counter = self._writer, self._points(), self._writer.name(loop.counter)
        if abs(loop.step) != 1 or len(points) > _MOST_RAGGED_POINTS or self._depth:
            raise NotVector
        assert loop.node.condition is not None and loop.node.step is not None
        type, step = loop.counter.type, writer.printer({}).text(loop.node.step)
        starts = [f"({type})({writer.printer(names).text(loop.start)})" for names in points]
        tests = [writer.printer(names).text(loop.node.condition, 5) for names in points]
        row = self._tile.columns * self._tile.width
        corners = sorted({0, row - 1, len(points) - row, len(points) - 1})
        pick, before = ("max", "<") if loop.step > 0 else ("min", ">")
        shared = functools.reduce(
            lambda a, b: f"{pick}({a}, {b})", dict.fromkeys(starts[i] for i in corners)
        )

        def alone(i: int, start: str, test: str) -> list[str]:
            head = f"for ({type} {counter} = {start}; {test}; {step})"
            return braced(head, writer.lines(loop.body, points[i]))

        lines = [f"{type} _shared = {shared};", *self._declared(self._inner_variables(loop))]
        for i, start in enumerate(starts if len(set(starts)) > 1 else ()):
            lines += alone(i, start, f"{counter} {before} _shared && {tests[i]}")
        together = " && ".join(dict.fromkeys(tests[i] for i in corners))
        self._depth += 1
        onwards = f"_shared = {'++' if loop.step > 0 else '--'}{counter}"
        head = f"for ({type} {counter} = _shared; {together}; {onwards})"
        lines += braced(head, self.items(loop.body))
        self._depth -= 1
        for i, test in enumerate(tests if len(set(tests)) > 1 else ()):
            lines += alone(i, "_shared", test)
        return braced("", lines)

    @staticmethod
    def _inner_variables(loop: Loop) -> list[ir.Variable]:
        return list(dict.fromkeys(v for inner in loops_in([loop]) for v in inner.own))

    def loop(self, loop: Loop, start: str, condition: ir.Expr | None, end: str) -> list[str]:
        """It runs while `condition` holds or, without one, up to `end`."""
        writer, counter = self._writer, self._writer.name(loop.counter)

        def test(ahead: int) -> str:
            moved = f"({counter} + {ahead})" if ahead else counter
            return (
                writer.printer({loop.counter: moved}).text(condition)
                if condition
                else f"{moved} < {end}"
            )

        assert loop.node.step is not None
        step, body = (
            writer.printer({}).text(loop.node.step),
            self._declared(loop.own) + self.items(loop.body),
        )
        first = f"{loop.counter.type} {counter} = {start}"
        try:
            before, inside, after = self._in_vectors(loop)
        except NotVector:
            if self._tile.width > 1 or not (loads := self._carry(loop)):
                return braced(f"for ({first}; {test(0)}; {step})", body)
            body = self._declared(loop.own) + self.items(loop.body) + loads[1]
            rounds = braced(f"for (; {test(0)}; {step})", body)
            for own, (read, _) in itertools.product(self._registers, carried(loop)):
                del own[read.node]
            return braced("", [f"{first};", *braced(f"if ({test(0)})", loads[0] + rounds)])
        whole, width = test(self._tile.sum_width - 1), self._tile.sum_width
        wide = [*before, *braced(f"for (; {whole}; {counter} += {width})", inside), *after]
        return braced(
            "",
            [
                f"{first};",
                *braced(f"if ({whole})", wide),
                *braced(f"for (; {test(0)}; {step})", body),
            ],
        )

    def _carry(self, loop: Loop) -> tuple[list[str], list[str]] | None:
        """Keeps in registers what the next round reads. Gives their first and later loads."""
        firsts, laters = [], []
        for c, (names, own) in enumerate(zip(self._copies, self._registers, strict=True)):
            text = self._writer.printer({**names, **own}).text
            for i, (read, write) in enumerate(carried(loop)):
                firsts.append(f"{read.node.type} _last{c}_{i} = {text(read.node)};")
                laters.append(f"_last{c}_{i} = {text(write.node)};")
                own[read.node] = f"_last{c}_{i}"
        return (firsts, laters) if firsts else None

    def _in_vectors(self, loop: Loop) -> tuple[list[str], list[str], list[str]]:
        """What stands before, in and after a loop whose rounds share a vector."""
        width, before, inside, after = self._tile.sum_width, [], [], []
        if width == 1 or (sums := vector_sums(loop)) is None:
            raise NotVector
        for c, (names, own) in enumerate(zip(self._copies, self._registers, strict=True)):
            wide: dict[ir.Variable | ir.Node, str] = {v: f"_w{own[v]}" for v in loop.own}
            wide |= {node: f"_sum{c}_{i}" for i, r in enumerate(sums) for node in r.mentions}
            lanes = Lanes(self._writer, loop.accesses, loop, width, {**names, **own}, wide)
            inside += [f"{lanes.vectors.type(v.type)} {wide[v]};" for v in loop.own]
            for item in loop.body:
                inside += lanes.statement(item.node)
            for i, total in enumerate(sums):
                place = self._writer.printer({**names, **own}).text(total.access.node)
                before.append(f"{lanes.vectors.type(total.access.node.type)} _sum{c}_{i} = 0;")
                after.append(
                    f"{place} += {_added([lane(f'_sum{c}_{i}', j) for j in range(width)])};"
                )
        return before, inside, after


def _added(terms: Sequence[str]) -> str:
    half = len(terms) // 2
    return f"({_added(terms[::2])} + {_added(terms[1::2])})" if half else terms[0]


def packable(nest: Nest) -> list[Access]:
    """Reads that every row of a tile shares, in one inner loop: a product's second factor."""
    x, *others = nest.dims
    return [
        a
        for a in nest.arrays
        if len(inner := nest.inner(a)) == 1 and inner[0].step == 1 and nest.is_uniform(inner[0])
        if a.stride(x) and a.stride(inner[0]) and others and not any(map(a.stride, others))
        if a.guards is None and nest.only_reads(a.variable)
    ]


def packed_params(packed: Sequence[Access]) -> list[str]:
    return [
        param
        for i, access in enumerate(packed)
        for param in (f"global {access.node.type} *restrict _packed{i}", f"long _depth{i}")
    ]


def pack(writer: Writer, nest: Nest, name: str, access: Access, panel: int) -> str:
    """Copies an operand in panels, each in the order in which the tiles will read it."""
    x, (k,) = nest.dims[0], nest.inner(access)
    others = [writer.in_box(nest, loop, "0") for loop in nest.dims[1:]]
    store = (
        f"_packed0[_x * _depth0 + _k * {panel} + _lane] = {writer.printer({}).text(access.node)};"
    )
    lanes = braced(
        f"for (int _lane = 0; _lane < {panel}; _lane++)",
        [writer.in_box(nest, x, "_x + _lane"), store],
    )
    first = f"(long)get_global_id(1) * {PACKED_ROUNDS}"
    rounds = f"for (long _k = {first}; _k < min(_depth0, {first} + {PACKED_ROUNDS}); _k++)"
    body = [
        *others,
        f"const long _x = get_global_id(0) * {panel};",
        *braced(rounds, [writer.set_counter(k, "_k"), *lanes]),
    ]
    more = [*box_params(nest), *packed_params([access])]
    return f"{OWN_VECTORS}\n{writer.kernel(name, nest, more, body)}"


def blocked(writer: Writer, nest: Nest, name: str, tile: Tile, packed: Sequence[Access]) -> str:
    """A work-item does `_span` by `_height` points. Narrower and lower tiles finish the edges.

    A grid that is no box is covered by the box around it. A tile that sticks out is done in parts.
    """
    x, y = [*(loop for loop in nest.dims if not loop.is_condition), None, None][:2]
    if x is None:
        raise NotVector
    flat = 1 + bool(y)
    narrower = [tile._replace(columns=1, width=w) for w in (4, 1) if w <= tile.width]
    ragged = [loop for loop in nest.grid if not nest.is_uniform(loop)]
    rest = spread(nest, flat, "(long)get_global_id(2)")
    body = [writer.in_box(nest, loop, round) for loop, round in rest.items()]
    body += ["long _x = get_global_id(0) * _span;", "const long _right = min(_x + _span, _count0);"]
    body += [
        "const long _top = get_global_id(1) * _height, _bottom = min(_top + _height, _count1);"
    ] * bool(y)

    def corners(part: Tile) -> list[Names]:
        ends = [(x, part.columns * part.width - 1), *([(y, part.rows - 1)] if y else ())]
        moves = [
            [{}, {g.counter: f"({writer.name(g.counter)} + {d})"}][: 1 + bool(d)] for g, d in ends
        ]
        return [
            {k: v for move in both for k, v in move.items()} for both in itertools.product(*moves)
        ]

    def whole_or_parts(part: Tile, own: Sequence[Access]) -> list[str]:
        lines, points = (
            _Block(writer, nest, part, own).lines(),
            part.rows * part.columns * part.width,
        )
        if not ragged:
            return lines
        if points == 1:
            return braced(f"if ({writer.inside(ragged, [{}])})", lines)
        small = part._replace(rows=1, columns=1, width=part.width if points > part.width else 1)
        along, down = (f"_{axis}{points}" for axis in "xy")
        parts = [f"const {x.counter.type} {writer.name(x.counter)} = {along};"]
        parts += [f"const {y.counter.type} {writer.name(y.counter)} = {down};"] if y else []
        parts += whole_or_parts(small, ())
        for g, offset, count, step in (
            (x, along, part.columns * part.width, small.width),
            (y, down, part.rows, 1),
        ):
            if g:
                first = writer.name(g.counter)
                parts = braced(
                    f"for (long {offset} = {first}; {offset} < (long){first} + {count}; "
                    f"{offset} += {step})",
                    parts,
                )
        return branches(writer.inside(ragged, corners(part)), lines, parts)

    # Without inner loops or a tile of rows there is nothing to reuse, so memory is walked in order.
    by_rows = tile.rows == 1 and not any(loops_in(nest.body))
    across = []
    for part in dict.fromkeys([tile, *narrower]):
        lines = [writer.in_box(nest, x, "_x"), *["long _y = _top;"] * bool(y and not by_rows)]
        for rows in dict.fromkeys([part.rows if y else 1, 1]):
            block = whole_or_parts(part._replace(rows=rows), packed if part == tile else ())
            head = f"for (; _y + {rows} <= _bottom; _y += {rows})"
            lines += (
                braced(head, [writer.in_box(nest, y, "_y"), *block]) if y and not by_rows else block
            )
        panel = part.columns * part.width
        across += braced(f"for (; _x + {panel} <= _right; _x += {panel})", lines)
    if y and by_rows:
        row = [writer.in_box(nest, y, "_y"), "_x = get_global_id(0) * _span;", *across]
        across = braced("for (long _y = _top; _y < _bottom; _y++)", row)
    body += across
    more = [
        *count_params(nest),
        "long _span",
        "long _height",
        *box_params(nest),
        *packed_params(packed),
    ]
    return f"{OWN_VECTORS}\n{writer.kernel(name, nest, more, body)}"


def in_order(writer: Writer, nest: Nest, name: str, width: int) -> str:
    """For one work-item, with its innermost loops in vectors where they can be."""
    body = _Block(writer, nest, Tile(1, 1, 1, width)).lines()
    return f"{OWN_VECTORS}\n{writer.kernel(name, nest, [], body)}"


def chunked_totals(writer: Writer, nest: Nest, name: str, width: int) -> str:
    """Each work-item totals one stretch of the loop."""
    (loop,), block = nest.body, _Block(writer, nest, Tile(1, 1, 1, width))
    if not isinstance(loop, Loop) or loop.step != 1:
        raise NotVector
    names = [f"_total{i}" for i in range(len(nest.totals))]
    share = "_count * (long)(get_global_id(0) + {}) / (long)get_global_size(0)"
    start, end = (writer.at_round(loop, share.format(d)) for d in (0, 1))
    body = [
        *(
            f"{r.access.node.type} {own} = {identity(r)};"
            for r, own in zip(nest.totals, names, strict=True)
        ),
        f"const {loop.counter.type} _end = {end};",
        *block.loop(loop, start, None, "_end"),
        *(f"_partial{i}[get_global_id(0)] = {own};" for i, own in enumerate(names)),
    ]
    return (
        f"{OWN_VECTORS}\n{writer.kernel(name, nest, ['long _count', *partial_params(nest)], body)}"
    )
