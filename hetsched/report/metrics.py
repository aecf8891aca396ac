"""The daemon's state in Prometheus's text format."""

from collections.abc import Iterator
from typing import Any

_OF_DAEMON = [
    ("uptime_seconds", "uptime_seconds", "gauge", "Since the daemon started."),
    ("waiting_jobs", "waiting_jobs", "gauge", "Jobs that wait for a device."),
    ("finished_jobs_total", "finished_jobs", "counter", "Jobs and launches that have ended."),
]
_OF_DEVICES = [
    ("device_busy", "busy", "gauge", "Whether a job holds the device."),
    ("device_busy_seconds_total", "busy_seconds", "counter", "Held by jobs that have ended."),
    ("device_resident_bytes", "resident_bytes", "gauge", "Kept there by clients between jobs."),
    ("device_slowdown_ratio", "slowdown", "gauge", "Over its usual time, as by outside load."),
    ("device_watts", "watts", "gauge", "While busy. Only under the energy policy."),
]
_OF_USERS = [
    ("user_device_seconds_total", "device_seconds", "counter", "Device time that the user had."),
    ("user_running_jobs", "running", "gauge", "The user's jobs that hold a device."),
    ("user_waiting_jobs", "waiting", "gauge", "The user's jobs that wait for one."),
]


def prometheus_text(state: dict[str, Any] | None) -> str:
    lines = list(
        _family(("up", "up", "gauge", "Whether a daemon runs."), [{"up": state is not None}], {})
    )
    if state is not None:
        devices = [device | {"busy": device["job"] is not None} for device in state["devices"]]
        for families, subjects, labels in (
            (_OF_DAEMON, [state], {}),
            (_OF_DEVICES, devices, {"device": "id"}),
            (_OF_USERS, state.get("users", []), {"user": "user"}),
        ):
            for family in families:
                lines += _family(
                    family,
                    subjects,
                    labels | ({"source": "watts_source"} if family[1] == "watts" else {}),
                )
    return "".join(f"{line}\n" for line in lines)


def _family(
    family: tuple[str, str, str, str], subjects: list[dict[str, Any]], labels: dict[str, str]
) -> Iterator[str]:
    name, key, kind, meaning = family
    yield from (f"# HELP hetsched_{name} {meaning}", f"# TYPE hetsched_{name} {kind}")
    for subject in subjects:
        if subject.get(key) is not None:
            pairs = ",".join(f'{label}="{_escaped(subject[own])}"' for label, own in labels.items())
            yield f"hetsched_{name}{f'{{{pairs}}}' if pairs else ''} {float(subject[key])!r}"


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
