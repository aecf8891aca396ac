"""The devices of this process: found once, pinned once, and proved before use."""

import os
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import pyopencl as cl

from hetsched.core.values import Device
from hetsched.errors import DeviceError, HetschedWarning, UsageError
from hetsched.opencl import cores, icd, probe
from hetsched.opencl.driver import Driver
from hetsched.opencl.identity import Facts, name_devices, on_cores
from hetsched.opencl.selectors import Selection, Selector, format_cores, parse_selectors

FORKED = (
    "OpenCL was started before this process was forked, and drivers do not survive a fork. "
    "Start child processes with multiprocessing's 'spawn' method."
)
_INSTALL = "Install your GPU's OpenCL driver, or a CPU runtime: PoCL, or hetsched's `cpu` extra."


@dataclass
class Found:
    """A device that the loader offers."""

    device: Device
    facts: Facts
    handle: cl.Device
    plain_key: str
    """Its key without the cores."""
    verdict: probe.Verdict | None = None
    driver: Driver | None = None

    @property
    def problem(self) -> str:
        return self.verdict.problem if self.verdict else "it has not been tested"


@dataclass
class _Process:
    pid: int
    found: list[Found]
    notes: list[str]
    limits: dict[str, str]
    """The thread limits under which the runtimes were loaded."""
    allowed: tuple[int, ...]


_lock = threading.Lock()
_process: _Process | None = None


def survey(
    selection: Selection, folder: Path, again: bool = False
) -> tuple[list[Found], list[str]]:
    """The selected devices, usable or not, and notes on what else the loader holds."""
    global _process
    if selection is None:
        selection = os.environ.get("HETSCHED_DEVICES")
    selectors = parse_selectors(selection)
    if _process is not None and _process.pid != os.getpid():
        raise UsageError(FORKED)
    with _lock:
        if _process is None:
            _process = _discover(selectors)
        chosen = _choose(_process, selectors)
        if unproved := [found for found in chosen if again or found.verdict is None]:
            verdicts = probe.verdicts([found.plain_key for found in unproved], folder, again)
            for found in unproved:
                found.verdict = verdicts[found.plain_key]
        return chosen, _process.notes


def open_drivers(selection: Selection, folder: Path) -> list[Driver]:
    """A context for each usable selected device. A device keeps one for the process's life."""
    usable = usable_devices(selection, folder)
    assert _process is not None
    with _lock, icd.environment(_process.limits):
        for found in usable:
            found.driver = found.driver or _open(found, _process.allowed)
    return [found.driver for found in usable if found.driver]


def usable_devices(selection: Selection, folder: Path) -> list[Found]:
    chosen, notes = survey(selection, folder)
    problems = [f"{found.device.id}: {found.problem}." for found in chosen if found.problem]
    usable = [found for found in chosen if not found.problem]
    if not usable:
        raise no_device([*problems, *notes])
    for selector in parse_selectors(selection or os.environ.get("HETSCHED_DEVICES")):
        if not any(selector.matches(found.device) for found in usable):
            raise DeviceError(" ".join([f"No usable device matches '{selector}'.", *problems]))
    return usable


def no_device(details: list[str]) -> DeviceError:
    return DeviceError(" ".join(["No usable OpenCL device.", *details, _INSTALL]))


def plain_cpu() -> Device:
    """The host's cores as a device for Python code, where no OpenCL runtime offers them."""
    granted = _default_cores(cores.allowed_cores(), [], gpu=True)
    device = Device(
        "python-cpu", "Python on the CPU", "cpu", frozenset(), "python-cpu", vendor="python"
    )
    return on_cores(device, granted, len(granted))


def _open(found: Found, allowed: tuple[int, ...]) -> Driver:
    assert found.verdict is not None
    pinned = found.device.cores if found.device.cores != allowed else ()
    # Intel's runtime starts its threads at first use.
    with cores.new_threads() as threads:
        driver = Driver(found.device, found.facts, found.handle, found.verdict.in_place, pinned)
        if pinned:
            driver.start_threads()
    for thread in threads:
        cores.pin(pinned, thread)
    return driver


