"""Finding drivers that the OpenCL loader would miss, and telling it of them."""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyopencl as cl

SYSTEM_VENDORS = Path("/etc/OpenCL/vendors")
UNREGISTERED_LIBRARIES = ("libnvidia-opencl.so.1", "libamdocl64.so")
"""Containers often get the vendor's library without its `.icd` file."""


def driver_libraries() -> tuple[list[str], list[str]]:
    """The libraries that the system registers, and the others that we found.

    A user who sets `OCL_ICD_VENDORS` has chosen the drivers, so nothing is added.
    """
    if os.environ.get("OCL_ICD_VENDORS") or not sys.platform.startswith("linux"):
        return [], []
    system = _registered(Path(os.environ.get("OPENCL_VENDOR_PATH") or SYSTEM_VENDORS))
    taken = {_stem(name) for name in [*system, *os.environ.get("OCL_ICD_FILENAMES", "").split(":")]}
    candidates: list[str] = []
    for prefix in _prefixes():
        for name in _registered(Path(prefix, "etc/OpenCL/vendors")):
            # Intel's wheel leaves a placeholder where the prefix should be.
            paths = (Path(name), Path(prefix, "lib", Path(name).name))
            candidates += [str(path) for path in paths if path.is_file()][:1]
    candidates += [n for n in UNREGISTERED_LIBRARIES if _stem(n) not in taken and _loads(n)]
    extra = []
    for library in candidates:
        if _stem(library) not in taken:
            taken.add(_stem(library))
            extra.append(library)
    return system, extra


def _prefixes() -> list[Path]:
    """Wherever packages may have put their libraries: `--user`, `--target` and `.pth` files too."""
    prefixes = [Path(p) for p in (sys.prefix, os.environ.get("CONDA_PREFIX")) if p]
    for folder in map(Path, sys.path):
        if folder.name.endswith("-packages"):
            prefixes += folder.parents[2:3]
        elif any(folder.glob("intel_opencl_rt-*.dist-info")):
            prefixes.append(folder.absolute())
    return list(dict.fromkeys(prefixes))


@contextlib.contextmanager
def offered(system: list[str], extra: list[str]) -> Iterator[None]:
    """Show the loader these drivers. It looks once per process, at the first OpenCL call.

    A folder of `.icd` files is the one means that every loader honours. The environment
    is put back afterwards, so that child processes do not inherit it.
    """
    if not extra:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="hetsched-icd-") as folder:
        for number, library in enumerate([*system, *extra]):
            Path(folder, f"{number:02}.icd").write_text(library + "\n")
        with environment({"OCL_ICD_VENDORS": f"{folder}/"}):
            yield


@contextlib.contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def gpu_likely(libraries: list[str]) -> bool:
    """Whether a GPU's driver and its device node are both there, judged without OpenCL."""
    nodes = {"nvidia": "/dev/nvidiactl", "amdocl": "/dev/kfd", "igdrcl": "/dev/dri"}
    names = " ".join(libraries).lower()
    return any(word in names and Path(node).exists() for word, node in nodes.items())


def is_loaded(library: str) -> bool:
    try:
        ctypes.CDLL(library, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _registered(folder: Path) -> list[str]:
    names = []
    for path in sorted(folder.glob("*.icd")):
        with contextlib.suppress(OSError):
            names += path.read_text(errors="replace").strip().splitlines()[:1]
    return [name for name in names if "_emu" not in Path(name).name]


def _stem(library: str) -> str:
    return Path(library).name.partition(".so")[0]


def way_to(device: Any, uuid: str) -> tuple[str, str, int, str, int]:
    """A device's library, its platform's name, its index there, its UUID, and how many platforms
    of the same name come before its own in that library.
    """
    platform = device.platform
    folder = Path(os.environ.get("OCL_ICD_VENDORS") or SYSTEM_VENDORS)
    named = os.environ.get("OCL_ICD_FILENAMES", "").split(":")
    candidates = [
        *_registered(folder),
        *driver_libraries()[0],
        *driver_libraries()[1],
        *filter(None, named),
    ]
    library = next((name for name in candidates if platform.int_ptr in _platforms_of(name)), "")
    order = _platforms_of(library) if library else [p.int_ptr for p in cl.get_platforms()]
    earlier = order[: order.index(platform.int_ptr)]
    namesakes = sum(p.name == platform.name and p.int_ptr in earlier for p in cl.get_platforms())
    return library, platform.name, platform.get_devices().index(device), uuid, namesakes


def card_position(device: Any) -> int:
    """How many of its platform's cards come before it. PoCL lists the CPU among them."""
    every = device.platform.get_devices()
    return sum(not other.type & cl.device_type.CPU for other in every[: every.index(device)])


def _platforms_of(library: str) -> list[int]:
    """Ask a loaded driver the way that the loader does."""
    with contextlib.suppress(OSError, AttributeError):
        find = ctypes.CDLL(library, mode=os.RTLD_NOLOAD).clGetExtensionFunctionAddress
        find.restype = ctypes.c_void_p
        if address := find(b"clIcdGetPlatformIDsKHR"):
            platforms = (ctypes.c_void_p * 64)()
            signature = ctypes.CFUNCTYPE(
                ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p
            )
            signature(address)(len(platforms), platforms, None)
            return [platform for platform in platforms if platform]
    return []
