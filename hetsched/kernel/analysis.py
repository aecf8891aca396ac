"""What a program's kernels take and do, whichever device compiles them."""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hetsched.errors import BuildError
from hetsched.kernel import ir
from hetsched.kernel.branches import Taken, decided
from hetsched.kernel.effects import LOADED, effects_of, keeps_const
from hetsched.kernel.info import KernelInfo, Param, Parsed, ProgramInfo
from hetsched.kernel.lockstep import why_in_step
from hetsched.kernel.lower import lower
from hetsched.kernel.preprocess import USUAL_DEVICE, Expanded, expand
from hetsched.kernel.registers import estimate_registers
from hetsched.kernel.source import Source, load_any_source
from hetsched.kernel.splitting import launch_queries, sees_groups, why_whole
from hetsched.kernel.types import Image, Pointer, Scalar, Type, holds_double

MAX_DEVICE_MACROS = 4
"""Up to so many, each combination is read. Beyond, any buffer not `const` counts as written."""
_UNREAD = "hetsched cannot read all of its source"
_DIFFERS = "the devices compile different branches of its #if"
MAY_BE_IN_STEP = re.compile(r"\b(__)?(local|volatile)\b|sub_group")
_POINTER_CAST = re.compile(r"\((?![^()]*\bconst\b)[\w\s]+\*\s*\)")


def analyze(
    source: str | os.PathLike[str], options: str | Sequence[str] = ""
) -> dict[str, KernelInfo]:
    """Each kernel's `reads`, `writes`, `registers` and `splittable`, from text or a `Path`."""
    return dict(read_valid_program(source, options).kernels)


def read_valid_program(
    source: str | os.PathLike[str], options: str | Sequence[str], kernel: str | None = None
) -> ProgramInfo:
    return valid(read_program(load_any_source(source, options or "", kernel)))


def valid(program: ProgramInfo) -> ProgramInfo:
    if errors := program.errors:
        raise BuildError("\n".join(["The program does not compile.", *errors[:5]]))
    return program


def asks_about_the_device(source: Source) -> bool:
    """Whether some condition may come out differently on different devices."""
    usual = _usual(source)
    return bool(usual.device_macros or usual.guessed)


@functools.lru_cache(maxsize=64)
def read_program(source: Source, branches: tuple[Taken, ...] | None = None) -> ProgramInfo:
    """Analyse a program for the devices that take these branches, by default for any device.

    Compile errors are left in `errors` for the caller to judge.
    """
    if source.cuda:
        return read_for_counting(source)
    usual = _usual(source)
    others: list[Expanded] | None
    if branches is None:
        first, others = usual, _other_devices(source, usual)
    else:
        first, *others = _present_devices(source, usual, branches)
    module = lower(source, first)
    kernels = _kernels(source, module, trusted=not module.errors and others is not None)
    for expanded in others or ():
        other = lower(source, expanded)
        for name, info in _kernels(source, other, trusted=not other.errors).items():
            kernels[name] = _merge(kernels.get(name, info), info, sound=not other.errors)
            if _code(expanded) != _code(first) and not _same_kernel(module, other, name):
                # What one device leaves in a buffer, another's code may read otherwise.
                why = _DIFFERS if branches is not None else kernels[name].why_fixed
                whole = kernels[name].why_whole or why
                kernels[name] = replace(
                    kernels[name], is_one_tree=False, why_fixed=why, why_whole=whole
                )
    varies = others is None or any(_code(other) != _code(first) for other in others)
    parsed = Parsed(module, first.text.encode())
    return ProgramInfo(source, kernels, _digest(source), module.errors, varies, lambda: parsed)


def read_for_counting(source: Source) -> ProgramInfo:
    """As one usual device sees it, which is quicker. It is not to be run, and has no digest."""
    if source.cuda:
        from hetsched.kernel.cuda.reading import read_cuda

        module, expanded = read_cuda(source)
    else:
        module = lower(source, expanded := _usual(source))
    kernels = _kernels(source, module, trusted=not module.errors)
    parsed = Parsed(module, expanded.text.encode())
    return ProgramInfo(source, kernels, "", module.errors, False, lambda: parsed)


_usual = functools.lru_cache(maxsize=1)(expand)


def _digest(source: Source) -> str:
    """Stored timings are filed under this, so what goes into it must not change."""
    options = [word for word in source.options if not word.startswith("-I")]
    code = " ".join(re.sub(r"#\s*pragma\s+OPENCL.*", "", _usual(source).text).split())
    text = "\0".join([*filter(None, map(str.strip, source.lines)), code, *options])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _present_devices(source: Source, usual: Expanded, branches: Sequence[Taken]) -> list[Expanded]:
    """Their distinct texts, the usual one first. A device that meets `#error` has no say."""
    every = [expand(decided(source, taken)) for taken in dict.fromkeys(branches)]
    distinct = {tuple(_code(text)): text for text in every if not text.errors}
    code = tuple(_code(usual))
    return [distinct[key] for key in sorted(distinct, key=code.__ne__)] or every[:1]


