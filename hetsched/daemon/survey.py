"""Listing the devices in a child process, so that the caller itself loads no driver."""

import subprocess
import sys
import warnings
from pathlib import Path

import msgspec

from hetsched.broker.address import Address
from hetsched.broker.protocol import Access
from hetsched.core.values import Device
from hetsched.errors import DeviceError, HetschedError, HetschedWarning

_WARNING = "hetsched warning: "


def survey(address: Address, selection: str) -> list[tuple[Device, Access]]:
    command = [
        sys.executable,
        "-P",
        "-m",
        "hetsched.daemon.survey",
        str(address.host_folder),
        selection,
    ]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if child.returncode:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(last or "Listing the devices crashed. Try `hetsched devices`.")
    for line in child.stderr.decode(errors="replace").splitlines():
        if line.startswith(_WARNING):
            warnings.warn(line.removeprefix(_WARNING), HetschedWarning, stacklevel=2)
    return msgspec.json.decode(child.stdout.rpartition(b"\n")[2], type=list[tuple[Device, Access]])


def _list_devices(folder: Path, selection: str) -> None:
    from hetsched.opencl import discovery, icd

    warnings.showwarning = lambda message, *_, **__: print(f"{_WARNING}{message}", file=sys.stderr)
    try:
        usable = discovery.usable_devices(selection, folder)
    except HetschedError as error:
        sys.exit(str(error))
    listing = [
        (
            found.device,
            Access(
                *icd.way_to(found.handle, found.facts.uuid), verdict.in_place, verdict.max_group
            ),
        )
        for found in usable
        if (verdict := found.verdict)
    ]
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(listing))


if __name__ == "__main__":
    _list_devices(Path(sys.argv[1]), sys.argv[2])
