"""A coarsened kernel put back into its CUDA file, whose launches of it get smaller blocks."""

import re
from collections.abc import Iterator
from typing import NoReturn

from hetsched.kernel.cuda import device_code
from hetsched.kernel.includes import COMMENT_OR_LITERAL
from hetsched.kernel.info import short_name
from hetsched.variants.rewriting import Rewrite

_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:.*\\\n)*.*")
_HARMLESS = re.compile(r"(\bvoid\b[^;{}=*]*|\b(cuda|hip)(Func|Occupancy)\w+\s*\([^;]*)$")
"""What may stand before the kernel's name: it is declared, or only asked about."""
_DIVIDER = """#include <cstdio>
#include <cstdlib>
// {kernel} does the work of {factor} threads in each, so its blocks are that much smaller.
template <class Size> static Size {name}(Size block) {{
    if (block.{axis} % {unit}) {{
        fprintf(stderr, "{kernel} needs a block whose {axis} is a multiple of {unit}.\\n");
        abort();
    }}
    block.{axis} /= {factor};
    return block;
}}

"""
_Edit = tuple[int, int, str]


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)


class CudaFile:
    def __init__(self, rewrite: Rewrite, text: str, name: str) -> None:
        self._rewrite, self._text, self._name = rewrite, re.sub(r"\r\n?", "\n", text), name
        self._code = _blanked(COMMENT_OR_LITERAL, self._text.replace('extern "C"', "extern    "))
        self._code = re.sub(r"extern    (?=\s*\{)", "namespace ", self._code)
        self._kernel = short_name(rewrite.kernel.name)
        self._arguments = "".join(rewrite.kernel.name.partition("<")[1:])

    def with_kernel(self, new: str, factor: int, dim: int, stride: int) -> str:
        source, kernel = self._rewrite.program.source, self._kernel
        named = {
            k.partition("<")[0] for k in self._rewrite.module.kernels if short_name(k) == kernel
        }
        plain = [
            f for f in self._rewrite.module.functions.values() if f.name in named and f.is_kernel
        ]
        if len(named) > 1 or len(plain) > (not self._arguments):
            self._refuse(0, "another kernel has its name")
        for line, origin in zip(source.lines, source.origins, strict=True):
            if not origin.startswith(f"{self._name}:") and re.search(rf"\b{kernel}\b.*<<<", line):
                self._refuse(0, f"{origin} launches it too")
        start, end = self._definition()
        kept = _DIRECTIVE.findall(self._code, start, end)
        between = "".join(
            f"{line}\n" for line in _DIRECTIVE.findall(self._text, start, end)
        ) * bool(kept)
        is_template = self._arguments and not re.match(r"template\s*<\s*>", self._code[start:end])
        edits = [(end, end, f"\n\n{new}") if is_template else (start, end, between + new)]
        unit, divider = factor * (stride or 1), self._rewrite.fresh(f"{kernel}_block")
        for first, last, instance in self._blocks(start, end):
            block = self._text[first:last].strip()
            divided = f"{divider}(dim3({block}))"
            if instance:
                own = instance.partition("<")[0] + self._arguments
                divided = f"((void *){instance} == (void *){own} ? {divided} : dim3({block}))"
            elif re.fullmatch(r"[1-9]\d*", block):
                if dim or int(block) % unit:
                    self._refuse(first, f"a block of {block} cannot be divided by {unit}")
                divided = str(int(block) // factor)
            edits.append((first, last, f" {divided}"))
        text = self._text
        for first, last, replacement in sorted(edits, reverse=True):
            text = text[:first] + replacement + text[last:]
        words = {"kernel": kernel, "name": divider, "axis": "xyz"[dim], "unit": unit}
        return _DIVIDER.format(factor=factor, **words) * (f"{divider}(" in text) + text

    def _refuse(self, position: int, why: str) -> NoReturn:
        where = f" (line {self._text.count(chr(10), 0, position) + 1})" * bool(position)
        why += f"{where}. Ask for the device code alone (--device-only), and divide its blocks"
        self._rewrite.refuse(self._rewrite.kernel.line, why)

    def _definition(self) -> tuple[int, int]:
        file, _, line = self._rewrite.program.source.where(self._rewrite.kernel.line).rpartition(
            ":"
        )
        code = _blanked(_DIRECTIVE, self._code)
        for start, end, *_ in device_code.declarations(code) if file == self._name else ():
            head = code[start:end].partition("{")[0]
            lines = range(code.count("\n", 0, start) + 1, code.count("\n", 0, end) + 2)
            is_ours = "__global__" in head and re.search(rf"\b{self._kernel}\s*[(<]", head)
            if is_ours and int(line) in lines and code[end - 1] == "}":
                return start + len(head) - len(head.lstrip()), end
        self._refuse(0, "a header or a macro defines it")

    def _blocks(self, start: int, end: int) -> Iterator[tuple[int, int, str]]:
        """Where each launch gives its block, and its instance if that may be another one."""
        code = self._code
        for use in re.finditer(
            rf"(?<![\w.])(?:\w*::)*{self._kernel}\b(\s*<(?!<)[^;{{}}]*?>(?=\s*<<<))?", code
        ):
            before = code[max(use.start() - 300, 0) : use.start()]
            by_macro = re.search(r"hipLaunchKernelGGL\s*\(\s*$", before)
            opening = re.compile(r"\s*," if by_macro else r"\s*<<\s*<").match(code, use.end())
            if opening is None:
                is_use = re.search(r"[(,=&{)]\s*$", before) and not _HARMLESS.search(before)
                if is_use and not start <= use.start() < end:
                    self._refuse(use.start(), "it is passed on, so its launches cannot be found")
                continue
            if self._arguments and not use[1]:
                self._refuse(use.start(), "a launch does not name its template's arguments")
            (_, first), (last, _) = list(_separators(code, opening.end()))[:2]
            is_ours = "".join((use[1] or "").split()) == "".join(self._arguments.split())
            yield first, last, "" if is_ours else " ".join(use[0].split())


def _separators(code: str, position: int) -> Iterator[tuple[int, int]]:
    """The commas between a launch's sizes, and their end."""
    depth = 0
    for mark in re.compile(r"[(\[{}\]),]|>>\s*>|$").finditer(code, position):
        depth += (mark[0] in ("(", "[", "{")) - (mark[0] in (")", "]", "}"))
        if depth <= 0 and mark[0] not in (")", "]", "}"):
            yield mark.span()
            if mark[0] != ",":
                yield mark.span()
                return
