"""What a program's kernels take and do, whichever device compiles them."""

import functools
import hashlib
import re
from dataclasses import replace

from hetsched.errors import BuildError
from hetsched.kernel import ir
from hetsched.kernel.effects import LOADED, effects_of
from hetsched.kernel.info import KernelInfo, Param, ProgramInfo
from hetsched.kernel.lower import lower
from hetsched.kernel.preprocess import USUAL_DEVICE, Expanded, expand
from hetsched.kernel.source import Source
from hetsched.kernel.types import Image, Pointer, Scalar, holds_double

MAX_DEVICE_MACROS = 4
"""Up to so many, each combination is read. Beyond, any buffer not `const` counts as written."""
_POINTER_CAST = re.compile(r"\((?![^()]*\bconst\b)[\w\s]+\*\s*\)")


@functools.lru_cache(maxsize=64)
def read_program(source: Source) -> ProgramInfo:
    """Analyse a program. Compile errors are left in `module.errors` for the caller to judge."""
    usual = expand(source)
    module = lower(source, usual)
    kernels = _kernels(source, module, trusted=not module.errors)
    others = _other_devices(source, usual)
    if others is None:
        kernels = _kernels(source, module, trusted=False)
    for expanded in others or ():
        other = lower(source, expanded)
        for name, info in _kernels(source, other, trusted=not other.errors).items():
            kernels[name] = _merge(kernels.get(name, info), info)
    options = [word for word in source.options if not word.startswith("-I")]
    text = "\0".join(
        [*filter(None, map(str.strip, source.lines)), " ".join(usual.text.split()), *options]
    )
    return ProgramInfo(source, module, kernels, hashlib.sha256(text.encode()).hexdigest()[:32])


def _other_devices(source: Source, usual: Expanded) -> list[Expanded] | None:
    """The distinct texts that conditions on device macros can give; None if too many."""
    macros = sorted(usual.device_macros)
    texts = {usual.text: usual}
    tried = 1
    while tried < 2 ** len(macros):
        if len(macros) > MAX_DEVICE_MACROS:
            return None
        device = dict(USUAL_DEVICE)
        for bit, macro in enumerate(macros):
            # A flag that the usual device sets goes away; anything else gets a high value.
            if tried >> bit & 1 and device.pop(macro, None) != "1":
                device[macro] = "9999"
        expanded = expand(source, device)
        macros += sorted(expanded.device_macros.difference(macros))
        if not expanded.errors:
            texts.setdefault(expanded.text, expanded)
        tried += 1
    return list(texts.values())[1:]


def _kernels(source: Source, module: ir.Module, trusted: bool) -> dict[str, KernelInfo]:
    casts = not trusted and any(map(_POINTER_CAST.search, source.lines))
    try:
        return {name: _describe(module, f, trusted, casts) for name, f in module.kernels.items()}
    except RecursionError:
        raise BuildError("The source nests calls too deeply to be read. Flatten it.") from None


def _describe(
    module: ir.Module, kernel: ir.Function, trusted: bool, casts_away_const: bool
) -> KernelInfo:
    """Where the tree is not `trusted` to be whole, all that could be written is."""
    effects = effects_of(module, kernel)
    params = []
    for position, variable in enumerate(kernel.params):
        type = variable.type
        param = Param(variable.name, type)
        if param.is_memory:
            written = position in effects.writes or not trusted
            if isinstance(type, Image):
                written = written and type.access != "read_only"
            elif isinstance(type, Pointer) and type.space == "constant":
                written = False
            elif isinstance(type, Pointer) and type.const and not trusted:
                written = position in effects.writes or casts_away_const
            calls = frozenset(kind for at, kind in effects.pixels if at == position)
            read = position in effects.reads or not trusted
            param = replace(param, read=read, written=written, pixel_calls=calls)
        elif isinstance(type, Scalar) and position in effects.loops | effects.branches:
            counts = position in effects.loops and type.kind != "f"
            param = replace(param, steers="loop" if counts else "branch")
        params.append(param)
    variables = list(kernel.params)
    for function in module.reachable(kernel):
        variables += [n.variable for n in function.body.walk() if isinstance(n, ir.Declare)]
    doubles = any(holds_double(variable.type) for variable in variables)
    return KernelInfo(kernel.name, tuple(params), doubles, LOADED in effects.loops)


def _merge(usual: KernelInfo, other: KernelInfo) -> KernelInfo:
    """Keep the usual signature, with the effects of both."""
    theirs = {param.name: param for param in other.params}
    params = tuple(
        replace(p, read=p.read or q.read, written=p.written or q.written)
        for p in usual.params
        for q in [theirs.get(p.name, p)]
    )
    # A kernel that falls back to float inside can still run on a device without doubles.
    doubles = usual.needs_doubles and (
        other.needs_doubles or any(holds_double(p.type) for p in params)
    )
    return replace(usual, params=params, needs_doubles=doubles)
