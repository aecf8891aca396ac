"""Analyses kept on disk, so that a second process neither preprocesses nor loads libclang."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from hetsched.home import FileCache
from hetsched.kernel.branches import Taken
from hetsched.kernel.info import Parsed, ProgramInfo
from hetsched.kernel.source import Source


def cached_program(
    source: Source,
    devices: Sequence[str],
    branches: Callable[[], tuple[Taken, ...] | None],
    cache: FileCache,
) -> ProgramInfo:
    """The program as the devices with these keys see it.

    `branches` asks their compilers, and is called only if the program can tell devices apart.
    """
    key = repr((analyser_version(), devices, source.lines, source.origins, source.options))
    if (stored := cache.get(key)) is not None:
        taken, kernels, *rest = pickle.loads(stored)
        registers = functools.partial(_registers, source, taken)
        for name, kernel in kernels.items():
            kernels[name] = replace(kernel, estimate_registers=functools.partial(registers, name))
        digest, errors, varies = rest
        parse = functools.cache(functools.partial(_parsed, source, taken, cache, key))
        return ProgramInfo(source, kernels, digest, errors, varies, parse)

    from hetsched.kernel.analysis import asks_about_the_device, read_program  # loads libclang

    taken = branches() if asks_about_the_device(source) else None
    program = read_program(source, taken)
    kernels = {name: replace(k, estimate_registers=int) for name, k in program.kernels.items()}
    cache.put(key, pickle.dumps((taken, kernels, program.digest, program.errors, program.varies)))
    with contextlib.suppress(RecursionError):  # so deep a tree is parsed again
        cache.put(f"tree {key}", pickle.dumps(program.parse()))
    return program


@functools.cache
def analyser_version() -> str:
    """Changes with the code of the analysis, so that an upgrade leaves old results behind."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _parsed(source: Source, taken: tuple[Taken, ...] | None, cache: FileCache, key: str) -> Parsed:
    if (stored := cache.get(f"tree {key}")) is not None:
        return Parsed(*pickle.loads(stored))

    from hetsched.kernel.analysis import read_program

    return read_program(source, taken).parse()


def _registers(source: Source, taken: tuple[Taken, ...] | None, kernel: str) -> int:
    from hetsched.kernel.analysis import read_program

    return read_program(source, taken).kernels[kernel].registers
