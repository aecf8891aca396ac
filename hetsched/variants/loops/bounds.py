"""Proving, before anything runs, that a call's loops stay inside its arrays."""

import bisect
import math
from collections.abc import Iterator, Mapping

from hetsched.errors import ArgumentError
from hetsched.kernel import ir
from hetsched.kernel.affine import constant, less, may_hold
from hetsched.variants.loops.generator import LoopsGenerator
from hetsched.variants.loops.tree import Access, accesses_of
from hetsched.variants.plain_c import as_written
from hetsched.variants.printing import Printer

_LARGEST = 1 << 48


def _accesses(generator: LoopsGenerator) -> Iterator[Access]:
    yield from accesses_of(generator.reading.body)
    for nest in generator.nests:
        for total in nest.totals:  # merged even if its condition never held
            yield total.access._replace(
                loops=total.access.loops[: len(nest.hosts) + 1], guards=None
            )


def rows_needed(generator: LoopsGenerator, array: ir.Variable) -> int:
    """The least extent of its first axis."""
    own = [access for access in _accesses(generator) if access.variable is array]

    def enough(rows: int) -> bool:
        return not any(
            may_hold([*a.domain, less(constant(rows - 1), a.subscripts[0])]) for a in own
        )

    return bisect.bisect_left(range(_LARGEST), True, key=enough)


def check_bounds(generator: LoopsGenerator, given: Mapping[ir.Variable, tuple[int, ...]]) -> None:
    reading = generator.reading
    shapes = {variable: [n or 0 for n in shape] for variable, shape in reading.shapes.items()}
    for array, shape in given.items():
        row = shapes[array][1:]
        flat = not row or len(shape) == 1
        if not flat and list(shape[1:]) != row:
            declared = "".join(f"[{'' if n is None else n}]" for n in reading.shapes[array])
            raise ArgumentError(
                f"'{as_written(array.name)}' has the shape {shape}, which does not fit the bounds "
                f"that {reading.function.name} declares for it, {declared}."
            )
        shapes[array][0] = math.prod(shape) // max(math.prod(row), 1) if flat else shape[0]
    for access in _accesses(generator):
        for axis, index in enumerate(access.subscripts):
            extent = shapes[access.variable][axis]
            below = may_hold([*access.domain, less(index, {})])
            if below or may_hold([*access.domain, less(constant(extent - 1), index)]):
                name, text = (
                    as_written(access.variable.name),
                    Printer(lambda v: as_written(v.name)).text,
                )
                how = "go below 0" if below else f"reach past the {extent:,} that '{name}' has"
                raise ArgumentError(
                    f"{reading.function.where(access.line)}: {text(access.node)} does not fit the "
                    f"array's bounds: subscript {axis + 1} may {how}. Check the sizes and the "
                    "arrays."
                )
