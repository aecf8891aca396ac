"""Integer expressions of a work-item, and whether two work-items can make them equal."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hetsched.kernel.affine import ONE, Linear, combined, constant, less, may_hold, unknowns

_SAMPLES = (4, 64)
"""An unknown that multiplies or divides an id is tried at these values. They stand for the
strides and group sizes that such code is written for: powers of two, small and large."""
_NEAR = (63, 7, 7)
"""How far apart, in each dimension, two work-items can be and still run in step on some GPU."""
_LEAST_WIDTH = 4
"""A smaller factor is more likely that of pairs or triples than a row's length."""
_MOST_CASES = 32
"""Of the conditions' alternatives. Further conditions are left out, which only finds more."""
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


@dataclass(frozen=True, eq=False)
class Atom:
    varies: bool
    """Between the work-items of a group."""
    counts: bool = False
    """It is an id or a number of rounds, and so at least zero."""


class Op(NamedTuple):
    op: str
    left: "Term"
    right: "Term"


Term = int | Atom | Op
IDS = tuple(Atom(True, True) for _ in range(3))
SIZES = tuple(Atom(False) for _ in range(3))


class Place(NamedTuple):
    """So many bytes, which a work-item touches if all the conditions hold."""

    offset: Term
    size: int
    conditions: tuple[Term, ...]


def atoms(term: Term) -> Iterator[Atom]:
    if isinstance(term, Op):
        yield from atoms(term.left)
        yield from atoms(term.right)
    elif isinstance(term, Atom):
        yield term


def varies(term: Term) -> bool:
    return any(atom.varies for atom in atoms(term))


def neighbours_meet(a: Place, b: Place, dimensions: Sequence[int], in_one_row: bool) -> bool:
    """Whether two work-items that are near each other can touch one byte, one through each place.

    `in_one_row` looks only at those that lie side by side along one dimension.
    """
    terms = (a.offset, b.offset, *a.conditions, *b.conditions)
    sampled = {atom for term in terms for atom in _factors(term)}
    for sample in _SAMPLES if sampled else _SAMPLES[:1]:
        system = _System(dict.fromkeys(sampled, sample))
        x, y = (system.offset(place.offset, who) for who, place in enumerate((a, b)))
        gap = combined(x, y, -1)
        overlap = [less(gap, constant(b.size)), less(constant(-a.size), gap)]
        # An equation keeps what is known of divisibility.
        is_aligned = a.size == b.size and not any(c % a.size for c in gap.values())
        cases: list[list[Linear]] = [[]]
        for who, place in enumerate((a, b)):
            for condition in place.conditions:
                own = system.cases(condition, True, who)
                if len(cases) * len(own) <= _MOST_CASES:
                    cases = [p + q for p in cases for q in own]
        for apart, case in itertools.product(system.apart(dimensions, in_one_row), cases):
            if may_hold([*system.rows, *apart, *case, *overlap], [gap] * is_aligned):
                return True
    return False


def _counts(unknown: Hashable) -> bool:
    return isinstance(unknown, tuple) and getattr(unknown[0], "counts", False)


def _factors(term: Term) -> Iterator[Atom]:
    """The unknowns without whose values it is not affine."""
    if not isinstance(term, Op):
        return
    sides = [list(atoms(term.left)), list(atoms(term.right))]
    moves = [any(atom.varies or atom.counts for atom in side) for side in sides]
    if term.op == "*" and any(moves) and not all(moves):
        yield from sides[moves.index(False)] if all(sides) else ()
    elif term.op in ("/", "%", "<<", ">>", "&") and moves == [True, False]:
        yield from sides[1]
    yield from _factors(term.left)
    yield from _factors(term.right)


