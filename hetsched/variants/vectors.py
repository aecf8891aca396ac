"""A scalar expression as explicit vector code, for neighbouring values of one index."""

from collections.abc import Callable

from hetsched.kernel import ir
from hetsched.kernel.loops import uncast
from hetsched.kernel.types import Scalar, Type
from hetsched.variants.plain_c import MATH_ARITY, math_name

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


def may_trap(node: ir.Node) -> bool:
    """Vector code computes both sides of a choice, so this must not stand behind one."""
    for part in node.walk():
        if isinstance(part, ir.Call) and part.function:
            return True
        if isinstance(part, ir.Binary | ir.Assign) and part.op in ("/", "%"):
            divisor = part.right if isinstance(part, ir.Binary) else part.value
            is_harmless = getattr(uncast(divisor), "value", 0) not in (0, -1) and isinstance(
                uncast(divisor), ir.Const
            )
            if getattr(divisor.type, "kind", "") != "f" and not is_harmless:
                return True
    return False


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

    def mask(self, test: ir.Expr, chosen: Type) -> str:
        """For choosing between vectors of that type."""
        match test:
            case ir.Binary(op="&&" | "||"):
                if may_trap(test.right):
                    raise NotVector
                return (
                    f"({self.mask(test.left, chosen)} {test.op[0]} {self.mask(test.right, chosen)})"
                )
            case ir.Unary(op="!"):
                return f"(~{self.mask(test.operand, chosen)})"
            case ir.Binary() if test.op in _COMPARISONS:
                mask, size = (
                    f"({self.text(test.left)} {test.op} {self.text(test.right)})",
                    test.left.type.size,
                )
            case _:
                mask, size = f"({self.text(test)} != ({test.type})0)", test.type.size
        whole = "int" if chosen.size == 4 else "long"
        return mask if size == chosen.size else f"convert_{whole}{self._width}{mask}"

    def _varying(self, expr: ir.Expr) -> str | None:
        if isinstance(expr, ir.Ref | ir.Deref):
            return self._leaf(expr)
        if not self._differs(expr):
            return None
        kind, text = self.type(expr.type), self.text
        match expr:
            case ir.Cast(bits=False):
                self.type(expr.operand.type)
                return self.converted(text(expr.operand), expr.operand.type, expr.type)
            case ir.Unary(op="-" | "~"):
                return f"({expr.op}{text(expr.operand)})"
            case ir.Binary(op="+" | "-" | "*" | "&" | "|" | "^"):
                return f"({text(expr.left)} {expr.op} {text(expr.right)})"
            case ir.Binary(op="/", type=Scalar(kind="f")):
                return f"({text(expr.left)} / {text(expr.right)})"
            case ir.Select() if not (may_trap(expr.if_true) or may_trap(expr.if_false)):
                mask = self.mask(expr.condition, expr.type)
                return f"({mask} ? {text(expr.if_true)} : {text(expr.if_false)})"
            case ir.Call() if math_name(expr) in (*MATH_ARITY, "abs") or (
                not expr.function and expr.name in _LANEWISE
            ):
                call = f"{math_name(expr) or expr.name}({', '.join(map(text, expr.args))})"
                return f"convert_{kind}({call})" if math_name(expr) == "abs" else call
        raise NotVector

    def _differs(self, node: ir.Node) -> bool:
        if isinstance(node, ir.Assign):
            raise NotVector
        if isinstance(node, ir.Ref | ir.Deref):
            return self._leaf(node) is not None
        return sum(map(self._differs, node.children())) > 0
