"""The daemon's state in Prometheus's text format."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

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


class _Collector(Collector):
    def __init__(self, state: dict[str, Any] | None) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        state = self._state
        yield GaugeMetricFamily("hetsched_up", "Whether a daemon runs.", state is not None)
        if state is None:
            return
        devices = [device | {"busy": device["job"] is not None} for device in state["devices"]]
        for families, subjects, labels in (
            (_OF_DAEMON, [state], {}),
            (_OF_DEVICES, devices, {"device": "id"}),
            (_OF_USERS, state["users"], {"user": "user"}),
        ):
            for name, key, kind, meaning in families:
                own = labels | ({"source": "watts_source"} if key == "watts" else {})
                make = GaugeMetricFamily if kind == "gauge" else CounterMetricFamily
                family = make(f"hetsched_{name}", meaning, labels=list(own))
                for subject in (subject for subject in subjects if subject[key] is not None):
                    family.add_metric([subject[field] for field in own.values()], subject[key])
                yield family


def prometheus_text(state: dict[str, Any] | None) -> str:
    return generate_latest(_Collector(state)).decode()
