"""Counters of the energy that devices have used: NVML's for NVIDIA's cards, powercap's for CPUs."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

from hetsched.core.values import Device
from hetsched.opencl import cards

POWERCAP = Path("/sys/class/powercap")

Meter = Callable[[], float]
"""Joules since some moment. It may wrap round, and raises OSError if it fails."""


def meter_of(device: Device) -> tuple[str, Meter] | None:
    """Its source's name and its meter, if this user may read one."""
    with contextlib.suppress(OSError, ValueError):
        if device.kind == "cpu":
            found = "powercap", _packages(device)
        elif (card := cards.find(device.chip)) and card.vendor == cards.NVIDIA:
            found = "NVML", functools.partial(cards.joules, card)
        else:
            return None
        found[1]()
        return found
    return None


def _packages(device: Device) -> Meter:
    """A package is charged whole, since its other cores cannot be told apart."""
    zones = [
        zone
        for zone in POWERCAP.glob("*-rapl:*")
        if (zone / "name").read_text().startswith("package")
    ]
    if not zones:
        raise OSError
    share = max((len(device.cores) or os.cpu_count() or 1) / (os.cpu_count() or 1), 1 / len(zones))
    return lambda: share * sum(int((zone / "energy_uj").read_text()) for zone in zones) / 1e6
