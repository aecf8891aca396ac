"""What the machine can give a job: refusing what it never can, and saying why a job waits."""

import contextlib
import time
from typing import Any

import msgspec

from hetsched.broker.address import Address
from hetsched.commands import per_launch
from hetsched.commands.alternatives import alternatives
from hetsched.commands.job import CommandJob
from hetsched.commands.knowledge import Knowledge
from hetsched.commands.machine import Machine
from hetsched.commands.queue import listing, standing
from hetsched.commands.queue.files import QueueFiles
from hetsched.core.values import Needs, format_seconds
from hetsched.daemon import control
from hetsched.daemon.bars import DRAINED, drained
from hetsched.errors import CommandError, UsageError
from hetsched.history.jobs import Entry

_POLL_SECONDS = 0.025


def machine_of(files: QueueFiles) -> Machine:
    """As the runner has listed it. One is started if need be."""
    files.prepare()
    if "error" in listing.read_forecast(files):  # an earlier runner's
        files.forecast.unlink(missing_ok=True)
    give_up = time.monotonic() + control.START_SECONDS
    while time.monotonic() < give_up:
        files.wake_runner()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(files.machine.read_bytes(), type=Machine)
        if error := listing.read_forecast(files).get("error"):
            raise UsageError(f"The runner could not start: {error}")
        time.sleep(_POLL_SECONDS)
    raise UsageError(f"The runner has not listed the devices. See {files.runner_log}.")


def by_device(files: QueueFiles, entry: Entry) -> dict[str, str]:
    """For a job that waits: what it waits for on each device, or why it cannot go there."""
    from hetsched.commands.learning import Learning

    machine, request = machine_of(files), entry.request
    variables, its = standing.restored(files.store.environment(entry.environment))
    job = CommandJob(entry.id, request, lambda: (variables, its.cores))
    barred = drained(files.host_folder, machine.devices)
    if request.per_launch:
        devices = per_launch.platform_devices(machine, request.devices or "all", job.environment)
        turn = "it waits for its turn on the platform"
        return {
            d.id: DRAINED if d.id in barred else turn if d in devices else "it is left out"
            for d in machine.devices
        }
    known, mentions = Knowledge(), frozenset[str]()
    with contextlib.suppress(UsageError, CommandError):  # an earlier job may yet make its program
        known = Learning(files.host_folder, machine.devices).known(job)
        mentions = job.command.mentions
    found = alternatives(machine, request, job.environment, job.cores, known, mentions)
    reasons = {id: f"it cannot go there: {why}" for id, why in found.left_out.items()}
    state = control.status(Address.in_use(files.host_folder)) or {}
    states = {device["id"]: device for device in state.get("devices", ())}
    for option in found.options:
        own = states.get(option.device, {"barred": option.device in barred and DRAINED})
        reasons[option.device] = _waits_for(own, option.needs or Needs(), listing.label(entry))
    return {device.id: reasons[device.id] for device in machine.devices}


def _waits_for(device: dict[str, Any], needs: Needs, label: str) -> str:
    wanted = [f"{needs.cards} cards"] * (needs.cards > 1)
    wanted += [f"{needs.cores} free core{'s' * (needs.cores > 1)}"] * bool(needs.cores)
    wanted += [f"{needs.memory / 2**20:,.0f} MiB of it, if sharing pays"] * needs.shares
    parts = [f"it needs {' and '.join(wanted)}"] * bool(wanted)
    if device.get("barred"):
        return str(device["barred"])
    if holders := device.get("programs") or [job for job in [device.get("job")] if job]:
        names = ", ".join(_name(job) for job in holders[:3]) + " and others" * (len(holders) > 3)
        left = device["job"] and device["job"]["ends_in_seconds"]
        parts.append(
            f"it waits for {names}" + (f", about {format_seconds(left)} more" if left else "")
        )
    elif device.get("state") == "shut out":
        parts.append("it waits for another device, which has the same hardware")
    if reserved := device.get("reserved_for"):
        is_own = reserved["title"].startswith(label)
        parts.append(f"the device is reserved for {'this job' if is_own else _name(reserved)}")
    elif not holders and device.get("state") == "free":
        parts.append("the device is free, but the job is not ready or should end sooner elsewhere")
    return "; ".join(parts) or "no daemon runs that could tell"


def _name(job: dict[str, Any]) -> str:
    title = str(job["title"])
    return (
        f"job {title[1:].partition(':')[0].split()[0]}"
        if title[:1] == "#"
        else title or f"{job['user']}'s {job['name']}"
    )
