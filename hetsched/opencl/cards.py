"""The machine's cards as their vendors know them: through NVML, and AMD's kernel interface."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from hetsched.core.values import Device

NVIDIA, AMD, INTEL = "nvidia", "amd", "intel"
KFD = Path("/sys/class/kfd/kfd")
RENDER_NODES = Path("/dev/dri")
_VIDEO_HEAPS = (1, 2)
"""HSA_HEAPTYPE_FRAME_BUFFER_PUBLIC and _PRIVATE."""
_DESKTOP_BYTES = 512 << 20
"""A process that also draws is a desktop's up to this, and else a renderer or a simulator."""
_SERVES_OTHERS = "nvidia-cuda-mps"


class Card(NamedTuple):
    """A whole card, or a MIG instance."""

    vendor: str
    name: str
    """What selects it in its vendor's variable."""
    number: int
    """Its place in that variable, where a MIG instance has its card's."""
    address: str = ""
    uuid: str = ""
    model: str = ""
    memory: int = 0
    driver: str = ""
    kfd_id: int = 0

    @property
    def chip(self) -> str:
        """As in `Device.chip`. MIG instances share their address."""
        return self.uuid if self.name.startswith("MIG-") else self.address or self.uuid


@functools.cache
def listed() -> list[Card]:
    """Every card that this process may open, whatever the vendors' variables say."""
    return [*_nvidia_cards(), *_amd_cards()]


def find(chip: str, uuid: str = "") -> Card | None:
    """A driver that gives only the address of a card with MIG instances shows the first."""
    same = [card for card in listed() if card.uuid and card.uuid in (uuid, chip)]
    return next(iter(same or [card for card in listed() if chip and card.address == chip]), None)


def behind(device: Device, uuid: str, position: int) -> Card | None:
    """The card of an OpenCL device that is at `position` among its platform's cards."""
    if device.kind == "cpu":
        return None
    if card := find(device.chip, uuid):
        return card
    if device.vendor == NVIDIA or (device.vendor == "pocl" and "nvidia" in device.name.lower()):
        word = _entry("CUDA_VISIBLE_DEVICES", position)
        index = int(word) if word.isdecimal() else position
        known = [card for card in listed() if (card.vendor, card.number) == (NVIDIA, index)]
        if known and not device.chip:
            return known[0]
        return Card(NVIDIA, f"GPU-{uuid}" if uuid else word, index, device.chip, uuid)
    if device.vendor == AMD:
        word = _entry("ROCR_VISIBLE_DEVICES", _number(_entry("GPU_DEVICE_ORDINAL", position)))
        return Card(AMD, word, _number(word), device.chip)
    if device.vendor == INTEL and device.kind == "gpu":
        word = _entry("ZE_AFFINITY_MASK", position)
        return Card(INTEL, word, _number(word), device.chip)
    return None


def _entry(variable: str, position: int) -> str:
    """What stands for the card at `position` among those that the variable leaves visible."""
    words = os.environ.get(variable, "").split(",")
    return (words[position : position + 1] or [""])[0].strip() or str(position)


def _number(word: str) -> int:
    return int(digits[0]) if (digits := re.match(r"[0-9]{1,9}", word)) else 0


def at_work(card: Card) -> dict[int, int]:
    """The processes that compute on it, with the bytes that each holds there, or 0 if unknown.

    A desktop's processes are left out, since they never end.
    """
    if card.kfd_id:
        found = {}
        for path in KFD.glob(f"proc/*/vram_{card.kfd_id}"):
            with contextlib.suppress(OSError, ValueError):
                found[int(path.parent.name)] = int(path.read_text())
        return {pid: held for pid, held in found.items() if held}
    if card.vendor != NVIDIA or not card.model:
        return {}
    with _nvml() as nvml:
        if nvml is not None:
            handle, drawing = nvml.nvmlDeviceGetHandleByUUID(card.name), set()
            with contextlib.suppress(nvml.NVMLError):
                drawing = {p.pid for p in nvml.nvmlDeviceGetGraphicsRunningProcesses_v3(handle)}
            return {
                process.pid: process.usedGpuMemory or 0
                for process in nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)
                if process.pid not in drawing or (process.usedGpuMemory or 0) > _DESKTOP_BYTES
                if not _is_service(process.pid)
            }
    return {}


def joules(card: Card) -> float:
    """Since NVIDIA's driver was loaded."""
    with _nvml() as nvml:
        handle = nvml.nvmlDeviceGetHandleByUUID(card.name)
        return float(nvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1e3
    raise OSError("NVML has no energy counter for it")


def _is_service(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name().startswith(_SERVES_OTHERS)
    return False


@functools.cache
def _started_nvml() -> Any:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None


@contextlib.contextmanager
def _nvml() -> Iterator[Any]:
    """None without NVIDIA's driver. A call that fails ends the block."""
    nvml = _started_nvml()
    with contextlib.suppress(*[nvml.NVMLError] if nvml else []):
        yield nvml


def _nvidia_cards() -> list[Card]:
    count, found = 0, list[Card]()
    with _nvml() as nvml:
        count = nvml.nvmlDeviceGetCount() if nvml else 0
    for index in range(count):
        with _nvml() as nvml:  # a card that has fallen off the bus must not hide the others
            whole = nvml.nvmlDeviceGetHandleByIndex(index)
            pci, driver = nvml.nvmlDeviceGetPciInfo(whole), nvml.nvmlSystemGetDriverVersion()
            address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
            for handle in _instances(whole):
                name, memory = nvml.nvmlDeviceGetUUID(handle), psutil.virtual_memory().total
                with _nvml():  # a card that uses the host's memory has none to report
                    memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
                model = nvml.nvmlDeviceGetName(handle)
                found.append(Card(NVIDIA, name, index, address, name[4:], model, memory, driver))
    return found


def _instances(whole: object) -> list[object]:
    is_divided, found = False, []
    with _nvml() as nvml:
        is_divided = nvml.nvmlDeviceGetMigMode(whole)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    if not is_divided:
        return [whole]
    for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(whole)):
        with _nvml():  # an empty slot is an error
            found.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(whole, slot))
    return found


def _amd_cards() -> list[Card]:
    """ROCm numbers the nodes that are cards and that this process may open."""
    found: list[Card] = []
    for node in sorted(KFD.glob("topology/nodes/*"), key=lambda path: _number(path.name)):
        with contextlib.suppress(OSError, ValueError, KeyError):
            own, id = _properties(node), int((node / "gpu_id").read_text())
            if not id or not own["simd_count"]:
                continue
            os.close(os.open(RENDER_NODES / f"renderD{own['drm_render_minor']}", os.O_RDWR))
            place, unique, index = own["location_id"], own.get("unique_id", 0), len(found)
            address = f"{own.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}"
            if any(card.address == address for card in found):  # a further partition of one card
                address, unique = f"{address}.{place & 7}", 0
            banks = [_properties(bank) for bank in node.glob("mem_banks/*")]
            sizes = [bank["size_in_bytes"] for bank in banks if bank["heap_type"] in _VIDEO_HEAPS]
            major, rest = divmod(own.get("gfx_target_version", 0), 10_000)
            model = f"AMD gfx{major}{rest // 100}{rest % 100:x}"
            name = f"GPU-{unique:016x}" if unique else str(index)
            memory = sum(sizes) or psutil.virtual_memory().total
            found.append(Card(AMD, name, index, address, "", model, memory, "kfd", id))
    return found


def _properties(folder: Path) -> dict[str, int]:
    lines = (line.split() for line in (folder / "properties").read_text().splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) == 2}
