"""`Runtime.loops`."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetsched.errors import VariantError
from hetsched.kernel import ir
from hetsched.kernel.info import Param
from hetsched.kernel.source import Source
from hetsched.kernel.types import Pointer, Scalar
from hetsched.memory.dtypes import scalar_dtype
from hetsched.memory.scalars import packer, struct_code
from hetsched.routines.routine import Launcher, Problem, Routine, by_name, checked_array
from hetsched.variants.loops.bounds import check_bounds, rows_needed
from hetsched.variants.loops.function import CFunction, element_of
from hetsched.variants.loops.generator import LoopsGenerator
from hetsched.variants.loops.reading import subscripts_of
from hetsched.variants.plain_c import as_written

_SAMPLE = 24


class Loops(Routine):
    """Call it with the C function's arguments. The Future holds what the function returns."""

    def __init__(self, launcher: Launcher, source: Source, name: str | None) -> None:
        function = self._function = CFunction(source, name)
        nodes = [node for statement in function.body for node in statement.walk()]
        self._sizes = _sizes(function, nodes)
        self._generator = functools.lru_cache(32)(
            lambda values: LoopsGenerator(function, dict(zip(self._sizes, values, strict=True)))
        )
        self._refuse_early()
        targets = (n.target for n in nodes if isinstance(n, ir.Assign))
        places = (subscripts_of(target) for target in targets if isinstance(target, ir.Deref))
        written = {place[0] for place in places if place}
        self._params = [
            Param(as_written(p.name), Pointer(element_of(p.type), "global"), True, p in written)
            if p in function.extents
            else Param(as_written(p.name), p.type)
            for p in function.params
        ]
        self.written = [param.name for param in self._params if param.written]
        super().__init__(launcher, as_written(function.name))

    def _refuse_early(self) -> None:
        """Each call is proved at its own sizes. This refuses what fails at every sample."""
        errors, count = [], len(self._sizes)
        samples = [[_SAMPLE] * count]
        samples += [[_SAMPLE * (1 + 40 * (i == j)) for j in range(count)] for i in range(count)]
        samples += [[_SAMPLE * (1 + 40 * (i != j)) for j in range(count)] for i in range(count)]
        for sample in samples[:16]:
            try:
                if self._generator(tuple(sample)).work:
                    return
            except VariantError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _values(self, given: dict[str, Any]) -> tuple[int, ...]:
        values = []
        for size in self._sizes:
            assert isinstance(size.type, Scalar)
            name = as_written(size.name)
            packed = packer(size.type, f"{self.name}'s argument '{name}'")(given[name])
            values.append(struct.unpack(struct_code(size.type), packed)[0])
        return tuple(values)

    def _problem(self, args: Sequence[Any], named: dict[str, Any]) -> Problem:
        function, params = self._function, list(self._params)
        given = by_name(self.name, [param.name for param in params], args, named)
        values, passed = self._values(given), [given[param.name] for param in params]
        generator = self._generator(values)
        shapes = {
            array: checked_array(as_written(array.name), given[as_written(array.name)]).shape
            for array in function.extents
        }
        self._cached((generator, *shapes.values()), lambda: check_bounds(generator, shapes))
        outcome = None
        if function.result is not None:
            assert isinstance(function.result.type, Scalar)
            params.append(Param("result", Pointer(function.result.type, "global"), False, True))
            passed.append(result := np.zeros(1, scalar_dtype(function.result.type)))
            outcome = functools.partial(result.__getitem__, 0)
        return Problem(
            params,
            passed,
            function.digest,
            values,
            generator.work,
            lambda: generator,
            outcome,
            function.doubles,
            tuple(as_written(size.name) for size in self._sizes),
        )

    def _missing_arrays(self, given: dict[str, Any]) -> dict[str, tuple[list[int], np.dtype]]:
        """The shape and dtype of each array that is not given."""
        names = [param.name for param in self._params]
        by_name(self.name, [p.name for p in self._params if not p.is_memory], (), given, names)
        generator, found = self._generator(self._values(given)), {}
        for array in self._function.extents:
            first, *rest = generator.reading.shapes[array]
            element = element_of(array.type)
            if as_written(array.name) not in given and isinstance(element, Scalar):
                shape = [max(first or 0, rows_needed(generator, array)), *(n or 0 for n in rest)]
                found[as_written(array.name)] = shape, scalar_dtype(element)
        return found

    def _nests(self, given: dict[str, Any]) -> list[dict[str, object]]:
        return self._generator(self._values(given)).describe()


def _sizes(function: CFunction, nodes: Sequence[ir.Node]) -> list[ir.Variable]:
    """The integer parameters that may reach a bound, a subscript or a condition."""
    parts: list[ir.Node | None] = [e for extents in function.extents.values() for e in extents]
    for node in nodes:
        match node:
            case ir.Loop():
                parts += [node.start, node.condition, node.step]
            case ir.Deref(pointer=part) | ir.If(condition=part) | ir.Select(condition=part):
                parts.append(part)
            case ir.Declare() if getattr(node.variable.type, "kind", "f") != "f":
                parts.append(node.value)
    used = {n.variable for part in parts if part for n in part.walk() if isinstance(n, ir.Ref)}
    return [p for p in function.params if p in used and getattr(p.type, "kind", "f") != "f"]
