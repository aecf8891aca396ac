"""The variables that put a program on the platform or on one device, and taking them back."""

import json
import os
from collections.abc import Mapping

PREFIX = "HETSCHED_PLATFORM_"
_OUTER = f"{PREFIX}OUTER"
_UNCONFINED = "HETSCHED_UNCONFINED"

Changes = dict[str, str | None]
"""None for a variable that is unset."""
undone: Changes = {}
"""What `leave_platform` has changed."""


def drivers_in(folder: os.PathLike[str]) -> dict[str, str]:
    """Shows every loader these .icd files alone. The CUDA toolkit's adds no slash of its own."""
    return dict.fromkeys(["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"], f"{folder}/")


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


def confining(inner: Mapping[str, str], outer: Mapping[str, str]) -> dict[str, str]:
    """`inner`, with a record of how it differs from `outer`, for `unconfined`."""
    changed = {name for name, _ in inner.items() ^ outer.items()}
    return {**inner, _UNCONFINED: json.dumps({name: outer.get(name) for name in changed})}


def unconfined() -> dict[str, str]:
    """This process's variables, without those that keep a job to its one device."""
    merged = os.environ | json.loads(os.environ.get(_UNCONFINED, "{}")) | {_UNCONFINED: None}
    return {name: value for name, value in merged.items() if value is not None}
