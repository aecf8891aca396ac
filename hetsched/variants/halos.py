"""Staging a stencil's input: a group's tile of it, with the halo of its neighbours.

A subscript is multiplied out. It must be `x + pitch * y + rest`, with x and y the global ids, and
differ from the array's other subscripts by constants and by loops of constant length.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.kernel.loops import LoopReader, changes, uncast, unconditional
from hetsched.kernel.types import Pointer, Scalar, Vector
from hetsched.variants.printing import braced
from hetsched.variants.rewriting import dimension

_MOST_REACH = 16
"""A wider halo outweighs its tile."""
_LEAST_READS = 3
_Atom = ir.Variable | int
"""A parameter, a loop's counter, or the dimension of a global id."""
_Polynomial = dict[frozenset[_Atom], int]
_ONE = frozenset[_Atom]()


class _NoPolynomial(Exception):
    pass


class _Neighbour(NamedTuple):
    read: ir.Deref
    moves: list[_Polynomial]
    """Along each dimension, in constants and counters."""
    offsets: set[tuple[int, ...]]


class Halos:
    def __init__(
        self,
        kernel: ir.Function,
        loops: LoopReader,
        inputs: Collection[ir.Variable],
        local: Sequence[int],
    ) -> None:
        self._loops, self._inputs, self._local = loops, inputs, local
        times = Counter(changes(kernel.body))
        self._params = {param for param in kernel.params if not times[param]}
        declared = (node for node in kernel.body.walk() if isinstance(node, ir.Declare))
        self._values = {d.variable: d.value for d in declared if d.value and times[d.variable] == 1}

    def staged(
        self, block: ir.Block, fresh: Callable[[str], str]
    ) -> tuple[list[str], list[str], dict[ir.Node, str]]:
        """The tiles' declarations, the lines that fill them, and the text for each read."""
        groups: dict[
            tuple[ir.Variable, frozenset[tuple[frozenset[_Atom], int]]], list[_Neighbour]
        ] = {}
        addressed = {node.place for node in block.walk() if isinstance(node, ir.AddressOf)}
        for read, ranges in self._reads(block, {}):
            if read not in addressed and (found := self._neighbour(read, ranges)):
                groups.setdefault((found[0], frozenset(found[1].items())), []).append(found[2])
        tiles, fills, cells = [], [], {}
        for (array, centre), neighbours in groups.items():
            offsets = sorted(set().union(*(neighbour.offsets for neighbour in neighbours)))
            if len(offsets) < _LEAST_READS:
                continue
            name, lows = fresh("tile"), [min(column) for column in zip(*offsets, strict=True)]
            sizes = [
                n + max(column) - min(column)
                for n, column in zip(self._local, zip(*offsets, strict=True), strict=True)
            ]
            tiles.append(
                f"local {neighbours[0].read.type} {name}{''.join(f'[{n}]' for n in sizes[::-1])};"
            )
            fills += self._fill(
                name, array, dict(centre), offsets, sizes, [fresh(axis) for axis in "uv"]
            )
            for read, moves, _ in neighbours:
                at = (
                    f"[(int)get_local_id({d}) + {_text(move)} + {-lows[d]}]"
                    for d, move in enumerate(moves)
                )
                cells[read] = name + "".join(reversed(list(at)))
        return tiles, fills, cells  # type: ignore[return-value]

    def _fill(
        self,
        tile: str,
        array: ir.Variable,
        centre: _Polynomial,
        offsets: Sequence[tuple[int, ...]],
        sizes: Sequence[int],
        names: Sequence[str],
    ) -> list[str]:
        """Only cells that some work-item reads, since a corner may lie outside the array."""
        lows = [min(column) for column in zip(*offsets, strict=True)]
        ids = [
            f"((long)get_global_id({d}) - (long)get_local_id({d}) + {names[d]} + {low})"
            for d, low in enumerate(lows)
        ]
        wanted = (
            " && ".join(
                f"(uint)({names[d]} - {o - lows[d]}) < {self._local[d]}u"
                for d, o in enumerate(offset)
            )
            for offset in offsets
        )
        is_box = len(offsets) == math.prod(
            size - n + 1 for size, n in zip(sizes, self._local, strict=True)
        )
        cell = tile + "".join(f"[{name}]" for name in names[: len(sizes)][::-1])
        lines = [f"{cell} = {array.name}[{_text(centre, ids)}];"]
        lines = (
            lines
            if is_box
            else braced(f"if ({' || '.join(f'({test})' for test in wanted)})", lines)
        )
        for d, (name, size) in enumerate(zip(names, sizes, strict=False)):
            lines = braced(
                f"for (int {name} = get_local_id({d}); {name} < {size}; "
                f"{name} += {self._local[d]})",
                lines,
            )
        return lines

    def _reads(
        self, block: ir.Node, ranges: dict[ir.Variable, range]
    ) -> Iterator[tuple[ir.Deref, dict[ir.Variable, range]]]:
        """Those that every work-item makes, with the loops around them."""
        for part in block.body if isinstance(block, ir.Block) else [block]:
            if any(isinstance(node, ir.Jump | ir.Return) for node in part.walk()):
                return
            if isinstance(part, ir.Loop) and (own := self._range(part)):
                yield from self._reads(part.body, ranges | own)
            elif isinstance(part, ir.Declare | ir.Expr):
                yield from (
                    (node, ranges) for node in unconditional(part) if isinstance(node, ir.Deref)
                )

    def _range(self, loop: ir.Loop) -> dict[ir.Variable, range] | None:
        facts = self._loops(loop)
        match loop.start, loop.condition:
            case ir.Block(
                body=(ir.Declare(variable=counter, value=ir.Const(value=int(first))),)
            ), ir.Binary(
                op="<" | "<=" as op, left=ir.Ref(variable=tested), right=ir.Const(value=int(end))
            ):
                sign, step = facts.inductions.get(counter, (0, None))
                if (
                    tested is counter
                    and sign == getattr(step, "value", 0) == 1
                    and 0 < end - first <= 2 * _MOST_REACH
                ):
                    return {counter: range(first, end + (op == "<="))}
        return None

    def _neighbour(
        self, read: ir.Deref, ranges: dict[ir.Variable, range]
    ) -> tuple[ir.Variable, _Polynomial, _Neighbour] | None:
        match read.pointer:
            case ir.Binary(
                op="+", left=ir.Ref(variable=array, type=Pointer(space="global")), right=index
            ) if array in self._inputs and isinstance(read.type, Scalar | Vector):
                try:
                    rest = self._expanded(index, ranges)
                except _NoPolynomial:
                    return None
            case _:
                return None
        pitches = [
            [(term - {d}, c) for term, c in rest.items() if d in term]
            for d in range(len(self._local))
        ]
        if pitches[0] != [(_ONE, 1)] or any(
            len(p) != 1 or p[0][0] - self._params or p[0][1] < 1 for p in pitches
        ):
            return None
        moves: list[_Polynomial] = []
        for ((pitch, factor),) in reversed(pitches):
            moves.insert(0, {})
            for counter in (_ONE, *(frozenset[_Atom]([v]) for v in ranges)):
                whole = round(rest.get(pitch | counter, 0) / factor)
                if whole and abs(whole) <= _MOST_REACH:
                    moves[0][counter] = whole
                    rest = _sum(rest, {pitch | counter: -whole * factor})
        if any(term & ranges.keys() for term in rest):
            return None
        values = (
            dict(zip(ranges, chosen, strict=True)) for chosen in itertools.product(*ranges.values())
        )
        offsets = {
            tuple(
                sum(
                    c * math.prod(n for v, n in at.items() if v in term) for term, c in move.items()
                )
                for move in moves
            )
            for at in itertools.islice(values, (2 * _MOST_REACH + 1) ** 2)
        }
        near = len(ranges) <= 2 and all(abs(d) <= _MOST_REACH for offset in offsets for d in offset)
        return (array, rest, _Neighbour(read, moves, offsets)) if near else None

    def _expanded(self, expr: ir.Expr, ranges: Collection[ir.Variable]) -> _Polynomial:
        if not all(
            getattr(e.type, "kind", "f") in "iu" and e.type.size >= 4 for e in (expr, uncast(expr))
        ):
            raise _NoPolynomial
        match expr:
            case ir.Cast(bits=False):
                return self._expanded(expr.operand, ranges)
            case ir.Const(value=int(number)):
                return _sum({}, {_ONE: number})
            case ir.Ref(variable=variable) if variable in self._params or variable in ranges:
                return {frozenset([variable]): 1}
            case ir.Ref(variable=variable) if variable in self._values:
                return self._expanded(self._values[variable], ranges)
            case ir.Call(name="get_global_id") if (d := dimension(expr)) is not None and d < len(
                self._local
            ):
                return {frozenset([d]): 1}
            case ir.Binary(op="+" | "-" | "*"):
                left, right = self._expanded(expr.left, ranges), self._expanded(expr.right, ranges)
                if expr.op != "*":
                    return _sum(left, {term: int(f"{expr.op}1") * c for term, c in right.items()})
                if not any(a & b for a in left for b in right):
                    return _sum(
                        *({a | b: c * d} for a, c in left.items() for b, d in right.items())
                    )
        raise _NoPolynomial


def _sum(*parts: _Polynomial) -> _Polynomial:
    total = Counter[frozenset[_Atom]]()
    for part in parts:
        total.update(part)
    return {term: c for term, c in total.items() if c}


def _text(polynomial: _Polynomial, ids: Sequence[str] = ()) -> str:
    terms = (
        " * ".join(
            [f"{c}L"] * (c != 1 or not term)
            + sorted(ids[a] if isinstance(a, int) else a.name for a in term)
        )
        for term, c in polynomial.items()
    )
    return " + ".join(sorted(terms)) or "0"
