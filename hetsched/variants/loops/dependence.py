"""Which rounds of a loop may touch the same memory, and which such cases are reductions."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from hetsched.kernel import ir
from hetsched.kernel.affine import ONE, Linear, combined, constant, less, may_hold
from hetsched.kernel.loops import uncast
from hetsched.variants.loops.tree import (
    Access,
    Item,
    Loop,
    Statement,
    domain_of,
    loops_in,
    shared_accesses,
)
from hetsched.variants.plain_c import math_name
from hetsched.variants.printing import Printer

_MIRRORED = {"<": ">", "<=": ">", ">": "<", ">=": "<"}
_MOST_SKEW = 8
"""It is one more than how far a round reaches ahead in the row before."""


class Reduction(NamedTuple):
    access: Access
    op: str
    """`+` or `*`; `min` or `max`, by a comparison that no NaN passes; `fmin` or `fmax`."""
    mentions: tuple[ir.Node, ...]


def dependence(
    loop: Loop,
    earlier: Sequence[Access],
    later: Sequence[Access],
    same: Collection[Loop],
    not_after: Linear | None = None,
) -> tuple[Access, Access] | None:
    """A pair that may meet, the second in a later round of `loop` and the same one of `same`.

    With `not_after`, only a pair in which that form is no greater for the second.
    """
    common = {ONE, *(other.node for other in same)}

    def second(form: Linear) -> Linear:
        return {key if key in common else (key, 2): value for key, value in form.items()}

    order, tried = [less({loop.node: 1}, second({loop.node: 1}))], set()
    order += [combined(not_after, second(not_after), -1)] if not_after else []
    for a in earlier:
        for b in later:
            if (
                a.variable is b.variable
                and (a.written or b.written)
                and (a.node, b.node) not in tried
            ):
                tried.add((a.node, b.node))
                pairs = zip(a.subscripts, b.subscripts, strict=True)
                equal = [combined(p, second(q), -1) for p, q in pairs]
                if may_hold([*order, *a.domain, *map(second, b.domain)], equal):
                    return a, b
    return None


def pivot_of(loop: Loop, outer: Sequence[Loop]) -> Loop | None:
    """An outer loop at whose counter's value all the dependences meet, as in Floyd-Warshall."""
    shared, own = shared_accesses(loop), combined(loop.first, {loop.node: 1})
    if loop.step != 1 or loop.is_condition or not dependence(loop, shared, shared, outer):
        return None
    for other in outer:
        at = combined(other.first, {other.node: 1}, other.step)
        round = combined(at, loop.first, -1)
        there = [
            combined({k: c for k, c in row.items() if k is not loop.node}, round, row[loop.node])
            for row in loop.limits
        ]
        if any(may_hold([*domain_of(outer), less(row, {})]) for row in (round, *there)):
            continue
        sides = (
            [a._replace(guards=(*(a.guards or ()), row)) for a in shared]
            for row in (less(own, at), less(at, own))
        )
        if not any(dependence(loop, side, side, outer) for side in sides):
            return other
    return None


def skew_of(loop: Loop, inner: Loop, outer: Collection[Loop]) -> int | None:
    """The least s for which all points with one value of `inner + s * loop` are independent."""
    shared = shared_accesses(loop)
    for skew in range(_MOST_SKEW + 1):
        if not dependence(
            loop, shared, shared, outer, combined({inner.node: 1}, {loop.node: skew})
        ):
            return skew
    return None


def reductions(loop: Loop, outer: Collection[Loop]) -> list[Reduction] | None:
    """Those that explain every dependence that the loop carries. None if some other remains."""
    accesses, found = shared_accesses(loop), []
    updates = dict(
        pair for statement in _statements(loop.body) for pair in _updates(statement.node)
    )
    for variable in dict.fromkeys(access.variable for access in accesses if access.written):
        own = [access for access in accesses if access.variable is variable]
        first = next(access for access in own if access.written)
        folding = [a for a in own if a.subscripts == first.subscripts]
        ops = {updates.get(access.node) for access in folding}
        inner = {other.node for other in first.loops[_depth(first, loop) :]}
        alone = not any(a.written or _may_be(a, first) for a in own if a not in folding)
        if alone and not inner & first.flat.keys() and len(ops) == 1 and (op := ops.pop()):
            found.append(Reduction(first, op, tuple(access.node for access in folding)))
        elif dependence(loop, own, own, outer):
            return None
    return found


@functools.lru_cache(maxsize=256)
def vector_sums(loop: Loop) -> list[Reduction] | None:
    """The sums that an innermost loop makes, if its rounds can share a vector."""
    accesses = loop.accesses
    if loop.step != 1 or loop.is_condition or not accesses or any(loops_in(loop.body)):
        return None
    if any(a.written and a.stride(loop) not in (0, 1) for a in accesses):
        return None
    outer = accesses[0].loops
    found = reductions(loop, outer[: [other.node for other in outer].index(loop.node)])
    return (
        found
        if found is not None and all(r.op == "+" and not r.access.guards for r in found)
        else None
    )