def _same_kernel(a: ir.Module, b: ir.Module, name: str) -> bool:
    if a.errors or b.errors or name not in a.kernels:
        return False
    return list(_outline(a, a.kernels[name])) == list(_outline(b, b.kernels[name]))


def _outline(module: ir.Module, kernel: ir.Function) -> Iterator[object]:
    """Equal for kernels that do the same, wherever they stand in their texts."""
    functions, nodes = module.reachable(kernel), list(module.nodes(kernel))
    yield kernel.required_size, [(p.name, p.type) for f in functions for p in f.params]
    constants = {declared.variable: declared for declared in module.constants}
    for node in nodes:
        if isinstance(node, ir.Ref) and (declared := constants.pop(node.variable, None)):
            nodes += declared.walk()
        yield object() if isinstance(node, ir.Unknown) else node.outline()


def _code(expanded: Expanded) -> list[str]:
    return re.sub(r"#\s*pragma.*", "", expanded.text).split()


def _other_devices(source: Source, usual: Expanded) -> list[Expanded] | None:
    """The distinct texts that conditions on device macros can give; None if that is unknown."""
    macros = set(usual.device_macros)
    texts = {usual.text: usual}
    tried = [USUAL_DEVICE]
    while len(macros) <= MAX_DEVICE_MACROS and not any(text.guessed for text in texts.values()):
        names = sorted(macros)
        for values in itertools.product(*map(_possible_values, names)):
            merged = USUAL_DEVICE | dict(zip(names, values, strict=True))
            device = {name: value for name, value in merged.items() if value}
            if device not in tried:
                tried.append(device)
                expanded = expand(source, device)
                macros |= expanded.device_macros
                if not expanded.errors:
                    texts.setdefault(expanded.text, expanded)
        if len(macros) == len(names):
            return None if any(t.guessed for t in texts.values()) else list(texts.values())[1:]
    return None


def _possible_values(macro: str) -> tuple[str, ...]:
    """An empty value stands for "not defined"."""
    if macro in ("__OPENCL_VERSION__", "__OPENCL_C_VERSION__"):
        return ("120", "200", "300")
    return ("", USUAL_DEVICE.get(macro, "9999"))


def _kernels(source: Source, module: ir.Module, trusted: bool) -> dict[str, KernelInfo]:
    try:
        return {name: _describe(source, module, f, trusted) for name, f in module.kernels.items()}
    except RecursionError:
        raise BuildError("The source nests calls too deeply to be read. Flatten it.") from None


def _describe(source: Source, module: ir.Module, kernel: ir.Function, trusted: bool) -> KernelInfo:
    """Where the tree is not `trusted` to be whole, all that could be written is."""
    effects = effects_of(module, kernel)
    casts_away_const = not trusted and any(map(_POINTER_CAST.search, source.lines))
    why_fixed = "" if source.cuda else why_in_step(module, kernel)
    if not trusted and any(map(MAY_BE_IN_STEP.search, source.lines)):
        why_fixed = why_fixed or _UNREAD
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
            elif isinstance(type, Pointer) and type.const:
                written = written and not keeps_const(module, kernel)
            calls = frozenset(kind for at, kind in effects.pixels if at == position)
            read = position in effects.reads or not trusted
            param = replace(param, read=read, written=written, pixel_calls=calls)
        elif isinstance(type, Scalar) and position in effects.loops | effects.branches:
            counts = position in effects.loops and type.kind != "f"
            param = replace(param, steers="loop" if counts else "branch")
        if not param.is_memory and (position in effects.addresses or not trusted):
            param = replace(param, indexes=True)
        params.append(param)
    variables = list(kernel.params)
    for function in module.reachable(kernel):
        variables += [n.variable for n in function.body.walk() if isinstance(n, ir.Declare)]
    doubles = any(holds_double(variable.type) for variable in variables)
    registers = functools.cache(functools.partial(estimate_registers, module, kernel))
    return KernelInfo(
        kernel.name,
        tuple(params),
        doubles,
        LOADED in effects.loops,
        registers,
        why_whole=(why_whole(module, kernel) or why_fixed) if trusted else _UNREAD,
        queries=launch_queries(module, kernel),
        sees_groups=not trusted or sees_groups(module, kernel),
        why_fixed=why_fixed,
        is_one_tree=trusted,
        requires_size=bool(kernel.required_size),
    )


def _merge(usual: KernelInfo, other: KernelInfo, sound: bool) -> KernelInfo:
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
    varying = usual.varying
    if sound and len(usual.params) == len(other.params):
        for p, q in zip(usual.params, other.params, strict=True):
            if _layout(p.type) != _layout(q.type) and not holds_double(p.type):
                varying = f"'{p.name}' is {p.type} on some devices and {q.type} on others"
    whole, queries = usual.why_whole or other.why_whole, usual.queries | other.queries
    return replace(
        usual,
        params=params,
        needs_doubles=doubles,
        varying=varying,
        why_whole=whole,
        queries=queries,
        sees_groups=usual.sees_groups or other.sees_groups,
        why_fixed=usual.why_fixed or other.why_fixed,
    )


def _layout(type: Type) -> Type:
    return type.target if isinstance(type, Pointer) else type
