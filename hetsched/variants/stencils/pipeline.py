"""The formulas of one stencil together: their arrays, their reach, and the text of one cell."""

from collections.abc import Callable, Sequence

import numpy as np

from hetsched.errors import UsageError
from hetsched.variants.plans import preamble
from hetsched.variants.stencils.parsing import Formula, Named, Piece, Read

BOUNDARIES = ("fixed", "periodic", "clamp", "zero")
Load = Callable[[Read], str]
_WRAP = "int wrap(int i, int n) { return i >= 0 && i < n ? i : (i % n + n) % n; }\n"


def checked_boundary(boundary: object) -> str:
    if not isinstance(boundary, str) or boundary not in BOUNDARIES:
        raise UsageError(f"Unknown boundary {boundary!r}. Choose from {', '.join(BOUNDARIES)}.")
    return boundary


def plus(text: str, offset: int) -> str:
    return f"{text} {'-+'[offset > 0]} {abs(offset)}" if offset else text


def array_names(formulas: Sequence[Formula]) -> tuple[list[str], list[str]]:
    """Those that must be given, the last target first; and those that may be temporaries."""
    needed, written = [formulas[-1].target], []
    for formula in formulas:
        needed += [read.array for read in formula.reads if read.array not in written]
        written.append(formula.target)
    consumed = {read.array for formula in formulas for read in formula.reads}
    needed += [name for name in written if name not in consumed]
    return list(dict.fromkeys(needed)), [n for n in dict.fromkeys(written) if n not in needed]


def scalar_names(formulas: Sequence[Formula]) -> list[str]:
    return list(dict.fromkeys(p.scalar for f in formulas for p in f.pieces if isinstance(p, Named)))


class Pipeline:
    """A call's arguments are `arrays` and then `scalars`. Users' names get a prefix in code."""

    def __init__(
        self, formulas: Sequence[Formula], boundary: str, arrays: Sequence[str], itemsize: int
    ) -> None:
        self.formulas, self.boundary, self.itemsize = formulas, boundary, itemsize
        self.type = "float" if itemsize == 4 else "double"
        self.axes = "zyx"[-formulas[0].rank :]
        self.arrays, self.scalars = arrays, scalar_names(formulas)
        self.targets = list(dict.fromkeys(formula.target for formula in formulas))
        self.fields = [name for name in self.targets if name in arrays]
        """Written arrays that outlive a step. The other targets are temporaries."""
        self.coefficients = [name for name in arrays if name not in self.targets]
        self.centre = (0,) * len(self.axes)
        self.radii = [tuple(max(ends) for ends in self.reach(f)) for f in formulas]
        self.radius = tuple(map(sum, zip(*self.radii, strict=True)))
        """Of one whole step, along each axis."""

    def reach(self, formula: Formula) -> list[tuple[int, int]]:
        """How far it reads before and after a cell, along each axis."""
        columns = zip(self.centre, *(read.offsets for read in formula.reads), strict=True)
        return [(-min(column), max(column)) for column in columns]

    def later(self, f: int) -> list[int]:
        """The radius of the rest of the step after formula `f`."""
        return [sum(r[a] for r in self.radii[f + 1 :]) for a in range(len(self.axes))]

    def reads(self, f: int) -> list[Read]:
        """With the target's old value, where an edge keeps it."""
        formula = self.formulas[f]
        own = Read(formula.target, self.centre)
        return list(dict.fromkeys(formula.reads + [own] * self._keeps(f)))

    def inputs(self, f: int) -> list[str]:
        return list(dict.fromkeys(read.array for read in self.reads(f)))

    def _keeps(self, f: int) -> bool:
        """A temporary starts each step as zeros."""
        target = self.formulas[f].target
        exists = target in self.fields or any(e.target == target for e in self.formulas[:f])
        return self.boundary == "fixed" and any(self.radii[f]) and exists

    # Text

    @property
    def header(self) -> str:
        return preamble(self.itemsize == 8) + _WRAP * (self.boundary == "periodic")

    @property
    def tail_params(self) -> str:
        """What every generated function takes last."""
        scalars = (f"{self.type} s_{name}" for name in self.scalars)
        return ", ".join([*scalars, *(f"int n{axis}" for axis in self.axes)])

    @property
    def tail_args(self) -> str:
        return ", ".join([*(f"s_{name}" for name in self.scalars), *(f"n{a}" for a in self.axes)])

    def pointers(self, prefix: str, names: Sequence[str], const: bool = True) -> str:
        return "".join(f"global {'const ' * const}{self.type} *{prefix}_{n}, " for n in names)

    def expression(self, f: int, load: Load, width: int = 1) -> str:
        def text(piece: Piece) -> str:
            if isinstance(piece, str):
                return piece
            if isinstance(piece, Read):
                return load(piece)
            value = f"s_{piece.scalar}" if isinstance(piece, Named) else self._literal(piece)
            return value if width == 1 else f"({self.type}{width})({value})"

        return "".join(map(text, self.formulas[f].pieces))

    def _literal(self, value: float) -> str:
        if self.itemsize == 8:
            return repr(value)
        return f"{np.float32(value)!s}f" if value <= np.finfo(np.float32).max.item() else "INFINITY"

    def interior(self, f: int, axes: str = "zyx") -> str:
        """The condition that a cell's neighbours are all in the grid."""
        tests = []
        for axis, (before, after) in zip(self.axes, self.reach(self.formulas[f]), strict=True):
            if axis in axes:
                tests += [f"{axis} >= {before}"] * bool(before)
                tests += [f"{axis} < n{axis} - {after}"] * bool(after)
        return " && ".join(tests) or "true"

    def cell(self, f: int, load: Load) -> str:
        """Its new value, anywhere in the grid. `load` places its reads with `coordinates`."""

        def guarded(read: Read) -> str:
            moved = [(a, plus(a, d)) for a, d in zip(self.axes, read.offsets, strict=True) if d]
            if self.boundary != "zero" or not moved:
                return load(read)
            inside = " && ".join(f"(uint)({at}) < (uint)n{axis}" for axis, at in moved)
            return f"({inside} ? {load(read)} : ({self.type})0)"

        value = self.expression(f, guarded)
        if self.boundary != "fixed" or not any(self.radii[f]):
            return value
        kept = load(Read(self.formulas[f].target, self.centre)) if self._keeps(f) else "0"
        return f"{self.interior(f)} ? {value} : {kept}"

    def coordinates(self, offsets: Sequence[int], wraps: bool) -> list[str]:
        """A tile holds its own copy of what lies across a periodic edge, so it does not wrap."""
        result = []
        for axis, offset in zip(self.axes, offsets, strict=True):
            at = plus(axis, offset)
            if self.boundary == "clamp" and offset:
                at = f"clamp({at}, 0, n{axis} - 1)"
            result.append(f"wrap({at}, n{axis})" if wraps and self.boundary == "periodic" else at)
        return result

    def index(self, coordinates: Sequence[str]) -> str:
        text = f"(long)({coordinates[0]})"
        for axis, at in zip(self.axes[1:], coordinates[1:], strict=True):
            text = f"({text} * n{axis} + {at})"
        return text

    def from_grid(self, read: Read) -> str:
        return f"in_{read.array}[{self.index(self.coordinates(read.offsets, wraps=True))}]"
