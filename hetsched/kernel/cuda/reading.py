"""A CUDA file as it stands, host code and all, as a module of the IR."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hetsched.kernel import ir, libclang
from hetsched.kernel.cuda import device_code
from hetsched.kernel.cuda.builtins import MACROS, prelude
from hetsched.kernel.cuda.lower import CudaLowering, is_kernel
from hetsched.kernel.cuda.spaces import with_spaces
from hetsched.kernel.info import short_name
from hetsched.kernel.lower import in_program, refusing_deep_nests, too_deep
from hetsched.kernel.nesting import without_deep_nests
from hetsched.kernel.preprocess import Expanded, expand
from hetsched.kernel.source import Source

_INCLUDE = re.compile(r"\s*#\s*include\b")
_INSTANCE = "hetsched_instance"
_ERROR = 3


def read_cuda(source: Source) -> tuple[ir.Module, Expanded]:
    """Also gives the device code that was read, with its macros expanded."""
    # The headers that were found have been gathered. The rest are the toolkit's and the system's.
    lines = tuple("" if _INCLUDE.match(line) else line for line in source.lines)
    expanded = expand(replace(source, lines=lines), MACROS)
    text = expanded.text.encode("ascii", "replace").decode()  # so that offsets count characters
    text, deep = without_deep_nests(text)
    reader = _Reader(source, text)
    unit = reader.parse()
    lowering = CudaLowering(source, reader.text.encode(), reader.prelude.encode())
    with refusing_deep_nests():
        for holder, kernel in _kernels(unit.cursor):
            key = lowering.read(kernel)
            if source.instances and holder == f"{_INSTANCE}0":  # it keeps the user's spelling
                lowering.functions[key] = replace(lowering.functions[key], name=source.instances[0])
        errors = [*expanded.errors, *[too_deep(source, deep)] * bool(deep), *lowering.errors]
        module = with_spaces(ir.Module(lowering.functions, tuple(lowering.globals.values()), ()))
    read = {short_name(name) for name in module.kernels}
    unread = {
        name: why
        for name, why in reader.unread.items()
        if name in source.instances or short_name(name) not in read
    }
    if not module.kernels:
        errors += dict.fromkeys(unread.values())
    return replace(module, errors=tuple(errors), unread=unread), replace(expanded, text=reader.text)


class _Reader:
    """Takes out one declaration that does not compile after another, until the rest do."""

    def __init__(self, source: Source, text: str) -> None:
        self._source, self._whole = source, text
        self._found = list(device_code.declarations(text))
        templates = device_code.template_uses(text, self._found)
        named = [*source.instances, *(use for uses in templates.values() for use in uses)]
        self._instances = dict(enumerate(named))
        self.text = device_code.without(text, [d for d in self._found if d.side == "host"])
        self.prelude = prelude(" ".join([self.text, *named]))
        self.unread = {
            n: f"{n} is a template. Name an instance, as in {n}<...>." for n in templates
        }
        self._causes: dict[str, str] = {}
        """By the name of each thing that was taken out."""

    def parse(self) -> Any:
        while True:
            lines = [
                f"void *{_INSTANCE}{i} = (void *){use};\n" for i, use in self._instances.items()
            ]
            unit = libclang.parse_cuda(self.text + "".join(lines), self.prelude)
            before, numbers = (self.text, len(self._instances)), list(self._instances)
            for fault in (d for d in unit.diagnostics if d.severity >= _ERROR):
                notes = [n for n in fault.children if n.spelling.endswith("requested here")]
                places = [d.location for d in (fault, *notes) if in_program(d)]
                if not places:
                    continue
                cause = self._cause(fault.spelling, places[0])
                if (extra := places[-1].line - self.text.count("\n") - 1) < 0:
                    self._drop(places[-1].offset, cause)
                elif extra < len(numbers) and (use := self._instances.pop(numbers[extra], "")):
                    if use in self._source.instances:
                        self.unread[use] = cause
                    elif places[0].offset < len(self.text):
                        self.unread[use.partition("<")[0].strip()] = cause
            if before == (self.text, len(self._instances)):
                return unit

    def _cause(self, message: str, place: Any) -> str:
        """An error that follows from an earlier one gives way to that."""
        quoted = re.findall(r"\w+", " ".join(re.findall(r"'(.*?)'", message)))
        where = f"{self._source.where(place.line)}: " * (place.offset < len(self.text))
        earlier = (self._causes[word] for word in quoted if word in self._causes)
        return next(earlier, f"{where}error: {message}")

    def _drop(self, offset: int, cause: str) -> None:
        for each in (d for d in self._found if d.start <= offset < d.end):
            if self.text[each.start : each.end].strip():
                code = self._whole[each.start : each.end]
                self._causes.setdefault(name := device_code.declared_name(code), cause)
                if "__global__" in code.partition("{")[0] and code.endswith("}"):
                    self.unread[each.scope + name] = cause
                self.text = device_code.without(self.text, [each])


def _kernels(scope: Any) -> Iterator[tuple[str, Any]]:
    """Each with the name of the variable that instantiates it, if one does."""
    for cursor in filter(in_program, scope.get_children()):
        kind = cursor.kind.name
        if kind in ("NAMESPACE", "LINKAGE_SPEC"):
            yield from _kernels(cursor)
        elif kind == "FUNCTION_DECL" and cursor.is_definition() and is_kernel(cursor):
            yield "", cursor
        elif kind == "VAR_DECL" and cursor.spelling.startswith(_INSTANCE):
            uses = (c.referenced for c in cursor.walk_preorder() if c.kind.name == "DECL_REF_EXPR")
            definitions = (use.get_definition() for use in uses if use is not None)
            yield from ((cursor.spelling, d) for d in definitions if d is not None and is_kernel(d))
