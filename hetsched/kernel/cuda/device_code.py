"""Telling a CUDA file's device code from its host code, whose headers we do not have."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MARK = re.compile(r"""[{};]|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""")
_SCOPE = re.compile(r'\s*(?:(?:inline\s+)?namespace[\s\w:]*|extern\s*"C(?:\+\+)?"\s*)')
_FUNCTION_HEAD = re.compile(r"\)[\s\w]*(->[^=]*)?$")
_AGGREGATE = re.compile(
    r"\s*(template\s*<.*?>\s*)?(typedef|using|namespace|enum|struct|class|union)\b", re.S
)
_ALIGNED = re.compile(r"\b(struct|class|union)\s+(__align__|alignas|__attribute__)\b")
_FOR_THE_DEVICE = re.compile(r"\b__(global|device|constant|shared|managed)__\b|^\s*texture\s*<")
_CONSTANT = re.compile(r"[^(=]*\bconst\b[^(=]*=|[^(=]*\bconstexpr\b")
_KERNEL_TEMPLATE = re.compile(r"\s*template\s*<[^>][^{;]*?\b__global__\b([^{;]*)")
_CALLED = re.compile(
    r"\b(?!__(?:launch_bounds|attribute|align|cluster_dims)__|alignas)([A-Za-z_]\w*)\s*\("
)
_TEXTURE = re.compile(r"\s*texture\s*<[^;]*>\s*(\w+)")
_CLASS_WITH_METHODS = re.compile(r"\s*(?:class|struct)\s+(\w+)[^{;]*\{.*\(.*\}\s*;", re.S)
_ARGUMENTS = r"\s*<(?!<)(?:[^<>;{}]|<[^<>;{}]*>)*>"


class Declaration(NamedTuple):
    start: int
    end: int
    side: str
    """`device`, `host`, or `both` for a type or a constant."""
    scope: str
    """Its namespaces, each followed by `::`."""


def declarations(text: str) -> Iterator[Declaration]:
    """Those at file scope, in a namespace or in `extern "C"`."""
    start = depth = 0
    scopes: list[str] = []
    head = None
    for mark in _MARK.finditer(text):
        if mark[0] == "{" and not depth and _SCOPE.fullmatch(text, start, mark.start()):
            name = re.search(r"namespace\s+([\w:]+)", text[start : mark.start()])
            scopes.append(f"{name[1]}::" if name else "")
            start = mark.end()
        elif mark[0] == "}" and not depth:
            scopes, start = scopes[:-1], mark.end()
        elif mark[0] in "{};":
            head = text[start : mark.start()] if head is None else head
            depth += (mark[0] == "{") - (mark[0] == "}")
            is_function = _FUNCTION_HEAD.search(head) and not _ALIGNED.search(head)
            if not depth and (mark[0] == ";" or is_function):
                side = _side(text[start : mark.end()], mark[0] == "}")
                yield Declaration(start, mark.end(), side, "".join(scopes))
                start, head = mark.end(), None


def _side(code: str, is_function: bool) -> str:
    if _FOR_THE_DEVICE.search(code):
        return "device"
    is_type = not is_function and _AGGREGATE.match(code)
    return "both" if is_type or _CONSTANT.match(code) else "host"


def declared_name(code: str) -> str:
    """Of the function, type or variable, as far as its text tells."""
    code = re.sub(r"template\s*<(?:[^<>]|<[^<>]*>)*>", "", code)
    head = re.split(r"[{=;\[]", code)[0]
    if "typedef" in head:
        head = code.rpartition("}")[2]
    name = _CALLED.search(head) or re.search(r"(\w+)[\s;]*(?::[^:].*|<.*)?$", head, re.S)
    return name[1] if name else ""


def without(text: str, unwanted: Iterable[Declaration]) -> str:
    """Everything else keeps its place."""
    parts, position = [], 0
    for start, end, *_ in unwanted:
        parts += [text[position:start], re.sub(r"[^\n]", " ", text[start:end])]
        position = end
    return "".join(parts) + text[position:]


def template_uses(text: str, found: Iterable[Declaration]) -> dict[str, list[str]]:
    """For each kernel template, the instances that the text names, such as `scan<float, 256>`."""
    uses = {}
    for start, end, _, scope in found:
        if (head := _KERNEL_TEMPLATE.match(text, start, end)) and (name := _CALLED.search(head[1])):
            named = re.findall(rf"\b{name[1]}({_ARGUMENTS})", text)
            uses[scope + name[1]] = [
                scope + name[1] + args for args in dict.fromkeys([*named, "<>"])
            ]
    return uses


def for_todays_compilers(text: str) -> str:
    """Without the host's classes, and without texture references and the code that needs them.

    NVRTC takes no host function, and CUDA 12 has dropped texture references.
    """
    gone: set[str] = set()
    while True:
        unwanted = []
        for each in declarations(text):
            code, rest = text[each.start : each.end], text[: each.start] + text[each.end :]
            if each.side == "both" and (host := _CLASS_WITH_METHODS.match(code)):
                unwanted += [] if re.search(rf"\b{host[1]}\b", rest) else [each]
            elif (texture := _TEXTURE.match(code)) or gone.intersection(re.findall(r"\w+", code)):
                gone.update([name[1]] if (name := texture or _CALLED.search(code)) else [])
                unwanted.append(each)
        if not unwanted:
            return text
        text = without(text, unwanted)
