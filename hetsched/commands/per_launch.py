"""Running commands on hetsched's OpenCL platform, where the daemon places each launch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from hetsched.broker.records import MAX_DEVICES
from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.platform_setup import platform_variables
from hetsched.commands.setting import Setting
from hetsched.commands.starter import Starter
from hetsched.core.values import Device
from hetsched.environment import PREFIX, Changes, reversible
from hetsched.errors import DeviceError, UsageError
from hetsched.opencl import cores
from hetsched.opencl.libraries import PLATFORM

_PROGRAMS_PER_DEVICE = 3
"""Of a batch, at once. Enough to fill a device with programs that use it for a third of their time;
more would hold more memory."""


def check_installed() -> None:
    if not PLATFORM.exists():
        raise UsageError(
            "hetsched was installed without a C compiler, so it lacks its OpenCL platform. Install "
            "a compiler (such as gcc), then hetsched again with pip's --force-reinstall "
            "--no-cache-dir. Plain `hetsched run` works without it."
        )


def platform_devices(member: Membership, selection: str | None) -> list[Device]:
    devices = [d for d in member.select(selection) if member.access[d.id].library]
    if not 0 < len(devices) <= MAX_DEVICES:
        raise DeviceError(
            f"The platform takes 1 to {MAX_DEVICES} devices whose drivers have .icd files, and "
            f"there are {len(devices)}. Choose some with --devices."
        )
    return devices


def on_platform(
    job: CommandJob, variables: Changes, devices: Sequence[Device], folder: Path
) -> Setting:
    """`folder` is scratch space that lasts while the program runs."""
    if small := [device.id for device in devices if job.memory > device.global_mem_size]:
        raise DeviceError(
            f"{small[0]} has less than {job.memory:,} bytes of memory. Leave it out with --devices."
        )
    (count := folder / "launches").write_bytes(bytes(2 * 8 * MAX_DEVICES))
    own = {
        "COUNT": str(count),
        "NAME": job.command.name,
        "PRIORITY": str(job.priority),
        "TITLE": job.title,
    }
    if job.deadline < math.inf:
        own["DEADLINE"] = str(
            max(round(job.deadline * 1e9), 1)
        )  # perf_counter is C's monotonic clock
    outer = job.command.environment
    changes = reversible(variables | {PREFIX + key: value for key, value in own.items()}, outer)
    environment = {key: value for key, value in {**outer, **changes}.items() if value is not None}
    allowed = cores.allowed_cores()
    placeholders = {"platform": "0", "device": "0", "id": "hetsched", "kind": devices[0].kind}
    placeholders |= {"cores": ",".join(map(str, allowed)), "threads": str(len(allowed))}
    return Setting(environment, placeholders, (), str(count), [device.id for device in devices])


def programs_at_once(devices: Sequence[Device]) -> int:
    return _PROGRAMS_PER_DEVICE * len({device.resources for device in devices})


class PerLaunch(Starter):
    """Holds no device. It starts the programs, by priority and then in order, a few at a time."""

    def __init__(
        self,
        name: str,
        selection: str | None,
        pretend: str | None,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        """`settings` are further variables of the platform's, without their prefix."""
        super().__init__()
        check_installed()
        member = Membership(name)
        self.callback(member.link.close)
        self.devices = platform_devices(member, selection)
        self._variables = platform_variables(member.address, self.devices, member.access, pretend)
        self._variables |= {PREFIX + name: value for name, value in (settings or {}).items()}
        self.folder = Path(self._variables[f"{PREFIX}SETUP"] or "")

    def run(self, jobs: Sequence[CommandJob]) -> Iterator[CommandJob]:
        self._jobs = list(jobs)
        waiting, running = sorted(jobs, key=lambda job: -job.priority)[::-1], 0
        most = programs_at_once(self.devices)
        while running or (waiting and not self._stopping):
            if waiting and running < most and not self._stopping:
                job = waiting.pop()
                self._start_program(job, partial(on_platform, job, self._variables, self.devices))
                running += 1
            elif (ended := self._events.get()) is not None:
                running -= 1
                counts = ended.launches_by_device or {}
                ended.device = ",".join(counts)
                ended.reason = (
                    ", ".join(f"{id} ({count:,})" for id, count in counts.items()) or "any device"
                )
                yield ended
