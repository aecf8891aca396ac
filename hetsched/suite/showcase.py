"""The first two parts of `hetsched demo`: an unmodified script, and one launch on two devices."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from hetsched import Device, HetschedError, Runtime
from hetsched.broker.address import SHARED_VARIABLE, Address
from hetsched.core.values import format_seconds
from hetsched.daemon import control
from hetsched.home import host_folder
from hetsched.opencl.libraries import PLATFORM

_PACKAGE = Path(__file__).parents[1]
_DEMOS = _PACKAGE / "demos" if (_PACKAGE / "demos").is_dir() else _PACKAGE.parent / "demos"
_SCRIPT_STEPS = 30
_COPRIMES = """kernel void coprimes(global uint *counts) {
    uint i = get_global_id(0), count = 0;
    for (uint k = 1; k < 24; k++) {
        uint a = i + 1, b = k * 7919;
        while (b) { uint rest = a % b; a = b; b = rest; }
        count += a == 1;
    }
    counts[i] = count;
}"""
"""No CPU runtime has a vector form of integer division, so their speeds are alike."""


class Comparison(NamedTuple):
    alone_seconds: dict[str, float]
    seconds: float

    def __str__(self) -> str:
        alone = ", ".join(f"{format_seconds(t)} on {id}" for id, t in self.alone_seconds.items())
        gain = min(self.alone_seconds.values()) / self.seconds
        ours = f"{format_seconds(self.seconds)}, {gain:.2f}x the speed of the best"
        return f"   Alone: {alone}. Left to hetsched: {ours}."


def unmodified_script(selection: str, devices: Sequence[Device]) -> Comparison:
    """The script times itself. The platform's figure is from its second run."""
    if not PLATFORM.exists():
        raise HetschedError("hetsched was installed without a C compiler.")
    with tempfile.TemporaryDirectory(prefix="hetsched-demo-") as home:
        environment = os.environ | {"HETSCHED_HOME": home, "HETSCHED_DEVICES": selection}
        environment[SHARED_VARIABLE] = str(Path(home, "none"))

        def seconds(*options: str) -> float:
            script = [sys.executable, str(_DEMOS / "n_body.py"), str(_SCRIPT_STEPS)]
            command = [sys.executable, "-P", "-m", "hetsched", "run", *options, "--", *script]
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            if result.returncode:
                raise HetschedError("".join(result.stderr.splitlines()[-1:]) or "It was killed.")
            return float(result.stdout.split()[-2])

        try:
            alone = {device.id: seconds("--devices", device.id) for device in devices}
            seconds("--per-launch")
            return Comparison(alone, seconds("--per-launch"))
        finally:
            control.stop(Address(host_folder(home)))


def split_launch(selection: str) -> Comparison:
    with (
        tempfile.TemporaryDirectory(prefix="hetsched-demo-") as home,
        Runtime(selection, home=home) as rt,
    ):
        coprimes, counts = rt.program(_COPRIMES).coprimes, rt.empty(1 << 16, np.uint32)

        def seconds(device: Device | None) -> float:
            began = perf_counter()
            coprimes(counts.shape, None, counts, device=device).result()
            return perf_counter() - began

        rounds = [[seconds(device) for device in (*rt.devices, None)] for _ in range(4)]
        *alone, together = map(median, zip(*rounds[1:], strict=True))  # the first builds
        return Comparison({d.id: t for d, t in zip(rt.devices, alone, strict=True)}, together)
