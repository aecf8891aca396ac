"""Gathering a program and every header that a compiler could read into one text.

Conditions are not evaluated: the header of an `#include` in a skipped branch is gathered too,
and the compiler skips it there. So the text serves every device.
"""

import hashlib
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hetsched.errors import BuildError
from hetsched.textfile import read_bytes, read_text

MAX_SOURCE_BYTES = 4 << 20
MAX_INCLUDE_DEPTH = 32
MAX_SELF_INCLUSIONS = 3
"""A header without a guard may include itself, as X-macros do. Each level multiplies the text."""
MAX_HEADER_CHOICES = 256
"""Combinations of definitions that are tried for the macros that name one header."""

_MAYBE_A_DIRECTIVE = re.compile(r"[#\\]|%:|\?\?=")
_HASH = re.compile(r"^(\s*)(?:%:|\?\?=)")
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(.*)")
_HEADER_NAME = re.compile(r'"([^"]+)"|<([^>]+)>')
_HAS_INCLUDE = re.compile(rf"__has_include\s*\(\s*(?:{_HEADER_NAME.pattern})\s*\)")
_PRAGMA_ONCE = re.compile(r"\s*#\s*pragma\s+once\b")
_GUARD = re.compile(r"\s*#\s*(?:ifndef|if\s*!\s*defined)[\s(]*(\w+)[\s)]*#\s*define\s+\1\b")
COMMENT_OR_LITERAL = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.DOTALL
)
_FROM_OPTIONS = -1
"""In place of a line's index, for a definition made by `-D`."""

Origin = tuple[str, int]


