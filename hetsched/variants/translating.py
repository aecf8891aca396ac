"""OpenCL C kernels as CUDA: the types and built-in functions that CUDA spells otherwise."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from hetsched.errors import VariantError
from hetsched.kernel import ir
from hetsched.kernel.cuda.builtins import MATH, QUERIES
from hetsched.kernel.info import ProgramInfo
from hetsched.kernel.loops import is_barrier
from hetsched.kernel.types import Image, Opaque, Pointer, Scalar, Struct, Type, Vector, innermost
from hetsched.variants.cuda_printing import CudaPrinter
from hetsched.variants.printing import POSTFIX, braced
from hetsched.variants.rewriting import dimension

_KEYWORDS = """alignas alignof and and_eq asm bitand bitor catch class compl concept consteval
    constexpr constinit decltype delete explicit export friend mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public requires template this throw try
    typeid typename using virtual xor xor_eq dim3 warpSize min max abs main"""
_TAKEN = frozenset([*_KEYWORDS.split(), *QUERIES, *MATH, *(f"{name}f" for name in MATH)])
_FORMULAS = {
    "clamp": "min(max(a, b), c)",
    "mad": "a * b + c",
    "mad24": "a * b + c",
    "mul24": "a * b",
    "mix": "a + (b - a) * c",
    "select": "c ? b : a",
    "step": "b >= a",
    "sign": "(a > 0) - (a < 0)",
    "abs": "a < 0 ? 0 - ({result})a : a",
    "abs_diff": "a > b ? ({result})a - b : ({result})b - a",
    "min": "min(a, b)",
    "max": "max(a, b)",
    "powr": "pow(a, b)",
    "pown": "pow(a, ({result})b)",
    "ldexp": "ldexp(a, b)",
    "ilogb": "ilogb(a)",
    "recip": "1 / a",
    "divide": "a / b",
    "isnormal": "isfinite(a) && fabs(a) >= (sizeof(a) == 4 ? 0x1p-126 : 0x1p-1022)",
    **{test: f"{test}(a) != 0" for test in ("isnan", "isinf", "isfinite", "signbit")},
}
"""Each becomes a small function, so that its arguments are evaluated once."""
_QUICK = re.compile(r"^(native|half)_")
_ROUNDINGS = {"": "", "_rtz": "", "_rte": "rint", "_rtp": "ceil", "_rtn": "floor"}
_ATOMICS = {"xchg": "Exch", "cmpxchg": "CAS"}


def name_in_cuda(name: str) -> str:
    """A name that C leaves free may mean something in CUDA."""
    return f"{name}_" if name.rstrip("_") in _TAKEN else name


def as_cuda(program: ProgramInfo, kernels: Sequence[str]) -> str:
    """These kernels and all that they use. It needs no header. Raises `VariantError`."""
    module, printer = program.module, _Translator(program)
    functions = list(dict.fromkeys(f for k in kernels for f in module.reachable(module.kernels[k])))
    used = {n.variable for f in functions for n in f.body.walk() if isinstance(n, ir.Ref)}
    constants = [
        f"__constant__ {printer.declare(d)};" for d in module.constants if d.variable in used
    ]
    heads = {function: printer.head(function) for function in functions}
    parts = [constants, [f"{head};" for f, head in heads.items() if not f.is_kernel]]
    parts += [braced(head, printer.body(function)) for function, head in heads.items()]
    return "\n\n".join("\n".join(part) for part in (list(printer.helpers), *parts) if part) + "\n"


class _Translator(CudaPrinter):
    def __init__(self, program: ProgramInfo) -> None:
        super().__init__(lambda variable: name_in_cuda(variable.name))
        self.helpers: dict[str, None] = {}
        self._program, self._line = program, 0

    def head(self, function: ir.Function) -> str:
        self._line, written = (
            function.line,
            self._program.text[slice(*function.extent[:2])].decode(),
        )
        params = []
        for param in function.params:
            self._note_type(param.type)
            if function.is_kernel and getattr(param.type, "space", "") == "local":
                self._refuse(f"the local pointer '{param.name}'")
            restricted = bool(re.search(rf"restrict_*\s+{param.name}\b", written))
            params.append(
                self.declaration(param.type, "__restrict__ " * restricted + self.name(param))
            )
        signature = f"{name_in_cuda(function.name)}({', '.join(params)})"
        if not function.is_kernel:
            return f"static inline {self.helper_head(function.result, signature)}"
        x, y, z = function.required_size or (0, 0, 0)
        bounds = f"__launch_bounds__({x * y * z}) " * bool(x)
        return f'extern "C" __global__ void {bounds}{signature}'

    def body(self, function: ir.Function) -> list[str]:
        self._line = function.line
        for node in function.body.walk():
            self._line = getattr(node, "line", 0) or self._line
            if isinstance(node, ir.Unknown):
                self._refuse(node.what)
            if isinstance(node, ir.Expr | ir.Declare):
                self._note_type(node.type if isinstance(node, ir.Expr) else node.variable.type)
        return self.lines(function.body)

    def _refuse(self, what: str) -> NoReturn:
        raise VariantError(f"{self._program.source.where(self._line)}: {what} has no form in CUDA.")

    def _note_type(self, type: Type) -> None:
        inner = innermost(type)
        is_void = inner == Opaque("void")
        if (isinstance(inner, Struct | Image | Opaque) and not is_void) or "half" in str(inner):
            self._refuse(f"the type {inner}")
        if isinstance(inner, Vector) and inner.count not in (2, 4):
            fields = ", ".join(_component(inner, i) for i in range(inner.count))
            name, element = self.declaration(inner), self.declaration(inner.element)
            self.helpers[f"struct __align__(16) {name} {{ {element} {fields}; }};"] = None

    def _helper(self, name: str, result: Type, args: Sequence[ir.Expr], formula: str) -> str:
        """A call to a new function of `a`, `b` and `c`."""
        params = ", ".join(self.declaration(a.type, n) for a, n in zip(args, "abc", strict=False))
        head = self.helper_head(result, f"{name}({params})")
        self.helpers[f"static inline {head} {{ return {formula}; }}"] = None
        return f"{name}({self._arguments(args)})"

    def _arguments(self, args: Sequence[ir.Expr]) -> str:
        """C++ promotes narrow numbers, so casts must choose among the overloads."""
        return ", ".join(
            self.text(a, 1)
            if not isinstance(a.type, Scalar) or isinstance(a, ir.Ref | ir.Const | ir.Deref)
            else self.text(ir.Cast(a.type, a, written=True), 1)
            for a in args
        )

    def text(self, expr: ir.Expr, least: int = 0) -> str:
        if isinstance(expr, ir.Cast) and isinstance(expr.type, Vector | Pointer):
            expr = replace(expr, written=True)
        return super().text(expr, least)

    def _expression(self, expr: ir.Expr) -> tuple[str, int]:
        match expr:
            case ir.Swizzle(base=ir.Expr(type=Vector() as vector), indices=(index,)):
                return f"{self.text(expr.base, POSTFIX)}.{_component(vector, index)}", POSTFIX
            case ir.Cast(bits=True):
                name, formula = f"as_{expr.type}", f"*({self.declaration(expr.type)} *)&a"
                return self._helper(name, expr.type, [expr.operand], formula), POSTFIX
            case ir.Compose(type=Vector() as vector) if len(expr.parts) == vector.count:
                pass
            case ir.Cast(type=Vector() as vector):
                return self._lanewise(f"all_{vector}", vector, [expr.operand], "{}"), POSTFIX
            case ir.Binary(type=Vector() as vector) if expr.op in "+-*/&|^":
                name, operands = f"operator{expr.op}", [expr.left, expr.right]
                self._lanewise(name, vector, operands, f"{{}} {expr.op} {{}}")
            case ir.Assign(type=Vector()) if expr.op and isinstance(expr.target, ir.Ref):
                value = ir.Binary(expr.type, expr.op, expr.target, expr.value)
                return self._expression(ir.Assign(expr.type, "", expr.target, value))
            case ir.Ref() | ir.Deref() | ir.Assign(op="") | ir.Call():
                pass
            case ir.Expr(type=Vector()):
                self._refuse(f"this use of {expr.type}")
        return super()._expression(expr)

    def _lanewise(self, name: str, type: Vector, args: Sequence[ir.Expr], formula: str) -> str:
        lanes = (
            formula.format(
                *(
                    f"{n}.{_component(type, i)}" if isinstance(a.type, Vector) else n
                    for a, n in zip(args, "ab", strict=False)
                )
            )
            for i in range(type.count)
        )
        element = self.declaration(type.element)
        return self._helper(
            name, type, args, "{" + ", ".join(f"({element})({x})" for x in lanes) + "}"
        )

    def _call(self, call: ir.Call) -> str:
        self._line, name, args = call.line, call.name, call.args
        if call.function:
            return f"{name_in_cuda(name)}({', '.join(self.text(arg, 1) for arg in args)})"
        if is_barrier(call):
            return "__syncthreads()"
        if name.startswith("get_") and (d := dimension(call)) is not None and d < 3:
            return self._work_item(name, d)
        if name in ("__builtin_inff", "__builtin_huge_valf"):
            return "__int_as_float(0x7f800000)"
        if name.startswith("atom") and len(args) > 1:
            op = name.partition("_")[2]
            return f"atomic{_ATOMICS.get(op, op.title())}({self._arguments(args)})"
        if not isinstance(call.type, Scalar) or not all(isinstance(a.type, Scalar) for a in args):
            self._refuse(f"this call to {name}")
        if (name := _QUICK.sub("", name)) in MATH:
            return f"{name}{'f' * (call.type.size == 4)}({self._arguments(args)})"
        if name in _FORMULAS:
            formula = _FORMULAS[name].format(result=self.declaration(call.type))
            return self._helper(f"cl_{name}", call.type, args, formula)
        rounding = _ROUNDINGS.get(name.removeprefix(f"convert_{call.type}"))
        if rounding is None or (rounding and call.type.kind == "f"):
            self._refuse(f"the function {name}")
        return f"(({self.declaration(call.type)}){rounding}({self._arguments(args)}))"

    def _work_item(self, name: str, d: int) -> str:
        """With the 64 bits of OpenCL's."""
        item, group, size, groups = (self.query(query, d) for query in QUERIES.values())
        whole = {
            "get_global_id": f"{group} * {size} + {item}",
            "get_global_size": f"{groups} * {size}",
        }
        if name not in (*whole, *QUERIES.values()):
            self._refuse(f"the function {name}")
        return f"((size_t){whole.get(name) or self.query(name, d)})"


def _component(vector: Vector, index: int) -> str:
    return "xyzw"[index] if vector.count <= 4 else f"s{index:x}"
