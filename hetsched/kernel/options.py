"""Build options, read as they are on their way from PyOpenCL to a compiler.

PyOpenCL splits a string as a shell would, and takes a list as it is. The driver then groups by
double quotes and removes them; single quotes are C's, as in `-DSEP='7'`.
"""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from hetsched.errors import UsageError

_TAKE_A_VALUE = ("-D", "-I", "-U", "-include")
_QUOTED = r"""\\"|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*["]"""
_WORD = re.compile(rf"(?:{_QUOTED}|\S)+")


def split_options(options: str | Sequence[str]) -> tuple[str, ...]:
    """One word for each option, with its value attached, then `PYOPENCL_BUILD_OPTIONS`."""
    try:
        given = shlex.split(options) if isinstance(options, str) else _words_of_list(options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot read the build options {options!r}: {error}.") from None
    words: list[str] = []
    for word in (*given, *_WORD.findall(os.environ.get("PYOPENCL_BUILD_OPTIONS", ""))):
        word = re.sub(_QUOTED, _unquoted, word)
        if words and words[-1] in _TAKE_A_VALUE:
            words[-1] += word
        else:
            words.append(word)
    if words and words[-1] in _TAKE_A_VALUE:
        raise UsageError(f"The build option {words[-1]} needs a value after it.")
    return tuple(words)


def without_headers(options: str) -> str:
    """A driver's options as they are written, less those that name headers or their folders."""
    kept, words = [], iter(_WORD.findall(options))
    for word in words:
        if word in ("-I", "-include"):
            next(words, "")
        elif not word.lstrip('"').startswith(("-I", "-include")):
            kept.append(word)
    return " ".join(kept)


def definitions(options: Iterable[str]) -> dict[str, str]:
    """The macros that `-D` and `-U` leave defined."""
    macros = {}
    for word in options:
        if word.startswith("-D"):
            name, equals, value = word[2:].partition("=")
            macros[name] = value if equals else "1"
        elif word.startswith("-U"):
            macros.pop(word[2:], None)
    return macros


def _words_of_list(options: Sequence[str]) -> list[str]:
    words: list[str] = []
    for item in map(os.fsdecode, options):
        names_folder = words[-1:] == ["-I"] or item.startswith("-I")
        whole = names_folder and Path(item.removeprefix("-I")).is_dir()
        words += [item] if whole else _WORD.findall(item)
    return words


def _unquoted(match: re.Match[str]) -> str:
    text, inside = match[0], match[0][1:-1]
    if text == '\\"':
        return '"'
    if text[0] == '"':
        return inside.replace('\\"', '"')
    # No driver takes `-DX='a b'`, so there the quotes can only be meant as a shell's.
    return inside if len(inside) > 2 and re.search(r'[\s"=/]', inside) else text
