"""Listing the devices in a child process, so that the caller itself loads no driver."""

import warnings
from pathlib import Path

from hetsched.broker.address import Address
from hetsched.broker.protocol import Access
from hetsched.child import Child, ChildEnded
from hetsched.core.values import Device
from hetsched.errors import DeviceError, HetschedWarning


def survey(address: Address, selection: str) -> list[tuple[Device, Access]]:
    try:
        with Child() as child:
            listing, notes = child.call(_list_devices, address.host_folder, selection)
    except ChildEnded:
        raise DeviceError("Listing the devices crashed. Try `hetsched devices`.") from None
    for note in notes:
        warnings.warn(note, HetschedWarning, stacklevel=2)
    return listing


def _list_devices(folder: Path, selection: str) -> tuple[list[tuple[Device, Access]], list[str]]:
    from hetsched.opencl import discovery, icd

    with warnings.catch_warnings(record=True) as told:
        usable = discovery.usable_devices(selection, folder)
    listing = [
        (f.device, Access(*icd.way_to(f.handle, f.facts.uuid), verdict.in_place, verdict.max_group))
        for f in usable
        if (verdict := f.verdict)
    ]
    return listing, [str(warning.message) for warning in told]
