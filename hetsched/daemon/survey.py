"""Listing the devices in a child process, so that the caller itself loads no driver."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from hetsched.broker.address import Address
from hetsched.broker.protocol import Access
from hetsched.child import Child, ChildEnded
from hetsched.core.values import Device
from hetsched.errors import DeviceError, HetschedWarning
from hetsched.opencl import cards, visibility
from hetsched.opencl.cores import allowed_cores
from hetsched.opencl.selectors import parse_selectors

Listing = list[tuple[Device, Access]]


def survey(address: Address, selection: str) -> Listing:
    """OpenCL's devices, then the cards that it lacks, and the cores if it has no device on them."""
    try:
        with Child() as child:
            listing, notes = child.call(_list_devices, address.host_folder, selection)
    except ChildEnded:
        raise DeviceError("Listing the devices crashed. Try `hetsched devices`.") from None
    for note in notes:
        warnings.warn(note, HetschedWarning, stacklevel=2)
    return listing


def _list_devices(folder: Path, selection: str) -> tuple[Listing, list[str]]:
    selectors, listing = parse_selectors(selection), list[tuple[Device, Access]]()
    with warnings.catch_warnings(record=True) as told:
        try:
            listing = _of_opencl(folder, selection)
        except DeviceError:
            others = [device for device, _ in without_opencl([], selection)]
            if rest := [str(s) for s in selectors if not any(map(s.matches, others))]:
                listing = _of_opencl(folder, ",".join(rest))
            elif selectors:
                with contextlib.suppress(DeviceError):
                    every = _of_opencl(folder, "all")
                    listing = [p for p in every if any(s.matches(p[0]) for s in selectors)]
    return listing + without_opencl(listing, selection), [str(w.message) for w in told]


def _of_opencl(folder: Path, selection: str) -> Listing:
    from hetsched.opencl import discovery, icd, preludes

    verdicts = [(f, f.verdict) for f in discovery.usable_devices(selection, folder) if f.verdict]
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
            card=cards.behind(found.device, found.facts.uuid, icd.card_position(found.handle)),
        )
        listing.append((found.device, access))
    return listing


def without_opencl(offered: Sequence[tuple[Device, Access]], selection: str) -> Listing:
    """The selected hardware that none of the `offered` devices stands for."""
    from hetsched.opencl.identity import base_id, on_cores

    shown = {access.card for _, access in offered if access.card}
    # CUDA may number unequal cards otherwise than we would, and OpenCL has followed CUDA.
    is_narrowed = any(name in os.environ for name in visibility.VARIABLES)
    decided = {card.vendor for card in shown if is_narrowed}
    found: Listing = []
    for card in visibility.visible(cards.listed(), os.environ):
        if card not in shown and card.vendor not in decided:
            base = base_id(card.vendor, card.model, "gpu")
            taken = {device.id for device, _ in (*offered, *found)}
            names = itertools.chain([base], (f"{base}-{n}" for n in itertools.count(2)))
            id, model = next(n for n in names if n not in taken), f"{card.model}|{card.driver}"
            device = Device(
                id, card.model, "gpu", frozenset([f"chip {card.chip}"]), f"{id}|{model}"
            )
            about = replace(device, model=f"{card.vendor}|{model}", vendor=card.vendor)
            about = replace(about, driver=card.driver, global_mem_size=card.memory, chip=card.chip)
            found.append((about, Access(card=card)))
    selectors = parse_selectors(selection)
    if all(device.kind != "cpu" for device, _ in offered):
        host = Device("cores", "The machine's cores", "cpu", frozenset(), "cores", vendor="host")
        cores = next((s.cores for s in selectors if s.matches(host) and s.cores), allowed_cores())
        host = replace(host, global_mem_size=psutil.virtual_memory().total)
        found.append((on_cores(host, cores, len(cores)), Access()))
    return [pair for pair in found if not selectors or any(s.matches(pair[0]) for s in selectors)]
