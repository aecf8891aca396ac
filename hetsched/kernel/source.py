"""A program's text and options, with its includes gathered into one piece.

Builds are lazy, so a header may have changed or gone by the time that a device compiles.
Gathering them up front means that every device builds the text that was analysed.
"""

import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hetsched.errors import UsageError
from hetsched.kernel.includes import MAX_SOURCE_BYTES, Gatherer
from hetsched.kernel.options import definitions, split_options
from hetsched.textfile import read_text

_CUDA_SUFFIXES = (".cu", ".cuh", ".hip")
_OPENCL_KERNEL = re.compile(r"\b__kernel\b|\bkernel\s+(void|__attribute__)\b")
_INSTANCE = re.compile(r"[\w:]+\s*<[\w\s,:<>*+/()-]*>")
_BRANCH_END = re.compile(r"\s*#\s*(else|elif|endif)\b")


@dataclass(frozen=True, slots=True)
class Source:
    """A whole program without comments."""

    lines: tuple[str, ...]
    origins: tuple[str, ...]
    """The `file:line` that each of `lines` came from."""
    options: tuple[str, ...]
    """Build options, with each `-D` and `-I` as one word."""
    header_macros: frozenset[str] = frozenset()
    """Macros that name headers. Another `-D` for one would need the headers gathered again."""
    cuda: bool = False
    instances: tuple[str, ...] = ()
    """Of CUDA kernel templates, such as `scan<float, 256>`, besides those that the host names."""

    def where(self, line: int) -> str:
        """`file:line` for a line of `lines`, counted from 1."""
        return self.origins[max(1, min(line, len(self.origins))) - 1]

    def for_driver(self) -> str:
        """The text, marked so that a compiler's messages name the user's files and lines."""
        out = []
        expected = None
        for line, origin in zip(self.lines, self.origins, strict=True):
            name, _, number = origin.rpartition(":")
            if origin != expected:
                plain = re.sub(r"[^\w./<> -]", "_", name, flags=re.ASCII)
                out.append(f'#line {number} "{plain}"')
            out.append(line)
            # A marker inside a skipped branch has no effect, so repeat it after the branch.
            skipped = _BRANCH_END.match(line) and not line.endswith("\\")
            expected = None if skipped else f"{name}:{int(number) + 1}"
        return "\n".join(out) + "\n"


def load_source(source: str | os.PathLike[str], options: str | Sequence[str] = "") -> Source:
    """Read OpenCL C from text or from a path."""
    words, (text, name, folder) = split_options(options), text_of(source)
    return gather(text, name, words, Path.cwd(), folder, [folder, *_pyopencl_headers()])


def text_of(source: str | os.PathLike[str]) -> tuple[str, str, Path]:
    """With the name that messages give it, and the folder of its headers."""
    if isinstance(source, os.PathLike):
        path = Path(source)
        return read_text(path, MAX_SOURCE_BYTES), path.name, path.absolute().parent
    if not isinstance(source, str):
        raise UsageError(f"A program is OpenCL C text or a Path, not {type(source).__name__}.")
    if re.fullmatch(r"[^\n;{}]+\.(cl?|cuh?|hip)", source.strip()):
        raise UsageError(f"{source!r} looks like a file's name. Pass Path({source!r}) instead.")
    return source.removeprefix("\ufeff"), "<source>", Path.cwd()


def gather(
    text: str,
    name: str,
    words: Sequence[str],
    cwd: Path,
    folder: Path,
    others: Sequence[Path],
    read: Callable[[Path, int], str] = read_text,
) -> Source:
    """The text lies in `folder`. Headers may also lie under `-I`, in `others` and in `cwd`."""
    folders = [cwd / word[2:] for word in words if word.startswith("-I")]
    gatherer = Gatherer([*folders, *others, cwd], definitions(words), read)
    for word in words:
        if word.startswith("-include"):
            gatherer.add(f'#include "{word.removeprefix("-include")}"', "<options>", cwd)
    gatherer.add(text, name, folder)
    lines, origins = gatherer.result()
    kept = tuple(word for word in words if not word.startswith("-include"))
    return Source(lines, origins, kept, frozenset(gatherer.header_macros))


def load_any_source(
    source: str | os.PathLike[str], options: str | Sequence[str] = "", kernel: str | None = None
) -> Source:
    """The same for OpenCL C, CUDA or HIP. `kernel` may name an instance of a template."""
    loaded = load_source(source, options)
    text = "\n".join(loaded.lines)
    named = isinstance(source, os.PathLike) and Path(source).suffix.lower() in _CUDA_SUFFIXES
    if not named and ("__global__" not in text or _OPENCL_KERNEL.search(text)):
        return loaded
    wanted = [kernel] if isinstance(kernel, str) and _INSTANCE.fullmatch(kernel) else []
    return replace(loaded, cuda=True, instances=tuple(wanted))


def _pyopencl_headers() -> list[Path]:
    spec = importlib.util.find_spec("pyopencl")
    return [Path(spec.origin).parent / "cl"] if spec and spec.origin else []
