"""Simulated schedules as files for other programs."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

from hetsched.replay.results import ReplayResult


def csv_text(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return (
            f"'{cell}"
            if isinstance(cell, str) and cell.lstrip(" \n").startswith(tuple("=+-@\t\r"))
            else cell
        )

    out = io.StringIO()
    # With any other line end than its own, the writer would leave a carriage return unquoted.
    csv.writer(out).writerows(map(inert, row) for row in (headings, *rows))
    return out.getvalue()


def schedule_csv(result: ReplayResult) -> str:
    """A row per job. With several policies, a last column names the policy."""
    width = 7 if len(result.policies) > 1 else 6
    rows = (
        (j.work.name, j.work.label, _plain(j.work.items), j.device, j.start, j.end, p.policy)[
            :width
        ]
        for p in result.policies
        for j in p.schedule
    )
    return csv_text(["kernel", "input", "size", "device", "start", "end", "policy"][:width], rows)


def _plain(size: float) -> float:
    return int(size) if size == int(size) else size


def chrome_trace(result: ReplayResult) -> str:
    """The Trace Event Format: a process per policy and a thread per device, in microseconds."""
    events: list[dict[str, Any]] = []
    threads = {device: i for i, device in enumerate(result.devices, 1)}
    for pid, policy in enumerate(result.policies, 1):
        named = {"ph": "M", "pid": pid}
        events.append(named | {"name": "process_name", "args": {"name": policy.policy}})
        events += [
            named | {"name": "thread_name", "tid": tid, "args": {"name": device}}
            for device, tid in threads.items()
        ]
        for job in policy.schedule:
            # Whole nanoseconds, or rounding could make neighbours overlap.
            start, end = round(job.start * 1e9), round(job.end * 1e9)
            facts = {"size": _plain(job.work.items), "input": job.work.label}
            facts |= {"share": job.share} if job.share < 1 else {}
            events.append(
                {"ph": "X", "pid": pid, "tid": threads[job.device], "name": job.work.name}
                | {"ts": start / 1e3, "dur": (end - start) / 1e3}
                | {"args": facts | {"predicted_seconds": job.predicted_seconds}}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
