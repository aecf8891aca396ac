"""Counters of the energy that devices have used: NVML's for NVIDIA's cards, powercap's for CPUs."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from hetsched.core.values import Device

POWERCAP = Path("/sys/class/powercap")

Meter = Callable[[], float]
"""Joules since some moment. It may wrap round, and raises OSError if it fails."""


def meter_of(device: Device) -> tuple[str, Meter] | None:
    """Its source's name and its meter, if this user may read one."""
    with contextlib.suppress(OSError, ValueError):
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
    import pynvml

    def read() -> float:
        try:
            if not cards:
                pynvml.nvmlInit()
                by_bus = ":" in chip
                find = (
                    pynvml.nvmlDeviceGetHandleByPciBusId
                    if by_bus
                    else pynvml.nvmlDeviceGetHandleByUUID
                )
                cards.append(find(f"{chip}.0" if by_bus else f"GPU-{chip}"))
            return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(cards[0])) / 1e3
        except pynvml.NVMLError as error:
            raise OSError(str(error)) from None

    cards: list[object] = []
    return read
