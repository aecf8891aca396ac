"""Commands' texts may hold secrets, so they stay in one private file.

The daemon, the history and all that is made from it know a command by its program and a digest.
"""

import contextlib
import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from hetsched.home import append_lines, appending

_FILE = "commands"
_PUBLIC = re.compile(r"(?s).*\[([0-9a-f]{12})\]")
_MOST_BYTES = 8 << 20
"""Some tens of thousands of commands. Then the older half is forgotten."""


def public(name: str, text: str) -> str:
    return f"{name} [{_digest(text)}]".lstrip()


def without_text(title: str) -> str:
    """For a title from a history that may still hold the text itself."""
    return title if not title or _PUBLIC.fullmatch(title) else public("", title)


def keep(folder: Path, texts: Iterable[str]) -> None:
    """Each is one line. If they cannot be kept, their digests are shown."""
    with contextlib.suppress(OSError):
        append_lines(folder / _FILE, (f"{time.time():.0f} {text}" for text in texts), _MOST_BYTES)


def forget(folder: Path, is_stale: Callable[[float, str], bool]) -> None:
    """`is_stale` is given when a text was kept, and the text."""
    with contextlib.suppress(FileNotFoundError), appending(folder / _FILE) as file:
        file.seek(0)
        kept = [f"{when:.0f} {text}\n" for when, text in _entries(file) if not is_stale(when, text)]
        file.truncate(0)
        file.writelines(kept)


def reader(folder: Path) -> Callable[[str], str]:
    """From a public title to its text, if that is this user's and has not been cleaned away."""
    texts = {}
    with contextlib.suppress(OSError), (folder / _FILE).open(errors="replace") as file:
        texts = {_digest(text): text for _, text in _entries(file)}
    return lambda title: texts.get(m[1], title) if (m := _PUBLIC.fullmatch(title)) else title


def _entries(file: IO[str]) -> Iterator[tuple[float, str]]:
    for when, _, text in (line.removesuffix("\n").partition(" ") for line in file):
        yield from [(float(when), text)] if when.isdecimal() else ()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
