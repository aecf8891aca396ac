"""Counters of the energy that devices have used: NVML's for NVIDIA's cards, powercap's for CPUs."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from hetsched.core.values import Device

NVML = "libnvidia-ml.so.1"
POWERCAP = Path("/sys/class/powercap")

Meter = Callable[[], float]
"""Joules since some moment. It may wrap round, and raises OSError if it fails."""


def meter_of(device: Device) -> tuple[str, Meter] | None:
    """Its source's name and its meter, if this user may read one."""
    with contextlib.suppress(OSError, AttributeError, ValueError):
        if device.kind == "cpu":
            found = "powercap", _packages(device)
        elif device.vendor == "nvidia" and device.chip:
            found = "NVML", _card(device.chip)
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


def _card(chip: str) -> Meter:
    nvml, card, millijoules = ctypes.CDLL(NVML), ctypes.c_void_p(), ctypes.c_ulonglong()
    by_bus = ":" in chip
    find = nvml.nvmlDeviceGetHandleByPciBusId_v2 if by_bus else nvml.nvmlDeviceGetHandleByUUID
    name = f"{chip}.0" if by_bus else f"GPU-{chip}"
    if nvml.nvmlInit_v2() or find(name.encode(), ctypes.byref(card)):
        raise OSError

    def read() -> float:
        if nvml.nvmlDeviceGetTotalEnergyConsumption(card, ctypes.byref(millijoules)):
            raise OSError
        return millijoules.value / 1e3

    return read