class _System:
    """Terms as affine forms, for the work-items 0 and 1."""

    def __init__(self, samples: dict[Atom, int]) -> None:
        self.rows: list[Linear] = []
        self._samples = samples

    def apart(self, dimensions: Sequence[int], in_one_row: bool) -> list[list[Linear]]:
        """The ways in which the two can be different work-items."""
        gaps = {d: combined(self._form(IDS[d], 0), self._form(IDS[d], 1), -1) for d in dimensions}
        for d, who in itertools.product(dimensions, (0, 1)):
            self.rows.append(less(self._form(IDS[d], who), self._form(SIZES[d], who)))
        return [
            [
                combined(constant(-1), gaps[d], sign),
                *(
                    combined(constant(int(e == d) if in_one_row else _NEAR[e]), gaps[e], side)
                    for e, side in itertools.product(dimensions, (1, -1))
                ),
            ]
            for d, sign in itertools.product(dimensions, (1, -1))
        ]

    def offset(self, term: Term, who: int) -> Linear:
        """In `row * width + x`, x is taken to be less than the width."""
        form = self._form(term, who)
        rows = [abs(c) for key, c in form.items() if _counts(key)]
        for id in (id for id in IDS if (id, who) in form):
            widths = (pitch // abs(form[id, who]) for pitch in rows)
            if width := min((n for n in widths if n >= _LEAST_WIDTH), default=0):
                self.rows.append(less({(id, who): 1}, constant(width)))
        return form

    def cases(self, test: Term, holds: bool, who: int) -> list[list[Linear]]:
        """Alternatives, each of forms that are all at least zero."""
        if not isinstance(test, Op) or test.op not in (*_OPPOSITE, "&&", "||"):
            test = Op("!=", test, 0)
        if test.op in ("&&", "||"):
            a, b = self.cases(test.left, holds, who), self.cases(test.right, holds, who)
            found = [p + q for p in a for q in b] if (test.op == "&&") == holds else a + b
            return found if len(found) <= _MOST_CASES else [[]]
        if (
            test.right == 0
            and test.op == "=="
            and getattr(test.left, "op", "") in ("&&", "||", *_OPPOSITE)
        ):
            return self.cases(test.left, not holds, who)
        x, y = self._form(test.left, who), self._form(test.right, who)
        if not unknowns(combined(x, y, -1)) and self._samples.keys() & set(atoms(test)):
            return [[]]  # it would hold for some other sample
        at_most, at_least = combined(y, x, -1), combined(x, y, -1)
        return {
            "<": [[less(x, y)]],
            "<=": [[at_most]],
            ">": [[less(y, x)]],
            ">=": [[at_least]],
            "==": [[at_most, at_least]],
            "!=": [[less(x, y)], [less(y, x)]],
        }[test.op if holds else _OPPOSITE[test.op]]

    def _form(self, term: Term, who: int) -> Linear:
        if isinstance(term, int):
            return constant(term)
        if term in self._samples:
            return constant(self._samples[term])
        own: Linear = {(term, who * varies(term)): 1}
        if isinstance(term, Atom):
            self.rows += [own] * term.counts
            return own
        op, x, y = term.op, self._form(term.left, who), self._form(term.right, who)
        if op in ("+", "-"):
            return combined(x, y, int(f"{op}1"))
        if op in ("*", "&") and not unknowns(x):
            x, y = y, x
        if unknowns(y):
            return own
        by = y.get(ONE, 0)
        if op == "*" or (op == "<<" and 0 <= by < 64):
            return combined({}, x, by if op == "*" else 1 << by)
        if op == "&" and by >= 0 and not by & (by + 1):
            op, by = "%", by + 1
        elif op == ">>" and 0 <= by < 64:
            op, by = "/", 1 << by
        if op not in ("/", "%") or by <= 0:
            return own
        key: Hashable = (frozenset(x.items()), by)
        quotient = {key: 1} if unknowns(x) else constant(x.get(ONE, 0) // by)
        rest = combined(x, quotient, -by)
        self.rows += [rest, less(rest, constant(by))]
        return quotient if op == "/" else rest
