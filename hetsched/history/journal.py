"""The latest invocations of `run` and `batch`, for `hetsched report`.

The history holds jobs and launches. It knows nothing of a command that failed before its first,
nor of the time around them. Like the history, this file holds no argument's text.
"""

import contextlib
from pathlib import Path

import msgspec

from hetsched.home import append_lines

_FILE = "journal"
_MOST_BYTES = 1 << 20
"""Some thousands of invocations. Then the older half is forgotten."""


class Invocation(msgspec.Struct, frozen=True):
    """It is written when it begins, and again when it has ended."""

    id: str
    """The titles of its jobs begin with this."""
    title: str
    alone: str
    """The title of the command that runs the same work on one device, called DEVICE."""
    started: float
    """Since the epoch."""
    seconds: float | None = None
    status: int | None = None
    """Negative for a signal."""
    work: str = ""
    """Equal for the same programs with the same arguments, in the same folder."""
    working_seconds: float = 0.0
    """From its first program's start to its last one's end."""
    offered: tuple[str, ...] = ()
    """The devices that it could have used."""
    used: tuple[str, ...] = ()
    per_launch: bool = False
    notes: tuple[str, ...] = ()
    launches: int = 0
    """As the platform has counted them, which a crash does not lose."""


def write(folder: Path, invocation: Invocation) -> None:
    with contextlib.suppress(OSError):  # a full disk must not fail the command
        append_lines(folder / _FILE, [msgspec.json.encode(invocation).decode()], _MOST_BYTES)


def read(folder: Path) -> list[Invocation]:
    """Oldest first. A line that a crash has cut short is passed over."""
    found: dict[str, Invocation] = {}
    with contextlib.suppress(OSError):
        for line in (folder / _FILE).read_bytes().splitlines():
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                invocation = msgspec.json.decode(line, type=Invocation)
                found[invocation.id] = invocation
    return list(found.values())
