"""The variables that put a program on hetsched's OpenCL platform, and taking them back."""

import json
import os
from collections.abc import Mapping

PREFIX = "HETSCHED_PLATFORM_"
_OUTER = f"{PREFIX}OUTER"

Changes = dict[str, str | None]
"""None for a variable that is unset."""
undone: Changes = {}
"""What `leave_platform` has changed."""


def reversible(changes: Changes, outer: Mapping[str, str] = os.environ) -> Changes:
    return {**changes, _OUTER: json.dumps({name: outer.get(name) for name in changes})}


def leave_platform() -> None:
    """hetsched itself must see the real devices, also in a shell that is on the platform."""
    if _OUTER not in os.environ:
        return
    undone.update(json.loads(os.environ[_OUTER]) | {_OUTER: None})
    for name, value in undone.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
