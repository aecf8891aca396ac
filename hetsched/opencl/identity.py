"""Stable names for devices, and which of them are the same hardware."""

import re
import struct
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyopencl as cl

from hetsched.core.values import Device
from hetsched.opencl import cards
from hetsched.opencl.raw import device_info
from hetsched.opencl.selectors import format_cores

_VENDORS = {
    "portable computing": "pocl",
    "oclgrind": "oclgrind",
    "rusticl": "rusticl",
    "clover": "clover",
    "intel": "intel",
    "nvidia": "nvidia",
    "amd": "amd",
    "apple": "apple",
}
_VERSION_NOTE = re.compile(r"\s*\([^()]*\b(LLVM|DRM)\b[^()]*\)")
"""Mesa writes kernel and compiler versions into the name."""
# Queries of extensions.
_UUID, _PCI_BUS_INFO, _AMD_TOPOLOGY = 0x106A, 0x410F, 0x4037
_NVIDIA_DOMAIN_BUS_SLOT = (0x400A, 0x4008, 0x4009)


@dataclass(frozen=True, slots=True)
class Facts:
    """What a driver says of a device, asked once."""

    platform: str
    name: str
    kind: str
    driver: str
    address: str
    """Its place on the PCI bus, where the driver tells."""
    memory: int
    max_buffer: int
    local_memory: int
    max_group: int
    max_item_sizes: tuple[int, ...]
    alignment: int
    """In bytes, for the start of a buffer."""
    doubles: bool
    max_image: tuple[int, ...]
    """Width and height in 2-D, then the three edges in 3-D. Zero without image support."""
    uuid: str = ""
    platform_number: int = 0
    """Tells platforms of one name apart."""
    compute_units: int = 1

    @property
    def vendor(self) -> str:
        platform = self.platform.lower()
        known = (word for mark, word in _VENDORS.items() if mark in platform)
        return next(known, _slug(platform).partition("-")[0] or "opencl")

    @property
    def model(self) -> str:
        return _VERSION_NOTE.sub("", self.name).strip()


def read_facts(device: cl.Device, platform_number: int) -> Facts:
    if device.type & cl.device_type.CPU:
        kind = "cpu"
    else:
        kind = "gpu" if device.type & cl.device_type.GPU else "accelerator"
    image_limits = (0,) * 5
    if device.image_support:
        image_limits = (
            *(device.image2d_max_width, device.image2d_max_height),
            *(device.image3d_max_width, device.image3d_max_height, device.image3d_max_depth),
        )
    return Facts(
        platform=device.platform.name,
        name=device.name.strip(),
        kind=kind,
        driver=device.driver_version,
        address=_pci_address(device) if kind != "cpu" else "",
        memory=device.global_mem_size,
        max_buffer=device.max_mem_alloc_size,
        local_memory=device.local_mem_size,
        max_group=device.max_work_group_size,
        max_item_sizes=tuple(device.max_work_item_sizes),
        alignment=device.mem_base_addr_align // 8,
        doubles="_fp64" in device.extensions,
        max_image=image_limits,
        uuid=_uuid(device),
        platform_number=platform_number,
        compute_units=device.max_compute_units,
    )


def _uuid(device: cl.Device) -> str:
    """Some drivers give zeros for every device."""
    found = "cl_khr_device_uuid" in device.extensions and device_info(device, _UUID, 16)
    return str(uuid.UUID(bytes=found)) if found and any(found) else ""


def _pci_address(device: cl.Device) -> str:
    extensions = device.extensions.split()
    if "cl_khr_pci_bus_info" in extensions and (info := device_info(device, _PCI_BUS_INFO, 16)):
        return "{:04x}:{:02x}:{:02x}".format(*struct.unpack("4I", info))
    if "cl_nv_device_attribute_query" in extensions:
        parts = (device_info(device, name, 4) for name in _NVIDIA_DOMAIN_BUS_SLOT)
        domain, bus, slot = (part and struct.unpack("I", part)[0] for part in parts)
        if isinstance(bus, int) and isinstance(slot, int):
            return f"{domain or 0:04x}:{bus:02x}:{slot >> 3:02x}"
    if "cl_amd_device_attribute_query" in extensions and (
        topology := device_info(device, _AMD_TOPOLOGY, 24)
    ):
        return f"0000:{topology[21]:02x}:{topology[22]:02x}"
    return ""


def name_devices(facts: Sequence[Facts]) -> list[Device]:
    """Give each device an id such as `pocl-cpu` or `nvidia-h100-2`, and its hardware.

    Ids do not depend on the order of platforms or on versions. Twins are numbered by
    their place on the bus. A CPU's cores are left for `on_cores`.
    """
    devices: dict[int, Device] = {}
    ids: Counter[str] = Counter()
    nth_of_model: Counter[tuple[str, int, str]] = Counter()
    addresses = {fact.uuid: fact.address for fact in facts if fact.uuid and fact.address}
    chips: dict[tuple[str, int], str] = {}
    # Those with an address go first, so that a platform that gives none can borrow it.
    order = sorted(
        range(len(facts)),
        key=lambda i: (
            not facts[i].address,
            not facts[i].uuid,
            facts[i].platform,
            facts[i].address,
            facts[i].uuid,
        ),
    )
    for i in order:
        fact = facts[i]
        base = base_id(fact.vendor, fact.model, fact.kind)
        ids[base] += 1
        id = base if ids[base] == 1 else f"{base}-{ids[base]}"
        nth_of_model[fact.platform, fact.platform_number, fact.model] += 1
        place = (fact.model, nth_of_model[fact.platform, fact.platform_number, fact.model])
        chip = fact.address or addresses.get(fact.uuid) or fact.uuid
        chip = chip if fact.kind != "cpu" else ""
        chip = card.chip if chip and (card := cards.find(chip, fact.uuid)) else chip
        borrowed = chips.setdefault(place, chip or id)
        devices[i] = Device(
            id,
            fact.name,
            fact.kind,
            resources=frozenset([f"chip {chip or borrowed}"]),
            key=f"{id}|{fact.model}|{fact.driver}",
            model=f"{fact.vendor}|{fact.model}|{fact.driver}",
            vendor=fact.vendor,
            driver=fact.driver,
            max_work_group_size=fact.max_group,
            local_mem_size=fact.local_memory,
            global_mem_size=fact.memory,
            chip=chip,
        )
    return [devices[i] for i in range(len(facts))]


def base_id(vendor: str, model: str, kind: str) -> str:
    words = [word for word in _slug(model).split("-") if word not in (vendor, "r", "tm")]
    return "-".join([vendor, *(["cpu"] if kind == "cpu" else words or [kind])])


def on_cores(device: Device, cores: tuple[int, ...], threads: int) -> Device:
    """A CPU device as granted. Its timings hold only for these cores and this many threads."""
    limit = f" with {threads} threads" if threads != len(cores) else ""
    return replace(
        device,
        resources=frozenset(f"core {core}" for core in cores),
        key=f"{device.key}|cores {format_cores(cores)}{limit}",
        model=f"{device.model}|{min(threads, len(cores))} cores",
        cores=cores,
    )


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
