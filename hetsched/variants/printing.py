"""From the IR back to readable OpenCL C."""

import math
from collections.abc import Callable

import numpy as np

from hetsched.kernel import ir
from hetsched.kernel.loops import is_barrier
from hetsched.kernel.types import ArrayOf, Opaque, Pointer, Scalar, Struct, Type, Vector

_LEVELS = ", = ? || && | ^ & ==_!= <_>_<=_>= <<_>> +_- *_/_%"
_BINDS = {op: level for level, ops in enumerate(_LEVELS.split()) for op in ops.split("_")}
_PREFIX, POSTFIX = 13, 14
_FENCES = {1: "CLK_LOCAL_MEM_FENCE", 2: "CLK_GLOBAL_MEM_FENCE"}
_CONSTANT_CALLS = {"__builtin_inff": "INFINITY", "__builtin_huge_valf": "HUGE_VALF"}
_SUFFIXES = {"uint": "u", "long": "L", "ulong": "UL"}


def declaration(type: Type, name: str = "", const: bool = False) -> str:
    if isinstance(type, ArrayOf):
        return declaration(type.element, f"{name}[{type.count}]", const)
    if isinstance(type, Pointer):
        name = f"*{'const ' * const}{name}"
        space = "" if type.space in ("private", "generic") else f"{type.space} "
        inner = f"({name})" if isinstance(type.target, ArrayOf) else name
        return space + declaration(type.target, inner, type.const and type.space != "constant")
    spelled = type.spelled if isinstance(type, Struct) else str(type)
    return f"{'const ' * const}{spelled} {name}".strip()


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def braced(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{".strip(), *indented(lines), "}"]


def branches(test: str, then: list[str], otherwise: list[str]) -> list[str]:
    if otherwise and not then:
        return braced(f"if (!({test}))", otherwise)
    if not otherwise:
        return braced(f"if ({test})", then)
    return [f"if ({test}) {{", *indented(then), "} else {", *indented(otherwise), "}"]


class Printer:
    """`swap` may give the text for a node. For an expression it must bind like a name."""

    def __init__(
        self,
        name: Callable[[ir.Variable], str] = lambda variable: variable.name,
        swap: Callable[[ir.Node], str | None] = lambda _: None,
    ) -> None:
        self.name, self._swap = name, swap

    declaration = staticmethod(declaration)

    def query(self, name: str, dimension: int) -> str:
        """A work-item's id or a size, by OpenCL's name for it."""
        return f"{name}({dimension})"

    def helper_head(self, result: Type, signature: str) -> str:
        return self.declaration(result, signature)

    def loop(
        self, loop: ir.Loop, start: list[str], test: str, step: str, body: list[str]
    ) -> list[str]:
        if loop.body_first:
            return ["do {", *indented(body), f"}} while ({test});"]
        if not start and not step and test:
            return braced(f"while ({test})", body)
        if len(start) <= 1:
            return braced(f"for ({start[0] if start else ';'} {test}; {step})", body)
        return braced("", [*start, *self.loop(loop, [";"], test, step, body)])

    def lines(self, node: ir.Node | None) -> list[str]:
        """A block's own braces are left to the caller."""
        if node is None:
            return []
        if not isinstance(node, ir.Expr) and (swapped := self._swap(node)) is not None:
            return swapped.split("\n") if swapped else []
        match node:
            case ir.Block():
                return [
                    line
                    for part in node.body
                    for line in (
                        braced("", self.lines(part))
                        if isinstance(part, ir.Block)
                        else self.lines(part)
                    )
                ]
            case ir.Declare():
                return [self.declare(node) + ";"]
            case ir.If():
                return branches(
                    self.text(node.condition), self.lines(node.then), self.lines(node.otherwise)
                )
            case ir.Loop():
                test, step = (
                    self.text(part) if part else "" for part in (node.condition, node.step)
                )
                return self.loop(node, self.lines(node.start), test, step, self.lines(node.body))
            case ir.Switch():
                return braced(f"switch ({self.text(node.value)})", self.lines(node.body))
            case ir.Case():
                return ["default:;" if node.value is None else f"case {node.value}:;"]
            case ir.Label():
                return [f"{node.name}:;"]
            case ir.Jump():
                return [f"{node.kind} {node.label}".strip() + ";"]
            case ir.Return():
                return ["return;" if node.value is None else f"return {self.text(node.value)};"]
        assert isinstance(node, ir.Expr)
        return [self.text(node) + ";"]

    def declare(self, node: ir.Declare) -> str:
        variable = node.variable
        space = "" if variable.space == "private" else f"{variable.space} "
        fixed = variable.type == Opaque("sampler_t") and not space
        head = space + declaration(variable.type, self.name(variable), fixed)
        return head if node.value is None else f"{head} = {self._initialiser(node.value)}"

    def text(self, expr: ir.Expr, least: int = 0) -> str:
        """In parentheses if it binds more loosely than `least`."""
        while (
            (swapped := self._swap(expr)) is None
            and isinstance(expr, ir.Cast)
            and not expr.written
            and not expr.bits
        ):
            expr = expr.operand
        text, level = self._expression(expr) if swapped is None else (swapped, POSTFIX)
        return f"({text})" if level < least else text

    def _initialiser(self, value: ir.Expr) -> str:
        if isinstance(value, ir.Compose) and not isinstance(value.type, Vector):
            return "{" + ", ".join(map(self._initialiser, value.parts)) + "}"
        return self.text(value, 1)

    def _expression(self, expr: ir.Expr) -> tuple[str, int]:
        text = self.text
        match expr:
            case ir.Const():
                return (literal := _literal(expr)), _PREFIX if literal.startswith("-") else POSTFIX
            case ir.Ref():
                return self.name(expr.variable), POSTFIX
            case ir.Unary():
                return expr.op + text(expr.operand, POSTFIX), _PREFIX
            case ir.Binary(op=","):
                return f"{text(expr.left)}, {text(expr.right, 1)}", 0
            case ir.Binary():
                level = _BINDS[expr.op]
                # Compilers warn where bit operations and shifts rely on precedence.
                tight = (
                    _BINDS["*"]
                    if expr.op in ("|", "^", "&", "<<", ">>")
                    else level + (expr.op == "||")
                )
                return (
                    f"{text(expr.left, tight)} {expr.op} {text(expr.right, max(tight, level + 1))}",
                    level,
                )
            case ir.Assign(gives_old=True):
                return text(expr.target, POSTFIX) + 2 * expr.op, POSTFIX
            case ir.Assign():
                return f"{text(expr.target, _PREFIX)} {expr.op}= {text(expr.value, 1)}", 1
            case ir.Select():
                return (
                    f"{text(expr.condition, 3)} ? {text(expr.if_true, 3)} : "
                    f"{text(expr.if_false, 2)}",
                    2,
                )
            case ir.Cast(bits=True):
                return f"as_{expr.type}({text(expr.operand, 1)})", POSTFIX
            case ir.Cast():
                least = POSTFIX + 1 if isinstance(expr.type, Vector) else _PREFIX
                return f"({self.declaration(expr.type)}){text(expr.operand, least)}", _PREFIX
            case ir.Call():
                return self._call(expr), POSTFIX
            case ir.Deref(pointer=ir.Binary(op="+") as pointer):
                vector = (
                    isinstance(pointer.left, ir.AddressOf) and pointer.left.place.type != expr.type
                )
                base = (
                    pointer.left.place
                    if vector and isinstance(pointer.left, ir.AddressOf)
                    else pointer.left
                )
                return f"{text(base, POSTFIX)}[{text(pointer.right)}]", POSTFIX
            case ir.Deref():
                return "*" + text(expr.pointer, _PREFIX), _PREFIX
            case ir.AddressOf():
                decays = (
                    isinstance(expr.place.type, ArrayOf)
                    and getattr(expr.type, "target", None) != expr.place.type
                )
                return (
                    (text(expr.place, POSTFIX), POSTFIX)
                    if decays
                    else ("&" + text(expr.place, POSTFIX), _PREFIX)
                )
            case ir.Member():
                return f"{text(expr.base, POSTFIX)}.{expr.field.name}", POSTFIX
            case ir.Swizzle():
                short = getattr(expr.base.type, "count", 0) <= 4 and len(expr.indices) <= 4
                letters = "".join("xyzw"[i] if short else f"{i:x}" for i in expr.indices)
                return f"{text(expr.base, POSTFIX)}.{'s' * (not short)}{letters}", POSTFIX
            case ir.Compose(type=Vector()):
                return f"({expr.type})({', '.join(text(part, 1) for part in expr.parts)})", _PREFIX
        assert isinstance(expr, ir.Compose)
        return f"({self.declaration(expr.type)}){self._initialiser(expr)}", _PREFIX

    def _call(self, call: ir.Call) -> str:
        args = [self.text(arg, 1) for arg in call.args]
        if is_barrier(call) or call.name.endswith("mem_fence"):
            args[0] = " | ".join(
                _FENCES.get(int(f), f) if f.isdecimal() else f for f in args[0].split(" | ")
            )
        return _CONSTANT_CALLS.get(call.name) or f"{call.name}({', '.join(args)})"


def _literal(const: ir.Const) -> str:
    value, type = const.value, const.type
    if isinstance(value, str):
        return value
    if not isinstance(type, Scalar) or type.kind != "f":
        return f"{int(value)}{_SUFFIXES.get(str(type), '')}"
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY"
    return (
        repr(float(value))
        if type.size == 8
        else f"{np.float32(value)!s}{'f' if type.size == 4 else 'h'}"
    )


def tidy(text: str) -> str:
    """Indent preprocessed text by its braces, and close up the gaps that comments left."""
    lines: list[str] = []
    depth = 0
    for line in map(str.strip, text.split("\n")):
        if line or (lines and lines[-1] and not depth):
            lines.append(("    " * (depth - line.startswith("}")) + line).rstrip())
        depth = max(depth + line.count("{") - line.count("}"), 0)
    return "\n".join(lines).strip() + "\n"
