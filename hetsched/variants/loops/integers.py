"""C's integer expressions as affine forms, once the integer parameters have values."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from hetsched.kernel import ir
from hetsched.kernel.affine import ONE, Linear, combined, constant, less, unknowns
from hetsched.kernel.loops import uncast
from hetsched.kernel.types import Scalar
from hetsched.variants.printing import Printer


class NotAffine(Exception):
    pass


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ON_CONSTANTS: dict[str, Callable[[int, int], int]] = {
    "/": _divide,
    "%": lambda a, b: a - b * _divide(a, b),
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def affine(expr: ir.Expr, known: Mapping[ir.Variable, Linear]) -> Linear:
    if not isinstance(expr.type, Scalar) or expr.type.kind not in "iu":
        raise NotAffine
    form = _form(expr, known)
    if unknowns(form):
        if expr.type.size < 4:
            raise NotAffine
        return form
    lowest = -(1 << 8 * expr.type.size - 1) * (expr.type.kind == "i")
    return constant((form.get(ONE, 0) - lowest) % (1 << 8 * expr.type.size) + lowest)


def value(expr: ir.Expr, known: Mapping[ir.Variable, Linear]) -> int:
    if unknowns(form := affine(expr, known)):
        raise NotAffine
    return form.get(ONE, 0)


def _form(expr: ir.Expr, known: Mapping[ir.Variable, Linear]) -> Linear:
    match expr:
        case ir.Const(value=int(number)):
            return constant(number)
        case ir.Ref() if expr.variable in known:
            return known[expr.variable]
        case ir.Cast(bits=False):
            return affine(expr.operand, known)
        case ir.Unary(op="-"):
            return combined({}, affine(expr.operand, known), -1)
        case ir.Unary(op="!"):
            return constant(not value(expr.operand, known))
        case ir.Call(name="min" | "max", function=""):
            return constant(
                {"min": min, "max": max}[expr.name](value(arg, known) for arg in expr.args)
            )
        case ir.Select():
            return affine(expr.if_true if value(expr.condition, known) else expr.if_false, known)
        case ir.Binary(op="+" | "-"):
            return combined(affine(expr.left, known), affine(expr.right, known), int(f"{expr.op}1"))
        case ir.Binary(op="*"):
            forms = affine(expr.left, known), affine(expr.right, known)
            fixed, other = sorted(forms, key=lambda form: len(unknowns(form)))
            if not unknowns(fixed):
                return combined({}, other, fixed.get(ONE, 0))
        case ir.Binary() if expr.op in _ON_CONSTANTS:
            a, b = value(expr.left, known), value(expr.right, known)
            if not (b == 0 and expr.op in "/%") and not (b < 0 and expr.op in ("<<", ">>")):
                return constant(int(_ON_CONSTANTS[expr.op](a, b)))
    raise NotAffine


def extreme_of(
    expr: ir.Expr, known: Mapping[ir.Variable, Linear]
) -> tuple[str, ir.Expr, ir.Expr] | None:
    """`min` or `max` and its operands, for one that is not constant. A constant may be added."""
    with contextlib.suppress(NotAffine):
        affine(expr, known)
        return None
    match expr:
        case ir.Cast(bits=False, type=Scalar(kind="i" | "u")) if (
            expr.type.size >= expr.operand.type.size
        ):
            return extreme_of(expr.operand, known)
        case ir.Call(name="min" | "max", function="", args=(a, b)):
            return expr.name, a, b
        case ir.Binary(op="+" | "-") if found := extreme_of(expr.left, known):
            return found[0], replace(expr, left=found[1]), replace(expr, left=found[2])
        case ir.Select(condition=ir.Binary(op="<" | "<=" | ">" | ">=") as test):
            text = Printer(lambda variable: f"v{id(variable)}").text
            sides, arms = (
                [text(test.left), text(test.right)],
                [text(expr.if_true), text(expr.if_false)],
            )
            if sides in (arms, arms[::-1]):
                return (
                    "min" if (test.op[0] == "<") == (sides == arms) else "max",
                    expr.if_true,
                    expr.if_false,
                )
    return None


def implied(
    test: ir.Expr, holds: bool, known: Mapping[ir.Variable, Linear], exact: bool = False
) -> list[Linear]:
    """Forms that are non-negative wherever the test comes out so. If `exact`, nowhere else."""
    test = uncast(test) if isinstance(test, ir.Cast) and not test.written else test
    try:
        match test:
            case ir.Unary(op="!"):
                return implied(test.operand, not holds, known, exact)
            case ir.Binary() if test.op == ("&&" if holds else "||"):
                return [
                    r
                    for side in (test.left, test.right)
                    for r in implied(side, holds, known, exact)
                ]
            case ir.Binary() if test.op in _OPPOSITE:
                op = test.op if holds else _OPPOSITE[test.op]
                for side, lesser in (("left", op[0] == "<"), ("right", op[0] == ">")):
                    kind, *both = extreme_of(getattr(test, side), known) or ("",)
                    if op[0] in "<>" and kind == ("max" if lesser else "min"):
                        tests = (
                            replace(test, left=e) if side == "left" else replace(test, right=e)
                            for e in both
                        )
                        return [row for own in tests for row in implied(own, holds, known, exact)]
                a, b = affine(test.left, known), affine(test.right, known)
                rows = {
                    "<": [less(a, b)],
                    "<=": [combined(b, a, -1)],
                    ">": [less(b, a)],
                    ">=": [combined(a, b, -1)],
                }
                if op != "!=":
                    return rows.get(op) or rows["<="] + rows[">="]
        raise NotAffine
    except NotAffine:
        if exact:
            raise
        return []


def differences(test: ir.Expr, holds: bool, known: Mapping[ir.Variable, Linear]) -> list[Linear]:
    """Forms that are not zero wherever the test comes out so."""
    if isinstance(test, ir.Binary) and test.op == ("&&" if holds else "||"):
        return differences(test.left, holds, known) + differences(test.right, holds, known)
    if isinstance(test, ir.Binary) and test.op == ("!=" if holds else "=="):
        return implied(test, not holds, known)[:1]
    return []


def compared_as_unsigned(test: ir.Expr, known: Mapping[ir.Variable, Linear]) -> Iterator[Linear]:
    for node in test.walk():
        if isinstance(node, ir.Binary) and node.op in _OPPOSITE:
            for side in (node.left, node.right):
                if getattr(side.type, "kind", "") == "u":
                    with contextlib.suppress(NotAffine):
                        yield (
                            _form(uncast(side), known)
                            if _is_signed(uncast(side))
                            else affine(side, known)
                        )


def _is_signed(expr: ir.Expr) -> bool:
    return getattr(expr.type, "kind", "") == "i"
