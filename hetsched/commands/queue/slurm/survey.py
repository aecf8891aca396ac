"""The kinds of node as the queue's commands see them, by the runner's last listing if fresh."""

import contextlib
import json
import time
from collections.abc import Sequence

import msgspec

from hetsched.commands.queue import listing
from hetsched.commands.queue.files import QueueFiles
from hetsched.commands.queue.slurm import kinds, sbatch
from hetsched.commands.queue.slurm.client import RejectedError, Slurm, UnreachableError
from hetsched.commands.queue.slurm.kinds import Kind, Way
from hetsched.errors import DeviceError
from hetsched.history.jobs import Entry
from hetsched.history.requests import Request
from hetsched.home import write_atomically

_FILE, _FRESH_SECONDS = "kinds.json", 600.0


def keep(files: QueueFiles, found: Sequence[Kind]) -> None:
    with contextlib.suppress(OSError):
        write_atomically(files.folder / _FILE, json.dumps(found).encode())


def known(files: QueueFiles) -> list[Kind] | None:
    """None while Slurm does not answer."""
    with contextlib.suppress(OSError, ValueError):
        if time.time() < (files.folder / _FILE).stat().st_mtime + _FRESH_SECONDS:
            return msgspec.convert(json.loads((files.folder / _FILE).read_bytes()), list[Kind])
    with contextlib.suppress(UnreachableError):
        keep(files, found := kinds.read(Slurm()))
        return found
    return None


def check(files: QueueFiles, request: Request) -> None:
    """Raises if the request can never be met."""
    sbatch.check(request)
    if request.asks_for_hardware and (found := known(files)) is not None:
        kinds.ways_of(found, request)


def by_kind(files: QueueFiles, entry: Entry) -> dict[str, str]:
    """For a job that waits: what it can expect of each kind, or why it cannot go there."""
    forecast = listing.read_forecast(files)
    if trouble := forecast.get("trouble"):
        return {"Slurm": trouble}
    if planned := forecast.get("kinds", {}).get(str(entry.id)):
        return dict(sorted(planned.items()))
    found, out = known(files) or [], dict[str, str]()
    with contextlib.suppress(DeviceError):
        out = {
            id: f"it cannot go there: {why}"
            for id, why in kinds.ways_of(found, entry.request)[1].items()
        }
    return {kind.id: out.get(kind.id, "it may go there when its turn comes") for kind in found}


def refusal(slurm: Slurm, kind: Kind, passed: tuple[str, ...], variables: dict[str, str]) -> str:
    """Slurm's message, if it would not take the smallest job there."""
    words = sbatch.placing(Way(kind, int(bool(kind.card)), 1), passed)
    try:
        slurm.submit(
            [*words, "--test-only", "--time=1", "--wrap=true"], sbatch.variables(variables)
        )
    except RejectedError as error:
        return str(error)
    return ""
