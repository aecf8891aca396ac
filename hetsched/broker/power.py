"""What each device draws while it is busy: measured where it has a meter, and else estimated."""

import contextlib
from dataclasses import dataclass

from hetsched.core.values import Device
from hetsched.opencl.meters import Meter, meter_of
from hetsched.predict.power import estimated_watts

ESTIMATE = "estimate"
_WINDOW_SECONDS = 0.25
"""Meters are updated every 20 to 100 ms."""
_BUSY_SHARE = 0.8
"""A window in which the device rested for longer would measure its idle power too."""
_NEW_SHARE = 0.25


@dataclass
class _Window:
    source: str
    meter: Meter
    began: float = 0.0
    joules: float | None = None
    busy_seconds: float = 0.0


class Power:
    def __init__(self) -> None:
        self.watts: dict[str, float] = {}
        self.sources: dict[str, str] = {}
        self._windows: dict[str, _Window] = {}

    def add_device(self, device: Device) -> None:
        self.watts[device.id], self.sources[device.id] = estimated_watts(device), ESTIMATE
        if (found := meter_of(device)) is not None:
            self._windows[device.id] = _Window(*found)

    def worked(self, device: str, seconds: float, now: float) -> None:
        """The device has just ended so much work."""
        if (window := self._windows.get(device)) is None:
            return
        window.busy_seconds += seconds
        if (span := now - window.began) < _WINDOW_SECONDS:
            return
        before, window.joules = window.joules, None
        with contextlib.suppress(OSError, ValueError):
            window.joules = window.meter()
        if (
            before is not None
            and window.joules
            and window.joules > before
            and window.busy_seconds > _BUSY_SHARE * span
        ):
            share = 1.0 if self.sources[device] == ESTIMATE else _NEW_SHARE
            self.watts[device] += share * ((window.joules - before) / span - self.watts[device])
            self.sources[device] = window.source
        window.began, window.busy_seconds = now, 0.0
