"""The folder from which the platform learns its devices, and the variables that lead to it."""

import contextlib
import hashlib
import os
import shlex
import shutil
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from hetsched.broker import records
from hetsched.broker.address import Address
from hetsched.broker.processes import GRANT_VARIABLE
from hetsched.broker.protocol import Access
from hetsched.child import module_command
from hetsched.commands.setting import DEVICE_TYPES
from hetsched.core.values import Device
from hetsched.environment import PREFIX, Changes, drivers_in
from hetsched.errors import UsageError
from hetsched.home import write_atomically
from hetsched.opencl import cores
from hetsched.opencl.libraries import CACHING_VENDORS, PLATFORM

_UNSET = ("LD_PRELOAD", "PYTHONHOME", "PYOPENCL_BUILD_OPTIONS", GRANT_VARIABLE)
"""The program's own, which are not meant for the planner."""
_UNUSED_SECONDS = 90 * 24 * 3600
"""Another set-up's plans are deleted after so long. A shell that still names it is rarely older."""


def platform_variables(
    address: Address, devices: Sequence[Device], access: Mapping[str, Access], pretend: str | None
) -> Changes:
    """Writes the set-up. Each set of devices and each hetsched has its own, for its plans."""
    root = address.host_folder / "platform"
    setup = records.pack(
        records.Setup(str(address.folder), str(root / "binaries")),
        *(_driver(device, access[device.id]) for device in devices),
        *(records.Prelude(i, *p) for i, d in enumerate(devices) for p in access[d.id].preludes),
    )
    folder = root / hashlib.sha256(setup + _version()).hexdigest()[:16]
    try:
        _write(folder, setup)
    except OSError as error:
        raise UsageError(
            f"Cannot write in {folder}: {error.strerror}. Set HETSCHED_HOME to a folder of "
            "your own."
        ) from None
    changes: Changes = {"OCL_ICD_FILENAMES": None, "PYOPENCL_TEST": None, "PYOPENCL_CTX": "0:0"}
    for device in devices:
        own = len(set(device.cores) & set(cores.allowed_cores()))
        threads = min(cores.user_thread_limit(device.vendor) or cores.quota() or own, own)
        if own and threads != os.cpu_count():
            changes |= dict.fromkeys(cores.THREAD_LIMITS.get(device.vendor, ()), str(threads))
    kind = pretend and str(DEVICE_TYPES[pretend])
    return changes | drivers_in(folder) | {f"{PREFIX}SETUP": str(folder), f"{PREFIX}TYPE": kind}


def _driver(device: Device, access: Access) -> records.Driver:
    is_tested = os.environ.get(f"{PREFIX}ROTATE", "0") not in ("", "0")
    return records.Driver(
        device.id,
        device.key,
        access.library,
        access.platform,
        access.extensions,
        uuid.UUID(access.uuid).bytes if access.uuid and device.kind != "cpu" else b"",
        access.namesake,
        access.index,
        access.largest_group,
        0 if is_tested else access.in_place_alignment,
        access.has_images_in_place,
        device.vendor in CACHING_VENDORS,
        round(access.timer_scale * 1e9),
        device.cores,
        access.image_formats,
    )


def _version() -> bytes:
    """Changes with the code that makes plans. Hashing its text would slow every start."""
    package = Path(__file__).parents[1]
    parts = ("kernel", "planner", "variants")
    files = [PLATFORM, *(file for part in parts for file in (package / part).glob("*.py"))]
    return repr(sorted((file, file.stat().st_mtime_ns) for file in files)).encode()


def _write(folder: Path, setup: bytes) -> None:
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    for part in ("programs", "sources", "captures", "../binaries"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path[1:])])
    planner = shlex.join(module_command("hetsched.planner", str(folder)))
    log = shlex.quote(str(folder / "log"))
    script = f"unset {' '.join(_UNSET)}\ncd /\nPYTHONPATH={shlex.quote(path)} {planner}"
    write_atomically(folder / "planner", os.fsencode(f"{script} </dev/null >>{log} 2>&1 &\n"))
    write_atomically(folder / "hetsched.icd", os.fsencode(PLATFORM) + b"\n")
    records.write_checked(folder / "setup", setup)
    for other in folder.parent.glob("*/setup"):
        with contextlib.suppress(OSError):  # another process may be deleting it too
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(other.parent)
