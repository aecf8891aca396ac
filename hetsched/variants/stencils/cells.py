"""The text of one cell of a stencil, for every form. Users' names get a prefix."""

from collections.abc import Callable, Sequence

import numpy as np

from hetsched.errors import ArgumentError
from hetsched.kernel.types import INT, Scalar
from hetsched.variants.plans import preamble, vector_at
from hetsched.variants.stencils.formulas import (
    Formulas,
    Index,
    Lookup,
    Named,
    Patch,
    Piece,
    Position,
    Read,
)
from hetsched.variants.stencils.pipeline import OWN_VALUE, Pipeline, name_and_age

Load = Callable[[Read], str]
_LONG = Scalar("long", "i", 8)
_ON_INTEGERS = {
    "fmin(": "min(",
    "fmax(": "max(",
    "fabs(": "MAGNITUDE(",
    "MOD(": "modulo{}(",
    "QUOTIENT(": "quotient{}(",
}
# A division for each neighbour would make the build of a wide stencil take minutes.
_WRAP = """__attribute__((noinline, const)) int wrap_far(int i, int n) { return (i % n + n) % n; }
int wrap(int i, int n) { return i >= 0 && i < n ? i : wrap_far(i, n); }
"""
# Every lane is computed whatever `where` says, and so are cells of a tile that nothing reads.
# So no division of integers may trap. As in NumPy, one by zero gives zero.
_DIVISIONS = """{type} quotient{n}({type} a, {type} b) {{
    return b == 0 ? ({type})0 : b == -1 ? -a : a / (b == 0 || b == -1 ? ({type})1 : b);
}}
{type} modulo{n}({type} a, {type} b) {{
    const {type} rest = a % (b == 0 || b == -1 ? ({type})1 : b);
    return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}}
"""


def plus(text: str, offset: int) -> str:
    return f"{text} {'-+'[offset > 0]} {abs(offset)}" if offset else text


def arithmetic_type(stored: Scalar, formulas: Formulas) -> Scalar:
    """Integers are widened, so that only what is stored wraps around."""
    if stored.kind == "f":
        return stored
    fits = all(piece < 2**31 for piece in formulas.pieces() if isinstance(piece, int | float))
    return INT if fits and (stored.size < 4 or stored == INT) else _LONG


def _with_quotients(pieces: Sequence[Piece]) -> list[Piece]:
    """With `QUOTIENT(a, b)` for each `a / b`."""
    result: list[Piece] = []
    starts, dividing = [0], [False]
    """For each open parenthesis: where its present product began, and whether a divisor is due."""
    for piece in pieces:
        text = piece if isinstance(piece, str) and piece != OWN_VALUE else ""
        if text == " / ":
            result.insert(starts[-1], "QUOTIENT(")
            piece, dividing[-1] = ", ", True
        result.append(piece)
        if "(" in text:
            starts, dividing = [*starts, len(result)], [*dividing, False]
            if text == " / (":  # as in `/=`
                result[-1:] = ", ", "("
                result.insert(starts[-2], "QUOTIENT(")
                starts[-1], dividing[-2] = len(result), True
        elif text in ("", ")"):
            if text:
                del starts[-1], dividing[-1]
            result += [")"] * dividing[-1]
            dividing[-1] = False
        elif text not in (" * ", " / "):
            starts[-1] = len(result)
    return result


