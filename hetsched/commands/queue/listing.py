"""The queue's jobs as their owner is shown them."""

import contextlib
import json
import math
import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hetsched.commands.job import text_of
from hetsched.commands.queue.files import QueueFiles
from hetsched.history.jobs import CANCELLED, DONE, UNFINISHED, WAITING, Entry

CUT_SHORT = "The limit that hetsched chose"
"""Begins the reason of a job that is therefore run again."""
IDLE = {"trouble": "The queue's runner has stopped. `hetsched queue` starts it again."}
"""The forecast of a queue without one."""
_POLL_SECONDS = 0.025
_TAIL_BYTES = 300
_OWN_REASONS = ("It ", "Its ", "Job ", "The ", "Cannot ", "No ")
"""How the reason of a job begins that hetsched has ended or refused. A placing's does not."""


def label(entry: Entry) -> str:
    request = entry.request
    parts = [f"#{entry.id}", request.name, request.line and f"line {request.line}"]
    parts += [f"index {request.array_index}"] * (request.array_index is not None)
    return " ".join(map(str, filter(None, parts))) + ": "


def cause(reason: str, status: int | None) -> str:
    """Of a failure."""
    if not status or reason.startswith(_OWN_REASONS):
        return reason
    return f"It got signal {-status}." if status < 0 else f"Its exit status was {status}."


def slurm_id(entry: Entry) -> int | None:
    return json.loads(entry.place).get("slurm_id") if entry.request.slurm and entry.place else None


def outcome(entry: Entry) -> str:
    """Its title and state, with the cause if it has failed."""
    has_cause = entry.state not in (*UNFINISHED, DONE, CANCELLED)
    why = f": {cause(entry.reason, entry.exit_status)}" * has_cause
    state = entry.state + (f", Slurm's job {id}" if (id := slurm_id(entry)) else "")
    return f"{text_of(entry.request, label(entry))} ({state}){why}"


def read_forecast(files: QueueFiles, revision: int = 0, patience: float = 0.0) -> dict[str, Any]:
    """Waits so long for one that knows of that revision."""
    give_up = time.monotonic() + patience
    while True:
        found = {}
        with contextlib.suppress(OSError, ValueError):
            found = json.loads(files.forecast.read_bytes())
        if found.get("revision", 0) >= revision or time.monotonic() >= give_up:
            return found
        time.sleep(_POLL_SECONDS)


def last_line(log: str) -> str:
    with contextlib.suppress(OSError), Path(log).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return "".join(file.read().decode(errors="replace").strip().splitlines()[-1:])
    return ""


def holdup(entry: Entry, unfinished: Collection[int]) -> str:
    """Why a waiting job does not ask for a device yet, if so."""
    request = entry.request
    if request.held:
        return f"It is held. `hetsched release {entry.id}` lets it go."
    if after := [str(id) for id in request.awaited if id in unfinished]:
        more = f" and {len(after) - 3:,} more" * (len(after) > 3)
        return f"It comes after job {', '.join(after[:3])}{more}."
    if request.at and request.at > time.time():
        return f"It starts at {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(request.at))}."
    return ""


def _expectations(entries: Sequence[Entry], forecast: dict[str, Any]) -> dict[int, list[Any]]:
    """Jobs beyond the runner's forecast follow at the pace of those in it."""
    unfinished = {entry.id: entry for entry in entries if entry.state in UNFINISHED}
    found = {int(id): row for id, row in forecast.get("jobs", {}).items() if int(id) in unfinished}
    if not found or not forecast.get("is_cut_short"):
        return found
    last = max(row[1] for row in found.values())
    pace = (last - forecast["made"]) / len(found)
    seconds = sum(row[1] - row[0] for row in found.values()) / len(found)
    rest = [e for e in unfinished.values() if e.id not in found and not e.request.held]
    for entry in sorted(
        rest, key=lambda e: (-e.request.priority, e.request.deadline or math.inf, e.id)
    ):
        ends = (found[id][1] for id in entry.request.awaited if id in found)
        end = max((last := last + pace), *(own + seconds for own in (*ends, entry.request.at or 0)))
        found[entry.id] = [end - seconds, end, None, "It is far back in the queue."]
    return found


def described(
    files: QueueFiles, entries: Sequence[Entry], forecast: dict[str, Any]
) -> list[dict[str, Any]]:
    """`entries` include every unfinished job."""
    expected, rows, logs = _expectations(entries, forecast), [], str(files.logs)
    unfinished = {entry.id for entry in entries if entry.state in UNFINISHED}
    unknown = forecast.get("trouble") or "It has not been planned yet."
    if "error" in forecast:
        unknown = f"The runner could not start: {forecast['error']}"
    for entry in entries:
        request, reason = entry.request, entry.reason
        start, end, device, why = expected.get(entry.id) or (None, None, None, unknown)
        if entry.state == WAITING:
            reason = holdup(entry, unfinished) or why
            if entry.reason.startswith(CUT_SHORT):
                reason = f"{entry.reason} {reason}"
        elif entry.state not in (*UNFINISHED, DONE):
            reason = cause(reason, entry.exit_status)
        seconds, cores, card_memory, interfaces = json.loads(entry.usage or "0") or [None] * 4
        if seconds is None and entry.started and entry.ended:
            seconds = max(entry.ended - entry.started, 0.0)
        rows.append(
            {
                "id": entry.id,
                "slurm_id": slurm_id(entry),
                "name": request.name or None,
                "line": request.line,
                "array": entry.array.start if request.member else None,
                "index": request.array_index,
                "command": request.argv,
                "variables": request.variables,
                "folder": request.folder,
                "state": entry.state,
                "held": request.held and entry.state == WAITING,
                "device": entry.device,
                "exit_status": entry.exit_status,
                "reason": reason,
                "after": request.after,
                "after_any": request.after_any,
                "priority": request.priority,
                "gpus": request.gpus,
                "cpus": request.cpus,
                "memory": request.memory or None,
                "share": request.share,
                "time": request.time,
                "attempt": entry.attempt,
                "launches": entry.launches,
                "used": None
                if cores is None
                else {"cores": cores, "card_memory": card_memory, "interfaces": interfaces},
                "log": f"{logs}/{files.log_name(entry.id, entry.attempt)}",
                "submitted": entry.submitted,
                "at": request.at,
                "started": entry.started,
                "ended": entry.ended,
                "seconds": seconds,
                "deadline": request.deadline,
                "expected_start": start and (entry.started or start),
                "expected_end": end,
                "expected_device": device,
            }
        )
    return rows