def _discover(selectors: list[Selector]) -> _Process:
    allowed = cores.allowed_cores()
    for selector in selectors:
        if selector.cores and not cores.CAN_PIN:
            raise UsageError(f"'{selector}': this system cannot pin threads. Leave out the cores.")
        if not set(selector.cores) <= set(allowed):
            raise UsageError(
                f"'{selector}': this process may use only cores {format_cores(allowed)}."
            )
    system, extra = icd.driver_libraries()
    started = any(icd.is_loaded(name) for name in system if "nvidia" not in name)
    # Thread limits must be set before the loader can say whether there is a GPU.
    default = _default_cores(allowed, selectors, icd.gpu_likely([*system, *extra]))
    threads: dict[str, int] = {}
    limits: dict[str, str] = {}
    for vendor, names in cores.THREAD_LIMITS.items():
        words = (vendor, f"{vendor}-cpu", "cpu", "all")
        granted = next((s.cores for s in selectors if s.word in words and s.cores), default)
        own = cores.user_thread_limit(vendor)
        threads[vendor] = min(own or cores.quota() or len(granted), len(granted))
        if own or threads[vendor] != os.cpu_count():
            limits.update(dict.fromkeys(names, str(threads[vendor])))
    with icd.offered(system, extra), icd.environment(limits), cores.new_threads() as pocl_threads:
        listed, notes = probe.list_devices()
    if missed := [library for library in extra if not icd.is_loaded(library)]:
        notes.append(
            f"The driver {missed[0]} was not loaded. If OpenCL was used before hetsched started, "
            "create the Runtime first; otherwise the driver is broken."
        )
        warnings.warn(notes[-1], HetschedWarning, stacklevel=5)
    if started and any(selector.cores for selector in selectors):
        message = "OpenCL was used before hetsched started, so CPU runtimes may ignore their cores."
        warnings.warn(message + " Create the Runtime first.", HetschedWarning, stacklevel=5)
    has_gpu = any(facts.kind != "cpu" for _, facts in listed)
    default = _default_cores(allowed, selectors, has_gpu)
    found = []
    for (handle, facts), device in zip(listed, name_devices([f for _, f in listed]), strict=True):
        plain_key = device.key
        if device.kind == "cpu":
            granted = next((s.cores for s in selectors if s.matches(device) and s.cores), default)
            device = on_cores(device, granted, threads.get(device.vendor, len(granted)))
        found.append(Found(device, facts, handle, plain_key))
    # PoCL starts each device's threads at discovery, in the order of its devices.
    pocl = [f.device for f in found if f.device.vendor == "pocl" and f.device.cores]
    for position, thread in enumerate(sorted(pocl_threads) if pocl else ()):
        cores.pin(pocl[position * len(pocl) // len(pocl_threads)].cores, thread)
    found.sort(key=lambda f: (f.device.kind == "cpu", f.device.id))
    return _Process(os.getpid(), found, notes, limits, allowed)


def _default_cores(
    allowed: tuple[int, ...], selectors: list[Selector], gpu: bool
) -> tuple[int, ...]:
    """Beside a GPU the CPU leaves a core to feed it, since drivers spin while they wait."""
    only_cpu = selectors and all(s.word == "pocl" or "cpu" in s.word.split("-") for s in selectors)
    return allowed[:-1] if gpu and not only_cpu and len(allowed) > 1 and cores.CAN_PIN else allowed


def _choose(process: _Process, selectors: list[Selector]) -> list[Found]:
    for selector in selectors if process.found else ():
        matches = [found.device for found in process.found if selector.matches(found.device)]
        if not matches:
            known = ", ".join(f"{f.device.id} ({f.device.kind})" for f in process.found)
            raise DeviceError(f"No device matches '{selector}'. This machine has: {known}.")
        cpus = [device for device in matches if device.cores]
        if selector.cores and not cpus:
            raise UsageError(f"'{selector}': only a CPU device can be given cores.")
        for device in cpus if selector.cores else ():
            if device.cores != selector.cores:
                raise UsageError(
                    f"'{selector}' conflicts with {device.id}@{format_cores(device.cores)}. A "
                    "process's first discovery fixes the cores: use one pinning per process."
                )
    return [
        f for f in process.found if not selectors or any(s.matches(f.device) for s in selectors)
    ]
