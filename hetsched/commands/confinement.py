"""Starting a program so that it sees its cards and cores, and no others."""

from pathlib import Path

from hetsched.broker.confinement import device_environment
from hetsched.commands import tripwires
from hetsched.commands.job import CommandJob
from hetsched.commands.machine import Machine
from hetsched.commands.setting import DEVICE_TYPES, Setting
from hetsched.environment import confining
from hetsched.opencl.libraries import LAYER


def confined(job: CommandJob, machine: Machine, folder: Path) -> Setting:
    """`folder` is scratch space that lasts while the program runs."""
    assert job.option and job.option.needs and job.place
    needs, place = job.option.needs, job.place
    device = next(device for device in machine.devices if device.id == job.option.device)
    if needs.cores and not job.alternatives.is_pinned:
        cores = sorted(needs.among)
    else:
        cores = sorted(set(place.cores) & set(job.cores))
    granted = [machine.access[id] for id in place.cards or [device.id]]
    cards = [access.card for access in granted if access.card]
    if not any(access.platform for access in granted):
        # A new program may turn out to use OpenCL, which this card lacks.
        hosts = (machine.access[d.id] for d in machine.devices if d.kind == "cpu")
        granted += [access for access in hosts if access.platform][:1]
    kind = DEVICE_TYPES[job.request.pretend] if job.request.pretend else None
    env, index = device_environment(
        granted, machine.vendors, job.environment, job.token, kind, folder, len(cores)
    )
    if any(d.kind != "cpu" for d in machine.devices):
        env = confining(env | tripwires.laid(folder, env), job.environment)
    cores = cores or sorted(job.cores)
    placeholders = {"device": index, "platform": "0", "id": job.device, "kind": device.kind}
    placeholders |= {"cores": ",".join(map(str, cores)), "threads": str(len(cores))}
    counted = [device.id] * (LAYER.exists() and any(access.platform for access in granted))
    return Setting(env, placeholders, cores, str(folder / "launches"), counted, cards, needs.shares)
