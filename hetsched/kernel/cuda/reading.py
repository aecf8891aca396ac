"""A CUDA file as it stands, host code and all, as a module of the IR."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hetsched.kernel import ir, libclang
from hetsched.kernel.cuda import device_code
from hetsched.kernel.cuda.builtins import MACROS, PRELUDE
from hetsched.kernel.cuda.lower import CudaLowering, is_kernel
from hetsched.kernel.cuda.spaces import with_spaces
from hetsched.kernel.lower import in_program, refusing_deep_nests, too_deep
from hetsched.kernel.nesting import without_deep_nests
from hetsched.kernel.preprocess import Expanded, expand
from hetsched.kernel.source import Source

_INCLUDE = re.compile(r"\s*#\s*include\b")
_INSTANCE = "hetsched_instance"
_ERROR = 3


def read_cuda(source: Source) -> tuple[ir.Module, Expanded]:
    """Also gives the device code alone, with its macros expanded."""
    # The headers that were found have been gathered. The rest are the toolkit's and the system's.
    lines = tuple("" if _INCLUDE.match(line) else line for line in source.lines)
    expanded = expand(replace(source, lines=lines), MACROS)
    text = expanded.text.encode("ascii", "replace").decode()  # so that offsets count characters
    text, deep = without_deep_nests(text)
    found = list(device_code.declarations(text))
    templates = device_code.template_uses(text, found)
    named = [*source.instances, *(use for uses in templates.values() for use in uses)]
    tail = "".join(f"void *{_INSTANCE}{i} = (void *){use};\n" for i, use in enumerate(named))
    unwanted = [each for each in found if each.side == "host"]
    while True:
        text = device_code.without(text, unwanted)
        unit = libclang.parse_cuda(text + tail, PRELUDE)
        faults = [d for d in unit.diagnostics if d.severity >= _ERROR]
        # A type or a constant that needs the host's headers is of no use to a kernel.
        unwanted = [
            each
            for each in found
            if each.side == "both"
            and any(each.start <= d.location.offset < each.end for d in faults)
        ]
        if not unwanted:
            break
    asked_until = len(text) + len("".join(tail.splitlines(True)[: len(source.instances)]))
    errors = [
        f"{source.where(d.location.line) if d.location.offset < len(text) else named[0]}: "
        f"error: {d.spelling}"
        for d in faults
        if d.location.offset < asked_until
    ]
    lowering = CudaLowering(source, text.encode())
    with refusing_deep_nests():
        for holder, kernel in _kernels(unit.cursor):
            lowering.read(kernel)
            if source.instances and holder == f"{_INSTANCE}0":  # it keeps the user's spelling
                function = lowering.functions[kernel.get_usr()]
                lowering.functions[kernel.get_usr()] = replace(function, name=source.instances[0])
        errors = [
            *expanded.errors,
            *[too_deep(source, deep)] * bool(deep),
            *errors,
            *lowering.errors,
        ]
        module = with_spaces(ir.Module(lowering.functions, tuple(lowering.globals.values()), ()))
    if templates and not module.kernels and not errors:
        errors = [f"{min(templates)} is a template. Name an instance, as in {min(templates)}<...>."]
    return replace(module, errors=tuple(errors)), replace(expanded, text=text)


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
