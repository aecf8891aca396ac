"""A pipeline at one input shape, cut into the segments that each become a kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.errors import ArgumentError
from hetsched.variants.streams.actors import Actor, Expression, expression_of

_MOST_REPEATS = 16
"""Fusing an actor into one that peeks repeats its work; so often at most."""

Extent = tuple[int, ...]


class Stage(NamedTuple):
    number: int
    actor: Actor
    expression: Expression
    source: Extent
    result: Extent
    operand: int = 0
    """For a zip, the position of the other array among the call's arguments."""
    along: tuple[bool, bool] = (True, True)
    """Whether that array differs between rows, and along a row."""

    @property
    def pointwise(self) -> bool:
        return self.actor.kind in ("map", "zip") and self.actor.span == 1


def rows_and_columns(shape: Extent) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def stages_of(actors: Sequence[Actor], type: str, shapes: Sequence[Extent]) -> list[Stage]:
    """`shapes` are those of the input, and of each zip's other array."""
    stages, shape, operand = list[Stage](), shapes[0], 0
    for number, actor in enumerate(actors):
        where, columns = f"Actor {number + 1}, {actor.kind},", rows_and_columns(shape)[1]
        result, along = shape, (True, True)
        if actor.kind == "zip":
            other = shapes[operand := operand + 1]
            ways = {
                (*shape[:-1], 1): (True, False),
                (1, columns): (False, True),
                (columns,): (False, True),
                shape: along,
            }
            if other not in ways:
                raise ArgumentError(
                    f"{where} meets a stream of shape {shape}, so its array needs that shape, "
                    f"{(columns,)} or {(*shape[:-1], 1)}, not {other}."
                )
            along = ways[other]
        elif actor.kind == "transpose":
            if len(shape) != 2:
                raise ArgumentError(f"{where} needs a stream of two dimensions, not {shape}.")
            result = shape[::-1]
        elif actor.reduces:
            result = shape[:-1] if actor.kind == "reduce_rows" else ()
        elif columns % actor.pops:
            raise ArgumentError(
                f"{where} pops {actor.pops} items, which does not divide a row of {columns}."
            )
        elif actor.span > 1:
            length = (
                columns // actor.span if actor.kind == "map" else max(columns - actor.span + 1, 0)
            )
            result = (*shape[:-1], length)
        stages.append(
            Stage(number, actor, expression_of(actor, type), shape, result, operand, along)
        )
        shape = result
    return stages


@dataclass
class Segment:
    """Stages that fire together, and perhaps a reduction of each row of their result."""

    source: Extent
    stages: list[Stage] = field(default_factory=list)
    reduction: Stage | None = None
    reads_apart: int = 1
    writes_apart: int = 1
    """Above 1, a row holds the first item of every firing, then the second, and so on."""

    @property
    def result(self) -> Extent:
        return self.stages[-1].result if self.stages else self.source

    @property
    def is_flat(self) -> bool:
        """Whether it can take its stream as one row."""
        whole = self.reduction is None or self.reduction.actor.kind == "reduce"
        plain = all(stage.pointwise and all(stage.along) for stage in self.stages)
        return whole and plain and self.writes_apart == 1

    def grid(self, shape: Extent) -> tuple[int, int]:
        return (1, math.prod(shape)) if self.is_flat else rows_and_columns(shape)

    @property
    def window(self) -> int | None:
        """The position of the last window, if only pointwise stages follow it."""
        others = [i for i, stage in enumerate(self.stages) if not stage.pointwise]
        return others[-1] if others and self.stages[others[-1]].actor.kind == "window" else None

    @property
    def repeats(self) -> int:
        return math.prod(len(stage.expression.items) for stage in self.stages)


def segments_of(
    stages: Sequence[Stage], fused: bool, restructured: bool, staged: bool
) -> list[Segment]:
    segments = [Segment(stages[0].source)]
    for stage in stages:
        last = segments[-1]
        apart = stage.actor.pops if restructured else 1
        repeated = last.repeats > 1 and last.repeats * len(stage.expression.items) > _MOST_REPEATS
        after_tile = staged and last.window is not None and not stage.pointwise
        if last.reduction or (last.stages and (not fused or repeated or after_tile)):
            segments.append(last := Segment(stage.source))
        if apart > 1:
            last.writes_apart = apart
            segments.append(last := Segment(stage.source, reads_apart=apart))
        if not stage.actor.reduces:
            last.stages.append(stage)
            continue
        last.reduction = stage
        if stage.actor.kind == "reduce" and len(stage.source) > 1 and not last.is_flat:
            segments.append(Segment(stage.source[:-1], reduction=stage))
    return segments
