"""Running commands on hetsched's OpenCL platform, where the daemon places each launch."""

import time
from collections.abc import Mapping
from pathlib import Path

from hetsched.broker.processes import MARK_VARIABLE
from hetsched.broker.records import MAX_DEVICES
from hetsched.commands.job import CommandJob
from hetsched.commands.machine import Machine
from hetsched.commands.membership import Membership
from hetsched.commands.platform_setup import platform_variables
from hetsched.commands.setting import Setting
from hetsched.core.values import Device
from hetsched.daemon.bars import drained
from hetsched.environment import PREFIX, Changes, reversible
from hetsched.errors import DeviceError, HetschedError, UsageError
from hetsched.opencl.libraries import PLATFORM

_PROGRAMS_PER_DEVICE = 3
"""At once. Enough to fill a device with programs that use it for a third of their time; more would
hold more memory."""


def check_installed() -> None:
    if not PLATFORM.exists():
        raise UsageError(
            "hetsched was installed without a C compiler, so it lacks its OpenCL platform. Install "
            "a compiler (such as gcc), then hetsched again with pip's --force-reinstall "
            "--no-cache-dir. Plain `hetsched run` works without it."
        )


def platform_devices(
    machine: Machine, selection: str | None, environment: Mapping[str, str], memory: int = 0
) -> list[Device]:
    check_installed()
    hidden = machine.hidden_by(environment)
    devices = [d for d in machine.select(selection) if machine.access[d.id].library]
    if not 0 < len(devices := [d for d in devices if d.id not in hidden]) <= MAX_DEVICES:
        raise DeviceError(
            f"The platform takes 1 to {MAX_DEVICES} devices whose drivers have .icd files, and "
            f"there are {len(devices)}. Choose some with --devices."
        )
    if small := [device.id for device in devices if memory > device.global_mem_size]:
        raise DeviceError(
            f"{small[0]} has less than {memory:,} bytes of memory. Leave it out with --devices."
        )
    return devices


class Platform:
    """Its jobs hold no device. They start by priority and then in order, a few at a time."""

    folder: Path
    """The set-up of the last job."""

    def __init__(self, member: Membership, settings: Mapping[str, str]) -> None:
        self._member, self._settings = member, settings
        lanes = {device.resources for device in member.machine.devices}
        self.programs_at_once = _PROGRAMS_PER_DEVICE * len(lanes)

    def _devices(self, job: CommandJob) -> list[Device]:
        request, machine = job.request, self._member.machine
        devices = platform_devices(
            machine, request.devices or "all", job.environment, request.memory
        )
        barred = drained(self._member.address.host_folder, devices)
        return [device for device in devices if device.id not in barred]

    def is_open(self, job: CommandJob) -> bool:
        """False while all of its devices are drained."""
        try:
            return bool(self._devices(job))
        except HetschedError:
            return True  # so that it fails when it starts

    def setting(self, job: CommandJob, folder: Path) -> Setting:
        """`folder` is scratch space that lasts while the program runs."""
        member, request, devices = self._member, job.request, self._devices(job)
        changes: Changes = platform_variables(
            member.address, devices, member.machine.access, request.pretend
        )
        self.folder = Path(changes[f"{PREFIX}SETUP"] or "")
        (count := folder / "launches").write_bytes(bytes(2 * 8 * MAX_DEVICES))
        own = {"COUNT": str(count), "NAME": job.command.name, "TITLE": job.title}
        own |= {"PRIORITY": str(request.priority), **self._settings}
        if request.deadline is not None:  # on C's monotonic clock
            own["DEADLINE"] = str(
                max(round((request.deadline - time.time() + time.monotonic()) * 1e9), 1)
            )
        outer = job.environment
        changes = reversible(changes | {PREFIX + key: value for key, value in own.items()}, outer)
        changes[MARK_VARIABLE] = job.token
        environment = {
            key: value for key, value in {**outer, **changes}.items() if value is not None
        }
        cores = sorted(job.cores)
        placeholders = {"platform": "0", "device": "0", "id": "hetsched", "kind": devices[0].kind}
        placeholders |= {"cores": ",".join(map(str, cores)), "threads": str(len(cores))}
        return Setting(
            environment, placeholders, cores, str(count), [device.id for device in devices]
        )
