"""The durable queue as rows for a table."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from hetsched.core.values import format_seconds
from hetsched.textfile import printable

HEADINGS = ["id", "state", "device", "command", "start", "end", "why"]
_SHOWN_ENDED, _SHOWN_WAITING = 10, 20
_HOURS_WITHOUT_A_DATE = 20
_WIDEST_DEVICE, _NARROWEST = 24, 12


def clock_time(moment: float) -> str:
    near = abs(moment - time.time()) < _HOURS_WITHOUT_A_DATE * 3600
    return time.strftime(
        "%H:%M:%S" if near else "%Y-%m-%d %H:%M", time.localtime(min(moment, 1e11))
    )


def command(job: dict[str, Any]) -> str:
    name, line = (
        f"[{job['name']}] " * bool(job["name"]),
        f"(line {job['line']}) " * bool(job["line"]),
    )
    variables = "".join(f"{key}={shlex.quote(value)} " for key, value in job["variables"].items())
    line += f"(index {job['index']}) " * (job["index"] is not None)
    return name + line + variables + shlex.join(job["command"])


def row(job: dict[str, Any]) -> list[object]:
    """What is only expected has a ~ before it."""

    def when(real: str, expected: str) -> str:
        return (
            clock_time(job[real])
            if job[real]
            else f"~{clock_time(job[expected])}"
            if job[expected]
            else ""
        )

    why = job["reason"].removeprefix(f"{job['device'] or job['expected_device']}: ")
    if job["state"] == "done" and job["seconds"] is not None:
        took = format_seconds(job["seconds"]) if job["seconds"] else "under a second"
        why = f"It took {took}."
    if job["deadline"] and (job["ended"] or job["expected_end"] or 0) > job["deadline"]:
        why = f"Late for {clock_time(job['deadline'])}. {why}"
    device = job["device"] or (f"~{job['expected_device']}" if job["expected_device"] else "")
    return [
        job.get("ids") or f"{job['id']}" + f" (Slurm {job['slurm_id']})" * bool(job["slurm_id"]),
        "held" if job["held"] else job["state"],
        device,
        command(job),
        when("started", "expected_start"),
        when("ended", "expected_end"),
        why,
    ]


def lines(jobs: Sequence[dict[str, Any]], width: int) -> list[str]:
    """One for each job. Its command and its reason are cut short to fit."""
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row(job)] for job in jobs]
    widths = [max(map(cell_len, column)) for column in zip(HEADINGS, *cells, strict=True)]
    widths[2] = min(widths[2], _WIDEST_DEVICE)
    room = max(width - sum(widths) + widths[3] + widths[6] - 2 * (len(widths) - 1), 2 * _NARROWEST)
    widths[3] = min(widths[3], max(room // 2, room - widths[6]))
    widths[6] = room - widths[3]

    def fitted(text: str, width: int) -> str:
        is_cut = cell_len(text) > width
        return set_cell_size(text, width - 2 * is_cut) + ".." * is_cut

    return ["  ".join(map(fitted, own, widths)).rstrip() for own in (HEADINGS, *cells)]


def folded(jobs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each array as one job, in the most telling state of its members."""
    groups: dict[int, list[dict[str, Any]]] = {}
    for job in jobs:
        groups.setdefault(job["array"] or job["id"], []).append(job)
    return [_as_one(members) if len(members) > 1 else members[0] for members in groups.values()]


def _as_one(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    def moment(pick: Callable[..., Any], *keys: str) -> float | None:
        return pick((job[key] for job in jobs for key in keys if job[key]), default=None)  # type: ignore[no-any-return]

    order = ["running", "waiting", "failed", "cancelled", "done"]
    first = min(jobs, key=lambda job: (order.index(job["state"]), job["held"]))
    devices = {job["device"] for job in jobs if job["state"] == first["state"]} - {None}
    return first | {
        "ids": f"{jobs[0]['id']}-{jobs[-1]['id']}",
        "index": f"{jobs[0]['index']}-{jobs[-1]['index']}",
        "device": ",".join(sorted(devices)),
        "expected_device": None,
        "started": moment(min, "started"),
        "expected_start": moment(min, "expected_start"),
        "ended": first["ended"] and moment(max, "ended"),
        "expected_end": moment(max, "expected_end"),
        "seconds": None,
        "reason": f"{_counts(jobs)}.",
    }


def _counts(jobs: Sequence[dict[str, Any]]) -> str:
    counts = Counter("held" if job["held"] else job["state"] for job in jobs)
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def most_telling(jobs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last to end, the running, and the next to start."""
    ended = sorted((job for job in jobs if job["ended"]), key=lambda job: job["ended"])
    waiting = [job for job in jobs if job["state"] == "waiting"]
    waiting.sort(key=lambda job: job["expected_start"] or float("inf"))
    running = [job for job in jobs if job["state"] == "running"]
    return [*ended[-_SHOWN_ENDED:], *running, *waiting[:_SHOWN_WAITING]]


def summary(jobs: Sequence[dict[str, Any]]) -> str:
    text = _counts(jobs) or "The queue is empty"
    end = max((job["expected_end"] or 0.0 for job in jobs), default=0.0)
    return f"{text}. The last is expected to end at {clock_time(end)}." if end else f"{text}."
