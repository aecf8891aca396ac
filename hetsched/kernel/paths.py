"""What is known at one point of a kernel, and what is left of it where paths meet."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from hetsched.kernel import intervals, ir
from hetsched.kernel.intervals import Bounds, Formula, Span
from hetsched.kernel.types import Scalar, Type

LONG = Scalar("long", "i", 8)
NO_BUFFER = -1
"""As a position: private or local memory, or a variable of the program's."""


class Address(NamedTuple):
    position: int
    """Of its buffer among the kernel's arguments."""
    offset: Bounds
    grain: int = 0
    """The offset is a multiple of this."""

    def moved(self, by: Bounds, grain: int = 1) -> "Address":
        """`by` is a multiple of `grain`."""
        grain = math.gcd(self.grain, grain if by.constant is None else by.constant)
        return Address(self.position, intervals.add(self.offset, by), grain)


Value = Bounds | Address | None
"""None for one of which nothing is known."""
Side = tuple[Bounds, ir.Variable | None]
"""Of a comparison: its fitted bounds, and the variable that it is, if it is one."""


@dataclass(slots=True)
class State:
    values: dict[ir.Variable, Value]
    span: Span
    """The groups that can come here."""
    stored: frozenset[tuple[int, Formula, int]]
    """What every work-item that comes here has stored."""

    def copy(self) -> "State":
        return State(dict(self.values), self.span, self.stored)

    def become(self, other: "State | None") -> None:
        """With None nothing comes here, so that whatever it says is true."""
        if other is not None:
            self.values, self.span, self.stored = other.values, other.span, other.stored


def is_integer(type: Type) -> bool:
    return isinstance(type, Scalar) and type.kind != "f"


def joined(*states: State | None) -> State | None:
    result = None
    for state in states:
        if result is None or state is None:
            result = result or state
            continue
        values = {
            variable: _either(value, result.span, state.values.get(variable), state.span)
            for variable, value in result.values.items()
        }
        span = min(result.span[0], state.span[0]), max(result.span[1], state.span[1])
        result = State(values, span, result.stored & state.stored)
    return result


def _either(a: Value, a_span: Span, b: Value, b_span: Span) -> Value:
    if isinstance(a, Bounds) and isinstance(b, Bounds):
        return intervals.either(a, a_span, b, b_span)
    if isinstance(a, Address) and isinstance(b, Address) and a.position == b.position:
        offset = intervals.either(a.offset, a_span, b.offset, b_span)
        return Address(a.position, offset, math.gcd(a.grain, b.grain))
    return None


def widened(head: State, again: State) -> State | None:
    """The state at a loop's head once it takes in another round; None if it does already.

    A bound that has moved goes to the end of its type, so that a few rounds are enough.
    """
    values = dict(head.values)
    for variable, old in head.values.items():
        new, type = again.values.get(variable), variable.type
        if isinstance(old, Bounds) and isinstance(new, Bounds) and isinstance(type, Scalar):
            values[variable] = _widened(old, head.span, new, again.span, type)
        elif isinstance(old, Address) and isinstance(new, Address) and old[0] == new[0]:
            offset = _widened(old.offset, head.span, new.offset, again.span, LONG)
            values[variable] = Address(old.position, offset, math.gcd(old.grain, new.grain))
        else:
            values[variable] = None
    return None if values == head.values else State(values, head.span, head.stored)


def _widened(old: Bounds, span: Span, new: Bounds, new_span: Span, type: Scalar) -> Bounds:
    whole, new = intervals.any_value(type), new.with_stride(old.stride, new_span)
    if old == whole or (old.lo <= new.lo and new.hi <= old.hi):
        return old if old.formula == new.formula else old._replace(formula=None)
    low, high = sorted(old.stride * g for g in span)
    lo = old.lo if old.lo <= new.lo else whole.lo - low
    hi = old.hi if new.hi <= old.hi else whole.hi - high
    return (
        Bounds(old.stride, lo, hi)
        if lo <= min(new.lo, old.lo) <= max(new.hi, old.hi) <= hi
        else whole
    )


def at_most(state: State | None, small: Side, large: Side, gap: int) -> State | None:
    """A new state in which `small + gap <= large`; None if that cannot be."""
    (a, x), (b, y) = small, large
    raised = Bounds(a.stride, a.lo + gap, a.hi + gap)
    if state is None or (span := intervals.where_at_most(raised, b, state.span)) is None:
        return None
    result = State(dict(state.values), span, state.stored)
    if x is not None and (own := _bounds_of(x, a, state)):
        result.values[x] = own._replace(hi=min(own.hi, b.with_stride(own.stride, span).hi - gap))
    if y is not None and (own := _bounds_of(y, b, state)):
        result.values[y] = own._replace(lo=max(own.lo, raised.with_stride(own.stride, span).lo))
    return result


def _bounds_of(variable: ir.Variable, compared: Bounds, state: State) -> Bounds | None:
    """Those of a variable, if converting it for the comparison cannot have changed its value."""
    value, type = state.values.get(variable), variable.type
    assert isinstance(type, Scalar)
    own = intervals.any_value(type)
    own = intervals.fitted(value, type, state.span) if isinstance(value, Bounds) else own
    same = own.with_stride(compared.stride, state.span)
    return own if compared.lo <= same.lo and same.hi <= compared.hi else None
