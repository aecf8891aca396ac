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
    from hetsched.opencl import discovery, icd, preludes

    with warnings.catch_warnings(record=True) as told:
        usable = discovery.usable_devices(selection, folder)
    verdicts = [(found, found.verdict) for found in usable if found.verdict]
    listing = []
    for found, verdict in verdicts:
        precise = preludes.precise_forms(verdict.errors, (other.errors for _, other in verdicts))
        access = Access(
            *icd.way_to(found.handle, found.facts.uuid),
            in_place=verdict.in_place,
            largest_group=verdict.max_group,
            timer_scale=verdict.timer_scale,
            extensions=" ".join(found.handle.extensions.split()),
            preludes=preludes.preludes_of(found.device.vendor, precise),
            in_place_alignment=verdict.sharing.alignment,
            has_images_in_place=verdict.sharing.has_images,
            image_formats=verdict.sharing.image_formats,
        )
        listing.append((found.device, access))
    return listing, [str(warning.message) for warning in told]
