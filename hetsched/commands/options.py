"""The options of a job, which are the same on a command line and in a line of a file."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hetsched.commands import quantities
from hetsched.errors import UsageError
from hetsched.history.requests import Request
from hetsched.opencl.selectors import MAX_CORE, parse_selectors

MAX_JOBS = 100_000
"""Unfinished, in a queue or a batch. All of them are kept in memory."""
FLAGS = ("share", "hold", "per_launch", "fill", "slurm")
REPEATED = ("after", "after_any", "sbatch")
QUEUE_ONLY = ("after", "after_any", "at", "hold", "notify", "timeout", "slurm", "sbatch")
VALUED = (
    *("name", "priority", "deadline", "timeout", "size", "memory", "devices", "pretend"),
    *("gpus", "cpus", "time", "at", "notify", "array"),
)
_MOST = {"priority": 2**62, "gpus": 256, "cpus": MAX_CORE}
_LEAST = {"priority": -(2**62), "gpus": 0, "cpus": 1}
_LONGEST_SECONDS = 1e9
"""As the daemon's protocol allows."""

Options = Mapping[str, Any]
"""By name, as typed. One that is None was not given."""
IdsOf = Callable[[list[str]], list[int]]


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def blank(argv: list[str]) -> Request:
    """With what it takes from this process."""
    try:
        folder = Path.cwd()
    except FileNotFoundError:
        raise UsageError("This folder no longer exists. Change to one that does.") from None
    os.umask(umask := os.umask(0o077))
    selection = os.environ.get("HETSCHED_DEVICES", "")
    return Request(argv, str(folder), devices=selection, umask=umask, fill=False)


def applied(request: Request, options: Options, ids_of: IdsOf | None = None) -> Request:
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if value is None or name == "array":
            continue
        if name == "sbatch":
            fields[name] = (*request.sbatch, *value)
        elif name in REPEATED:
            assert ids_of is not None
            fields[name] = tuple(sorted({*getattr(request, name), *ids_of(value)}))
        else:
            fields["held" if name == "hold" else name] = _value(name, value)
    if fields.get("devices"):
        fields["names_devices"] = True
    request = request._replace(**fields)
    if not request.slurm:
        parse_selectors(request.devices)
    if request.per_launch and (request.gpus is not None or request.cpus or request.share):
        raise UsageError(
            "A job on the platform holds no cards or cores. Leave out --per-launch, or else "
            "--gpus, --cpus and --share."
        )
    if request.share and request.gpus not in (None, 1):
        raise UsageError(f"--share is for a job on one card. Leave out --gpus {request.gpus}.")
    return request


def members(request: Request, array: str | None) -> list[Request]:
    """One for each index of the array, or else the request alone."""
    if array is None:
        return [request]
    ranges = quantities.ranges([array], "The indices of --array")
    if not 0 < sum(map(len, ranges)) <= MAX_JOBS:
        raise UsageError(f"--array takes 1 to {MAX_JOBS:,} indices, as in 1-30.")
    indices = list(dict.fromkeys(index for own in ranges for index in own))
    return [
        request._replace(array_index=index, member=(position, len(indices)))
        for position, index in enumerate(indices)
    ]


def _value(name: str, value: Any) -> Any:
    option = spelled(name)
    if name in _MOST:
        if not _LEAST[name] <= (number := _number(int, value, option)) <= _MOST[name]:
            raise UsageError(f"{option} must be from {_LEAST[name]:,} to {_MOST[name]:,}.")
        return number
    if name in ("timeout", "time"):
        if not (seconds := quantities.duration(value, option)):
            raise UsageError(f"{option} must be above zero. Leave it out for none.")
        return min(seconds, _LONGEST_SECONDS)
    if name in ("deadline", "at"):
        now = time.time()
        return min(quantities.moment(value, now, option), now + _LONGEST_SECONDS)
    if name == "memory":
        return quantities.size(value, option)
    if name == "pretend" and value not in ("cpu", "gpu", "accelerator"):
        raise UsageError(f"{option} takes cpu, gpu or accelerator, not {value!r}.")
    return (
        _number(float, value, option) if name == "size" else value if name in FLAGS else str(value)
    )


def _number(kind: type, value: Any, option: str) -> Any:
    try:
        return kind(value)
    except ValueError:
        raise UsageError(f"{option} takes a number, not {str(value)[:40]!r}.") from None
