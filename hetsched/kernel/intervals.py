"""Bounds on an integer over a whole launch, as a function of one work-group index.

`Bounds(stride, lo, hi)` says that in the work-groups with index `g` along one dimension, the value
lies between `stride * g + lo` and `stride * g + hi`. That is so only modulo the range of its type,
as sums and products wrap, until `fitted` has shown that it does not.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from hetsched.kernel.types import Scalar

Number = int | Fraction
Span = tuple[int, int]
"""The first and the last `g` for which something holds."""
Formula = tuple[int, ...]
"""The factors of the three global ids, and a constant."""


class Bounds(NamedTuple):
    stride: Number
    lo: Number
    hi: Number
    formula: Formula | None = None
    """Its exact value, if that is known."""

    @property
    def constant(self) -> int | None:
        return int(self.lo) if not self.stride and self.lo == self.hi else None

    def with_stride(self, stride: Number, span: Span) -> "Bounds":
        """The same values, said with another stride, and so more loosely."""
        if stride == self.stride:
            return self
        low, high = sorted((self.stride - stride) * g for g in span)
        return Bounds(stride, self.lo + low, self.hi + high, self.formula)

    def extremes(self, span: Span) -> tuple[int, int]:
        flat = self.with_stride(0, span)
        return math.ceil(flat.lo), math.floor(flat.hi)


def exactly(value: int) -> Bounds:
    return Bounds(0, value, value, (0, 0, 0, value))


def between(lo: int, hi: int) -> Bounds:
    return exactly(lo) if lo == hi else Bounds(0, lo, hi)


def any_value(type: Scalar) -> Bounds:
    bits = 1 if type.kind == "b" else 8 * type.size
    lo = -(1 << bits - 1) if type.kind == "i" else 0
    return Bounds(0, lo, lo + (1 << bits) - 1)


def fitted(value: Bounds, type: Scalar, span: Span) -> Bounds:
    """Bounds that hold as they stand."""
    whole, (lo, hi) = any_value(type), value.extremes(span)
    if whole.lo <= lo and hi <= whole.hi:
        return value
    if lo == hi:
        return exactly(int((lo - whole.lo) % (whole.hi - whole.lo + 1) + whole.lo))
    return whole


def add(a: Bounds, b: Bounds) -> Bounds:
    formula = a.formula and b.formula and tuple(map(sum, zip(a.formula, b.formula, strict=True)))
    return Bounds(a.stride + b.stride, a.lo + b.lo, a.hi + b.hi, formula)


def scale(a: Bounds, factor: int) -> Bounds:
    lo, hi = sorted((a.lo * factor, a.hi * factor))
    return Bounds(a.stride * factor, lo, hi, a.formula and tuple(x * factor for x in a.formula))


def multiply(a: Bounds, b: Bounds, span: Span) -> Bounds:
    if a.constant is not None:
        return scale(b, a.constant)
    if b.constant is not None:
        return scale(a, b.constant)
    corners = [x * y for x in a.extremes(span) for y in b.extremes(span)]
    return between(min(corners), max(corners))


def either(a: Bounds, a_span: Span, b: Bounds, b_span: Span) -> Bounds:
    """Bounds for a value that is `a` in some groups and `b` in some."""
    if a == b:
        return a
    options = []
    for stride in dict.fromkeys((a.stride, b.stride)):
        x, y = a.with_stride(stride, a_span), b.with_stride(stride, b_span)
        options.append(Bounds(stride, min(x.lo, y.lo), max(x.hi, y.hi)))
    return min(options, key=lambda bounds: bounds.hi - bounds.lo)


# The rest take fitted bounds, and return None where they can say nothing.


def divide(a: Bounds, b: Bounds, span: Span) -> Bounds | None:
    (lo, hi), (least, most) = a.extremes(span), b.extremes(span)
    if lo < 0 or least <= 0:
        return None
    if least < most:
        return between(lo // most, hi // least)
    if lo == hi:
        return exactly(lo // least)
    if not a.stride % least:
        return Bounds(a.stride // least, a.lo // least, a.hi // least)
    return Bounds(
        Fraction(a.stride, least), Fraction(a.lo - least + 1, least), Fraction(a.hi, least)
    )


def remainder(a: Bounds, b: Bounds, span: Span) -> Bounds | None:
    (lo, hi), (least, most) = a.extremes(span), b.extremes(span)
    if lo < 0 or least <= 0:
        return None
    if hi < least:
        return a
    return exactly(lo % least) if (lo, least) == (hi, most) else between(0, most - 1)


def bitwise(op: str, a: Bounds, b: Bounds, span: Span) -> Bounds | None:
    tops = [hi for lo, hi in (a.extremes(span), b.extremes(span)) if lo >= 0]
    if op == "&":
        return between(0, min(tops)) if tops else None
    return between(0, (1 << max(tops).bit_length()) - 1) if len(tops) == 2 else None


def least(a: Bounds, b: Bounds, span: Span) -> Bounds:
    stride = a.stride or b.stride
    x, y = a.with_stride(stride, span), b.with_stride(stride, span)
    if x.hi <= y.lo or y.hi <= x.lo:
        return a if x.hi <= y.lo else b
    # It is `b` only in the groups in which `a` can be the larger, and the other way round.
    spans = [where_at_most(x, y, span) for x, y in ((a, b), (b, a))]
    if spans[0] is None or spans[1] is None:
        return b if spans[0] is None else a
    both = either(a, spans[0], b, spans[1])
    if not both.stride:
        return Bounds(0, both.lo, min(a.extremes(span)[1], b.extremes(span)[1]))
    return both


def greatest(a: Bounds, b: Bounds, span: Span) -> Bounds:
    return scale(least(scale(a, -1), scale(b, -1), span), -1)


def where_at_most(a: Bounds, b: Bounds, span: Span) -> Span | None:
    """The groups in which `a <= b` can hold; None if there are none."""
    (first, last), stride, room = span, a.stride - b.stride, b.hi - a.lo
    if stride > 0:
        last = min(last, room // stride)
    elif stride < 0:
        first = max(first, -(room // -stride))
    elif room < 0:
        return None
    return (first, last) if first <= last else None
