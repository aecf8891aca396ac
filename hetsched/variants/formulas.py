"""Integer formulas and conditions over named values. They are parsed, never run as Python."""

import ast
import contextlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

from hetsched.errors import UsageError

_MAX_LENGTH = 500
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Not: operator.not_,
}


def numbers(values: Mapping[str, object]) -> dict[str, float]:
    """Those of the values that read as numbers."""
    found: dict[str, float] = {}
    for name, value in values.items():
        with contextlib.suppress(ValueError):
            number = float(str(value))
            found[name] = int(number) if number.is_integer() else number
    return found


def evaluate(formula: str, values: Mapping[str, float]) -> Any:
    """A division by zero makes the whole formula false."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int() | float()):
                return node.value
            case ast.Name() if node.id in values:
                return values[node.id]
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BoolOp():
                return (all if isinstance(node.op, ast.And) else any)(map(value, node.values))
            case ast.Compare() if all(type(op) in _OPERATORS for op in node.ops):
                sides = [value(side) for side in (node.left, *node.comparators)]
                return all(
                    _OPERATORS[type(op)](a, b)
                    for op, a, b in zip(node.ops, sides, sides[1:], strict=False)
                )
        raise SyntaxError(
            f"{ast.unparse(node)!r} is not a number, a known name or a plain operator"
        )

    try:
        if len(formula) > _MAX_LENGTH:
            raise SyntaxError(f"it is over the limit of {_MAX_LENGTH} characters")
        return value(
            ast.parse(
                formula.replace("&&", " and ").replace("||", " or ").strip(), mode="eval"
            ).body
        )
    except ArithmeticError:
        return False
    except (SyntaxError, ValueError, RecursionError) as error:
        why, names = getattr(error, "msg", error), ", ".join(values) or "none"
        raise UsageError(f"Cannot read {formula[:80]!r}: {why}. The names are: {names}.") from None
