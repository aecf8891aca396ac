"""Nests as kernels for CPUs: a work-item walks a block of the grid in register tiles.

A tile's points are independent, so their statements are interleaved inside the loops that they
share. Points that are neighbours in dimension 0 share a vector. Where instead an inner sum walks
memory in order, its rounds share one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.kernel.types import Scalar
from hetsched.variants.loops.dependence import Reduction, reductions
from hetsched.variants.loops.group_kernels import count_params, crosswise, partial_params, spread
from hetsched.variants.loops.reading import subscripts_of
from hetsched.variants.loops.schedule import Nest
from hetsched.variants.loops.tree import Access, Item, Loop, Statement, loops_in
from hetsched.variants.loops.writing import Names, Writer, identity
from hetsched.variants.plans import OWN_VECTORS, vector_at
from hetsched.variants.printing import braced
from hetsched.variants.vectors import NotVector, Vectors, lane

PACKED_ROUNDS = 16
"""What one work-item copies of a panel."""


class Tile(NamedTuple):
    rows: int
    columns: int
    """Vectors in a row."""
    width: int
    sum_width: int = 1
    """The width of an inner sum's vectors, where `width` is 1."""


class _Lanes:
    """Statements for `width` neighbouring rounds of one loop, the first of which `names` gives."""

    def __init__(
        self,
        writer: Writer,
        accesses: Sequence[Access],
        loop: Loop,
        width: int,
        names: Names,
        wide: Names,
    ) -> None:
        self._writer, self._loop, self._width = writer, loop, width
        self._names, self._wide = names, wide
        self._accesses: dict[ir.Node, Access] = {access.node: access for access in accesses}
        self.vectors = Vectors(width, self._leaf, writer.printer(names).text)

    def statement(self, node: ir.Node) -> list[str]:
        if not isinstance(node, ir.Assign) or node.op not in ("", "+", "-", "*", "/"):
            raise NotVector
        target, value, vectors = node.target, self.vectors.text(node.value), self.vectors
        if node.op:
            kind = (
                node.value.type
                if node.value.type.size > target.type.size or _is_float(node.value)
                else target.type
            )
            if node.op == "/" and not _is_float(node.value):
                raise NotVector
            old = vectors.converted(vectors.text(target), target.type, kind)
            new = vectors.converted(value, node.value.type, kind)
            value = vectors.converted(f"{old} {node.op} {new}", kind, target.type)
        if self._register(target) or self._accesses[target].stride(self._loop) == 1:
            return [f"{self._leaf(target)} = {value};"]
        stores = [f"{self._one(target, i)} = {lane('_new', i)};" for i in range(self._width)]
        return braced("", [f"const {vectors.type(target.type)} _new = {value};", *stores])

    def _register(self, node: ir.Expr) -> str | None:
        place = subscripts_of(node) if isinstance(node, ir.Deref) else None
        return self._wide.get(node) or self._wide.get(
            place[0] if place else getattr(node, "variable", node)
        )

    def _one(self, node: ir.Expr, i: int) -> str:
        counter = self._loop.counter
        moved = f"({self._names.get(counter) or self._writer.name(counter)} + {i})"
        return self._writer.printer({**self._names, counter: moved} if i else self._names).text(
            node
        )

    def _leaf(self, node: ir.Expr) -> str | None:
        if register := self._register(node):
            return register
        access = self._accesses.get(node)
        if access is None and self._one(node, 0) == self._one(node, 1):
            return None
        if access is not None and access.guards is not None:
            raise NotVector  # both sides of a choice are computed, so neither may leave its array
        stride = access.stride(self._loop) if access else None
        if stride == 0:
            return None
        kind = self.vectors.type(node.type)
        if stride == 1:
            return vector_at(str(node.type), self._width, f"&{self._one(node, 0)}")
        return f"({kind})({', '.join(self._one(node, i) for i in range(self._width))})"


def _is_float(expr: ir.Expr) -> bool:
    return getattr(expr.type, "kind", "") == "f"


