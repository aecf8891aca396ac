"""Telling whether a program has looked for a card's driver, however briefly it had that loaded.

A folder at the head of its LD_LIBRARY_PATH has a dangling link under each driver's name. The
loader follows the link, finds nothing, and goes on as usual. That sets the link's time of access,
except on a file system mounted with noatime.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from hetsched.opencl.cards import AMD, INTEL, NVIDIA

_FOLDER = "tripwires"
_DRIVERS = {
    **dict.fromkeys(["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"], NVIDIA),
    **dict.fromkeys(["libamdhip64.so", "libhsa-runtime64.so.1"], AMD),
    "libze_loader.so.1": INTEL,
}


def laid(scratch: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """The variable that leads a program over them."""
    (folder := scratch / _FOLDER).mkdir()
    for name in _DRIVERS:
        (folder / name).symlink_to("nowhere")
        os.utime(folder / name, (0, 0), follow_symlinks=False)
    folders = filter(None, [str(folder), environment.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def tripped(scratch: Path) -> set[str]:
    """The vendors whose drivers were looked for."""
    found = set()
    for name, vendor in _DRIVERS.items():
        with contextlib.suppress(FileNotFoundError):
            found |= {vendor} if (scratch / _FOLDER / name).lstat().st_atime else set()
    return found
