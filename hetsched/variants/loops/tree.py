"""A function's loops and statements, with every access as an affine form.

The unknown of a loop is its `ir.Loop`, and counts its rounds from zero.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.kernel.affine import ONE, Linear, combined, constant, may_hold

ONCE = "(once)"
_SAMPLED_ROUNDS, _SAMPLED_DEPTH = 4, 4
"""Enough for triangles and tetrahedra. The cost is their power."""


class Access(NamedTuple):
    """Of an array's element, or of a scalar variable, which has no subscripts."""

    node: ir.Expr
    variable: ir.Variable
    written: bool
    subscripts: tuple[Linear, ...]
    flat: Linear
    loops: tuple["Loop", ...]
    guards: tuple[Linear, ...] | None
    """What is known of the conditions that it stands under. None if there are none."""
    line: int

    @property
    def domain(self) -> list[Linear]:
        return [*domain_of(self.loops), *(self.guards or ())]

    def stride(self, loop: "Loop") -> int:
        """For one round of that loop, with the other counters held still."""
        flat = self.flat
        for inner in reversed(self.loops):
            if inner.node is loop.node:
                break
            if (moved := flat.get(inner.node, 0)) and not moved % inner.step:
                flat = combined(flat, inner.first, -moved // inner.step)
        return flat.get(loop.node, 0)


@dataclass(eq=False)
class Statement:
    """Anything but a loop. An `if` on data is one statement, whatever it holds."""

    node: ir.Node
    accesses: list[Access]
    line: int


@dataclass(eq=False)
class Loop:
    """An `if` on counters is one too: it has one round or none, and its counter is `ONCE`."""

    node: ir.Loop
    counter: ir.Variable
    start: ir.Expr
    first: Linear
    step: int
    limits: list[Linear]
    """Each is non-negative, and falls with the rounds."""
    body: list["Item"] = field(default_factory=list)
    own: list[ir.Variable] = field(default_factory=list)
    """Variables of which each round has its own."""

    @property
    def line(self) -> int:
        return self.node.line

    @property
    def accesses(self) -> list[Access]:
        return accesses_of(self.body)

    @property
    def is_condition(self) -> bool:
        return self.counter.name == ONCE

    def depends_on(self, other: "Loop") -> bool:
        """Whether its bounds do."""
        return other.node is not self.node and any(
            other.node in f for f in (self.first, *self.limits)
        )

    def most_rounds(self, ranges: Mapping[object, tuple[int, int]]) -> int:
        """Given the first and last round of each outer loop."""
        rests = (
            ({k: c for k, c in row.items() if k is not self.node}, -row[self.node])
            for row in self.limits
        )
        return max(0, min(extreme(rest, ranges, max) // fall + 1 for rest, fall in rests))

    def may_be_empty(self, outer: Sequence["Loop"]) -> bool:
        at_first = ({k: c for k, c in limit.items() if k is not self.node} for limit in self.limits)
        return any(
            may_hold([*domain_of(outer), combined(constant(-1), row, -1)]) for row in at_first
        )


Item = Loop | Statement


def domain_of(loops: Sequence[Loop]) -> list[Linear]:
    rows: list[Linear] = [{loop.node: 1} for loop in loops]
    return rows + [limit for loop in loops for limit in loop.limits]


def ranges_of(
    loops: Sequence[Loop], fixed: Mapping[object, tuple[int, int]] | None = None
) -> dict[object, tuple[int, int]]:
    """Outer loops come first."""
    ranges = dict(fixed or {})
    for loop in loops:
        if loop.node not in ranges:
            ranges[loop.node] = (0, loop.most_rounds(ranges) - 1)
    return ranges


def accesses_of(items: Sequence[Item]) -> list[Access]:
    return [access for item in items for access in item.accesses]


def loops_in(items: Sequence[Item]) -> Iterator[Loop]:
    for item in items:
        if isinstance(item, Loop):
            yield item
            yield from loops_in(item.body)


def shared_accesses(loop: Loop) -> list[Access]:
    """Those that two of its rounds could have in common."""
    private = {variable for inner in loops_in([loop]) for variable in inner.own}
    return [access for access in loop.accesses if access.variable not in private]


def extreme(
    form: Linear, ranges: Mapping[object, tuple[int, int]], pick: Callable[..., int]
) -> int:
    """Its `min` or `max` over a box of rounds."""
    return sum(c if key == ONE else pick(c * end for end in ranges[key]) for key, c in form.items())


def runs_of(loops: Sequence[Loop]) -> float:
    """About how often the body of these nested loops runs, from a few rounds of each."""

    def below(depth: int, fixed: dict[object, tuple[int, int]]) -> float:
        if depth == len(loops):
            return 1.0
        loop = loops[depth]
        rounds = loop.most_rounds(fixed)
        varies = any(inner.depends_on(loop) for inner in loops[depth + 1 :])
        count = min(rounds, _SAMPLED_ROUNDS if varies and depth < _SAMPLED_DEPTH else 1)
        samples = [(2 * i + 1) * rounds // (2 * count) for i in range(count)]
        return (
            sum(below(depth + 1, fixed | {loop.node: (r, r)}) for r in samples)
            * rounds
            / max(count, 1)
        )

    return below(0, {})
