"""The class and number of machine operations that one expression stands for."""

from hetsched.kernel import ir
from hetsched.kernel.types import Pointer, Scalar, Type, Vector

CPU_LATENCY = {
    "float": 4,
    "double": 4,
    "integer": 1,
    "divide": 14,
    "special": 15,
    "transcendental": 50,
    "load": 5,
}
"""Typical cycles until the result can be used."""

_TRANSCENDENTAL = """sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sinpi cospi
    tanpi exp exp2 exp10 expm1 log log2 log10 log1p cbrt hypot sincos fmod remainder"""
_CALLS = {
    **dict.fromkeys(_TRANSCENDENTAL.split(), ("transcendental", 1)),
    **dict.fromkeys(["pow", "powr", "pown", "rootn", "erf", "erfc"], ("transcendental", 2)),
    **dict.fromkeys(["tgamma", "lgamma"], ("transcendental", 4)),
    **dict.fromkeys(["sqrt", "rsqrt", "length", "distance", "normalize"], ("special", 1)),
}
_SEVERAL = {"clamp": 2, "mix": 2, "cross": 2, "round": 3, "smoothstep": 6}


def _element(type: Type) -> tuple[Scalar | None, int]:
    if isinstance(type, Vector):
        return type.element, type.count
    return type if isinstance(type, Scalar) else None, 1


def _plain_class(type: Type) -> tuple[str, int]:
    element, lanes = _element(type)
    if element is None or element.kind != "f":
        return "integer", lanes
    if element.size == 2:  # one instruction takes a pair
        return "float", -(-lanes // 2)
    return "double" if element.size == 8 else "float", lanes


def operator_cost(expr: ir.Expr, op: str, by_constant: bool) -> tuple[str, float]:
    kind, lanes = _plain_class(expr.type)
    if isinstance(expr, ir.Cast):
        # A change of width between integers, and copying a scalar into a vector, are free.
        source, _ = _plain_class(expr.operand.type)
        return kind, lanes * (source != kind and not expr.bits)
    if isinstance(expr, ir.Compose | ir.Unknown) or isinstance(expr.type, Pointer):
        return kind, 0
    if op not in ("/", "%"):
        return kind, lanes
    if by_constant and kind == "integer":
        return kind, 2 * lanes
    return "divide", lanes * (4 if kind == "double" else 1)


def call_cost(call: ir.Call) -> tuple[str, float]:
    kind, lanes = _plain_class(call.args[0].type if call.args else call.type)
    if call.name.startswith(("native_", "half_", "fast_")):
        return "special", lanes
    if call.name in _CALLS:
        special, count = _CALLS[call.name]
        return special, count * lanes * (3 if kind == "double" else 1)
    return kind, lanes * _SEVERAL.get(call.name, 1) * ("fence" not in call.name)


def flops_of(expr: ir.Expr, op: str) -> int:
    typed = expr.args[0] if isinstance(expr, ir.Call) and expr.args else expr
    kind, lanes = _plain_class(typed.type)
    if kind == "integer" or isinstance(expr, ir.Unary):
        return 0
    return lanes * (2 if op in ("mad", "fma", "dot") else op in ("+", "-", "*", "/"))
