"""Reading other people's kernels, for the benchmarks that take folders of them."""

import re
from pathlib import Path

import numpy as np

from hetsched.errors import HetschedError
from hetsched.kernel.analysis import read_program
from hetsched.kernel.counting import Memory
from hetsched.kernel.lanes.arithmetic import dtype_of
from hetsched.kernel.source import load_any_source
from hetsched.kernel.types import Opaque, Pointer, Struct


def options_for(path, root):
    """Macros that the host would supply are set to 16, and each parent folder is searched."""
    options = [f"-I{folder}" for folder in path.parents if folder.is_relative_to(root)]
    for _ in range(8):
        errors = " ".join(read_program(load_any_source(path, options)).module.errors)
        missing = set(re.findall(r"undeclared identifier '([A-Z][A-Z_0-9]*)'", errors))
        if not missing:
            break
        options += [f"-D{name}=16" for name in sorted(missing)]
    return options


def programs(folders, pattern="*.cl"):
    """Each file with its options, and its program or None."""
    for root in map(Path, folders):
        for path in sorted(root.absolute().rglob(pattern)):
            try:
                options = options_for(path, root.absolute())
                program = read_program(load_any_source(path, options))
            except HetschedError:
                options, program = [], None
            yield path, options, None if program is None or program.module.errors else program


def made_up(type, number=256):
    if isinstance(type, Struct):
        data = bytearray(type.size)
        for field in type.fields:
            data[field.offset : field.offset + field.type.size] = made_up(field.type, number)
        return bytes(data)
    dtype = dtype_of(type)
    return np.full(
        type.size // dtype.itemsize or 1, number if dtype.itemsize > 1 else 1, dtype
    ).tobytes()


def argument(param, number=256):
    if param.is_memory or isinstance(param.type, Pointer):
        return Memory()
    return None if isinstance(param.type, Opaque) else made_up(param.type, number)
