"""The durable queue as rows for a table."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from hetsched.core.values import format_seconds

HEADINGS = ["id", "state", "device", "command", "start", "end", "why"]
_SHOWN_ENDED, _SHOWN_WAITING = 10, 20
_HOURS_WITHOUT_A_DATE = 20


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

    why, status = (
        job["reason"].removeprefix(f"{job['device'] or job['expected_device']}: "),
        job["exit_status"],
    )
    if job["state"] == "done":
        why = f"It took {format_seconds(job['seconds'])}."
    elif status and not why.startswith(("It ", "Cannot")):
        why = f"It got signal {-status}." if status < 0 else f"Its exit status was {status}."
    if job["deadline"] and (job["ended"] or job["expected_end"] or 0) > job["deadline"]:
        why = f"Late for {clock_time(job['deadline'])}. {why}"
    device = job["device"] or (f"~{job['expected_device']}" if job["expected_device"] else "")
    return [
        job["id"],
        job["state"],
        device,
        command(job),
        when("started", "expected_start"),
        when("ended", "expected_end"),
        why,
    ]


def most_telling(jobs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The last to end, the running, and the next to start."""
    ended = sorted((job for job in jobs if job["ended"]), key=lambda job: job["ended"])
    waiting = [job for job in jobs if job["state"] == "waiting"]
    waiting.sort(key=lambda job: job["expected_start"] or float("inf"))
    running = [job for job in jobs if job["state"] == "running"]
    return [*ended[-_SHOWN_ENDED:], *running, *waiting[:_SHOWN_WAITING]]


def summary(jobs: Sequence[dict[str, Any]]) -> str:
    counts = Counter(job["state"] for job in jobs)
    text = (
        ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "The queue is empty"
    )
    end = max((job["expected_end"] or 0.0 for job in jobs), default=0.0)
    return f"{text}. The last is expected to end at {clock_time(end)}." if end else f"{text}."
