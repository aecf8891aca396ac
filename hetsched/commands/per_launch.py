"""Running commands on hetsched's OpenCL platform, where the daemon places each launch."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from hetsched.commands.job import CommandJob
from hetsched.commands.membership import Membership
from hetsched.commands.setting import DEVICE_TYPES, Setting
from hetsched.commands.starter import Starter
from hetsched.core.values import Device
from hetsched.environment import PREFIX, Changes, reversible
from hetsched.errors import DeviceError, UsageError
from hetsched.home import write_atomically
from hetsched.opencl import cores
from hetsched.opencl.libraries import PLATFORM

MAX_DEVICES = 16
"""As MAX_DRIVERS in native/platform/platform.h."""
_PROGRAMS_PER_DEVICE = 3
"""Of a batch, at once. Enough to fill a device with programs that use it for a third of their time;
more would hold more memory."""
_CACHING_VENDORS = ("pocl", "nvidia")
"""Their drivers keep built programs on disk."""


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


def platform_variables(
    member: Membership, devices: Sequence[Device], pretend: str | None
) -> Changes:
    """native/platform/drivers.c and link.c read them."""
    library = os.fsencode(PLATFORM)
    folder = member.address.host_folder / "platform" / hashlib.sha256(library).hexdigest()[:8]
    try:
        write_atomically(folder / "hetsched.icd", library + b"\n")
    except OSError as error:
        raise UsageError(
            f"Cannot write in {folder}: {error.strerror}. Set HETSCHED_HOME to a folder of "
            "your own."
        ) from None
    changes: Changes = dict.fromkeys(["OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"], str(folder))
    changes |= {"OCL_ICD_FILENAMES": None, "PYOPENCL_TEST": None, "PYOPENCL_CTX": "0:0"}
    lines = []
    for device in devices:
        access, own = member.access[device.id], set(device.cores) & set(cores.allowed_cores())
        confined = sorted(own) if own != set(cores.allowed_cores()) else []
        threads = min(cores.user_thread_limit(device.vendor) or cores.quota() or len(own), len(own))
        if own and threads != os.cpu_count():
            changes |= dict.fromkeys(cores.THREAD_LIMITS.get(device.vendor, ()), str(threads))
        where = access.library, access.platform, access.namesake, access.index
        traits = access.largest_group, int(access.in_place), int(device.vendor in _CACHING_VENDORS)
        lines.append(
            "\t".join(
                map(str, [device.id, device.key, *where, *traits, ",".join(map(str, confined))])
            )
        )
    settings = {"DEVICES": "\n".join(lines), "DAEMON": str(member.address.folder)}
    changes |= {PREFIX + name: value for name, value in settings.items()}
    return changes | {f"{PREFIX}TYPE": pretend and str(DEVICE_TYPES[pretend])}


def on_platform(
    job: CommandJob, variables: Changes, devices: Sequence[Device], folder: Path
) -> Setting:
    """`folder` is scratch space that lasts while the program runs."""
    if small := [device.id for device in devices if job.memory > device.global_mem_size]:
        raise DeviceError(
            f"{small[0]} has less than {job.memory:,} bytes of memory. Leave it out with --devices."
        )
    (count := folder / "launches").write_bytes(bytes(8 * MAX_DEVICES))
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

    def __init__(self, name: str, selection: str | None, pretend: str | None) -> None:
        super().__init__()
        check_installed()
        member = Membership(name)
        self.callback(member.link.close)
        self._devices = platform_devices(member, selection)
        self._variables = platform_variables(member, self._devices, pretend)

    def run(self, jobs: Sequence[CommandJob]) -> Iterator[CommandJob]:
        self._jobs = list(jobs)
        waiting, running = sorted(jobs, key=lambda job: -job.priority)[::-1], 0
        most = programs_at_once(self._devices)
        while running or (waiting and not self._stopping):
            if waiting and running < most and not self._stopping:
                job = waiting.pop()
                self._start_program(job, partial(on_platform, job, self._variables, self._devices))
                running += 1
            elif (ended := self._events.get()) is not None:
                running -= 1
                counts = ended.launches_by_device or {}
                ended.device = ",".join(counts)
                ended.reason = (
                    ", ".join(f"{id} ({count:,})" for id, count in counts.items()) or "any device"
                )
                yield ended
