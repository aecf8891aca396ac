"""A plan as a CUDA file: its kernels, and a host function that makes its launches."""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hetsched.errors import VariantError
from hetsched.kernel.analysis import read_valid_program
from hetsched.kernel.counting import usual_local_size
from hetsched.kernel.info import Param
from hetsched.kernel.types import Pointer
from hetsched.variants.cuda_printing import CudaPrinter
from hetsched.variants.plans import Plan, Step
from hetsched.variants.printing import braced
from hetsched.variants.translating import as_cuda, name_in_cuda

_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_LONGEST_ROUND = 32
"""Launches that are looked through for a repetition. A time step seldom has more."""
_LEAST_ROUNDS = 3
_OWN = re.compile(r"stream|status|round|scratch\d+|table\d+")


class _Launch(NamedTuple):
    call: tuple[str, tuple[int, ...], tuple[int | None, ...]]
    """What a loop keeps the same: the kernel, the block, and where each argument comes from."""
    numbers: tuple[int, ...]
    """The grid, and the arguments that are numbers of the plan."""


def cuda_file(plan: Plan, name: str, params: Sequence[Param], sizes: Mapping[str, object]) -> str:
    """The host function is `launch_NAME`. Raises `VariantError` if CUDA cannot express it.

    `sizes` are the shapes of the arrays, and the values of the parameters that the plan is for.
    """
    launches = [_launch(step) for step in plan.steps if math.prod(step.shape.global_size)]
    program = read_valid_program(plan.text, "")
    names: list[str] = []
    for param in params:
        own = name_in_cuda(param.name)
        while own in names or own in plan.kernels or _OWN.fullmatch(own):
            own += "_"
        names.append(own)
    declared = [
        CudaPrinter.declaration(
            Pointer(p.type.target, "global", not p.written)
            if isinstance(p.type, Pointer)
            else p.type,
            own,
        )
        for p, own in zip(params, names, strict=True)
    ]
    scratch = {f"scratch{i}": nbytes for i, nbytes in enumerate(plan.scratch)}
    fixed = {own: sizes[p.name] for p, own in zip(params, names, strict=True) if p.name in sizes}
    tests = [f"{own} != {size}" for own, size in fixed.items() if isinstance(size, int)]
    lines = [f"if ({' || '.join(tests)}) return cudaErrorInvalidValue;"] * bool(tests)
    lines += ["cudaError_t status = cudaSuccess;", *(f"void *{own} = 0;" for own in scratch)]
    lines += [
        f"if (!status) status = cudaMallocAsync(&{own}, {nbytes}, stream);"
        for own, nbytes in scratch.items()
    ]

    def statement(launch: _Launch, numbers: Iterator[str]) -> str:
        kernel, block, sources = launch.call
        grid, args = ", ".join(next(numbers) for _ in block), []
        for source, param in zip(sources, program.kernels[kernel].params, strict=True):
            if source is None:
                args.append(next(numbers))
                continue
            is_exact = source < len(names) and (
                params[source].written or getattr(param.type, "const", True)
            )
            cast = "" if is_exact else f"({CudaPrinter.declaration(param.type)})"
            args.append(cast + [*names, *scratch][source])
        sizes = f"dim3({grid}), dim3({', '.join(map(str, block))}), 0, stream"
        return f"{name_in_cuda(kernel)}<<<{sizes}>>>({', '.join(args)});"

    body: list[str] = []
    tables: list[str] = []
    for first, period, rounds in _repetitions(launches):
        own_lines = []
        for at in range(first, first + period):
            series = zip(
                *(launch.numbers for launch in launches[at : at + period * rounds : period]),
                strict=True,
            )
            own_lines.append(statement(launches[at], (_by_round(s, tables) for s in series)))
        loop = f"for (long long round = 0; round < {rounds}; round++)"
        body += braced(loop, own_lines) if rounds > 1 else own_lines
    lines += braced("if (!status)", [*tables, *body, "status = cudaGetLastError();"])
    lines += [*(f"if ({own}) cudaFreeAsync({own}, stream);" for own in scratch), "return status;"]
    signature = ", ".join([*declared, "cudaStream_t stream"])
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    head = f'extern "C" cudaError_t launch_{plain}({signature})'
    host = [
        "#ifndef __CUDACC_RTC__",
        "// The arrays are in the card's memory, and have these shapes:",
        *(f"//   {own}: {size}" for own, size in fixed.items() if not isinstance(size, int)),
        *braced(head, lines),
        "#endif",
    ]
    return as_cuda(program, plan.kernels) + "\n" + "\n".join(host) + "\n"


def _launch(step: Step) -> _Launch:
    whole = step.shape.global_size
    block = step.shape.local_size or usual_local_size(whole)
    grid = tuple(size // n for size, n in zip(whole, block, strict=True))
    for sizes, limits in ((grid, _MAX_GRID), (block, _MAX_BLOCK)):
        if any(size > limit for size, limit in zip(sizes, limits, strict=False)):
            raise VariantError(f"A launch of {grid} blocks of {block} is over CUDA's limits.")
    sources = tuple(arg if isinstance(arg, int) else None for arg in step.args)
    numbers = (int.from_bytes(a, "little", signed=True) for a in step.args if isinstance(a, bytes))
    return _Launch((step.kernel, block, sources), (*grid, *numbers))


def _repetitions(launches: Sequence[_Launch]) -> Iterator[tuple[int, int, int]]:
    """The first launch of each stretch, how many make a round, and how many rounds it has."""
    first = 0
    while first < len(launches):
        best = 1, 1
        for period in range(1, _LONGEST_ROUND + 1):
            end = first + period
            while end < len(launches) and launches[end].call == launches[end - period].call:
                end += 1
            rounds = (end - first) // period
            if rounds >= _LEAST_ROUNDS and period * rounds >= math.prod(best) + 2 * period - 1:
                best = period, rounds
            if end == len(launches):
                break
        yield first, *best
        first += math.prod(best)


def _by_round(values: Sequence[int], tables: list[str]) -> str:
    """A formula of `round`, or else an entry of a new table."""
    start, step = values[0], values[min(1, len(values) - 1)] - values[0]
    if all(value == start + step * i for i, value in enumerate(values)):
        return f"{start} {'+-'[step < 0]} {abs(step)} * round" if step else str(start)
    name = f"table{sum(line.startswith('static') for line in tables)}"
    rows = textwrap.wrap(", ".join(map(str, values)), 88)
    tables += [*braced(f"static const long long {name}[] =", rows)[:-1], "};"]
    return f"{name}[round]"
