"""Making the source of a kernel's form."""

import functools
from dataclasses import replace

from hetsched.errors import VariantError
from hetsched.kernel.analysis import read_program
from hetsched.kernel.info import ProgramInfo
from hetsched.kernel.source import Source, load_source
from hetsched.variants.coarsening import coarsened
from hetsched.variants.forms import Form
from hetsched.variants.staging import staged


def program_of(form: Form, original: ProgramInfo, kernel: str) -> ProgramInfo:
    """Raises `VariantError` if the kernel has no such form."""
    return _made(form.code, original.source, kernel)


@functools.lru_cache(maxsize=128)
def _made(form: Form, source: Source, kernel: str) -> ProgramInfo:
    if fixed := source.header_macros.intersection(name for name, _ in form.macros):
        raise VariantError(f"The macro {min(fixed)} names a header, so it cannot be tuned.")
    names = {f"-D{name}" for name, _ in form.macros}
    options = [word for word in source.options if word.partition("=")[0] not in names]
    options += [f"-D{name}={value}" for name, value in form.macros]
    program = read_program(replace(source, options=tuple(options)))
    flags = [word for word in options if not word.startswith(("-D", "-I", "-U"))]
    for dim, factor in enumerate(form.factors):
        if factor > 1:
            text = coarsened(program, kernel, factor, dim, 1 if dim else form.stride)
            program = read_program(load_source(text, flags))
    if form.tile:
        program = read_program(
            load_source(staged(program, kernel, form.local or (), form.tile), flags)
        )
    return program