class Cells:
    def __init__(self, p: Pipeline) -> None:
        self.p, self._type = p, arithmetic_type(p.type, p.formulas)
        pieces = list(p.formulas.pieces())
        self.has_time = any(isinstance(i, Index) and i.axis == "t" for i in pieces) or any(
            "t" in t.axes for t in p.formulas.lookups
        )
        self._functions = {
            piece
            for piece in pieces
            if isinstance(piece, str) and piece[:-1].isalnum() and piece[-1] == "("
        }
        self._divides = p.type.kind != "f" and any(
            piece in (" / ", " / (", "MOD(") for piece in pieces
        )
        if p.type.kind != "f":
            if large := [n for n in pieces if isinstance(n, int | float) and n >= 2**63]:
                raise ArgumentError(
                    f"The formula has {large[0]:.0f}, which no int64 holds. Subtract 2**64 from "
                    "it, or convert the arrays to float64."
                )
            fractions = [piece for piece in pieces if isinstance(piece, float) and piece % 1]
            if found := [
                *fractions,
                *sorted(f"{f})" for f in self._functions - _ON_INTEGERS.keys()),
            ]:
                raise ArgumentError(
                    f"The formula has {found[0]}, so it needs float32 or float64 arrays, not "
                    "integers. Convert them with astype."
                )

    @property
    def header(self) -> str:
        floats = "#define MOD(a, b) ((a) - (b) * floor((a) / (b)))\n"
        widths = ("", 2, 4, 8, 16) if self._divides else ()
        return "".join(
            [
                preamble(self.p.type.name == "double"),
                _WRAP * ("periodic" in self.p.boundary.values()),
                floats * ("MOD(" in self._functions and self._type.kind == "f"),
                *(_DIVISIONS.format(type=f"{self._type}{n}", n=n) for n in widths),
                "#define MAGNITUDE(a) max(a, -(a))\n" * (self._type.kind != "f"),
            ]
        )

    # Parameters

    @property
    def tail_params(self) -> str:
        """What every generated function takes last. `tick` is the number of the step."""
        p, positions = self.p, self.p.formulas.positions
        tables = (
            f"global {'const ' * (n not in p.formulas.written)}{p.type} *table_{n}"
            for n in p.tables
        )
        scalars = (f"{INT if name in positions else self._type} s_{name}" for name in p.scalars)
        return ", ".join(
            [*tables, *scalars, *(f"int n{a}" for a in p.axes), *["int tick"] * self.has_time]
        )

    def tail_args(self, steps_on: str) -> str:
        p = self.p
        names = [*(f"table_{n}" for n in p.tables), *(f"s_{name}" for name in p.scalars)]
        return ", ".join(
            [*names, *(f"n{a}" for a in p.axes), *[f"tick + {steps_on}"] * self.has_time]
        )

    def has_offset(self, array: str) -> bool:
        """Time levels share a buffer, so a pointer to one comes with its offset."""
        return self.p.levels.get(name_and_age(array)[0], 0) > 1

    def pointers(self, prefix: str, arrays: Sequence[str]) -> tuple[str, str]:
        """Parameters, and the statements that must come first in the kernel."""
        type = f"global {'const ' * (prefix == 'in')}{self.p.type} *"
        params = (
            f"{type}{prefix}_{a}, " + f"long at_{prefix}_{a}, " * self.has_offset(a) for a in arrays
        )
        moves = (f"{prefix}_{a} += at_{prefix}_{a};" for a in arrays if self.has_offset(a))
        return "".join(params), "\n".join(moves)

    # Values

    def vector(self, f: int, load: Load, width: int) -> str:
        """For `width` cells from x on, none of them at an edge."""
        value = self._expression(self.p.stages[f].pieces, load, width)
        return value if self._type == self.p.type else f"convert_{self.p.type}{width}({value})"

    def value(self, f: int, load: Load) -> str:
        """Anywhere in the grid, before any patch. `load` places its reads with `coordinates`."""
        value = self._expression(self.p.stages[f].pieces, load, 1)
        if (inside := self.interior(f, self.p.axes, ("fixed",))) == "true":
            return value
        return f"{inside} ? {value} : {load(kept) if (kept := self.p.kept(f)) else '0'}"

    def store(self, f: int, to: str, load: Load) -> str:
        """Statements that compute the cell and patch it."""
        patches = [
            f"if ({self.is_at(patch, self.p.axes)}) {self.patch(patch, load)}"
            for patch in self.p.stages[f].patches
        ]
        if not patches:
            return f"{to} = {self.value(f, load)};"
        return "\n".join(
            [
                f"{self.p.type} {OWN_VALUE} = {self.value(f, load)};",
                *patches,
                f"{to} = {OWN_VALUE};",
            ]
        )

    def patch(self, patch: Patch, load: Load) -> str:
        to = self._table(patch.target) if isinstance(patch.target, Lookup) else OWN_VALUE
        return f"{to} = {self._expression(patch.pieces, load, 1)};"

    def is_at(self, patch: Patch, axes: str) -> str:
        wrapped = self.coordinates(self.p.centre, wraps=True)
        return (
            " && ".join(
                f"{own} == {self.position(at, axis)}"
                for axis, own, at in zip(self.p.axes, wrapped, patch.at, strict=True)
                if at is not None and axis in axes
            )
            or "true"
        )

    @staticmethod
    def position(at: Position, axis: str) -> str:
        if isinstance(at, Named):
            return f"(s_{at.scalar} + (s_{at.scalar} < 0) * n{axis})"
        assert at is not None
        return f"(n{axis} - {-at})" if at < 0 else str(at)

    def _expression(self, pieces: Sequence[Piece], load: Load, width: int) -> str:
        p, type = self.p, f"{self._type}{width if width > 1 else ''}"

        def widened(text: str) -> str:
            return text if self._type == p.type else f"convert_{type}({text})"

        def text(piece: Piece) -> str:
            if isinstance(piece, str):
                if piece == OWN_VALUE:
                    return widened(piece)
                spelled = piece if self._type.kind == "f" else _ON_INTEGERS.get(piece, piece)
                return spelled.format(width if width > 1 else "")
            if isinstance(piece, Read):
                return widened(self._masked(load(piece), piece) if width == 1 else load(piece))
            if isinstance(piece, Lookup):
                return widened(self._tables(piece, width))
            if isinstance(piece, Index) and piece.axis == "x" and width > 1:
                return f"convert_{type}((int)x + (int{width})({', '.join(map(str, range(width)))}))"
            if isinstance(piece, Index):
                wrapped = dict(zip(p.axes, self.coordinates(p.centre, wraps=True), strict=True))
                return f"({type})({wrapped.get(piece.axis, 'tick')})"
            if isinstance(piece, Named):
                return f"({type})(s_{piece.scalar})"
            assert isinstance(piece, int | float)
            return self._literal(piece) if width == 1 else f"({type})({self._literal(piece)})"

        return "".join(map(text, _with_quotients(pieces) if self._divides else pieces))

    def _literal(self, value: float) -> str:
        if self._type.kind != "f":
            return f"(({self._type}){int(value)}L)"
        if self._type.size == 8:
            return repr(float(value))
        return f"{np.float32(value)!s}f" if value <= np.finfo(np.float32).max.item() else "INFINITY"

    def _masked(self, text: str, piece: Read | Lookup) -> str:
        moved = zip(self.p.axes, self.p.offsets(piece), strict=True)
        tests = [
            f"(uint)({plus(a, d)}) < (uint)n{a}"
            for a, d in moved
            if d and self.p.boundary[a] == "zero"
        ]
        return f"({' && '.join(tests)} ? {text} : ({self.p.type})0)" if tests else text

    def _tables(self, lookup: Lookup, width: int) -> str:
        if width == 1:
            return self._masked(self._table(lookup), lookup)
        if "x" not in lookup.axes:
            return f"({self.p.type}{width})({self._table(lookup)})"
        if lookup.axes.index("x") == len(lookup.axes) - 1:
            return vector_at(str(self.p.type), width, f"&{self._table(lookup, 0)}")
        return f"({self.p.type}{width})({', '.join(self._table(lookup, i) for i in range(width))})"

    def _table(self, lookup: Lookup, lane: int | None = None) -> str:
        index = ""
        for axis, offset in zip(lookup.axes, lookup.offsets, strict=True):
            if axis == "t" or (axis == "x" and lane is not None):
                at = plus("tick", offset) if axis == "t" else plus("x", offset + (lane or 0))
            else:
                at = self._coordinate(axis, offset, wraps=True)
            index = f"({index}) * n{axis} + {at}" if index else f"(long)({at})"
        return f"table_{lookup.array}[{index}]"

    # Places

    def interior(self, f: int, axes: str, kinds: Sequence[str]) -> str:
        """The condition that a cell is at no edge of these kinds."""
        tests = []
        for axis, (before, after) in zip(self.p.axes, self.p.margins[f], strict=True):
            if axis in axes and self.p.boundary[axis] in kinds:
                tests += [f"{axis} >= {before}"] * bool(before)
                tests += [f"{axis} < n{axis} - {after}"] * bool(after)
        return " && ".join(tests) or "true"

    def coordinates(self, offsets: Sequence[int], wraps: bool) -> list[str]:
        """A tile holds its own copy of what lies across a periodic edge, so it does not wrap."""
        return [self._coordinate(a, d, wraps) for a, d in zip(self.p.axes, offsets, strict=True)]

    def _coordinate(self, axis: str, offset: int, wraps: bool) -> str:
        at, kind = plus(axis, offset), self.p.boundary[axis]
        if kind == "clamp" and offset:
            return f"clamp((int)({at}), 0, n{axis} - 1)"
        return f"wrap({at}, n{axis})" if wraps and kind == "periodic" else at

    def index(self, coordinates: Sequence[str]) -> str:
        text = f"(long)({coordinates[0]})"
        for axis, at in zip(self.p.axes[1:], coordinates[1:], strict=True):
            text = f"({text} * n{axis} + {at})"
        return text

    def from_grid(self, read: Read) -> str:
        return f"in_{read.array}[{self.index(self.coordinates(read.offsets, wraps=True))}]"
