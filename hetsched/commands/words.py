"""Splitting a line into words as a shell would. What only a running shell could do is refused."""

import glob
import os
import re

from hetsched.errors import FormatError

_PIECE = re.compile(
    r"""(?P<space>\s+)|(?P<bare>[^\s'"\\]+)|\\(?P<escaped>.)|'(?P<single>[^']*)'"""
    r"""|"(?P<double>(?:[^"\\]++|\\.)*+)"|(?P<open>.)""",
    re.DOTALL,
)
_EXPANSION = r"""`|\$[({\w@*#?$!-]"""
_NEEDS_SHELL = {"bare": re.compile(rf"[|&;<>]|{_EXPANSION}"), "double": re.compile(_EXPANSION)}
_ESCAPED_IN_QUOTES = re.compile(r"""\\([$`"\\])""")
_HOME = re.compile(r"(?a)([A-Za-z_]\w*=)?(~[^/]*)")
_LONGEST_PATTERN = 4096
"""PATH_MAX. A longer word names no file."""


def split(line: str) -> list[str]:
    """Without a trailing comment. `~` and patterns of file names are expanded."""
    words: list[str] = []
    pieces: list[tuple[str, bool]] = []
    for match in _PIECE.finditer(f"{line} "):
        kind = match.lastgroup or ""
        text = match[kind]
        if kind == "open":
            raise FormatError("No closing quotation mark was found.")
        if kind == "bare" and not pieces and text.startswith("#"):
            break
        if kind == "space":
            words += _expanded(pieces) if pieces else []
            pieces = []
            continue
        unescaped = _ESCAPED_IN_QUOTES.sub("_", text) if kind == "double" else text
        if kind in _NEEDS_SHELL and (syntax := _NEEDS_SHELL[kind].search(unescaped)):
            raise FormatError(
                f"No shell is there to read {syntax[0]!r}. Write sh -c '...' around the command, "
                "or put it in single quotes."
            )
        pieces.append(
            (_ESCAPED_IN_QUOTES.sub(r"\1", text) if kind == "double" else text, kind == "bare")
        )
    if pieces:
        raise FormatError("The line ends in a backslash. Write each command on one line.")
    return words


def _expanded(pieces: list[tuple[str, bool]]) -> list[str]:
    """Each piece comes with whether it stood outside quotes."""
    first, is_bare = pieces[0]
    if is_bare and (home := _HOME.match(first)) and (home.end() < len(first) or len(pieces) == 1):
        folder = os.path.expanduser(home[2])  # noqa: PTH111 (Path's raises on an unknown user)
        pieces = [((home[1] or "") + folder, False), (first[home.end() :], True), *pieces[1:]]
    word = "".join(text for text, _ in pieces)
    if len(word) > _LONGEST_PATTERN or not any(
        bare and re.search(r"[*?[]", t) for t, bare in pieces
    ):
        return [word]
    pattern = "".join(text if bare else glob.escape(text) for text, bare in pieces)
    return sorted(glob.glob(pattern)) or [word]  # noqa: PTH207 (Path's takes no absolute pattern)
