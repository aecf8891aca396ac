"""A program's text and options, with its includes gathered into one piece.

Builds are lazy, so a header may have changed or gone by the time that a device compiles.
Gathering them up front means that every device builds the text that was analysed.
"""

import hashlib
import importlib.util
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hetsched.errors import BuildError, UsageError
from hetsched.textfile import read_text

MAX_SOURCE_BYTES = 4 << 20
MAX_INCLUDE_DEPTH = 32

_INCLUDE = re.compile(r'\s*#\s*include\s*(?:"([^"]+)"|<([^>]+)>)')
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")
_BRANCH_END = re.compile(r"\s*#\s*(else|elif|endif)\b")
_COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Source:
    """A whole program without comments."""

    lines: tuple[str, ...]
    origins: tuple[tuple[str, int], ...]
    """The file and line that each of `lines` came from."""
    options: tuple[str, ...]
    """Build options, with each `-D` and `-I` as one word."""
    include_folders: tuple[Path, ...]

    def where(self, line: int) -> str:
        """`file:line` for a line of `lines`, counted from 1."""
        name, number = self.origins[max(1, min(line, len(self.origins))) - 1]
        return f"{name}:{number}"

    def for_driver(self) -> str:
        """The text, marked so that a compiler's messages name the user's files and lines."""
        out = []
        expected = None
        for line, (name, number) in zip(self.lines, self.origins, strict=True):
            if (name, number) != expected:
                plain = re.sub(r"[^\w./<> -]", "_", name, flags=re.ASCII)
                out.append(f'#line {number} "{plain}"')
            out.append(line)
            # A marker inside a skipped branch has no effect, so repeat it after the branch.
            skipped = _BRANCH_END.match(line) and not line.endswith("\\")
            expected = None if skipped else (name, number + 1)
        return "\n".join(out) + "\n"


def load_source(source: str | os.PathLike[str], options: str | Sequence[str] = "") -> Source:
    """Read OpenCL C from text or from a path."""
    words = _split_options(options)
    if isinstance(source, os.PathLike):
        path = Path(source)
        text, name, folder = read_text(path, MAX_SOURCE_BYTES), path.name, path.absolute().parent
    elif not isinstance(source, str):
        raise UsageError(f"A program is OpenCL C text or a Path, not {type(source).__name__}.")
    elif re.fullmatch(r"[^\n;{}]+\.cl?", source.strip()):
        raise UsageError(f"{source!r} looks like a file's name. Pass Path({source!r}) instead.")
    else:
        text, name, folder = source.removeprefix("\ufeff"), "<source>", Path.cwd()
    folders = [Path(word[2:]).absolute() for word in words if word.startswith("-I")]
    folders += [folder, *_pyopencl_headers()]
    gatherer = _Gatherer(folders)
    gatherer.add(text, name, folder, ())
    return Source(tuple(gatherer.lines), tuple(gatherer.origins), words, tuple(folders))


def _pyopencl_headers() -> list[Path]:
    spec = importlib.util.find_spec("pyopencl")
    return [Path(spec.origin).parent / "cl"] if spec and spec.origin else []


def _split_options(options: str | Sequence[str]) -> tuple[str, ...]:
    try:
        if isinstance(options, str):
            given = shlex.split(options)
        else:
            # PyOpenCL joins a list with spaces, so one item may hold several options.
            given = []
            for item in map(os.fspath, options):
                names_folder = given[-1:] == ["-I"] or item.startswith("-I")
                whole = names_folder and Path(item.removeprefix("-I")).is_dir()
                given += [item] if whole else shlex.split(item)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot read the build options {options!r}: {error}.") from None
    words: list[str] = []
    for word in given:
        if words and words[-1] in ("-D", "-I", "-U"):
            words[-1] += word
        else:
            words.append(word)
    if words and words[-1] in ("-D", "-I", "-U"):
        raise UsageError(f"The build option {words[-1]} needs a value after it.")
    return tuple(words)


def _too_long() -> BuildError:
    return BuildError(
        f"The source with its includes is over the limit of {MAX_SOURCE_BYTES >> 20} MiB. "
        "Split the program, or pass large tables as arguments."
    )


def _strip_comments(text: str) -> str:
    """Blank out comments. The lines that one spanned follow its line, so numbers hold."""
    parts: list[str] = []
    owed = position = 0
    for match in _COMMENT_OR_LITERAL.finditer(text + "\n//"):
        before = text[position : match.start()]
        if owed and (end := re.search(r"(?<!\\)\n", before)):
            before, owed = before[: end.end()] + "\n" * owed + before[end.end() :], 0
        position = match.end()
        is_comment = match[0].startswith("/")
        parts += [before, " " if is_comment else match[0]]
        owed += match[0].count("\n") if is_comment else 0
    return "".join(parts)


class _Gatherer:
    def __init__(self, folders: list[Path]) -> None:
        self.lines: list[str] = []
        self.origins: list[tuple[str, int]] = []
        self._folders = folders
        self._size = 0

    def add(self, text: str, name: str, folder: Path, parents: tuple[Path, ...]) -> None:
        self._size += len(text) + 64
        if self._size > MAX_SOURCE_BYTES + 64:
            raise _too_long()
        if len(parents) > MAX_INCLUDE_DEPTH:
            raise BuildError(f"{name}: includes nest deeper than the limit of {MAX_INCLUDE_DEPTH}.")
        text = re.sub(r"\r\n?", "\n", text).replace("\0", " ").rstrip("\x1a")
        text = re.sub(r"\\[ \t]+\n", "\\\\\n", text).replace("\xa0", " ")
        lines = _strip_comments(text).split("\n")
        once = bool(parents) and any(map(_PRAGMA_ONCE.match, lines))
        if once:
            guard = (
                "HETSCHED_ONCE_"
                + hashlib.sha256(" ".join(" ".join(lines).split()).encode()).hexdigest()[:16]
            )
            self._emit(f"#ifndef {guard}", name, 1)
            self._emit(f"#define {guard}", name, 1)
        for number, line in enumerate(lines, 1):
            match = _INCLUDE.match(line)
            path = self._find(match[1] or match[2], folder) if match else None
            if match and path is not None and path not in parents:
                self.add(
                    read_text(path, MAX_SOURCE_BYTES),
                    match[1] or match[2],
                    path.parent,
                    (*parents, path),
                )
            else:
                # An include that is not found stays: it may be in a branch that is skipped.
                self._emit("" if path or _PRAGMA_ONCE.match(line) else line, name, number)
        if once:
            self._emit("#endif", name, len(lines))

    def _emit(self, line: str, name: str, number: int) -> None:
        self.lines.append(line.rstrip())
        self.origins.append((name, number))

    def _find(self, name: str, folder: Path) -> Path | None:
        candidates = (base / name for base in (folder, *self._folders))
        return next((path.resolve() for path in candidates if path.is_file()), None)
