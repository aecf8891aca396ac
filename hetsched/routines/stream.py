"""`Runtime.stream`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from hetsched.errors import ArgumentError, UsageError
from hetsched.kernel.info import Param
from hetsched.kernel.types import DOUBLE, FLOAT, INT, Pointer, Scalar
from hetsched.memory.scalars import shown
from hetsched.opencl.alignment import aligned_bytes
from hetsched.routines.routine import Launcher, Problem, Routine, by_name, checked_array
from hetsched.variants.streams.actors import MAX_SPAN, Actor, expression_of
from hetsched.variants.streams.generator import StreamGenerator
from hetsched.variants.streams.stages import stages_of

MAX_ACTORS = 32
_TYPES = {"f4": FLOAT, "f8": DOUBLE, "i4": INT, "i8": Scalar("long", "i", 8)}


class Stream(Routine):
    """A pipeline. Each actor's method returns a longer one.

    Call it with the input, an array for each `zip`, and named scalars. The Future holds a new
    NumPy array or number, or else `out=`. The last axis of an array is a row.
    """

    def __init__(self, launcher: Launcher, actors: tuple[Actor, ...] = ()) -> None:
        self._actors = actors
        super().__init__(launcher, " ".join(["stream", *(a.kind for a in actors)]))

    def map(self, expression: str, pop: int = 1) -> "Stream":
        """One item from each `x`, or from each `pop` items, `x[0]` to `x[pop - 1]`."""
        return self._then(Actor("map", expression, pop))

    def zip(self, expression: str) -> "Stream":
        """One item from each `x` and its `y` in another array, which may be a row or a column."""
        return self._then(Actor("zip", expression))

    def window(self, expression: str, size: int) -> "Stream":
        """One item from each `size` neighbours in a row, `x[0]` to `x[size - 1]`."""
        return self._then(Actor("window", expression, size))

    def transpose(self) -> "Stream":
        return self._then(Actor("transpose"))

    def reduce(self, expression: str, identity: float) -> "Stream":
        """One number. The expression of `a` and `b` must be associative and commutative."""
        return self._then(Actor("reduce", expression, identity=identity))

    def reduce_rows(self, expression: str, identity: float) -> "Stream":
        """As `reduce`, but one item for each row."""
        return self._then(Actor("reduce_rows", expression, identity=identity))

    def _then(self, actor: Actor) -> "Stream":
        if not isinstance(actor.text, str):
            raise UsageError(f"{actor.kind} takes a C expression as text, not {shown(actor.text)}.")
        if not isinstance(actor.span, numbers.Integral) or not 1 <= actor.span <= MAX_SPAN:
            raise UsageError(
                f"{actor.kind} takes 1 to {MAX_SPAN} items at once, not {actor.span!r}."
            )
        if not isinstance(actor.identity, numbers.Real):
            raise UsageError(f"An identity is a number, not {shown(actor.identity)}.")
        if len(self._actors) == MAX_ACTORS:
            raise UsageError(f"A stream has at most {MAX_ACTORS} actors. Split it in two.")
        actor = actor._replace(span=int(actor.span))
        try:
            expression_of(actor, "float")
        except UsageError as error:
            try:
                expression_of(actor, "int")  # the dtype is not known yet, and either may do
            except UsageError:
                raise error from None
        return Stream(self._launcher, (*self._actors, actor))

    def _problem(self, args: Sequence[Any], named: dict[str, Any]) -> Problem:
        actors, out = self._actors, named.pop("out", None)
        zips = sum(actor.kind == "zip" for actor in actors)
        if not actors:
            raise UsageError("The stream has no actor. Add one, as in rt.stream().map('x * x').")
        if len(args) != 1 + zips:
            raise ArgumentError(
                f"The stream takes its input and {zips} more, an array for each zip, but got "
                f"{len(args)} by position. Pass scalars by name."
            )
        names = ["input", *(f"zipped{i + 1}" for i in range(zips))]
        arrays = list(map(checked_array, names, args))
        dtype = arrays[0].dtype.newbyteorder("=")
        if (type := _TYPES.get(dtype.str[1:])) is None:
            raise ArgumentError(
                f"A stream is of float32, float64, int32 or int64, not {dtype}. Convert it with "
                "astype."
            )
        shapes = tuple(array.shape for array in arrays)
        stages = self._cached((type, shapes), lambda: stages_of(actors, type.name, shapes))
        scalars = list(dict.fromkeys(name for stage in stages for name in stage.expression.scalars))
        given, shape = by_name("The stream", scalars, (), named), stages[-1].result
        if fresh := out is None:
            out = aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
        elif checked_array("out", out).shape != shape:
            raise ArgumentError(f"out has the shape {out.shape}, but the result has {shape}.")
        identities = [actor.identity for actor in actors if actor.reduces]
        params = [Param(name, Pointer(type, "global"), True) for name in names]
        params += [Param(name, type) for name in (*scalars, *["identity"] * len(identities))]
        params.append(Param("out", Pointer(type, "global"), False, True))
        return Problem(
            params,
            [*arrays, *(given[name] for name in scalars), *identities, out],
            repr((actors, type.name, len(shapes[0]), [stage.along for stage in stages])),
            shapes[0] or (1,),
            max(math.prod(shapes[0]), 1) * bool(math.prod(shape)),
            lambda: StreamGenerator(stages, type.name, type.size, scalars),
            lambda: out[()] if fresh and not shape else out,
        )
