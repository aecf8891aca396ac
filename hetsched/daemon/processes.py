"""What Linux tells of the clients' processes."""

import contextlib
from pathlib import Path

GRANT_VARIABLE = "HETSCHED_GRANT"
"""Set in a process that holds a device because its parent was granted it."""


def state_of(pid: int) -> str:
    """`T` is stopped, and `Z` or `X` ended."""
    try:
        return (
            Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0].decode().upper()
        )
    except (OSError, IndexError):
        return "X" if pid else ""


def inherited_tokens() -> set[str]:
    """The grants that some living process of this user has inherited."""
    prefix, tokens = f"{GRANT_VARIABLE}=".encode(), set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            entries = (path / "environ").read_bytes().split(b"\0")
            tokens |= {
                e[len(prefix) :].decode(errors="replace") for e in entries if e.startswith(prefix)
            }
    return tokens
