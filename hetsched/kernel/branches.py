"""Which branches of a program's `#if`s a device takes, as its own compiler says.

The compiler is given the directives alone. They spell their outcome into the names of empty
kernels, which can be read without a launch and without knowing any vendor's macros.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from hetsched.errors import HetschedError
from hetsched.kernel.source import Source

Taken = frozenset[int]
"""The indices of the lines that open the branches taken."""

Compiler = Callable[[str, Sequence[str]], Iterable[str]]
"""Gives the names of the kernels in a text, built with some options."""

_DIRECTIVE = re.compile(r"\s*#\s*(\w+)")
_CONDITIONS = ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef")
_BRANCHES_PER_NAME = 64
"""Drivers make file names of kernels' names, and a macro takes at most 127 arguments."""
_NAME = re.compile(r"hetsched_branches_(\d+)_([01]+)")


def question(source: Source) -> str:
    """A program whose kernels' names, given to `answer`, say which branches are taken."""
    lines, flags = list[str](), list[str]()
    for at, end, kind in _directives(source):
        if kind in (*_CONDITIONS, "else", "endif", "define", "undef", "include"):
            lines += source.lines[at:end]
        if kind in _CONDITIONS:
            flags.append(flag := f"HETSCHED_TAKEN_{at}")
            lines += [f"#undef {flag}", f"#define {flag} 1"]
    params = [f"p{i}" for i in range(_BRANCHES_PER_NAME + 1)]
    head = [f"#define {flag} 0" for flag in flags]
    head.append(f"#define HETSCHED_PASTE({', '.join(params)}) {'##'.join(params)}")
    head.append(f"#define HETSCHED_NAME({', '.join(params)}) HETSCHED_PASTE({', '.join(params)})")
    for start in range(0, len(flags), _BRANCHES_PER_NAME):
        chunk = flags[start : start + _BRANCHES_PER_NAME]
        chunk += ["0"] * (_BRANCHES_PER_NAME - len(chunk))
        name = f"HETSCHED_NAME(hetsched_branches_{start}_, {', '.join(chunk)})"
        lines.append(f"__kernel void {name}(__global int *hetsched_unused) {{}}")
    return "\n".join([*head, *lines, ""])


def answer(source: Source, kernels: Iterable[str]) -> Taken | None:
    """None if the names do not cover every condition."""
    chunks = sorted((int(m[1]), m[2]) for m in map(_NAME.fullmatch, kernels) if m)
    bits = "".join(bits for _, bits in chunks)
    conditions = [at for at, _, kind in _directives(source) if kind in _CONDITIONS]
    if len(bits) < len(conditions):
        return None
    return frozenset(itertools.compress(conditions, map(int, bits)))


def taken_by(source: Source, compilers: Iterable[Compiler]) -> tuple[Taken, ...] | None:
    """The branches that each takes. None if some cannot be asked."""
    text, found = question(source), []
    for kernel_names in compilers:
        try:
            taken = answer(source, kernel_names(text, source.options))
        except HetschedError:
            return None
        if taken is None:
            return None
        found.append(taken)
    return tuple(found)


def decided(source: Source, taken: Taken) -> Source:
    """With each condition replaced by its outcome."""
    lines = list(source.lines)
    for at, end, kind in _directives(source):
        if kind in _CONDITIONS:
            outcome = f"#{'elif' if kind.startswith('elif') else 'if'} {int(at in taken)}"
            lines[at:end] = [outcome] + [""] * (end - at - 1)
    return replace(source, lines=tuple(lines))


def _directives(source: Source) -> Iterator[tuple[int, int, str]]:
    """Each one's range of lines, and its name."""
    first = 0
    for end, line in enumerate(source.lines, 1):
        if not line.endswith("\\"):
            if match := _DIRECTIVE.match(source.lines[first]):
                yield first, end, match[1]
            first = end
