"""Figures for the analytic models, as far as the driver and the system give them."""

import contextlib
import re
from pathlib import Path
from typing import Any

import pyopencl as cl

_NVIDIA = {
    (1, 0): "tesla",
    (2, 0): "fermi",
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 6): "ampere-consumer",
    (8, 9): "ada",
    (9, 0): "hopper",
    (12, 0): "ada",
}
_AMD = {
    r"gfx9(08|0a|[4-9])": "cdna2",
    r"gfx9": "vega",
    r"gfx10": "rdna2",
    r"gfx1[1-9]": "rdna3",
}
"""By the first pattern that a device's name holds: the nearest architecture with a profile."""


def gpu_figures(device: cl.Device) -> dict[str, Any]:
    """Under the names of a profile's fields."""
    figures: dict[str, Any] = {
        "architecture": "gcn",
        "sms": device.max_compute_units,
        "clock_mhz": float(device.max_clock_frequency or 1000),
        "max_group_size": device.max_work_group_size,
        "local_per_group": device.local_mem_size or 1,
    }
    if "cl_nv_device_attribute_query" in device.extensions:
        version = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
        figures["architecture"] = _NVIDIA[max(known for known in _NVIDIA if known <= version)]
    elif "intel" in device.vendor.lower():
        # Intel counts each 8-lane execution unit as a compute unit.
        figures["sms"] = max(device.max_compute_units // 8, 1)
    else:
        found = (name for pattern, name in _AMD.items() if re.search(pattern, device.name))
        figures["architecture"] = next(found, "gcn")
    return figures


def cpu_caches(core: int) -> dict[str, float]:
    figures = {}
    for folder in Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            level, kind, size = (
                (folder / n).read_text().strip() for n in ("level", "type", "size")
            )
            name, unit = {"1": ("l1_kb", 1), "2": ("l2_kb", 1), "3": ("l3_mb", 1024)}[level]
            if kind != "Instruction" and (kilobytes := int(size.removesuffix("K"))):
                figures[name] = kilobytes / unit
    return figures


def registers_in(log: str) -> dict[str, int]:
    """Each kernel's registers, from ptxas's report in an NVIDIA build log."""
    pattern = r"entry function '(\w+)'(?:(?!entry function).)*?Used (\d+) registers"
    return {name: int(count) for name, count in re.findall(pattern, log, re.DOTALL)}
