"""`Runtime.stencil`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from hetsched.errors import ArgumentError, UsageError
from hetsched.kernel.info import Param
from hetsched.kernel.types import DOUBLE, FLOAT, Pointer
from hetsched.memory.scalars import shown
from hetsched.routines.routine import Launcher, Problem, Routine, by_name, checked_array
from hetsched.variants.stencils.generator import StencilGenerator
from hetsched.variants.stencils.parsing import parse
from hetsched.variants.stencils.pipeline import (
    Pipeline,
    array_names,
    checked_boundary,
    scalar_names,
)

MAX_AXIS = 1 << 30


class Stencil(Routine):
    """Call it with `arrays` and `scalars`, by position or by name, and `steps=`."""

    def __init__(self, launcher: Launcher, formula: Any, boundary: str) -> None:
        parts = formula if isinstance(formula, list | tuple) else [formula]
        if not all(isinstance(part, str) for part in parts):
            raise UsageError(f"A formula is text, or a list of texts, not {shown(formula)}.")
        self._formulas = parse("\n".join(parts))
        self.boundary = checked_boundary(boundary)
        self.rank = self._formulas[0].rank
        self.arrays, self._temporaries = array_names(self._formulas)
        self.written = [n for n in self.arrays if any(f.target == n for f in self._formulas)]
        self.scalars = scalar_names(self._formulas)
        self._identity = repr((self._formulas, boundary))
        super().__init__(launcher, f"stencil {self.arrays[0]}")

    def _problem(self, args: Sequence[Any], named: dict[str, Any]) -> Problem:
        steps = _checked_steps(named.pop("steps", 1))
        given = by_name("The stencil", self.arrays + self.scalars, args, named, self._temporaries)
        names = [name for name in self.arrays + self._temporaries if name in given]
        first = checked_array(names[0], given[names[0]])
        shape, size = first.shape, first.dtype.itemsize
        for name in names:
            array = checked_array(name, given[name])
            if len(array.shape) != self.rank:
                raise ArgumentError(
                    f"'{name}' has rank {len(array.shape)}, but the formula needs an array of "
                    f"{self.rank} dimensions."
                )
            if array.dtype.kind != "f" or size not in (4, 8) or array.dtype.itemsize != size:
                wanted = "float32 or float64" if array is first else f"the dtype of '{names[0]}'"
                raise ArgumentError(
                    f"'{name}' has the dtype {array.dtype}, but needs {wanted}. Convert it with "
                    "astype."
                )
            if array.shape != shape:
                raise ArgumentError(
                    f"'{name}' has the shape {array.shape}, but needs that of '{names[0]}', "
                    f"{shape}."
                )
        if max(shape) > MAX_AXIS:
            raise ArgumentError(
                f"An axis of {max(shape):,} is over the limit of {MAX_AXIS:,} cells."
            )
        type, targets = FLOAT if size == 4 else DOUBLE, {f.target for f in self._formulas}
        params = [Param(n, Pointer(type, "global"), True, n in targets) for n in names]
        params += [Param(name, type) for name in self.scalars]
        return Problem(
            params,
            [given[param.name] for param in params],
            f"{self._identity} {names} {type}",
            (*shape, steps),
            math.prod(shape) * steps,
            lambda: StencilGenerator(
                Pipeline(self._formulas, self.boundary, names, size), shape, steps
            ),
        )


def _checked_steps(steps: Any) -> int:
    if not hasattr(type(steps), "__index__") or hasattr(steps, "__len__") or steps < 0:
        raise ArgumentError(f"steps must be a whole number, zero or more, not {shown(steps)}.")
    return operator.index(steps)
