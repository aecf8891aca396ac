"""Keeping from libclang what would overflow its stack, and with it end the process."""

import re
from dataclasses import dataclass

_MAX_DEPTH = 1500
"""Far beyond what the IR takes, and a fraction of what libclang's stack of 8 MiB holds."""
_TOKEN = re.compile(
    r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[;}]\s*else\b|=\s*\{|sizeof|\bdo\b"""
    r"|[-+*/%&|^~!<>=?:,;(){}\[\]]"
)


@dataclass
class _Level:
    is_list: bool
    """An initialiser, whose commas nest nothing."""
    links: int = 0
    """Operators and the like in the present statement, each of which may add a level."""


def without_deep_nests(text: str) -> tuple[str, int]:
    """With each function that nests too deeply emptied; and the line of the first, or 0."""
    levels, depth, start, is_deep = [_Level(False)], 0, 0, False
    spans: list[tuple[int, int]] = []
    for match in _TOKEN.finditer(f"{text};"):
        token = match[0]
        if token[0] in ")]}" and len(levels) > 1:
            depth -= levels.pop().links
        level = levels[-1]
        if token == ";" or (token == "}" and not level.is_list) or (token == "," and level.is_list):
            depth, level.links = depth - level.links, 0
            if len(levels) == 1:
                spans += [(start, min(match.start(), len(text)))] * is_deep
                start, is_deep = match.end(), False
        elif token[0] not in "\"')]":
            depth, level.links = depth + 1, level.links + 1
            is_deep |= depth > _MAX_DEPTH
        if token == "{" and len(levels) == 1:
            start = match.end()
        if token[-1] in "([{":
            levels.append(_Level(token[-1] == "{" and (token[0] == "=" or level.is_list)))
    for first, end in spans:
        text = text[:first] + re.sub(r"[^\n]", " ", text[first:end]) + text[end:]
    return text, text.count("\n", 0, spans[0][0]) + 1 if spans else 0