def carried(loop: Loop) -> list[tuple[Access, Access]]:
    """In an innermost loop, each read of what the round before has written, with that write."""
    accesses, pairs = [] if any(loops_in(loop.body)) else shared_accesses(loop), []
    for read in (a for a in accesses if not a.written and a.guards is None and a.stride(loop)):
        writes = [a for a in accesses if a.written and a.variable is read.variable]
        ahead = tuple(combined(s, constant(s.get(loop.node, 0))) for s in read.subscripts)
        if len(writes) == 1 and writes[0].guards is None and writes[0].subscripts == ahead:
            pairs.append((read, writes[0]))
    return pairs


def _may_be(access: Access, fixed: Access) -> bool:
    pairs = zip(access.subscripts, fixed.subscripts, strict=True)
    return may_hold(access.domain, [combined(p, q, -1) for p, q in pairs])


def _depth(access: Access, loop: Loop) -> int:
    return [other.node for other in access.loops].index(loop.node)


def _statements(items: Sequence[Item]) -> list[Statement]:
    bodies = [items, *(loop.body for loop in loops_in(items))]
    return [item for body in bodies for item in body if isinstance(item, Statement)]


def _updates(node: ir.Node | None) -> Iterator[tuple[ir.Node, str]]:
    """Each mention of a place that only folds a value into it, with the operation."""
    match node:
        case ir.If(test, ir.Block((ir.Assign(op="") as assign,)), None) if found := list(
            _extreme(test, assign.value, assign.target)
        ):
            yield from [*found, (assign.target, found[0][1])]
        case ir.If() | ir.Block() | ir.Loop():
            for child in node.children():
                if isinstance(node, ir.Block) or not isinstance(child, ir.Expr):
                    yield from _updates(child)
        case ir.Assign(target=target) if _is_float(target) or not _is_float(uncast(node.value)):
            if getattr(target.type, "kind", "b") != "b" and (found := list(_folded(node))):
                yield from [*found, (target, found[0][1])]


def _folded(assign: ir.Assign) -> Iterator[tuple[ir.Node, str]]:
    target, value = assign.target, uncast(assign.value) if _implied(assign.value) else assign.value
    if assign.op in ("+", "-", "*"):
        yield target, assign.op.replace("-", "+")
    elif assign.op:
        return
    elif isinstance(value, ir.Binary) and value.op in ("+", "-", "*"):
        op = value.op.replace("-", "+")
        yield from [(term, op) for term in _terms(value, op) if _same(term, target)][:1]
    elif isinstance(value, ir.Call) and math_name(value) in ("fmin", "fmax"):
        own = (a for a in value.args if _same(a, target) and a.type.size >= target.type.size)
        yield from [(uncast(a), math_name(value)) for a in own][:1]
    elif isinstance(value, ir.Select):
        for kept, new, flip in (
            (value.if_false, value.if_true, False),
            (value.if_true, value.if_false, True),
        ):
            if _same(kept, target) and (
                found := list(_extreme(value.condition, new, target, flip))
            ):
                yield from [*found, (uncast(kept), found[0][1])]
                return


def _extreme(
    test: ir.Expr, new: ir.Expr, target: ir.Expr, flip: bool = False
) -> Iterator[tuple[ir.Node, str]]:
    """`new > target` and its mirror images, as the test for taking `new`.

    With `flip` it is taken where the test fails. A NaN then replaces all that came before it, so
    the order matters.
    """
    while isinstance(new, ir.Cast) and not new.written:
        new = new.operand
    is_sound = new.type == target.type and not (flip and _is_float(target))
    if isinstance(test, ir.Binary) and test.op in _MIRRORED and is_sound:
        for a, b, op in (
            (test.left, test.right, test.op[0]),
            (test.right, test.left, _MIRRORED[test.op]),
        ):
            if _same(a, new) and _same(b, target):
                yield uncast(b), "max" if (op == ">") != flip else "min"
                return


def _terms(expr: ir.Expr, op: str) -> Iterator[ir.Expr]:
    """Those that are added, or multiplied."""
    expr = uncast(expr) if _implied(expr) else expr
    if isinstance(expr, ir.Binary) and expr.op.replace("-", "+") == op:
        yield from _terms(expr.left, op)
        yield from _terms(expr.right, op) if expr.op == op else ()
    else:
        yield expr


def _implied(expr: ir.Expr) -> bool:
    return not (isinstance(expr, ir.Cast) and (expr.written or not _implied(expr.operand)))


def _is_float(expr: ir.Expr) -> bool:
    return getattr(expr.type, "kind", "") == "f"


def _same(a: ir.Expr, b: ir.Expr) -> bool:
    printer = Printer(lambda variable: f"v{id(variable)}")
    return printer.text(a) == printer.text(b)
