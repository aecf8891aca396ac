"""A function's loops and statements, with every access as an affine form.

The unknown of a loop is its `ir.Loop`, and counts its rounds from zero.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.kernel.loops import uncast
from hetsched.variants.loops.affine import ONE, Linear, combined, constant, may_hold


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
        return self.flat.get(loop.node, 0)


@dataclass(eq=False)
class Statement:
    """Anything but a loop. An `if` is one statement, whatever it holds."""

    node: ir.Node
    accesses: list[Access]
    line: int


@dataclass(eq=False)
class Loop:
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

    def depends_on(self, other: "Loop") -> bool:
        """Whether its bounds do."""
        return other.node is not self.node and any(
            other.node in f for f in (self.first, *self.limits)
        )

    def most_rounds(self, ranges: Mapping[object, tuple[int, int]]) -> int:
        """Given the first and last round of each outer loop."""
        return max(
            0,
            min(
                sum(
                    c if key == ONE else max(c * end for end in ranges[key])
                    for key, c in limit.items()
                    if key is not self.node
                )
                // -limit[self.node]
                + 1
                for limit in self.limits
            ),
        )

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


def privatise(body: Sequence[Item], own: list[ir.Variable]) -> None:
    """Move each scalar into the loops whose every round sets it before it is read."""
    for variable in list(own):
        users = _users(body, variable)
        if all(isinstance(user, Loop) and _self_contained(user.body, variable) for user in users):
            own.remove(variable)
            for user in users:
                assert isinstance(user, Loop)
                user.own.append(variable)
    for item in body:
        if isinstance(item, Loop):
            privatise(item.body, item.own)


def _users(body: Sequence[Item], variable: ir.Variable) -> list[Item]:
    return [item for item in body if any(a.variable is variable for a in item.accesses)]


def _self_contained(body: Sequence[Item], variable: ir.Variable) -> bool:
    for user in _users(body, variable):
        if isinstance(user, Statement):
            node = user.node
            once = sum(access.variable is variable for access in user.accesses) == 1
            return (
                once
                and isinstance(node, ir.Assign)
                and getattr(uncast(node.target), "variable", None) is variable
            )
        if not _self_contained(user.body, variable):
            return False
    return True
