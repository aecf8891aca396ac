"""Integer affine forms, and whether a set of them can all be non-negative."""

import math
from collections.abc import Hashable, Iterable, Mapping

Linear = Mapping[Hashable, int]
"""Coefficients by unknown, none of them zero. The key `ONE` holds the constant."""
ONE = 1
_MOST_ROWS = 2000


def constant(value: int) -> Linear:
    return {ONE: value} if value else {}


def combined(a: Linear, b: Linear, times_b: int = 1, times_a: int = 1) -> Linear:
    sums = {k: times_a * a.get(k, 0) + times_b * b.get(k, 0) for k in {**a, **b}}
    return {k: value for k, value in sums.items() if value}


def unknowns(form: Linear) -> list[Hashable]:
    return [key for key in form if key != ONE]


def less(a: Linear, b: Linear) -> Linear:
    """Non-negative where a < b."""
    return combined(combined(b, a, -1), constant(-1))


def may_hold(rows: Iterable[Linear], zeros: Iterable[Linear] = ()) -> bool:
    """False only if no integers make all `rows` non-negative and all `zeros` zero.

    Fourier-Motzkin elimination, with each row tightened to the integers as it is made.
    """
    system, equations = list(rows), list(zeros)
    while equations:
        equation = equations.pop()
        divisor = math.gcd(*(equation[key] for key in unknowns(equation)))
        if equation.get(ONE, 0) % divisor if divisor else equation:
            return False
        equation = {key: value // divisor for key, value in equation.items()}
        unit = next((key for key in unknowns(equation) if abs(equation[key]) == 1), None)
        if unit is None:
            system += [equation, combined({}, equation, -1)]
            continue
        system, equations = (
            [combined(row, equation, -row.get(unit, 0) * equation[unit]) for row in part]
            for part in (system, equations)
        )
    while (tight := _tightened(system)) is not None:
        keys = list(dict.fromkeys(key for row in tight for key in unknowns(row)))
        if not keys or len(tight) > _MOST_ROWS:
            return True
        # Eliminating an unknown with unit coefficients loses nothing, so those go first.
        key = min(
            keys, key=lambda k: (max(abs(r.get(k, 0)) for r in tight), sum(k in r for r in tight))
        )
        below, above = ([row for row in tight if row.get(key, 0) * sign > 0] for sign in (1, -1))
        system = [row for row in tight if key not in row]
        system += [combined(a, b, a[key], -b[key]) for a in below for b in above]
    return False


def _tightened(rows: Iterable[Linear]) -> list[Linear] | None:
    """None if a row is a negative constant."""
    least: dict[frozenset[tuple[Hashable, int]], Linear] = {}
    for row in rows:
        if divisor := math.gcd(*(row[key] for key in unknowns(row))):
            row = {key: value // divisor for key, value in row.items() if value // divisor}
            side = frozenset((key, row[key]) for key in unknowns(row))
            if side not in least or row.get(ONE, 0) < least[side].get(ONE, 0):
                least[side] = row
        elif row.get(ONE, 0) < 0:
            return None
    return list(least.values())
