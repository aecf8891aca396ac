"""One C function, read by the OpenCL front end, which has no variable-length arrays.

So `float a[n][m]` is declared with dummy extents, and the real ones become the first statements.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, NoReturn

from hetsched.errors import BuildError, UsageError, VariantError
from hetsched.kernel import ir
from hetsched.kernel.cuda.device_code import declarations, without
from hetsched.kernel.lower import lower
from hetsched.kernel.preprocess import expand
from hetsched.kernel.source import Source
from hetsched.kernel.types import ArrayOf, Pointer, Scalar, Type, holds_double
from hetsched.variants import plain_c
from hetsched.variants.loops.normal_form import with_integer_helpers_inlined, with_private_scalars

_EXTENT = "extent__"
_SYSTEM_INCLUDE = re.compile(
    r'\s*#\s*include\s*(<|"(assert|float|limits|math|omp|std(bool|def|int|io|lib)|string|time)\.h")'
)
_HEAD = re.compile(r"\b(\w+)\s*\(((?:[^(){};]|\((?:[^(){};]|\([^(){};]*\))*\))*)\)\s*$")
_MARK = re.compile(r"""[{};]|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""")
_WORD = re.compile(r"[A-Za-z_]\w*")
_TYPE_WORDS = {
    "void",
    "char",
    "short",
    "int",
    "long",
    "float",
    "double",
    "unsigned",
    "enum",
    "struct",
}
_ARRAY = re.compile(r"([^\[(]*?)(?:\(\s*\*[\s\w]*?(\w+)\s*\)|\b(\w+))\s*((?:\[[^\]]*\]\s*)+)")


class _Definition(NamedTuple):
    name: str
    start: int
    params: tuple[int, int]
    body: int
    """Where its brace or, for a prototype, its semicolon stands."""
    end: int


class CFunction:
    def __init__(self, source: Source, name: str | None) -> None:
        lines = ("" if _SYSTEM_INCLUDE.match(line) else line for line in source.lines)
        self._source = source = replace(source, lines=tuple(lines))
        expanded = expand(source, plain_c.MACROS)
        if expanded.guessed:
            raise BuildError("An #if needs the value of a macro from a system header. Define it.")
        if kept := re.search(r"#\s*pragma\s+(STDC|clang|float_control).*", expanded.text):
            raise VariantError(f"Generated code cannot keep to '{kept[0].strip()}'. Remove it.")
        _check_braces(source, expanded.text)
        text, self.name = _rewritten(plain_c.as_opencl(expanded.text), name)
        module = lower(source, replace(expanded, text=f"{plain_c.DECLARATIONS} {text}"))
        function = next((f for f in module.functions.values() if f.name == self.name), None)
        if module.errors or function is None:
            found = (error.replace("c__", "") for error in module.errors[:5])
            raise BuildError("\n".join([f"{self.name} cannot be translated.", *found]))
        self.digest = hashlib.sha256(" ".join(text.split()).encode()).hexdigest()
        self.line, self.params = function.line, function.params
        self.helpers = module.reachable(function)[1:]
        for own in (function, *self.helpers):
            self._check_constructs(own)
        self.constants = {d.variable: d.value for d in module.constants if d.value is not None}
        self.extents: dict[ir.Variable, list[ir.Expr | None]] = {}
        """Of each array parameter. The first may be unknown."""
        self.body = self._without_extents(function)
        self._check_sizeof(text)
        self.result: ir.Variable | None = None
        """Stands for the value returned, as an array of one element."""
        self._take_return(function)
        for helper in self.helpers:
            self._check_helper(helper, module)
        self.body = with_private_scalars(
            [with_integer_helpers_inlined(n, module) for n in self.body]
        )
        nodes = [n for f in (function, *self.helpers) for n in f.body.walk()]
        self.doubles = any(holds_double(n.type) for n in nodes if isinstance(n, ir.Expr))

    def refuse(self, line: int, why: str) -> NoReturn:
        raise VariantError(f"{self._source.where(line)}: {self.name} cannot be translated: {why}.")

    def where(self, line: int) -> str:
        return self._source.where(line)

    def line_number(self, line: int) -> int:
        return int(self.where(line).rpartition(":")[2])

    def _check_constructs(self, function: ir.Function) -> None:
        line = function.line
        for node in function.body.walk():
            line = getattr(node, "line", 0) or line
            if isinstance(node, ir.Unknown):
                self.refuse(line, f"it holds a construct that is not modelled ({node.what})")
        if function.unprintable:
            self.refuse(function.line, function.unprintable)

    def _without_extents(self, function: ir.Function) -> list[ir.Node]:
        given = {
            node.variable.name: node.value
            for node in function.body.body
            if isinstance(node, ir.Declare) and node.variable.name.startswith(_EXTENT)
        }
        for param in self.params:
            if not isinstance(element := element_of(param.type), Scalar) or element.kind == "b":
                self.refuse(self.line, f"'{param.name}' is not a number or an array of numbers")
            if isinstance(param.type, Pointer):
                rank = 1 + len(shape_of(param.type.target))
                self.extents[param] = [given.get(f"{_EXTENT}{i}_{param.name}") for i in range(rank)]
                if None in self.extents[param][1:]:
                    self.refuse(
                        self.line, f"write the extents of '{param.name}' in the parameter list"
                    )
        return list(function.body.body[len(given) :])

    def _check_sizeof(self, text: str) -> None:
        """It would measure the dummy extents."""
        for param, extents in self.extents.items():
            if extents[1:] and (found := re.search(rf"\bsizeof\b[\s(*&]*{param.name}\b", text)):
                line = text.count("\n", 0, found.start()) + 1
                self.refuse(line, f"sizeof cannot measure '{param.name}'; use its extents")

    def _take_return(self, function: ir.Function) -> None:
        if self.body and isinstance(last := self.body[-1], ir.Return):
            self.body.pop()
            if last.value is not None:
                if not isinstance(function.result, Scalar) or function.result.kind == "b":
                    self.refuse(self.line, "it returns something other than a number")
                self.result = ir.Variable("result", function.result)
                target = ir.Ref(function.result, self.result)
                self.body.append(ir.Assign(function.result, "", target, last.value))

    def _check_helper(self, helper: ir.Function, module: ir.Module) -> None:
        own = {
            *helper.params,
            *(n.variable for n in helper.body.walk() if isinstance(n, ir.Declare)),
        }
        for node in helper.body.walk():
            if isinstance(node, ir.Call):
                callee = module.functions.get(node.function)
                if helper in module.reachable(callee) if callee else not plain_c.math_name(node):
                    self.refuse(node.line, f"the call to {node.name} cannot be translated")
            shared = (
                isinstance(node, ir.Ref)
                and node.variable not in own
                and node.variable not in self.constants
            )
            changed = (
                isinstance(node, ir.Assign)
                and getattr(node.target, "variable", None) in self.constants
            )
            if shared or changed or any(v.space != "private" for v in own):
                self.refuse(helper.line, f"{helper.name} uses more than its arguments")


def element_of(type: Type) -> Type:
    type = type.target if isinstance(type, Pointer) else type
    while isinstance(type, ArrayOf):
        type = type.element
    return type


def shape_of(type: Type) -> list[int]:
    return [type.count, *shape_of(type.element)] if isinstance(type, ArrayOf) else []


def _check_braces(source: Source, text: str) -> None:
    def refuse(position: int, problem: str) -> NoReturn:
        raise BuildError(f"{source.where(text.count(chr(10), 0, position) + 1)}: {problem}.")

    opened: list[int] = []
    for mark in _MARK.finditer(text):
        if mark[0] == "{":
            opened.append(mark.start())
        elif mark[0] == "}" and not opened:
            refuse(mark.start(), "this } closes nothing. Remove it, or add the missing { above")
        elif mark[0] == "}":
            opened.pop()
    if opened:
        refuse(opened[0], "this { is never closed. Add the missing } below")


def _definitions(text: str) -> Iterator[_Definition]:
    depth = start = body = 0
    for mark in _MARK.finditer(text):
        body = body if depth else mark.start()
        depth += (mark[0] == "{") - (mark[0] == "}")
        if not depth and mark[0] in "};":
            if "=" not in text[start:body] and (
                head := _HEAD.search(text, max(start, body - 4000), body)
            ):
                yield _Definition(head[1], start, head.span(2), body, mark.end())
            start = mark.end()


def _rewritten(text: str, name: str | None) -> tuple[str, str]:
    """The text with only the chosen function and its helpers, and that function's name."""
    every = list(_definitions(text))
    defined = {d.name: d for d in every if text[d.body] == "{"}
    mentions = {n: set(re.findall(r"(\w+)\s*\(", text[d.body : d.end])) for n, d in defined.items()}
    with_arrays = [n for n, d in defined.items() if re.search(r"[*\[]", text[slice(*d.params)])]
    callers = [n for n in defined if n != "main"]
    outermost = [
        n for n in with_arrays if n in callers and not any(n in mentions[c] - {c} for c in callers)
    ]
    wanted = [plain_c.as_opencl(name)] if name else outermost
    if len(wanted) != 1 or wanted[0] not in defined:
        names = f"It has: {', '.join(defined)}. Name one." if defined else "It has none."
        raise UsageError(f"The source must have one C function that takes arrays. {names}")
    kept = wanted
    for caller in kept:
        kept += [n for n in mentions[caller] if n in defined and n not in kept]
    text = _only_what_is_used(text, [defined[n] for n in kept], every)
    for d in reversed(every):
        plain = not re.search(r"[*\[]", text[d.start : d.body])
        if not (plain if text[d.body] == ";" else d.name in kept) or text[d.body] == " ":
            new = "\n" * text.count("\n", d.start, d.end)
        else:
            params, extents = zip(*map(_parameter, _split(text[slice(*d.params)])), strict=True)
            head = re.sub(r"\b(static|extern)\b", "", text[d.start : d.params[0]])
            new = head + ",".join(params) + text[d.params[1] : d.body + 1]
            new += "".join(extents) + text[d.body + 1 : d.end]
        text = text[: d.start] + new + text[d.end :]
    return _with_constants(text), kept[0]


