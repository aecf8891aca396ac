"""The time to import hetsched and to print its help, against importing PyOpenCL."""

import subprocess
import sys
from functools import partial

from common import interleaved, report, timed

COMMANDS = {
    "import pyopencl": ["-c", "import pyopencl"],
    "import hetsched": ["-c", "import hetsched"],
    "hetsched --help": ["-m", "hetsched", "--help"],
}
run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
times = interleaved(
    {name: partial(timed, partial(run, [sys.executable, *args])) for name, args in COMMANDS.items()}
)
base = times.pop("import pyopencl")
for name, seconds in times.items():
    report(f"{name}, over import pyopencl ({1e3 * base:.0f} ms)", seconds / base, 2)
