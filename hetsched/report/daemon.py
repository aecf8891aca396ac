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
                    job_label(job) + " (pieces)" * job["in_pieces"] + _others(device),
                    _client(job),
                    *times,
                    f"{device['booked_bytes'] / 2**20:,.0f} MiB",
                ]
            )
            reasons.append(Text(printable(job["reason"]), "dim"))
        else:
            devices.append([name, idle_state(device), "", "", "", ""])
    headings = ["device", "job", "client", "running", "ends in", "booked"]
    parts: list[RenderableType] = [
        Text(printable(summary)),
        "",
        table(headings, devices, 3),
        *reasons,
    ]
    parts += [Text(note) for note in device_notes(state)]
    if state["group"] is not None:
        parts += ["", table(*use_by_user(state))]
    if waiting := state["waiting"][:most]:
        rows = [
            [
                job_label(j),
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


def job_label(job: dict[str, Any]) -> str:
    """A command is shown whole, and a kernel with the command that launched it."""
    name, title = str(job["name"]), job["title"]
    return name if not title else title if name in title else f"{name} in {title}"


def _others(device: dict[str, Any]) -> str:
    count = len(device.get("programs", ())) - 1
    return f", and {count} more" if count > 0 else ""


def idle_state(device: dict[str, Any]) -> str:
    if barred := device.get("barred"):
        return f"({barred})"
    return "(another device has its cores)" if device["state"] == "shut out" else "(free)"


def device_notes(state: dict[str, Any]) -> list[str]:
    notes = []
    for device in state["devices"]:
        if device["slowdown"] > 1:
            notes.append(
                f"{device['id']} runs {device['slowdown']:.2g} times slower than usual. Other "
                "work may be using it."
            )
        if device["watts"]:
            source = device["watts_source"]
            how = "an estimate" if source == "estimate" else f"measured by {source}"
            notes.append(f"{device['id']} draws {device['watts']:.0f} W when busy ({how}).")
    return notes


def use_by_user(state: dict[str, Any]) -> tuple[list[str], list[list[object]]]:
    total = sum(user["device_seconds"] for user in state["users"]) or 1.0
    rows = [
        [
            u["user"],
            format_seconds(u["device_seconds"]),
            f"{u['device_seconds'] / total:.0%}",
            u["running"],
            u["waiting"],
        ]
        for u in state["users"]
    ]
    return ["user", "device time", "share", "running", "waiting"], rows


def _client(job: dict[str, Any]) -> str:
    return f"{job['client'] or job['user']}[{job['pid']}]"
