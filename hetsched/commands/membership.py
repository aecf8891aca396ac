"""Joining the daemon on behalf of commands, and finding the devices that they may have."""

import os
import warnings

from hetsched.broker.address import Address
from hetsched.broker.connection import Connection
from hetsched.broker.link import Link
from hetsched.broker.protocol import Access
from hetsched.commands.machine import Machine
from hetsched.core.values import Device
from hetsched.daemon import control
from hetsched.daemon.survey import survey
from hetsched.errors import DaemonError, HetschedWarning
from hetsched.home import host_folder
from hetsched.opencl import visibility
from hetsched.opencl.selectors import format_cores, parse_selectors

IDLE_EXIT_SECONDS = 600
"""A daemon that was started for a command ends after so long without clients."""


class Membership:
    """Starts the daemon if need be, and goes on without it if that fails. Close its `link`."""

    has_started_daemon = False

    def __init__(self, name: str, lasting: bool = False) -> None:
        self.address = address = Address.in_use(host_folder())
        try:
            self.has_started_daemon = control.start(
                address, [] if lasting else ["--idle-exit", str(IDLE_EXIT_SECONDS)]
            )
        except DaemonError as error:
            warnings.warn(f"{error} Going on without it.", HetschedWarning, stacklevel=2)
        self.link = link = Link(address.host_folder, name)
        if link.connection and not link.connection.welcome.places_programs:
            message = "The daemon is an earlier hetsched's. Restart it. Going on without it."
            warnings.warn(message, HetschedWarning, stacklevel=2)
        try:
            listing = _listing(address, link.connection, os.environ.get("HETSCHED_DEVICES", ""))
        except BaseException:
            link.close()
            raise
        allowed, served = os.sched_getaffinity(0), link.connection and link.connection.welcome
        selection = served.selection if served else os.environ.get("HETSCHED_DEVICES", "")
        # Whoever has named cores has meant the others to be left alone.
        is_pinned = any(selector.cores for selector in parse_selectors(selection))
        spare = () if is_pinned else allowed - {core for d, _ in listing for core in d.cores}
        self.machine = Machine(
            [d for d, _ in listing if not d.cores or allowed & set(d.cores)],
            {device.id: access for device, access in listing},
            sorted(spare),
            visibility.settings(),
        )


def _listing(
    address: Address, connection: Connection | None, selection: str
) -> list[tuple[Device, Access]]:
    """The daemon's devices, as this process sees and numbers them."""
    if connection is None:
        return survey(address, selection)
    if (welcome := connection.welcome).visibility == visibility.settings():
        # Our programs load the libraries that are listed, so another user's word will not do.
        if welcome.complete and welcome.places_programs and not connection.is_foreign:
            return [(device, welcome.access[device.id]) for device in welcome.devices]
        return survey(address, welcome.selection)
    cores = [f"{d.id}@{format_cores(d.cores)}" for d in welcome.devices if d.cores]
    served = {(device.model, device.chip) for device in welcome.devices}
    ids = {device.id for device in welcome.devices if device.cores}
    return [
        (device, access)
        for device, access in survey(address, ",".join([*cores, "all"]))
        if not welcome.selection or device.id in ids or (device.model, device.chip) in served
    ]
