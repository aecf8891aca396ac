"""Starting a program so that it sees one device and no other."""

import os
from pathlib import Path

from hetsched.broker.confinement import device_environment
from hetsched.broker.protocol import Access
from hetsched.commands.job import CommandJob
from hetsched.commands.setting import DEVICE_TYPES, Setting
from hetsched.core.values import Device
from hetsched.opencl.libraries import LAYER


def confined(
    job: CommandJob, device: Device, access: Access, pretend: str | None, folder: Path
) -> Setting:
    """`folder` is scratch space that lasts while the program runs."""
    cores = sorted(set(device.cores) & os.sched_getaffinity(0))
    kind = DEVICE_TYPES[pretend] if pretend else None
    env, index = device_environment(
        device, access, job.command.environment, job.token, kind, folder, cores
    )
    placeholders = {"device": index, "platform": "0", "id": device.id, "kind": device.kind}
    placeholders |= {"cores": ",".join(map(str, cores)), "threads": str(len(cores) or 1)}
    return Setting(env, placeholders, cores, str(folder / "launches"), [device.id] * LAYER.exists())
