"""A scalar expression as explicit vector code, for neighbouring values of one index."""

from collections.abc import Callable

from hetsched.kernel import ir
from hetsched.kernel.types import Scalar, Type
from hetsched.variants.plain_c import math_name

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_LANEWISE = (
    "min",
    "max",
    "fmin",
    "fmax",
    "fabs",
    "sqrt",
    "exp",
    "log",
    "sin",
    "cos",
    "tanh",
    "fma",
)


class NotVector(Exception):
    """The code has no explicit vector form."""


def lane(vector: str, i: int) -> str:
    return f"{vector}.s{i:x}"


class Vectors:
    """`leaf` gives the vector for an operand that differs between lanes, or else None."""

    def __init__(
        self, width: int, leaf: Callable[[ir.Expr], str | None], scalar: Callable[[ir.Expr], str]
    ) -> None:
        self._width, self._leaf, self._scalar = width, leaf, scalar

    def type(self, type: Type) -> str:
        if not isinstance(type, Scalar) or type.size < 4:
            raise NotVector
        return f"{type}{self._width}"

    def text(self, expr: ir.Expr) -> str:
        return self._varying(expr) or f"({self.type(expr.type)})({self._scalar(expr)})"

    def converted(self, text: str, source: Type, to: Type) -> str:
        return text if source == to else f"convert_{self.type(to)}({text})"

    def _varying(self, expr: ir.Expr) -> str | None:
        if isinstance(expr, ir.Ref | ir.Deref):
            return self._leaf(expr)
        if not self._differs(expr):
            return None
        kind, text = self.type(expr.type), self.text
        match expr:
            case ir.Cast(bits=False):
                return self.converted(text(expr.operand), expr.operand.type, expr.type)
            case ir.Unary(op="-" | "~"):
                return f"({expr.op}{text(expr.operand)})"
            case ir.Binary(op="+" | "-" | "*" | "&" | "|" | "^"):
                return f"({text(expr.left)} {expr.op} {text(expr.right)})"
            case ir.Binary(op="/", type=Scalar(kind="f")):
                return f"({text(expr.left)} / {text(expr.right)})"
            case ir.Select(condition=ir.Binary() as test) if test.op in _COMPARISONS:
                mask = f"({text(test.left)} {test.op} {text(test.right)})"
                if test.left.type.size != expr.type.size:
                    mask = f"convert_{'int' if expr.type.size == 4 else 'long'}{self._width}{mask}"
                return f"({mask} ? {text(expr.if_true)} : {text(expr.if_false)})"
            case ir.Call() if math_name(expr) or (not expr.function and expr.name in _LANEWISE):
                call = f"{math_name(expr) or expr.name}({', '.join(map(text, expr.args))})"
                return f"convert_{kind}({call})" if math_name(expr) == "abs" else call
        raise NotVector

    def _differs(self, node: ir.Node) -> bool:
        if isinstance(node, ir.Assign):
            raise NotVector
        if isinstance(node, ir.Ref | ir.Deref):
            return self._leaf(node) is not None
        return sum(map(self._differs, node.children())) > 0
