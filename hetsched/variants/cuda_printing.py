"""From the IR to CUDA, whether it was read from CUDA or from OpenCL C."""

import math
import re
from dataclasses import replace

from hetsched.kernel import ir
from hetsched.kernel.cuda.builtins import ELEMENTS, QUERIES, TYPEDEFS, VECTOR
from hetsched.kernel.types import ArrayOf, Pointer, Scalar, Struct, Type, Vector
from hetsched.variants.printing import POSTFIX, Printer

_VARIABLES = {query: variable for variable, query in QUERIES.items()}
_VECTORS = {element: name for name, element in ELEMENTS.items()} | {"unsigned int": "uint"}
_VECTORS |= {"__half": "__half", "__nv_bfloat16": "__nv_bfloat16"}
_WIDE = {"long": "long long", "ulong": "unsigned long long"}
"""OpenCL's `long` has 64 bits everywhere, and C++'s has not."""


def _named(type: Type) -> str:
    if isinstance(type, Vector):
        name = f"{_VECTORS.get(_named(type.element), type.element)}{type.count}"
        return name if type.count in (2, 4) else f"{name}_"
    if isinstance(type, Scalar):
        return type.spelled or _WIDE.get(type.name) or ELEMENTS.get(type.name, type.name)
    return type.spelled if isinstance(type, Struct) else str(type)


def _declaration(type: Type, name: str = "", const: bool = False) -> str:
    if isinstance(type, ArrayOf):
        return _declaration(type.element, f"{name}[{type.count or ''}]", const)
    if isinstance(type, Pointer):
        name = f"*{'const ' * const}{name}"
        inner = f"({name})" if isinstance(type.target, ArrayOf) else name
        return _declaration(type.target, inner, type.const)
    return f"{'const ' * const}{_named(type)} {name}".strip()


class CudaPrinter(Printer):
    declaration = staticmethod(_declaration)

    def query(self, name: str, dimension: int) -> str:
        return f"{_VARIABLES[name]}.{'xyz'[dimension]}"

    def helper_head(self, result: Type, signature: str) -> str:
        return f"__device__ {_declaration(result, signature)}"

    def loop(
        self, loop: ir.Loop, start: list[str], test: str, step: str, body: list[str]
    ) -> list[str]:
        asked = bool(loop.unroll) and len(start) <= 1
        return [*["#pragma unroll"] * asked, *super().loop(loop, start, test, step, body)]

    def declare(self, node: ir.Declare) -> str:
        type = node.variable.type
        text = _declaration(type, self.name(node.variable))
        if node.variable.space != "local":
            return text if node.value is None else f"{text} = {self._initialiser(node.value)}"
        if not type.size:
            return f"extern __shared__ {text}"
        # The IR keeps no alignment, and 16 bytes serve every cast to a vector type.
        return f"__shared__ {'__align__(16) ' * isinstance(type, ArrayOf)}{text}"

    def _initialiser(self, value: ir.Expr) -> str:
        if _is_made(value) or not isinstance(value, ir.Compose):
            return self.text(value, 1)
        # Braces refuse the conversions that C makes silently.
        parts = (replace(p, written=True) if isinstance(p, ir.Cast) else p for p in value.parts)
        return "{" + ", ".join(map(self._initialiser, parts)) + "}"

    def _expression(self, expr: ir.Expr) -> tuple[str, int]:
        match expr:
            case ir.Compose():
                parts, name = ", ".join(map(self._initialiser, expr.parts)), _named(expr.type)
                return f"make_{name}({parts})" if _is_made(expr) else f"{name}{{{parts}}}", POSTFIX
            case ir.Const(value=float(value)) if not math.isfinite(value):
                return (
                    f"({'0' if math.isnan(value) else '-1' if value < 0 else '1'}.0f / 0.0f)",
                    POSTFIX,
                )
            case ir.Const(type=Scalar()) if _named(expr.type).endswith("long long"):
                return f"{super()._expression(expr)[0]}L", POSTFIX - 1
        return super()._expression(expr)

    def _call(self, call: ir.Call) -> str:
        if call.spelled:
            return call.spelled.format(*(self.text(arg, 1) for arg in call.args))
        axis = call.args[0]
        assert isinstance(axis, ir.Const)
        return self.query(call.name, int(axis.value))


def _is_made(value: ir.Expr) -> bool:
    """Whether a `make_` function gives it. Unlike braces, that converts its arguments."""
    vector = VECTOR.fullmatch(_named(value.type)) if isinstance(value, ir.Compose) else None
    return vector is not None and len(list(value.children())) == int(vector[2])


def specialised_head(kernel: ir.Function, written: str) -> str:
    """For one instance of a template, whose own head is `written`."""
    name, bracket, arguments = kernel.name.partition("<")
    params = (
        _declaration(
            p.type, "__restrict__ " * bool(re.search(rf"restrict_*\s+{p.name}\b", written)) + p.name
        )
        for p in kernel.params
    )
    bounds = f"__launch_bounds__({', '.join(map(str, kernel.bounds))}) " * bool(kernel.bounds)
    own = name.rpartition("::")[2] + bracket + arguments
    return f"template <> __global__ void {bounds}{own}({', '.join(params)})"


def with_typedefs(text: str) -> str:
    """The headers are gone from the text, so it defines what it took from them."""
    missing = [
        f"typedef {type} {name};\n"
        for name, type in TYPEDEFS.items()
        if re.search(rf"\b{name}\b", text) and not re.search(rf"typedef[^;]*\b{name}\s*;", text)
    ]
    return "".join(missing) + text
