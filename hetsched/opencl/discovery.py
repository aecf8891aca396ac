"""The devices of this process: found once, pinned once, and proved before use."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyopencl as cl

from hetsched.core.values import Device
from hetsched.environment import leave_platform
from hetsched.errors import DeviceError, DriverError, HetschedWarning, UsageError
from hetsched.opencl import cores, icd, probe
from hetsched.opencl.driver import Driver
from hetsched.opencl.identity import Facts, name_devices, on_cores
from hetsched.opencl.selectors import Selection, Selector, format_cores, parse_selectors

FORKED = (
    "OpenCL was started before this process was forked, and drivers do not survive a fork. "
    "Start child processes with multiprocessing's 'spawn' method."
)
INSTALL = "Install your GPU's OpenCL driver, or a CPU runtime: PoCL, or hetsched's `cpu` extra."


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


def listed(selection: Selection) -> tuple[list[Found], list[str]]:
    """The selected devices, tested or not, and notes on what else the loader holds."""
    global _process
    if selection is None:
        selection = os.environ.get("HETSCHED_DEVICES")
    selectors = parse_selectors(selection)
    if _process is not None and _process.pid != os.getpid():
        raise UsageError(FORKED)
    with _lock:
        if _process is None:
            _process = _discover(selectors)
        return _choose(_process, selectors), _process.notes


def survey(
    selection: Selection, folder: Path, again: bool = False
) -> tuple[list[Found], list[str]]:
    """The same, each with the verdict of its smoke test."""
    chosen, notes = listed(selection)
    with _lock:
        if unproved := [found for found in chosen if again or _unproved(found)]:
            verdicts = probe.verdicts([found.plain_key for found in unproved], folder, again)
            for found in unproved:
                found.verdict = verdicts[found.plain_key]
        return chosen, notes


def _unproved(found: Found) -> bool:
    return found.verdict is None or found.verdict.passing


def open_drivers(selection: Selection, folder: Path, or_later: bool = False) -> list[Driver]:
    """A context for each usable selected device. A device keeps one for the process's life.

    With `or_later`, a device that is only full for now is among them, and is not open yet.
    """
    chosen, notes = survey(selection, folder)
    problems = {}
    for found in chosen:
        assert found.verdict is not None
        if not found.problem or found.verdict.passing:
            with _lock:
                found.driver = found.driver or _driver(found, folder)
        try:
            if found.driver and not found.problem:
                found.driver.open()
        except DriverError as error:
            problems[found.device.id] = str(error)
    problems |= {found.device.id: found.problem for found in chosen if found.problem}
    _report(selection, chosen, problems, notes)
    return [f.driver for f in chosen if f.driver and (or_later or f.device.id not in problems)]


def usable_devices(selection: Selection, folder: Path) -> list[Found]:
    chosen, notes = survey(selection, folder)
    _report(selection, chosen, {f.device.id: f.problem for f in chosen if f.problem}, notes)
    return [found for found in chosen if not found.problem]


def _report(
    selection: Selection, chosen: list[Found], problems: dict[str, str], notes: list[str]
) -> None:
    """Warn of each device that is left out. Raise if nothing could ever answer a selector."""
    details = [f"{id}: {problem}." for id, problem in problems.items()]
    if len(problems) == len(chosen):
        raise no_device([*details, *notes])
    hopeful = [f.device for f in chosen if not f.problem or (f.verdict and f.verdict.passing)]
    for selector in parse_selectors(selection or os.environ.get("HETSCHED_DEVICES")):
        if not any(map(selector.matches, hopeful)):
            raise DeviceError(" ".join([f"No usable device matches '{selector}'.", *details]))
    for id, problem in problems.items():
        for_now = " for now" if any(device.id == id for device in hopeful) else ""
        message = f"{id} is left out{for_now}: {problem}. `hetsched doctor` says how to fix it."
        warnings.warn(message, HetschedWarning, stacklevel=5)


def no_device(details: list[str]) -> DeviceError:
    return DeviceError(" ".join(["No usable OpenCL device.", *details, INSTALL]))


def plain_cpu() -> Device:
    """The host's cores as a device for Python code, where no OpenCL runtime offers them."""
    granted = _default_cores(cores.allowed_cores(), [], gpu=True)
    device = Device(
        "python-cpu", "Python on the CPU", "cpu", frozenset(), "python-cpu", vendor="python"
    )
    return on_cores(device, granted, len(granted))


def _driver(found: Found, folder: Path) -> Driver:
    assert _process is not None
    limits = _process.limits

    @contextlib.contextmanager
    def opening() -> Iterator[probe.Verdict]:
        if found.verdict is None or found.problem:
            found.verdict = probe.verdicts([found.plain_key], folder)[found.plain_key]
        with _lock, icd.environment(limits):
            yield found.verdict

    pinned = found.device.cores if found.device.cores != _process.allowed else ()
    return Driver(found.device, found.facts, found.handle, pinned, opening)


def _discover(selectors: list[Selector]) -> _Process:
    leave_platform()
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
        cores.pin_runtime_thread(pocl[position * len(pocl) // len(pocl_threads)].cores, thread)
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
