"""A child process that lists the devices, so that the daemon itself loads no driver."""

import sys
import warnings
from pathlib import Path

import msgspec

from hetsched.broker.protocol import Access
from hetsched.errors import HetschedError

WARNING = "hetsched warning: "

if __name__ == "__main__":
    from hetsched.opencl import discovery, icd

    folder, selection = Path(sys.argv[1]), sys.argv[2]
    warnings.showwarning = lambda message, *_, **__: print(f"{WARNING}{message}", file=sys.stderr)
    try:
        usable = discovery.usable_devices(selection, folder)
    except HetschedError as error:
        sys.exit(str(error))
    listing = [
        (found.device, Access(*icd.way_to(found.handle, found.facts.uuid))) for found in usable
    ]
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(listing))