class Gatherer:
    def __init__(
        self,
        folders: Sequence[Path],
        macros: Mapping[str, str],
        read: Callable[[Path, int], str] = read_text,
    ) -> None:
        self._read = read
        self.header_macros: set[str] = set()
        """Those on which the name of some header depends."""
        self._folders = folders
        self._lines: list[str] = []
        self._origins: list[str] = []
        self._size = 0
        self._definitions: defaultdict[str, dict[int, str]] = defaultdict(dict)
        """For each macro: what follows `#define`, by the index of the directive's last line."""
        for name, value in macros.items():
            self._definitions[name.partition("(")[0]][_FROM_OPTIONS] = f"{name} {value}"

    def result(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The lines, and `file:line` for each.

        Each definition of a macro that names a header records that it is the one in force.
        """
        lines, origins = list(self._lines), list(self._origins)
        tagged = {at: name for name in self.header_macros for at in self._definitions[name]}
        for at in sorted(tagged.keys() - {_FROM_OPTIONS}, reverse=True):
            lines[at + 1 : at + 1] = (
                f"#undef {_tag(tagged[at])}",
                f"#define {_tag(tagged[at])} {at + 1}",
            )
            origins[at + 1 : at + 1] = [origins[at]] * 2
        return tuple(lines), tuple(origins)

    def add(self, text: str, name: str, folder: Path, parents: tuple[Path, ...] = ()) -> None:
        self._size += len(text) + 64
        if self._size > MAX_SOURCE_BYTES + 64:
            raise BuildError(
                f"The source with its includes is over the limit of {MAX_SOURCE_BYTES >> 20} MiB. "
                "Split the program, or pass large tables as arguments."
            )
        if len(parents) > MAX_INCLUDE_DEPTH:
            raise BuildError(f"{name}: includes nest deeper than the limit of {MAX_INCLUDE_DEPTH}.")
        lines = _clean(text).split("\n")
        once = bool(parents) and any(map(_PRAGMA_ONCE.match, lines))
        if once:
            self._open_guard(" ".join(" ".join(lines).split()), (name, 1))
        first = 0
        for last, line in enumerate(lines, 1):
            if first + 1 == last and not _MAYBE_A_DIRECTIVE.search(line):
                self._emit(line, (name, first := last))
            elif not line.endswith("\\") or last == len(lines):
                self._add_line(lines[first:last], (name, first + 1), folder, parents)
                first = last
        if once:
            self._emit("#endif", (name, len(lines)))

    def _add_line(
        self, parts: list[str], origin: Origin, folder: Path, parents: tuple[Path, ...]
    ) -> None:
        """`parts` are joined by backslashes."""
        parts[0] = _HASH.sub(r"\1#", parts[0])
        line = "".join(part.removesuffix("\\") for part in parts)
        kind, rest = match.groups() if (match := _DIRECTIVE.match(line)) else ("", "")
        if kind in ("include", "include_next", "import"):
            if not _HEADER_NAME.match(rest):
                return self._include_by_macro(kind, rest, origin, folder, parents)
            return self._include(kind, rest, origin, folder, parents)
        if kind == "embed" and (path := self._find(rest, folder)):
            # The compiler reads this file itself, so the text only vouches for its contents.
            self._emit(
                f"#define HETSCHED_EMBED_{_digest(read_bytes(path, MAX_SOURCE_BYTES))}", origin
            )
            parts = [f'#embed "{path}"{_HEADER_NAME.sub("", rest, count=1)}']
        elif "__has_include" in line:
            parts = [_HAS_INCLUDE.sub(lambda m: "1" if self._has(m, folder) else m[0], line)]
        elif _PRAGMA_ONCE.match(line):
            parts = [""]
        for offset, part in enumerate(parts):
            self._emit(part, (origin[0], origin[1] + offset))
        if kind == "define" and (macro := re.match(r"\w+", rest)):
            self._definitions[macro[0]][len(self._lines) - 1] = rest

    def _include(
        self, kind: str, header: str, origin: Origin, folder: Path, parents: tuple[Path, ...]
    ) -> None:
        path = self._find(header, folder, skip=parents if kind == "include_next" else ())
        if path is None:
            # It may be in a branch that is skipped, or among a compiler's own headers.
            return self._emit(f"#{kind} {header}", origin)
        # A link's own includes are looked for beside the link.
        text, beside, path = self._read(path, MAX_SOURCE_BYTES), path.parent, path.resolve()
        if path in parents and _is_guarded(text):
            return self._emit("", origin)
        if parents.count(path) > MAX_SELF_INCLUSIONS:
            return self._emit(f"#error includes itself over {MAX_SELF_INCLUSIONS} times", origin)
        if kind == "import":
            self._open_guard(text, origin)
        self.add(text, _bare(header), beside, (*parents, path))
        if kind == "import":
            self._emit("#endif", origin)

    def _include_by_macro(
        self, kind: str, words: str, origin: Origin, folder: Path, parents: tuple[Path, ...]
    ) -> None:
        """Gather each header that `words` can name, under the definitions that name it."""
        macros = self._macros_behind(words)
        self.header_macros.update(macros)
        choices = [[None, *self._definitions[name]] for name in macros]
        if math.prod(map(len, choices)) > MAX_HEADER_CHOICES:
            raise BuildError(
                f"{origin[0]}:{origin[1]}: the macros that name this header can be defined in over "
                f"{MAX_HEADER_CHOICES} ways. Write the header's name out."
            )
        conditions: defaultdict[str, list[str]] = defaultdict(list)
        for choice in itertools.product(*choices):
            chosen = dict(zip(macros, choice, strict=True))
            made = [self._definitions[name][at] for name, at in chosen.items() if at is not None]
            header = _expanded(words, made)
            # Drivers strip the quotes from `-DH="v.h"`.
            header = header if _HEADER_NAME.match(header) else f'"{header}"'
            if self._find(header, folder):
                conditions[header].append(" && ".join(map(_in_force, chosen.items())) or "1")
        self._emit("#if 0", origin)
        for header, ways in conditions.items():
            self._emit(f"#elif {' || '.join(ways)}", origin)
            self._include(kind, header, origin, folder, parents)
        for line in ("#else", f"#{kind} {words}", "#endif"):
            self._emit(line, origin)

    def _macros_behind(self, words: str) -> list[str]:
        found: list[str] = []
        texts = [words]
        for text in texts:
            for name in re.findall(r"\w+", re.sub(r'"[^"]*"', "", text)):
                if name not in found and self._definitions.get(name):
                    found.append(name)
                    texts += self._definitions[name].values()
        return found

    def _open_guard(self, contents: str, origin: Origin) -> None:
        guard = f"HETSCHED_ONCE_{_digest(contents.encode(errors='surrogateescape'))}"
        self._emit(f"#ifndef {guard}", origin)
        self._emit(f"#define {guard}", origin)

    def _emit(self, line: str, origin: Origin) -> None:
        self._lines.append(line.rstrip())
        self._origins.append(f"{origin[0]}:{origin[1]}")

    def _has(self, question: re.Match[str], folder: Path) -> bool:
        return self._find(f'"{question[1] or question[2]}"', folder) is not None

    def _find(self, header: str, folder: Path, skip: Sequence[Path] = ()) -> Path | None:
        bases = (*self._folders, folder) if header.startswith("<") else (folder, *self._folders)
        candidates = [base / _bare(header) for base in bases]
        if any(path.exists() and not path.is_file() and not path.is_dir() for path in candidates):
            raise BuildError(f"The header {header} is a device or a pipe. Include a plain file.")
        return next((p for p in candidates if p.is_file() and p.resolve() not in skip), None)


def _expanded(words: str, macros: Sequence[str]) -> str:
    """`macros` are given as they would follow `#define`."""
    from pcpp import Preprocessor  # slow to load, and few programs need it here

    (preprocessor := Preprocessor()).parse("".join(f"#define {m}\n" for m in macros) + f"{words}\n")
    return "".join(token.value for token in iter(preprocessor.token, None)).strip()


def _bare(header: str) -> str:
    return (match[1] or match[2]) if (match := _HEADER_NAME.match(header)) else ""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _tag(macro: str) -> str:
    return f"HETSCHED_DEFINED_AT_{macro}"


def _in_force(definition: tuple[str, int | None]) -> str:
    name, at = definition
    return f"!defined({name})" if at is None else f"defined({name}) && {_tag(name)} == {at + 1}"


def _is_guarded(text: str) -> bool:
    """Whether including it within itself surely adds nothing."""
    lines = (text := _clean(text).strip()).split("\n")
    if any(map(_PRAGMA_ONCE.match, lines)):
        return True
    if not (guard := _GUARD.match(text)) or re.search(rf"#\s*undef\s+{guard[1]}\b", text):
        return False
    depth = 0
    for number, line in enumerate(lines, 1):
        kind = match[1] if (match := _DIRECTIVE.match(line)) else ""
        depth += kind.startswith("if") - (kind == "endif")
        if not depth or (depth == 1 and kind.startswith("el")):
            return number == len(lines)
    return False


def _clean(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", text).replace("\0", " ").rstrip("\x1a")
    return _strip_comments(re.sub(r"\\[ \t]+\n", "\\\\\n", text))


def _strip_comments(text: str) -> str:
    """Blank out comments. The lines that one spanned follow its line, so numbers hold."""
    parts: list[str] = []
    owed = position = 0
    for match in COMMENT_OR_LITERAL.finditer(text + "\n//"):
        before = text[position : match.start()].replace("\xa0", " ")
        if owed and (end := re.search(r"(?<!\\)\n", before)):
            before, owed = before[: end.end()] + "\n" * owed + before[end.end() :], 0
        position = match.end()
        is_comment = match[0].startswith("/")
        parts += [before, " " if is_comment else match[0]]
        owed += match[0].count("\n") if is_comment else 0
    return "".join(parts)
