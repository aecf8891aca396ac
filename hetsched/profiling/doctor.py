"""A report on this machine's devices and installation, fit for a bug report."""

import os
import platform
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from hetsched.child import Child, ChildEnded
from hetsched.errors import HistoryError
from hetsched.history.store import Store
from hetsched.opencl import checks, discovery, icd, probe
from hetsched.opencl.checks import Check
from hetsched.opencl.libraries import LAYER
from hetsched.opencl.selectors import Selection

TIME_LIMIT = 45.0
"""Seconds for the devices, which are checked side by side. The report must come within a minute."""
_VARIABLES = ("OCL_", "OPENCL_", "PYOPENCL_", "POCL_", "RUSTICL_", "DPCPP_", "HETSCHED_DEVICES")
_VISIBILITY = ("_VISIBLE_DEVICES", "_DEVICE_ORDER", "_DEVICE_ORDINAL")


def examine(selection: Selection, folder: Path) -> dict[str, Any]:
    found, notes = discovery.listed(selection)
    with ThreadPoolExecutor(len(found) or 1) as pool:
        results = list(pool.map(_results, (f.plain_key for f in found)))
    devices = [
        {"id": f.device.id, "name": f.device.name, "kind": f.device.kind}
        | {"platform": f.facts.platform, "driver": f.device.driver}
        | {"checks": own}
        for f, own in zip(found, results, strict=True)
    ]
    own = [_drivers(bool(found), notes), _history(folder), _layer()]
    every: list[Any] = [*own, *(check for device in devices for check in device["checks"])]
    report: dict[str, Any] = msgspec.to_builtins(
        {
            "ok": all(check.status != "failed" for check in every),
            "versions": {name: metadata.version(name) for name in ("hetsched", "pyopencl", "numpy")}
            | {"python": platform.python_version(), "system": platform.platform()},
            "environment": {
                name: value.replace(str(Path.home()), "~")
                for name, value in sorted(os.environ.items())
                if name.startswith(_VARIABLES) or name.endswith(_VISIBILITY)
                if name != "PYOPENCL_HOME"  # PyOpenCL sets this one itself
            },
            "checks": own,
            "devices": devices,
        }
    )
    # A device that was just repaired need not wait for its old verdict to lapse.
    probe.forget([f.plain_key for f in found], folder)
    return report


def _results(key: str) -> list[Check]:
    """Up to the first that fails. A crash or a hang is laid at the door of the check under way."""
    results, deadline = list[Check](), time.monotonic() + TIME_LIMIT
    with Child() as child:
        for name in checks.NAMES:
            try:
                left = max(deadline - time.monotonic(), 0.1)
                results.append(child.call(checks.check, key, name, timeout=left))
            except ChildEnded as ended:
                late = f"it did not end within {TIME_LIMIT:g} s"
                why = late if ended.status is None else str(ended)
                results.append(Check(name, "failed", why, checks.REINSTALL))
            if results[-1].status == "failed":
                break
    return results


def _drivers(any_device: bool, notes: list[str]) -> Check:
    libraries = ", ".join(Path(name).name for names in icd.driver_libraries() for name in names)
    detail = " ".join([f"{libraries or 'those that the environment names'}.", *notes])
    if any_device:
        return Check("drivers", "ok", detail)
    return Check("drivers", "failed", f"No device is offered by {detail}", discovery.INSTALL)


def _history(folder: Path) -> Check:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        runs = len(Store(folder, timeout=2.0).sessions())
    except (OSError, HistoryError) as error:
        fix = "Launches work, but learn nothing. Set HETSCHED_HOME to a writable folder."
        return Check("history", "warning", str(error).replace(str(Path.home()), "~"), fix)
    return Check("history", "ok", f"{runs} runs recorded")


def _layer() -> Check:
    if LAYER.exists():
        advice = (
            "The CUDA toolkit's loader has no layers. Under it, `run --pretend` cannot change a "
            "device's type and launches are not counted; `run --per-launch` can do both."
        )
        return Check("layer", "ok", "built", advice)
    fix = "Install a C compiler, and then hetsched again."
    return Check("layer", "warning", "`hetsched run` cannot hide other devices without it", fix)