def _only_what_is_used(text: str, kept: list[_Definition], every: list[_Definition]) -> str:
    """A file's other types and variables may be such as OpenCL forbids. All keeps its place."""
    bodies = {d.start for d in every if text[d.body] == "{"}
    others = {
        d: _declared_names(text[d.start : d.end])
        for d in declarations(text)
        if d.start not in bodies
    }
    used = [text[d.start : d.end] for d in kept]
    for code in used:
        words = set(_WORD.findall(code))
        for found in [
            d for d, names in others.items() if names & words or "#" in text[d.start : d.end]
        ]:
            used.append(text[found.start : found.end])
            del others[found]
    return without(text, others)


def _with_constants(text: str) -> str:
    """OpenCL wants a file's variables in the constant space, and those that are `const` can go."""
    for start, end, *_ in reversed(list(declarations(text))):
        if re.fullmatch(r"\s*(static\s+)?const\b[^*(=]*=.*;", code := text[start:end], re.S):
            text = (
                text[:start]
                + re.sub(r"(static\s+)?\bconst\b", "constant", code, count=1)
                + text[end:]
            )
    return text


def _declared_names(code: str) -> set[str]:
    """At least those. An enumeration's constants are the only ones that stand within brackets."""
    code = re.sub(r"\(\s*\*\s*(\w+)\s*\)", r" \1", code)
    names: set[str] = set()
    for members in re.findall(r"\benum\b[^{;]*\{([^}]*)", code):
        names.update(re.findall(r"(?:^|,)\s*(\w+)", members))
    names.update(re.findall(r"\b(?:struct|union|enum)\s+(\w+)\s*\{", code))
    count = 1
    while count:
        code, count = re.subn(r"\([^(){}\[]*\)|\{[^(){}\[]*\}|\[[^(){}\[]*\]", "", code)
    declarators = re.sub(r"=[^,;]*|\b__attribute__\b", "", code)
    return (names | set(re.findall(r"(\w+)\s*[,;]", declarators))) - _TYPE_WORDS


def _split(params: str) -> list[str]:
    return re.split(r",(?![^\[]*\])", params)


def _parameter(text: str) -> tuple[str, str]:
    """Its new text, and the declarations of its extents."""
    if not (array := _ARRAY.fullmatch(text)):
        return " global " * ("*" in text) + text, ""
    name = array[2] or array[3]
    extents = [""] * bool(array[2]) + re.findall(r"\[([^\]]*)\]", array[4])
    extents = [" ".join(re.sub(r"\b(static|const)\b|^\s*\*\s*$", "", e).split()) for e in extents]
    new = f" global {' '.join(array[1].split())} (*{name}){'[1]' * (len(extents) - 1)}"
    declared = (f"long {_EXTENT}{i}_{name} = {e};" for i, e in enumerate(extents) if e)
    return new + "\n" * text.count("\n"), "".join(declared)
