"""The daemon's state for a terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from hetsched.core.values import format_seconds
from hetsched.opencl.selectors import format_cores
from hetsched.report.terminal import table
from hetsched.textfile import printable


def overview(state: dict[str, Any] | None, most: int = 20) -> RenderableType:
    """`most` waiting jobs are listed."""
    if state is None:
        return Text("No daemon is running. Start one with `hetsched daemon start`.")
    summary = (
        f"Daemon {state['pid']} under {state['policy']}: {len(state['clients'])} clients, "
        f"{state['waiting_jobs']:,} jobs waiting, {state['finished_jobs']:,} finished."
    )
    devices, reasons = [], []
    for device in state["devices"]:
        name = (
            f"{device['id']}@{format_cores(device['cores'])}"
            if device["cores"] and "@" not in device["id"]
            else device["id"]
        )
        if job := device["job"]:
            times = [format_seconds(job[key]) for key in ("elapsed_seconds", "ends_in_seconds")]
            devices.append(
                [
                    name,
                    job["name"] + " (pieces)" * job.get("in_pieces", False),
                    _client(job),
                    *times,
                    f"{device['booked_bytes'] / 2**20:,.0f} MiB",
                ]
            )
            reasons.append(Text(printable(job["reason"]), "dim"))
        else:
            devices.append([name, f"({device['state']})", "", "", "", ""])
    headings = ["device", "job", "client", "running", "ends in", "booked"]
    parts: list[RenderableType] = [
        Text(printable(summary)),
        "",
        table(headings, devices, 3),
        *reasons,
    ]
    if waiting := state["waiting"][:most]:
        rows = [
            [
                j["name"],
                _client(j),
                j["reason"],
                j["priority"],
                format_seconds(j["waited_seconds"]),
                format_seconds(j["ends_in_seconds"]),
            ]
            for j in waiting
        ]
        parts += [
            "",
            table(["waiting", "client", "reason", "priority", "waited", "ends in"], rows, 3),
        ]
    return Group(*parts)


def _client(job: dict[str, Any]) -> str:
    return f"{job['client']}[{job['pid']}]"
