"""Help in the words of a command line. Typer's would show Python's types and every range."""

import re
from collections.abc import Callable
from typing import Any

_PLACEHOLDERS = {"int": "N", "float": "NUMBER", "path": "PATH", "str": "TEXT"}
_TYPE = re.compile(r" <(?:list\[)?(int|float|path|str)\b[^>|]*>", re.IGNORECASE)
_RANGE = re.compile(r"(?:; |  \[)(?:-?[\d.e+]+<=?)?x[<>]=?-?[\d.e+]+\]$")


def tidy(command: Any) -> None:
    """Of a command of Click's, and of those under it."""
    command.short_help = " ".join((command.help or "").partition("\n\n")[0].split())
    for param in command.params:
        param.get_help_record = _tidied(param.get_help_record)
    for own in getattr(command, "commands", {}).values():
        tidy(own)


def _tidied(record: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def tidied(context: Any) -> tuple[str, str] | None:
        if (found := record(context)) is None:
            return None
        name, text = found
        is_option = name.startswith("-") and not name.startswith("-- ")
        name = _TYPE.sub(lambda type: f" {_PLACEHOLDERS[type[1].lower()]}" * is_option, name)
        return name, _RANGE.sub(lambda range: "]" * range[0].startswith(";"), text)

    return tidied
