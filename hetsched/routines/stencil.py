"""`Runtime.stencil`."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from hetsched.errors import ArgumentError, UsageError
from hetsched.kernel.info import Param
from hetsched.kernel.types import DOUBLE, FLOAT, INT, Pointer, Scalar
from hetsched.memory.scalars import shown
from hetsched.routines.routine import Launcher, Problem, Routine, by_name, checked_array
from hetsched.variants.stencils.cells import arithmetic_type
from hetsched.variants.stencils.formulas import (
    MAX_LEVELS,
    Formulas,
    Lookup,
    Named,
    Past,
    Patch,
    Read,
)
from hetsched.variants.stencils.generator import StencilGenerator
from hetsched.variants.stencils.pipeline import Pipeline, checked_boundaries

MAX_AXIS = 1 << 30
_TYPES = {"f4": FLOAT, "f8": DOUBLE, "i8": Scalar("long", "i", 8)} | {
    f"{kind}{size}": Scalar("u" * (kind == "u") + name, kind, size)  # type: ignore[arg-type]
    for kind in "iu"
    for name, size in (("char", 1), ("short", 2), ("int", 4))
}
Shape = tuple[int, ...]


class Stencil(Routine):
    """Call it with `arrays` and `scalars`, by position or by name, and `steps=`."""

    def __init__(self, launcher: Launcher, formula: Any, boundary: str | Sequence[str]) -> None:
        parts = formula if isinstance(formula, list | tuple) else [formula]
        if not all(isinstance(part, str) for part in parts):
            raise UsageError(f"A formula is text, or a list of texts, not {shown(formula)}.")
        formulas = self._formulas = Formulas("\n".join(parts))
        self.rank, self.scalars = formulas.rank, formulas.scalars
        self._boundaries = kinds = checked_boundaries(boundary, self.rank)
        self.boundary = kinds[0] if len(set(kinds)) == 1 else kinds
        self.arrays, self._temporaries = formulas.arrays()
        self.written = [name for name in self.arrays if name in formulas.written]
        self._identity = repr((formulas.statements, self.boundary))
        super().__init__(launcher, f"stencil {self.arrays[0]}")

    def _problem(self, args: Sequence[Any], named: dict[str, Any]) -> Problem:
        formulas, steps = self._formulas, _checked_steps(named.pop("steps", 1))
        given = by_name("The stencil", self.arrays + self.scalars, args, named, self._temporaries)
        names = [name for name in self.arrays + self._temporaries if name in given]
        arrays = {name: checked_array(name, given[name]) for name in names}
        type, shapes = _common_type(arrays), {name: a.shape for name, a in arrays.items()}
        shape = shapes[names[0]][-self.rank :]
        slots = self._checked_shapes(shapes, shape, steps)
        if max(shape) > MAX_AXIS:
            raise ArgumentError(
                f"An axis of {max(shape):,} is over the limit of {MAX_AXIS:,} cells."
            )
        self._check_positions(given, shape)
        params = [Param(n, Pointer(type, "global"), True, n in formulas.written) for n in names]
        numbers = {True: INT, False: arithmetic_type(type, formulas)}
        params += [Param(name, numbers[name in formulas.positions]) for name in self.scalars]
        return Problem(
            params,
            [given[param.name] for param in params],
            f"{self._identity} {names} {type}{slots or ''}",
            (*shape, steps),
            math.prod(shape) * steps,
            lambda: StencilGenerator(
                Pipeline(formulas, self._boundaries, names, type, slots), shape, steps
            ),
        )

    def _least_shapes(self, name: str, grid: Shape, steps: int) -> list[Shape]:
        """One for each way in which the array is used. A leading axis of time may be longer."""
        formulas = self._formulas
        sizes = dict(zip("zyx"[-self.rank :], grid, strict=True)) | {"t": steps}
        tables = [
            tuple(
                sizes[axis] + offset * (axis == "t")
                for axis, offset in zip(*table[1:], strict=True)
            )
            for table in formulas.lookups
            if table.array == name
        ]
        if name in formulas.timed:
            return [(formulas.history(name), *grid)]
        is_grid = not tables or any(
            isinstance(p, Read) and p.array == name for p in formulas.pieces()
        )
        return [*tables, *[grid] * is_grid]

    def _checked_shapes(
        self, shapes: Mapping[str, Shape], grid: Shape, steps: int
    ) -> dict[str, int]:
        """The time levels of each grid that has them."""
        formulas, slots = self._formulas, {}
        series = {table.array for table in formulas.lookups if table.axes[0] == "t"}
        for name, shape in shapes.items():
            if len(grid) != self.rank:
                raise ArgumentError(
                    f"'{name}' has rank {len(shape)}, but the formula needs an array of "
                    f"{self.rank} dimensions."
                )
            if name in formulas.timed:
                shape = (1, *shape) if len(shape) == self.rank else shape
                slots[name] = shape[0] if shape else 0
                if slots[name] > MAX_LEVELS:
                    raise ArgumentError(
                        f"'{name}' has {shape[0]} time levels, over the limit of {MAX_LEVELS}."
                    )
            timed = name in series or name in formulas.timed
            for least in self._least_shapes(name, grid, steps):
                if (
                    len(shape) != len(least)
                    or shape[timed:] != least[timed:]
                    or shape[0] < least[0]
                ):
                    first = "each step" if name in series else "each time level, oldest first"
                    raise ArgumentError(
                        f"'{name}' has rank {len(shapes[name])} and the shape {shapes[name]}, "
                        f"but needs {least}"
                        + (f": its first axis has a slot for {first}." if timed else ".")
                    )
        return slots

    def _check_positions(self, given: Mapping[str, Any], grid: Shape) -> None:
        for patch in (s for s in self._formulas.statements if isinstance(s, Patch)):
            for axis, (at, size) in enumerate(zip(patch.at, grid, strict=True)):
                place: Any = given[at.scalar] if isinstance(at, Named) else at
                if at is None or not hasattr(type(place), "__index__"):
                    continue  # a scalar's type is checked when it is packed
                letter = "zyx"[-self.rank :][axis]
                moves = [p.offsets[axis] for p in patch.pieces if isinstance(p, Read | Past)]
                moves += [
                    d
                    for p in patch.pieces
                    if isinstance(p, Lookup)
                    for a, d in zip(p.axes, p.offsets, strict=True)
                    if a == letter
                ]
                if outside := [place + d for d in (0, *moves) if not -size <= place + d < size]:
                    raise ArgumentError(
                        f"A source or a receiver lies at {outside[0]} along axis {axis}, outside "
                        f"the grid's {size} cells."
                    )


def _common_type(arrays: Mapping[str, Any]) -> Scalar:
    first = next(iter(arrays))
    type = _TYPES.get(arrays[first].dtype.str[1:])
    for name, array in arrays.items():
        if type is None or _TYPES.get(array.dtype.str[1:]) != type:
            wanted = (
                f"the dtype of '{first}', {arrays[first].dtype}"
                if type
                else "float32, float64 or integers"
            )
            raise ArgumentError(
                f"'{name}' has the dtype {array.dtype}, but needs {wanted}. Convert it with astype."
            )
    assert type is not None
    return type


def _checked_steps(steps: Any) -> int:
    if not hasattr(type(steps), "__index__") or hasattr(steps, "__len__") or steps < 0:
        raise ArgumentError(f"steps must be a whole number, zero or more, not {shown(steps)}.")
    return operator.index(steps)