class _Block:
    """The text of one tile, whose first point is at the rounds `_x` and `_y`."""

    def __init__(
        self, writer: Writer, nest: Nest, tile: Tile, packed: Sequence[Access] = ()
    ) -> None:
        self._writer, self._nest, self._tile = writer, nest, tile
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
        return _Lanes(
            self._writer, nest.accesses, nest.dims[0], self._tile.width, names, own
        ).statement(node)

    def items(self, items: Sequence[Item]) -> list[str]:
        lines = []
        for item in items:
            if isinstance(item, Statement):
                for names, own in zip(self._copies, self._registers, strict=True):
                    lines += self._statement(item.node, names, own)
            elif not self._nest.is_uniform(item) and (
                len(self._copies) > 1 or self._tile.width > 1
            ):
                raise NotVector
            else:
                printer = self._writer.printer({})
                assert item.node.condition is not None
                lines += self.loop(item, printer.text(item.start, 1), item.node.condition, "")
        return lines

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
        if not (sums := self._sums(loop)):
            return braced(f"for ({first}; {test(0)}; {step})", body)
        width, before, inside, after = self._tile.sum_width, [], [], []
        for names, own in zip(self._copies, self._registers, strict=True):
            wide: dict[ir.Variable | ir.Node, str] = {v: f"_w{own[v]}" for v in loop.own}
            wide |= {node: f"_w{_register(own, r)}" for r in sums for node in r.mentions}
            lanes = _Lanes(writer, self._nest.accesses, loop, width, {**names, **own}, wide)
            inside += [f"{lanes.vectors.type(v.type)} {wide[v]};" for v in loop.own]
            for item in loop.body:
                assert isinstance(item, Statement)
                inside += lanes.statement(item.node)
            for total in sums:
                name = _register(own, total)
                before.append(f"{lanes.vectors.type(total.access.node.type)} _w{name} = 0;")
                after.append(f"{name} += {_added([lane(f'_w{name}', i) for i in range(width)])};")
        wide_loop = braced(f"for (; {test(width - 1)}; {counter} += {width})", inside)
        return braced(
            "",
            [f"{first};", *before, *wide_loop, *after, *braced(f"for (; {test(0)}; {step})", body)],
        )

    def _sums(self, loop: Loop) -> list[Reduction]:
        """The registers that the loop adds to, if its rounds can share a vector."""
        if (
            self._tile.sum_width == 1
            or loop.step != 1
            or any(isinstance(i, Loop) for i in loop.body)
        ):
            return []
        outer = loop.accesses[0].loops if loop.accesses else ()
        at = [other.node for other in outer].index(loop.node) if outer else 0
        found = reductions(loop, outer[:at]) or []
        sound = all(r.op == "+" and _register(self._registers[0], r) for r in found)
        return found if sound else []


def _register(own: Names, total: Reduction) -> str | None:
    return own.get(total.access.node) or own.get(total.access.variable)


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
    others = [writer.set_counter(loop, "0") for loop in nest.dims[1:]]
    store = (
        f"_packed0[_x * _depth0 + _k * {panel} + _lane] = {writer.printer({}).text(access.node)};"
    )
    lanes = braced(
        f"for (int _lane = 0; _lane < {panel}; _lane++)",
        [writer.set_counter(x, "_x + _lane"), store],
    )
    first = f"(long)get_global_id(1) * {PACKED_ROUNDS}"
    rounds = f"for (long _k = {first}; _k < min(_depth0, {first} + {PACKED_ROUNDS}); _k++)"
    body = [
        *others,
        f"const long _x = get_global_id(0) * {panel};",
        *braced(rounds, [writer.set_counter(k, "_k"), *lanes]),
    ]
    return f"{OWN_VECTORS}\n{writer.kernel(name, nest, packed_params([access]), body)}"


def blocked(writer: Writer, nest: Nest, name: str, tile: Tile, packed: Sequence[Access]) -> str:
    """A work-item does `_span` by `_height` points. Narrower and lower tiles finish the edges."""
    x, y = [*nest.dims, None][:2]
    assert x is not None
    narrower = [tile._replace(columns=1, width=w) for w in (4, 1) if w <= tile.width]
    body = [
        writer.set_counter(loop, round)
        for loop, round in spread(nest, 2, "(long)get_global_id(2)").items()
    ]
    body += ["long _x = get_global_id(0) * _span;", "const long _right = min(_x + _span, _count0);"]
    body += [
        "const long _top = get_global_id(1) * _height, _bottom = min(_top + _height, _count1);"
    ] * bool(y)
    for part in dict.fromkeys([tile, *narrower]):
        lines = [writer.set_counter(x, "_x"), *["long _y = _top;"] * bool(y)]
        for rows in dict.fromkeys([part.rows if y else 1, 1]):
            block = _Block(
                writer, nest, part._replace(rows=rows), packed if part == tile else ()
            ).lines()
            head = f"for (; _y + {rows} <= _bottom; _y += {rows})"
            lines += braced(head, [writer.set_counter(y, "_y"), *block]) if y else block
        panel = part.columns * part.width
        body += braced(f"for (; _x + {panel} <= _right; _x += {panel})", lines)
    more = [*count_params(nest), "long _span", "long _height", *packed_params(packed)]
    return f"{OWN_VECTORS}\n{writer.kernel(name, nest, more, body)}"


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
